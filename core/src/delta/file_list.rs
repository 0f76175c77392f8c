//! A list of live files that is cheap to copy, change and search, since every commit does all three.
//!
//! A *live* file is one that the Delta log has added and not removed. Its *bounds* are the least and the greatest value
//! of each key column among its rows. The list is cut into *segments*. Copies share them, and a search by key skips
//! those whose bounds do not match.

use std::sync::Arc;

use super::live_file::{KeyBounds, LiveFile};
use crate::chunk::wire::checksum;

const SEGMENT_FILES: usize = 128;

/// A set of decoded paths, each with its digest, and sorted by that.
pub(crate) struct Paths<'a>(Vec<(u64, &'a str)>);

impl<'a> FromIterator<&'a str> for Paths<'a> {
    fn from_iter<I: IntoIterator<Item = &'a str>>(paths: I) -> Self {
        let mut paths: Vec<_> = paths.into_iter().map(|path| (checksum(path.as_bytes()), path)).collect();
        paths.sort_unstable();
        Paths(paths)
    }
}

impl Paths<'_> {
    fn has(&self, entry: &Entry) -> bool {
        self.0
            .binary_search_by(|&(digest, path)| digest.cmp(&entry.digest).then_with(|| path.cmp(&*entry.file.path)))
            .is_ok()
    }
}

#[derive(Debug, Clone)]
struct Entry {
    /// The digest of the file's path, which tells most files apart without reading the path.
    digest: u64,
    file: Arc<LiveFile>,
}

#[derive(Debug, Clone)]
struct Segment {
    files: Vec<Entry>,
    /// Covers the keys of every file that the segment has ever held. Removing a file does not shrink it.
    bounds: KeyBounds,
}

/// Files in the order in which they were added. Copies share the segments that neither has changed.
#[derive(Debug, Clone, Default)]
pub(crate) struct FileList(Vec<Arc<Segment>>);

impl FileList {
    pub fn push(&mut self, file: Arc<LiveFile>) {
        let bounds = file.bounds;
        let entry = Entry { digest: checksum(file.path.as_bytes()), file };
        match self.0.last_mut().filter(|last| last.files.len() < SEGMENT_FILES).map(Arc::make_mut) {
            Some(last) => {
                last.files.push(entry);
                last.bounds = last.bounds.hull(&bounds);
            }
            None => self.0.push(Arc::new(Segment { files: vec![entry], bounds })),
        }
    }

    pub fn append(&mut self, other: FileList) {
        self.0.extend(other.0);
    }

    pub fn remove(&mut self, paths: &Paths<'_>) {
        self.0.retain_mut(|segment| {
            if segment.files.iter().any(|entry| paths.has(entry)) {
                Arc::make_mut(segment).files.retain(|entry| !paths.has(entry));
            }
            !segment.files.is_empty()
        });
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|segment| segment.files.len()).sum()
    }

    /// The files that have one of `paths`.
    pub fn named(&self, paths: &Paths<'_>) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.0.iter().flat_map(|segment| &segment.files).filter(|entry| paths.has(entry)).map(|entry| &entry.file)
    }

    /// The files whose bounds pass `wanted`. If `wanted` passes some bounds, it must also pass all wider ones.
    pub fn within(&self, wanted: impl Fn(&KeyBounds) -> bool + Copy) -> impl Iterator<Item = &Arc<LiveFile>> {
        let segments = self.0.iter().filter(move |segment| wanted(&segment.bounds));
        segments.flat_map(|segment| &segment.files).map(|entry| &entry.file).filter(move |file| wanted(&file.bounds))
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::mutation::seeded(8))]
    #[test]
    fn it_follows_a_plain_list_and_leaves_its_copies_alone(removals in proptest::collection::vec(0..1000i64, 0..600)) {
        use super::live_file::{FileKind, Tail};
        let numbers = |list: &FileList| list.within(|_| true).map(|file| file.bounds.0[2].0).collect::<Vec<_>>();
        let (mut list, mut model) = (FileList::default(), Vec::new());
        for (number, gone) in (0..).zip(removals) {
            let before = (list.clone(), model.clone());
            let bounds = KeyBounds([(number, number); 4]);
            list.push(LiveFile::new(&number.to_string(), FileKind::Ftsf, 1, 1, bounds, &Tail::new(0, &[0]))?);
            model.push(number);
            let path = gone.to_string();
            let paths = Paths::from_iter([&*path]);
            let found = (list.named(&paths).count(), list.within(|bounds| bounds.admits(crate::delta::live_file::KeyValues { slot: Some(gone), ..Default::default() })).count());
            assert_eq!(found, if model.contains(&gone) { (1, 1) } else { (0, 0) });
            list.remove(&paths);
            model.retain(|&number| number != gone);
            assert_eq!((numbers(&list), list.len()), (model.clone(), model.len()));
            assert_eq!(numbers(&before.0), before.1);
        }
    }
}
