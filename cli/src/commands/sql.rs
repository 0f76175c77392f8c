//! `ndlake sql`: sets up a session, and runs one statement or the prompt in it.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use ndlake_core::{At, Lake, Result, Transaction, fail};
use ndlake_datafusion::datafusion::common::ScalarValue;
use ndlake_datafusion::datafusion::common::utils::SingleRowListArrayBuilder;
use ndlake_datafusion::{Parameters, Session, SharedTransaction};
use serde_json::Value;

use crate::args::When;
use crate::context::Context;
use crate::results::Format;

/// How many characters of a statement become the message of its version.
const MESSAGE_LENGTH: usize = 200;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  ndlake sql ./lake 'SELECT avg(value) FROM "era/u" WHERE month = 0'
  ndlake sql ./lake "SELECT * FROM history('weights', '7, 0:3')"
  ndlake sql ./lake 'SELECT * FROM weights VERSION AS OF 3' -o cells.parquet
  ndlake sql "SELECT file, max(value) FROM files('data/**/*.nc', 'u') GROUP BY file""#)]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL. It can be left out if the query calls files(...)
    lake: String,
    /// One SQL statement; leave it out to open a prompt, or to run the statements on standard input
    query: Option<String>,
    /// The format of the result [default: by the ending of the output file's name, or else table]
    #[arg(long)]
    format: Option<Format>,
    /// Save the result to this file instead of printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Let the query use a Parquet, Arrow, CSV or GeoJSON file or a Delta table as the table NAME; can be repeated
    #[arg(long = "table", value_name = "NAME=FILE", value_parser = parse_pair)]
    tables: Vec<(String, String)>,
    /// Give the parameter $NAME a value, read as JSON if it is valid JSON and otherwise as text; can be repeated
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_pair)]
    parameters: Vec<(String, String)>,
    /// If the statement changes the lake, refresh the stale materialized views in the same version
    #[arg(long, requires = "query", conflicts_with = "as_of")]
    refresh: bool,
    #[command(flatten)]
    when: When,
}

/// Splits `NAME=VALUE` at the first `=`.
fn parse_pair(text: &str) -> std::result::Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write a name, = and what it stands for")
}

/// The SQL value for a JSON value. Returns `None` for an object, and for an array whose items have no common type.
fn constant(json: &Value) -> Option<ScalarValue> {
    Some(match json {
        Value::Null => ScalarValue::Null,
        Value::Bool(truth) => (*truth).into(),
        Value::Number(number) => number
            .as_i64()
            .map(ScalarValue::from)
            .or(number.as_u64().map(Into::into))
            .or(number.as_f64().map(Into::into))?,
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => {
            let has_floats = items.iter().any(Value::is_f64);
            let items =
                items.iter().map(|item| if has_floats { item.as_f64().map(Into::into) } else { constant(item) });
            let items = ScalarValue::iter_to_array(items.collect::<Option<Vec<_>>>()?).ok()?;
            SingleRowListArrayBuilder::new(items).build_list_scalar()
        }
        Value::Object(_) => return None,
    })
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let format = self.output_format(context)?;

        // If the lake is left out, the query has been parsed as the first argument.
        let has_no_lake = self.query.is_none()
            && ndlake_datafusion::internal::calls_files(&self.lake)
            && !Path::new(&self.lake).exists();
        let lake = if has_no_lake { None } else { Some(context.open(&self.lake)?) };
        let query = if has_no_lake { Some(&self.lake) } else { self.query.as_ref() };
        if query.is_none() && (self.output.is_some() || !self.parameters.is_empty()) {
            fail!(Invalid, "--output and --param go with a query");
        }

        let transaction = lake.filter(|_| self.refresh).map(|lake| self.begin(lake)).transpose()?;
        let session = std::sync::Arc::new(match lake {
            _ if let Some(transaction) = &transaction => Session::in_transaction(transaction)?,
            Some(lake) => Session::for_query(lake, self.when.at()?, query.map_or("", String::as_str))?,
            None if self.when.is_given() => fail!(Invalid, "--version and --as-of need a lake"),
            None => Session::without_lake(&context.options())?,
        });
        for (name, location) in &self.tables {
            session.add_file(name, location)?;
        }

        if let (None, Some(lake)) = (query, lake) {
            return super::prompt::run(context, lake, &session, format);
        }
        let query = query.unwrap_or(&self.lake);
        super::query::execute_with(&session, query, self.parameter_values(), format, self.output.as_deref())?;

        if let Some(tx) = transaction.and_then(|shared| shared.take()).filter(Transaction::has_changes) {
            let message = String::from_iter(query.trim().chars().take(MESSAGE_LENGTH));
            context.progress("refreshing", None, || ndlake_datafusion::refresh_in(tx)?.commit(&message))?;
        }
        Ok(())
    }

    /// The transaction in which `--refresh` runs the statement.
    fn begin(&self, lake: &Lake) -> Result<SharedTransaction> {
        match self.when.at()? {
            At::Head => lake.begin().map(SharedTransaction::new),
            At::Name(branch) => lake.begin_on(&branch).map(SharedTransaction::new),
            version => fail!(Invalid, "--refresh needs a branch, and version {version} is read-only"),
        }
    }

    /// The format that `--format` gives, or else the output's name, or else `--json`.
    fn output_format(&self, context: &Context) -> Result<Format> {
        let extension = self.output.as_deref().and_then(Path::extension).unwrap_or_default();
        let by_extension = Format::from_str(&extension.to_string_lossy(), true).ok();
        let format = match self.format.or(by_extension) {
            Some(format) => format,
            None if context.is_json() => Format::Json,
            None if self.output.is_some() => fail!(
                Invalid,
                "cannot tell a format from the output's name; end it in .csv, .json or .parquet, or give --format"
            ),
            None => Format::Table,
        };
        if context.is_json() && self.output.is_none() && format != Format::Json {
            fail!(Invalid, "--json and --format ask for different output; give one of them");
        }
        Ok(format)
    }

    /// The values of `--param`, by their names without the `$`.
    fn parameter_values(&self) -> Parameters {
        let value = |text: &str| {
            serde_json::from_str(text).ok().and_then(|json| constant(&json)).unwrap_or_else(|| text.into())
        };
        self.parameters.iter().map(|(name, text)| (name.trim_start_matches('$').to_owned(), value(text))).collect()
    }
}
