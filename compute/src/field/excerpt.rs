//! Fields that hold little: the known part of a larger field, and a row of consecutive integers.

use arrow::array::{ArrayRef, Int64Array, new_empty_array};
use arrow::datatypes::DataType;
use ndlake_core::{Result, Selection};
use serde::{Deserialize, Serialize};

use super::along::Along;
use super::held::Held;
use super::operator::{Field, Operator, plain_chunks};
use super::placed::Placed;
use crate::boxes::{Ranges, steps_of};
use crate::context::Context;

/// A field of which only some steps on each axis are known. All other cells are NULL.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Excerpt {
    /// The known cells, side by side.
    pub known: Field,
    /// For each axis, the steps that are known.
    pub steps: Vec<Ranges>,
    pub shape: Vec<u64>,
}

impl Excerpt {
    /// A field like `field` in which nothing is known. It must have an axis.
    pub fn blank(field: &dyn Operator) -> Field {
        let shape = field.shape().to_vec();
        let known = Held::whole(&field.name(), &vec![0; shape.len()], new_empty_array(&field.data_type()));
        Field::new(Excerpt { known, steps: vec![Vec::new(); shape.len()], shape })
    }

    /// The place of each of `steps` among the known steps of an axis.
    pub fn places(known: &Ranges, steps: impl Iterator<Item = u64>) -> Vec<Option<u64>> {
        let mut firsts = vec![0];
        for range in known {
            firsts.push(firsts[firsts.len() - 1] + range.end - range.start);
        }
        let place = |step: u64| {
            let index = known.partition_point(|range| range.end <= step);
            Some(firsts[index] + step.checked_sub(known.get(index)?.start)?)
        };
        steps.map(place).collect()
    }
}

impl Operator for Excerpt {
    fn name(&self) -> String {
        self.known.name()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        self.known.data_type()
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(&self.shape)
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Field::new(Excerpt { known: self.known.prepared(context)?, ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let along =
            |axis: usize| Along::listed(axis, Excerpt::places(&self.steps[axis], steps_of(&selection.axes()[axis])));
        let axes = (0..self.shape.len()).map(along).collect();
        Placed { field: self.known.clone(), axes }.read(&Selection::all(&selection.counts()))
    }

    fn inputs(&self) -> Vec<Field> {
        vec![self.known.clone()]
    }
}

/// The steps of one axis, each plus `offset`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Counting {
    pub shape: [u64; 1],
    pub offset: i64,
}

impl Operator for Counting {
    fn name(&self) -> String {
        "indices".to_owned()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        DataType::Int64
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(&self.shape)
    }

    fn prepared(&self, _: &Context) -> Result<Field> {
        Ok(Field::new(self.clone()))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let numbers = steps_of(&selection.axes()[0]).map(|step| (step as i64).wrapping_add(self.offset));
        Ok(std::sync::Arc::new(Int64Array::from_iter_values(numbers)))
    }
}
