//! A grid that is ready to be read, with some expressions to evaluate on the rows that pass its filters.
//!
//! A grid is a table with a row for each cell of a shape, and its fields are the arrays behind its columns. A block is
//! the rows that one thread works on at a time. It is evaluated in pieces, which are small enough to stay in the CPU
//! cache.

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use ndlake_core::{Result, slabs};

use super::block::{Block, Place};
use super::column::Column;
use super::listing::Listing;
use super::table::Grid;
use crate::context::{Context, PIECE_CELLS};
use crate::expr::{Batch, Expr};
use crate::field::Stored;

/// Consecutive rows of a block, of which at least one passes the filters.
pub(crate) struct Piece<'a> {
    pub place: &'a Place,
    /// The rows that pass the filters; `None` for all.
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

    /// The rows that pass the filters and also `condition`, which is one of the pipeline's expressions.
    pub fn passing(&self, condition: &Expr) -> Result<BooleanBuffer> {
        self.batch.passing(condition, self.mask.as_ref())
    }
}

/// The tensor whose stored chunks are the blocks of a pipeline.
#[derive(Clone, Copy)]
pub(crate) struct Leader<'a> {
    /// The column that has the tensor's values, if the pipeline reads them.
    pub column: Option<usize>,
    pub stored: &'a Stored,
}

/// A grid whose fields are prepared, and the expressions to evaluate on its rows.
#[derive(Clone)]
pub(crate) struct Pipeline {
    pub grid: Grid,
    /// The expressions given to [`Pipeline::new`], rewritten over the columns of `grid`.
    pub exprs: Vec<Expr>,
    /// The columns that the expressions and the filters read.
    pub used: Vec<usize>,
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

    /// The tensor whose chunks can serve as the blocks: a sparse tensor whose set cells are the rows, or a dense
    /// tensor that is the only field read and has just the axes of the grid.
    pub fn leader(&self) -> Option<Leader<'_>> {
        let grid = &self.grid;
        let mut read =
            self.used.iter().filter(|&&column| matches!(grid.columns[column], Column::Cells(_) | Column::Listed(..)));
        match &grid.listing {
            Listing::Set(stored) => {
                let column = read.find(|&&column| matches!(grid.columns[column], Column::Listed(..))).copied();
                Some(Leader { column, stored })
            }
            Listing::Every => {
                let (Some(&column), None) = (read.next(), read.next()) else { return None };
                let Column::Cells(placed) = &grid.columns[column] else { return None };
                let stored = placed.field.downcast::<Stored>().filter(|_| placed.is_straight(grid.shape.len()))?;
                (!stored.tensor().spec().layout.is_sparse()).then_some(Leader { column: Some(column), stored })
            }
            _ => None,
        }
    }

    /// Reads the used columns for a whole block. For a box, the columns that need no tensor, such as indices and
    /// labels, stay `None`, and are made piece by piece.
    fn read_block(&self, block: &Block) -> Result<Vec<Option<ArrayRef>>> {
        let mut columns = vec![None; self.grid.columns.len()];
        // If every cell is a row, only a block made from a dense leader's chunk has a listed array. That array holds
        // the values of the one field that is read.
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

    /// Fills in the missing columns and applies the filters. Returns `None` if no row passes.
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
            let sliced = columns.iter().map(|column| column.as_ref().map(|values| values.slice(first, len))).collect();
            let mask = block.mask.as_ref().map(|mask| mask.slice(first, len));
            first += len;
            let place = Place::Box(selection.cut(&positions));
            if let Some(piece) = self.piece(&place, sliced, mask)? {
                visit(piece)?;
            }
        }
        Ok(())
    }
}
