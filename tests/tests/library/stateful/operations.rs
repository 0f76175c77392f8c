//! The operations that the test draws.

use ndlake_tests::store::Trouble;
use proptest::prelude::*;

pub const HANDLES: usize = 3;
pub const BRANCHES: [&str; 3] = ["main", "left", "right"];

#[derive(Debug, Clone, Copy)]
pub enum Action {
    Write,
    Change,
    Commit,
    Abandon,
    Branch,
    DeleteBranch,
    Tag,
    Merge,
    Restore,
    Revert,
    CherryPick,
    Compact,
    Expire,
    /// Expire one tensor or group.
    Thin,
    Vacuum,
    SetRetention,
    Maintain,
    /// Put older hints in place of the current ones, or none.
    SwapHints,
    /// Another engine merges files.
    Optimize,
    Reopen,
}

#[derive(Debug, Clone, Copy)]
pub struct Operation {
    pub action: Action,
    pub handle: usize,
    pub branch: usize,
    /// Chooses cells, versions and amounts.
    pub seed: u64,
    pub trouble: Option<Trouble>,
}

pub fn operations(most: usize) -> impl Strategy<Value = Vec<Operation>> {
    use Action::*;
    let weights = [
        (Write, 12),
        (Change, 9),
        (Commit, 6),
        (Abandon, 1),
        (Branch, 3),
        (DeleteBranch, 1),
        (Tag, 1),
        (Merge, 4),
        (Restore, 1),
        (Compact, 2),
        (Expire, 2),
        (Vacuum, 1),
        (Revert, 1),
        (CherryPick, 1),
        (Thin, 2),
        (SetRetention, 1),
        (Maintain, 2),
        (SwapHints, 1),
        (Optimize, 1),
        (Reopen, 1),
    ];
    let actions =
        prop::sample::select(Vec::from_iter(weights.into_iter().flat_map(|(action, weight)| vec![action; weight])));
    let trouble = (1..12u64, any::<bool>(), any::<bool>()).prop_map(|(call, after_effect, for_good)| Trouble {
        call,
        after_effect,
        for_good,
    });
    let operation =
        (actions, 0..HANDLES, 0..BRANCHES.len(), any::<u64>().no_shrink(), prop::option::weighted(0.2, trouble));
    prop::collection::vec(
        operation.prop_map(|(action, handle, branch, seed, trouble)| Operation {
            action,
            handle,
            branch,
            seed,
            trouble,
        }),
        1..most,
    )
}
