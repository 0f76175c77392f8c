//! A row for each chunk of a tensor, with its stored cells as a list.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int64Type};
use ndlake_core::{Chunk, ChunkInfo, Error, Result, Tensor};
use serde::{Deserialize, Serialize};

use super::block::{Block, Place, plan};
use crate::boxes::Boxes;
use crate::field::Points;
use crate::wire::{self};

/// The table of a tensor's chunks. A row stands for no cell, so it is a point without coordinates. The `listed` arrays
/// of each block of rows are the columns, in the order of `fields`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ChunkRows {
    #[serde(with = "wire::tensor")]
    pub tensor: Tensor,
    /// Every chunk that these boxes touch is listed with all its cells.
    pub boxes: Boxes,
}

/// Cuts `items` into lists of the given lengths.
fn lists(items: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> Result<ArrayRef> {
    let item = Field::new_list_field(items.data_type().clone(), true);
    Ok(Arc::new(
        ListArray::try_new(item.into(), OffsetBuffer::from_lengths(lengths), items, None).map_err(Error::invalid)?,
    ))
}

impl ChunkRows {
    /// The number of the column `cells`. The columns before it need no chunk to be read.
    pub const CELLS: usize = 3;

    pub fn fields(&self) -> Vec<Field> {
        let indices = DataType::new_list(DataType::Int64, true);
        let mut columns = vec![
            ("origin", indices.clone()),
            ("extent", indices.clone()),
            ("count", DataType::Int64),
            ("cells", DataType::new_list(self.tensor.dtype().arrow_type(), true)),
        ];
        if self.tensor.spec().layout.is_sparse() {
            columns.push(("coordinates", DataType::new_list(indices, true)));
        }
        columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
    }

    /// The rows for `infos`. With a decoded `chunk` there must be exactly one; without it the cells are NULL.
    fn block(&self, infos: &[ChunkInfo], chunk: Option<Chunk>) -> Result<Block> {
        let corners = |side: fn(&ChunkInfo) -> &[u64]| {
            let rows = infos.iter().map(|info| Some(side(info).iter().map(|&number| Some(number as i64))));
            Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(rows)) as ArrayRef
        };
        let mut listed = vec![corners(|info| &info.region().origin), corners(|info| &info.region().extent)];
        listed.push(Arc::new(Int64Array::from_iter_values(infos.iter().map(|info| info.cell_count() as i64))));

        let (coordinates, values) = match chunk {
            Some(Chunk::Sparse(cells)) => cells.into_parts(),
            Some(Chunk::Dense(cells)) => (Vec::new(), cells),
            None => {
                listed.extend(
                    self.fields()[Self::CELLS..].iter().map(|field| new_null_array(field.data_type(), infos.len())),
                );
                return Ok(Self::rows(infos.len(), listed));
            }
        };

        let count = self.tensor.dtype().count(&values);
        listed.push(lists(self.tensor.dtype().to_arrow(values)?, [count])?);
        if self.tensor.spec().layout.is_sparse() {
            let steps = Arc::new(Int64Array::from_iter_values(coordinates.into_iter().map(|step| step as i64)));
            listed.push(lists(lists(steps, vec![self.tensor.shape().len(); count])?, [count])?);
        }
        Ok(Self::rows(1, listed))
    }

    fn rows(len: usize, listed: Vec<ArrayRef>) -> Block {
        Block { place: Place::Points(Points { len, ..Points::new(0) }), listed, mask: None }
    }

    /// Visits the rows. The chunks are read only if `needs_cells` is true.
    pub fn each_block(&self, needs_cells: bool, visit: &mut dyn FnMut(Block) -> Result<()>) -> Result<()> {
        plan(&self.tensor, &self.boxes, |infos| {
            if !needs_cells {
                return visit(self.block(&infos, None)?);
            }
            for batch in self.tensor.batches(&infos) {
                let (chunks, _) = self.tensor.map_chunks(batch, |_, chunk| Ok(chunk))?;
                for (info, chunk) in batch.chunks(1).zip(chunks) {
                    visit(self.block(info, Some(chunk))?)?;
                }
            }
            Ok(())
        })
    }
}
