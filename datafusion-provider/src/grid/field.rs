//! A field is a dense array of values that can be read in parts: a tensor, or an operator's result.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::lanes;
use ndlake_core::{Axis, Region, Selection, Tensor};
use ndlake_dataset::{Coding, Variable};
use parking_lot::Mutex;

use super::pick::picked;
use crate::exec::LakeResult;

/// The cells that one thread works on at a time.
pub(crate) const UNIT_CELLS: u64 = 1 << 18;

pub(crate) trait Field: Send + Sync {
    fn name(&self) -> String;

    fn shape(&self) -> &[u64];

    fn data_type(&self) -> DataType;

    /// The grid on which it is cheapest to read.
    fn chunks(&self) -> Vec<u64>;

    /// Does what all reads share. It must be called before them, and not by a thread of the pool.
    fn prepare(&self) -> LakeResult<()>;

    /// The selected cells in C order. Each axis is ascending.
    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef>;

    /// The tensor whose cells it decodes.
    fn source(&self) -> Option<&Tensor> {
        None
    }

    /// The tensor, if its cells are just the stored ones.
    fn tensor(&self) -> Option<&Tensor> {
        None
    }
}

/// The selected cells out of `cells`, which are those of `region`.
pub(crate) fn selected(cells: &ArrayRef, region: &Region, selection: &Selection) -> LakeResult<ArrayRef> {
    let strides = ndlake_array::c_strides(&selection.counts(), 1);
    picked(cells, lanes::between(selection, region, 1, &strides), selection.volume() as usize)
}

/// For a field that computes boxes: the selected cells, from one box in each of its chunks that has some.
pub(crate) fn by_boxes(
    field: &dyn Field,
    selection: &Selection,
    compute: impl Fn(&Region) -> LakeResult<ArrayRef>,
) -> LakeResult<ArrayRef> {
    let (chunks, strides) = (field.chunks(), ndlake_array::c_strides(&selection.counts(), 1));
    let regions = Vec::from_iter(
        selection.grid(&chunks).map(|origin| selection.within(&Region { origin, extent: chunks.clone() }).bounds()),
    );
    if let [only] = &regions[..] {
        return selected(&compute(only)?, only, selection);
    }
    let (mut parts, mut places) = (Vec::new(), vec![(0, 0); selection.volume() as usize]);
    for (number, region) in regions.iter().enumerate() {
        ndlake_core::check_interrupt()?;
        parts.push(compute(region)?);
        lanes::walk(lanes::between(selection, region, 1, &strides), 0, 0, &mut |lane| {
            lane.steps().for_each(|(from, to)| places[to] = (number, from))
        });
    }
    match &parts[..] {
        [] => Ok(arrow::array::new_empty_array(&field.data_type())),
        parts => arrow::compute::interleave(&Vec::from_iter(parts.iter().map(AsRef::as_ref)), &places)
            .map_err(crate::exec::invalid),
    }
}

/// A grid of boxes of about [`UNIT_CELLS`], for a field that has no other.
pub(crate) fn plain_chunks(shape: &[u64]) -> Vec<u64> {
    ndlake_array::chunking::slab(&vec![1; shape.len()], shape, UNIT_CELLS)
}

pub(crate) struct Stored {
    tensor: Tensor,
    coding: Coding,
    data_type: DataType,
}

impl Stored {
    pub fn raw(tensor: Tensor) -> Arc<dyn Field> {
        Arc::new(Stored { data_type: tensor.dtype().arrow_type(), coding: Coding::plain(tensor.dtype()), tensor })
    }

    /// By the CF conventions.
    pub fn decoded(tensor: Tensor, coding: Coding) -> LakeResult<Arc<dyn Field>> {
        let data_type = coding.to_arrow(Vec::new())?.data_type().clone();
        Ok(Arc::new(Stored { tensor, coding, data_type }))
    }
}

impl Field for Stored {
    fn name(&self) -> String {
        format!("{:?} at version {}", self.tensor.name(), self.tensor.version())
    }

    fn shape(&self) -> &[u64] {
        self.tensor.shape()
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        let layout = &self.tensor.spec().layout;
        layout.chunks().filter(|_| !layout.is_sparse()).map_or_else(|| plain_chunks(self.shape()), <[u64]>::to_vec)
    }

    fn prepare(&self) -> LakeResult<()> {
        Ok(())
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        self.coding.to_arrow(self.tensor.read(selection)?)
    }

    fn source(&self) -> Option<&Tensor> {
        Some(&self.tensor)
    }

    fn tensor(&self) -> Option<&Tensor> {
        Some(&self.tensor).filter(|_| self.coding.is_identity())
    }
}

/// A field whose selected part is read once and kept, since it is repeated along other axes.
pub(crate) struct Kept {
    inner: Arc<dyn Field>,
    region: Region,
    cells: Mutex<Option<ArrayRef>>,
}

impl Kept {
    pub fn of(inner: Arc<dyn Field>, region: Region) -> Arc<dyn Field> {
        Arc::new(Kept { inner, region, cells: Mutex::default() })
    }

    fn cells(&self) -> LakeResult<ArrayRef> {
        let mut kept = self.cells.lock();
        if let Some(cells) = &*kept {
            return Ok(cells.clone());
        }
        self.inner.prepare()?;
        Ok(kept.insert(self.inner.read(&Selection::of_region(&self.region))?).clone())
    }
}

impl Field for Kept {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn shape(&self) -> &[u64] {
        self.inner.shape()
    }

    fn data_type(&self) -> DataType {
        self.inner.data_type()
    }

    fn chunks(&self) -> Vec<u64> {
        self.inner.chunks()
    }

    fn prepare(&self) -> LakeResult<()> {
        self.cells().map(drop)
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        selected(&self.cells()?, &self.region, selection)
    }
}

/// What a coordinate's cells stand for. Float32 becomes the decimals that it was written as, so that a label
/// of 50.1 equals the literal 50.1.
pub(crate) fn labels_of(coordinate: &Tensor) -> LakeResult<ArrayRef> {
    use arrow::array::AsArray;
    use arrow::datatypes::{Float32Type, Float64Type};
    let values =
        Variable::alone(coordinate).coding().to_arrow(coordinate.read(&Selection::all(coordinate.shape()))?)?;
    Ok(values.as_primitive_opt::<Float32Type>().map_or(values.clone(), |labels| {
        Arc::new(labels.unary::<_, Float64Type>(|label| label.to_string().parse().unwrap_or(f64::NAN)))
    }))
}

/// An axis's coordinates, run after run.
pub(crate) fn coordinates(axis: &Axis) -> impl Iterator<Item = u64> + '_ {
    axis.runs().flat_map(|run| (0..run.count).map(move |index| run.at(index)))
}

/// The axis of some ascending coordinates.
pub(crate) fn axis_of(coordinates: impl Iterator<Item = u64>) -> Axis {
    Axis::new(crate::boxes::ranges_of(coordinates).into_iter().map(Into::into))
}
