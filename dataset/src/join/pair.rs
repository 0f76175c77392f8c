//! Comparing a new variable with the stored one of its name: whether its cells mean the same there, and whether they
//! have the same values.
//!
//! An *arrival* is a new variable on its way into the lake. It *states its meaning* if it came with attributes other
//! than the row and column labels of a table.

use ndlake_core::{Array, Attributes, Cells, DType, Region, Result, Source, fail, slabs};
use parking_lot::Mutex;

use super::arrival::Arrival;
use super::state::Join;
use crate::cf::{self, Change, Value};
use crate::labels::SLAB_VALUES;
use crate::variable::{Role, Variable};

/// A new variable and the stored variable into which its cells can be written.
pub(super) struct Pair<'a> {
    pub new: Arrival<'a>,
    pub stored: Variable,
    /// Whether both variables hold times of one kind, so that the new ones can be converted.
    pub are_times: bool,
}

/// Whether the cells of both variables are booleans, or both text, whatever their dtypes. xarray saves booleans in
/// NetCDF as `int8`, with an attribute that says so, and strings as bytes.
fn have_same_bytes(stored: &Variable, new: &Variable) -> bool {
    let is_bool = |variable: &Variable| {
        let spec = &variable.spec;
        spec.dtype == DType::Bool || spec.dtype == DType::Int8 && cf::text(&spec.attributes, "dtype") == Some("bool")
    };
    stored.spec.dtype.is_text() && new.spec.dtype.is_text() || is_bool(stored) && is_bool(new)
}

/// Fails if there is any change, and lists them all.
fn refuse(changes: impl Iterator<Item = Change>) -> Result<()> {
    let changes = Vec::from_iter(changes.map(|change| change.to_string()));
    if !changes.is_empty() {
        fail!(Mismatch, "{}, so the same values would mean something else", changes.join(", and "));
    }
    Ok(())
}

impl<'a> Pair<'a> {
    /// Refuses a variable whose cells would mean something else in the stored one.
    pub fn new(new: &Arrival<'a>, stored: Variable) -> Result<Pair<'a>> {
        let mut new = new.clone();
        if have_same_bytes(&stored, &new.variable) {
            new.cells.reinterpret(stored.spec.dtype);
        }

        let attributes = stored.attributes();
        let are_times = new.is_dense() && new.variable.coding().has_times_like(&stored.coding());
        if !are_times && new.states_its_meaning() && !stored.spec.dtype.is_text() {
            let own = ndlake_core::overlaid(new.variable.attributes(), new.added_attributes.clone());
            let changes = cf::changes(&attributes, &own).into_iter();
            refuse(changes.filter(|change| change.is_of_units() || !change.only_describes()))?;
        }

        let asked = cf::changes(&attributes, &new.added_attributes).into_iter();
        refuse(
            asked.filter(|change| new.added_attributes.contains_key(change.key) && attributes.contains_key(change.key)),
        )?;
        Ok(Pair { new, stored, are_times })
    }

    /// The attributes by which the new cells are read: their own, or else the stored ones.
    pub fn new_attributes(&self) -> Attributes {
        if self.new.states_its_meaning() { self.new.variable.attributes() } else { self.stored.attributes() }
    }
}

/// `new` with the attributes by which its cells are compared with those of `stored`. Numbers that state no meaning are
/// decoded as stored cells are. Fails if the two variables measure different things.
pub(super) fn comparable<'a>(new: &Arrival<'a>, stored: &Variable) -> Result<Arrival<'a>> {
    let mut new = new.clone();
    let stored_spec = stored.effective_spec();
    if !new.states_its_meaning() && !new.variable.coding().is_time() {
        new.variable.spec.attributes = stored_spec.attributes.clone();
    }
    match cf::labels_differ(&stored_spec, &new.variable.effective_spec()) {
        Some(reason) => fail!(Mismatch, "{reason}, so the same values would mean something else"),
        None => Ok(new),
    }
}

/// Puts the two edges of each step in ascending order, since the bounds of a descending axis have them the other way
/// round. Does nothing unless `edges` is 2.
fn sort_edges(values: &mut [Value], edges: u64) {
    if edges != 2 {
        return;
    }
    for step in values.chunks_mut(2) {
        if step.len() == 2 && step[1].is_below(step[0]) {
            step.swap(0, 1);
        }
    }
}

/// Whether a stored value is the new one, or that one rounded to a tolerance.
fn is_near(stored: Value, new: Value, tolerance: Option<f64>) -> bool {
    let distance = || Some((stored.number()?.to_f64() - new.number()?.to_f64()).abs());
    stored == new || tolerance.is_some_and(|tolerance| distance().is_some_and(|distance| distance <= tolerance))
}

/// A digest of the cells other than `fill` that does not depend on their order.
fn digest(cells: &Cells, fill: &[u8]) -> u128 {
    let of_cell = |(point, value): (&[u64], &[u8])| {
        let mut hasher = blake3::Hasher::new();
        for at in point {
            hasher.update(&at.to_le_bytes());
        }
        let hash = hasher.update(value).finalize();
        u128::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    };
    cells.iter().filter(|(_, value)| *value != fill).map(of_cell).fold(0, u128::wrapping_add)
}

impl Join<'_> {
    /// Whether a sparse variable has the cells of the stored one.
    fn has_cells_of(&mut self, new: &Arrival<'_>, stored: &Variable) -> Result<bool> {
        let spec = &stored.spec;
        let source = new.cells.source();
        // Fails if the cells would mean something else in the stored variable.
        Pair::new(new, stored.clone())?;
        if source.dtype() != spec.dtype || source.shape().is_some_and(|shape| shape != spec.shape) {
            return Ok(false);
        }

        let new_sum = Mutex::new(0u128);
        let stored_sum = Mutex::new(0u128);
        let add = |sum: &Mutex<u128>, cells: &Cells| {
            let digest = digest(cells, &spec.fill);
            let mut sum = sum.lock();
            *sum = sum.wrapping_add(digest);
        };
        let stream = |sum: &Mutex<u128>, source: Source<'_>| {
            source.stream(&spec.fill, &mut |cells| {
                add(sum, cells);
                Ok(())
            })
        };

        stream(&new_sum, source)?;
        if spec.layout.is_sparse() {
            self.tx.stream_cells(&stored.name, |cells| add(&stored_sum, cells))?;
        } else {
            let cells = self.tx.read(&stored.name, &Region::whole(&spec.shape))?;
            stream(&stored_sum, Source::Dense(&Array::new(spec.dtype, &spec.shape, cells)?))?;
        }
        Ok(new_sum.into_inner() == stored_sum.into_inner())
    }

    /// Whether a new variable has the values of a box of the stored one. With `accepts_unset`, a part of the box that
    /// has only the fill value so far agrees with anything.
    pub fn agrees(
        &mut self,
        new: &Arrival<'_>,
        stored: &Variable,
        region: &Region,
        accepts_unset: bool,
    ) -> Result<bool> {
        let new = comparable(new, stored)?;
        if new.dense()?.shape() != region.extent {
            return Ok(false);
        }

        let edges = region.extent.last().copied().filter(|_| stored.role == Role::Bounds).unwrap_or(1);
        let unset = stored.coding().values(&stored.spec.fill).unwrap_or_default();
        for slab in slabs(&region.extent, SLAB_VALUES) {
            let mut stored_values = self.stored_values(stored, &slab.shifted(&region.origin))?;
            let mut new_values = new.values(&slab)?;
            sort_edges(&mut stored_values, edges);
            sort_edges(&mut new_values, edges);
            let agree =
                stored_values.iter().zip(&new_values).all(|(&own, &other)| is_near(own, other, stored.spec.tolerance));
            let is_unset = accepts_unset && stored_values.iter().all(|value| unset.contains(value));
            if !agree && !is_unset {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses a variable that must repeat the stored one, since it lacks the joined dimension, but has other values.
    pub fn check_repeated(&mut self, new: &Arrival<'_>, stored: &Variable) -> Result<()> {
        let is_same = if new.is_dense() {
            self.agrees(new, stored, &Region::whole(&stored.spec.shape), false)?
        } else {
            self.has_cells_of(new, stored)?
        };
        if !is_same {
            fail!(
                Mismatch,
                "its values differ from the stored ones, so the new cells would be misaligned; make them alike, or leave it out"
            );
        }
        Ok(())
    }
}
