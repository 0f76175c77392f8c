//! Plans the query of a materialized view at one version, and finds what it depends on.

use std::collections::{BTreeMap, BTreeSet};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, Sort};
use datafusion::sql::parser::Statement as Parsed;
use datafusion::sql::sqlparser::ast;
use ndlake_compute::Patch;
use ndlake_core::{At, Error, Glob, Snapshot, fail};

use crate::catalog::LakeCatalog;
use crate::context::{CATALOG, context_within};
use crate::error::{LakeResult, lake_error};
use crate::planning::Planning;
use crate::reads::{Reads, name_in};
use crate::rules::{Fuse, as_scan, prepared};
use crate::statements::ResultShape;
use crate::statements::view::Computable;
use crate::table::{Content, LakeTable};
use crate::text::Tokens;

/// A view's query at one version.
pub(super) struct Planned {
    pub state: SessionState,
    /// The plan as it is executed.
    pub plan: LogicalPlan,
    pub result: ResultShape,
    /// `None` unless the result can be computed in parts.
    pub computable: Option<Computable>,
    /// The sorted entries of the catalog that it depends on.
    pub sources: Vec<String>,
    pub patterns: BTreeMap<String, String>,
    pub is_steady: bool,
}

/// Notes the tensors of `version` that an optimised plan reads.
fn note_sources(
    plan: &LogicalPlan,
    state: &SessionState,
    version: u64,
    reads: &mut Reads,
) -> datafusion::error::Result<()> {
    let visit = |node: &LogicalPlan| {
        let LogicalPlan::TableScan(node) = node else { return Ok(TreeNodeRecursion::Continue) };
        let Some(table) = LakeTable::read_by(node) else { return Ok(TreeNodeRecursion::Continue) };
        let columns = node.projection.clone().unwrap_or_else(|| (0..node.source.schema().fields().len()).collect());

        let tensors = match (table.scan_for(&node.filters)?, &table.content) {
            (Some(scan), _) => scan.clone().project(&columns).unwrap_or(scan).sources(),
            (None, Content::Deferred(deferred)) if let Some(rows) = deferred.rows_read() => {
                note_sources(&state.optimize(rows)?, state, version, reads)?;
                let sources = columns.iter().filter_map(|&column| table.origins[column].source.as_ref());
                sources.map(|source| source.tensor().clone()).collect()
            }
            (None, _) => {
                reads.is_unsteady = true;
                Vec::new()
            }
        };
        let own = tensors.iter().filter(|tensor| tensor.version() == version);
        reads.names.extend(own.map(|tensor| tensor.name().to_owned()));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(visit).map(drop)
}

/// The result as a cube, if the writer of views can take it so.
fn computable(plan: &LogicalPlan, result: &ResultShape) -> Option<Computable> {
    let scan = as_scan(plan)?;
    let cube = scan.as_cube(result.rank())?;
    let (keys, values) = result.origins.split_at(result.rank());
    let is_text = |data_type: &arrow::datatypes::DataType| data_type.is_string() || data_type.is_binary();
    let has_fewer_dims = values.len() > 1
        && values.iter().any(|origin| origin.dims.as_ref().is_some_and(|dims| dims.len() < keys.len()));
    let has_whole_axes = keys.iter().all(|origin| origin.length.is_some());
    let fits = cube.values.iter().all(|values| !is_text(&values.data_type()))
        && !(has_fewer_dims && cube.has_row.is_some())
        && (!cube.is_sparse || has_whole_axes);
    fits.then_some(Computable { cube, scan })
}

impl Planned {
    async fn with(snapshot: &Snapshot, query: &Tokens, fuse: Fuse) -> LakeResult<Planned> {
        let context = context_within(snapshot.lake().options(), fuse).map_err(lake_error)?;
        let version = snapshot.version().number;
        let catalog = LakeCatalog::showing(snapshot.clone(), At::Version(version), None);
        catalog.register(&context, CATALOG).map_err(lake_error)?;
        let mut state = context.state();

        let mut planning = Planning::outside(snapshot.clone()).for_statement(query);
        planning.is_confined = true;
        let (parsed, mut plan) = catalog.plan(&state, &planning, query, Parsed::clone).await.map_err(lake_error)?;
        if !matches!(&parsed, Parsed::Statement(inner) if matches!(**inner, ast::Statement::Query(_))) {
            fail!(Query, "a materialized view is made from a query: CREATE MATERIALIZED VIEW name AS SELECT ...");
        }
        // Tensors have no order of rows.
        while let LogicalPlan::Sort(Sort { input, fetch: None, .. }) = &plan {
            plan = (**input).clone();
        }
        let result = ResultShape::of(&plan)?;

        let mut reads = std::mem::take(&mut *planning.reads.lock());
        reads.note_functions(&plan);
        note_sources(&state.optimize(&plan).map_err(lake_error)?, &state, version, &mut reads).map_err(lake_error)?;
        let selected_whole =
            reads.wildcards.iter().filter(|(_, variables)| variables.iter().all(|name| reads.names.contains(name)));
        let patterns =
            selected_whole.map(|(group, _)| name_in(&Glob::escape(group), "*")).chain(reads.patterns.iter().cloned());
        let patterns = BTreeSet::from_iter(patterns)
            .into_iter()
            .map(|pattern| Ok((snapshot.digest_of_matches(&pattern)?, pattern)));
        let patterns =
            patterns.map(|pair| pair.map(|(digest, pattern)| (pattern, digest))).collect::<LakeResult<_>>()?;

        let plan = prepared(&plan, &mut state).await.map_err(lake_error)?;
        let computable = computable(&plan, &result);
        Ok(Planned {
            state,
            plan,
            result,
            computable,
            sources: reads.names.into_iter().collect(),
            patterns,
            is_steady: !reads.is_unsteady,
        })
    }

    /// Plans a query that may read nothing but its own lake.
    pub async fn of(snapshot: &Snapshot, query: &Tokens) -> LakeResult<Planned> {
        let usual = Planned::with(snapshot, query, Fuse::default()).await?;
        if usual.computable.is_some() {
            return Ok(usual);
        }

        // An aggregate that is too large to be held whole may still be computed in pieces.
        let has_pieces = |Computable { cube, .. }: &Computable| {
            let whole = |values: &ndlake_compute::Dense| {
                values.pieces(Patch::whole(values.shape()), &vec![1; values.dims.len()])
            };
            cube.values.iter().all(|values| whole(values).is_some())
        };
        match Planned::with(snapshot, query, Fuse { allows_large_results: true }).await {
            Ok(large) if large.computable.as_ref().is_some_and(has_pieces) => Ok(large),
            Ok(_) | Err(Error::Limit(_)) => Ok(usual),
            Err(error) => Err(error),
        }
    }

    /// Why each refresh must compute the whole view; `None` if it need not.
    pub fn obstacle(&self) -> Option<&'static str> {
        match &self.computable {
            _ if !self.is_steady => Some("the query depends on the time, on chance or on the lake's history"),
            None => Some("the query's rows are no arrays that follow from its sources cell by cell or group by group"),
            Some(Computable { cube, .. }) if !cube.values.iter().all(ndlake_compute::Dense::is_traceable) => {
                Some("any cell of the query's sources may reach any cell of its result")
            }
            Some(_) => None,
        }
    }
}
