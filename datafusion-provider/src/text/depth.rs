//! Refuses a statement whose tree would be too deep for the stack, judging by its tokens alone.
//!
//! A *connective* is a word such as `AND`, `JOIN` or `UNION`, and a *term* is what stands between two connectives or
//! commas. Each connective, operator and bracket may add one to the depth of the tree.

use datafusion::error::Result;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use ndlake_core::Error;

use crate::error::external;

/// The greatest depth of a statement's tree. The parser's own limit covers only nesting: it builds a chain such as
/// `a + b + c` in a loop, to any depth.
const MAX_DEPTH: usize = 2048;

/// What stands between two brackets, or between `CASE` and `END`.
#[derive(Default)]
struct Level {
    is_case: bool,
    /// Whether commas chain tables here, as after `FROM` and `WITH`.
    lists_tables: bool,
    /// The number of connectives so far.
    connectives: usize,
    /// The number of operators in the current term.
    operators: usize,
    /// The depth of the current term's deepest bracket.
    deepest_bracket: usize,
    /// The depth of the deepest term that has ended.
    deepest_term: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.connectives + self.deepest_term.max(self.operators + self.deepest_bracket)
    }

    fn end_term(&mut self, connectives: usize) {
        self.deepest_term = self.deepest_term.max(self.operators + self.deepest_bracket);
        self.connectives += connectives;
        self.operators = 0;
        self.deepest_bracket = 0;
    }

    fn add(&mut self, token: &Token, keyword: Keyword) {
        use Keyword::*;
        match (token, keyword) {
            (Token::Comma, _) if self.lists_tables => self.end_term(1 + self.deepest_bracket),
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
pub(super) fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    let mut level = Level::default();
    let mut outer = Vec::new();
    for TokenWithSpan { token, .. } in tokens {
        let keyword = if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
        let closes = matches!(token, Token::RParen | Token::RBracket | Token::RBrace)
            || level.is_case && keyword == Keyword::END;
        if matches!(token, Token::LParen | Token::LBracket | Token::LBrace) || keyword == Keyword::CASE {
            level.operators += usize::from(*token == Token::LBracket);
            outer.push(std::mem::replace(&mut level, Level { is_case: keyword == Keyword::CASE, ..Level::default() }));
        } else if closes && let Some(parent) = outer.pop() {
            level = Level { deepest_bracket: parent.deepest_bracket.max(1 + level.depth()), ..parent };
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
