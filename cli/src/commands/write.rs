//! `ndlake write`: writes one tensor, or a part of one, from a file or a query.

use ndlake_core::{Lake, Region, Result, Source, Transaction, fail};
use ndlake_datafusion::{Session, lake_error};
use ndlake_formats::{Destination, InputTensor, ReadOptions};

use crate::args::{List, Reading, Storing, parse_fill};
use crate::commit::Commit;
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
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor to write; slashes put it in a group, as in era/t2m
    name: String,
    /// A file with one tensor: .npy, .tns, .mtx, sparse .npz, CSV, Parquet and others
    #[arg(required_unless_present = "sql")]
    file: Option<String>,
    /// Store the result of this SQL query instead of a file; its columns are integer coordinates, and then the value
    #[arg(
        long,
        value_name = "QUERY",
        conflicts_with_all = [
            "file", "part", "dtype", "index_base", "coordinates", "header", "decimal_comma", "follow_links"
        ]
    )]
    sql: Option<String>,
    /// Overwrite only the part of the tensor that begins at these coordinates
    #[arg(long, value_name = "8,0,0", group = "part")]
    at: Option<List<u64>>,
    /// Append the cells along the first axis, or along the dimension given as --append=DIM
    #[arg(
        long,
        value_name = "DIM",
        group = "part",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "0"
    )]
    append: Option<String>,
    /// Set the cells that the file lists, and keep all others; the fill value (usually 0) deletes a cell
    #[arg(long, group = "part")]
    update: bool,
    /// Add the file's values to the stored values, cell by cell, as for counts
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
        // A pipe can be read only once, so its content is kept for a second attempt.
        reading.remember_pipes();
        let write = |tx: &mut Transaction| self.write_file(context, file, reading.clone(), tx);
        // An append can be done again on top of another writer's version.
        let retries_conflicts = self.append.is_some();
        self.commit.run_repeatable(context, lake, message, retries_conflicts, write)
    }

    /// Runs `--sql` on the version that `tx` began from, and writes its result in `tx`.
    fn store_query(&self, lake: &Lake, mut tx: Transaction) -> Result<Transaction> {
        tx.on_duplicates(self.reading.duplicates.unwrap_or(ndlake_core::Duplicates::Error));
        let options = self.reading.write_options(&self.storing);
        let session = Session::at(lake, tx.base().map_or(0, |base| base.version().number))?;
        let query = self.sql.clone().unwrap_or_default();
        let name = self.name.clone();
        ndlake_datafusion::run(async move {
            let frame = session.sql(&query).await.map_err(lake_error)?;
            ndlake_datafusion::store(frame, tx, &name, &options).await
        })
    }

    /// Writes the tensor in `file`. Prints the warnings from reading it on the first attempt, and returns those from
    /// writing it.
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

        let tensor = self.choose_tensor(&input)?;
        let source = tensor.source();
        let mut options = self.reading.write_options(&self.storing);
        options.fill = self.fill.as_ref().map(|text| parse_fill(text, source.dtype())).transpose()?;

        let dense_shape = source.shape().filter(|_| matches!(source, Source::Dense(_)));
        let total =
            dense_shape.map(|shape| Region::whole(&shape).volume().saturating_mul(source.dtype().size() as u64));
        let written =
            context.progress("writing", total, || input.write(tensor, tx, name, &self.destination(), &options));
        written.map_err(|error| error.about(file.escape_debug()))
    }

    /// The file's only tensor, or else the one whose name equals NAME or its last parts.
    fn choose_tensor<'a>(&self, input: &'a ndlake_formats::Input) -> Result<&'a InputTensor> {
        let tensors = &input.tensors[..];
        let is_wanted = |name: &String| self.name == *name || self.name.ends_with(&format!("/{name}"));
        if let Some(name) = input.skipped.iter().find(|name| is_wanted(name)) {
            fail!(Invalid, "the file's {name:?} cannot be stored");
        }
        if let [only] = tensors {
            return Ok(only);
        }
        match tensors.iter().find(|tensor| tensor.name.as_ref().is_some_and(is_wanted)) {
            Some(tensor) => Ok(tensor),
            None => fail!(
                Invalid,
                "the file holds {} tensors and none is called {:?}; `ndlake import` takes them all",
                tensors.len(),
                self.name
            ),
        }
    }

    /// The part of the tensor that the flags say to write.
    fn destination(&self) -> Destination {
        match (&self.at, &self.append) {
            (Some(origin), _) => Destination::At(origin.to_vec()),
            (_, Some(dim)) => Destination::Append(dim.clone()),
            _ if self.add => Destination::Add,
            _ if self.update => Destination::Cells,
            _ => Destination::Whole,
        }
    }
}
