//! A field whose cells are in memory.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_core::{Region, Result, Selection};
use serde::{Deserialize, Serialize};

use super::operator::{Field, Operator, offset_in, plain_chunks};
use super::points::Points;
use crate::arrays::{selected, taken};
use crate::context::Context;
use crate::wire;

/// The cells of one region of a field, in C order. Other cells are read from its source.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    name: String,
    shape: Vec<u64>,
    region: Region,
    #[serde(with = "wire::array")]
    cells: ArrayRef,
    source: Option<Field>,
}

impl Held {
    pub fn whole(name: &str, shape: &[u64], cells: ArrayRef) -> Field {
        Field::new(Held {
            name: name.to_owned(),
            region: Region::whole(shape),
            shape: shape.to_vec(),
            cells,
            source: None,
        })
    }

    /// Reads a region of a prepared field into memory. A field that is already in memory is returned as it is.
    pub fn read_from(field: &Field, region: Region) -> Result<Field> {
        if field.downcast::<Held>().is_some() {
            return Ok(field.clone());
        }
        let cells = field.read(&Selection::of_region(&region))?;
        Ok(Field::new(Held {
            name: field.name(),
            shape: field.shape().to_vec(),
            region,
            cells,
            source: Some(field.clone()),
        }))
    }
}

impl Operator for Held {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        self.cells.data_type().clone()
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(&self.shape)
    }

    fn prepared(&self, _: &Context) -> Result<Field> {
        Ok(Field::new(self.clone()))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        match &self.source {
            Some(source) if selection.within(&self.region).volume() < selection.volume() => source.read(selection),
            _ => selected(&self.cells, &self.region, selection),
        }
    }

    fn read_at(&self, points: &Points) -> Result<ArrayRef> {
        taken(&self.cells, points.iter().map(|point| Some(offset_in(&self.region, point))))
    }
}
