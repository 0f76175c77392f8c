//! The options of a read or a write, as Spark hands them over.

use std::collections::BTreeMap;
use std::str::FromStr;

use ndlake_core::{Result, fail};

/// Options as text, by their names in lower case and without underscores.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings(pub BTreeMap<String, String>);

impl Settings {
    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The branch that is read or written.
    pub(crate) fn branch(&self) -> &str {
        self.text("branch").unwrap_or("main")
    }

    /// An option whose type explains by itself what it cannot read.
    pub(crate) fn parsed<T: FromStr<Err = ndlake_core::Error>>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(|text| text.trim().parse()).transpose()
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        match text.trim().parse() {
            Ok(number) => Ok(Some(number)),
            Err(_) => fail!(Invalid, "the option {name} takes a number, and not {text:?}"),
        }
    }

    /// An option such as `u,v`. A name that has a comma needs a JSON list.
    pub(crate) fn names(&self, name: &str) -> Option<Vec<String>> {
        let text = self.text(name)?;
        let split = || text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(str::to_owned).collect();
        Some(serde_json::from_str(text).unwrap_or_else(|_| split()))
    }

    /// An option such as `5,4,3`, perhaps in brackets.
    pub(crate) fn numbers<T: FromStr>(&self, name: &str) -> Result<Option<Vec<T>>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let parts = text.trim().trim_matches(['(', ')', '[', ']']).split(',').map(str::trim);
        match parts.filter(|part| !part.is_empty()).map(str::parse).collect() {
            Ok(numbers) => Ok(Some(numbers)),
            Err(_) => fail!(Invalid, "the option {name} takes lengths such as 5,4,3, and not {text:?}"),
        }
    }
}
