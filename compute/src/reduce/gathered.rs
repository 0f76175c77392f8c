//! All values of each group, for the aggregates that need them: quantiles and the mode.
//!
//! They are kept as ranks: integers that are in the order of the values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, PrimitiveArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field};
use ndlake_core::{Result, fail};

use super::totals::{Assignment, Sliding, Totals};

pub(super) struct Gathered<T: ArrowPrimitiveType> {
    groups: Vec<Vec<T::Native>>,
    /// How many ranks there are in all.
    count: usize,
}

impl<T: ArrowPrimitiveType> Gathered<T> {
    pub fn boxed() -> Box<dyn Totals> {
        Box::new(Gathered::<T> { groups: Vec::new(), count: 0 })
    }
}

impl<T: ArrowPrimitiveType> Totals for Gathered<T> {
    fn state_types(&self) -> Vec<DataType> {
        vec![DataType::new_large_list(T::DATA_TYPE, true)]
    }

    fn len(&self) -> usize {
        self.groups.len()
    }

    fn grow(&mut self, groups: usize) {
        self.groups.resize(groups.max(self.groups.len()), Vec::new());
    }

    fn add(&mut self, assignment: Assignment<'_>, arguments: &[ArrayRef], counts: Option<&[bool]>) -> Result<()> {
        let ranks = arguments[0].as_primitive::<T>().values();
        self.count += counts.map_or(ranks.len(), |counts| counts.iter().filter(|&&counts| counts).count());
        let counts = |row: usize| counts.is_none_or(|counts| counts[row]);
        match assignment {
            Assignment::Lanes(lanes) => {
                for lane in lanes {
                    let rows = lane.from as usize..(lane.from + lane.count) as usize;
                    let groups = &mut self.groups[lane.to as usize..];
                    match lane.to_step {
                        0 if rows.clone().all(counts) => groups[0].extend_from_slice(&ranks[rows]),
                        0 => groups[0].extend(rows.filter(|&row| counts(row)).map(|row| ranks[row])),
                        _ => rows
                            .zip(groups)
                            .filter(|(row, _)| counts(*row))
                            .for_each(|(row, group)| group.push(ranks[row])),
                    }
                }
            }
            Assignment::Each(groups) => {
                let rows = groups.iter().enumerate().filter(|(row, _)| counts(*row));
                rows.for_each(|(row, &group)| self.groups[group].push(ranks[row]))
            }
        }
        Ok(())
    }

    fn merge(&mut self, groups: &mut dyn Iterator<Item = usize>, state: &[ArrayRef]) -> Result<()> {
        let lists = state[0].as_list::<i64>();
        let ranks = lists.values().as_primitive::<T>().values();
        for (ends, group) in lists.offsets().windows(2).zip(groups) {
            self.groups[group].extend_from_slice(&ranks[ends[0] as usize..ends[1] as usize]);
            self.count += (ends[1] - ends[0]) as usize;
        }
        Ok(())
    }

    fn take_state(&mut self, groups: usize) -> Vec<ArrayRef> {
        let offsets = OffsetBuffer::<i64>::from_lengths(self.groups[..groups].iter().map(Vec::len));
        let mut taken = self.groups.drain(..groups);
        let mut ranks = taken.next().unwrap_or_default();
        ranks.reserve_exact(offsets[groups] as usize - ranks.len());
        taken.for_each(|group| ranks.extend(group));
        self.count -= ranks.len();
        let ranks = Arc::new(PrimitiveArray::<T>::new(ranks.into(), None));
        vec![Arc::new(LargeListArray::new(Field::new_list_field(T::DATA_TYPE, true).into(), offsets, ranks, None))]
    }

    fn slide(&mut self, _: &Sliding<'_>, _: &[ArrayRef], _: Option<&[bool]>) -> Result<()> {
        fail!(Invalid, "a quantile or a mode cannot slide along an axis")
    }

    fn bytes(&self) -> usize {
        self.groups.capacity() * size_of::<Vec<T::Native>>() + self.count * size_of::<T::Native>() * 3 / 2
    }
}

/// Calls `visit` with the ranks of each group, which it may reorder.
pub(super) fn each_group<T: ArrowPrimitiveType, R>(
    state: ArrayRef,
    mut visit: impl FnMut(&mut [T::Native]) -> R,
) -> Vec<R> {
    let (_, offsets, ranks, _) = state.as_list::<i64>().clone().into_parts();
    drop(state);
    let buffer = ranks.to_data().buffers()[0].slice(ranks.offset() * size_of::<T::Native>());
    drop(ranks);
    // They are copied only if someone else still holds them.
    let mut ranks = buffer.into_vec::<T::Native>().unwrap_or_else(|shared| shared.typed_data().to_vec());
    offsets.windows(2).map(|ends| visit(&mut ranks[ends[0] as usize..ends[1] as usize])).collect()
}

/// The two ranks around a share of the way through them, and how far it is from the first to the second.
pub(super) fn around<R: Copy + Ord>(ranks: &mut [R], share: f64, interpolates: bool) -> Option<([R; 2], f64)> {
    let last = ranks.len().checked_sub(1)?;
    let place = if interpolates { share * last as f64 } else { ((share * ranks.len() as f64).ceil() - 1.0).max(0.0) };
    let (_, &mut low, above) = ranks.select_nth_unstable((place as usize).min(last));
    let high = if place.fract() > 0.0 { above.iter().copied().min().unwrap_or(low) } else { low };
    Some(([low, high], place.fract()))
}

pub(super) fn mode<R: Copy + Ord>(ranks: &mut [R]) -> Option<R> {
    ranks.sort_unstable();
    ranks.chunk_by(|a, b| a == b).rev().max_by_key(|run| run.len()).map(|run| run[0])
}
