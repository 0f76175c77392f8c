//! A variable that is to be joined to a stored dataset.

use ndlake_core::{Array, Attributes, DType, DenseSource, Occupied, Piece, Region, Result, Source, WriteOptions};

use crate::groups::split;

/// One variable of a file or of a dataset in memory.
#[derive(Clone)]
#[non_exhaustive]
pub struct Variable<'a> {
    /// The name of its tensor.
    pub name: String,
    /// Its cells.
    pub source: Source<'a>,
    /// Its dimensions and attributes, and how to store it if it is new.
    pub options: WriteOptions,
    /// Whether `source` has only the dtype and shape. The caller then writes the cells, where a
    /// [`Placement`](crate::Placement) says.
    pub is_deferred: bool,
}

impl<'a> Variable<'a> {
    /// A variable whose cells can be read.
    pub fn new(name: String, source: Source<'a>, options: WriteOptions) -> Self {
        Variable { name, source, options, is_deferred: false }
    }
}

/// The name of the variable that holds the edges of this one's steps.
pub(crate) fn bounds_of(name: &str, attributes: &Attributes) -> Option<String> {
    let bounds = attributes.get("bounds").or(attributes.get("climatology"))?.as_str()?;
    Some(format!("{}{bounds}", &name[..name.len() - split(name).1.len()]))
}

/// Bounds have the units and the calendar of their axis, unless they state their own.
pub(crate) fn inherit(bounds: &mut Attributes, axis: &Attributes) {
    for (key, value) in ndlake_core::CF_UNITS.into_iter().filter_map(|key| Some((key, axis.get(key)?))) {
        bounds.entry(key).or_insert_with(|| value.clone());
    }
}

/// A dense source with axis `order[i]` as its `i`-th.
pub(crate) struct Permuted<'a> {
    source: &'a dyn DenseSource,
    order: &'a [usize],
    shape: Vec<u64>,
    /// What its bytes are taken for.
    dtype: DType,
}

fn picked(items: &[u64], order: &[usize]) -> Vec<u64> {
    order.iter().map(|&axis| items[axis]).collect()
}

impl<'a> Permuted<'a> {
    pub fn new(source: &'a dyn DenseSource, order: &'a [usize], dtype: DType) -> Self {
        Permuted { source, order, dtype, shape: picked(source.shape(), order) }
    }
}

impl DenseSource for Permuted<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let array = self.source.read(&region.before_permuting(self.order))?.permuted(self.order);
        if self.dtype == array.dtype() {
            Ok(array)
        } else {
            Array::new(self.dtype, &region.extent, array.into_bytes()?)
        }
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let pieces = self.source.pieces(&region.before_permuting(self.order))?;
        Ok(pieces.map(|pieces| pieces.into_iter().map(|piece| piece.permuted(self.order)).collect()))
    }

    fn occupied(&self) -> Option<Occupied> {
        let mut occupied = self.source.occupied()?;
        for region in &mut occupied.regions {
            *region = Region { origin: picked(&region.origin, self.order), extent: picked(&region.extent, self.order) };
        }
        Some(occupied)
    }
}
