//! The SQL prompt, with history and completion.

use std::io::IsTerminal;

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use ndlake_core::{Error, Lake, Result};
use ndlake_datafusion::Session;
use rustyline::error::ReadlineError;

use crate::context::{Context, catch_interrupt};
use crate::results::Format;

/// The words that Tab completes besides the lake's own names, separated by spaces.
const KEYWORDS: &str = "SELECT FROM WHERE GROUP ORDER LIMIT BETWEEN JOIN USING INSERT INTO VALUES EXPLAIN ANALYZE \
    VERSION TIMESTAMP value count( min( max( sum( avg( slice( chunks( history( diff( cells( dataset( scan( \
    ndlake.tensors ndlake.versions ndlake.refs";

/// Completes the word before the cursor.
struct Completion {
    /// The names of the lake's tensors and dimensions.
    names: Vec<String>,
}

/// Writes a name as a SQL string if `is_string`, and otherwise as an identifier, in quotes if it needs them.
fn quoted(name: &str, is_string: bool) -> String {
    if is_string {
        format!("'{}'", name.replace('\'', "''"))
    } else if name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_') {
        name.to_owned()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}

impl rustyline::completion::Completer for Completion {
    type Candidate = String;

    fn complete(&self, line: &str, end: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..end].rfind([' ', '\t', '\n', '(', ',']).map_or(0, |at| at + 1);
        let typed = &line[start..end];
        let is_string = typed.starts_with('\'');
        let prefix = typed.trim_start_matches(['"', '\'']).to_lowercase();
        let has_prefix = |word: &str| word.to_lowercase().starts_with(&prefix);

        let mut candidates: Vec<String> =
            self.names.iter().filter(|name| has_prefix(name)).map(|name| quoted(name, is_string)).collect();
        if !is_string {
            candidates.extend(KEYWORDS.split(' ').filter(|keyword| has_prefix(keyword)).map(str::to_owned));
        }
        Ok((start, candidates))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Completion {}
impl rustyline::validate::Validator for Completion {}
impl rustyline::Helper for Completion {}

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

/// Whether `text` holds anything but white space, comments and semicolons.
fn has_tokens(text: &str) -> bool {
    match Tokenizer::new(&GenericDialect, text).tokenize() {
        Ok(tokens) => tokens.iter().any(|token| !matches!(token, Token::Whitespace(_) | Token::SemiColon)),
        Err(_) => true,
    }
}

/// Runs the statements that the user types, or those on standard input if it is no terminal.
pub fn run(context: &Context, lake: &Lake, session: &std::sync::Arc<Session>, format: Format) -> Result<()> {
    let execute = |query: &str| -> Result<()> {
        if !has_tokens(query) {
            return Ok(());
        }
        lake.refresh()?;
        super::query::execute(session, query, format, None)
    };
    if std::io::stdin().is_terminal() { run_interactively(context, lake, execute) } else { run_script(execute) }
}

/// Runs the statements on standard input, and stops at the first failure. The last one needs no semicolon.
fn run_script(execute: impl Fn(&str) -> Result<()>) -> Result<()> {
    let mut text = std::io::read_to_string(std::io::stdin()).map_err(|error| Error::io("standard input", &error))?;
    while let Some(query) = take_statement(&mut text) {
        execute(&query)?;
    }
    execute(&text)
}

/// The names of the tensors and dimensions in the latest version, sorted and without repeats.
fn names_to_complete(context: &Context, lake: &Lake) -> Result<Vec<String>> {
    let tensors = lake.head()?.tensors().unwrap_or_else(|error| {
        context.warn("warning", &format!("names cannot be completed: {error}"));
        Vec::new()
    });
    let mut names = std::collections::BTreeSet::new();
    for tensor in &tensors {
        names.extend(tensor.spec().dim_names());
        names.insert(tensor.name().to_owned());
    }
    Ok(names.into_iter().collect())
}

/// Prompts for statements until the user leaves. A statement that fails is reported, and the prompt goes on.
fn run_interactively(context: &Context, lake: &Lake, execute: impl Fn(&str) -> Result<()>) -> Result<()> {
    let failed = |error: ReadlineError| Error::io("terminal", &std::io::Error::other(error));
    let config = rustyline::Config::builder().completion_type(rustyline::CompletionType::List).build();
    let mut editor = rustyline::Editor::with_config(config).map_err(failed)?;
    editor.set_helper(Some(Completion { names: names_to_complete(context, lake)? }));

    // The prompt works without its history file, so failures to read or write it are ignored.
    let history = std::env::home_dir().unwrap_or_default().join(".ndlake_history");
    let _ = editor.load_history(&history);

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
            if editor.add_history_entry(query.trim()).is_ok() {
                let _ = editor.append_history(&history);
            }
            // Forget any Ctrl-C that stopped an earlier statement, and catch the next one.
            catch_interrupt();
            if let Err(error) = execute(&query) {
                context.warn("error", &crate::flags::explained(&error));
            }
        }
        if !has_tokens(&text) {
            text.clear();
        }
    }
}
