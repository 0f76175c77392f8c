use ndlake_core::{Error, Result, Source, Transaction, WriteOptions, fail};
use ndlake_datafusion::{Session, lake_error};
use ndlake_formats::InputTensor;

use crate::args::{Commit, List, Reading, Storing, parse_fill};
use crate::context::Context;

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
    #[arg(long, value_name = "QUERY", conflicts_with_all = ["file", "part"])]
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
        let (lake, name) = (context.open(&self.lake)?, &self.name);
        self.commit.run(context, lake, format!("write {name}"), |mut tx| {
            tx.on_duplicates(self.reading.duplicates);
            let (old, mut options) = (tx.find(name)?, self.reading.write_options(&self.storing));
            let Some(file) = &self.file else {
                let session = Session::at(lake, tx.base().map_or(0, |base| base.version().number))?;
                return context.block_on(async {
                    ndlake_datafusion::store(
                        session.sql(self.sql.as_deref().unwrap_or_default()).await.map_err(lake_error)?,
                        tx,
                        name,
                        &options,
                    )
                    .await
                });
            };
            let mut reading = self.reading.options(context);
            if self.at.is_some() || self.append.is_some() || self.update {
                reading.dtype = reading.dtype.or(old.as_ref().map(|old| old.dtype));
            }
            let input = ndlake_formats::open(file, &reading)?;
            input.warnings.iter().for_each(|warning| context.warn("warning", warning));
            let tensor = self.pick(&input.tensors)?;
            options.fill = self.fill.as_ref().map(|text| parse_fill(text, tensor.source().dtype())).transpose()?;
            if let (Some(old), Some(given), None) = (&old, &mut options.attributes, &tensor.options.attributes) {
                *given = old.attributes.clone().into_iter().chain(std::mem::take(given)).collect();
            }
            let total = tensor.source().shape().filter(|_| matches!(tensor.source(), Source::Dense(_)));
            let total =
                total.map(|shape| ndlake_core::Region::whole(&shape).volume() * tensor.source().dtype().size() as u64);
            let written = context.progress("writing", total, || self.put(&mut tx, tensor, &options, old.is_none()));
            written.map(|()| tx).map_err(|error: Error| error.about(file.escape_debug()))
        })
    }

    /// The file's only tensor, or the one of our name.
    fn pick<'a>(&self, tensors: &'a [InputTensor]) -> Result<&'a InputTensor> {
        let is_named = |tensor: &&InputTensor| {
            tensor.name.as_ref().is_some_and(|name| self.name == *name || self.name.ends_with(&format!("/{name}")))
        };
        match (tensors, tensors.iter().find(is_named)) {
            ([only], _) | (_, Some(only)) => Ok(only),
            _ => fail!(
                Invalid,
                "the file holds {} tensors and none is called {:?}; `ndlake import` takes them all",
                tensors.len(),
                self.name
            ),
        }
    }

    fn put(&self, tx: &mut Transaction, tensor: &InputTensor, options: &WriteOptions, is_new: bool) -> Result<()> {
        let (name, source) = (&self.name, tensor.source());
        if self.at.is_none() && !self.update && (self.append.is_none() || is_new) {
            return tx.write(name, source, &tensor.options_with(options, is_new));
        }
        let spec = tx.spec(name)?;
        let is_kept = options.chunks.as_deref().is_none_or(|chunks| Some(chunks) == spec.layout.chunks())
            && options.codec.is_none_or(|codec| codec == spec.codec);
        let is_kept = is_kept
            && [ndlake_core::LayoutChoice::Auto, spec.layout.name().parse()?].contains(&options.layout)
            && options.axis_order.clone().is_none_or(|order| spec.layout == ndlake_core::Layout::Csf(order));
        if !is_kept || options.fill.as_ref().is_some_and(|fill| *fill != spec.fill) {
            fail!(
                Invalid,
                "writing a part of {name:?} cannot change its layout, chunks, codec or fill value; use `ndlake rechunk`"
            );
        }
        let shaped;
        let source = match (source, &options.shape) {
            (Source::Sparse(cells), Some(shape)) => {
                shaped = Shaped(cells, shape.clone());
                Source::Sparse(&shaped)
            }
            _ => source,
        };
        match (&self.at, &self.append, source) {
            (Some(origin), ..) => tx.write_at(name, &origin.0, source)?,
            (_, Some(dim), _) => match spec.dim_names().iter().position(|known| known == dim).or(dim.parse().ok()) {
                Some(axis) => ndlake_formats::check_same_meaning(&spec, &tensor.options)
                    .and_then(|()| tx.append(name, axis, source))?,
                None => fail!(Invalid, "{name:?} has no dimension {dim:?}"),
            },
            (.., Source::Sparse(cells)) => tx.set_cells(name, cells)?,
            _ => fail!(Invalid, "--update takes a list of cells, and this file is dense; use --at"),
        }
        options.dims.iter().try_for_each(|dims| tx.set_dims(name, dims.clone()))?;
        options.attributes.iter().try_for_each(|given| {
            tx.set_attributes(name, spec.attributes.clone().into_iter().chain(given.clone()).collect())
        })
    }
}

/// A list of cells with the shape that `--shape` gives it.
struct Shaped<'a>(&'a dyn ndlake_core::SparseSource, Vec<u64>);

impl ndlake_core::SparseSource for Shaped<'_> {
    fn dtype(&self) -> ndlake_core::DType {
        self.0.dtype()
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        Some(self.1.clone())
    }

    fn stream(&self, sink: &mut dyn FnMut(&ndlake_core::Cells) -> Result<()>) -> Result<()> {
        self.0.stream(sink)
    }
}
