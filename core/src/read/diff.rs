//! Finds the tensors that differ between two versions or two groups, and sums up how each differs.

use std::collections::BTreeMap;

use ndlake_array::{DType, Kind, Result, Scalar};

use super::snapshot::{Snapshot, differences_in};
use super::tensor::Tensor;
use crate::chunk::spec::TensorSpec;
use crate::history::entry::TensorEntry;
use crate::history::name::group_key;
use crate::history::scan;

/// How one tensor differs between two versions.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// The tensor's name.
    pub name: String,
    /// The tensor before; `None` if it was added.
    pub old: Option<Tensor>,
    /// The tensor after; `None` if it was removed.
    pub new: Option<Tensor>,
    /// `None` if the two cannot be compared cell by cell.
    pub cells_changed: Option<u64>,
    /// The largest absolute difference of a changed cell, NaNs aside.
    pub largest_difference: Option<f64>,
}

/// The old and the new catalog entry of one name.
type OldAndNew = (Option<TensorEntry>, Option<TensorEntry>);

impl Snapshot {
    /// The tensors that differ in `new`, sorted by name. If `name` is given, only that tensor or group is compared.
    pub fn diff(&self, new: &Snapshot, name: Option<&str>) -> Result<Vec<TensorDiff>> {
        let pairs = match name {
            None => self.changed_entries(new)?,
            Some(name) => match (self.entry(name)?, new.entry(name)?) {
                (None, None) => self.changed_entries_in_group(new, name)?,
                pair => vec![pair],
            },
        };
        self.compare(new, pairs)
    }

    fn changed_entries(&self, new: &Snapshot) -> Result<Vec<OldAndNew>> {
        scan::diff(&self.catalog, &new.catalog, &*self.lake().table).collect()
    }

    fn changed_entries_in_group(&self, new: &Snapshot, group: &str) -> Result<Vec<OldAndNew>> {
        let prefix = group_key(group);
        if self.entries(&prefix)?.is_empty() && new.entries(&prefix)?.is_empty() {
            // Neither version has such a group, and this gives the error for an unknown name.
            new.tensor(group)?;
        }
        differences_in(&self.lake().table, &self.catalog, &new.catalog, group).collect()
    }

    /// The tensors of the group `new` that differ from their namesakes in the group `old`. `None` unless both groups
    /// have tensors.
    pub fn diff_groups(&self, old: &str, new: &str) -> Result<Option<Vec<TensorDiff>>> {
        let mut by_name = BTreeMap::<String, [Option<TensorEntry>; 2]>::new();
        let mut has_tensors = [false; 2];
        for (side, prefix) in [old, new].map(group_key).iter().enumerate() {
            for entry in self.entries(prefix)?.into_iter().filter(|entry| !entry.is_group()) {
                let name = entry.name[prefix.len()..].to_owned();
                by_name.entry(name).or_default()[side] = Some(entry);
                has_tensors[side] = true;
            }
        }
        if has_tensors.contains(&false) {
            return Ok(None);
        }
        let pairs = by_name.into_values().map(|[before, after]| (before, after)).collect();
        self.compare(self, pairs).map(Some)
    }

    /// Compares each pair of entries, one from this version and one from `new`, and keeps those that differ.
    fn compare(&self, new: &Snapshot, pairs: Vec<OldAndNew>) -> Result<Vec<TensorDiff>> {
        let tensor = |side: &Snapshot, entry| Tensor::new(side.lake(), side.version().id(), entry);
        let mut diffs = Vec::new();
        for (before, after) in pairs {
            let name = match after.as_ref().or(before.as_ref()) {
                Some(entry) if !entry.is_group() => entry.name.clone(),
                _ => continue,
            };
            let mut diff = TensorDiff {
                name,
                old: before.map(|entry| tensor(self, entry)).transpose()?,
                new: after.map(|entry| tensor(new, entry)).transpose()?,
                cells_changed: None,
                largest_difference: None,
            };
            if let (Some(old), Some(new)) = (&diff.old, &diff.new)
                && old.check_comparable(new).is_ok()
            {
                let (count, largest) = measure_changes(old, new)?;
                if count == 0 && spec_to_compare(old) == spec_to_compare(new) {
                    continue;
                }
                diff.cells_changed = Some(count);
                diff.largest_difference = largest;
            }
            diffs.push(diff);
        }
        Ok(diffs)
    }
}

/// The number of cells that differ, and the largest absolute difference that is not NaN.
fn measure_changes(old: &Tensor, new: &Tensor) -> Result<(u64, Option<f64>)> {
    let mut count = 0;
    let mut largest = None::<f64>;
    old.diff(new, &mut |difference| {
        count += difference.old.len() as u64;
        let distances = distances(old.dtype(), difference.old.values(), &difference.new);
        largest = distances.filter(|distance| !distance.is_nan()).chain(largest).reduce(f64::max);
        Ok(())
    })?;
    Ok((count, largest))
}

/// A tensor's spec without its bookkeeping: the attribute that says where the tensor stood in a saved Python dict,
/// the step ids, which record that indices of an axis were dropped or moved, and the record of a view's last refresh.
fn spec_to_compare(tensor: &Tensor) -> TensorSpec {
    let mut spec = tensor.spec().clone();
    spec.attributes.remove("_ndlake:saved");
    spec.step_ids.clear();
    spec.offset.clear();
    spec.derived = None;
    spec
}

/// The absolute difference of each pair of cells. Text has none.
fn distances<'a>(dtype: DType, old: &'a [u8], new: &'a [u8]) -> Box<dyn Iterator<Item = f64> + 'a> {
    if dtype.is_text() {
        return Box::new(std::iter::empty());
    }
    if dtype.kind() == Kind::Float {
        return Box::new(dtype.to_f64s(old).into_iter().zip(dtype.to_f64s(new)).map(|(old, new)| (new - old).abs()));
    }
    Box::new(old.chunks_exact(dtype.size()).zip(new.chunks_exact(dtype.size())).map(move |(old, new)| {
        match (dtype.decode(old), dtype.decode(new)) {
            (Scalar::Int(old), Scalar::Int(new)) => old.abs_diff(new) as f64,
            (Scalar::Complex(a, b), Scalar::Complex(c, d)) => (c - a).hypot(d - b),
            (old, new) => (new.to_f64() - old.to_f64()).abs(),
        }
    }))
}
