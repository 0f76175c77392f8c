//! The *parts* of a version are its pages and its rows, each at its place: under a tensor's name, and a row also under
//! its key. This finds the parts of one version that another lacks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ndlake_array::Result;

use crate::attributes::Attributes;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::ids::TensorId;
use crate::history::tree::{self, Node, PageRef};
use crate::history::unshared::{Others, Unshared};
use ndlake_runtime::interrupt::check_interrupt;

/// Names a chunk across versions: its tensor id, and the origin under which its rows are stored. That origin stays
/// the same if the chunk moves.
pub(super) type ChunkKey = (TensorId, Vec<u64>);

/// Sorts the rows by their chunks.
pub(super) type RowKey = (ChunkKey, RowId);

/// The key of the row of an entry, as a page of the tensor has it.
pub(super) fn row_key(tensor: &TensorEntry, entry: &ChunkEntry) -> RowKey {
    ((tensor.tensor_id, entry.row_origin().clone()), entry.row)
}

/// What it takes to decode the rows of each tensor, under the origins that they are stored with.
#[derive(Default)]
pub(super) struct Specs {
    pub by_id: HashMap<TensorId, TensorSpec>,
}

impl Specs {
    /// Adds the tensor's spec, unless there is one for its id already. Returns the spec.
    pub fn add(&mut self, tensor: &TensorEntry) -> Result<&TensorSpec> {
        Ok(match self.by_id.entry(tensor.tensor_id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                unknown.insert(TensorSpec { attributes: Attributes::new(), offset: Vec::new(), ..tensor.spec()? })
            }
        })
    }
}

pub(super) enum Part<'a> {
    CatalogPage(PageRef),
    MapPage(PageRef),
    Row(&'a TensorEntry, &'a ChunkEntry),
}

/// A callback for each part, with the number of far versions that have it.
type Visit<'a> = &'a mut dyn FnMut(Part<'_>, usize) -> Result<()>;

/// The versions with which one is compared, by their catalogs.
pub(super) struct Comparison<'a> {
    pub table: &'a DeltaTable,
    /// Only the parts that this one lacks are visited. `None` is the empty lake.
    pub near: Option<PageRef>,
    /// Those parts are looked up in these.
    pub far: &'a [PageRef],
    /// Only the chunk maps of the tensors whose names pass this are walked.
    pub includes: &'a dyn Fn(&str) -> bool,
}

impl Comparison<'_> {
    /// Visits the parts of the version with the catalog `own`, other than that root page itself.
    pub fn walk(&self, own: PageRef, visit: Visit<'_>) -> Result<()> {
        check_interrupt()?;
        let table = self.table;
        let own = tree::load_one::<TensorEntry>(table, Some(own))?;
        let near = tree::load_one(table, self.near)?;
        let far = tree::load(table, self.far)?;
        let others = Others { pages: table, near: &near, far: far.iter().map(|root| &**root).collect() };
        others.unshared(&own, &mut |found| match found {
            Unshared::Page(page, in_far) => visit(Part::CatalogPage(page), in_far),
            Unshared::Entry { own, near, far } if (self.includes)(&own.name) => self
                .walk_map(own, near, &far, visit)
                .map_err(|error| error.about(format_args!("tensor {:?}", own.name))),
            Unshared::Entry { .. } => Ok(()),
        })
    }

    fn walk_map(
        &self,
        tensor: &TensorEntry,
        near: Option<&TensorEntry>,
        far: &[Option<&TensorEntry>],
        visit: Visit<'_>,
    ) -> Result<()> {
        let empty = Node::default();
        let near = near.map_or(&empty, |near| &near.map);
        let others = Others { pages: self.table, near, far: far.iter().flatten().map(|far| &far.map).collect() };
        others.unshared(&tensor.map, &mut |found| match found {
            Unshared::Page(page, in_far) => visit(Part::MapPage(page), in_far),
            Unshared::Entry { own, near, .. } if near.is_some_and(|near| near.row == own.row) => Ok(()),
            Unshared::Entry { own, far, .. } => {
                visit(Part::Row(tensor, own), far.iter().flatten().filter(|far| far.row == own.row).count())
            }
        })
    }
}
