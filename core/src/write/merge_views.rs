//! What a merge does with materialized views that both sides have changed.
//!
//! Their cells are never joined, and are no reason for a conflict: one side's are taken whole, and the next refresh
//! brings them up to date. Views that share a coordinate of their own all come from the same side.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_array::Result;

use crate::chunk::derived::Derived;
use crate::delta::table::DeltaTable;
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::name::{group_prefix, split_name};
use crate::history::scan;
use crate::history::tree::Node;

/// One tensor in the common ancestor, and on both sides.
struct States {
    name: String,
    base: Option<TensorEntry>,
    sides: [Option<TensorEntry>; 2],
}

const OURS: usize = 0;
const THEIRS: usize = 1;

/// What a tensor is, apart from its cells.
#[derive(PartialEq)]
enum Kind {
    Absent,
    Ordinary,
    Coordinate,
    Variable { definition: String },
}

fn kind_of(entry: &Option<TensorEntry>) -> Result<Kind> {
    let Some(entry) = entry else { return Ok(Kind::Absent) };
    Ok(match entry.derived()? {
        None => Kind::Ordinary,
        Some(Derived::Coordinate) => Kind::Coordinate,
        Some(Derived::Variable(derivation)) => Kind::Variable { definition: derivation.definition },
    })
}

fn is_derived(entry: &Option<TensorEntry>) -> Result<bool> {
    Ok(!matches!(kind_of(entry)?, Kind::Absent | Kind::Ordinary))
}

/// What one side has done to the views of a group.
#[derive(Default)]
struct Work {
    /// Whether it has created, replaced or dropped a view that the other side has not treated alike.
    has_redefined: bool,
    /// Whether it has added, dropped or moved steps.
    has_moved: bool,
    has_changed_coordinate: bool,
}

impl Work {
    fn of(side: usize, tensors: &[States]) -> Result<Work> {
        let mut work = Work::default();
        for States { base, sides, .. } in tensors.iter().filter(|tensor| tensor.sides[side] != tensor.base) {
            let kind = kind_of(&sides[side])?;
            work.has_redefined |= kind != kind_of(base)? && kind != kind_of(&sides[1 - side])?;
            work.has_changed_coordinate |= kind == Kind::Coordinate;
            if let (Some(before), Some(after)) = (base, &sides[side]) {
                work.has_moved |= before.shape != after.shape || before.has_other_steps_than(after)?;
            }
        }
        Ok(work)
    }

    /// Whether the other side's views can stand in place of this side's. They cannot if this side's have followed the
    /// steps of a coordinate that is no view's.
    fn can_yield(&self) -> bool {
        !self.has_redefined && (!self.has_moved || self.has_changed_coordinate)
    }
}

/// The side whose views of a group are taken; `None` if both have changes that must stay.
fn winner(tensors: &[States]) -> Result<Option<usize>> {
    let ours = Work::of(OURS, tensors)?;
    let theirs = Work::of(THEIRS, tensors)?;
    let have_followed_alike = || {
        let shapes =
            |side: usize| tensors.iter().map(move |tensor| tensor.sides[side].as_ref().map(|entry| &entry.shape));
        !theirs.has_redefined && ours.has_moved && shapes(OURS).eq(shapes(THEIRS))
    };
    Ok(if theirs.can_yield() || have_followed_alike() { Some(OURS) } else { ours.can_yield().then_some(THEIRS) })
}

/// The derived tensors directly in `group`, on either side or in the ancestor from which `drafts` lead to `theirs`.
fn derived_in(
    table: &DeltaTable,
    group: &str,
    catalogs: [&Node<TensorEntry>; 2],
    drafts: &BTreeMap<String, Draft>,
) -> Result<Vec<States>> {
    let prefix = group_prefix(group);
    let mut sides = BTreeMap::<String, [Option<TensorEntry>; 2]>::new();
    for (side, catalog) in catalogs.into_iter().enumerate() {
        for entry in scan::with_prefix(catalog, table, &prefix) {
            let entry = entry?;
            let name = entry.name.clone();
            if !entry.is_group() && split_name(&name).0 == group {
                sides.entry(name).or_default()[side] = Some(entry);
            }
        }
    }

    let mut found = Vec::new();
    for (name, sides) in sides {
        let base = drafts.get(&name).map_or_else(|| sides[THEIRS].clone(), |draft| draft.before.clone());
        if is_derived(&base)? || is_derived(&sides[OURS])? || is_derived(&sides[THEIRS])? {
            found.push(States { name, base, sides });
        }
    }
    Ok(found)
}

/// Changes `drafts`, which lead from an ancestor to `theirs`, so that they bring no conflict over views into `ours`.
/// Returns the names of the tensors for which one side has been chosen.
pub(super) fn settle_views(
    table: &DeltaTable,
    ours: &Node<TensorEntry>,
    theirs: &Node<TensorEntry>,
    drafts: &mut BTreeMap<String, Draft>,
) -> Result<BTreeSet<String>> {
    let mut groups = BTreeSet::new();
    for (name, draft) in drafts.iter() {
        if (is_derived(&draft.before)? || is_derived(&draft.after)?) && ours.get(table, name)? != draft.before {
            groups.insert(split_name(name).0.to_owned());
        }
    }

    let mut settled = BTreeSet::new();
    let mut units = Vec::new();
    for group in groups {
        let tensors = derived_in(table, &group, [ours, theirs], drafts)?;
        let mut kinds = tensors.iter().flat_map(|tensor| &tensor.sides).map(kind_of);
        if kinds.any(|kind| kind.is_ok_and(|kind| kind == Kind::Coordinate)) {
            units.push(tensors);
        } else {
            let is_contested = |tensor: &States| tensor.sides.iter().all(|side| *side != tensor.base);
            units.extend(tensors.into_iter().filter(is_contested).map(|tensor| vec![tensor]));
        }
    }

    for tensors in units {
        let Some(winner) = winner(&tensors)? else { continue };
        for States { name, sides: [own, other], .. } in tensors {
            drafts.remove(&name);
            if winner == THEIRS {
                // An exclusive draft without changed chunks replaces the whole entry, with its chunk map.
                let replacing = Draft { after: other, exclusive: true, ..Draft::new(own, &table.spill_space()) };
                drafts.insert(name.clone(), replacing);
            }
            settled.insert(name);
        }
    }
    Ok(settled)
}
