//! `cells(pattern)`: the cells of every matching tensor, in one lake or several.
//!
//! Each tensor is a *member* of the table. Its *labels* are texts that are the same in all its rows, such as its name.

use arrow::datatypes::DataType;
use ndlake_compute::{Boxes, Member, Scan, Stored};
use ndlake_core::{At, DType, Error, Glob, Lake, Snapshot, fail};

use super::arguments::Arguments;
use super::members::{MemberColumns, common_type, label, type_name};
use super::operand::Caller;
use crate::error::{LakeResult, wrong_query};
use crate::system::attributes_of;
use crate::table::LakeTable;

/// Gives the tensors of a snapshot whose names match.
type Matcher = Box<dyn Fn(&Snapshot) -> LakeResult<Vec<ndlake_core::Tensor>>>;

fn matcher(pattern: &str, is_regex: bool) -> LakeResult<Matcher> {
    if is_regex {
        let regex = regex::Regex::new(pattern).map_err(wrong_query)?;
        return Ok(Box::new(move |snapshot| snapshot.tensors_named(|name| regex.is_match(name))));
    }
    let glob = Glob::new(pattern)?;
    Ok(Box::new(move |snapshot| snapshot.tensors_matching(&glob)))
}

/// A snapshot of each lake that the call reads. Each has its own result, so that `skip_missing` can skip a lake.
fn snapshots(current: &Snapshot, args: &mut Arguments) -> LakeResult<Vec<LakeResult<Snapshot>>> {
    let Some(locations) = args.list("lakes") else { return Ok(vec![args.snapshot(current)]) };
    let at = args.at(At::default())?;
    Ok(locations
        .iter()
        .map(|location| Lake::open_with(location, current.lake().options().clone())?.at(at.clone()))
        .collect())
}

/// The type that holds the values of all the tensors that were found.
fn shared_type(found: &[(Stored, Boxes)]) -> LakeResult<DataType> {
    match common_type(found.iter().map(|(stored, _)| stored)) {
        Ok(common) => Ok(common),
        Err([first, other]) => fail!(
            Query,
            "{:?} is {} but {:?} is {}; give a common dtype, such as cast_to => 'float64'",
            first.tensor().name(),
            type_name(first),
            other.tensor().name(),
            type_name(other)
        ),
    }
}

pub(super) fn cells(current: &Snapshot, args: &mut Arguments, caller: &dyn Caller) -> LakeResult<LakeTable> {
    let pattern = args.required("pattern")?;
    let selection = args.next("selection").unwrap_or_default();
    let is_regex = args.option("regex")?.unwrap_or(false);
    let matches = matcher(&pattern, is_regex)?;
    caller.reads().lock().patterns.insert(if is_regex { "**".to_owned() } else { pattern.clone() });
    let skips_missing = args.option("skip_missing")?.unwrap_or(false);
    let cast = args.option::<DType>("cast_to")?;
    let read = args.reader()?;

    let mut found = Vec::new();
    for snapshot in snapshots(current, args)? {
        let snapshot = match snapshot {
            Err(Error::NotALake { .. } | Error::UnknownVersion(_) | Error::Expired(_)) if skips_missing => continue,
            snapshot => snapshot?,
        };
        let tensors = matches(&snapshot)?;
        if tensors.is_empty() && !skips_missing {
            fail!(
                Query,
                "no tensor in {} matches {pattern:?}; skip_missing => true allows that",
                snapshot.lake().location()
            );
        }
        for tensor in tensors {
            match Boxes::parse(&selection, tensor.shape()) {
                Err(Error::OutOfRange(_)) if skips_missing => {}
                Err(error) => return Err(error.about(format_args!("tensor {:?}", tensor.name()))),
                Ok(boxes) => found.push((read(tensor), boxes)),
            }
        }
    }

    let data_type = match cast {
        Some(dtype) => dtype.arrow_type(),
        None => shared_type(&found)?,
    };
    let tensors = found.iter().map(|(stored, _)| stored.tensor());
    let columns = MemberColumns::of(tensors, &["value"], &data_type, &["name", "lake", "dtype", "attributes"]);
    let member = |(stored, boxes): (Stored, Boxes)| {
        let tensor = stored.tensor();
        let labels = [tensor.name(), tensor.lake().location(), &tensor.dtype().to_string(), &attributes_of(tensor)]
            .map(label)
            .to_vec();
        Member { scan: Scan::of_tensor(stored.cast_to(&data_type), boxes), labels }
    };
    columns.table(current.lake(), found.into_iter().map(member).collect())
}
