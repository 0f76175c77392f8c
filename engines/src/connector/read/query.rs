//! What Spark pushes down into a table, and the work that this leaves.

use arrow::datatypes::{Field, Fields};
use ndlake_compute::Scan;
use ndlake_core::{Result, Snapshot, fail};
use serde::Deserialize;

use super::table::Table;
use super::translate::{Term, Translator, refused};
use crate::read::Reading;

/// A query of one table.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::connector) struct Query {
    filters: Vec<Term>,
    /// A join's filters, which Spark applies too. Those that cannot be translated are left out.
    hints: Vec<Term>,
    /// The columns to give, unless there are aggregates.
    columns: Vec<String>,
    /// The keys of the groups, and the aggregates.
    aggregation: Option<(Vec<Term>, Vec<Term>)>,
    limit: Option<usize>,
}

/// How the rows of a query are made.
pub(super) enum Work {
    Cells(Scan),
    /// A scan that gives the states of aggregates.
    Aggregates(Scan),
    /// Some columns of a read of vectors or chunks.
    Arrays(Box<Reading>, Snapshot, Vec<usize>),
}

/// A query that can be run.
pub(in crate::connector) struct Planned {
    /// The columns of the result, in Spark's types.
    pub fields: Fields,
    pub(super) work: Work,
}

impl Planned {
    /// About the number of rows. It is exact for a dense tensor without a filter on its values.
    pub fn rows(&self) -> u64 {
        match &self.work {
            Work::Cells(scan) | Work::Aggregates(scan) => scan.rows(),
            Work::Arrays(reading, ..) => reading.selection.axes().first().map_or(1, |steps| steps.len()),
        }
    }
}

impl Query {
    /// The position of each wanted column.
    fn positions(&self, table: &Table) -> Result<Vec<usize>> {
        let position = |name: &String| match table.schema.index_of(name) {
            Ok(column) if table.foreign.contains(&column) => fail!(
                Query,
                "{name:?} lies along a dimension that the group's largest variable lacks, so the two share no rows; leave it out, or read its variable as a table of its own"
            ),
            Ok(column) => Ok(column),
            Err(_) => {
                fail!(Mismatch, "the table has no column {name:?} with these options; load it with format(\"ndlake\")")
            }
        };
        self.columns.iter().map(position).collect()
    }

    /// The table's scan with the filters applied. If its rows are vectors, only their first column has filters.
    fn filtered<'a>(&self, table: &'a Table) -> Result<Translator<'a>> {
        let usable = if table.reading.is_some() { table.dims } else { table.schema.fields().len() };
        let columns = (0..usable).filter(|column| !table.foreign.contains(column));
        let columns = columns.map(|column| (&table.schema.field(column).name()[..], column)).collect();
        let mut translator = Translator { scan: table.scan.clone(), columns };
        for filter in &self.filters {
            let condition = translator.expr(filter)?;
            translator.scan = translator.scan.filter(&condition)?;
        }
        for hint in &self.hints {
            if let Ok(condition) = translator.expr(hint) {
                let narrowed = translator.scan.clone().filter(&condition)?;
                if table.reading.is_none() || narrowed.passing_steps(0).is_some() {
                    translator.scan = narrowed;
                }
            }
        }
        Ok(translator)
    }

    fn aggregated(mut translator: Translator<'_>, keys: &[Term], calls: &[Term]) -> Result<Planned> {
        let keys = keys.iter().map(|key| translator.expr(key)).collect::<Result<Vec<_>>>()?;
        let (calls, results): (Vec<_>, Vec<_>) =
            calls.iter().map(|call| translator.aggregate(call)).collect::<Result<_>>()?;
        let types = keys.iter().map(|key| translator.scan.type_of(key)).collect::<Result<Vec<_>>>()?;
        if types.iter().any(|key| key.is_nested()) || keys.len() + calls.len() == 0 {
            return refused();
        }
        let field = |(number, data_type)| Field::new(format!("c{number}"), data_type, true);
        Ok(Planned {
            fields: types.into_iter().chain(results).enumerate().map(field).collect(),
            work: Work::Aggregates(translator.scan.partial(&keys, &calls)?),
        })
    }

    /// Plans the query. It fails if the table cannot run all of it.
    pub fn on(&self, table: &Table) -> Result<Planned> {
        let translator = self.filtered(table)?;
        let columns = self.positions(table)?;
        let fields = columns.iter().map(|&column| table.schema.fields()[column].clone()).collect();
        let work = match (&table.reading, &self.aggregation) {
            (None, Some((keys, calls))) => return Query::aggregated(translator, keys, calls),
            (None, None) => {
                let scan = translator.scan.project(&columns)?;
                Work::Cells(if let Some(rows) = self.limit { scan.limit(rows) } else { scan })
            }
            (Some(_), Some(_)) => return refused(),
            (Some(_), None) if self.limit.is_some() || table.dims == 0 && !self.filters.is_empty() => return refused(),
            (Some((reading, snapshot)), None) if table.dims == 0 => {
                Work::Arrays(Box::new(reading.clone()), snapshot.clone(), columns)
            }
            (Some((reading, snapshot)), None) => {
                let Some(steps) = translator.scan.passing_steps(0) else { return refused() };
                Work::Arrays(Box::new(reading.narrowed(steps, &columns)), snapshot.clone(), columns)
            }
        };
        Ok(Planned { fields, work })
    }
}
