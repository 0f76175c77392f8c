//! `ndlake views`: prints the SQL views through which other engines read a lake.

use ndlake_core::{Result, local_path};

use crate::context::Context;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Dialect {
    Spark,
    Duckdb,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  ndlake views ./lake --dialect duckdb | duckdb tensors.db")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The engine that will run the SQL
    #[arg(long, value_enum, ignore_case = true, default_value = "spark")]
    dialect: Dialect,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        // Reading the features checks that there is a lake at the location.
        context.open(&self.lake)?.features()?;

        let path = local_path(&self.lake)?.and_then(|path| std::path::absolute(path).ok());
        let location = path.map_or(self.lake, |path| path.display().to_string());
        let script = match self.dialect {
            Dialect::Spark => {
                let name = location.replace('`', "``");
                format!(
                    "CREATE OR REPLACE TEMP VIEW ndlake AS SELECT * FROM delta.`{name}`;\n{}",
                    include_str!("../../views/spark.sql")
                )
            }
            Dialect::Duckdb => {
                let text = location.replace('\'', "''");
                format!(
                    "CREATE OR REPLACE VIEW ndlake AS FROM delta_scan('{text}');\n{}",
                    include_str!("../../views/duckdb.sql")
                )
            }
        };

        if context.is_json() {
            return context.report(&serde_json::json!({"sql": script}), String::new);
        }
        for line in script.lines() {
            crate::print::line(line)?;
        }
        Ok(())
    }
}
