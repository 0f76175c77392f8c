//! Parses the statements about materialized views, which DataFusion's parser lacks.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{self, SqlOption};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::parameters::Parameters;
use super::parse::Tokens;

/// A statement about one materialized view.
pub(crate) enum OnView {
    Create { name: String, definition: Definition, or_replace: bool, if_not_exists: bool },
    Refresh { name: String },
    Drop { name: String, if_exists: bool, cascades: bool },
}

/// What follows the name in `CREATE MATERIALIZED VIEW`.
#[derive(Clone)]
pub(crate) struct Definition {
    /// The name in lower case and the value of each option.
    pub options: Vec<(String, String)>,
    pub query: Tokens,
}

fn parser_of(tokens: &[TokenWithSpan]) -> Parser<'static> {
    Parser::new(&GenericDialect).with_tokens_with_locations(tokens.to_vec())
}

fn option_text(value: &ast::Expr) -> String {
    match value {
        ast::Expr::Value(value) => value.clone().into_string().unwrap_or_else(|| value.to_string()),
        ast::Expr::Array(ast::Array { elem: items, .. }) | ast::Expr::Tuple(items) => {
            Vec::from_iter(items.iter().map(option_text)).join(",")
        }
        ast::Expr::Nested(inner) => option_text(inner),
        other => other.to_string(),
    }
}

/// Reads `WITH (name = value, ...)`, if it comes next.
fn options(parser: &mut Parser<'_>) -> Result<Vec<(String, String)>> {
    let pair = |option: SqlOption| match option {
        SqlOption::KeyValue { key, value } => Ok((key.value.to_lowercase(), option_text(&value))),
        other => plan_err!("cannot read the option {other}; write it like chunks = '365,32,32'"),
    };
    parser.parse_options(Keyword::WITH)?.into_iter().map(pair).collect()
}

impl Definition {
    /// Reads `AS query`, with `WITH (...)` before or after it.
    fn of(tokens: &[TokenWithSpan]) -> Result<Definition> {
        let mut parser = parser_of(tokens);
        let mut given = options(&mut parser)?;
        parser.expect_keyword(Keyword::AS)?;
        let mut query = &tokens[parser.index()..];
        while let [rest @ .., last] = query
            && matches!(last.token, Token::Whitespace(_) | Token::SemiColon)
        {
            query = rest;
        }

        // No query has a bracket right after `WITH`.
        let solid =
            Vec::from_iter((0..query.len()).filter(|&index| !matches!(query[index].token, Token::Whitespace(_))));
        let is_with = |index: usize| matches!(&query[index].token, Token::Word(word) if word.keyword == Keyword::WITH);
        if let Some(pair) = solid.windows(2).find(|pair| is_with(pair[0]) && query[pair[1]].token == Token::LParen) {
            let mut parser = parser_of(&query[pair[0]..]);
            given.extend(options(&mut parser)?);
            parser.expect_token(&Token::EOF)?;
            query = &query[..pair[0]];
        }
        Ok(Definition { options: given, query: Tokens(query.to_vec()) })
    }

    /// Reads what [`Definition::text`] wrote.
    pub fn parse(text: &str) -> Result<Definition> {
        Definition::of(&Tokens::new(text, &Parameters::new())?.0)
    }

    pub fn text(&self) -> String {
        let option = |(name, value): &(String, String)| format!("{name} = '{}'", value.replace('\'', "''"));
        let options = Vec::from_iter(self.options.iter().map(option)).join(", ");
        let query = self.query.text();
        if options.is_empty() { format!("AS {query}") } else { format!("WITH ({options}) AS {query}") }
    }
}

/// A name as a new table gets it: in lower case, unless it is quoted.
fn view_name(parser: &mut Parser<'_>) -> Result<String> {
    let name = parser.parse_identifier()?;
    if matches!(parser.peek_token().token, Token::Div | Token::Period) {
        return plan_err!("a view's name is one word, and needs double quotes if it has a slash, as in \"monthly/t\"");
    }
    let name = if name.quote_style.is_some() { name.value } else { name.value.to_lowercase() };
    match name.trim_matches('/') {
        "" => plan_err!("a view needs a name"),
        trimmed => Ok(trimmed.to_owned()),
    }
}

impl Tokens {
    /// The statement, if it is about a materialized view, and whether `EXPLAIN` precedes it.
    pub fn on_view(&self) -> Result<Option<(OnView, bool)>> {
        use Keyword::{CREATE, DROP, EXISTS, IF, MATERIALIZED, NOT, OR, REPLACE, VIEW};

        let is_materialized =
            |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == MATERIALIZED);
        if !self.0.iter().any(is_materialized) {
            return Ok(None);
        }

        let mut parser = parser_of(&self.0);
        let is_explained = parser.parse_keyword(Keyword::EXPLAIN);
        let or_replace = parser.parse_keywords(&[CREATE, OR, REPLACE, MATERIALIZED, VIEW]);
        if or_replace || parser.parse_keywords(&[CREATE, MATERIALIZED, VIEW]) {
            let if_not_exists = parser.parse_keywords(&[IF, NOT, EXISTS]);
            let name = view_name(&mut parser)?;
            let definition = Definition::of(&self.0[parser.index()..])?;
            return Ok(Some((OnView::Create { name, definition, or_replace, if_not_exists }, is_explained)));
        }

        let statement = if parser.parse_keywords(&[Keyword::REFRESH, MATERIALIZED, VIEW]) {
            OnView::Refresh { name: view_name(&mut parser)? }
        } else if parser.parse_keywords(&[DROP, MATERIALIZED, VIEW]) {
            let if_exists = parser.parse_keywords(&[IF, EXISTS]);
            OnView::Drop { name: view_name(&mut parser)?, if_exists, cascades: parser.parse_keyword(Keyword::CASCADE) }
        } else if Vec::from_iter(super::parse::words_of(self).take(6).map(|(word, _)| word.keyword))
            .windows(2)
            .any(|pair| pair == [MATERIALIZED, VIEW])
        {
            return plan_err!(
                "a materialized view takes CREATE [OR REPLACE], REFRESH and DROP, and EXPLAIN before those"
            );
        } else {
            return Ok(None);
        };
        while parser.consume_token(&Token::SemiColon) {}
        parser.expect_token(&Token::EOF)?;
        Ok(Some((statement, is_explained)))
    }
}
