use ndlake_core::{Lake, Region, Result, Source, Transaction, fail};
use ndlake_datafusion::{Session, lake_error};
use ndlake_formats::{Destination, InputTensor, ReadOptions};

use crate::args::{Commit, List, Reading, Storing, parse_fill};
use crate::context::Context;
use crate::flags::with_flags;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake write ./lake temps day1.npy --dims t,y,x --chunks 4,256,256
  ndlake write ./lake temps day2.npy --append
  ndlake write ./lake temps patch.npy --at 8,0,0 -m 'fix the sensor'
  ndlake write ./lake trips trips.tns --layout csf
  ndlake write ./lake means --sql 'SELECT y, x, avg(value) FROM temps GROUP BY y, x'")]
pub struct Args {
    lake: String,
    name: String,
    /// A file with one tensor: .npy, .tns, .mtx, sparse .npz, CSV, Parquet and others
    #[arg(required_unless_present = "sql")]
    file: Option<String>,
    /// Store a query's result: integer coordinates, then the value
    #[arg(long, value_name = "QUERY", conflicts_with_all = ["file", "part", "dtype", "index_base", "coordinates", "header", "decimal_comma", "follow_links"])]
    sql: Option<String>,
    /// Replace the box that begins here
    #[arg(long, value_name = "8,0,0", group = "part")]
    at: Option<List<u64>>,
    /// Add the cells at the end of the first axis, or of --append=DIM
    #[arg(long, value_name = "DIM", group = "part", num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    append: Option<String>,
    /// Set the listed cells and keep all others; a zero deletes a cell
    #[arg(long, group = "part")]
    update: bool,
    /// Add the cells to the stored ones, as for counts
    #[arg(long, group = "part")]
    add: bool,
    /// The value of cells that were never written [default: 0]
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true, conflicts_with = "sql")]
    fill: Option<String>,
    #[command(flatten)]
    commit: Commit,
    #[command(flatten)]
    storing: Storing,
    #[command(flatten)]
    reading: Reading,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let message = format!("write {}", self.name);
        let Some(file) = &self.file else {
            return self.commit.run(context, lake, message, |tx| self.store_query(lake, tx));
        };
        let mut reading = self.reading.options(context);
        reading.remember_pipes();
        let write = |tx: &mut Transaction| self.write_file(context, file, reading.clone(), tx);
        self.commit.run_in_turn(context, lake, message, self.append.is_some(), write)
    }

    fn store_query(&self, lake: &Lake, mut tx: Transaction) -> Result<Transaction> {
        tx.on_duplicates(self.reading.duplicates.unwrap_or(ndlake_core::Duplicates::Error));
        let options = self.reading.write_options(&self.storing);
        let session = Session::at(lake, tx.base().map_or(0, |base| base.version().number))?;
        let query = self.sql.clone().unwrap_or_default();
        let name = self.name.clone();
        ndlake_datafusion::run(async move {
            ndlake_datafusion::store(session.sql(&query).await.map_err(lake_error)?, tx, &name, &options).await
        })
    }

    /// Returns the warnings.
    fn write_file(
        &self,
        context: &Context,
        file: &str,
        mut reading: ReadOptions,
        tx: &mut Transaction,
    ) -> Result<Vec<String>> {
        tx.on_duplicates(self.reading.duplicates.unwrap_or_default());
        let name = &self.name;
        let old = tx.find(name)?;
        if self.destination() != Destination::Whole {
            reading.default_dtype = old.as_ref().map(|old| old.dtype);
        }
        let input = ndlake_formats::open(file, &reading)?;
        if !tx.is_repeat() {
            for warning in with_flags(input.warnings.clone(), &input.settings) {
                context.warn("warning", &warning);
            }
        }
        let tensor = self.pick(&input)?;
        let source = tensor.source();
        let mut options = self.reading.write_options(&self.storing);
        options.fill = self.fill.as_ref().map(|text| parse_fill(text, source.dtype())).transpose()?;
        let shape = source.shape().filter(|_| matches!(source, Source::Dense(_)));
        let total = shape.map(|shape| Region::whole(&shape).volume().saturating_mul(source.dtype().size() as u64));
        let written =
            context.progress("writing", total, || input.write(tensor, tx, name, &self.destination(), &options));
        written.map_err(|error| error.about(file.escape_debug()))
    }

    /// The file's only tensor, or the one of our name.
    fn pick<'a>(&self, input: &'a ndlake_formats::Input) -> Result<&'a InputTensor> {
        let tensors = &input.tensors[..];
        let is_ours = |name: &String| self.name == *name || self.name.ends_with(&format!("/{name}"));
        if let Some(name) = input.skipped.iter().find(|name| is_ours(name)) {
            fail!(Invalid, "the file's {name:?} cannot be stored");
        }
        match (tensors, tensors.iter().find(|tensor| tensor.name.as_ref().is_some_and(is_ours))) {
            ([only], _) | (_, Some(only)) => Ok(only),
            _ => fail!(
                Invalid,
                "the file holds {} tensors and none is called {:?}; `ndlake import` takes them all",
                tensors.len(),
                self.name
            ),
        }
    }

    fn destination(&self) -> Destination {
        match (&self.at, &self.append) {
            (Some(origin), _) => Destination::At(origin.0.clone()),
            (_, Some(dim)) => Destination::Append(dim.clone()),
            _ if self.add => Destination::Add,
            _ if self.update => Destination::Cells,
            _ => Destination::Whole,
        }
    }
}
