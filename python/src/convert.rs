//! Turns Python's arguments into the library's types: attributes, versions, indices and storage options.

use ndlake_core::{At, Attributes, Error, Index, Result, Selection, WriteOptions};
use pyo3::prelude::*;

/// Parses attributes from JSON.
pub fn attributes(json: &str) -> Result<Attributes> {
    serde_json::from_str(json).map_err(|error| Error::Invalid(format!("the attributes are not JSON: {error}")))
}

/// Python's tuple `(version, as_of)`: a version number, tag or branch as text, and a time. Either may be `None`.
#[derive(FromPyObject)]
pub struct When(Option<String>, Option<String>);

impl When {
    pub fn at(&self) -> Result<At> {
        let When(version, as_of) = self;
        let version = version.as_deref().map(At::parse).unwrap_or_default();
        match as_of {
            Some(time) => version.as_of(time),
            None => Ok(version),
        }
    }
}

/// One item of a NumPy-style index, such as each of the three in `tensor[0, 2:5, ...]`.
#[derive(FromPyObject)]
pub enum Term {
    At(i64),
    /// The start, the stop and the step.
    Slice(Option<i64>, Option<i64>, Option<i64>),
    List {
        coordinates: Vec<i64>,
    },
    /// "Ellipsis" for `...`, or "None" for a new axis.
    Word(String),
}

pub fn indices(terms: Vec<Term>) -> Vec<Index> {
    let index = |term| match term {
        Term::At(at) => Index::At(at),
        Term::Slice(start, stop, step) => Index::Slice(start, stop, step),
        Term::List { coordinates } => Index::List(coordinates),
        Term::Word(word) if word == "None" => Index::NewAxis,
        Term::Word(_) => Index::Ellipsis,
    };
    terms.into_iter().map(index).collect()
}

pub fn selection(terms: Vec<Term>, shape: &[u64]) -> Result<Selection> {
    Selection::new(&indices(terms), shape)
}

/// How to store a tensor: a dict with the fields of [`WriteOptions`].
#[derive(Clone, FromPyObject)]
#[pyo3(from_item_all)]
pub struct Storing {
    layout: Option<String>,
    chunks: Option<Vec<u64>>,
    axis_order: Option<Vec<usize>>,
    dims: Option<Vec<String>>,
    /// The bytes of one cell.
    fill: Option<Vec<u8>>,
    codec: Option<String>,
    tolerance: Option<f64>,
    /// As JSON.
    attributes: Option<String>,
}

impl Storing {
    pub fn options(self) -> Result<WriteOptions> {
        let mut options = WriteOptions::default();
        // Without a layout, a dense array is not made sparse by its contents, nor a list of cells dense.
        options.keep_kind = self.layout.is_none();
        options.layout = self.layout.as_deref().unwrap_or("auto").parse()?;
        options.codec = self.codec.map(|codec| codec.parse()).transpose()?;
        options.chunks = self.chunks;
        options.axis_order = self.axis_order;
        options.dims = self.dims;
        options.fill = self.fill;
        options.tolerance = self.tolerance;
        options.attributes = self.attributes.as_deref().map(attributes).transpose()?;
        Ok(options)
    }
}
