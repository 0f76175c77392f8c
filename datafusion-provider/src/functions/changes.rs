//! `history(tensor, selection)` and `diff(tensor, old, new)`. A *state* is a tensor as it was at one version. In a diff
//! of several tensors each is a *member* of the table, and its name is the *label* of its rows.

use arrow::datatypes::DataType;
use ndlake_compute::{Boxes, Member, Scan, Stored};
use ndlake_core::{At, Error, Glob, Snapshot, Tensor, fail};

use super::arguments::Arguments;
use super::members::{MemberColumns, common_type, label, type_name};
use crate::error::LakeResult;
use crate::origin::{Origin, Role};
use crate::table::LakeTable;

fn value_origin(stored: &Stored) -> Origin {
    Origin { is_masked: stored.may_be_null(), ..Origin::stored(Role::Value, stored).with_same_units() }
}

/// The type in which some states are compared. Numbers of different types are compared as doubles.
fn compared_type(states: &[Stored]) -> LakeResult<DataType> {
    match common_type(states.iter()) {
        Ok(common) => Ok(common),
        Err(_) if states.iter().all(|state| state.value_type().is_numeric()) => Ok(DataType::Float64),
        Err([first, other]) => fail!(
            Query,
            "{:?} is {} at version {} but {:?} is {} at version {}, so they cannot be compared",
            first.tensor().name(),
            type_name(first),
            first.tensor().version(),
            other.tensor().name(),
            type_name(other),
            other.tensor().version()
        ),
    }
}

/// The tensors of a group, or those that match a pattern: the old state of each, followed by its new state.
fn matching(old: &Snapshot, new: &Snapshot, pattern: &str) -> LakeResult<Vec<Tensor>> {
    let glob = Glob::new(pattern.trim_start_matches('/'))?;
    let is_root = pattern.trim_matches('/').is_empty();
    let matching = |snapshot: &Snapshot| if is_root { snapshot.tensors() } else { snapshot.tensors_matching(&glob) };
    let before = matching(old)?;
    let after = matching(new)?;

    for (tensors, others, other_snapshot) in [(&after, &before, old), (&before, &after, new)] {
        let is_lacking = |tensor: &&Tensor| others.binary_search_by(|other| other.name().cmp(tensor.name())).is_err();
        if let Some(tensor) = tensors.iter().find(is_lacking) {
            return Err(Error::unknown_tensor(tensor.name(), other_snapshot.version().number));
        }
    }
    if after.is_empty() {
        return Err(new.unknown_tensor(pattern));
    }
    Ok(before.into_iter().zip(after).flat_map(<[Tensor; 2]>::from).collect())
}

pub(super) fn diff(current: &Snapshot, args: &mut Arguments) -> LakeResult<LakeTable> {
    let name = args.required("tensor")?;
    let old = current.lake().at(At::parse(&args.required("old")?))?;
    let new = args.next("new").map_or_else(|| Ok(current.clone()), |at| current.lake().at(At::parse(&at)))?;
    let read = args.reader()?;
    let (tensors, is_one_tensor) = match new.find_tensor(&name)? {
        Some(tensor) => (vec![old.tensor(&name)?, tensor], true),
        None => (matching(&old, &new, &name)?, false),
    };
    let states = Vec::from_iter(tensors.into_iter().map(read));

    // Unchanged tensors are left out, so that a coordinate of another type does not keep variables from being compared.
    let mut changed = Vec::new();
    for pair in states.chunks(2) {
        if is_one_tensor
            || !pair[0].coding().reads_like(pair[1].coding())
            || pair[0].tensor().changed_chunks(pair[1].tensor())? != Some(0)
        {
            changed.extend_from_slice(pair);
        }
    }

    let data_type = compared_type(&changed)?;
    let scan =
        |pair: &[Stored]| Scan::of_diff(pair[0].clone().cast_to(&data_type), pair[1].clone().cast_to(&data_type));
    if is_one_tensor {
        let origins = Origin::indices(states[1].tensor()).into_iter().chain(states.iter().map(value_origin)).collect();
        return Ok(LakeTable::of_scan(scan(&states)?, origins));
    }

    let member = |pair: &[Stored]| Ok(Member { scan: scan(pair)?, labels: vec![label(pair[0].tensor().name())] });
    let members = changed.chunks(2).map(member).collect::<LakeResult<_>>()?;
    MemberColumns::of(states.iter().map(Stored::tensor), &["old", "new"], &data_type, &["name"])
        .table(current.lake(), members)
}

pub(super) fn history(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<LakeTable> {
    let name = args.required("tensor")?;
    let selection = args.next("selection").unwrap_or_default();
    let lake = snapshot.lake();
    let mut bound = |key| match args.next(key).map(|at| At::parse(&at)) {
        Some(At::Version(number)) => Ok(Some(number)),
        at => at.map(|at| lake.at(at).map(|found| found.version().number)).transpose(),
    };
    let first = bound("first")?.unwrap_or(1);
    let last = bound("last")?.unwrap_or(u64::MAX);
    let versions = first..=last;

    let tensors = lake.history(&name, snapshot.version().number)?.into_iter().filter_map(|(_, tensor)| tensor);
    let states = Vec::from_iter(tensors.filter(|tensor| versions.contains(&tensor.version())).map(args.reader()?));
    let Some(newest) = states.last() else { fail!(Query, "{name:?} did not change in these versions") };

    let rank = newest.tensor().shape().len();
    let common = common_type(states.iter()).ok();
    let differs = |state: &&Stored| {
        state.tensor().shape().len() != rank || common.is_none() && state.value_type() != newest.value_type()
    };
    if let Some(version) = states.iter().rfind(differs).map(|other| other.tensor().version()) {
        fail!(
            Query,
            "{name:?} had another rank or dtype at version {version}; begin later, with first => {}",
            version + 1
        );
    }

    let longest = Vec::from_iter(
        (0..rank).map(|axis| states.iter().map(|state| state.tensor().shape()[axis]).max().unwrap_or(0)),
    );
    let indices = Origin::indices(newest.tensor()).into_iter().map(|origin| Origin { length: None, ..origin });
    let origins = [Origin::of(Role::Index)].into_iter().chain(indices).chain([value_origin(newest)]).collect();
    let data_type = common.unwrap_or(DataType::Float64);
    let states = Vec::from_iter(states.into_iter().map(|state| state.cast_to(&data_type)));
    Ok(LakeTable::of_scan(Scan::of_history(&states, &longest, &Boxes::parse(&selection, &longest)?)?, origins))
}
