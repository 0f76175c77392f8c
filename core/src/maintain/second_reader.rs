//! Checks that another implementation of Delta reads the log as ndlake does. It is the Delta kernel, on which delta-rs
//! and DuckDB build.

use std::collections::HashSet;
use std::sync::Arc;

use delta_kernel::scan::state::ScanFile;
use delta_kernel::{DeltaResult, Snapshot};
use delta_kernel_engine::DefaultEngineBuilder;
use ndlake_array::{Result, fail};
use object_store::ObjectStore;

use crate::delta::live_file::decode_path;
use crate::delta::table::DeltaTable;
use ndlake_runtime::parallel::Pending;

/// The paths of the files that are live at a `version` of the log, as the log spells them.
fn live_files(store: Arc<dyn ObjectStore>, is_listing_sorted: bool, version: u64) -> DeltaResult<Vec<String>> {
    let engine = DefaultEngineBuilder::new(store).build();
    // The store is rooted at the lake, so its URL is a mere label. The scheme says whether listings are sorted.
    let root = if is_listing_sorted { "memory:///" } else { "file:///" };
    let scan = Snapshot::builder_for(root).at_version(version).build(&engine)?.scan_builder().build()?;
    let mut paths = Vec::new();
    for files in scan.scan_metadata(&engine)? {
        paths = files?.visit_scan_files(paths, |paths: &mut Vec<String>, file: ScanFile| paths.push(file.path))?;
    }
    Ok(paths)
}

/// Fails with `Damaged` if the kernel cannot read the log, or finds other live files in it.
pub(super) fn compare(table: &DeltaTable) -> Result<()> {
    let state = table.state();
    let version = state.version;
    let store = table.store.object_store()?;
    let is_remote = table.store.is_remote();
    let found = Pending::blocking(move || Ok(live_files(store, is_remote, version as u64))).wait()?;

    let has_reader_features = state.protocol.as_ref().is_some_and(|protocol| protocol.min_reader_version > 1);
    match found {
        Ok(found) => {
            let found = found.iter().map(|path| decode_path(path)).collect::<Result<Vec<_>>>()?;
            if HashSet::from_iter(found.iter().map(|path| &path[..])) != state.live_paths() {
                fail!(Damaged, "the Delta kernel finds other files in the log than ndlake does");
            }
            Ok(())
        }
        // The log may have been cleaned meanwhile, and the kernel does not know every table feature.
        Err(_) if table.refresh()?.version != version || has_reader_features => Ok(()),
        Err(error) => {
            // The query of a URL and the body of a response can hold keys.
            let message = error.to_string();
            let cause = message.split(['<', '?']).next().unwrap_or_default();
            fail!(Damaged, "the Delta kernel cannot read the log: {cause}")
        }
    }
}
