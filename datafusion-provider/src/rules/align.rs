//! An inner join of two scans.

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Join, JoinType, LogicalPlan};
use ndlake_compute::Expr;

use super::scans::{filtered, plan_of_first, translator};
use crate::translate::Translator;

pub(super) fn fuse(join: &Join) -> Option<LogicalPlan> {
    (join.join_type == JoinType::Inner).then_some(())?;
    let mut left = translator(&join.left)?;
    let mut right = translator(&join.right)?;
    let keys = join
        .on
        .iter()
        .map(|(own, other)| Some([left.expr(own)?, right.expr(other)?]))
        .collect::<Option<Vec<[Expr; 2]>>>()?;
    let both = left.scan.join(&right.scan, &keys, join.null_equality == NullEquality::NullEqualsNull)?;

    // Each side may have gained columns for its keys.
    let first_of_right = left.scan.schema().fields().len();
    let columns =
        (0..join.left.schema().fields().len()).chain((first_of_right..).take(join.right.schema().fields().len()));
    let both = both.project(&Vec::from_iter(columns)).ok()?;
    let (both, rest) = Translator::new(both, &join.schema).filtered(join.filter.as_slice()).ok()?;
    filtered(plan_of_first(both, &join.schema)?, rest)
}
