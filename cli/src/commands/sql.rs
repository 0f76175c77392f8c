use std::path::PathBuf;

use clap::ValueEnum;
use ndlake_core::{Result, fail};
use ndlake_datafusion::Session;

use crate::args::When;
use crate::context::Context;
use crate::results::Format;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  ndlake sql ./lake 'SELECT avg(value) FROM "era/u" WHERE month = 0'
  ndlake sql ./lake "SELECT * FROM history('weights', '7, 0:3')"
  ndlake sql ./lake 'SELECT * FROM weights VERSION AS OF 3' -o cells.parquet"#)]
pub struct Args {
    lake: String,
    /// One statement; without it, a prompt, or the statements on standard input
    query: Option<String>,
    /// [default: by the name of the output, else table]
    #[arg(long)]
    format: Option<Format>,
    /// Save the result
    #[arg(short, long, value_name = "FILE", requires = "query")]
    output: Option<PathBuf>,
    #[command(flatten)]
    when: When,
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
        let lake = context.open(&self.lake)?;
        let session = std::sync::Arc::new(Session::at(lake, self.when.at()?)?);
        match &self.query {
            Some(query) => super::query::execute(&session, query, format, self.output.as_deref()),
            None => super::prompt::run(context, lake, &session, format),
        }
    }
}
