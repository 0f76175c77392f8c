//! What differs between two versions. Only chunks whose hashes differ are read.

use std::collections::HashMap;

use ndlake_array::lanes::conform;
use ndlake_array::{Cells, DType, Kind, Region, Result, Scalar, Selection, fail, slabs};
use parking_lot::Mutex;

use super::chunk_info::{Chunk, ChunkInfo};
use super::plan::BATCH;
use super::snapshot::Snapshot;
use super::tensor::Tensor;
use crate::chunk::spec::Layout;
use crate::history::entry::{TensorEntry, same_cells};
use crate::history::name::group_key;
use crate::history::scan;
use crate::stream::{batched, counted, filtered};

/// Some cells whose bits differ between two tensors.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Difference {
    /// Their coordinates and old values.
    pub old: Cells,
    /// Their new values, in the same order.
    pub new: Vec<u8>,
}

/// How one tensor differs between two versions.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Its name.
    pub name: String,
    /// `None` if it was added.
    pub old: Option<Tensor>,
    /// `None` if it was removed.
    pub new: Option<Tensor>,
    /// `None` if the two cannot be compared cell by cell.
    pub cells_changed: Option<u64>,
    /// The largest absolute difference of a changed cell, NaNs aside.
    pub largest_difference: Option<f64>,
}

type Sink<'a> = &'a mut dyn FnMut(Difference) -> Result<()>;

impl Snapshot {
    /// The tensors that differ in `new`, by name; only the tensor or group `name` if that is given.
    pub fn diff(&self, new: &Snapshot, name: Option<&str>) -> Result<Vec<TensorDiff>> {
        let changed = || scan::diff(&self.catalog, &new.catalog, &*self.lake().table).collect::<Result<Vec<_>>>();
        let pairs = match name {
            None => changed()?,
            Some(name) => match (self.entry(name)?, new.entry(name)?) {
                (None, None) => {
                    let is_inside = |entry: &TensorEntry| entry.name.starts_with(&group_key(name));
                    if !self.entries()?.iter().chain(&new.entries()?).any(is_inside) {
                        new.tensor(name)?;
                    }
                    let mut pairs = changed()?;
                    pairs.retain(|(before, after)| before.iter().chain(after).any(is_inside));
                    pairs
                }
                pair => vec![pair],
            },
        };
        self.compare(new, pairs)
    }

    /// The tensors of the group `new` that differ from their namesakes in the group `old`. `None` unless both have tensors.
    pub fn diff_groups(&self, old: &str, new: &str) -> Result<Option<Vec<TensorDiff>>> {
        let mut pairs = std::collections::BTreeMap::<String, [Option<TensorEntry>; 2]>::new();
        let mut found = [false; 2];
        for entry in self.entries()?.iter().filter(|entry| !entry.is_group()) {
            for (side, group) in [old, new].into_iter().enumerate() {
                if let Some(rest) = entry.name.strip_prefix(&group_key(group)) {
                    (pairs.entry(rest.to_owned()).or_default()[side], found[side]) = (Some(entry.clone()), true);
                }
            }
        }
        let pairs = pairs.into_values().map(|[before, after]| (before, after)).collect();
        (found == [true; 2]).then(|| self.compare(self, pairs)).transpose()
    }

    fn compare(
        &self,
        new: &Snapshot,
        pairs: Vec<(Option<TensorEntry>, Option<TensorEntry>)>,
    ) -> Result<Vec<TensorDiff>> {
        let mut diffs = Vec::new();
        for (before, after) in pairs {
            let Some(name) =
                after.as_ref().or(before.as_ref()).filter(|entry| !entry.is_group()).map(|entry| entry.name.clone())
            else {
                continue;
            };
            let tensor = |side: &Snapshot, entry| Tensor::new(side.lake(), side.version().number, entry);
            let old = before.map(|entry| tensor(self, entry)).transpose()?;
            let new = after.map(|entry| tensor(new, entry)).transpose()?;
            let mut count = None;
            let mut largest = None::<f64>;
            if let (Some(old), Some(new)) = (&old, &new)
                && old.check_comparable(new).is_ok()
            {
                let dtype = old.dtype();
                let count = count.insert(0);
                old.diff(new, &mut |difference| {
                    *count += difference.old.len() as u64;
                    largest = distances(dtype, difference.old.values(), &difference.new)
                        .filter(|distance| !distance.is_nan())
                        .chain(largest)
                        .reduce(f64::max);
                    Ok(())
                })?;
                // Where a tensor stood in a saved dict is no part of it.
                let [before, after] = [old, new].map(|tensor| {
                    let mut spec = tensor.spec().clone();
                    spec.attributes.remove("_ndlake:saved");
                    spec.step_ids.clear();
                    spec
                });
                if *count == 0 && before == after {
                    continue;
                }
            }
            diffs.push(TensorDiff { name, old, new, cells_changed: count, largest_difference: largest });
        }
        Ok(diffs)
    }
}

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

impl Tensor {
    fn check_comparable(&self, new: &Tensor) -> Result<()> {
        let is_sparse = self.spec.layout.is_sparse() || new.spec.layout.is_sparse();
        if self.dtype() != new.dtype()
            || self.shape().len() != new.shape().len()
            || is_sparse && self.spec.fill != new.spec.fill
        {
            fail!(
                Invalid,
                "{:?} has another dtype, rank or fill value at version {} than at {}, so its cells cannot be compared",
                self.name(),
                new.version(),
                self.version()
            );
        }
        Ok(())
    }

    /// How many chunks or rows differ in `new`; `None` if the two are not cut alike. It reads metadata only.
    pub fn changed_chunks(&self, new: &Tensor) -> Result<Option<u64>> {
        if !self.shares_rows_with(new) {
            return Ok(None);
        }
        let mut count = 0;
        for pair in scan::diff(&self.entry.map, &new.entry.map, &*self.lake.table) {
            let (before, after) = self.in_context(pair)?;
            count += u64::from(!same_cells(before.as_ref(), after.as_ref()));
        }
        Ok(Some(count))
    }

    /// Gives `sink` the cells whose bits differ in `new`. Beyond its shape a tensor counts as fill.
    pub fn diff(&self, new: &Tensor, sink: Sink<'_>) -> Result<()> {
        self.check_comparable(new)?;
        let sink: Sink<'_> = &mut |difference| if difference.new.is_empty() { Ok(()) } else { sink(difference) };
        if !self.shares_rows_with(new) {
            if !self.spec.layout.is_sparse() && !new.spec.layout.is_sparse() {
                return self.diff_slabs(new, sink);
            }
            let all = |tensor: &Tensor| tensor.stored(&Selection::all(tensor.shape()));
            return self.diff_unaligned(new, [&mut all(self)?, &mut all(new)?], sink);
        }
        self.begin_read(&Selection::all(self.shape()))?;
        let pairs = || {
            let changed = filtered(scan::diff(&self.entry.map, &new.entry.map, &*self.lake.table), |(old, new)| {
                !same_cells(old.as_ref(), new.as_ref())
            });
            changed.map(|pair| {
                self.in_context(pair).map(|(before, after)| {
                    [before.map(|entry| self.info_of(entry)), after.map(|entry| new.info_of(entry))]
                })
            })
        };
        // Cells move between CSF ranges when one is split or removed.
        if matches!(self.spec.layout, Layout::Csf(_))
            && filtered(pairs(), |pair| pair.iter().any(Option::is_none)).next().transpose()?.is_some()
        {
            let side = |side: usize| pairs().filter_map(move |pair| pair.map(|mut pair| pair[side].take()).transpose());
            return self.diff_unaligned(new, [&mut side(0), &mut side(1)], sink);
        }
        let size = |pair: &[Option<ChunkInfo>; 2]| pair.iter().flatten().map(ChunkInfo::byte_size).sum();
        for batch in batched(pairs(), self.lake.table.batch_bytes(), size) {
            let batch = &batch?;
            let mut chunks = self
                .map_chunks(&batch.iter().flatten().flatten().cloned().collect::<Vec<_>>(), |_, chunk| Ok(chunk))?
                .0
                .into_iter();
            for pair in batch {
                let sides =
                    pair.each_ref().map(|info| info.as_ref().and_then(|info| Some((info.region(), chunks.next()?))));
                sink(self.compare(sides))?;
            }
        }
        Ok(())
    }

    fn no_difference(&self) -> Difference {
        Difference { old: Cells::new(self.dtype(), self.shape().len()), new: Vec::new() }
    }

    /// Compares the old and new content of one chunk.
    fn compare(&self, sides: [Option<(&Region, Chunk)>; 2]) -> Difference {
        let mut difference = self.no_difference();
        let fill = &self.spec.fill[..];
        if let [Some((before, Chunk::Dense(old))), Some((after, Chunk::Dense(new)))] = sides {
            let hull = before.hull(after);
            return self.compare_dense(
                &hull,
                &conform(self.dtype(), old, &before.extent, &hull.extent, fill),
                &conform(self.dtype(), new, &after.extent, &hull.extent, fill),
            );
        }
        let [old, new] = sides
            .map(|side| side.map_or_else(|| difference.old.clone(), |(region, chunk)| self.cells_of(region, chunk)));
        // Rows of CSF are sorted in its own axis order.
        let [old, new] = [old, new].map(|mut cells| {
            cells.permute(&self.spec.storage_order());
            cells
        });
        old.zip_sorted(&new, |point, old, new| {
            if old != new {
                difference.old.push(point, old.unwrap_or(fill));
                difference.new.extend_from_slice(new.unwrap_or(fill));
            }
        });
        difference.old.permute(&self.spec.natural_order());
        difference
    }

    fn compare_dense(&self, region: &Region, old: &[u8], new: &[u8]) -> Difference {
        let mut difference = self.no_difference();
        let mut point = region.origin.clone();
        let dtype = self.dtype();
        for (index, (old, new)) in
            dtype.split(old).zip(dtype.split(new)).enumerate().filter(|(_, (old, new))| old != new)
        {
            region.point_at(index as u64, &mut point);
            difference.old.push(&point, old);
            difference.new.extend_from_slice(new);
        }
        difference
    }

    /// For dense tensors with different grids, whose hashes say nothing about each other.
    fn diff_slabs(&self, new: &Tensor, sink: Sink<'_>) -> Result<()> {
        let hull = Region::whole(self.shape()).hull(&Region::whole(new.shape()));
        slabs(&hull.extent, self.lake.table.batch_bytes() / self.spec.cell_bytes().max(8)).try_for_each(|slab| {
            let read = |tensor: &Tensor| {
                let inside = Region::of_chunk(&slab.origin, &slab.extent, tensor.shape());
                tensor
                    .read(&Selection::of_region(&inside))
                    .map(|cells| conform(self.dtype(), cells, &inside.extent, &slab.extent, &tensor.spec.fill))
            };
            sink(self.compare_dense(&slab, &read(self)?, &read(new)?))
        })
    }

    /// For rows that do not pair up: checks the cells of each against the other side's rows
    /// whose boxes overlap it.
    fn diff_unaligned(
        &self,
        new: &Tensor,
        rows: [&mut dyn Iterator<Item = Result<ChunkInfo>>; 2],
        sink: Sink<'_>,
    ) -> Result<()> {
        let tensors = [self, new];
        let fill = &self.spec.fill[..];
        for (side, rows) in rows.into_iter().enumerate() {
            for row in rows {
                let row = &row?;
                let other = tensors[1 - side];
                let mine = tensors[side]
                    .map_chunks(std::slice::from_ref(row), |_, chunk| Ok(self.cells_of(row.region(), chunk)))?
                    .0;
                let unmatched = Mutex::new(mine.iter().flat_map(Cells::iter).collect::<HashMap<_, _>>());
                let difference = Mutex::new(self.no_difference());
                let Region { origin, extent } = row.region();
                for near in counted(
                    other.stored(&Selection::of_region(&Region::of_chunk(origin, extent, other.shape())))?,
                    BATCH,
                ) {
                    let near = near?;
                    other.read_chunks(&near, |index, chunk| {
                        let theirs = self.cells_of(near[index].region(), chunk);
                        let mut unmatched = unmatched.lock();
                        let mut difference = difference.lock();
                        for (point, value) in theirs.iter() {
                            if let Some(old) = unmatched.remove(point).filter(|&old| side == 0 && old != value) {
                                difference.old.push(point, old);
                                difference.new.extend_from_slice(value);
                            }
                        }
                        Ok(())
                    })?;
                }
                let mut difference = difference.into_inner();
                let unmatched = unmatched.into_inner();
                for (point, value) in
                    mine.iter().flat_map(Cells::iter).filter(|(point, _)| unmatched.contains_key(point))
                {
                    difference.old.push(point, if side == 0 { value } else { fill });
                    difference.new.extend_from_slice(if side == 0 { fill } else { value });
                }
                sink(difference)?;
            }
        }
        Ok(())
    }
}
