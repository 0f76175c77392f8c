//! Groups of flags that several commands take.

use std::str::FromStr;

use ndlake_core::{
    At, Codec, DType, Duplicates, Lake, LayoutChoice, Result, Scalar, Snapshot, Transaction, Turn, Version,
    WriteOptions, fail,
};
use ndlake_formats::ReadOptions;
use serde_json::Value;

use crate::context::Context;
use crate::print::{count, size};

/// A list with commas, such as `4,256,256`.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text.trim_matches(['(', ')', '[', ']', ' ']).split_terminator(',').map(str::trim);
        items
            .map(|item| item.parse().map_err(|_| format!("cannot read {item:?}; write whole numbers like 4,256,256")))
            .collect::<Result<_, _>>()
            .map(List)
    }
}

fn parse_attribute(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

#[derive(clap::Args)]
pub struct When {
    /// A version number, tag or branch; main~1 is the version before main [default: main]
    #[arg(long, value_name = "VERSION")]
    version: Option<String>,
    /// The last version at or before a time, such as 2025-01-31 or '2025-01-31 12:00' (UTC)
    #[arg(long, value_name = "TIME")]
    as_of: Option<String>,
}

impl When {
    pub fn is_given(&self) -> bool {
        self.version.is_some() || self.as_of.is_some()
    }

    pub fn at(&self) -> Result<At> {
        self.at_on("main")
    }

    /// Without --version, a time is one of `branch`.
    pub fn at_on(&self, branch: &str) -> Result<At> {
        let line = At::parse(self.version.as_deref().unwrap_or(branch));
        self.as_of.as_ref().map_or(Ok(line.clone()), |time| line.as_of(time))
    }

    pub fn open(&self, context: &Context, lake: &str) -> Result<Snapshot> {
        context.open(lake)?.at(self.at()?)
    }
}

#[derive(clap::Args)]
pub struct Target {
    /// What the version is for
    #[arg(short, long)]
    message: Option<String>,
    /// The branch to commit to
    #[arg(long, default_value = "main")]
    pub branch: String,
}

impl Target {
    pub fn message(&self, default: String) -> String {
        self.message.clone().unwrap_or(default)
    }
}

#[derive(clap::Args)]
pub struct Commit {
    #[command(flatten)]
    pub target: Target,
    /// Do nothing if a commit with this key has landed
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

impl Commit {
    /// Begins the transaction; `None` if a commit with the same key has landed, which it then reports.
    fn begin(&self, context: &Context, lake: &Lake) -> Result<Option<Transaction>> {
        let mut tx = lake.begin_on(&self.target.branch)?;
        let Some(number) = self.idempotency_key.as_ref().map_or(Ok(None), |key| tx.set_idempotency_key(key))? else {
            return Ok(Some(tx));
        };
        context.report(&lake.versions()?[number as usize - 1], || format!("already committed as version {number}"))?;
        Ok(None)
    }

    /// Commits what `change` does, and reports the version. `message` is the default one.
    pub fn run(
        &self,
        context: &Context,
        lake: &Lake,
        message: String,
        change: impl FnOnce(Transaction) -> Result<Transaction>,
    ) -> Result<()> {
        let Some(tx) = self.begin(context, lake)? else { return Ok(()) };
        let tx = change(tx)?;
        warn_of_duplicates(context, tx.duplicates_found());
        report_version(context, &context.progress("committing", None, || tx.commit(&self.target.message(message)))?)
    }

    /// [`Commit::run`] for a change that has warnings. With `takes_turns`, it is made again after another writer's
    /// that it conflicts with.
    pub fn run_in_turn(
        &self,
        context: &Context,
        lake: &Lake,
        message: String,
        takes_turns: bool,
        change: impl Fn(&mut Transaction) -> Result<Vec<String>>,
    ) -> Result<()> {
        let Some(mut tx) = self.begin(context, lake)? else { return Ok(()) };
        let message = self.target.message(message);
        loop {
            let warnings = change(&mut tx)?;
            let duplicates = tx.duplicates_found();
            let commit = || {
                if takes_turns { tx.commit_or_begin_again(&message) } else { tx.commit(&message).map(Turn::Committed) }
            };
            match context.progress("committing", None, commit)? {
                Turn::Lost(next) => tx = *next,
                Turn::Committed(version) => {
                    warnings.iter().for_each(|warning| context.warn("warning", warning));
                    warn_of_duplicates(context, duplicates);
                    return report_version(context, &version);
                }
            }
        }
    }
}

fn warn_of_duplicates(context: &Context, found: u64) {
    if found > 0 {
        let cells = count(found, "cell");
        let advice = "--duplicates sum|last|error says what to do, and the default is sum";
        context.warn("warning", &format!("{cells} repeated a coordinate; {advice}"));
    }
}

pub fn report_version(context: &Context, version: &Version) -> Result<()> {
    context.report(version, || {
        format!(
            "version {}: {} changed, {} added",
            version.number,
            count(version.tensors_changed, "tensor"),
            size(version.bytes_added)
        )
    })
}

#[derive(clap::Args)]
#[group(id = "storing")]
#[command(next_help_heading = "How to store it")]
pub struct Storing {
    /// auto, ftsf (dense chunks), bsgs (sparse blocks) or csf (sparse fibres) [default: auto]
    #[arg(long)]
    layout: Option<LayoutChoice>,
    /// The shape of a chunk or block [default: about 1 MiB]
    #[arg(long, value_name = "4,256,256")]
    chunks: Option<List<u64>>,
    /// For csf: the axes from the outermost on
    #[arg(long, value_name = "2,0,1", conflicts_with = "chunks")]
    axis_order: Option<List<usize>>,
    /// A name for each axis
    #[arg(long, value_name = "t,y,x")]
    dims: Option<List<String>>,
    /// auto; open for cells that other engines read in SQL; or raw for bare bytes [default: auto]
    #[arg(long)]
    codec: Option<Codec>,
    /// Let each float differ by up to this much, to save space; NaN, infinities, fill values and coordinates stay exact
    #[arg(long, value_name = "ERROR", allow_negative_numbers = true)]
    tolerance: Option<f64>,
}

impl Storing {
    pub fn options(&self) -> WriteOptions {
        let mut options = WriteOptions::default();
        (options.layout, options.codec) = (self.layout.unwrap_or_default(), self.codec);
        (options.chunks, options.axis_order) =
            (self.chunks.clone().map(|list| list.0), self.axis_order.clone().map(|list| list.0));
        options.tolerance = self.tolerance;
        options.dims = self.dims.clone().map(|list| list.0);
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "How to read the file")]
pub struct Reading {
    /// Set an attribute; the value is JSON or else text
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_attribute)]
    pub attr: Vec<(String, Value)>,
    /// For a list of cells: the tensor's shape, if its last slices are empty
    #[arg(long, value_name = "5,4,3")]
    pub shape: Option<List<u64>>,
    /// sum, last or error: what to do with a coordinate that is given twice [default: sum; for a query, error]
    #[arg(long, value_name = "RULE")]
    pub duplicates: Option<Duplicates>,
    /// The dtype of the values in a text file
    #[arg(long)]
    dtype: Option<DType>,
    /// Whether coordinates count from 0 or 1 [default: 1 for .tns and .mtx, 0 for tables]
    #[arg(long, value_name = "0|1", value_parser = clap::value_parser!(u64).range(0..=1))]
    index_base: Option<u64>,
    /// The table lists coordinates and then a value [default: if its last column is called value]
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    coordinates: Option<bool>,
    /// The table's first row is a header, even if it looks like numbers
    #[arg(long)]
    header: bool,
    /// Commas are decimal marks
    #[arg(long)]
    decimal_comma: bool,
    /// Fail if anything in a file is skipped or assumed
    #[arg(long)]
    strict: bool,
    /// Follow an HDF5 file's links to other files
    #[arg(long)]
    follow_links: bool,
}

impl Reading {
    pub fn options(&self, context: &Context) -> ReadOptions {
        let mut options = ReadOptions::default();
        (options.store, options.dtype, options.index_base) = (context.options(), self.dtype, self.index_base);
        (options.coordinates, options.header, options.decimal_comma) =
            (self.coordinates, self.header, self.decimal_comma);
        (options.strict, options.follow_links) = (self.strict, self.follow_links);
        options
    }

    pub fn write_options(&self, storing: &Storing) -> WriteOptions {
        let mut options = storing.options();
        options.shape = self.shape.clone().map(|list| list.0);
        options.attributes = (!self.attr.is_empty()).then(|| self.attr.iter().cloned().collect());
        options
    }
}

pub fn parse_fill(text: &str, dtype: DType) -> Result<Vec<u8>> {
    if dtype.is_text() {
        return dtype.join_texts([text]);
    }
    let Ok(value) = text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Float)) else {
        fail!(Invalid, "the fill value {text:?} is not a number")
    };
    let mut cell = Vec::new();
    dtype.encode(if text == "-0" { Scalar::Float(-0.0) } else { value }, &mut cell).map(|()| cell)
}
