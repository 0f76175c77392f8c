//! A grid that is ready to be read: its filters and some expressions, run on pieces that stay in the cache.

use std::collections::BTreeSet;

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use ndlake_core::{Region, Result, Selection, slabs};

use super::block::{Block, Place};
use super::column::Column;
use super::listing::Listing;
use super::table::Grid;
use crate::context::{Context, PIECE_CELLS, budget};
use crate::expr::{Batch, Expr};
use crate::field::{Along, Field, Held, SetCells, Stored};

/// Some rows of a block that follow each other, and of which some pass the filters.
pub(crate) struct Piece<'a> {
    pub place: &'a Place,
    /// Which pass; `None` for all.
    pub mask: Option<BooleanBuffer>,
    batch: Batch,
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        self.batch.len
    }

    /// The values of one of the pipeline's expressions. Those of the rows outside `mask` are arbitrary.
    pub fn evaluate(&self, expr: &Expr, mask: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        self.batch.evaluate(expr, mask)
    }

    /// The rows that also pass one of the pipeline's expressions.
    pub fn passing(&self, condition: &Expr) -> Result<BooleanBuffer> {
        self.batch.passing(condition, self.mask.as_ref())
    }
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub grid: Grid,
    /// The given ones, in terms of this grid.
    pub exprs: Vec<Expr>,
    /// The columns that they and the filters read.
    pub used: Vec<usize>,
}

impl Grid {
    /// Makes a column of each largest part of `expr` that depends on one axis, so that it is evaluated once for each step.
    fn hoisted(&mut self, expr: Expr) -> Expr {
        let is_repeated = |axis: &usize| self.shape[*axis].saturating_mul(2) <= self.rows();
        let axis = self.axis_of(&expr).filter(|_| expr.as_column().is_none()).filter(is_repeated);
        if let Some((axis, values)) = axis.and_then(|axis| Some((axis, self.labels_of(&expr, axis)?))) {
            return self.push(Column::Labels { axis, values });
        }
        match expr {
            Expr::Call(function, arguments) => {
                Expr::Call(function, arguments.into_iter().map(|own| self.hoisted(own)).collect())
            }
            other => other,
        }
    }

    /// The columns that its filters and these expressions read.
    pub fn used_by(&self, exprs: &[Expr]) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(self.filters.iter().chain(exprs).flat_map(Expr::columns)))
    }

    /// Decodes a small tensor once if several columns read most of it, as a value and its `lag` do.
    fn hold_shared(&mut self, used: &[usize], bounds: &Region) -> Result<()> {
        let stored = |column: &Column| {
            if let Column::Cells(placed) = column { placed.field.downcast::<Stored>().cloned() } else { None }
        };
        for &first in used {
            let Some(own) =
                stored(&self.columns[first]).filter(|_| self.listing.is_every() && self.boxes.only().is_some())
            else {
                continue;
            };
            let readers = used
                .iter()
                .copied()
                .filter(|&column| stored(&self.columns[column]).is_some_and(|other| other.is_same(&own)));
            let readers = Vec::from_iter(readers);
            let whole = Region::whole(own.tensor().shape());
            let is_mostly_read = whole.volume() / 2 <= bounds.volume().min(self.rows());
            let fits =
                whole.volume().saturating_mul(own.tensor().spec().cell_bytes().max(8)) <= budget(&self.lake) / 16;
            if readers.len() > 1 && is_mostly_read && fits {
                let held = Held::read_from(&Field::new(own), whole)?;
                for column in readers {
                    if let Column::Cells(placed) = &mut self.columns[column] {
                        placed.field = held.clone();
                    }
                }
            }
        }
        Ok(())
    }

    /// Prepares the fields of some columns, and reads into memory the small ones that many blocks need.
    fn prepare(&mut self, used: &[usize], context: &Context) -> Result<()> {
        let Some(bounds) = self.boxes.bounds() else { return Ok(()) };
        let chunks = self.chunks(used);
        self.hold_shared(used, &bounds)?;
        for &column in used {
            let Column::Cells(placed) = &mut self.columns[column] else { continue };
            *placed = placed.prepared(context)?;
            let is_spread = |axis: usize| bounds.extent[axis] > chunks[axis];
            let has_own_steps = |axis: usize| {
                placed.axes.iter().zip(placed.field.shape()).any(|(along, &len)| match along {
                    Along::Lookup { axis: own, .. } => *own == axis && 2 * len > bounds.extent[axis],
                    _ => along.axis() == Some(axis),
                })
            };
            let is_repeated =
                self.boxes.only().is_some() && (0..chunks.len()).any(|axis| is_spread(axis) && !has_own_steps(axis));
            let is_looked_up = !self.listing.is_every() && placed.field.downcast::<SetCells>().is_none();
            let own = placed.own(&Selection::of_region(&bounds));
            let region = own.map_or_else(|| Region::whole(placed.field.shape()), |own| own.bounds());
            if (is_repeated || is_looked_up)
                && region.volume().saturating_mul(placed.field.cell_bytes().max(8)) <= budget(&self.lake) / 16
            {
                placed.field = Held::read_from(&placed.field, region)?;
            }
        }
        Ok(())
    }
}

impl Pipeline {
    pub fn new(grid: &Grid, exprs: &[Expr], context: &Context) -> Result<Pipeline> {
        let mut grid = grid.clone();
        let filters = std::mem::take(&mut grid.filters);
        grid.filters = filters.into_iter().map(|filter| grid.hoisted(filter)).collect();
        let exprs = Vec::from_iter(exprs.iter().map(|expr| grid.hoisted(grid.specialised(expr))));
        let used = grid.used_by(&exprs);
        grid.prepare(&used, context)?;
        Ok(Pipeline { grid, exprs, used })
    }

    /// The column and the tensor whose chunks give the blocks, if one does.
    pub fn leader(&self) -> Option<(Option<usize>, &Stored)> {
        let grid = &self.grid;
        let mut read =
            self.used.iter().filter(|&&column| matches!(grid.columns[column], Column::Cells(_) | Column::Listed(..)));
        match &grid.listing {
            Listing::Set(stored) => {
                Some((read.find(|&&column| matches!(grid.columns[column], Column::Listed(..))).copied(), stored))
            }
            Listing::Every => {
                let (Some(&column), None) = (read.next(), read.next()) else { return None };
                let Column::Cells(placed) = &grid.columns[column] else { return None };
                let stored = placed.field.downcast::<Stored>().filter(|_| placed.is_straight(grid.shape.len()))?;
                (!stored.tensor().spec().layout.is_sparse()).then_some((Some(column), stored))
            }
            _ => None,
        }
    }

    /// A value for each row of a block, for the columns whose values are not made piece by piece.
    fn read_block(&self, block: &Block) -> Result<Vec<Option<ArrayRef>>> {
        let mut columns = vec![None; self.grid.columns.len()];
        let came_with_rows = self.grid.listing.is_every() && !block.listed.is_empty();
        for &number in &self.used {
            columns[number] = match (&self.grid.columns[number], &block.place) {
                (Column::Cells(_), _) if came_with_rows => Some(block.listed[0].clone()),
                (column @ (Column::Cells(_) | Column::Listed(..)), _) | (column, Place::Points(_)) => {
                    Some(column.read(&block.place, &block.listed)?)
                }
                _ => None,
            };
        }
        Ok(columns)
    }

    fn piece<'a>(
        &self,
        place: &'a Place,
        mut columns: Vec<Option<ArrayRef>>,
        mut mask: Option<BooleanBuffer>,
    ) -> Result<Option<Piece<'a>>> {
        for &column in &self.used {
            if columns[column].is_none() {
                columns[column] = Some(self.grid.columns[column].read(place, &[])?);
            }
        }
        let batch = Batch { columns, len: place.len() };
        for filter in &self.grid.filters {
            mask = Some(batch.passing(filter, mask.as_ref())?);
        }
        let passing = mask.as_ref().map_or(batch.len, BooleanBuffer::count_set_bits);
        Ok((passing > 0).then(|| Piece { place, mask: mask.filter(|_| passing < batch.len), batch }))
    }

    /// Gives `visit` the pieces of a block in order.
    pub fn each_piece(&self, block: &Block, mut visit: impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        let columns = self.read_block(block)?;
        let selection = match &block.place {
            Place::Box(selection) if selection.volume() > PIECE_CELLS => selection,
            whole => return self.piece(whole, columns, block.mask.clone())?.map_or(Ok(()), visit),
        };
        let mut first = 0;
        for positions in slabs(&selection.counts(), PIECE_CELLS) {
            let len = positions.volume() as usize;
            let own = columns.iter().map(|column| column.as_ref().map(|values| values.slice(first, len))).collect();
            let mask = block.mask.as_ref().map(|mask| mask.slice(first, len));
            first += len;
            self.piece(&Place::Box(selection.cut(&positions)), own, mask)?.map_or(Ok(()), &mut visit)?;
        }
        Ok(())
    }
}
