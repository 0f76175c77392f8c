//! Verification: reads everything that the kept versions need, and says what damage affects.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Fault, Region, Result, Stats, fail};

use super::census::{Specs, walk_version};
use super::inventory::data_files;
use crate::chunk::coder::Coder;
use crate::chunk::spec::TensorSpec;
use crate::columnar::parquet_file::ParquetFile;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::handle::Lake;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::version::Version;
use crate::history::{scan, tree};
use crate::metadata::{names, records};
use crate::parallel::{self, Pending};
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::links::{Follower, Wanted};
use crate::rows::locate::Locator;
use crate::rows::packer::Staged;
use crate::rows::row::{MAX_CHAIN, Row};
use crate::spill::map::SpillMap;
use crate::stream::{batches, counted};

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

/// The message of damage; any other error ends the verification.
fn cause_of(result: Result<()>) -> Result<Option<String>> {
    match result {
        Err(Error::Damaged(cause)) => Ok(Some(cause)),
        result => result.map(|()| None),
    }
}

pub(crate) fn verify(lake: &Lake) -> Result<VerifyReport> {
    lake.housekeeper.wait();
    let lake = Lake { table: Arc::new(lake.table.reopened()?), housekeeper: Arc::default() };
    let table = &*lake.table;
    let head = records::last_commit(&lake.table)?;
    let kept: Vec<Version> = records::versions(table, &head)?.into_iter().filter(|version| !version.expired).collect();
    let mut report = VerifyReport { versions: kept.len() as u64, ..VerifyReport::default() };
    let mut causes = vec![cause_of(names::refs(table, &head).map(drop))?, cause_of(compare_with_deltalake(table))?];
    causes.extend(check_footers(table)?);
    report.damage.extend(causes.into_iter().flatten().map(|cause| Damage { cause, ..Damage::default() }));

    let mut seen = HashSet::new();
    let mut broken_pages = BTreeMap::<String, Vec<u64>>::new();
    let mut specs = Specs::default();
    let mut rows = SpillMap::new(&table.spill_space());
    for version in &kept {
        let walked = walk_version(table, version, &mut seen, &mut |_, tensor, entry| {
            specs.note(tensor).and_then(|()| rows.insert((tensor.tensor_id, entry.origin.clone(), entry.row), entry))
        });
        cause_of(walked)?.into_iter().for_each(|cause| broken_pages.entry(cause).or_default().push(version.number));
    }
    report.damage.extend(broken_pages.into_iter().map(|(cause, versions)| Damage {
        versions,
        cause,
        ..Damage::default()
    }));

    let mut broken_rows = HashMap::new();
    for batch in counted(rows.iter(), 4096) {
        for rows in batch?.chunk_by(|a, b| a.0.0 == b.0.0) {
            let tensor_id = rows[0].0.0;
            let entries = rows.iter().map(|row| &row.1).collect::<Vec<_>>();
            report.chunks += entries.len() as u64;
            let causes = check_rows(table, tensor_id, &specs.0[&tensor_id], &entries)?;
            let broken =
                entries.into_iter().zip(causes).filter_map(|(entry, cause)| cause.map(|cause| (entry.clone(), cause)));
            broken.for_each(|row| broken_rows.entry(tensor_id).or_insert_with(Vec::new).push(row));
        }
    }
    report.damage.extend(attribute(table, &kept, &broken_rows)?);
    // Versions that expired while this ran have lost their rows rightly.
    let head = records::current_commit(&lake.table)?;
    report.damage.retain(|damage| {
        damage.versions.is_empty() || damage.versions.iter().any(|&version| !head.is_expired(version))
    });
    Ok(report)
}

/// For each entry, what is wrong with its chunk.
fn check_rows(
    table: &DeltaTable,
    tensor_id: i64,
    spec: &TensorSpec,
    entries: &[&ChunkEntry],
) -> Result<Vec<Option<String>>> {
    let check = |entry: &ChunkEntry, rows: Vec<Arc<Row>>| {
        let coder = Coder { spec, origin: &entry.origin };
        let own = &rows[rows.len() - 1].header;
        if rows.len() > MAX_CHAIN + 1
            || !own.chain.iter().copied().eq(rows[..rows.len() - 1].iter().map(|row| row.header.id()))
        {
            fail!(Damaged, "the chain of its row is too long, or not what the row says");
        }
        let content = Row::decode_chain(coder, None, &rows)?;
        table.meter().bytes_processed.add(content.byte_size() as u64);
        let is_described = || {
            if entry.is_unseen() {
                return own.extent == entry.extent && own.origin == *entry.home();
            }
            let found = ChunkEntry::describe(coder, &content, coder.hash(&content));
            let stats = Stats::from_list(spec.dtype, &found.stats).zip(Stats::from_list(spec.dtype, &entry.stats));
            stats.is_some_and(|(found, stated)| found.agrees_with(stated))
                && *entry
                    == ChunkEntry {
                        row: entry.row,
                        chain_writes: entry.chain_writes.clone(),
                        stats: entry.stats.clone(),
                        last: if own.origin == entry.origin { found.last.clone() } else { own.origin.clone() },
                        ..found
                    }
        };
        if !entry.is_unseen() && content.is_fill(&spec.fill) || !is_described() {
            fail!(Damaged, "its cells do not match their hash or statistics");
        }
        Ok(())
    };
    let attempt = |entries: &[&ChunkEntry]| {
        table.retrying(|state| {
            let fetch = Fetch::new(table, Locator::chains(table, state, &Staged::default(), tensor_id, spec, entries)?);
            let fetch = Follower::new(table, &fetch, entries.iter().map(|_| Some(Wanted { spec, only: None })));
            parallel::map(entries.len(), |index| {
                cause_of(fetch.take(index).and_then(|rows| check(entries[index], rows)))
            })
        })
    };
    match attempt(entries) {
        // A file is missing. One at a time tells which chunks need it.
        Err(Error::Damaged(_)) => entries
            .iter()
            .map(|&entry| attempt(&[entry]).map(|mut causes| causes.remove(0)).or_else(|error| cause_of(Err(error))))
            .collect(),
        result => result,
    }
}

/// Finds the tensors and versions that use each broken row.
fn attribute(
    table: &DeltaTable,
    versions: &[Version],
    broken: &HashMap<i64, Vec<(ChunkEntry, String)>>,
) -> Result<Vec<Damage>> {
    // Unreadable pages have been reported already.
    fn readable<T: Default>(result: Result<T>) -> Result<T> {
        if matches!(result, Err(Error::Damaged(_))) { Ok(T::default()) } else { result }
    }
    let mut found: BTreeMap<(String, &[u64], RowId), Damage> = BTreeMap::new();
    for version in versions.iter().filter(|_| !broken.is_empty()) {
        for tensor in readable(
            tree::load_one::<TensorEntry>(table, Some(version.catalog)).and_then(|root| scan::all(&root, table)),
        )? {
            let Some(rows) = broken.get(&tensor.tensor_id) else { continue };
            let entries =
                readable(tensor.map.get_many(table, &rows.iter().map(|(entry, _)| &entry.origin).collect::<Vec<_>>()))?;
            for ((entry, cause), _) in rows
                .iter()
                .zip(entries)
                .filter(|((entry, _), used)| used.as_ref().is_some_and(|used| used.row == entry.row))
            {
                let damage = || Damage {
                    tensor: Some(tensor.name.clone()),
                    region: Some(entry.region()),
                    versions: Vec::new(),
                    cause: cause.clone(),
                };
                found
                    .entry((tensor.name.clone(), &entry.origin, entry.row))
                    .or_insert_with(damage)
                    .versions
                    .push(version.number);
            }
        }
    }
    Ok(found.into_values().collect())
}

/// Our reads go through the row index. This checks that the Parquet columns say the same.
fn check_footers(table: &DeltaTable) -> Result<Vec<Option<String>>> {
    let check = |live: &Arc<LiveFile>| {
        let indexed = DataFile::open_all(table, &[live])?.remove(0)?;
        let end = table.store.read(&live.path, Some(ParquetFile::likely_footer(live.size()))).wait()?;
        let (_, general) = DataFile::through_footer(table, live, end).map_err(|error| error.about(&live.path))?;
        if !general.headers().eq(indexed.headers()) {
            fail!(Damaged, "{}: its Parquet columns differ from its row index", live.path);
        }
        Ok(())
    };
    let state = table.state();
    let mut causes = Vec::new();
    for files in
        batches(&data_files(&state).collect::<Vec<_>>(), table.batch_bytes(), |file| DataFile::memory_for(file))
    {
        // Opening them together makes it one round trip; then each comes from the cache.
        DataFile::open_all(table, files)?;
        causes.extend(parallel::map(files.len(), |index| match check(files[index]) {
            Err(error) if error.is(Fault::NotFound) => {
                let path = &files[index].path;
                Ok(table.refresh()?.live_paths().contains(&**path).then(|| format!("the file {path} is missing")))
            }
            result => cause_of(result),
        })?);
    }
    Ok(causes)
}

/// Loads the log with delta-rs, and compares its files with ours.
fn compare_with_deltalake(table: &DeltaTable) -> Result<()> {
    let state = table.state();
    let store = table.store.object_store()?;
    // The store is rooted at the lake, so its URL is a mere label. The scheme says whether listings are sorted.
    let root = url::Url::parse(if table.store.is_remote() { "memory:///" } else { "file:///" })
        .map_err(ndlake_array::damaged)?;
    let version = state.version;
    let load = async move {
        let delta = deltalake::DeltaTableBuilder::from_url(root.clone())?
            .with_storage_backend(store, root)
            .with_version(version as _)
            .load()
            .await?;
        Ok::<_, deltalake::DeltaTableError>(
            delta.snapshot()?.log_data().iter().map(|file| file.path().into_owned()).collect::<HashSet<String>>(),
        )
    };
    match Pending::spawn(async { Ok(load.await.map_err(|error| error.to_string())) }).wait()? {
        Ok(files) if files.iter().map(String::as_str).collect::<HashSet<_>>() == state.live_paths() => Ok(()),
        Ok(_) => fail!(Damaged, "delta-rs finds other files in the log than ndlake does"),
        // The log may have been cleaned meanwhile, and delta-rs does not know every table feature.
        Err(_)
            if table.refresh()?.version != version
                || state.protocol.as_ref().is_some_and(|protocol| protocol.min_reader_version > 1) =>
        {
            Ok(())
        }
        Err(error) => {
            fail!(Damaged, "delta-rs cannot read the log: {}", error.split(['<', '?']).next().unwrap_or_default())
        }
    }
}
