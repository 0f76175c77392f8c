//! From the text of a statement to its tree: tokens, parameters, the case of names, and the parser.

mod depth;
mod materialized;
mod names;
mod parameters;
mod parse;
mod quotes;

pub(crate) use materialized::{Definition, OnView};
pub(crate) use names::Spellings;
pub use parameters::Parameters;
pub(crate) use parse::{Tokens, words_of};
pub use parse::{calls_files, parse};
