//! Python's arguments as the library's types, and buffers in both directions without copies.

use ndlake_core::{
    Array, At, Attributes, CellList, Cells, DType, DenseSource, Error, Index, Region, Result, Selection, Source,
    SparseSource, WriteOptions,
};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub fn attributes(json: &str) -> Result<Attributes> {
    serde_json::from_str(json).map_err(|error| Error::Invalid(format!("the attributes are not JSON: {error}")))
}

/// A version, tag or branch as text, and perhaps a time.
#[derive(FromPyObject)]
pub struct When(Option<String>, Option<String>);

impl When {
    pub fn at(&self) -> Result<At> {
        let line = self.0.as_deref().map(At::parse).unwrap_or_default();
        self.1.as_ref().map_or(Ok(line.clone()), |time| line.as_of(time))
    }
}

#[derive(FromPyObject)]
pub enum Term {
    At(i64),
    Slice(Option<i64>, Option<i64>, Option<i64>),
    List {
        coordinates: Vec<i64>,
    },
    /// `...` or `None`, as text.
    Word(String),
}

pub fn indices(terms: Vec<Term>) -> Vec<Index> {
    let index = |term| match term {
        Term::At(at) => Index::At(at),
        Term::Slice(start, stop, step) => Index::Slice(start, stop, step),
        Term::List { coordinates } => Index::List(coordinates),
        Term::Word(word) if word == "None" => Index::NewAxis,
        Term::Word(_) => Index::Ellipsis,
    };
    terms.into_iter().map(index).collect()
}

pub fn selection(terms: Vec<Term>, shape: &[u64]) -> Result<Selection> {
    Selection::new(&indices(terms), shape)
}

#[derive(Clone, FromPyObject)]
#[pyo3(from_item_all)]
pub struct Storing {
    layout: Option<String>,
    chunks: Option<Vec<u64>>,
    axis_order: Option<Vec<usize>>,
    dims: Option<Vec<String>>,
    fill: Option<Vec<u8>>,
    codec: Option<String>,
    tolerance: Option<f64>,
    attributes: Option<String>,
}

impl Storing {
    pub fn options(self) -> Result<WriteOptions> {
        let mut options = WriteOptions::default();
        options.keep_kind = self.layout.is_none();
        (options.layout, options.codec) =
            (self.layout.as_deref().unwrap_or("auto").parse()?, self.codec.map(|codec| codec.parse()).transpose()?);
        (options.chunks, options.axis_order, options.dims, options.fill) =
            (self.chunks, self.axis_order, self.dims, self.fill);
        options.tolerance = self.tolerance;
        options.attributes = self.attributes.as_deref().map(attributes).transpose()?;
        Ok(options)
    }
}

/// A NumPy array with a leading axis of length 1, which lets it export a buffer at any rank.
pub struct Borrowed(PyUntypedBuffer);

impl FromPyObject<'_, '_> for Borrowed {
    type Error = PyErr;

    fn extract(object: pyo3::Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        PyUntypedBuffer::get(&object).map(Borrowed)
    }
}

impl Borrowed {
    pub fn array(&self, dtype: DType) -> Result<Array<'_>> {
        let shape: Vec<u64> = self.0.shape().iter().skip(1).map(|&len| len as u64).collect();
        let strides: Vec<i64> = self.0.strides().iter().skip(1).map(|&stride| stride as i64).collect();
        if self.0.len_bytes() == 0 || self.0.item_size() != dtype.size() || self.0.suboffsets().is_some() {
            return Array::new(dtype, &shape, Vec::new());
        }
        let reaches = || shape.iter().zip(&strides).map(|(&len, stride)| (len as i64 - 1) * stride);
        let below = -reaches().filter(|&reach| reach < 0).sum::<i64>() as usize;
        let above = reaches().filter(|&reach| reach > 0).sum::<i64>() as usize;
        // SAFETY: the exporter keeps the memory from its lowest cell to its highest alive while we
        // hold the buffer. As with NumPy's own calls, other threads must not write to it meanwhile.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>().sub(below), below + above + dtype.size())
        };
        Array::strided(dtype, &shape, &strides, below, bytes)
    }

    /// The addresses of its bytes, if it is contiguous.
    pub fn addresses(&self) -> std::ops::Range<usize> {
        let start = self.0.buf_ptr() as usize;
        start..start + self.0.len_bytes()
    }

    /// The bytes of a contiguous array, to be written.
    ///
    /// # Safety
    /// No other call of this module may use that memory meanwhile.
    pub unsafe fn output(&mut self) -> Result<&mut [u8]> {
        match self.0.len_bytes() {
            _ if self.0.readonly() || !self.0.is_c_contiguous() => {
                Err(Error::Invalid("the output must be a writable array in C order".into()))
            }
            0 => Ok(&mut []),
            // SAFETY: the buffer is contiguous, writable and alive, and the caller keeps our other calls off it.
            // As with NumPy's own calls, the user's other threads must leave it alone meanwhile.
            len => Ok(unsafe { std::slice::from_raw_parts_mut(self.0.buf_ptr().cast(), len) }),
        }
    }
}

/// Cells to write: a dense array, or values with an int64 array of coordinates for each axis.
#[derive(FromPyObject)]
pub struct Data {
    dtype: String,
    values: Borrowed,
    big_endian: bool,
    coords: Option<Vec<Borrowed>>,
    shape: Option<Vec<u64>>,
    /// If `values` are the bytes of text cells: the shape of those, and the one to which they are broadcast.
    text_shapes: Option<(Vec<u64>, Vec<u64>)>,
}

pub struct Listed<'a> {
    axes: Vec<Array<'a>>,
    values: Array<'a>,
    shape: Option<Vec<u64>>,
}

impl Data {
    pub fn array(&self) -> Result<Array<'_>> {
        match &self.text_shapes {
            Some((own, whole)) => {
                Array::new(self.dtype.parse()?, own, self.values.array(DType::UInt8)?.into_bytes()?)?.broadcast(whole)
            }
            None => Ok(self.values.array(self.dtype.parse()?)?.with_big_endian(self.big_endian)),
        }
    }

    pub fn lend(&self) -> Result<Lent<'_>> {
        let values = self.array()?;
        let Some(coords) = &self.coords else { return Ok(Lent::Dense(values)) };
        let axes = coords.iter().map(|axis| axis.array(DType::Int64)).collect::<Result<_>>()?;
        Ok(Lent::Sparse(Listed { axes, values, shape: self.shape.clone() }))
    }

    pub fn with_source<T>(&self, work: impl FnOnce(Source<'_>) -> Result<T>) -> Result<T> {
        work(self.lend()?.source())
    }
}

/// The cells of a [`Data`].
pub enum Lent<'a> {
    Dense(Array<'a>),
    Sparse(Listed<'a>),
}

impl Lent<'_> {
    pub fn source(&self) -> Source<'_> {
        match self {
            Lent::Dense(array) => Source::Dense(array),
            Lent::Sparse(cells) => Source::Sparse(cells),
        }
    }
}

impl SparseSource for Listed<'_> {
    fn dtype(&self) -> DType {
        self.values.dtype()
    }

    fn rank(&self) -> usize {
        self.axes.len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        self.shape.clone()
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        const BATCH: usize = 1 << 13;
        (0..self.count()).step_by(BATCH).try_for_each(|first| sink(&self.part(first..self.count().min(first + BATCH))?))
    }

    fn as_list(&self) -> Option<&dyn CellList> {
        Some(self)
    }
}

impl CellList for Listed<'_> {
    fn count(&self) -> usize {
        self.values.shape()[0] as usize
    }

    fn part(&self, range: std::ops::Range<usize>) -> Result<Cells> {
        let part = Region { origin: vec![range.start as u64], extent: vec![range.len() as u64] };
        let axes = self.axes.iter().map(|axis| axis.read(&part)?.into_bytes()).collect::<Result<Vec<_>>>()?;
        Cells::from_axes(self.values.dtype(), &axes, self.values.read(&part)?.into_bytes()?.into_owned())
    }
}

/// Memory that Rust owns and NumPy views.
#[pyclass(frozen)]
pub struct Memory {
    address: usize,
    len: usize,
    _owner: Box<dyn Send + Sync>,
}

impl<T: bytemuck::Pod + Send + Sync> From<Vec<T>> for Memory {
    fn from(mut items: Vec<T>) -> Self {
        Memory { address: items.as_mut_ptr() as usize, len: size_of_val(&items[..]), _owner: Box::new(items) }
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.len,))?;
        interface.set_item("data", (self.address, false)).map(|()| interface)
    }
}
