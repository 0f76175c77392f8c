//! All values of each group, for the aggregates that need them: quantiles and the mode.
//!
//! They are kept as ranks: integers that are in the order of the values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, PrimitiveArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field};
use ndlake_core::{Result, fail};

use super::totals::{Assignment, Sliding, Totals};

/// The ranks of each group, in no order. The state of a group is the list of them.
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

    fn add(&mut self, assignment: Assignment<'_>, arguments: &[ArrayRef], included: Option<&[bool]>) -> Result<()> {
        let ranks = arguments[0].as_primitive::<T>().values();
        self.count +=
            included.map_or(ranks.len(), |included| included.iter().filter(|&&is_included| is_included).count());
        let is_included = |row: usize| included.is_none_or(|included| included[row]);
        match assignment {
            Assignment::Lanes(lanes) => {
                for lane in lanes {
                    let rows = lane.from as usize..(lane.from + lane.count) as usize;
                    let groups = &mut self.groups[lane.to as usize..];
                    match lane.to_step {
                        0 if rows.clone().all(is_included) => groups[0].extend_from_slice(&ranks[rows]),
                        0 => groups[0].extend(rows.filter(|&row| is_included(row)).map(|row| ranks[row])),
                        _ => {
                            for (row, group) in rows.zip(groups).filter(|(row, _)| is_included(*row)) {
                                group.push(ranks[row]);
                            }
                        }
                    }
                }
            }
            Assignment::Each(groups) => {
                for (row, &group) in groups.iter().enumerate().filter(|(row, _)| is_included(*row)) {
                    self.groups[group].push(ranks[row]);
                }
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
        for group in taken {
            ranks.extend(group);
        }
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
    // With the other handles dropped, the ranks are copied only if the caller still shares their buffer.
    let mut ranks = buffer.into_vec::<T::Native>().unwrap_or_else(|shared| shared.typed_data().to_vec());
    offsets.windows(2).map(|ends| visit(&mut ranks[ends[0] as usize..ends[1] as usize])).collect()
}

/// The two neighbouring ranks between which a quantile lies.
pub(super) struct Bracket<R> {
    pub low: R,
    pub high: R,
    /// How far the quantile is from `low` towards `high`, from 0 to 1.
    pub fraction: f64,
}

/// Finds the quantile `share` among the ranks, and reorders them. Returns `None` if there are none.
pub(super) fn bracket<R: Copy + Ord>(ranks: &mut [R], share: f64, interpolates: bool) -> Option<Bracket<R>> {
    let last = ranks.len().checked_sub(1)?;
    let place = if interpolates { share * last as f64 } else { ((share * ranks.len() as f64).ceil() - 1.0).max(0.0) };
    let (_, &mut low, above) = ranks.select_nth_unstable((place as usize).min(last));
    let high = if place.fract() > 0.0 { above.iter().copied().min().unwrap_or(low) } else { low };
    Some(Bracket { low, high, fraction: place.fract() })
}

/// The most frequent rank. The least one wins a tie.
pub(super) fn mode<R: Copy + Ord>(ranks: &mut [R]) -> Option<R> {
    ranks.sort_unstable();
    ranks.chunk_by(|a, b| a == b).rev().max_by_key(|run| run.len()).map(|run| run[0])
}
