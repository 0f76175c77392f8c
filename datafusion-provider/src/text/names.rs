//! Lets names match in any letter case, if that is unambiguous.
//!
//! A name without quotes is read in lower case, unless the lake has it exactly as it is typed. Only if the statement
//! then cannot be planned are its names matched with those that differ in case.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Word};

use super::parse::{Tokens, words_of};

#[derive(Default)]
pub(crate) struct Spellings {
    /// The names of the tables and columns that have been seen.
    pub known: BTreeSet<String>,
    /// Whether planning has failed with the exact names, so that names now match in any case.
    is_lenient: bool,
}

impl Spellings {
    /// From now on names match in any case, also those that the statement itself gives in quotes after `AS`.
    pub fn be_lenient(&mut self, tokens: &Tokens) {
        self.is_lenient = true;
        let words = Vec::from_iter(words_of(tokens).map(|(word, _)| word));
        let aliases = words.windows(2).filter(|pair| pair[0].keyword == Keyword::AS && pair[1].quote_style.is_some());
        self.known.extend(aliases.map(|pair| pair[1].value.clone()));
    }

    /// For each name after `USING` that the tables spell in several ways, keeps one spelling. Returns the kept
    /// spellings.
    pub fn unify(&mut self, tokens: &Tokens) -> Vec<String> {
        let after_using = words_of(tokens).map(|(word, _)| word).skip_while(|word| word.keyword != Keyword::USING);
        let mut unified = Vec::new();
        for lower in after_using.map(|word| word.value.to_lowercase()) {
            let alike = Vec::from_iter(self.known.iter().filter(|known| known.to_lowercase() == lower).cloned());
            if let [first, others @ ..] = &alike[..]
                && !others.is_empty()
            {
                self.known.retain(|known| !others.contains(known));
                unified.push(first.clone());
            }
        }
        unified
    }

    /// `is_new` says that the word may name a table that is about to be made, and so must not match another.
    fn spelling_of(&self, word: &Word, is_new: bool) -> String {
        let lower = word.value.to_lowercase();
        let plain = if word.quote_style.is_some() { &word.value } else { &lower };
        let mut alike = self.known.iter().filter(|known| known.to_lowercase() == lower);
        match (alike.next(), alike.next()) {
            _ if self.known.contains(&word.value) => word.value.clone(),
            (Some(only), None) if self.is_lenient && !is_new => only.clone(),
            _ => plain.clone(),
        }
    }

    /// The statement with each name respelled as the table or column that it refers to.
    pub fn apply(&self, tokens: &Tokens) -> Tokens {
        let mut spelled = tokens.clone();
        let mut is_new = false;
        for token in &mut spelled.0 {
            if let Token::Word(word) = &mut token.token {
                word.value = self.spelling_of(word, is_new);
                // The word after these keywords may name a table that is about to be made.
                is_new = matches!(word.keyword, Keyword::TABLE | Keyword::VIEW)
                    || is_new && matches!(word.keyword, Keyword::IF | Keyword::NOT | Keyword::EXISTS);
            }
        }
        spelled
    }
}
