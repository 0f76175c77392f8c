//! What appends and back-fills share: putting a new variable in the terms of the stored one.

use std::collections::HashMap;

use ndlake_core::{
    Array, Attributes, CF_UNITS, DType, DenseSource, Error, Region, Result, Selection, Source, TensorSpec, Transaction,
    WriteOptions, fail, slabs,
};

use crate::meaning::{check_attributes, check_dims};
use crate::times::TimeCoding;
use crate::values::Value;
use crate::variable::{Permuted, Variable, bounds_of, inherit};

/// The memory that one value takes while it is compared or converted.
const VALUE_BYTES: u64 = 128;

/// Where the caller must write the cells of a deferred [`Variable`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The tensor.
    pub name: String,
    /// For each of its axes, the variable's.
    pub order: Vec<usize>,
    /// Where the cells begin.
    pub origin: Vec<u64>,
}

/// What a join leaves to the caller.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Joined {
    /// What the user should know.
    pub warnings: Vec<String>,
    /// One for each deferred variable that has cells to write.
    pub placements: Vec<Placement>,
}

/// A new variable beside the stored one.
pub(crate) struct Pair<'a> {
    pub new: &'a Variable<'a>,
    pub stored: TensorSpec,
    /// For each stored axis, the new variable's.
    order: Vec<usize>,
    /// Those of the stored and of the new cells, if both are times of one kind.
    times: Option<(TimeCoding, TimeCoding)>,
}

impl Pair<'_> {
    fn dense(&self) -> Result<Permuted<'_>> {
        match self.new.source {
            Source::Dense(_) if self.new.is_deferred => {
                fail!(Invalid, "its cells must be compared or converted; load them first")
            }
            Source::Dense(source) => Ok(Permuted::new(source, &self.order, self.dtype())),
            Source::Sparse(_) => fail!(Invalid, "a sparse tensor must have the dimension along which it is joined"),
        }
    }

    /// That of the new cells. xarray saves booleans in NetCDF as `int8`, with an attribute that says so,
    /// and strings as bytes.
    fn dtype(&self) -> DType {
        let is_bool = |dtype, attributes: Option<&Attributes>| {
            dtype == DType::Bool
                || dtype == DType::Int8
                    && attributes.and_then(|all| all.get("dtype")).is_some_and(|dtype| dtype == "bool")
        };
        let (ours, theirs) = (self.stored.dtype, self.new.source.dtype());
        if ours.is_text() && theirs.is_text()
            || is_bool(ours, Some(&self.stored.attributes)) && is_bool(theirs, self.new.options.attributes.as_ref())
        {
            ours
        } else {
            theirs
        }
    }

    pub fn is_time(&self) -> bool {
        self.times.as_ref().is_some_and(|times| times.0.is_instant())
    }

    /// The shape of the new cells in the stored order of axes, if they state one.
    pub fn shape(&self) -> Option<Vec<u64>> {
        self.new.source.shape().map(|shape| self.order.iter().map(|&axis| shape[axis]).collect())
    }

    pub fn new_values(&self, region: &Region) -> Result<Vec<Value>> {
        let source = self.dense()?;
        let cells = source.read(region)?.into_bytes()?;
        self.times.as_ref().map_or_else(|| Ok(Value::all(source.dtype(), &cells)), |times| times.1.decode(&cells))
    }

    pub fn stored_values(&self, tx: &mut Transaction, region: &Region) -> Result<Vec<Value>> {
        let cells = tx.read(&self.new.name, region)?;
        self.times.as_ref().map_or_else(|| Ok(Value::all(self.stored.dtype, &cells)), |times| times.0.decode(&cells))
    }
}

pub(crate) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("tensor {name:?}"))
}

/// How many values may be held at once.
fn room(tx: &Transaction) -> u64 {
    (tx.lake().options().memory_budget as u64 / VALUE_BYTES).max(1 << 20)
}

pub(crate) fn check_room(tx: &Transaction, count: u64) -> Result<()> {
    if count > room(tx) {
        fail!(Limit, "its {count} labels or times must be held at once, which exceeds the memory budget");
    }
    Ok(())
}

/// One append or back-fill.
pub(crate) struct Join<'a> {
    pub tx: &'a mut Transaction,
    pub outcome: Joined,
    /// For each bounds variable, the name of its stored axis and the attributes of its new one.
    stored_axes: HashMap<String, String>,
    new_axes: HashMap<String, &'a Attributes>,
}

impl<'a> Join<'a> {
    pub fn new(tx: &'a mut Transaction, variables: &'a [Variable<'a>]) -> Result<Self> {
        let (mut stored_axes, mut new_axes) = (HashMap::new(), HashMap::new());
        for Variable { name, options, .. } in variables {
            stored_axes.extend(
                tx.find(name)?.and_then(|spec| bounds_of(name, &spec.attributes)).map(|bounds| (bounds, name.clone())),
            );
            new_axes.extend(
                options.attributes.as_ref().and_then(|attributes| Some((bounds_of(name, attributes)?, attributes))),
            );
        }
        Ok(Join { tx, outcome: Joined::default(), stored_axes, new_axes })
    }

    /// The description of a stored variable, with the attributes that it inherits.
    fn stored(&self, name: &str) -> Result<TensorSpec> {
        let mut spec = self.tx.spec(name)?;
        if let Some(axis) = self.stored_axes.get(name) {
            inherit(&mut spec.attributes, &self.tx.spec(axis)?.attributes);
        }
        Ok(spec)
    }

    /// Refuses a variable whose cells would mean something else in the stored one.
    pub fn pair<'v>(&self, new: &'v Variable<'v>) -> Result<Pair<'v>> {
        let (stored, rank, is_dense) =
            (self.stored(&new.name)?, new.source.rank(), matches!(new.source, Source::Dense(_)));
        let mut order: Vec<usize> = (0..rank).collect();
        let dims = new.options.dims.as_deref();
        if let Err(error) = check_dims(&stored.dims, dims) {
            order = stored.dims.iter().filter_map(|dim| dims?.iter().position(|own| own == dim)).collect();
            if !is_dense || stored.dims.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
                return Err(error);
            }
        }
        let mut attributes = new.options.attributes.clone();
        if let (Some(own), Some(axis)) = (&mut attributes, self.new_axes.get(&new.name)) {
            inherit(own, axis);
        }
        let theirs = TimeCoding::of(new.source.dtype(), attributes.as_ref().unwrap_or(&Attributes::new()));
        let times = TimeCoding::of(stored.dtype, &stored.attributes)
            .zip(theirs)
            .filter(|(ours, theirs)| is_dense && theirs.converts_to(ours));
        if let (None, Some(attributes)) = (&times, attributes.as_ref().filter(|_| !stored.dtype.is_text())) {
            check_attributes(&stored.attributes, attributes)?;
        }
        Ok(Pair { new, stored, order, times })
    }

    /// All of a variable that must be held whole, such as a coordinate.
    pub fn whole(&self, shape: &[u64]) -> Result<Region> {
        let whole = Region::whole(shape);
        check_room(self.tx, whole.volume()).map(|()| whole)
    }

    /// Refuses a variable without the joined dimension that differs from the stored one.
    pub fn check_repeated(&mut self, pair: &Pair<'_>) -> Result<()> {
        let mut is_same = pair.dense()?.shape() == pair.stored.shape;
        for slab in slabs(&pair.stored.shape, room(self.tx) / 4) {
            is_same = is_same && pair.new_values(&slab)? == pair.stored_values(self.tx, &slab)?;
        }
        if !is_same {
            fail!(
                Invalid,
                "its values differ from the stored ones, so the new cells would be misaligned; reorder or regrid them first"
            );
        }
        Ok(())
    }

    /// Adds the new cells to the stored ones.
    pub fn add(&mut self, pair: &Pair<'_>) -> Result<()> {
        match pair.new.source {
            Source::Dense(_) => self.tx.add_cells(&pair.new.name, Source::Dense(&pair.dense()?)),
            cells => self.tx.add_cells(&pair.new.name, cells),
        }
    }

    /// Writes the new cells over the steps of `axis` from `start` on, growing the tensor if they begin at its end.
    pub fn put(&mut self, pair: &Pair<'_>, axis: usize, start: u64, count: u64) -> Result<()> {
        let stored = &pair.stored;
        let mut region = Region::whole(&stored.shape);
        (region.origin[axis], region.extent[axis]) = (start, count);
        if let Some(shape) = pair.shape().filter(|shape| *shape != region.extent) {
            fail!(
                Invalid,
                "cells of shape {shape:?} do not fit {count} steps along axis {axis} of shape {:?}",
                stored.shape
            );
        }
        self.put_box(pair, &region, start == stored.shape[axis])
    }

    /// Writes the new cells over a box of their shape. With `grows`, the tensor then ends where the box does.
    pub fn put_box(&mut self, pair: &Pair<'_>, region: &Region, grows: bool) -> Result<()> {
        let (name, stored) = (&pair.new.name, &pair.stored);
        let conversion = pair.times.as_ref().filter(|(ours, theirs)| ours != theirs);
        if conversion.is_none() && pair.dtype() != stored.dtype {
            fail!(
                Invalid,
                "it holds {}, but the new cells are {}; convert them, or replace the whole tensor",
                stored.dtype,
                pair.new.source.dtype()
            );
        }
        let grow = |tx: &mut Transaction| match grows {
            true => tx.resize(name, &Vec::from_iter((0..stored.shape.len()).map(|axis| region.end(axis)))),
            false => Ok(()),
        };
        let selection = Selection::of_region(region);
        match (conversion, pair.new.source) {
            (Some((ours, theirs)), _) => {
                let times = theirs.decode_whole(&pair.dense()?.read(&self.whole(&region.extent)?)?.into_bytes()?)?;
                let (dtype, cells) =
                    ours.encode(&times).map_or_else(|| self.refine(name, &times), |cells| Ok((ours.dtype, cells)))?;
                grow(self.tx)?;
                self.tx.assign(name, &selection, &Array::new(dtype, &region.extent, cells)?)
            }
            _ if pair.new.is_deferred => {
                self.outcome.placements.push(Placement {
                    name: name.clone(),
                    order: pair.order.clone(),
                    origin: region.origin.clone(),
                });
                grow(self.tx)
            }
            (_, Source::Dense(_)) => {
                grow(self.tx).and_then(|()| self.tx.assign(name, &selection, Source::Dense(&pair.dense()?)))
            }
            (_, cells) => grow(self.tx).and_then(|()| self.tx.assign(name, &selection, cells)),
        }
    }

    /// `name`, or the axis and the bounds that share their units with it, the axis first.
    fn sharing_units(&self, name: &str) -> Result<Vec<String>> {
        for (bounds, axis) in
            self.stored_axes.iter().filter(|(bounds, axis)| [bounds, axis].iter().any(|member| **member == name))
        {
            if self.tx.find(bounds)?.is_some_and(|spec| {
                spec.dtype.kind() != ndlake_core::Kind::Time && !spec.attributes.contains_key("units")
            }) {
                return Ok(vec![axis.clone(), bounds.clone()]);
            }
        }
        Ok(vec![name.to_owned()])
    }

    /// Stores a variable anew in the coarsest unit that holds `added` too, and returns those as its cells.
    fn refine(&mut self, name: &str, added: &[Value]) -> Result<(DType, Vec<u8>)> {
        let mut members = Vec::new();
        for member in self.sharing_units(name)? {
            let spec = self.stored(&member)?;
            if let Some(coding) = TimeCoding::of(spec.dtype, &spec.attributes) {
                let times = coding.decode_whole(&self.tx.read(&member, &self.whole(&spec.shape)?)?)?;
                members.push((member, coding.replacements(&spec.attributes).collect::<Vec<_>>(), spec, times));
            }
        }
        for step in 0..members.first().map_or(0, |member| member.1.len()) {
            let recode =
                |(member, replacements, _, times): &(String, Vec<(DType, Attributes)>, TensorSpec, Vec<Value>)| {
                    let (dtype, attributes) = replacements.get(step)?.clone();
                    let coding = TimeCoding::of(dtype, &attributes)?;
                    Some((
                        dtype,
                        attributes,
                        coding.encode(times)?,
                        coding.encode(if member == name { added } else { &[] })?,
                    ))
                };
            let Some(recoded) = members.iter().map(recode).collect::<Option<Vec<_>>>() else { continue };
            let mut result = (DType::Int64, Vec::new());
            for (index, ((member, _, old, _), (dtype, mut attributes, cells, new))) in
                members.iter().zip(recoded).enumerate()
            {
                let show = |dtype: DType, attributes: &Attributes| {
                    attributes.get("units").map_or(dtype.to_string(), |units| format!("{dtype} in {units}"))
                };
                self.outcome.warnings.push(format!(
                    "{member:?} is now {}, since {} cannot hold the new times",
                    show(dtype, &attributes),
                    show(old.dtype, &old.attributes)
                ));
                attributes.retain(|key, _| index == 0 || !CF_UNITS.contains(&key.as_str()));
                let mut options = WriteOptions::default();
                (options.attributes, options.keep_kind) = (Some(attributes), true);
                self.tx.write(member, &Array::new(dtype, &old.shape, cells)?, &options)?;
                if member == name {
                    result = (dtype, new);
                }
            }
            return Ok(result);
        }
        fail!(Invalid, "no time unit holds both the stored and the new times")
    }
}
