//! A field is a dense array of values that can be read in parts. This file has the trait behind all fields, the shared
//! handle [`Field`], and how a field is written to bytes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::lanes;
use ndlake_core::{Error, Region, Result, Selection};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::points::Points;
use super::uses::Uses;
use crate::arrays::selected;
use crate::boxes::Ranges;
use crate::context::{Context, UNIT_CELLS};
use crate::expr::Expr;

/// Writes any operator to bytes, together with the name of its type.
pub(crate) trait Encode: std::any::Any {
    fn encode(&self) -> postcard::Result<(&'static str, Vec<u8>)>;
}

impl<T: Serialize + 'static> Encode for T {
    fn encode(&self) -> postcard::Result<(&'static str, Vec<u8>)> {
        Ok((std::any::type_name::<T>(), postcard::to_stdvec(self)?))
    }
}

/// The implementation of a field: a tensor, cells in memory, or a computation on other fields.
pub(crate) trait Operator: Encode + Send + Sync {
    /// A description for plans and errors.
    fn name(&self) -> String;

    fn shape(&self) -> &[u64];

    fn data_type(&self) -> DataType;

    /// The chunk shape in which the field is cheapest to read.
    fn chunks(&self) -> Vec<u64>;

    /// The memory to plan for each value.
    fn cell_bytes(&self) -> u64 {
        8
    }

    /// Does the work that all reads share, and returns a field that can be read. Call it before any read.
    fn prepared(&self, context: &Context) -> Result<Field>;

    /// The selected cells in C order. The indices of each axis of `selection` must ascend.
    fn read(&self, selection: &Selection) -> Result<ArrayRef>;

    /// How the cells follow from those of other fields; `None` if any cell may depend on any, or there are no inputs.
    fn reach(&self) -> Option<Reach> {
        None
    }

    /// The fields that it reads.
    fn inputs(&self) -> Vec<Field> {
        self.reach().into_iter().flat_map(|reach| reach.inputs).map(|input| input.field).collect()
    }

    /// A field with the same cells at the `wanted` steps of each axis, which prepares no more than those need. Its other
    /// cells are arbitrary. `None` if it would be no cheaper.
    fn narrowed(&self, _wanted: &[Ranges]) -> Option<Field> {
        None
    }

    /// The cells at some points, from one read for each chunk that has any.
    fn read_at(&self, points: &Points) -> Result<ArrayRef> {
        let chunks = self.chunks();
        let mut by_chunk = BTreeMap::<Vec<u64>, (Points, Vec<usize>)>::new();
        for (number, point) in points.iter().enumerate() {
            let chunk = point.iter().zip(&chunks).map(|(step, len)| step / len).collect();
            let (inside, numbers) = by_chunk.entry(chunk).or_insert_with(|| (Points::new(points.rank), Vec::new()));
            inside.push(point);
            numbers.push(number);
        }

        let mut parts = Vec::new();
        let mut places = vec![(0, 0); points.len];
        for (inside, numbers) in by_chunk.into_values() {
            let region = inside.bounds().unwrap_or_default();
            for (point, number) in inside.iter().zip(numbers) {
                places[number] = (parts.len(), offset_in(&region, point) as usize);
            }
            parts.push(self.read(&Selection::of_region(&region))?);
        }
        interleaved(&parts, &places, &self.data_type())
    }
}

/// A field that an operator reads, and for each of its axes the steps that a cell of the result uses.
pub(crate) struct Input {
    pub field: Field,
    pub axes: Vec<Uses>,
}

impl Input {
    /// The steps that the `wanted` steps of the result use.
    pub fn needed(&self, wanted: &[Ranges]) -> Vec<Ranges> {
        let needed = |(uses, &len): (&Uses, &u64)| uses.needed(uses.axis().map_or(&[], |axis| &wanted[axis]), len);
        self.axes.iter().zip(self.field.shape()).map(needed).collect()
    }

    /// The field, narrowed to those steps.
    pub fn narrowed(&self, wanted: &[Ranges]) -> Field {
        narrowed(&self.field, &self.needed(wanted))
    }
}

/// See [`Operator::narrowed`].
pub(crate) fn narrowed(field: &Field, wanted: &[Ranges]) -> Field {
    field.narrowed(wanted).unwrap_or_else(|| field.clone())
}

/// All that the cells of an operator depend on. Two operators of one kind give equal cells if their reaches are alike, and
/// the cells that they use of each input are equal.
pub(crate) struct Reach {
    /// Whatever else decides the result, as bytes.
    settings: Option<Vec<u8>>,
    /// The expression that is evaluated, in which column `n` is the `n`-th that it reads.
    pub formula: Option<Expr>,
    pub inputs: Vec<Input>,
    /// Whether neighbouring boxes of the result use some of the same cells.
    pub has_halo: bool,
}

impl Reach {
    pub fn new(settings: &impl Serialize, inputs: Vec<Input>) -> Reach {
        Reach { settings: postcard::to_stdvec(settings).ok(), formula: None, inputs, has_halo: false }
    }

    pub fn with_halo(self, has_halo: bool) -> Reach {
        Reach { has_halo, ..self }
    }

    pub fn is_like(&self, old: &Reach) -> bool {
        let has_its_formula = match (&self.formula, &old.formula) {
            (Some(own), Some(other)) => own.extends(other),
            (own, other) => own == other,
        };
        has_its_formula
            && self.settings.is_some()
            && self.settings == old.settings
            && self.inputs.len() == old.inputs.len()
    }
}

/// The number of a cell of `region` in C order.
pub(super) fn offset_in(region: &Region, point: &[u64]) -> u64 {
    (0..point.len()).fold(0, |offset, axis| offset * region.extent[axis] + point[axis] - region.origin[axis])
}

/// Gathers values from several arrays. Each place is the index of a part and an offset in that part.
fn interleaved(parts: &[ArrayRef], places: &[(usize, usize)], data_type: &DataType) -> Result<ArrayRef> {
    if parts.is_empty() {
        return Ok(arrow::array::new_empty_array(data_type));
    }
    arrow::compute::interleave(&Vec::from_iter(parts.iter().map(AsRef::as_ref)), places).map_err(Error::invalid)
}

/// A shared handle on an operator.
#[derive(Clone)]
pub(crate) struct Field(Arc<dyn Operator>);

impl Field {
    pub fn new(operator: impl Operator) -> Field {
        Field(Arc::new(operator))
    }

    /// Whether both have the same type of operator.
    pub fn is_of_kind(&self, other: &Field) -> bool {
        (&*self.0 as &dyn std::any::Any).type_id() == (&*other.0 as &dyn std::any::Any).type_id()
    }

    /// The operator, if it is of this type.
    pub fn downcast<T: Operator>(&self) -> Option<&T> {
        (&*self.0 as &dyn std::any::Any).downcast_ref()
    }
}

impl Deref for Field {
    type Target = dyn Operator;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// Makes a field from the name of its type and its bytes. This module cannot name the operators, which depend on it, so
/// the caller of `with_decoder` supplies the function.
pub(crate) type Decode = fn(&str, &[u8]) -> Option<Field>;

thread_local! {
    static DECODER: Cell<Decode> = const { Cell::new(|_, _| None) };
}

/// Runs `read` with `decode` as this thread's way to deserialize a field.
pub(crate) fn with_decoder<T>(decode: Decode, read: impl FnOnce() -> T) -> T {
    DECODER.set(decode);
    read()
}

impl Serialize for Field {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Encode::encode(&*self.0).map_err(ser::Error::custom)?.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (name, bytes) = <(String, Vec<u8>)>::deserialize(from)?;
        DECODER.get()(&name, &bytes).ok_or_else(|| de::Error::custom(format_args!("cannot read a {name}")))
    }
}

/// Reads a selection from a field that can only compute whole boxes. `compute` is called for each chunk that has
/// selected cells, with the bounds of those cells.
pub(crate) fn by_boxes(
    field: &dyn Operator,
    selection: &Selection,
    compute: impl Fn(&Region) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let chunks = field.chunks();
    let inside = |origin| selection.within(&Region { origin, extent: chunks.clone() }).bounds();
    let regions = Vec::from_iter(selection.grid(&chunks).map(inside));
    if let [only] = &regions[..] {
        return selected(&compute(only)?, only, selection);
    }

    let strides = ndlake_array::c_strides(&selection.counts(), 1);
    let mut parts = Vec::new();
    let mut places = vec![(0, 0); selection.volume() as usize];
    for (number, region) in regions.iter().enumerate() {
        ndlake_core::check_interrupt()?;
        parts.push(compute(region)?);
        lanes::walk(lanes::between(selection, region, 1, &strides), 0, 0, &mut |lane| {
            lane.steps().for_each(|(from, to)| places[to] = (number, from))
        });
    }
    interleaved(&parts, &places, &field.data_type())
}

/// A chunk shape of about [`UNIT_CELLS`] cells, for a field that has no natural one.
pub(crate) fn plain_chunks(shape: &[u64]) -> Vec<u64> {
    ndlake_array::chunking::slab(&vec![1; shape.len()], shape, UNIT_CELLS)
}
