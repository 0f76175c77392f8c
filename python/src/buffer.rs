//! Passes cells between Python and Rust without copying them. [`Borrowed`] and [`Data`] are Python's memory that Rust
//! reads or writes, and [`Memory`] is Rust's memory that NumPy views.

use ndlake_core::{Array, CellList, Cells, DType, DenseSource, Error, Region, Result, Source, SparseSource};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The buffer of a NumPy array. Python gives the array an extra leading axis of length 1, so that it can export a
/// buffer at any rank.
pub struct Borrowed(PyUntypedBuffer);

impl FromPyObject<'_, '_> for Borrowed {
    type Error = PyErr;

    fn extract(object: pyo3::Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        PyUntypedBuffer::get(&object).map(Borrowed)
    }
}

impl Borrowed {
    /// Views the buffer as cells of `dtype`, without the extra axis.
    pub fn array(&self, dtype: DType) -> Result<Array<'_>> {
        let shape: Vec<u64> = self.0.shape().iter().skip(1).map(|&len| len as u64).collect();
        let strides: Vec<i64> = self.0.strides().iter().skip(1).map(|&stride| stride as i64).collect();
        if self.0.len_bytes() == 0 || self.0.item_size() != dtype.size() || self.0.suboffsets().is_some() {
            return Array::new(dtype, &shape, Vec::new());
        }

        // A negative stride puts cells below the first one in memory. `below` and `above` are the distances in bytes
        // from the first cell to the lowest and to the highest.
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

    /// The addresses of the array's bytes. The range is right only if the array is contiguous.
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
    /// `None` for a dense array.
    coords: Option<Vec<Borrowed>>,
    /// For a list of cells, the shape of the array that they are in, if that is known.
    shape: Option<Vec<u64>>,
    /// For text, where `values` holds the bytes of the cells: the shape of the cells, and the shape to broadcast them
    /// to.
    text_shapes: Option<(Vec<u64>, Vec<u64>)>,
}

/// Sparse cells in Python's memory: an array of coordinates for each axis, and an array of values.
pub struct Listed<'a> {
    axes: Vec<Array<'a>>,
    values: Array<'a>,
    shape: Option<Vec<u64>>,
}

impl Data {
    /// The values as an array.
    pub fn array(&self) -> Result<Array<'_>> {
        match &self.text_shapes {
            Some((shape, broadcast_shape)) => {
                let dtype: DType = self.dtype.parse()?;
                let bytes = self.values.array(DType::UInt8)?.into_bytes()?;
                Array::new(dtype, shape, bytes)?.broadcast(broadcast_shape)
            }
            None => Ok(self.values.array(self.dtype.parse()?)?.with_big_endian(self.big_endian)),
        }
    }

    /// Views the cells as dense or sparse, without copying them.
    pub fn lend(&self) -> Result<Lent<'_>> {
        let values = self.array()?;
        let Some(coords) = &self.coords else { return Ok(Lent::Dense(values)) };
        let axes = coords.iter().map(|axis| axis.array(DType::Int64)).collect::<Result<_>>()?;
        Ok(Lent::Sparse(Listed { axes, values, shape: self.shape.clone() }))
    }

    /// Calls `work` with the cells as a [`Source`].
    pub fn with_source<T>(&self, work: impl FnOnce(Source<'_>) -> Result<T>) -> Result<T> {
        work(self.lend()?.source())
    }
}

/// The cells of a [`Data`], still in Python's memory.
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
        for first in (0..self.count()).step_by(BATCH) {
            let end = self.count().min(first + BATCH);
            sink(&self.part(first..end)?)?;
        }
        Ok(())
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
    /// The vector whose items are at `address`.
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
        let is_read_only = false;
        interface.set_item("data", (self.address, is_read_only))?;
        Ok(interface)
    }
}
