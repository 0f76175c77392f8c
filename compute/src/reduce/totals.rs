//! The interface to the totals of all groups of one aggregate, however they are kept.
//!
//! The state of some groups is their totals as Arrow arrays, with a row for each group.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::lanes::Lane;
use ndlake_core::Result;

/// Which group each row belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Assignment<'a> {
    /// Each lane takes consecutive rows, either all to one group or each to the next group.
    Lanes(&'a [Lane]),
    /// The group of each row. It is arbitrary for a row that is left out.
    Each(&'a [usize]),
}

/// Window frames along the middle axis of rows that have the shape `[outer, len, inner]`.
///
/// A line is the `len` rows with the same outer and inner index. Each frame of each line is a group, so the groups have
/// the shape `[outer, frames.len(), inner]`.
pub(crate) struct Sliding<'a> {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    /// Ranges of the middle axis. Neither their starts nor their ends descend.
    pub frames: &'a [Range<usize>],
    /// For frames that all start at 0, the state of the rows that came before in each line.
    pub carry: Option<&'a [ArrayRef]>,
}

/// The running totals of one aggregate for each group.
pub(super) trait Totals: Send + Sync {
    fn state_types(&self) -> Vec<DataType>;

    /// The number of groups.
    fn len(&self) -> usize;

    /// Adds empty groups until there are at least `groups`.
    fn grow(&mut self, groups: usize);

    /// Adds rows to their groups. `included` says which rows count; `None` for all.
    fn add(&mut self, assignment: Assignment<'_>, arguments: &[ArrayRef], included: Option<&[bool]>) -> Result<()>;

    /// Adds each row of a state to its group.
    fn merge(&mut self, groups: &mut dyn Iterator<Item = usize>, state: &[ArrayRef]) -> Result<()>;

    /// Removes the first groups, and gives their state.
    fn take_state(&mut self, groups: usize) -> Vec<ArrayRef>;

    /// Fills empty totals with a group for each frame of each line.
    fn slide(&mut self, sliding: &Sliding<'_>, arguments: &[ArrayRef], included: Option<&[bool]>) -> Result<()>;

    /// Roughly the memory that the totals take.
    fn bytes(&self) -> usize;
}
