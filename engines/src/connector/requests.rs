//! The driver's requests that have JSON for an answer.

use ndlake_core::{Attributes, Catalog, Result, Transaction, fail};
use ndlake_dataset::internal::remove_table;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{Given, OF_WRITES, Pin, parsed, snapshot_at};
use super::names::{Contents, contents, resolve};
use super::read::{Offset, Query, Source, Stream};
use super::schema::fields_to_json;
use super::write::Write;
use crate::types::ORDER_NOTE;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Request {
    /// The version that some options ask for.
    Pin(Given),
    /// The tables and groups in a group, or null if there is no such group.
    List { pin: Pin, group: String },
    /// The exact name of a table, or null if there is none.
    Resolve { pin: Pin, name: String },
    /// The columns of a table.
    Describe(Source),
    /// For each of some queries, whether it can be run.
    Accepts { source: Source, queries: Vec<Query> },
    /// The columns of a query's result, and about how many rows it has.
    Estimate { source: Source, query: Query },
    /// The offset at which a stream begins.
    FirstOffset(Stream),
    /// The offset at which a stream's next batch ends.
    NextOffset { stream: Stream, after: Offset, until: Option<Offset>, takes_all: bool },
    /// Fails if a write is sure to.
    Check(Write),
    /// Removes a table, and tells whether there was one.
    Drop { given: Given, name: String },
    /// Makes a group without tensors.
    CreateGroup { given: Given, name: String },
    /// Removes a group, which must have no tensors unless it `cascades`.
    DropGroup { given: Given, name: String, cascades: bool },
}

fn begin(given: &Given) -> Result<Transaction> {
    let (access, settings) = given.sorted_out(OF_WRITES)?;
    access.newest()?.begin_on(settings.branch())
}

/// A group exists while it has tensors or attributes, so it gets a note.
fn create_group(given: &Given, name: &str) -> Result<()> {
    let mut tx = begin(given)?;
    let mut attributes = tx.group_attributes(name)?;
    attributes.insert(ORDER_NOTE.to_owned(), json!([]));
    tx.set_group_attributes_and_notes(name, &attributes)?;
    tx.commit(&format!("CREATE NAMESPACE {name}")).map(drop)
}

fn drop_group(given: &Given, name: &str, cascades: bool) -> Result<()> {
    let mut tx = begin(given)?;
    match tx.tensors_within(name)?.first() {
        None => tx.set_group_attributes_and_notes(name, &Attributes::new())?,
        Some(_) if cascades => ndlake_dataset::remove_matching(&mut tx, &format!("{name}/"))?,
        Some((inner, _)) => fail!(Invalid, "the namespace {name:?} still has {inner:?}; CASCADE removes both"),
    }
    tx.commit(&format!("DROP NAMESPACE {name}")).map(drop)
}

fn drop_table(given: &Given, name: &str) -> Result<bool> {
    let mut tx = begin(given)?;
    let Some(name) = tx.base().map(|base| resolve(base, name)).transpose()?.flatten() else { return Ok(false) };
    remove_table(&mut tx, &name, "drop that first")?;
    tx.commit(&format!("DROP TABLE {name}")).map(|_| true)
}

/// Answers a request.
pub fn ask(request: &str) -> Result<String> {
    let answer: Value = match parsed(request)? {
        Request::Pin(given) => json!(Pin::new(&given)?),
        Request::List { pin, group } => match snapshot_at(&*pin.lake()?, pin.version)? {
            Some(snapshot) => json!(contents(&snapshot, &group)?),
            None => json!(group.is_empty().then(Contents::default)),
        },
        Request::Resolve { pin, name } => {
            json!(snapshot_at(&*pin.lake()?, pin.version)?.map(|snapshot| resolve(&snapshot, &name)).transpose()?)
        }
        Request::Describe(source) => json!({"schema": source.table_to_plan()?.description()?}),
        Request::Accepts { source, queries } => {
            let table = source.table_to_plan()?;
            queries.iter().map(|query| query.on(&table).is_ok()).collect()
        }
        Request::Estimate { source, query } => {
            let planned = query.on(&*source.table_to_plan()?)?;
            json!({"schema": fields_to_json(&planned.fields)?, "rows": planned.rows().min(i64::MAX as u64)})
        }
        Request::FirstOffset(stream) => json!(stream.first_offset()?),
        Request::NextOffset { stream, after, until, takes_all } => json!(stream.next_offset(after, until, takes_all)?),
        Request::Check(write) => write.check().map(|()| Value::Null)?,
        Request::CreateGroup { given, name } => json!(create_group(&given, &name)?),
        Request::DropGroup { given, name, cascades } => json!(drop_group(&given, &name, cascades)?),
        Request::Drop { given, name } => json!(drop_table(&given, &name)?),
    };
    Ok(answer.to_string())
}
