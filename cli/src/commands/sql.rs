use std::path::{Path, PathBuf};

use clap::ValueEnum;
use ndlake_core::{Result, fail};
use ndlake_datafusion::Session;

use crate::args::When;
use crate::context::Context;
use crate::results::Format;

use ndlake_datafusion::datafusion::common::ScalarValue;
use ndlake_datafusion::datafusion::common::utils::SingleRowListArrayBuilder;
use serde_json::Value;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  ndlake sql ./lake 'SELECT avg(value) FROM "era/u" WHERE month = 0'
  ndlake sql ./lake "SELECT * FROM history('weights', '7, 0:3')"
  ndlake sql ./lake 'SELECT * FROM weights VERSION AS OF 3' -o cells.parquet
  ndlake sql "SELECT file, max(value) FROM files('data/**/*.nc', 'u') GROUP BY file""#)]
pub struct Args {
    /// It may be left out before a query that calls files(...)
    lake: String,
    /// One statement; without it, a prompt, or the statements on standard input
    query: Option<String>,
    /// [default: by the name of the output, else table]
    #[arg(long)]
    format: Option<Format>,
    /// Save the result
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Make a Parquet, Arrow or CSV file or a Delta table known under a name; repeat it for several
    #[arg(long = "table", value_name = "NAME=FILE", value_parser = pair)]
    tables: Vec<(String, String)>,
    /// Give $NAME a value, which is JSON or else text
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = pair)]
    parameters: Vec<(String, String)>,
    #[command(flatten)]
    when: When,
}

fn pair(text: &str) -> std::result::Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write a name, = and what it stands for")
}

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
        let by_name = self
            .output
            .as_ref()
            .map(|path| Format::from_str(&path.extension().unwrap_or_default().to_string_lossy(), true).ok());
        let format = match (self.format, by_name) {
            (Some(format), _) | (_, Some(Some(format))) => format,
            _ if context.is_json() => Format::Json,
            (_, Some(None)) => fail!(
                Invalid,
                "cannot tell a format from the output's name; end it in .csv, .json or .parquet, or give --format"
            ),
            _ => Format::Table,
        };
        if context.is_json() && self.output.is_none() && !matches!(format, Format::Json) {
            fail!(Invalid, "--json and --format ask for different output; give one of them");
        }
        let is_alone =
            self.query.is_none() && ndlake_datafusion::calls_files(&self.lake) && !Path::new(&self.lake).exists();
        let lake = (!is_alone).then(|| context.open(&self.lake)).transpose()?;
        let query = if is_alone { Some(&self.lake) } else { self.query.as_ref() };
        if query.is_none() && (self.output.is_some() || !self.parameters.is_empty()) {
            fail!(Invalid, "--output and --param go with a query");
        }
        let session = std::sync::Arc::new(match lake {
            Some(lake) => Session::for_query(lake, self.when.at()?, query.map_or("", String::as_str))?,
            None if self.when.is_given() => fail!(Invalid, "--version and --as-of need a lake"),
            None => Session::without_lake(&context.options())?,
        });
        self.tables.iter().try_for_each(|(name, location)| session.add_file(name, location))?;
        let value = |text: &str| {
            serde_json::from_str(text).ok().and_then(|json| constant(&json)).unwrap_or_else(|| text.into())
        };
        let parameters =
            self.parameters.iter().map(|(name, text)| (name.trim_start_matches('$').to_owned(), value(text))).collect();
        match (query, lake) {
            (None, Some(lake)) => super::prompt::run(context, lake, &session, format),
            _ => super::query::execute_with(
                &session,
                query.unwrap_or(&self.lake),
                parameters,
                format,
                self.output.as_deref(),
            ),
        }
    }
}
