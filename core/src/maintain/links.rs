//! What a rewrite does to links: it keeps them, copies their cells in, or points them to another place.

use std::collections::HashMap;
use std::sync::Arc;

use hashlink::LruCache;
use ndlake_array::{LinkedFile, Piece, Result, damaged, fail, volume};
use parking_lot::Mutex;

use crate::chunk::codec::link::payload_of;
use crate::chunk::coder::Encoded;
use crate::delta::table::DeltaTable;
use crate::meter::Counter;
use crate::options::Options;
use crate::rows::locate::RowLocation;
use crate::rows::row::{PackedRow, Row};
use crate::store::linked::{LinkedFiles, check_stamp};
use crate::store::location::{below, link_form};

#[derive(Clone, Copy)]
pub(super) enum Links<'a> {
    Keep,
    Materialize,
    Move(&'a Move),
}

impl Links<'_> {
    pub fn materialized_if(is_asked: bool) -> Self {
        if is_asked { Links::Materialize } else { Links::Keep }
    }

    /// What a row costs to rewrite, as bytes.
    pub fn weight(self, row: &RowLocation) -> u64 {
        let header = row.header();
        let is_copied = matches!(self, Links::Materialize) && header.codec.is_link();
        if is_copied { volume(&header.extent).saturating_mul(8) } else { header.size }.clamp(2 << 10, 1 << 32)
    }

    /// A row that is not encoded anew.
    pub fn carry(self, row: &Row) -> Result<PackedRow> {
        match self {
            Links::Move(to) if row.header.codec.is_link() => to.apply(row),
            _ => row.repacked(),
        }
    }
}

/// An archive's old and new place.
pub(super) struct Move {
    from: String,
    to: String,
    /// Whether a file may have another time or ETag there.
    is_copy: bool,
    files: LinkedFiles,
    /// By its old URL, a file as it was and as it is.
    checked: Mutex<LruCache<String, [Arc<LinkedFile>; 2]>>,
    /// By the hash of its URL, the time of the newest state in which a file was linked.
    newest: Mutex<HashMap<u128, i64>>,
    /// Whether it only notes those times.
    pub is_surveying: bool,
    /// The rows that it has changed.
    pub rows: Counter,
}

impl Move {
    pub fn new(table: &DeltaTable, from: &str, to: &str, is_copy: bool) -> Result<Self> {
        let files = LinkedFiles::new(
            &table.store.location,
            &Options { allow_links: vec![to.to_owned()], ..table.options.clone() },
        )?;
        let from = link_form(from)?;
        let to = link_form(to)?;
        Ok(Move {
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

    /// The file at its new place, unless it is none of the archive's.
    fn moved(&self, old: &Arc<LinkedFile>) -> Result<Option<Arc<LinkedFile>>> {
        // An archive may move into a folder of its own, and a run may be repeated.
        let has_arrived = self.to.len() > self.from.len() && below(&old.url, &self.to).is_some();
        let Some(rest) = below(&old.url, &self.from).filter(|_| !has_arrived) else { return Ok(None) };
        let url = format!("{}{rest}", self.to.trim_end_matches('/'));
        let key = u128::from_le_bytes(blake3::hash(old.url.as_bytes()).as_bytes().as_chunks().0[0]);
        let newest = *self
            .newest
            .lock()
            .entry(key)
            .and_modify(|time| *time = old.stamp.modified.max(*time))
            .or_insert(old.stamp.modified);
        // A file that was linked again had changed, so its older links keep their stamp and stay errors.
        if self.is_surveying || old.stamp.modified < newest {
            return Ok(Some(Arc::new(LinkedFile { url, stamp: old.stamp.clone() })));
        }
        if let Some([_, new]) = self.checked.lock().get(&old.url).filter(|[known, _]| known == old) {
            return Ok(Some(new.clone()));
        }
        let (stamp, expected) = (self.files.stamp(&url)?, LinkedFile { url, stamp: old.stamp.clone() });
        if let Err(change) = check_stamp(&expected, &stamp) {
            let cause = change.to_string().replace("damaged lake: ", "");
            match (stamp.size == old.stamp.size, self.is_copy) {
                (true, true) => {}
                (true, false) => {
                    fail!(Invalid, "{cause}; if you know that it is an exact copy, give --copied or copied=True")
                }
                (false, _) => fail!(Invalid, "{cause}"),
            }
        }
        let new = Arc::new(LinkedFile { stamp, ..expected });
        self.checked.lock().insert(old.url.clone(), [old.clone(), new.clone()]);
        Ok(Some(new))
    }

    fn apply(&self, row: &Row) -> Result<PackedRow> {
        let mut pieces: Vec<Piece> = serde_json::from_slice(row.payload.bytes()?).map_err(damaged)?;
        let mut is_moved = false;
        for file in pieces.iter_mut().filter_map(|piece| piece.file.as_mut()) {
            if let Some(new) = self.moved(file)? {
                (*file, is_moved) = (new, true);
            }
        }
        self.rows.add(is_moved.into());
        let codec = row.header.codec;
        Ok(PackedRow::replacing(
            &row.header,
            Encoded::new(codec, &row.header.extent, &payload_of(&pieces)?, codec.form())?,
        ))
    }
}
