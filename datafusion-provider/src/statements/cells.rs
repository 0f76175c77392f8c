//! Turns one value column of a query's result into the cells of a tensor.
//!
//! The result's *key* columns give each row's *step*, its position along each axis. Rows that fill a box in order are
//! written as one dense array, and all others as a list of cells.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use ndlake_compute::{DenseCells, KeyTable, Stored, converted, nan_for_null};
use ndlake_core::{Cells, DType, Region, Selection, Source, SparseSource, Transaction, fail};
use ndlake_dataset::Coding;

use super::axes::Key;
use super::outcome::Outcome;
use crate::dialect::as_dates;
use crate::error::{LakeResult, wrong_query};

/// How values become cells.
pub(super) enum Packing {
    /// Unchanged, in this dtype. A float's NULL becomes NaN.
    Plain(DType),
    /// Encoded as a stored variable's attributes say, for example with a scale and an offset.
    Coded(Box<Coding>),
    /// Each row gets this cell, whatever its value.
    Constant(DType, Vec<u8>),
}

impl Packing {
    pub fn of(variable: &Stored) -> Packing {
        Packing::Coded(Box::new(variable.coding().clone()))
    }

    pub fn dtype(&self) -> DType {
        match self {
            Packing::Plain(dtype) | Packing::Constant(dtype, _) => *dtype,
            Packing::Coded(coding) => coding.dtype(),
        }
    }

    pub fn cells(&self, values: &ArrayRef) -> LakeResult<Vec<u8>> {
        match self {
            Packing::Plain(DType::Float64) if values.data_type().is_integer() => {
                let floats = converted(values, &DType::Float64.arrow_type())?;
                if !converted(&floats, values.data_type()).is_ok_and(|back| *back == **values) {
                    fail!(
                        Query,
                        "an integer is too large for the float64 that cells without a value need; give every cell one, or cast to DOUBLE"
                    );
                }
                DType::Float64.cells_from_arrow(&nan_for_null(&floats))
            }
            Packing::Plain(dtype) => dtype.cells_from_arrow(&nan_for_null(values)),
            Packing::Coded(coding) if coding.is_date() && values.data_type().is_string() => {
                coding.cells_from_arrow(&as_dates(values, &coding.arrow_type(), coding.model_calendar())?)
            }
            Packing::Coded(coding) => coding.cells_from_arrow(values),
            Packing::Constant(_, cell) => Ok(cell.repeat(values.len())),
        }
    }
}

/// One value column of a result, together with the keys that say which cell each row goes to.
pub(super) struct RowCells<'a> {
    pub outcome: &'a Outcome,
    pub keys: &'a [Key],
    /// For each axis of the tensor, its key column. If some key columns are left out, rows that differ only in those
    /// count once.
    pub axes: &'a [usize],
    /// The number of the value column.
    pub value: usize,
    pub packing: Packing,
}

impl RowCells<'_> {
    /// Leaves out the rows that are already in `seen`, and adds the others to it.
    fn first_seen(columns: Vec<ArrayRef>, seen: &mut KeyTable, budget: usize) -> LakeResult<Vec<ArrayRef>> {
        let mut next = seen.len();
        let numbers = seen.number(&columns, columns[0].len(), None)?;
        if seen.bytes() > budget {
            fail!(
                Limit,
                "it lacks a dimension of the rows, and is too large to be told from its repeats within the memory budget; write it with a statement of its own"
            );
        }

        // Rows are numbered in the order in which they are first seen.
        let is_first = numbers.into_iter().map(|number| {
            let is_first = number == next;
            next += usize::from(is_first);
            Some(is_first)
        });
        let is_first = BooleanArray::from_iter(is_first);
        columns.iter().map(|column| arrow::compute::filter(column, &is_first).map_err(wrong_query)).collect()
    }

    fn stream_within(&self, budget: usize, sink: &mut dyn FnMut(&Cells) -> LakeResult<()>) -> LakeResult<()> {
        let mut seen = KeyTable::default();
        self.outcome.rows(self.value, &mut |keys, values| {
            let steps = self.axes.iter().map(|&key| Ok(Arc::new(self.keys[key].steps(&keys[key])?) as ArrayRef));
            let mut columns = steps.chain([Ok(values.clone())]).collect::<LakeResult<Vec<_>>>()?;
            if self.axes.len() < self.keys.len() {
                columns = RowCells::first_seen(columns, &mut seen, budget)?;
            }
            let (steps, values) = columns.split_at(self.axes.len());
            let steps = steps
                .iter()
                .map(|steps| DType::Int64.cells_from_arrow(steps).map(Into::into))
                .collect::<LakeResult<Vec<_>>>()?;
            sink(&Cells::from_axes(self.packing.dtype(), &steps, self.packing.cells(&values[0])?)?)
        })
    }

    pub fn cell_list(&self, tx: &Transaction) -> CellList<'_> {
        CellList { rows: self, budget: tx.lake().options().memory_budget / 2 }
    }

    /// The box that the rows fill, if they can be computed as one array.
    fn region(&self) -> Option<Region> {
        let is_array = self.axes.iter().copied().eq(0..self.keys.len()) && !self.packing.dtype().is_text();
        let (array, _) = self.outcome.array(self.value).filter(|_| is_array)?;
        Key::region_of(self.keys, array).filter(|_| !array.data_type().is_string())
    }

    /// The box that the rows fill, with its cells, if they can be computed as one array.
    pub fn as_dense(&self) -> LakeResult<Option<(Region, DenseCells)>> {
        Ok(match (self.region(), self.outcome.array(self.value), &self.packing) {
            (Some(region), Some((array, context)), Packing::Plain(dtype)) => {
                Some((region, array.cells(*dtype, context)?))
            }
            (Some(region), Some((array, context)), Packing::Coded(coding)) => {
                Some((region, array.packed(Coding::clone(coding), context)?))
            }
            _ => None,
        })
    }

    /// Writes the cells into a stored variable.
    pub fn set(&self, tx: &mut Transaction, variable: &Stored) -> LakeResult<()> {
        let name = variable.tensor().name();
        if let (Packing::Constant(_, cell), Some(region)) = (&self.packing, self.region()) {
            return set_all(tx, name, &Selection::of_region(&region), cell);
        }
        let written = match self.as_dense()? {
            Some((region, cells)) => tx.write_at(name, &region.origin, Source::Dense(&cells)),
            None => {
                let cells = self.cell_list(tx);
                tx.set_cells(name, &cells)
            }
        };
        written.map_err(|error| error.about(format_args!("tensor {name:?}")))
    }
}

/// Sets a variable from a value column of rows whose keys are exactly the variable's indices.
pub(super) fn set_by_index(
    tx: &mut Transaction,
    variable: &Stored,
    outcome: &Outcome,
    value: usize,
    packing: Packing,
) -> LakeResult<()> {
    let keys = Vec::from_iter((0..outcome.rank).map(|_| Key::indices()));
    let axes = Vec::from_iter(0..outcome.rank);
    RowCells { outcome, keys: &keys, axes: &axes, value, packing }.set(tx, variable)
}

/// Gives all selected cells one value.
pub(super) fn set_all(tx: &mut Transaction, name: &str, selection: &Selection, cell: &[u8]) -> LakeResult<()> {
    let spec = tx.spec(name)?;
    if cell == spec.fill {
        return tx.clear(name, selection);
    }
    let scalar = ndlake_core::Array::new(spec.dtype, &[], cell.to_vec())?;
    tx.assign(name, selection, &scalar.broadcast(&selection.shape())?)
}

/// The rows as a source of single cells. `budget` limits the memory for finding repeated rows.
pub(super) struct CellList<'a> {
    rows: &'a RowCells<'a>,
    budget: usize,
}

impl SparseSource for CellList<'_> {
    fn dtype(&self) -> DType {
        self.rows.packing.dtype()
    }

    fn rank(&self) -> usize {
        self.rows.axes.len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> LakeResult<()>) -> LakeResult<()> {
        self.rows.stream_within(self.budget, sink)
    }
}
