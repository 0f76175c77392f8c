//! `nearest(tensor, vectors, k)`: the vectors along the last axis that are most like the given ones.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array};
use arrow::datatypes::Int64Type;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use ndlake_compute::{Dense, Metric, Scan};
use ndlake_core::{Snapshot, fail};

use super::arguments::{Arguments, parsed};
use super::operand::{Caller, Operand};
use crate::error::{LakeResult, external};
use crate::origin::{Origin, Role};
use crate::table::{Content, Deferred, LakeTable};

const MAX_RESULTS: usize = 1 << 20;

struct Search {
    searched: Dense,
    queries: Dense,
    /// How many results each query vector gets.
    count: usize,
    metric: Metric,
}

impl Search {
    /// `among` has the sorted positions of the vectors to search, if not all are.
    fn scan(&self, among: Option<Arc<[u64]>>) -> LakeResult<Scan> {
        self.searched.nearest(&self.queries, self.count, self.metric, among)
    }
}

/// A search among the vectors whose positions are the last column of a query.
struct FilteredSearch {
    search: Search,
    candidates: LogicalPlan,
}

#[async_trait]
impl Deferred for FilteredSearch {
    fn scan_for(&self, _: &[Expr]) -> Result<Option<Scan>> {
        Ok(None)
    }

    async fn scan(&self, session: &dyn Session, _: &[Expr]) -> Result<Scan> {
        let plan = session.create_physical_plan(&self.candidates).await?;
        let mut among = Vec::new();
        for batch in datafusion::physical_plan::collect(plan, session.task_ctx()).await? {
            let positions = batch.column(batch.num_columns() - 1).as_primitive::<Int64Type>();
            among.extend(positions.values().iter().map(|&position| position as u64));
        }
        among.sort_unstable();
        self.search.scan(Some(among.into())).map_err(external)
    }
}

/// The vector or vectors to search for, given as an array of constants or as any operand.
fn query_vectors(snapshot: &Snapshot, args: &mut Arguments, caller: &dyn Caller) -> LakeResult<Operand> {
    let argument = args.any("vector")?;
    if argument.shape.is_empty() {
        return Operand::of(snapshot, argument, caller);
    }
    let numbers = Float64Array::from(parsed::<f64>(&argument.texts, "vector")?);
    let origins = vec![Origin { is_bare: true, ..Origin::of(Role::Index) }; argument.shape.len() + 1];
    Ok(Operand { dense: Dense::holding(snapshot.lake(), &argument.shape, Arc::new(numbers)), origins })
}

pub(super) fn nearest(snapshot: &Snapshot, args: &mut Arguments, caller: &mut dyn Caller) -> LakeResult<LakeTable> {
    let searched = Operand::of(snapshot, args.any("tensor")?, caller)?;
    let queries = query_vectors(snapshot, args, caller)?;

    let query_count = queries.dense.shape().iter().rev().skip(1).product::<u64>().max(1) as usize;
    let Some(count) = args.next("k").map_or(Some(10), |text| text.parse().ok()).filter(|&count| count <= MAX_RESULTS)
    else {
        fail!(Query, "k must be a whole number up to {MAX_RESULTS}")
    };
    if count.saturating_mul(query_count) > 8 * MAX_RESULTS {
        fail!(Limit, "k times the number of vectors must be at most {}; search for some at a time", 8 * MAX_RESULTS);
    }

    let metric = match args.next("metric").map(|name| name.to_lowercase()).as_deref() {
        None | Some("dot") => Metric::Dot,
        Some("cosine") => Metric::Cosine,
        Some("l2" | "euclidean") => Metric::L2,
        Some(other) => fail!(Query, "unknown metric {other:?}; use dot, cosine or l2"),
    };
    let search = Search { searched: searched.dense.clone(), queries: queries.dense.clone(), count, metric };
    let scan = search.scan(None)?;

    // An operand's leading axes are all but its last. They tell its vectors apart.
    let leading = |operand: &Operand| Vec::from_iter(operand.dim_origins().take(operand.dense.dims.len() - 1));
    // The argument `filter` picks from this table, which has a row for each searched vector.
    let vectors = LakeTable::of_scan(searched.dense.vectors()?, leading(&searched)).into_plan("nearest")?;
    let mut table =
        LakeTable::of_scan(scan, [leading(&queries), leading(&searched), vec![Origin::of(Role::Value)]].concat());
    if let Some(candidates) = caller.filtered(vectors)? {
        table.content = Content::Deferred(Arc::new(FilteredSearch { search, candidates }));
    }
    Ok(table)
}
