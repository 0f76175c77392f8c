//! Trees and drafts against plain maps.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use ndlake_array::Result;
use proptest::prelude::*;

use super::draft::{Change, Draft};
use super::entry::{ChunkEntry, TensorEntry};
use super::scan;
use super::tree::{Item, Node, PageRef, Pages};
use super::update::{PageSink, updated};
use crate::spill::map::SpillSpace;

/// Pages in memory, and how many have been asked for.
#[derive(Clone, Default)]
struct Shelf(Rc<RefCell<(Vec<Page>, usize)>>);

type Page = Arc<Node<ChunkEntry>>;

impl Shelf {
    fn take_count(&self) -> usize {
        std::mem::take(&mut self.0.borrow_mut().1)
    }

    fn updated(
        &self,
        root: &Node<ChunkEntry>,
        updates: impl IntoIterator<Item = (u64, Option<ChunkEntry>)>,
    ) -> Node<ChunkEntry> {
        updated(root, self, updates.into_iter().map(|(at, entry)| Ok((vec![at], entry))), &mut self.clone()).unwrap()
    }

    fn depths(&self, node: &Node<ChunkEntry>) -> BTreeSet<usize> {
        let below = node.pages.iter().flat_map(|child| self.depths(&self.load(&[child.page]).unwrap()[0]));
        below.map(|depth| depth + 1).chain(node.pages.is_empty().then_some(0)).collect()
    }
}

impl Pages<ChunkEntry> for Shelf {
    fn load(&self, pages: &[PageRef]) -> Result<Vec<Arc<Node<ChunkEntry>>>> {
        assert!(pages.len() <= self.at_once());
        self.0.borrow_mut().1 += pages.len();
        Ok(pages.iter().map(|page| self.0.borrow().0[page.ordinal as usize].clone()).collect())
    }

    fn at_once(&self) -> usize {
        4
    }
}

impl PageSink<ChunkEntry> for Shelf {
    fn put(&mut self, node: Node<ChunkEntry>) -> Result<PageRef> {
        assert!((1..=ChunkEntry::PAGE_WIDTH).contains(&node.width()));
        let pages = &mut self.0.borrow_mut().0;
        pages.push(Arc::new(node));
        Ok(PageRef { ordinal: pages.len() as i64 - 1, ..PageRef::default() })
    }
}

fn entry(at: u64, state: u8) -> ChunkEntry {
    let (row, low, chain_writes, stats) = Default::default();
    ChunkEntry { origin: vec![at], low, extent: vec![1], last: vec![at], row, chain_writes, hash: [state; 32], stats }
}

#[test]
fn a_span_or_a_small_difference_reads_few_pages() {
    let shelf = Shelf::default();
    let map = shelf.updated(&Node::default(), (1..20_000).map(|at| (3 * at, Some(entry(3 * at, 0)))));
    let changed = shelf.updated(&map, [(9000, None)]);
    shelf.take_count();
    assert_eq!((scan::diff(&map, &changed, &shelf).count(), shelf.take_count()), (1, 4));
    let draft = Draft::new(Some(TensorEntry { map, ..TensorEntry::default() }), &SpillSpace::new(0));
    assert_eq!((draft.span(&shelf, &vec![7001], &vec![7010]).unwrap().count(), shelf.take_count()), (4, 4));
}

proptest! {
    #![proptest_config(crate::mutation::seeded(16))]
    #[test]
    fn a_tree_follows_a_map(runs in prop::collection::vec((0..12_000u64, 0..12_000u64, 1..40usize, 0..3u8), 1..6)) {
        let (shelf, mut root, mut model) = (Shelf::default(), Node::default(), BTreeMap::new());
        for (start, len, step, state) in runs {
            let updates = (start..start + len).step_by(step / 20 * step + 1).map(|at| (at, (state > 0).then(|| entry(at, state))));
            let mut expected = Vec::new();
            for (at, new) in updates.clone() {
                let old = match &new { Some(new) => model.insert(at, new.clone()), None => model.remove(&at) };
                expected.extend((old != new).then_some((old, new)));
            }
            let new = shelf.updated(&root, updates);
            prop_assert!(scan::diff(&root, &new, &shelf).collect::<Result<Vec<_>>>()? == expected);
            root = new;
            prop_assert!(scan::all(&root, &shelf)?.iter().eq(model.values()) && root.count() == model.len() as u64);
            prop_assert_eq!(shelf.depths(&root).len(), 1);
        }
    }

    #[test]
    fn a_span_has_the_entries_around_a_range(steps in prop::collection::vec((0..400u64, any::<bool>(), 0..400u64, 0..300u64), 1..150)) {
        let shelf = Shelf::default();
        let map = shelf.updated(&Node::default(), (1..300).map(|at| (3 * at, Some(entry(3 * at, 0)))));
        let mut model: BTreeSet<u64> = (1..300).map(|at| 3 * at).collect();
        let mut draft = Draft::new(Some(TensorEntry { map, ..TensorEntry::default() }), &SpillSpace::new(20_000));
        for (at, is_set, low, len) in steps {
            draft.changes.insert(vec![at], Change { before: None, after: is_set.then(|| Box::new(entry(at, 1))), base_bytes: 0 })?;
            if is_set { model.insert(at) } else { model.remove(&at) };
            let expected = Vec::from_iter(model.range(*model.range(..=low).next_back().unwrap_or(&0)..=low + len).copied());
            let found: Vec<u64> = draft.span(&shelf, &vec![low], &vec![low + len])?.map(|entry| entry.unwrap().origin[0]).collect();
            prop_assert!(found.ends_with(&expected));
        }
    }
}
