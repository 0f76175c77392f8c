//! Local copies of the rows of the last checkpoint, so that saving the next one downloads none.

use std::collections::HashMap;

use bytes::Bytes;

use super::file::SpillFile;
use crate::chunk::page::Page;

/// A row's id and checksum.
pub(crate) type Key = [i64; 3];

#[derive(Default)]
struct Generation {
    file: SpillFile,
    /// The pages without their bodies, and where those are.
    rows: HashMap<Key, Vec<(Page, u64, usize)>>,
    bytes: usize,
}

/// Those that the last save used, and those of this one. A copy that cannot be written or read is simply missing.
#[derive(Default)]
pub(crate) struct Copies {
    old: Generation,
    new: Generation,
}

impl Copies {
    /// A much smaller save in between does not push a checkpoint out.
    pub fn begin_save(&mut self) {
        if 2 * self.new.bytes >= self.old.bytes {
            self.old = std::mem::take(&mut self.new);
        }
    }

    pub fn has_fresh(&self, key: &Key) -> bool {
        self.new.rows.contains_key(key)
    }

    pub fn put(&mut self, key: Key, pages: &[Page]) {
        /// Bounds the memory of the index.
        const MOST_ROWS: usize = 1 << 17;
        let Generation { file, rows, bytes } = &mut self.new;
        let mut store = |page: &Page| {
            let offset = file.allot(page.body.len());
            let len = page.body.len();
            *bytes += len;
            file.write(offset, &page.body).ok().map(|()| (Page { body: Bytes::new(), ..page.clone() }, offset, len))
        };
        if rows.len() < MOST_ROWS {
            rows.extend(pages.iter().map(&mut store).collect::<Option<_>>().map(|stored| (key, stored)));
        }
    }

    pub fn get(&self, key: &Key) -> Option<Vec<Page>> {
        let generation = if self.has_fresh(key) { &self.new } else { &self.old };
        let load = |(page, offset, len): &(Page, u64, usize)| {
            let mut body = vec![0; *len];
            generation.file.read(*offset, &mut body).ok().map(|()| Page { body: body.into(), ..page.clone() })
        };
        generation.rows.get(key)?.iter().map(load).collect()
    }
}
