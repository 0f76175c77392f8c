//! What a rewrite does to links, which are rows that refer to cells in files outside the lake. It keeps them, copies
//! their cells in, or points them to the place to which those files have moved.

use std::collections::HashMap;
use std::sync::Arc;

use hashlink::LruCache;
use ndlake_array::{LinkedFile, Result, Setting, fail, volume};
use parking_lot::Mutex;

use crate::chunk::codec::link::{payload_of, unchecked_pieces};
use crate::chunk::coder::Encoded;
use crate::delta::table::DeltaTable;
use crate::meter::Counter;
use crate::options::Options;
use crate::rows::row::{PackedRow, Row, RowHeader};
use crate::store::linked::{LinkedFiles, change_since_linked};
use crate::store::location::{below, link_form};

#[derive(Clone, Copy)]
pub(super) enum LinkAction<'a> {
    Keep,
    /// Copy the linked cells into the lake.
    Materialize,
    /// Point the links to another place.
    Relocate(&'a Relocation),
}

impl LinkAction<'_> {
    pub fn materialized_if(is_asked: bool) -> Self {
        if is_asked { LinkAction::Materialize } else { LinkAction::Keep }
    }

    pub fn changes_links(self) -> bool {
        !matches!(self, LinkAction::Keep)
    }

    /// The rough cost of rewriting a row, in bytes.
    pub fn weight(self, row: &RowHeader) -> u64 {
        let is_materialized = matches!(self, LinkAction::Materialize) && row.codec.is_link();
        let bytes = if is_materialized { volume(&row.extent).saturating_mul(8) } else { row.size };
        bytes.clamp(2 << 10, 1 << 32)
    }

    /// Packs a row for its new file, without re-encoding its cells.
    pub fn repack(self, row: &Row) -> Result<PackedRow> {
        match self {
            LinkAction::Relocate(relocation) if row.header.codec.is_link() => relocation.apply(row),
            _ => row.repacked(),
        }
    }
}

/// A linked file that has been found at its new place.
struct CheckedFile {
    old: Arc<LinkedFile>,
    new: Arc<LinkedFile>,
}

/// Points the links under the prefix `from` to the same files under `to`.
///
/// A link holds the stamp (size, time and ETag) that its file had, and a file that changed may have been linked with
/// several stamps. A first pass, the survey, finds the newest stamp of each. Later passes check that against the file.
pub(super) struct Relocation {
    from: String,
    to: String,
    /// Whether the files were copied, and so may have another time or ETag at the new place.
    is_copy: bool,
    files: LinkedFiles,
    /// The files that were checked most recently, by their old URL.
    checked: Mutex<LruCache<String, CheckedFile>>,
    /// The newest modification time with which each file was linked, by the hash of its old URL.
    newest: Mutex<HashMap<u128, i64>>,
    /// Whether this pass is the survey, which fills in `newest` and checks no file.
    pub is_surveying: bool,
    /// The number of rows that have been changed, over all passes.
    pub rows: Counter,
}

impl Relocation {
    pub fn new(table: &DeltaTable, from: &str, to: &str, is_copy: bool) -> Result<Self> {
        let options = Options { allow_links: vec![to.to_owned()], ..table.options.clone() };
        let files = LinkedFiles::new(&table.store.location, &options)?;
        let from = link_form(from)?;
        let to = link_form(to)?;
        Ok(Relocation {
            from,
            to,
            is_copy,
            files,
            checked: Mutex::new(LruCache::new(1 << 16)),
            newest: Mutex::default(),
            is_surveying: true,
            rows: Counter::default(),
        })
    }

    /// The file at its new place; `None` if it is not one of those that move.
    fn moved(&self, old: &Arc<LinkedFile>) -> Result<Option<Arc<LinkedFile>>> {
        // `to` may lie inside `from`. A repeated run must not then move a file a second time.
        let has_arrived = self.to.len() > self.from.len() && below(&old.url, &self.to).is_some();
        let Some(rest) = below(&old.url, &self.from).filter(|_| !has_arrived) else { return Ok(None) };
        let url = format!("{}{rest}", self.to.trim_end_matches('/'));

        let newest = self.update_newest(old);
        // If a file was linked again with a newer stamp, it has changed since its older links were made. Those keep
        // their stamp, so that reading them still fails.
        if self.is_surveying || old.stamp.modified < newest {
            return Ok(Some(Arc::new(LinkedFile { url, stamp: old.stamp.clone() })));
        }
        if let Some(checked) = self.checked.lock().get(&old.url).filter(|checked| checked.old == *old) {
            return Ok(Some(checked.new.clone()));
        }

        let new = Arc::new(self.check(old, url)?);
        self.checked.lock().insert(old.url.clone(), CheckedFile { old: old.clone(), new: new.clone() });
        Ok(Some(new))
    }

    /// Records the modification time of `file`, and returns the newest that has been seen for its URL.
    fn update_newest(&self, file: &LinkedFile) -> i64 {
        let key = u128::from_le_bytes(blake3::hash(file.url.as_bytes()).as_bytes().as_chunks().0[0]);
        let mut newest = self.newest.lock();
        let time = newest.entry(key).or_insert(file.stamp.modified);
        *time = file.stamp.modified.max(*time);
        *time
    }

    /// Checks that the file at `url` is the one that was linked as `old`, and returns it with its present stamp.
    fn check(&self, old: &LinkedFile, url: String) -> Result<LinkedFile> {
        let stamp = self.files.stamp(&url)?;
        let expected = LinkedFile { url, stamp: old.stamp.clone() };
        if let Some(cause) = change_since_linked(&expected, &stamp) {
            if stamp.size != old.stamp.size {
                fail!(Invalid, "{cause}");
            }
            if !self.is_copy {
                fail!(needs Setting::Copied, "{cause}; if you know that it is an exact copy, say that it was copied");
            }
        }
        Ok(LinkedFile { stamp, ..expected })
    }

    /// The link `row` with its files at their new place.
    fn apply(&self, row: &Row) -> Result<PackedRow> {
        let mut pieces = unchecked_pieces(&row.payload)?;
        let mut is_moved = false;
        for file in pieces.iter_mut().filter_map(|piece| piece.file.as_mut()) {
            if let Some(new) = self.moved(file)? {
                *file = new;
                is_moved = true;
            }
        }
        self.rows.add(is_moved.into());

        let codec = row.header.codec;
        let encoded = Encoded::new(codec, &row.header.extent, &payload_of(&pieces)?, codec.form())?;
        Ok(PackedRow::replacing(&row.header, encoded))
    }
}
