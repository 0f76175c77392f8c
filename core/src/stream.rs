//! Working through more items than fit in memory: in batches, and side by side in sorted order.

use std::iter::Peekable;

use ndlake_array::Result;

use crate::interrupt::check_interrupt;

/// What keeping track of an item takes, however small it is.
const LEAST_ITEM_BYTES: u64 = 1024;

/// Cuts `items` into runs whose sizes add up to about `limit`.
pub(crate) fn batches<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut sum = 0u64;
    let same_batch = |last: &T, _: &T| {
        sum = sum.saturating_add(size(last).max(LEAST_ITEM_BYTES));
        sum < limit || std::mem::take(&mut sum) == 0
    };
    items.chunk_by(same_batch).collect()
}

/// [`batches`] of items that are made as they are needed.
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
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    };
    std::iter::from_fn(move || next().transpose())
}

/// Batches of `count` items.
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

/// Takes the next item if it passes `wanted`.
pub(crate) fn next_if<T>(
    items: &mut Peekable<impl Iterator<Item = Result<T>>>,
    wanted: impl FnOnce(&T) -> bool,
) -> Result<Option<T>> {
    items.next_if(|item| item.as_ref().map_or(true, wanted)).transpose()
}

/// Pairs up the items of two sorted streams. At least one side of each pair is present.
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
            _ => std::cmp::Ordering::Equal,
        };
        Some(next_if(&mut left, |_| order.is_le()).and_then(|a| Ok((a, next_if(&mut right, |_| order.is_ge())?))))
    })
}
