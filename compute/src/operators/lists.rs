//! Turns the last axes of a field (an array that is read in parts) into lists: a field of shape `[2, 3, 4]` can become
//! one of shape `[2]` whose cells are lists of 12 values.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use ndlake_array::volume;
use ndlake_core::{Axis, Error, Result, Selection};
use serde::{Deserialize, Serialize};

use crate::context::{Context, UNIT_CELLS};
use crate::field::{Field, Operator};

/// A field whose cell is the list of the input's cells along its last axes, in C order.
#[derive(Serialize, Deserialize)]
pub(crate) struct Lists {
    pub input: Field,
    /// How many of the input's first axes are axes of the result.
    pub rank: usize,
}

impl Lists {
    fn list_len(&self) -> u64 {
        volume(&self.input.shape()[self.rank..])
    }
}

impl Operator for Lists {
    fn name(&self) -> String {
        format!("lists of {}", self.input.name())
    }

    fn shape(&self) -> &[u64] {
        &self.input.shape()[..self.rank]
    }

    fn data_type(&self) -> DataType {
        DataType::new_list(self.input.data_type(), true)
    }

    fn chunks(&self) -> Vec<u64> {
        let mut chunks = self.input.chunks()[..self.rank].to_vec();
        while volume(&chunks).saturating_mul(self.list_len()) > 16 * UNIT_CELLS
            && let Some(len) = chunks.iter_mut().find(|len| **len > 1)
        {
            *len = len.div_ceil(2);
        }
        chunks
    }

    fn cell_bytes(&self) -> u64 {
        self.input.cell_bytes().saturating_mul(self.list_len())
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Field::new(Lists { input: self.input.prepared(context)?, rank: self.rank }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let inner = self.input.shape()[self.rank..].iter().map(|&len| Axis::range(0..len));
        let items = self.input.read(&Selection::from_axes(selection.axes().iter().cloned().chain(inner).collect()))?;
        let offsets = OffsetBuffer::from_repeated_length(self.list_len() as usize, selection.volume() as usize);
        let item = arrow::datatypes::Field::new_list_field(self.input.data_type(), true);
        Ok(Arc::new(ListArray::try_new(item.into(), offsets, items, None).map_err(Error::invalid)?))
    }

    fn inputs(&self) -> Vec<Field> {
        vec![self.input.clone()]
    }
}
