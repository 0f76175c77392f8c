//! Reading the cells of a dataset. The HDF5 library decodes on one thread, so where ndlake knows every filter of a
//! dataset, the library only fetches the raw chunks, and ndlake decodes them in parallel.
//!
//! An *item* is one element of a dataset as the library lays it out in memory. A *part* is what becomes one tensor: the
//! whole item, or one field of a compound type. *Raw files* are HDF5's external storage: bare cells in other files. The
//! *reach* is the files that the import may read, and the library can open them only inside `Reach::within`.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};

use hdf5_metno_sys::h5::herr_t;
use hdf5_metno_sys::h5d::{
    H5D_layout_t, H5Dget_create_plist, H5Dget_space, H5Dget_type, H5Dopen2, H5Dread, H5Dread_chunk2,
};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::*;
use hdf5_metno_sys::h5t::{H5Tconvert, H5Tequal, H5Tget_size};
use hdf5_metno_sys::h5z::H5Zfilter_avail;
use ndlake_core::{Array, DType, DenseSource, Filter, MAX_RANK, Piece, Region, Result, Selection, fail};
use ndlake_runtime::parallel::in_pool;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::chunk_index::ChunkIndex;
use super::driver::Reach;
use super::library::{DEFAULT, Id, c_string, h5, h5_id, lock};
use super::types::{Item, Part};
use crate::source::record::{Stored, cut_inner};

unsafe extern "C" {
    fn H5Dget_chunk_storage_size(dataset: hid_t, origin: *const u64, size: *mut u64) -> herr_t;
}

/// Identifies a decoded chunk in the cache.
#[derive(PartialEq)]
struct ChunkKey {
    path: CString,
    field: String,
    origin: Vec<u64>,
}

/// What the datasets of a file share.
pub(super) struct OpenFile {
    /// Each open dataset has a cache, so only the last one stays open.
    last: Mutex<Option<(CString, Arc<Id>)>>,
    /// Decoded chunks that a read has used only partly, oldest first.
    unfinished: Mutex<VecDeque<(ChunkKey, Arc<Vec<u8>>)>>,
    cache_bytes: usize,
    /// The access properties with which datasets are opened.
    access: Id,
    /// Like `access`, but also names the folder of the raw files.
    raw_access: Id,
    pub root: Id,
    pub reach: Arc<Reach>,
}

impl OpenFile {
    /// `folder` is where the library looks for raw files, if the imported file is on disk.
    pub fn new(root: Id, reach: Arc<Reach>, folder: Option<&str>, memory_budget: usize) -> Result<Self> {
        let access = h5_id!(H5Pcreate(*H5P_CLS_DATASET_ACCESS))?;
        let cache_bytes = memory_budget / 8;
        let folder = c_string(folder.unwrap_or_default())?;
        h5!(H5Pset_chunk_cache(access.0, 10_007, cache_bytes, 1.0))?;
        let raw_access = h5_id!(H5Pcopy(access.0))?;
        h5!(H5Pset_efile_prefix(raw_access.0, folder.as_ptr()))?;
        Ok(OpenFile {
            last: Mutex::default(),
            unfinished: Mutex::default(),
            cache_bytes,
            access,
            raw_access,
            root,
            reach,
        })
    }

    /// Opens the dataset at `path`, or returns it if it was the last to be opened.
    ///
    /// The library opens the sources of a virtual dataset with no folder, and refuses one that is open with a folder.
    /// So only a dataset of raw files gets a folder, and threads hold the library's lock while they use either kind.
    pub fn dataset(&self, path: &CStr) -> Result<Arc<Id>> {
        let _lock = lock();
        let mut last = self.last.lock();
        if let Some((_, dataset)) = last.take().filter(|(open, _)| **open == *path) {
            return Ok(last.insert((path.to_owned(), dataset)).1.clone());
        }
        let open = |access: &Id| h5_id!(H5Dopen2(self.root.0, path.as_ptr(), access.0));
        let mut dataset = open(&self.access)?;
        let creation = h5_id!(H5Dget_create_plist(dataset.0))?;
        if h5!(H5Pget_external_count(creation.0))? > 0 {
            drop(dataset);
            dataset = open(&self.raw_access)?;
        }
        Ok(last.insert((path.to_owned(), Arc::new(dataset))).1.clone())
    }
}

/// How a dataset is cut and filtered.
#[derive(Clone, Default)]
pub(super) struct Storage {
    /// The chunk shape. Empty unless the dataset is chunked.
    pub chunks: Vec<u64>,
    /// The filters, in the order in which they were applied. Empty if the library is to undo them.
    filters: Vec<Filter>,
    /// Whether the dataset is chunked and `filters` lists all of its filters, so that ndlake can decode a raw chunk.
    is_known: bool,
    /// The number of a filter that neither ndlake nor the library can undo.
    pub unknown_filter: Option<i32>,
}

impl Storage {
    /// `is_flat` says that the items of the dataset have no pointers into the file.
    pub fn of(dataset: &Id, is_flat: bool) -> Result<Self> {
        let creation = h5_id!(H5Dget_create_plist(dataset.0))?;
        if h5!(H5Pget_layout(creation.0))? != H5D_layout_t::H5D_CHUNKED {
            return Ok(Storage::default());
        }
        let mut chunks = [0; MAX_RANK];
        let mut skips_edges = 0;
        let mut filters = Vec::new();
        let mut unknown_filter = None;
        let rank = h5!(H5Pget_chunk(creation.0, MAX_RANK as i32, chunks.as_mut_ptr()))? as usize;
        h5!(H5Pget_chunk_opts(creation.0, &mut skips_edges))?;
        for index in 0..h5!(H5Pget_nfilters(creation.0))? as u32 {
            let mut parameters = [0; 64];
            let mut count = 64;
            let flags = std::ptr::null_mut();
            let name = std::ptr::null_mut();
            let id =
                h5!(H5Pget_filter2(creation.0, index, flags, &mut count, parameters.as_mut_ptr(), 0, name, flags))?;
            filters.push(Filter::of_hdf5(id, &parameters[..count.min(64)]));
            let is_available = h5!(H5Zfilter_avail(id)).is_ok_and(|known| known > 0);
            if !is_available && unknown_filter.is_none() {
                unknown_filter = Some(id);
            }
        }

        let ours = filters.into_iter().collect::<Option<Vec<_>>>().filter(|_| is_flat && skips_edges == 0);
        Ok(Storage {
            chunks: chunks[..rank.min(MAX_RANK)].to_vec(),
            unknown_filter: unknown_filter.filter(|_| ours.is_none()),
            is_known: ours.is_some(),
            filters: ours.unwrap_or_default(),
        })
    }
}

/// One part of every item of a dataset.
pub(super) struct Dataset {
    pub file: Arc<OpenFile>,
    pub path: CString,
    /// The path of field names that leads to the part. Empty unless the dataset has a compound type.
    pub field: String,
    pub part: Part,
    pub storage: Storage,
    /// The shape of the dataset in the file.
    pub stored: Vec<u64>,
    /// The shape of the tensor: `stored`, extended along NetCDF's unlimited dimensions, and then the part's own axes.
    pub shape: Vec<u64>,
    /// Where the chunks lie in the file. It is built when the dataset is first linked.
    pub index: OnceLock<Result<Option<ChunkIndex>>>,
}

/// Copies the items that the regions `from` and `to` share, up to where `valid` ends. `source` and `target` hold the
/// items of the two regions in C order, and an item takes `size` bytes.
fn copy_overlap(source: &[u8], from: &Region, valid: &Region, target: &mut [u8], to: &Region, size: usize) {
    let Some(last) = from.origin.len().checked_sub(1) else { return target.copy_from_slice(source) };
    let origin: Vec<u64> = from.origin.iter().zip(&to.origin).map(|(a, b)| *a.max(b)).collect();
    let extent = (0..=last).map(|axis| valid.end(axis).min(to.end(axis)).saturating_sub(origin[axis])).collect();
    let mut point = origin.clone();
    let mut rows = Region { origin, extent };
    let run = std::mem::replace(&mut rows.extent[last], 1) as usize * size;
    let offset = |point: &[u64], of: &Region| {
        (0..=last).fold(0, |offset, axis| offset * of.extent[axis] + point[axis] - of.origin[axis]) as usize * size
    };
    for row in 0..if run == 0 { 0 } else { rows.volume() } {
        rows.point_at(row, &mut point);
        target[offset(&point, to)..][..run].copy_from_slice(&source[offset(&point, from)..][..run]);
    }
}

impl Dataset {
    /// Reads the region `wanted` through the library, into its place in `items`, which is laid out as the enclosing
    /// `region`.
    fn read_box(&self, dataset: &Id, wanted: &Region, region: &Region, items: &mut [u8]) -> Result<()> {
        let place = Region {
            origin: wanted.origin.iter().zip(&region.origin).map(|(at, low)| at - low).collect(),
            extent: wanted.extent.clone(),
        };
        if wanted.volume() > 0 {
            let memory = Id::space(&region.extent)?.selecting(&place)?;
            let stored = h5_id!(H5Dget_space(dataset.0))?.selecting(wanted)?;
            h5!(H5Dread(dataset.0, self.part.memory.0, memory.0, stored.0, DEFAULT, items.as_mut_ptr().cast()))?;
        }
        Ok(())
    }

    /// Fetches a raw chunk, undoes its filters, and converts its items to the part's type in memory.
    fn decode(&self, dataset: &Id, chunk: &Region) -> Result<Vec<u8>> {
        let kind = h5_id!(H5Dget_type(dataset.0))?;
        let count = chunk.volume() as usize;
        let memory = self.part.memory.0;
        let stored_bytes = h5!(H5Tget_size(kind.0))?.saturating_mul(count);
        let bytes = self.part.size()?.saturating_mul(count);
        if stored_bytes.max(bytes) > Filter::MAX_BYTES {
            fail!(Limit, "chunks of shape {:?} exceed the import limit of 4 GiB", chunk.extent);
        }

        let mut size = 0;
        let mut skipped = 0u32;
        // A chunk that was never written or cannot be found is left to the library, which fills it or reports the
        // error.
        if h5!(H5Dget_chunk_storage_size(dataset.0, chunk.origin.as_ptr(), &mut size)).is_err() || size == 0 {
            let mut items = vec![0; bytes];
            let inside = Region::of_chunk(&chunk.origin, &chunk.extent, &self.stored);
            self.read_box(dataset, &inside, chunk, &mut items)?;
            return Ok(items);
        }
        if size > 2 * stored_bytes as u64 + (1 << 16) {
            fail!(BadFile, "a chunk of {stored_bytes} bytes claims to take {size}");
        }

        let mut items = vec![0u8; size as usize];
        let mut room = size as usize;
        h5!(H5Dread_chunk2(
            dataset.0,
            DEFAULT,
            chunk.origin.as_ptr(),
            &mut skipped,
            items.as_mut_ptr().cast(),
            &mut room
        ))?;
        for (_, filter) in self.storage.filters.iter().enumerate().rev().filter(|(index, _)| skipped >> index & 1 == 0)
        {
            items = filter.undo(&items, stored_bytes + stored_bytes / 8 + 1024)?;
        }
        if items.len() != stored_bytes {
            fail!(BadFile, "the chunk {chunk} has {} bytes instead of {stored_bytes}", items.len());
        }

        if h5!(H5Tequal(kind.0, memory))? == 0 {
            let mut background = vec![0u8; bytes];
            items.resize(stored_bytes.max(bytes), 0);
            h5!(H5Tconvert(kind.0, memory, count, items.as_mut_ptr().cast(), background.as_mut_ptr().cast(), DEFAULT))?;
            items.truncate(bytes);
        }
        Ok(items)
    }

    /// Like [`Dataset::decode`], through the cache. `is_finished` says that this read uses all of the chunk, which is
    /// then not worth keeping.
    fn cached(&self, dataset: &Id, chunk: &Region, is_finished: bool) -> Result<Arc<Vec<u8>>> {
        let key = ChunkKey { path: self.path.clone(), field: self.field.clone(), origin: chunk.origin.clone() };
        if let Some((_, items)) = self.file.unfinished.lock().iter().rfind(|(known, _)| *known == key) {
            return Ok(items.clone());
        }
        let items = Arc::new(self.decode(dataset, chunk)?);
        if !is_finished {
            let mut cache = self.file.unfinished.lock();
            cache.retain(|(known, _)| known.path == key.path && known.field == key.field);
            let excess = cache.len().saturating_sub((self.file.cache_bytes / items.len().max(1)).min(256));
            cache.drain(..excess);
            cache.push_back((key, items.clone()));
        }
        Ok(items)
    }

    /// Fills `items` with those of `region`. Items beyond the stored shape get the fill value.
    fn read_items(&self, region: &Region, items: &mut [u8]) -> Result<()> {
        let is_left_to_library = self.storage.filters.is_empty() || self.storage.chunks.len() != self.stored.len();
        let _lock = if is_left_to_library { Some(lock()) } else { None };
        let dataset = self.file.dataset(&self.path)?;
        let size = self.part.size()?;
        let inside = Region::of_chunk(&region.origin, &region.extent, &self.stored);
        if inside != *region && matches!(self.part.item, Item::Fixed(_)) {
            let creation = h5_id!(H5Dget_create_plist(dataset.0))?;
            let mut fill = vec![0u8; size];
            // Without a fill value the items stay zero.
            let _ = h5!(H5Pget_fill_value(creation.0, self.part.memory.0, fill.as_mut_ptr().cast()));
            items.chunks_exact_mut(size).for_each(|item| item.copy_from_slice(&fill));
        }
        if is_left_to_library {
            return self.read_box(&dataset, &inside, region, items);
        }

        let wanted = Selection::of_region(&inside);
        let items = Mutex::new(items);
        let origins = Vec::from_iter(wanted.grid(&self.storage.chunks));
        let place = |origin: &Vec<u64>| {
            let chunk = Region { origin: origin.clone(), extent: self.storage.chunks.clone() };
            let own = Region::of_chunk(origin, &self.storage.chunks, &self.stored);
            let decoded = self.file.reach.within(|| self.cached(&dataset, &chunk, wanted.covers(&own)))?;
            copy_overlap(&decoded, &chunk, &own, &mut items.lock(), region, size);
            Ok(())
        };
        in_pool(|| origins.par_iter().try_for_each(place))
    }

    /// The cells of the items in `region`, and the length of each row if they are ragged.
    pub fn cells(&self, region: &Region) -> Result<(Vec<u8>, Vec<u64>)> {
        self.file.reach.within(|| self.part.read(region.volume(), |items| self.read_items(region, items)))
    }
}

impl DenseSource for Dataset {
    fn dtype(&self) -> DType {
        self.part.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let rank = self.stored.len();
        let items = Region { origin: region.origin[..rank].to_vec(), extent: region.extent[..rank].to_vec() };
        let (cells, _) = self.cells(&items)?;
        cut_inner(self.dtype(), cells, region, &self.part.inner)
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let Storage { chunks, filters, is_known, .. } = &self.storage;
        let is_plain = matches!(self.part.item, Item::Fixed(Stored::Number(..))) && self.shape == self.stored;
        if !is_plain || !(*is_known || chunks.is_empty()) || self.file.reach.blob.link().is_none() {
            return Ok(None);
        }
        let index = self.index.get_or_init(|| {
            let file = &self.file;
            // The cache has an eighth of the memory budget, so the index may take half.
            let room = 4 * self.file.cache_bytes;
            let _lock = lock();
            file.reach.within(|| ChunkIndex::of(&*file.dataset(&self.path)?, &self.part.memory, chunks, filters, room))
        });
        let index = index.as_ref().map_err(Clone::clone)?;
        index.as_ref().map(|index| index.pieces(&self.file.reach.blob, region)).transpose()
    }
}
