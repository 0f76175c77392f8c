//! Local copies of the rows of the last saved model checkpoint, so that saving the next one need not download the bases
//! of its deltas.
//!
//! A *save* is a transaction that asks to keep such copies. A row is kept as its *pages*, the encoded Parquet pages of
//! its payload.

use std::collections::HashMap;

use bytes::Bytes;

use super::file::SpillFile;
use crate::chunk::page::Page;

/// A row's write id, ordinal and checksum. The checksum tells a re-encoded row from its earlier form.
pub(crate) type Key = [i64; 3];

/// A page whose body is in the temporary file.
struct SpilledPage {
    /// The page, with an empty body.
    page: Page,
    offset: u64,
    len: usize,
}

/// The copies of one save, in a temporary file of their own.
#[derive(Default)]
struct Generation {
    file: SpillFile,
    rows: HashMap<Key, Vec<SpilledPage>>,
    /// The size of all page bodies in the file.
    bytes: usize,
}

impl Generation {
    /// Writes the bodies of a row's pages to the file; `None` if that fails.
    fn store(&mut self, pages: &[Page]) -> Option<Vec<SpilledPage>> {
        let mut spilled = Vec::new();
        for page in pages {
            let len = page.body.len();
            let offset = self.file.allot(len);
            self.bytes += len;
            self.file.write(offset, &page.body).ok()?;
            spilled.push(SpilledPage { page: Page { body: Bytes::new(), ..page.clone() }, offset, len });
        }
        Some(spilled)
    }

    /// Reads a page back; `None` if that fails.
    fn load(&self, spilled: &SpilledPage) -> Option<Page> {
        let mut body = vec![0; spilled.len];
        self.file.read(spilled.offset, &mut body).ok()?;
        Some(Page { body: body.into(), ..spilled.page.clone() })
    }
}

/// Copies of the rows that the previous save used (`old`), and of those that the current one uses (`new`). A copy that
/// cannot be written or read is simply missing.
#[derive(Default)]
pub(crate) struct Copies {
    old: Generation,
    new: Generation,
}

impl Copies {
    /// Makes the new copies the old ones, unless they are under half as large. So a small save between two checkpoints
    /// does not push the first checkpoint out.
    pub fn begin_save(&mut self) {
        if 2 * self.new.bytes >= self.old.bytes {
            self.old = std::mem::take(&mut self.new);
        }
    }

    /// Whether the row is among the new copies.
    pub fn has_fresh(&self, key: &Key) -> bool {
        self.new.rows.contains_key(key)
    }

    pub fn put(&mut self, key: Key, pages: &[Page]) {
        /// Bounds the memory of the index.
        const MAX_ROWS: usize = 1 << 17;
        if self.new.rows.len() < MAX_ROWS
            && let Some(spilled) = self.new.store(pages)
        {
            self.new.rows.insert(key, spilled);
        }
    }

    pub fn get(&self, key: &Key) -> Option<Vec<Page>> {
        let generation = if self.has_fresh(key) { &self.new } else { &self.old };
        generation.rows.get(key)?.iter().map(|spilled| generation.load(spilled)).collect()
    }
}
