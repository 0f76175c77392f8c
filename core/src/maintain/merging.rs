//! Chooses the small files to merge. A file is merged only along with at least half its size of others, so a row is
//! rewritten a logarithmic number of times, and there are a logarithmic number of small files.

use std::sync::Arc;

use crate::delta::live_file::LiveFile;

/// Rewriting a file of this size costs no more than the requests for it.
pub(super) const TINY_FILE_BYTES: u64 = 64 << 10;

/// Those of `files` that are worth merging with each other.
pub(super) fn worth_merging(mut files: Vec<&Arc<LiveFile>>) -> Vec<&Arc<LiveFile>> {
    files.sort_by_key(|file| file.size());
    let mut smaller_bytes = 0;
    let mut count = 0;
    for (index, file) in files.iter().enumerate() {
        if file.size() <= TINY_FILE_BYTES.max(2 * smaller_bytes) {
            count = index + 1;
        }
        smaller_bytes += file.size();
    }
    files.truncate(count);
    files
}
