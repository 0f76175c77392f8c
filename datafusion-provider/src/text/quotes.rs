//! Advice for a statement that does not parse because a name lacks its quotes.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

/// The text of `tokens` up to the first space, comma, bracket or semicolon, after any spaces at their start.
fn next_name(tokens: &[TokenWithSpan]) -> String {
    let is_space = |token: &&Token| matches!(token, Token::Whitespace(_));
    let is_end = |token: &&Token| is_space(token) || matches!(token, Token::Comma | Token::RParen | Token::SemiColon);
    let name = tokens.iter().map(|token| &token.token).skip_while(is_space).take_while(|token| !is_end(token));
    name.map(Token::to_string).collect()
}

/// What to write instead, if the statement has a table such as `era/t2m` or a version such as `main~1` without quotes.
pub(super) fn missing_quotes(tokens: &[TokenWithSpan]) -> Option<String> {
    let mut previous = [Keyword::NoKeyword; 2];
    for (index, token) in tokens.iter().enumerate() {
        let Token::Word(word) = &token.token else { continue };
        let name = if word.keyword == Keyword::NoKeyword { String::new() } else { next_name(&tokens[index + 1..]) };
        let is_bare = name.starts_with(char::is_alphabetic) && !name.contains('(');
        match word.keyword {
            Keyword::FROM | Keyword::JOIN | Keyword::INTO | Keyword::UPDATE | Keyword::TABLE
                if is_bare && name.contains('/') =>
            {
                return Some(format!("a table's name that has a slash needs double quotes, as in \"{name}\""));
            }
            Keyword::OF if is_bare && previous == [Keyword::VERSION, Keyword::AS] => {
                return Some(format!("a tag or a branch needs single quotes, as in VERSION AS OF '{name}'"));
            }
            _ => previous = [previous[1], word.keyword],
        }
    }
    None
}
