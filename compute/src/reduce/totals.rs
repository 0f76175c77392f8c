//! What the totals of all groups can do, whatever they are made of.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::lanes::Lane;
use ndlake_core::Result;

/// Which group each row belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Assignment<'a> {
    /// From rows that follow each other, to one group or to groups that follow each other.
    Lanes(&'a [Lane]),
    /// One for each row. That of a row which is left out is arbitrary.
    Each(&'a [usize]),
}

/// Frames along the middle axis of rows that have the shape `[outer, len, inner]`. Each frame of each line is a group.
pub(crate) struct Sliding<'a> {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    /// Neither their starts nor their ends descend.
    pub frames: &'a [Range<usize>],
    /// If all frames start at 0, the state of what came before in each line.
    pub carry: Option<&'a [ArrayRef]>,
}

pub(super) trait Totals: Send + Sync {
    fn state_types(&self) -> Vec<DataType>;

    fn len(&self) -> usize;

    fn grow(&mut self, groups: usize);

    /// `counts` says which rows count; `None` for all.
    fn add(&mut self, assignment: Assignment<'_>, arguments: &[ArrayRef], counts: Option<&[bool]>) -> Result<()>;

    /// Adds each row of a state to its group.
    fn merge(&mut self, groups: &mut dyn Iterator<Item = usize>, state: &[ArrayRef]) -> Result<()>;

    /// Removes the first groups, and gives their state.
    fn take_state(&mut self, groups: usize) -> Vec<ArrayRef>;

    /// Makes the groups those of the frames.
    fn slide(&mut self, sliding: &Sliding<'_>, arguments: &[ArrayRef], counts: Option<&[bool]>) -> Result<()>;

    fn bytes(&self) -> usize;
}
