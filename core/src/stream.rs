//! Helpers for *streams*, iterators of `Result`s that may yield more than fits in memory: cutting one into batches, and
//! joining two that are sorted.

use std::iter::Peekable;

use ndlake_array::Result;

use ndlake_runtime::interrupt::check_interrupt;

/// Every item counts as at least this large, for the memory that keeping track of it takes.
const LEAST_ITEM_BYTES: u64 = 1024;

/// Cuts `items` into runs whose sizes add up to about `limit`.
pub(crate) fn batches<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut sum = 0u64;
    let is_same_batch = |last: &T, _: &T| {
        sum = sum.saturating_add(size(last).max(LEAST_ITEM_BYTES));
        let has_room = sum < limit;
        if !has_room {
            sum = 0;
        }
        has_room
    };
    items.chunk_by(is_same_batch).collect()
}

/// [`batches`] for a stream. It checks for an interrupt before each batch.
pub(crate) fn batched<T>(
    items: impl Iterator<Item = Result<T>>,
    limit: u64,
    size: impl Fn(&T) -> u64,
) -> impl Iterator<Item = Result<Vec<T>>> {
    let mut items = items.fuse();
    let mut next = move || {
        check_interrupt()?;
        let mut batch = Vec::new();
        let mut sum = 0u64;
        while sum < limit
            && let Some(item) = items.next().transpose()?
        {
            sum = sum.saturating_add(size(&item).max(LEAST_ITEM_BYTES));
            batch.push(item);
        }
        Ok(if batch.is_empty() { None } else { Some(batch) })
    };
    std::iter::from_fn(move || next().transpose())
}

/// Cuts a stream into batches of `count` items. The last may have fewer.
pub(crate) fn counted<T>(items: impl Iterator<Item = Result<T>>, count: usize) -> impl Iterator<Item = Result<Vec<T>>> {
    batched(items, count as u64 * LEAST_ITEM_BYTES, |_| 0)
}

/// The items that pass `keep`, and every error.
pub(crate) fn filtered<T>(
    items: impl Iterator<Item = Result<T>>,
    mut keep: impl FnMut(&T) -> bool,
) -> impl Iterator<Item = Result<T>> {
    items.filter(move |item| item.as_ref().map_or(true, &mut keep))
}

/// Takes the next item if it passes `wanted`. An error is always taken.
pub(crate) fn next_if<T>(
    items: &mut Peekable<impl Iterator<Item = Result<T>>>,
    wanted: impl FnOnce(&T) -> bool,
) -> Result<Option<T>> {
    items.next_if(|item| item.as_ref().map_or(true, wanted)).transpose()
}

/// A full outer join of two sorted streams: items that compare equal come as a pair, and any other comes alone.
pub(crate) fn joined<A, B>(
    left: impl Iterator<Item = Result<A>>,
    right: impl Iterator<Item = Result<B>>,
    compare: impl Fn(&A, &B) -> std::cmp::Ordering,
) -> impl Iterator<Item = Result<(Option<A>, Option<B>)>> {
    let mut left = left.peekable();
    let mut right = right.peekable();
    std::iter::from_fn(move || {
        let order = match (left.peek(), right.peek()) {
            (None, None) => return None,
            (Some(Ok(a)), Some(Ok(b))) => compare(a, b),
            // One side has ended or has an error. Whatever either side has is taken.
            _ => std::cmp::Ordering::Equal,
        };
        let pair = next_if(&mut left, |_| order.is_le()).and_then(|a| {
            let b = next_if(&mut right, |_| order.is_ge())?;
            Ok((a, b))
        });
        Some(pair)
    })
}
