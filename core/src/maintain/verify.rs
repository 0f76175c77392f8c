//! Verification: reads everything that the kept versions need, and says what damage affects.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::census::walk_version;
use crate::history::tree;
use crate::history::{ChunkEntry, RowId, TensorEntry};
use crate::layout::Coder;
use crate::parallel::{self, Pending};
use crate::storage::data_file::DataFile;
use crate::storage::fetch::Fetch;
use crate::storage::file::FileKind;
use crate::storage::locate::Locator;
use crate::storage::packer::Staged;
use crate::storage::parquet_file::ParquetFile;
use crate::storage::row::{MAX_CHAIN, Row};
use crate::storage::store::Backend;
use crate::storage::table::Table;
use crate::{Error, Fault, Lake, Region, Result, Stats, TensorSpec, Version, fail};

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

impl Lake {
    /// Checks every kept version's references, chains, checksums, hashes and statistics, and that
    /// other Delta and Parquet readers see the same files and rows. It trusts no cache.
    pub fn verify(&self) -> Result<VerifyReport> {
        self.settle();
        let lake = Lake { table: Arc::new(self.table.reopened()?), housekeeper: Arc::default() };
        let (table, head) = (&*lake.table, lake.last_commit()?);
        let kept: Vec<Version> = table.versions(&head)?.into_iter().filter(|version| !version.expired).collect();
        let mut report = VerifyReport { versions: kept.len() as u64, ..VerifyReport::default() };
        let mut causes = vec![cause_of(table.refs(&head).map(drop))?, cause_of(compare_with_deltalake(table))?];
        causes.extend(check_footers(table)?);
        report.damage.extend(causes.into_iter().flatten().map(|cause| Damage { cause, ..Damage::default() }));

        let (mut seen, mut broken_pages) = (HashSet::new(), BTreeMap::<String, Vec<u64>>::new());
        let mut tensors: HashMap<i64, (TensorSpec, HashMap<RowId, ChunkEntry>)> = HashMap::new();
        for version in &kept {
            let walked = walk_version(table, version, &mut seen, &mut |_, tensor, entry| {
                let known = match tensors.entry(tensor.tensor_id) {
                    std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
                    std::collections::hash_map::Entry::Vacant(new) => new.insert((tensor.spec()?, HashMap::new())),
                };
                known.1.entry(entry.row).or_insert_with(|| entry.clone());
                Ok(())
            });
            cause_of(walked)?.into_iter().for_each(|cause| broken_pages.entry(cause).or_default().push(version.number));
        }
        report.damage.extend(broken_pages.into_iter().map(|(cause, versions)| Damage {
            versions,
            cause,
            ..Damage::default()
        }));

        let mut broken_rows = HashMap::new();
        for (&tensor_id, (spec, entries)) in &tensors {
            let mut entries: Vec<&ChunkEntry> = entries.values().collect();
            entries.sort_by_key(|entry| (&entry.origin, entry.row));
            report.chunks += entries.len() as u64;
            for batch in entries.chunks(1024) {
                let broken = batch
                    .iter()
                    .zip(check_rows(table, tensor_id, spec, batch)?)
                    .filter_map(|(&entry, cause)| Some((entry, cause?)));
                broken.for_each(|row| broken_rows.entry(tensor_id).or_insert_with(Vec::new).push(row));
            }
        }
        report.damage.extend(attribute(table, &kept, &broken_rows));
        // Versions that expired while this ran have lost their rows rightly.
        let head = lake.current_commit()?;
        report.damage.retain(|damage| {
            damage.versions.is_empty() || damage.versions.iter().any(|&version| !head.is_expired(version))
        });
        Ok(report)
    }
}

/// For each entry, what is wrong with its chunk.
fn check_rows(
    table: &Table,
    tensor_id: i64,
    spec: &TensorSpec,
    entries: &[&ChunkEntry],
) -> Result<Vec<Option<String>>> {
    let check = |entry: &ChunkEntry, rows: Vec<Arc<Row>>| {
        let (coder, own) = (Coder { spec, origin: &entry.origin }, &rows[rows.len() - 1].header);
        if rows.len() > MAX_CHAIN + 1
            || !own.chain.iter().copied().eq(rows[..rows.len() - 1].iter().map(|row| row.header.id()))
        {
            fail!(Damaged, "the chain of its row is too long, or not what the row says");
        }
        let content = Row::decode_chain(coder, None, &rows)?;
        table.meter().bytes_processed.add(content.byte_size() as u64);
        let is_described = || {
            let found = ChunkEntry::describe(coder, &content, coder.hash(&content));
            let stats = Stats::from_list(spec.dtype, &found.stats).zip(Stats::from_list(spec.dtype, &entry.stats));
            stats.is_some_and(|(found, stated)| found.agrees_with(stated))
                && *entry
                    == ChunkEntry {
                        row: entry.row,
                        chain_writes: entry.chain_writes.clone(),
                        stats: entry.stats.clone(),
                        ..found
                    }
        };
        if content.is_fill(&spec.fill) || !is_described() {
            fail!(Damaged, "its cells do not match their hash or statistics");
        }
        Ok(())
    };
    let attempt = |entries: &[&ChunkEntry]| {
        table.retrying(|state| {
            let fetch = Fetch::new(table, Locator::chains(table, state, &Staged::default(), tensor_id, spec, entries)?);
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
fn attribute(table: &Table, versions: &[Version], broken: &HashMap<i64, Vec<(&ChunkEntry, String)>>) -> Vec<Damage> {
    let mut found: BTreeMap<(String, &[u64], RowId), Damage> = BTreeMap::new();
    for version in versions.iter().filter(|_| !broken.is_empty()) {
        // Unreadable pages have been reported already.
        for tensor in tree::load_one::<TensorEntry>(table, Some(version.catalog))
            .and_then(|root| root.all(table))
            .unwrap_or_default()
        {
            let Some(rows) = broken.get(&tensor.tensor_id) else { continue };
            let entries = tensor
                .map
                .get_many(table, &rows.iter().map(|(entry, _)| &entry.origin).collect::<Vec<_>>())
                .unwrap_or_default();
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
    found.into_values().collect()
}

/// Our reads go through the row index. This checks that the Parquet columns say the same.
fn check_footers(table: &Table) -> Result<Vec<Option<String>>> {
    let state = table.state();
    let files: Vec<_> = state.files().filter(|file| file.kind.is_some_and(|kind| kind != FileKind::Meta)).collect();
    let indexed = DataFile::open_all(table, &files)?;
    parallel::map(files.len(), |index| {
        let (file, check) = (files[index], || {
            let indexed = indexed[index].clone()?;
            let end = table.store.read(&indexed.live.path, Some(ParquetFile::likely_footer(&indexed.live))).wait()?;
            let (_, general) =
                DataFile::through_footer(table, &indexed.live, end).map_err(|error| error.about(&indexed.live.path))?;
            if !general.rows.iter().map(|row| &row.header).eq(indexed.rows.iter().map(|row| &row.header)) {
                fail!(Damaged, "{}: its Parquet columns differ from its row index", indexed.live.path);
            }
            Ok(())
        });
        match check() {
            Err(error) if error.is(Fault::NotFound) => Ok(table
                .refresh()?
                .live_paths()
                .contains(&*file.path)
                .then(|| format!("the file {} is missing", file.path))),
            result => cause_of(result),
        }
    })
}

/// Loads the log with delta-rs, and compares its files with ours.
fn compare_with_deltalake(table: &Table) -> Result<()> {
    let state = table.state();
    let (store, root): (Arc<dyn object_store::ObjectStore>, _) = match &table.store.backend {
        // This store is rooted at the lake, so its URL is a mere label.
        Backend::Remote(remote) => (remote.store.clone(), url::Url::parse("memory:///").ok()),
        Backend::Local(folder) => (
            Arc::new(object_store::local::LocalFileSystem::new()),
            folder.root.canonicalize().ok().and_then(|root| url::Url::from_directory_path(root).ok()),
        ),
    };
    let Some(root) = root else { return Err(table.store.not_a_lake("it has gone")) };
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
