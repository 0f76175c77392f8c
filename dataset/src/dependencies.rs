//! Conflicts between two concurrent changes that would put values under wrong labels, or give them another meaning.
//!
//! Each of the two *sides* began from the same *base* version, and has one *edit* for each tensor that it changed. The
//! cells that an edit wrote have [dependencies](Dependency), and the edit conflicts if the other side broke one.

use std::collections::HashMap;

use ndlake_core::{Catalog, Conflict, Edit, Race, Result, Side, TensorSpec, is_within, slabs, split_name};

use crate::cf::{self, Coding, Value};
use crate::dimension::{Dimension, dimension_names, table_labels};
use crate::labels::SLAB_VALUES;
use crate::variable::{Reference, Role, references};

/// Something that must still hold when a change lands.
enum Dependency {
    /// The variable's dimension names and attributes give its cells the meaning that they were written with.
    Meaning,
    /// Each step that the axis had in the base is still there under its label. A variable that is new on that axis must
    /// also have a cell for each step that the other variables have gained.
    Steps { axis: usize, dimension: Dimension },
    /// The named variable, which describes the cells as a grid's latitudes do, says the same of them as in the base.
    Description(String),
}

/// What the cells that an edit wrote depend on. `catalog` is the state that the edit's side left.
fn dependencies_of(edit: &Edit, catalog: &dyn Catalog) -> Result<Vec<Dependency>> {
    let Some(spec) = &edit.after else { return Ok(Vec::new()) };
    let has_old_axes = edit.before.as_ref().is_some_and(|before| before.dims == spec.dims);
    if has_old_axes && !edit.wrote_cells {
        return Ok(Vec::new());
    }

    let mut dependencies = Vec::new();
    if edit.wrote_cells {
        dependencies.push(Dependency::Meaning);
    }
    for (axis, name) in dimension_names(&spec.dims).iter().enumerate() {
        let dimension = Dimension::find(catalog, split_name(&edit.name).0, name)?;
        dependencies.push(Dependency::Steps { axis, dimension });
    }
    let described = references(catalog, &edit.name, spec)?.into_iter().filter(|other| other.role != Role::Bounds);
    dependencies.extend(described.map(|Reference { name, .. }| Dependency::Description(name)));
    Ok(dependencies)
}

/// A variable in one state of the lake.
struct VariableIn<'a> {
    catalog: &'a mut dyn Catalog,
    name: &'a str,
}

/// Whether `later` has the labels of `earlier` in the same cells. `later` may have more labels.
fn keeps_labels(earlier: VariableIn<'_>, later: VariableIn<'_>) -> Result<bool> {
    let (Some(old), Some(new)) = (earlier.catalog.find(earlier.name)?, later.catalog.find(later.name)?) else {
        return Ok(false);
    };
    let [old_coding, new_coding] = [&old, &new].map(|spec| Coding::of(spec).with_valid_range([None; 2]));
    let fits = old.shape.len() == new.shape.len() && old.shape.iter().zip(&new.shape).all(|(old, new)| old <= new);
    if !fits || cf::labels_differ(&old, &new).is_some() {
        return Ok(false);
    }

    // The step id of an axis changes whenever its steps are dropped or moved.
    let has_moved = (0..old.shape.len()).any(|axis| old.step_id(axis) != new.step_id(axis));
    let fill = old_coding.values(&old.fill).unwrap_or_default();
    for slab in slabs(&old.shape, SLAB_VALUES) {
        let old_labels = old_coding.values(&earlier.catalog.cells(earlier.name, &slab)?)?;
        let new_labels = new_coding.values(&later.catalog.cells(later.name, &slab)?)?;
        // Workers may fill in the labels of a variable that was created empty. But a single cell with the fill
        // value is a real label, such as 0.
        let is_template = old_labels.iter().filter(|label| fill.contains(label)).count() > 1;
        let is_unset = |label: &Value| !has_moved && (*label == Value::Missing || is_template && fill.contains(label));
        if old_labels.iter().zip(&new_labels).any(|(old, new)| old != new && !is_unset(old)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Checks the edits of the side `own` against those of the side `other`. A method that returns an optional string
/// returns the reason for a conflict.
struct SideCheck<'a, 'b> {
    base: &'a mut dyn Catalog,
    own: &'a mut Side<'b>,
    other: &'a mut Side<'b>,
    /// The answers of [`SideCheck::other_keeps`], since many variables share their labels.
    compared: HashMap<(String, String), bool>,
}

impl SideCheck<'_, '_> {
    /// Checks [`Dependency::Meaning`] for the variable `name`, whose cells were written under the description
    /// `written`.
    fn changed_meaning(&self, name: &str, written: &TensorSpec) -> Option<String> {
        let theirs = self.other.edit(name)?;
        let before = theirs.before.as_ref()?;
        let after = theirs.after.as_ref()?;
        // A merge sees a transposed replacement of a square variable only as other names and other chunks.
        if before.dims != after.dims && !written.dims.is_empty() && written.dims != after.dims {
            return Some("one side changed its dimensions and the other its cells".to_owned());
        }
        if before.attributes == after.attributes {
            return None;
        }

        let relabels = |axis: usize| match [written, after].map(|spec| table_labels(spec, axis)) {
            [Some(own), Some(theirs)] => !theirs.starts_with(&own) && !own.starts_with(&theirs),
            _ => false,
        };
        let changes = cf::changes(&written.attributes, &after.attributes);
        let key = match changes.iter().find(|change| !change.only_describes()) {
            Some(change) => change.key,
            None if Coding::of(written).valid_range() != Coding::of(after).valid_range() => "valid range",
            None if (0..written.shape.len().min(after.shape.len())).any(relabels) => "labels",
            None => return None,
        };
        Some(format!("one side changed its {key} and the other its cells"))
    }

    /// Whether both sides have written the same labels to `name`, as two branches may.
    fn both_agree_on(&mut self, name: &str) -> Result<bool> {
        let shape = |side: &Side<'_>| Some(side.edit(name)?.after.as_ref()?.shape.clone());
        if shape(self.own).is_none() || shape(self.own) != shape(self.other) {
            return Ok(false);
        }
        keeps_labels(VariableIn { catalog: self.own.catalog, name }, VariableIn { catalog: self.other.catalog, name })
    }

    /// Whether the other side's variable `name` has the labels that `old` had in the base, or those that this side
    /// wrote to `name`.
    fn other_keeps(&mut self, old: &str, name: &str) -> Result<bool> {
        let key = (old.to_owned(), name.to_owned());
        if let Some(&keeps) = self.compared.get(&key) {
            return Ok(keeps);
        }
        let keeps = keeps_labels(
            VariableIn { catalog: self.base, name: old },
            VariableIn { catalog: self.other.catalog, name },
        )? || self.both_agree_on(name)?;
        self.compared.insert(key, keeps);
        Ok(keeps)
    }

    /// Checks a new variable on a dimension without a coordinate. There, only the other side's edits of neighbouring
    /// variables show whether the `len` steps have changed.
    fn moved_neighbour(&self, name: &str, dimension: &str, len: u64) -> Option<String> {
        let group = split_name(name).0;
        let has_moved = |theirs: &&Edit| {
            let (Some(before), Some(after)) = (&theirs.before, &theirs.after) else { return false };
            let their_group = split_name(&theirs.name).0;
            let Some(axis) = before.dims.iter().position(|own| own == dimension) else { return false };
            (is_within(group, their_group) || is_within(their_group, group))
                && before.shape[axis] == len
                && after.dims == before.dims
                && (after.shape[axis] != len || after.step_id(axis) != before.step_id(axis))
        };
        let theirs = self.other.edits.iter().find(has_moved)?;
        Some(format!("one side created it, and the other changed the steps of {dimension:?} in {:?}", theirs.name))
    }

    /// Checks [`Dependency::Steps`] for an axis of length `len`.
    fn changed_steps(&mut self, edit: &Edit, len: u64, dimension: &Dimension) -> Result<Option<String>> {
        let group = split_name(&edit.name).0;
        let name = dimension.name();
        let has_name = |spec: &TensorSpec| spec.dims.iter().any(|own| own == name);
        let concerns = |theirs: &Edit| theirs.before.iter().chain(&theirs.after).any(has_name);
        if !self.other.edits.iter().any(concerns) {
            return Ok(None);
        }

        let is_new = !edit.before.as_ref().is_some_and(has_name);
        let old = Dimension::find(self.base, group, name)?;
        let now = Dimension::find(self.other.catalog, group, name)?;
        // A coordinate that this side has made hides those of the same group and further up.
        let depth = |dimension: &Dimension| dimension.home().map(str::len);
        let is_hidden = *dimension != old && depth(dimension).is_some_and(|own| depth(&now) <= Some(own));
        let Some(coordinate) = now.coordinate().or(old.coordinate()).filter(|_| !is_hidden) else {
            let was_unlabelled = old.coordinate().is_none();
            return Ok(if is_new && was_unlabelled { self.moved_neighbour(&edit.name, name, len) } else { None });
        };

        let Some(theirs) = self.other.edit(coordinate).filter(|_| coordinate != edit.name).cloned() else {
            return Ok(None);
        };
        let broken = |what: &str| Ok(Some(format!("one side wrote it, and the other {what} {coordinate:?}")));
        let Some(after) = &theirs.after else { return broken("removed its coordinate") };
        if let Some(old) = old.coordinate()
            && !self.other_keeps(old, coordinate)?
        {
            return broken("changed the steps of its coordinate");
        }

        let has_grown = theirs.before.as_ref().is_none_or(|before| before.shape != after.shape);
        if is_new && has_grown && after.shape != [len] {
            return broken("added steps that it lacks to its coordinate");
        }

        // Bounds may inherit their units from the coordinate that names them.
        let borrows_units = cf::text(&after.attributes, "bounds") == Some(split_name(&edit.name).1);
        let has_new_units = |before: &TensorSpec| {
            cf::changes(&before.attributes, &after.attributes).iter().any(cf::Change::is_of_units)
        };
        if borrows_units && theirs.before.as_ref().is_some_and(has_new_units) && self.own.edit(coordinate).is_none() {
            return broken("changed the units of its coordinate");
        }
        Ok(None)
    }

    /// Checks [`Dependency::Description`] for the describing variable `name`.
    fn changed_description(&mut self, name: &str) -> Result<Option<String>> {
        // If both sides wrote to the describing variable, each has described its own cells. That is no conflict here;
        // the lake itself refuses two changes to one chunk.
        let is_changed =
            self.other.edit(name).is_some_and(|theirs| theirs.before.is_some()) && self.own.edit(name).is_none();
        if !is_changed || self.other_keeps(name, name)? {
            return Ok(None);
        }
        Ok(Some(format!("one side wrote it, and the other changed {name:?}, which describes its cells")))
    }

    /// Why an edit cannot land beside the other side's edits; `None` if it can.
    fn conflict_reason(&mut self, edit: &Edit) -> Result<Option<String>> {
        let Some(spec) = &edit.after else { return Ok(None) };
        for dependency in dependencies_of(edit, self.own.catalog)? {
            let reason = match dependency {
                Dependency::Meaning => self.changed_meaning(&edit.name, spec),
                Dependency::Steps { axis, dimension } => self.changed_steps(edit, spec.shape[axis], &dimension)?,
                Dependency::Description(name) => self.changed_description(&name)?,
            };
            if reason.is_some() {
                return Ok(reason);
            }
        }
        Ok(None)
    }

    fn conflicts(&mut self) -> Result<Vec<Conflict>> {
        let mut conflicts = Vec::new();
        for edit in self.own.edits.clone() {
            if let Some(reason) = self.conflict_reason(&edit)? {
                conflicts.push(Conflict::new(&edit.name, None, &reason));
            }
        }
        Ok(conflicts)
    }
}

/// The edits of either side whose dependencies the other side has broken.
pub(crate) fn conflicts(race: Race<'_>) -> Result<Vec<Conflict>> {
    let Race { base, sides: [mut first, mut second], .. } = race;
    let mut conflicts =
        SideCheck { base, own: &mut first, other: &mut second, compared: HashMap::new() }.conflicts()?;
    conflicts.extend(SideCheck { base, own: &mut second, other: &mut first, compared: HashMap::new() }.conflicts()?);
    Ok(conflicts)
}
