//! Turns an inner join of two scans into one scan. A *scan* is the compute engine's description of some rows.

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Join, JoinType, LogicalPlan};

use super::scans::{plan_with_first_columns, translator, with_filters};
use crate::translate::Translator;

pub(super) fn fuse(join: &Join) -> Option<LogicalPlan> {
    if join.join_type != JoinType::Inner {
        return None;
    }

    let mut left = translator(&join.left)?;
    let mut right = translator(&join.right)?;
    let mut keys = Vec::new();
    for (left_key, right_key) in &join.on {
        keys.push([left.expr(left_key)?, right.expr(right_key)?]);
    }
    let both = left.scan.join(&right.scan, &keys, join.null_equality == NullEquality::NullEqualsNull)?;

    // Each side may have gained columns for its keys.
    let first_of_right = left.scan.schema().fields().len();
    let columns =
        (0..join.left.schema().fields().len()).chain((first_of_right..).take(join.right.schema().fields().len()));
    let both = both.project(&Vec::from_iter(columns)).ok()?;
    let (both, rest) = Translator::new(both, &join.schema).filtered(join.filter.as_slice()).ok()?;
    with_filters(plan_with_first_columns(both, &join.schema)?, rest)
}
