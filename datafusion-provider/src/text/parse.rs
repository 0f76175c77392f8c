//! Splits a statement into tokens and parses it. To DataFusion's SQL it adds time travel, `^` as a power, the
//! negation of unsigned integers, and a query that is only `FROM t`.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, CastKind, SelectFlavor, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Span, Token, TokenWithSpan, Tokenizer, Word};

use super::depth::check_depth;
use super::parameters::{Parameters, bind_parameters};
use super::quotes::missing_quotes;
use crate::udfs::SIGNED;

/// A statement as tokens, with its parameters in place.
#[derive(Clone, PartialEq)]
pub(crate) struct Tokens(pub(super) Vec<TokenWithSpan>);

/// Rewrites `VERSION AS OF x` as `(version => x)`, and `TIMESTAMP AS OF x` as `(as_of => x)`. The parser's dialects
/// that know these clauses take no tags and have no "quoted" names.
fn travel_as_arguments(tokens: &mut Vec<TokenWithSpan>) {
    let mut at = 0;
    while at < tokens.len() {
        let is_space = |index: &usize| matches!(tokens[*index].token, Token::Whitespace(_));
        let next = Vec::from_iter((at..tokens.len()).filter(|index| !is_space(index)).take(5));
        let is = |position: usize, keyword: &str| match next.get(position).map(|&index| &tokens[index].token) {
            Some(Token::Word(word)) => word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword),
            _ => false,
        };
        let clauses = [("VERSION", "version"), ("TIMESTAMP", "as_of")];
        let argument = clauses.into_iter().find(|(keyword, _)| is(0, keyword) && is(1, "AS") && is(2, "OF"));
        if let (Some((_, name)), Some(&value)) = (argument, next.get(3 + usize::from(is(3, "TIMESTAMP"))))
            && matches!(
                tokens[value].token,
                Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::Question
            )
        {
            let clause = [
                Token::LParen,
                Token::make_word(name, None),
                Token::RArrow,
                tokens[value].token.clone(),
                Token::RParen,
            ];
            tokens.splice(at..=value, clause.map(TokenWithSpan::wrap));
        }
        at += 1;
    }
}

/// Replaces `^` and `**` with the token `^@`, which binds as tightly as a power must. The parser's own `^` binds more
/// loosely than `+`.
fn mark_powers(tokens: &mut Vec<TokenWithSpan>) -> Result<()> {
    if tokens.iter().any(|token| token.token == Token::CaretAt) {
        return plan_err!("there is no operator ^@; use starts_with");
    }

    // `**` arrives as two tokens.
    tokens.dedup_by(|next, before| {
        let is_power = [&next.token, &before.token] == [&Token::Mul; 2];
        if is_power {
            before.token = Token::Caret;
        }
        is_power
    });
    for token in tokens.iter_mut() {
        if token.token == Token::Caret {
            token.token = Token::CaretAt;
        }
    }
    Ok(())
}

/// Turns the operator that [`mark_powers`] has borrowed into a power.
fn read_power(expr: &mut ast::Expr) {
    match expr {
        ast::Expr::BinaryOp { op: op @ BinaryOperator::PGStartsWith, .. } => *op = BinaryOperator::PGExp,
        // In `2 ^ x::INT` the cast is of the exponent.
        ast::Expr::Cast { kind: CastKind::DoubleColon, expr: inner, .. } => {
            let ast::Expr::BinaryOp { left, op: BinaryOperator::PGExp, right } = &**inner else { return };
            let base = left.clone();
            *inner = right.clone();
            *expr = ast::Expr::BinaryOp { left: base, op: BinaryOperator::PGExp, right: Box::new(expr.clone()) };
        }
        _ => {}
    }
}

/// Wraps the operand of a minus sign in a function that makes an unsigned integer signed.
fn read_minus(expr: &mut ast::Expr) {
    let ast::Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr: operand } = expr else { return };
    if matches!(**operand, ast::Expr::Value(_) | ast::Expr::Interval(_) | ast::Expr::UnaryOp { .. }) {
        return;
    }
    let given = std::mem::replace(&mut **operand, ast::Expr::value(ast::Value::Null));
    let args = vec![ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(given))];
    **operand = ast::Expr::Function(ast::Function {
        name: ast::Ident::new(SIGNED).into(),
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        parameters: ast::FunctionArguments::None,
        uses_odbc_syntax: false,
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    });
}

/// Changes the parser's tree where ndlake's SQL differs from DataFusion's.
struct Additions;

impl VisitorMut for Additions {
    type Break = Infallible;

    /// `FROM t` alone selects all columns.
    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Infallible> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![ast::SelectItem::Wildcard(Default::default())];
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Infallible> {
        read_power(expr);
        read_minus(expr);
        ControlFlow::Continue(())
    }
}

fn read_additions(statement: &mut Statement) {
    let ControlFlow::Continue(()) = match statement {
        Statement::Statement(inner) => inner.visit(&mut Additions),
        Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => query.visit(&mut Additions),
        Statement::Explain(explain) => return read_additions(&mut explain.statement),
        _ => return,
    };
}

impl Tokens {
    pub fn new(sql: &str, parameters: &Parameters) -> Result<Tokens> {
        let mut tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().map_err(ParserError::from)?;
        check_depth(&tokens)?;
        travel_as_arguments(&mut tokens);
        Ok(Tokens(bind_parameters(tokens, parameters)?))
    }

    pub fn parse(&self) -> Result<Statement> {
        let mut tokens = self.0.clone();
        mark_powers(&mut tokens)?;
        let parsed = DFParserBuilder::new(tokens).build()?.parse_statements();
        if parsed.is_err()
            && let Some(advice) = missing_quotes(&self.0)
        {
            return plan_err!("{advice}");
        }
        let mut statements = parsed?;
        let Some(mut statement) = statements.pop_front().filter(|_| statements.is_empty()) else {
            return plan_err!("give exactly one SQL statement");
        };
        read_additions(&mut statement);
        Ok(statement)
    }

    /// Whether the statement may select all columns, with `*` or with a bare `FROM`.
    pub fn has_wildcard(&self) -> bool {
        let solid = Vec::from_iter(
            self.0.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_))),
        );
        let is = |token: &Token, keywords: &[Keyword]| matches!(token, Token::Word(word) if keywords.contains(&word.keyword));
        let starts_selection = |pair: &[&Token]| match pair[1] {
            Token::Mul => {
                is(pair[0], &[Keyword::SELECT, Keyword::DISTINCT]) || matches!(pair[0], Token::Comma | Token::Period)
            }
            next => is(next, &[Keyword::FROM]) && (is(pair[0], &[Keyword::AS]) || *pair[0] == Token::LParen),
        };
        solid.first().is_some_and(|first| is(first, &[Keyword::FROM])) || solid.windows(2).any(starts_selection)
    }

    /// Text that gives these tokens again.
    pub fn text(&self) -> String {
        let quoted = |text: &str, mark: char| format!("{mark}{}{mark}", text.replace(mark, &format!("{mark}{mark}")));
        let spelled = |token: &TokenWithSpan| {
            let text = match &token.token {
                Token::SingleQuotedString(text) => quoted(text, '\''),
                Token::Word(Word { value, quote_style: Some(mark @ ('"' | '`')), .. }) => quoted(value, *mark),
                other => other.to_string(),
            };
            // A token that was put in has no spaces around it.
            if token.span == Span::empty() { format!(" {text} ") } else { text }
        };
        self.0.iter().map(spelled).collect::<String>().trim().to_owned()
    }
}

/// Each word of a statement, with whether a bracket follows it.
pub(crate) fn words_of(tokens: &Tokens) -> impl Iterator<Item = (&Word, bool)> {
    let mut solid =
        tokens.0.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_))).peekable();
    std::iter::from_fn(move || {
        let word = solid.find_map(|token| if let Token::Word(word) = token { Some(word) } else { None })?;
        Some((word, solid.peek() == Some(&&Token::LParen)))
    })
}

/// Parses one statement of DataFusion's SQL in which `^` is a power, and a table may be followed by
/// `VERSION AS OF 3`, `VERSION AS OF 'tag'` or `TIMESTAMP AS OF '...'`.
pub fn parse(sql: &str) -> Result<Statement> {
    Tokens::new(sql, &Parameters::new())?.parse()
}

/// Whether a statement calls `files`, and so may need no lake.
pub fn calls_files(sql: &str) -> bool {
    let tokens = Tokens(Tokenizer::new(&GenericDialect, sql).tokenize_with_location().unwrap_or_default());
    words_of(&tokens).any(|(word, is_called)| is_called && word.value.eq_ignore_ascii_case("files"))
}
