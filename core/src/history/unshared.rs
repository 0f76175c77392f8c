//! Finding exactly the pages and entries of one tree that another lacks. It reads only the pages on the paths to them.
//!
//! The tree that is walked is the *own* one, and the one that it is compared with is the *near* one. Whatever is found
//! is also looked up in some *far* trees, which may differ from the own one by far more.

use ndlake_array::Result;

use super::tree::{Item, Node, PageRef, Pages, check_depth, load};

/// Something that the own tree has and the near one lacks.
pub(crate) enum Unshared<'a, T> {
    /// A page, and how many of the far trees have it.
    Page(PageRef, usize),
    /// An entry, and the entries that the other trees have under its key.
    Entry { own: &'a T, near: Option<&'a T>, far: Vec<Option<&'a T>> },
}

/// The trees with which a tree is compared.
pub(crate) struct Others<'a, T: Item> {
    pub pages: &'a dyn Pages<T>,
    pub near: &'a Node<T>,
    pub far: Vec<&'a Node<T>>,
}

type Visit<'a, T> = &'a mut dyn FnMut(Unshared<'_, T>) -> Result<()>;

impl<T: Item> Others<'_, T> {
    /// Gives `visit` all that is below the root `own` and not in the near tree. The entries come in key order.
    pub fn unshared(&self, own: &Node<T>, visit: Visit<'_, T>) -> Result<()> {
        self.walk(own, 0, visit)
    }

    fn walk(&self, own: &Node<T>, depth: usize, visit: Visit<'_, T>) -> Result<()> {
        check_depth(depth)?;
        if own.pages.is_empty() {
            return self.visit_entries(&own.entries, visit);
        }

        let is_shared = self.near.has_pages(self.pages, &Vec::from_iter(&own.pages))?;
        let unshared = own.pages.iter().zip(is_shared).filter_map(|(child, is_shared)| (!is_shared).then_some(child));
        let unshared = Vec::from_iter(unshared);
        let in_far = self.far.iter().map(|far| far.has_pages(self.pages, &unshared)).collect::<Result<Vec<_>>>()?;
        for (index, child) in unshared.iter().enumerate() {
            visit(Unshared::Page(child.page, in_far.iter().filter(|found| found[index]).count()))?;
        }

        for batch in unshared.chunks(self.pages.at_once()) {
            for node in load(self.pages, &Vec::from_iter(batch.iter().map(|child| child.page)))? {
                self.walk(&node, depth + 1, visit)?;
            }
        }
        Ok(())
    }

    fn visit_entries(&self, entries: &[T], visit: Visit<'_, T>) -> Result<()> {
        let near = self.near.get_many(self.pages, &Vec::from_iter(entries.iter().map(T::key)))?;
        let differing = Vec::from_iter(entries.iter().zip(&near).filter(|(own, near)| near.as_ref() != Some(own)));
        let keys = Vec::from_iter(differing.iter().map(|(own, _)| own.key()));
        let far = self.far.iter().map(|far| far.get_many(self.pages, &keys)).collect::<Result<Vec<_>>>()?;
        for (index, (own, near)) in differing.into_iter().enumerate() {
            let far = far.iter().map(|found| found[index].as_ref()).collect();
            visit(Unshared::Entry { own, near: near.as_ref(), far })?;
        }
        Ok(())
    }
}
