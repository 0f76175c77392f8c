//! Groups of flags that several commands take: which version to read, how to store a tensor, and how to read a file.

use std::str::FromStr;

use ndlake_core::{At, Codec, DType, Duplicates, LayoutChoice, Result, Scalar, Snapshot, WriteOptions, fail};
use ndlake_formats::ReadOptions;
use serde_json::Value;

use crate::context::Context;

/// A list with commas, such as `4,256,256`.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text.trim_matches(['(', ')', '[', ']', ' ']).split_terminator(',').map(str::trim);
        let parse = |item: &str| {
            item.parse::<T>().map_err(|_| format!("cannot read {item:?}; write whole numbers like 4,256,256"))
        };
        items.map(parse).collect::<Result<_, _>>().map(List)
    }
}

impl<T: Clone> List<T> {
    pub fn to_vec(&self) -> Vec<T> {
        self.0.clone()
    }
}

/// Parses `KEY=VALUE`. A value that is not valid JSON is taken as text.
fn parse_attribute(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

/// The flags that choose a version to read.
#[derive(clap::Args)]
pub struct When {
    /// A version number, tag or branch; main~1 is the version before main's latest [default: main]
    #[arg(long, value_name = "VERSION")]
    version: Option<String>,
    /// Use the last version made at or before this time, such as 2025-01-31 or '2025-01-31 12:00' (UTC)
    #[arg(long, value_name = "TIME")]
    as_of: Option<String>,
}

impl When {
    /// Whether the user gave `--version` or `--as-of`.
    pub fn is_given(&self) -> bool {
        self.version.is_some() || self.as_of.is_some()
    }

    /// The chosen version, by default the latest on `main`.
    pub fn at(&self) -> Result<At> {
        self.at_on("main")
    }

    /// The chosen version, by default the latest on `branch`. `--as-of` alone searches the history of `branch`.
    pub fn at_on(&self, branch: &str) -> Result<At> {
        let version = At::parse(self.version.as_deref().unwrap_or(branch));
        match &self.as_of {
            Some(time) => version.as_of(time),
            None => Ok(version),
        }
    }

    /// Opens the lake at the chosen version.
    pub fn open(&self, context: &Context, lake: &str) -> Result<Snapshot> {
        context.open(lake)?.at(self.at()?)
    }
}

/// The flags that say how a tensor is stored.
#[derive(clap::Args)]
#[group(id = "storing")]
#[command(next_help_heading = "How to store it")]
pub struct Storing {
    /// How cells are arranged: auto, ftsf (dense chunks), bsgs (sparse blocks) or csf (sparse fibres) [default: auto]
    #[arg(long)]
    layout: Option<LayoutChoice>,
    /// The shape of the chunks or blocks that the tensor is cut into [default: about 1 MiB]
    #[arg(long, value_name = "4,256,256")]
    chunks: Option<List<u64>>,
    /// For the csf layout: the axes by which cells are sorted, outermost first
    #[arg(long, value_name = "2,0,1", conflicts_with = "chunks")]
    axis_order: Option<List<usize>>,
    /// A name for each axis
    #[arg(long, value_name = "t,y,x")]
    dims: Option<List<String>>,
    /// How cells are encoded: auto (smallest), open (other engines can read them in SQL) or raw (bare bytes)
    /// [default: auto]
    #[arg(long)]
    codec: Option<Codec>,
    /// Let each float differ by up to this much, to save space; NaN, infinities, fill values and coordinates stay exact
    #[arg(long, value_name = "ERROR", allow_negative_numbers = true)]
    tolerance: Option<f64>,
}

impl Storing {
    pub fn options(&self) -> WriteOptions {
        let mut options = WriteOptions::default();
        options.layout = self.layout.unwrap_or_default();
        options.codec = self.codec;
        options.chunks = self.chunks.as_ref().map(List::to_vec);
        options.axis_order = self.axis_order.as_ref().map(List::to_vec);
        options.tolerance = self.tolerance;
        options.dims = self.dims.as_ref().map(List::to_vec);
        options
    }
}

/// The flags that say how an input file is read.
#[derive(clap::Args)]
#[command(next_help_heading = "How to read the file")]
pub struct Reading {
    /// Set an attribute; the value is read as JSON if it is valid JSON, and otherwise as text
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_attribute)]
    pub attr: Vec<(String, Value)>,
    /// For a file that lists cells by coordinates: the tensor's shape, if it is larger than the cells reach
    #[arg(long, value_name = "5,4,3")]
    pub shape: Option<List<u64>>,
    /// What to do with a cell that is listed twice: sum, last or error [default: sum; for a query, error]
    #[arg(long, value_name = "RULE")]
    pub duplicates: Option<Duplicates>,
    /// The data type of the values in a text file, such as float32 or int64
    #[arg(long)]
    dtype: Option<DType>,
    /// Whether coordinates count from 0 or 1 [default: 1 for .tns and .mtx, 0 for tables]
    #[arg(long, value_name = "0|1", value_parser = clap::value_parser!(u64).range(0..=1))]
    index_base: Option<u64>,
    /// Whether each row of a table holds coordinates and then a value
    /// [default: true if the last column is called value]
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    coordinates: Option<bool>,
    /// Treat a table's first row as a header, even if it looks like numbers
    #[arg(long)]
    header: bool,
    /// Read a comma in a number as the decimal mark, as in 3,14
    #[arg(long)]
    decimal_comma: bool,
    /// Fail instead of warning if a part of a file is skipped, or something about it has to be guessed
    #[arg(long)]
    strict: bool,
    /// Follow an HDF5 file's links to other files
    #[arg(long)]
    follow_links: bool,
}

impl Reading {
    pub fn options(&self, context: &Context) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.store = context.options();
        options.dtype = self.dtype;
        options.index_base = self.index_base;
        options.coordinates = self.coordinates;
        options.header = self.header;
        options.decimal_comma = self.decimal_comma;
        options.strict = self.strict;
        options.follow_links = self.follow_links;
        options
    }

    /// The options of `storing`, together with `--shape` and `--attr`.
    pub fn write_options(&self, storing: &Storing) -> WriteOptions {
        let mut options = storing.options();
        options.shape = self.shape.as_ref().map(List::to_vec);
        options.attributes = (!self.attr.is_empty()).then(|| self.attr.iter().cloned().collect());
        options
    }
}

/// Parses a fill value into the bytes of one cell.
pub fn parse_fill(text: &str, dtype: DType) -> Result<Vec<u8>> {
    if dtype.is_text() {
        return dtype.join_texts([text]);
    }
    let Ok(value) = text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Float)) else {
        fail!(Invalid, "the fill value {text:?} is not a number")
    };
    // Parsed as an integer, "-0" has lost its sign.
    let value = if text == "-0" { Scalar::Float(-0.0) } else { value };

    let mut cell = Vec::new();
    dtype.encode(value, &mut cell)?;
    Ok(cell)
}
