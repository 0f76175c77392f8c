//! What a reader is given and what it returns: the [`ReadOptions`], and an [`Input`] with the file's tensors, the
//! attributes of its groups, and warnings.

use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ndlake_core::{
    Attributes, Cells, DType, DenseSource, Error, LayoutChoice, Result, Setting, Source, SparseSource, WriteOptions,
    fail,
};
use parking_lot::Mutex;

use super::blob::Blob;

/// The largest dense array that is imported. A small file can claim any shape, since it need not store all cells.
const MAX_DENSE_BYTES: u64 = 1 << 44;

/// How to read a file. Most settings settle what a text file leaves ambiguous.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// How to reach a file on an object store.
    pub store: ndlake_core::Options,
    /// The dtype of values in a text file. By default `int64` if a table has only integers, else `float64`.
    pub dtype: Option<DType>,
    /// The dtype of values in a text file, if `dtype` is not given. Unlike `dtype`, it does not refuse a file of
    /// another format that holds a different dtype.
    pub default_dtype: Option<DType>,
    /// Whether coordinates count from 0 or 1. By default `.tns` counts from 1 unless a 0 occurs,
    /// and tables count from 0.
    pub index_base: Option<u64>,
    /// Whether a table lists coordinates and then a value. By default, if its last column is called `value`.
    pub coordinates: Option<bool>,
    /// Whether a text table's first row is a header, even if it looks like numbers.
    pub header: bool,
    /// Whether commas are decimal marks.
    pub decimal_comma: bool,
    /// Whether it is an error if anything in a file is skipped or assumed.
    pub strict: bool,
    /// Whether to read the other files that an HDF5 file links to. Otherwise such links are warnings.
    pub follow_links: bool,
    /// Whether the import links to cells, so that arrays must say where theirs lie in the file.
    pub(crate) link: bool,
    /// What has come through each pipe, by its path. `None` unless `remember_pipes` was called.
    pub(crate) pipes: Option<Arc<Mutex<HashMap<String, Blob>>>>,
}

/// What a file was read as, which decides the settings that apply to it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Syntax {
    pub is_text: bool,
    pub is_csv: bool,
    /// Whether the file has rows of coordinates and a value.
    pub lists_cells: bool,
}

impl Syntax {
    /// What holds for either of two files.
    pub fn or(self, other: Syntax) -> Syntax {
        Syntax {
            is_text: self.is_text || other.is_text,
            is_csv: self.is_csv || other.is_csv,
            lists_cells: self.lists_cells || other.lists_cells,
        }
    }
}

impl ReadOptions {
    /// From now on, these options and their clones give the same content each time that a pipe is opened with them.
    /// An import can then be done again.
    pub fn remember_pipes(&mut self) {
        self.pipes.get_or_insert_default();
    }

    /// Refuses a setting that has no effect on files of this syntax.
    pub(crate) fn check_heeded(&self, syntax: Syntax) -> Result<()> {
        let settings = [
            (self.header && !syntax.is_csv, "a header is only for CSV"),
            (self.decimal_comma && !syntax.is_text, "a decimal comma is only for text files"),
            (
                self.coordinates == Some(true) && !syntax.lists_cells,
                "coordinates are only read from a table of several columns",
            ),
            (self.index_base.is_some() && !syntax.lists_cells, "an index base is only for a list of coordinates"),
        ];
        match settings.into_iter().find(|(is_unheeded, _)| *is_unheeded) {
            Some((_, reason)) => fail!(Invalid, "{reason}, and no input is one; leave that option out"),
            None => Ok(()),
        }
    }

    /// Makes the warnings about a file an error, if that was asked for.
    pub(crate) fn check_strict(&self, location: &str, warnings: &[String]) -> Result<()> {
        if self.strict && !warnings.is_empty() {
            fail!(BadFile, "{}: {}; a strict import allows no warning", location.escape_debug(), warnings.join("; "));
        }
        Ok(())
    }
}

enum Data {
    Dense(Box<dyn DenseSource>),
    Sparse(Box<dyn SparseSource>),
}

/// One tensor of a file. Its cells are read when it is written.
pub struct InputTensor {
    /// `None` in a format that holds a single, nameless tensor.
    pub name: Option<String>,
    /// What the file says about it: dimension names, attributes, fill value, chunks.
    pub options: WriteOptions,
    /// Whether the tensor describes only its own file, so that a join keeps the stored tensor of its name.
    pub(crate) is_incidental: bool,
    data: Data,
}

impl InputTensor {
    pub(crate) fn dense(name: Option<String>, source: impl DenseSource + 'static) -> Result<Self> {
        InputTensor::boxed(name, Box::new(source))
    }

    /// The same tensor with another source, if it is dense.
    pub(crate) fn map_dense(self, change: impl FnOnce(Box<dyn DenseSource>) -> Box<dyn DenseSource>) -> Self {
        let data = match self.data {
            Data::Dense(source) => Data::Dense(change(source)),
            sparse @ Data::Sparse(_) => sparse,
        };
        InputTensor { data, ..self }
    }

    pub(crate) fn into_dense(self) -> Option<Box<dyn DenseSource>> {
        if let Data::Dense(source) = self.data { Some(source) } else { None }
    }

    /// A dense tensor. One that is too large is refused, unless its source knows which parts are occupied.
    pub(crate) fn boxed(name: Option<String>, source: Box<dyn DenseSource>) -> Result<Self> {
        let bytes = source.shape().iter().fold(source.dtype().size() as u64, |bytes, &len| bytes.saturating_mul(len));
        if bytes > MAX_DENSE_BYTES && source.occupied().is_none() {
            fail!(Limit, "a dense array of shape {:?} exceeds the import limit of 16 TiB", source.shape());
        }
        Ok(InputTensor { name, options: WriteOptions::default(), is_incidental: false, data: Data::Dense(source) })
    }

    /// A sparse tensor without a name. Each call of `stream` must give all its cells.
    pub(crate) fn sparse(
        dtype: DType,
        rank: usize,
        shape: Option<Vec<u64>>,
        stream: impl Fn(&mut Batcher<'_>) -> Result<()> + Sync + 'static,
    ) -> Result<Self> {
        if rank > ndlake_core::MAX_RANK {
            fail!(Limit, "rank {rank} exceeds the limit of {}", ndlake_core::MAX_RANK);
        }
        Ok(InputTensor {
            name: None,
            options: WriteOptions::default(),
            is_incidental: false,
            data: Data::Sparse(Box::new(Streamed { dtype, rank, shape, stream })),
        })
    }

    /// The tensor's cells.
    pub fn source(&self) -> Source<'_> {
        match &self.data {
            Data::Dense(source) => Source::Dense(&**source),
            Data::Sparse(source) => Source::Sparse(&**source),
        }
    }

    /// The user's options on top of the file's. The attributes are the file's alone, and the file's tolerance comes
    /// first. The file's layout applies only if the tensor `is_new` and the user asks for none.
    pub(crate) fn options_with(&self, user: &WriteOptions, is_new: bool) -> WriteOptions {
        let mut options = user.clone();
        let own = self.options.clone();
        if is_new && user.layout == LayoutChoice::Auto && user.chunks.is_none() && user.axis_order.is_none() {
            options.layout = own.layout;
            options.chunks = own.chunks;
        }
        options.tolerance = own.tolerance.or(options.tolerance);
        options.dims = options.dims.or(own.dims);
        options.fill = options.fill.or(own.fill);
        options.attributes = own.attributes;
        options
    }
}

/// The contents of a file.
#[derive(Default)]
#[non_exhaustive]
pub struct Input {
    /// The file's tensors.
    pub tensors: Vec<InputTensor>,
    /// The attributes of its groups; the root's name is empty.
    pub groups: Vec<(String, Attributes)>,
    /// What was skipped or assumed.
    pub warnings: Vec<String>,
    /// The settings that would settle what the warnings say was assumed.
    pub settings: BTreeSet<Setting>,
    /// The names of the variables that were skipped.
    pub skipped: Vec<String>,
    pub(crate) syntax: Syntax,
    /// Whether the tensors are the fields of one array of records, which has no name.
    pub(crate) is_records: bool,
}

impl Input {
    pub(crate) fn of(tensor: InputTensor) -> Self {
        Input { tensors: vec![tensor], ..Input::default() }
    }

    pub(crate) fn extend(&mut self, other: Input) {
        self.tensors.extend(other.tensors);
        self.groups.extend(other.groups);
        self.warnings.extend(other.warnings);
        self.settings.extend(other.settings);
        self.skipped.extend(other.skipped);
        self.is_records |= other.is_records;
    }

    /// Leaves out the variable `name` with a warning, because no dtype holds its type `kind`.
    pub(crate) fn skip(&mut self, name: &str, kind: impl std::fmt::Display) {
        self.skip_because(name, format_args!("unsupported dtype {kind}"));
    }

    pub(crate) fn skip_because(&mut self, name: &str, reason: impl std::fmt::Display) {
        self.skipped.push(name.to_owned());
        self.warnings.push(format!("skipped {name:?}: {reason}"));
    }
}

/// Collects single cells into batches for a sink.
pub(crate) struct Batcher<'a> {
    cells: Cells,
    /// Takes the batches. A reader that has whole batches may call it directly.
    pub sink: &'a mut dyn FnMut(&Cells) -> Result<()>,
}

impl Batcher<'_> {
    #[inline]
    pub fn push(&mut self, point: &[u64], value: &[u8]) -> Result<()> {
        self.cells.push(point, value);
        if self.cells.values().len() >= 1 << 17 {
            (self.sink)(&self.cells)?;
            self.cells.clear();
        }
        Ok(())
    }
}

/// A sparse source whose cells come from a closure.
struct Streamed<F> {
    dtype: DType,
    rank: usize,
    shape: Option<Vec<u64>>,
    stream: F,
}

impl<F: Fn(&mut Batcher<'_>) -> Result<()> + Sync> SparseSource for Streamed<F> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn shape(&self) -> Option<Vec<u64>> {
        self.shape.clone()
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        let mut batcher = Batcher { cells: Cells::new(self.dtype, self.rank), sink };
        (self.stream)(&mut batcher)?;
        (batcher.sink)(&batcher.cells)
    }
}

/// Runs another library's parser on `blob`. A panic of the parser becomes an error. If a read of `blob` has failed,
/// that failure is returned, since the parser may hide it or go on without the bytes.
pub(crate) fn guarded<T>(blob: &Blob, parse: impl FnOnce(&Blob) -> Result<T>) -> Result<T> {
    let result =
        catch_unwind(AssertUnwindSafe(|| parse(blob))).unwrap_or_else(|_| Err(Error::bad_file("the file is corrupt")));
    blob.failure().map_or(result, Err)
}

/// Numbers as JSON: one number or a list, with text for values that JSON lacks.
pub(crate) fn numbers_to_json(dtype: DType, cells: &[u8]) -> serde_json::Value {
    ndlake_core::TypedAttribute::flat(dtype, cells.to_vec()).to_json()
}

/// The full name of `name` inside `group`. Slashes at the ends of both are dropped, and either may be empty.
pub(crate) fn join(group: &str, name: &str) -> String {
    [group, name]
        .iter()
        .map(|part| part.trim_matches('/'))
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("/")
}
