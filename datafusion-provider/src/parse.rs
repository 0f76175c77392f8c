//! The parser, for time travel and within limits.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use ndlake_core::Error;

use crate::exec::external;

use crate::parameters::{Parameters, bound};

/// The parser limits nesting, but builds a chain such as `a + b + c` in a loop, to any depth.
const MAX_DEPTH: usize = 2048;

/// What stands between two brackets, or between `CASE` and `END`.
#[derive(Default)]
struct Level {
    is_case: bool,
    /// Whether commas chain tables here, as after `FROM` and `WITH`.
    lists_tables: bool,
    /// The words that chain terms: `AND`, `JOIN`, `UNION` and their like.
    links: usize,
    /// The operators of the current term, and the depth of its deepest bracket.
    operators: usize,
    inner: usize,
    deepest_term: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.links + self.deepest_term.max(self.operators + self.inner)
    }

    fn end_term(&mut self, links: usize) {
        self.deepest_term = self.deepest_term.max(self.operators + self.inner);
        (self.links, self.operators, self.inner) = (self.links + links, 0, 0);
    }

    fn add(&mut self, token: &Token, keyword: Keyword) {
        use Keyword::*;
        match (token, keyword) {
            (Token::Comma, _) if self.lists_tables => self.end_term(1 + self.inner),
            (Token::Comma, _) => self.end_term(0),
            (_, WHEN | THEN | ELSE) if self.is_case => self.end_term(0),
            (_, FROM | WITH) => self.lists_tables = true,
            (_, SELECT | VALUES | WHERE | GROUP | ORDER) => self.lists_tables = false,
            (_, AND | OR | XOR | UNION | EXCEPT | INTERSECT | MINUS | JOIN | APPLY | PIVOT | UNPIVOT) => {
                self.end_term(1)
            }
            (
                _,
                IS | NOTNULL | IN | LIKE | ILIKE | RLIKE | REGEXP | SIMILAR | BETWEEN | AT | COLLATE | DIV | OVERLAPS
                | MEMBER | NOT,
            ) => self.operators += 1,
            (
                Token::Word(_)
                | Token::Number(..)
                | Token::SingleQuotedString(_)
                | Token::Whitespace(_)
                | Token::Period,
                _,
            ) => {}
            _ => self.operators += 1,
        }
    }
}

/// Refuses a statement whose tree could be too deep for the stack. Lists may have any length.
fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut level, mut outer) = (Level::default(), Vec::new());
    for TokenWithSpan { token, .. } in tokens {
        let keyword = if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
        let closes = matches!(token, Token::RParen | Token::RBracket | Token::RBrace)
            || level.is_case && keyword == Keyword::END;
        if matches!(token, Token::LParen | Token::LBracket | Token::LBrace) || keyword == Keyword::CASE {
            level.operators += usize::from(*token == Token::LBracket);
            outer.push(std::mem::replace(&mut level, Level { is_case: keyword == Keyword::CASE, ..Level::default() }));
        } else if closes && let Some(parent) = outer.pop() {
            level = Level { inner: parent.inner.max(1 + level.depth()), ..parent };
        } else {
            level.add(token, keyword);
        }
        if level.depth() + outer.len() > MAX_DEPTH {
            return Err(external(Error::Limit(format!(
                "the statement chains operators, joins or unions beyond the limit of {MAX_DEPTH}; use IN, VALUES or several statements"
            ))));
        }
    }
    Ok(())
}

/// Parses one statement of DataFusion's SQL in which a table may be followed by
/// `VERSION AS OF 3`, `VERSION AS OF 'tag'` or `TIMESTAMP AS OF '...'`.
pub fn parse(sql: &str) -> Result<Statement> {
    parse_with(sql, &Parameters::new())
}

pub(crate) fn parse_with(sql: &str, parameters: &Parameters) -> Result<Statement> {
    let mut tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().map_err(ParserError::from)?;
    check_depth(&tokens)?;
    // The dialects that know these clauses take no tags and have no "quoted" names. So each
    // clause becomes the named argument that the table functions take too.
    let mut at = 0;
    while at < tokens.len() {
        let next: Vec<usize> =
            (at..tokens.len()).filter(|&index| !matches!(tokens[index].token, Token::Whitespace(_))).take(5).collect();
        let is = |position: usize, keyword: &str| {
            next.get(position).is_some_and(|&index| matches!(&tokens[index].token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword)))
        };
        let argument = [("VERSION", "version"), ("TIMESTAMP", "as_of")]
            .into_iter()
            .find(|(keyword, _)| is(0, keyword) && is(1, "AS") && is(2, "OF"));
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
    let mut statements = DFParserBuilder::new(bound(tokens, parameters)?).build()?.parse_statements()?;
    match (statements.pop_front(), statements.is_empty()) {
        (Some(statement), true) => Ok(statement),
        _ => plan_err!("give exactly one SQL statement"),
    }
}

/// Whether a statement calls `files`, and so may need no lake.
pub fn calls_files(sql: &str) -> bool {
    let mut tokens = Tokenizer::new(&GenericDialect, sql).tokenize().unwrap_or_default();
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    tokens
        .windows(2)
        .any(|pair| matches!(pair, [Token::Word(word), Token::LParen] if word.value.eq_ignore_ascii_case("files")))
}
