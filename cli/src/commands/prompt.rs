//! The SQL prompt, with history and completion.

use std::io::IsTerminal;

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use ndlake_core::{Error, Lake, Result};
use ndlake_datafusion::Session;
use rustyline::error::ReadlineError;

use crate::context::{Context, catch_interrupt};
use crate::results::Format;

const WORDS: &str = "SELECT FROM WHERE GROUP ORDER LIMIT BETWEEN JOIN USING INSERT INTO VALUES EXPLAIN ANALYZE VERSION TIMESTAMP value count( min( max( sum( avg( slice( chunks( history( diff( cells( dataset( scan( ndlake.tensors ndlake.versions ndlake.refs";

struct Names(Vec<String>);

impl rustyline::completion::Completer for Names {
    type Candidate = String;

    fn complete(&self, line: &str, end: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..end].rfind([' ', '\t', '\n', '(', ',']).map_or(0, |at| at + 1);
        let word = line[start..end].trim_start_matches(['"', '\'']).to_lowercase();
        let is_text = line[start..end].starts_with('\'');
        let quoted =
            |name: &String| match name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_') {
                _ if is_text => format!("'{}'", name.replace('\'', "''")),
                true => name.clone(),
                false => format!("\"{}\"", name.replace('"', "\"\"")),
            };
        let names = self.0.iter().filter(|name| name.to_lowercase().starts_with(&word)).map(quoted);
        Ok((
            start,
            names
                .chain(
                    WORDS
                        .split(' ')
                        .filter(|known| !is_text && known.to_lowercase().starts_with(&word))
                        .map(str::to_owned),
                )
                .collect(),
        ))
    }
}

impl rustyline::hint::Hinter for Names {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Names {}
impl rustyline::validate::Validator for Names {}
impl rustyline::Helper for Names {}

/// Removes and returns the first statement that a semicolon ends.
fn take_statement(text: &mut String) -> Option<String> {
    let ends_there = |end: &usize| {
        Tokenizer::new(&GenericDialect, &text[..=*end])
            .tokenize()
            .is_ok_and(|tokens| tokens.last() == Some(&Token::SemiColon))
    };
    let end = text.match_indices(';').map(|(at, _)| at).find(ends_there)?;
    Some(text.drain(..=end).collect())
}

fn has_tokens(text: &str) -> bool {
    !Tokenizer::new(&GenericDialect, text)
        .tokenize()
        .is_ok_and(|tokens| tokens.iter().all(|token| matches!(token, Token::Whitespace(_) | Token::SemiColon)))
}

pub fn run(context: &Context, lake: &Lake, session: &std::sync::Arc<Session>, format: Format) -> Result<()> {
    let execute = |query: &str| {
        if has_tokens(query) {
            lake.refresh().and_then(|()| super::query::execute(session, query, format, None))
        } else {
            Ok(())
        }
    };
    if !std::io::stdin().is_terminal() {
        let mut text =
            std::io::read_to_string(std::io::stdin()).map_err(|error| Error::io("standard input", &error))?;
        return std::iter::from_fn(|| take_statement(&mut text))
            .try_for_each(|query| execute(&query))
            .and_then(|()| execute(&text));
    }
    let failed = |error: ReadlineError| Error::io("terminal", &std::io::Error::other(error));
    let mut editor = rustyline::Editor::with_config(
        rustyline::Config::builder().completion_type(rustyline::CompletionType::List).build(),
    )
    .map_err(failed)?;
    let names = lake
        .head()?
        .tensors()
        .unwrap_or_else(|error| {
            context.warn("warning", &format!("names cannot be completed: {error}"));
            Vec::new()
        })
        .iter()
        .flat_map(|tensor| tensor.spec().dim_names().into_iter().chain([tensor.name().to_owned()]))
        .collect::<std::collections::BTreeSet<_>>();
    editor.set_helper(Some(Names(names.into_iter().collect())));
    // The prompt works without its history file.
    let history = std::env::home_dir().unwrap_or_default().join(".ndlake_history");
    editor.load_history(&history).ok();
    crate::print::note("End a statement with a semicolon. Tab completes names, and Ctrl-D leaves.");
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "ndlake> " } else { "     -> " }) {
            Ok(line) if text.is_empty() && ["exit", "quit", "\\q"].contains(&line.trim().trim_end_matches(';')) => {
                return Ok(());
            }
            Ok(line) => text += &(line + "\n"),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(failed(error)),
        }
        while let Some(query) = take_statement(&mut text) {
            editor.add_history_entry(query.trim()).and_then(|_| editor.append_history(&history)).ok();
            catch_interrupt();
            execute(&query).unwrap_or_else(|error| context.warn("error", &error.to_string()));
        }
        if !has_tokens(&text) {
            text.clear();
        }
    }
}
