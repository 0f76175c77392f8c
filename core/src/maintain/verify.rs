//! Verification reads everything that the kept (unexpired) versions need, and reports which tensors, regions and
//! versions any damage affects.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Fault, Region, Result, Stats, fail};

use super::ledger::{Kept, data_files};
use super::parts::Specs;
use super::second_reader;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::columnar::parquet_file::ParquetFile;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::handle::Lake;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::expiries::Expiries;
use crate::history::ids::{TensorId, VersionNumber};
use crate::history::scan;
use crate::history::tree::{self, Child, PageRef};
use crate::history::version::Version;
use crate::metadata::{names, records};
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::links::{LinkFollower, WantedCells};
use crate::rows::locate::Locator;
use crate::rows::packer::Staged;
use crate::rows::row::{MAX_CHAIN, Row, RowHeader};
use crate::spill::map::SpillMap;
use crate::stream::{batches, counted};
use ndlake_runtime::interrupt::check_interrupt;
use ndlake_runtime::parallel;

/// One thing that is wrong.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The tensor affected, if it is one.
    pub tensor: Option<String>,
    /// The cells affected, if they are known.
    pub region: Option<Region>,
    /// The versions affected.
    pub versions: Vec<u64>,
    /// What is wrong, and in which file.
    pub cause: String,
}

/// What verification found.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// Kept versions checked.
    pub versions: u64,
    /// Distinct chunks decoded and hashed.
    pub chunks: u64,
    /// Empty if the lake is sound.
    pub damage: Vec<Damage>,
}

/// Turns the result of a check into the message of the damage that it found, if any. Other errors stay errors, and end
/// the verification.
fn cause_of<T>(result: Result<T>) -> Result<Option<String>> {
    match result {
        Ok(_) => Ok(None),
        Err(Error::Damaged(cause)) => Ok(Some(cause)),
        Err(error) => Err(error),
    }
}

/// Identifies a chunk entry across versions by its tensor id, its origin and its row.
type EntryKey = (TensorId, Vec<u64>, RowId);

/// By tensor id, the entries whose chunks are damaged, each with the cause.
type BrokenChunks = HashMap<TensorId, Vec<(ChunkEntry, String)>>;

/// The distinct chunk entries of the kept versions, and the specs of their tensors.
struct KeptChunks {
    entries: SpillMap<EntryKey, ChunkEntry>,
    specs: Specs,
}

pub(crate) fn verify(lake: &Lake) -> Result<VerifyReport> {
    lake.housekeeper.wait();
    // A new handle has nothing cached, so everything is read from the store.
    let lake = Lake { table: Arc::new(lake.table.reopened()?), housekeeper: Arc::default() };
    let table = &*lake.table;
    let head = records::last_commit(&lake.table)?;
    let all = records::versions_after(table, &head, VersionNumber::NONE)?;
    let kept = Vec::from_iter(all.into_iter().filter(|version| !version.expired));
    // Damage to the tree of names is reported below.
    let expiries = &*names::expiries(table, &head).unwrap_or_default();
    let mut report = VerifyReport { versions: kept.len() as u64, ..VerifyReport::default() };

    let mut causes = vec![cause_of(names::with_prefix(table, &head, ""))?, cause_of(second_reader::compare(table))?];
    causes.extend(check_footers(table)?);
    report.damage.extend(causes.into_iter().flatten().map(|cause| Damage { cause, ..Damage::default() }));

    let chunks = check_pages(table, &kept, expiries, &mut report)?;
    let broken = check_all_chunks(table, &chunks, &mut report)?;
    if !broken.is_empty() {
        report.damage.extend(trace_to_versions(table, &kept, expiries, &broken)?);
    }

    // Versions that expired while this ran have lost their rows rightly.
    let head = records::current_commit(table)?;
    let now = Kept { expiries: names::expiries(table, &head).unwrap_or_default(), head };
    report.damage.retain(|Damage { tensor, versions, .. }| {
        let is_kept = |&version: &u64| now.has(tensor.as_deref().unwrap_or_default(), VersionNumber(version));
        versions.is_empty() || versions.iter().any(is_kept)
    });
    Ok(report)
}

/// Visits the chunk entries of `version` that lie outside the pages in `seen`, then adds the pages of `version` to
/// `seen`. After a failure it adds none, so that every version that shares a damaged page fails.
fn walk_version(
    table: &DeltaTable,
    version: &Version,
    expiries: &Expiries,
    seen: &mut HashSet<PageRef>,
    visit: &mut dyn FnMut(&TensorEntry, ChunkEntry) -> Result<()>,
) -> Result<()> {
    check_interrupt()?;
    let new = RefCell::new(HashSet::new());
    let is_new = |page: PageRef| !seen.contains(&page) && new.borrow_mut().insert(page);
    let root = tree::load_one::<TensorEntry>(table, Some(version.catalog))?;
    // A page of the catalog has not been seen whole where a tensor in it has expired.
    let is_whole = expiries.names_in(version.id()).next().is_none();
    let enter = |child: &Child<String>, _: Option<&String>| {
        if is_whole { is_new(child.page) } else { !seen.contains(&child.page) }
    };
    for tensor in scan::walk(&root, table, enter, |tensor| !expiries.has(&tensor.name, version.id())) {
        let tensor = tensor?;
        let mut entries = scan::walk(&tensor.map, table, |child, _| is_new(child.page), |_| true);
        entries
            .try_for_each(|entry| visit(&tensor, entry?))
            .map_err(|error| error.about(format_args!("tensor {:?}", tensor.name)))?;
    }
    seen.extend(new.into_inner());
    Ok(())
}

/// Walks the catalogs and chunk maps of `versions`, reports the damaged pages, and returns the chunks that it reached.
fn check_pages(
    table: &DeltaTable,
    versions: &[Version],
    expiries: &Expiries,
    report: &mut VerifyReport,
) -> Result<KeptChunks> {
    let mut chunks = KeptChunks { entries: SpillMap::new(&table.spill_space()), specs: Specs::default() };
    let mut seen = HashSet::new();
    let mut versions_by_cause = BTreeMap::<String, Vec<u64>>::new();
    for version in versions {
        let walked = walk_version(table, version, expiries, &mut seen, &mut |tensor, entry| {
            chunks.specs.add(tensor)?;
            chunks.entries.insert((tensor.tensor_id, entry.origin.clone(), entry.row), entry)
        });
        if let Some(cause) = cause_of(walked)? {
            versions_by_cause.entry(cause).or_default().push(version.number);
        }
    }
    for (cause, versions) in versions_by_cause {
        report.damage.push(Damage { versions, cause, ..Damage::default() });
    }
    Ok(chunks)
}

/// Decodes every chunk, counts them in `report`, and returns the damaged ones.
fn check_all_chunks(table: &DeltaTable, chunks: &KeptChunks, report: &mut VerifyReport) -> Result<BrokenChunks> {
    let tensor_of = |((tensor_id, ..), _): &(EntryKey, ChunkEntry)| *tensor_id;
    let mut broken = BrokenChunks::new();
    for batch in counted(chunks.entries.iter(), 4096) {
        for of_one_tensor in batch?.chunk_by(|a, b| tensor_of(a) == tensor_of(b)) {
            let tensor_id = tensor_of(&of_one_tensor[0]);
            let entries: Vec<&ChunkEntry> = of_one_tensor.iter().map(|(_, entry)| entry).collect();
            report.chunks += entries.len() as u64;
            let causes = check_chunks(table, tensor_id, &chunks.specs.by_id[&tensor_id], &entries)?;
            for (entry, cause) in entries.into_iter().zip(causes) {
                if let Some(cause) = cause {
                    broken.entry(tensor_id).or_default().push((entry.clone(), cause));
                }
            }
        }
    }
    Ok(broken)
}

/// For each entry of one tensor, what is wrong with its chunk, if anything.
fn check_chunks(
    table: &DeltaTable,
    tensor_id: TensorId,
    spec: &TensorSpec,
    entries: &[&ChunkEntry],
) -> Result<Vec<Option<String>>> {
    let attempt = |entries: &[&ChunkEntry]| {
        table.retrying(|state| {
            let chains = Locator::chains(table, state, &Staged::default(), tensor_id, spec, entries)?;
            let fetch = Fetch::new(table, chains);
            let wanted = entries.iter().map(|_| Some(WantedCells { spec, only: None }));
            let follower = LinkFollower::new(table, &fetch, wanted);
            parallel::map(entries.len(), |index| {
                cause_of(follower.take(index).and_then(|rows| check_chunk(table, spec, entries[index], &rows)))
            })
        })
    };
    let attempt_alone = |entry: &ChunkEntry| match attempt(&[entry]) {
        Ok(mut causes) => Ok(causes.remove(0)),
        failure => cause_of(failure),
    };
    match attempt(entries) {
        // A file is missing. Checking one chunk at a time tells which chunks need it.
        Err(Error::Damaged(_)) => entries.iter().copied().map(attempt_alone).collect(),
        result => result,
    }
}

/// Decodes the chain `rows`, and checks that it is the chunk that `entry` describes.
fn check_chunk(table: &DeltaTable, spec: &TensorSpec, entry: &ChunkEntry, rows: &[Arc<Row>]) -> Result<()> {
    let header = &rows[rows.len() - 1].header;
    let bases = rows[..rows.len() - 1].iter().map(|row| row.header.id());
    if rows.len() > MAX_CHAIN + 1 || !header.chain.iter().copied().eq(bases) {
        fail!(Damaged, "the chain of its row is too long, or not what the row says");
    }
    let coder = Coder { spec, origin: &entry.origin };
    let content = Row::decode_chain(coder, None, rows)?;
    table.meter().bytes_processed.add(content.byte_size() as u64);

    let is_sound = if entry.is_for_link() {
        // The entry was made for a link, without reading the cells, so only its place can be checked.
        header.extent == entry.extent && header.origin == *entry.row_origin()
    } else {
        !content.is_fill(&spec.fill) && describes(entry, coder, header, &content)
    };
    if !is_sound {
        fail!(Damaged, "its cells do not match their hash or statistics");
    }
    Ok(())
}

/// Whether `entry` has the hash, bounds and statistics of `content`, which was decoded from the row with `header`.
fn describes(entry: &ChunkEntry, coder: Coder<'_>, header: &RowHeader, content: &Content) -> bool {
    let dtype = coder.spec.dtype;
    let found = ChunkEntry::describe(coder, content, coder.hash(content));
    let stats = Stats::from_list(dtype, &found.stats).zip(Stats::from_list(dtype, &entry.stats));
    let expected = ChunkEntry {
        row: entry.row,
        chain_writes: entry.chain_writes.clone(),
        stats: entry.stats.clone(),
        // In the entry of a moved chunk, `last` is the origin for which its rows were written.
        last: if header.origin == entry.origin { found.last.clone() } else { header.origin.clone() },
        ..found
    };
    stats.is_some_and(|(found, stated)| found.agrees_with(stated)) && *entry == expected
}

/// Finds the tensor names and versions that use each damaged chunk.
fn trace_to_versions(
    table: &DeltaTable,
    versions: &[Version],
    expiries: &Expiries,
    broken: &BrokenChunks,
) -> Result<Vec<Damage>> {
    /// Skips a damaged page, which has been reported already.
    fn empty_if_damaged<T: Default>(result: Result<T>) -> Result<T> {
        if matches!(result, Err(Error::Damaged(_))) { Ok(T::default()) } else { result }
    }

    let mut found = BTreeMap::new();
    for version in versions {
        let catalog = tree::load_one::<TensorEntry>(table, Some(version.catalog));
        for tensor in empty_if_damaged(catalog.and_then(|root| scan::all(&root, table)))? {
            let Some(chunks) = broken.get(&tensor.tensor_id).filter(|_| !expiries.has(&tensor.name, version.id()))
            else {
                continue;
            };
            let origins: Vec<_> = chunks.iter().map(|(entry, _)| &entry.origin).collect();
            let in_version = empty_if_damaged(tensor.map.get_many(table, &origins))?;
            for ((entry, cause), used) in chunks.iter().zip(in_version) {
                if used.is_none_or(|used| used.row != entry.row) {
                    continue;
                }
                let damage = found.entry((tensor.name.clone(), &entry.origin, entry.row)).or_insert_with(|| Damage {
                    tensor: Some(tensor.name.clone()),
                    region: Some(entry.region()),
                    versions: Vec::new(),
                    cause: cause.clone(),
                });
                damage.versions.push(version.number);
            }
        }
    }
    Ok(found.into_values().collect())
}

/// Checks that the Parquet columns of each data file, which other engines read, agree with its row index, which we
/// read. Returns the damage of each file, if any.
fn check_footers(table: &DeltaTable) -> Result<Vec<Option<String>>> {
    let check = |live: &Arc<LiveFile>| {
        let indexed = DataFile::open_all(table, &[live])?.remove(0)?;
        let end = table.store.read(&live.path, Some(ParquetFile::likely_footer(live.size()))).wait()?;
        let (_, from_columns) = DataFile::through_footer(table, live, end).map_err(|error| error.about(&live.path))?;
        if !from_columns.headers().eq(indexed.headers()) {
            fail!(Damaged, "{}: its Parquet columns differ from its row index", live.path);
        }
        Ok(())
    };

    let state = table.state();
    let all_files: Vec<_> = data_files(&state).collect();
    let mut causes = Vec::new();
    for files in batches(&all_files, table.batch_bytes(), |file| DataFile::memory_for(file)) {
        // Opening them together makes it one round trip; then each comes from the cache.
        DataFile::open_all(table, files)?;
        causes.extend(parallel::map(files.len(), |index| match check(files[index]) {
            Err(error) if error.is(Fault::NotFound) => {
                let path = &files[index].path;
                let is_still_live = table.refresh()?.live_paths().contains(&**path);
                Ok(is_still_live.then(|| format!("the file {path} is missing")))
            }
            result => cause_of(result),
        })?);
    }
    Ok(causes)
}
