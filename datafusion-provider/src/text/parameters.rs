//! Query parameters. Each becomes a constant's tokens after the statement has been split into tokens, so no value
//! is ever read as SQL, and one can stand wherever a constant can.

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

/// Values by name. `$1` and the first `?` have the name `1`.
pub type Parameters = std::collections::BTreeMap<String, ScalarValue>;

/// Appends the tokens of a constant that has this value.
fn push_constant(value: &ScalarValue, out: &mut Vec<Token>) -> Result<()> {
    let text = || {
        arrow::util::display::array_value_to_string(&value.to_array()?, 0)
            .map_err(datafusion::error::DataFusionError::from)
    };
    let typed = |name: &str, text: String| {
        [
            Token::make_keyword("CAST"),
            Token::LParen,
            Token::SingleQuotedString(text),
            Token::make_keyword("AS"),
            Token::make_keyword(name),
            Token::RParen,
        ]
    };
    let items = match value {
        ScalarValue::List(list) => Some(list.value(0)),
        ScalarValue::LargeList(list) => Some(list.value(0)),
        ScalarValue::FixedSizeList(list) => Some(list.value(0)),
        _ => None,
    };
    match value.data_type() {
        _ if value.is_null() => out.push(Token::make_keyword("NULL")),
        _ if let Some(items) = items => {
            out.push(Token::LBracket);
            for index in 0..items.len() {
                if index > 0 {
                    out.push(Token::Comma);
                }
                push_constant(&ScalarValue::try_from_array(&items, index)?, out)?;
            }
            out.push(Token::RBracket);
        }
        DataType::Boolean => out.push(Token::make_keyword(&text()?.to_uppercase())),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => out.push(Token::SingleQuotedString(text()?)),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => out.push(Token::HexStringLiteral(text()?)),
        DataType::Timestamp(..) => out.extend(typed("TIMESTAMP", text()?)),
        DataType::Date32 | DataType::Date64 => out.extend(typed("DATE", text()?)),
        own if own.is_floating() => match value.cast_to(&DataType::Float64)? {
            ScalarValue::Float64(Some(number)) if number.is_finite() => {
                out.push(Token::Number(format!("{number:?}"), false))
            }
            _ => out.extend(typed("DOUBLE", text()?)),
        },
        own if own.is_numeric() => out.push(Token::Number(text()?, false)),
        own => return plan_err!("a parameter cannot be of the type {own}"),
    }
    Ok(())
}

/// Replaces each placeholder with its value. A placeholder without a value is an error, and so is an unused value.
pub(super) fn bind_parameters(tokens: Vec<TokenWithSpan>, parameters: &Parameters) -> Result<Vec<TokenWithSpan>> {
    let mut out = Vec::new();
    let mut unnamed = 0;
    let mut unused = Vec::from_iter(parameters.keys());
    for token in tokens {
        let name = match &token.token {
            // Without any parameters, placeholders are left for `PREPARE`.
            _ if parameters.is_empty() => None,
            Token::Placeholder(text) if text.len() > 1 => Some(text[1..].to_owned()),
            Token::Placeholder(_) | Token::Question => {
                unnamed += 1;
                Some(unnamed.to_string())
            }
            _ => None,
        };
        let Some(name) = name else {
            out.push(token);
            continue;
        };
        let Some(value) = parameters.get(&name) else { return plan_err!("the parameter ${name} has no value") };
        let mut constant = Vec::new();
        push_constant(value, &mut constant)?;
        out.extend(constant.into_iter().map(TokenWithSpan::wrap));
        unused.retain(|known| **known != name);
    }
    match unused.first() {
        Some(name) => plan_err!("the statement has no parameter ${name}"),
        None => Ok(out),
    }
}
