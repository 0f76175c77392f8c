//! A block is the rows of a grid that one thread works on at a time: a box of cells, or a list of points.
//!
//! A grid is a table with a row for each cell of a shape. A box is a selection of indices on each axis.

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use ndlake_core::{Chunk, ChunkInfo, Region, Result, Selection, Tensor};

use crate::arrays::{selected, taken};
use crate::boxes::{Boxes, steps_of};
use crate::field::{Points, Stored};

/// The cells of the grid that some rows stand for.
#[derive(Clone)]
pub(crate) enum Place {
    /// All selected cells, in C order.
    Box(Selection),
    Points(Points),
}

impl Place {
    pub fn len(&self) -> usize {
        match self {
            Place::Box(selection) => selection.volume() as usize,
            Place::Points(points) => points.len,
        }
    }
}

/// Some rows of a grid, before its columns are read and its filters applied.
pub(crate) struct Block {
    pub place: Place,
    /// The values that were found together with the rows, such as the decoded cells of a chunk.
    pub listed: Vec<ArrayRef>,
    /// The cells of `place` that are rows; `None` for all.
    pub mask: Option<BooleanBuffer>,
}

impl Block {
    /// The cells of a box. Those that are also in an `earlier` box are masked out, so that no row comes twice.
    pub fn of_box(selection: Selection, earlier: &[Selection], listed: Vec<ArrayRef>) -> Block {
        let mask = (!earlier.is_empty()).then(|| {
            let axes = Vec::from_iter(selection.axes().iter().map(|axis| Vec::from_iter(steps_of(axis))));
            let all = Region::whole(&selection.counts());
            let mut point = vec![0; axes.len()];
            BooleanBuffer::collect_bool(all.volume() as usize, |cell| {
                all.point_at(cell as u64, &mut point);
                for (at, steps) in point.iter_mut().zip(&axes) {
                    *at = steps[*at as usize];
                }
                !earlier.iter().any(|other| other.contains(&point))
            })
        });
        Block { place: Place::Box(selection), listed, mask }
    }

    /// The points that lie in any of the boxes. Each array of `listed` has a value for each point.
    pub fn of_points(points: Points, boxes: &Boxes, listed: Vec<ArrayRef>) -> Result<Block> {
        let bounds = points.bounds().unwrap_or_default();
        let touching =
            Vec::from_iter(boxes.list.iter().filter(|selection| points.len > 0 && selection.touches(&bounds)));
        if touching.iter().any(|selection| selection.covers(&bounds)) {
            return Ok(Block { place: Place::Points(points), listed, mask: None });
        }

        let mut inside = Points::new(points.rank);
        let mut rows = Vec::new();
        for (row, point) in
            (0..).zip(points.iter()).filter(|(_, point)| touching.iter().any(|selection| selection.contains(point)))
        {
            inside.push(point);
            rows.push(Some(row));
        }
        let listed = listed.iter().map(|values| taken(values, rows.iter().copied())).collect::<Result<_>>()?;
        Ok(Block { place: Place::Points(inside), listed, mask: None })
    }

    /// The rows that a decoded chunk has in some boxes: all cells if it is dense and `lists_all` is true, and otherwise
    /// the cells that differ from the fill value. `listed[0]` of each block has their values.
    pub fn of_chunk(
        stored: &Stored,
        chunk: Chunk,
        region: &Region,
        boxes: &Boxes,
        lists_all: bool,
    ) -> Result<Vec<Block>> {
        let cells = match chunk {
            Chunk::Dense(cells) if lists_all => stored.decode(cells)?,
            chunk => {
                let cells = stored.set_cells(chunk, region);
                let len = cells.len();
                let (coordinates, values) = cells.into_parts();
                let points = Points { rank: region.origin.len(), len, coordinates };
                return Ok(vec![Block::of_points(points, boxes, vec![stored.decode(values)?])?]);
            }
        };

        let touching = boxes.list.iter().enumerate().filter(|(_, selection)| selection.touches(region));
        let block = |(index, selection): (usize, &Selection)| {
            let inside = selection.within(region);
            let values = selected(&cells, region, &inside)?;
            Ok(Block::of_box(inside, &boxes.before(index, region), vec![values]))
        };
        touching.map(block).collect()
    }
}

/// Visits the chunks that some boxes touch, a batch at a time and each once.
pub(super) fn plan(tensor: &Tensor, boxes: &Boxes, mut visit: impl FnMut(Vec<ChunkInfo>) -> Result<()>) -> Result<()> {
    for (index, selection) in boxes.list.iter().enumerate() {
        for batch in tensor.plan(selection)? {
            let mut chunks = batch?;
            chunks.retain(|chunk| !boxes.list[..index].iter().any(|earlier| earlier.touches(chunk.region())));
            visit(chunks)?;
        }
    }
    Ok(())
}
