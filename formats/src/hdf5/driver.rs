//! A virtual file driver through which the HDF5 library reads a [`Blob`], and decoders for the filters that the library
//! lacks.
//!
//! Every HDF5 file that the library opens goes through the driver, so an HDF5 external link leads nowhere unless the
//! user has asked to follow links.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use hashlink::LruCache;
use hdf5_metno_sys::h5::{H5allocate_memory, H5free_memory, haddr_t, herr_t};
use hdf5_metno_sys::h5f::{H5F_ACC_RDONLY, H5Fopen};
use hdf5_metno_sys::h5fd::H5FDregister;
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::{H5P_CLS_FILE_ACCESS, H5Pcreate, H5Pset_driver};
use hdf5_metno_sys::h5z::{H5Z_FLAG_REVERSE, H5Z_class2_t, H5Z_func_t, H5Zregister};
use ndlake_core::{Files, Filter, Result};

use super::heap;
use super::library::{Id, c_string, h5, h5_id, text};
use crate::source::blob::{Blob, LINK_BLOCK};
use crate::source::input::guarded;

/// The name under which the library knows the imported file. The library looks for the targets of HDF5 external links
/// in the same folder.
pub(super) const ROOT: &str = "/.ndlake/.input";

/// The files that one import may read.
pub(super) struct Reach {
    /// The imported file.
    pub blob: Blob,
    /// The folder of the imported file, if external links are to be followed.
    pub folder: Option<Files>,
}

thread_local! {
    /// The files that the driver may open on this thread. The library passes its `open` callback only a name.
    static CURRENT: RefCell<Option<Arc<Reach>>> = const { RefCell::new(None) };
}

impl Reach {
    /// Runs `work`, and lets the library open and read these files on this thread meanwhile.
    pub fn within<T>(self: &Arc<Self>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = CURRENT.replace(Some(self.clone()));
        let result = guarded(&self.blob, |_| work());
        CURRENT.set(outer);
        result
    }

    /// The file that the library asks for by `name`, if it exists and may be read.
    fn find(&self, name: &str) -> Option<Blob> {
        if name == ROOT {
            return Some(self.blob.clone());
        }
        let folder = self.folder.as_ref()?;
        let path = name.strip_prefix("/.ndlake/").unwrap_or(name);
        Some(Blob::stored(folder, path, folder.stamp(path).ok()?).sharing_failures_with(&self.blob))
    }
}

/// Opens [`ROOT`] or a file that it refers to. Must be called inside [`Reach::within`].
pub(super) fn open_file(name: &str) -> Result<Id> {
    static DRIVER: OnceLock<Result<hid_t>> = OnceLock::new();
    let _lock = super::library::lock();
    let name = c_string(name)?;
    let driver = DRIVER.get_or_init(register).clone()?;
    let access = h5_id!(H5Pcreate(*H5P_CLS_FILE_ACCESS))?;
    h5!(H5Pset_driver(access.0, driver, null()))?;
    h5_id!(H5Fopen(name.as_ptr(), H5F_ACC_RDONLY, access.0))
}

/// The driver's state for one open file.
#[repr(C)]
struct File {
    /// Room for `H5FD_t`, which the library fills in.
    public: [u64; 16],
    /// The address of the import's [`Reach`], and the file's name. By these the library tells if two files are one.
    identity: (usize, String),
    blob: Blob,
    /// Recently read blocks, by offset. The library reads metadata in many small pieces, which on an object store must
    /// not cost a request each.
    blocks: LruCache<u64, Bytes>,
    end_of_addresses: haddr_t,
    /// The bytes that a length takes in this file, once its superblock has been read.
    length_size: Option<usize>,
}

/// `H5FD_class_t` of HDF5 2, whose binding in hdf5-metno-sys lacks fields. Callbacks that we leave out are 0.
#[repr(C)]
struct Class {
    version: c_uint,
    value: c_int,
    name: *const c_char,
    max_address: haddr_t,
    close_degree: c_int,
    superblock_and_properties: [usize; 11],
    open: extern "C" fn(*const c_char, c_uint, hid_t, haddr_t) -> Option<Box<File>>,
    close: extern "C" fn(Box<File>) -> herr_t,
    compare: extern "C" fn(&File, &File) -> c_int,
    query: extern "C" fn(Option<&File>, &mut c_ulong) -> herr_t,
    allocation: [usize; 3],
    get_end_of_addresses: extern "C" fn(&File, c_int) -> haddr_t,
    set_end_of_addresses: extern "C" fn(&mut File, c_int, haddr_t) -> herr_t,
    get_end_of_file: extern "C" fn(&File, c_int) -> haddr_t,
    get_handle: usize,
    read: extern "C" fn(&mut File, c_int, hid_t, haddr_t, usize, *mut u8) -> herr_t,
    write: extern "C" fn(&File, c_int, hid_t, haddr_t, usize, *const u8) -> herr_t,
    vectors_and_locks: [usize; 10],
    free_list_map: [c_int; 7],
}

extern "C" fn open(name: *const c_char, _: c_uint, _: hid_t, _: haddr_t) -> Option<Box<File>> {
    // SAFETY: the library passes a name that ends in a zero.
    let name = unsafe { text(name) };
    let reach = CURRENT.with_borrow(Clone::clone)?;
    let blob = reach.find(&name)?;
    let blocks = LruCache::new(64);
    Some(Box::new(File {
        public: [0; 16],
        identity: (Arc::as_ptr(&reach) as usize, name),
        blob,
        blocks,
        end_of_addresses: 0,
        length_size: None,
    }))
}

extern "C" fn close(_: Box<File>) -> herr_t {
    0
}

extern "C" fn compare(a: &File, b: &File) -> c_int {
    a.identity.cmp(&b.identity) as c_int
}

extern "C" fn query(_: Option<&File>, flags: &mut c_ulong) -> herr_t {
    const SIEVES_DATA: c_ulong = 8;
    *flags = SIEVES_DATA;
    0
}

extern "C" fn get_end_of_addresses(file: &File, _: c_int) -> haddr_t {
    file.end_of_addresses
}

extern "C" fn set_end_of_addresses(file: &mut File, _: c_int, end: haddr_t) -> herr_t {
    file.end_of_addresses = end;
    0
}

extern "C" fn get_end_of_file(file: &File, _: c_int) -> haddr_t {
    file.blob.len
}

impl File {
    /// Reads through the block cache, unless the range is empty or crosses the end of a block.
    fn read(&mut self, start: u64, len: u64) -> Result<Bytes> {
        // If the import only links to the cells, it reads just the metadata, so smaller blocks will do.
        let size = if self.blob.link().is_some() { LINK_BLOCK } else { 256 << 10 };
        let first = start - start % size;
        if len == 0 || start + len > first + size {
            return self.blob.read(start.min(self.blob.len), len);
        }

        let block = match self.blocks.remove(&first) {
            Some(block) => block,
            None => self.blob.read(first, size.min(self.blob.len - first))?,
        };
        self.blocks.insert(first, block.clone());
        Ok(block.slice((start - first) as usize..(start - first + len) as usize))
    }

    /// Like [`File::read`], but refuses a corrupt global heap, which would hang the library.
    fn read_checked(&mut self, start: u64, len: u64) -> Result<Bytes> {
        let bytes = self.read(start, len)?;
        match self.length_size {
            None => self.length_size = heap::length_size(&bytes),
            Some(length_size) => {
                let blob = self.blob.clone();
                heap::check(&bytes, blob.len.saturating_sub(start), length_size, |offset, len| {
                    self.read(start + offset, len)
                })
                .inspect_err(|error| blob.note_failure(error))?;
            }
        }
        Ok(bytes)
    }
}

/// Pads a read past the end of the file with zeros, as the library expects. If a read fails, the library learns only
/// that it failed, and the blob keeps the cause.
extern "C" fn read(file: &mut File, _: c_int, _: hid_t, start: haddr_t, size: usize, out: *mut u8) -> herr_t {
    let available = file.blob.len.saturating_sub(start).min(size as u64);
    let Ok(bytes) = file.read_checked(start, available) else { return -1 };
    let len = bytes.len().min(size);
    // SAFETY: `out` has room for `size` bytes, and no more are written.
    unsafe {
        out.copy_from_nonoverlapping(bytes.as_ptr(), len);
        out.add(len).write_bytes(0, size - len);
    }
    0
}

extern "C" fn write(_: &File, _: c_int, _: hid_t, _: haddr_t, _: usize, _: *const u8) -> herr_t {
    -1
}

/// Decodes the chunk in `buffer` with the filter `Filter::HDF5_PLUGINS[INDEX]`, and replaces the buffer with the
/// result. Returns the decoded size, or 0 on failure.
unsafe extern "C" fn undo_filter<const INDEX: usize>(
    flags: c_uint,
    count: usize,
    parameters: *const c_uint,
    size: usize,
    capacity: *mut usize,
    buffer: *mut *mut c_void,
) -> usize {
    // SAFETY: the library passes `count` parameters, and a buffer of `size` bytes from its own allocator.
    // The replacement comes from that allocator too, and `bytes` is not used after the old buffer is freed.
    unsafe {
        let parameters = if count == 0 { &[] } else { std::slice::from_raw_parts(parameters, count) };
        let bytes = std::slice::from_raw_parts((*buffer).cast::<u8>(), size);
        let filter = Filter::of_hdf5(Filter::HDF5_PLUGINS[INDEX], parameters).filter(|_| flags & H5Z_FLAG_REVERSE != 0);
        let undone = catch_unwind(AssertUnwindSafe(|| filter?.undo(bytes, Filter::MAX_BYTES).ok())).ok().flatten();
        let Some(undone) = undone else { return 0 };
        let copy = H5allocate_memory(undone.len(), Default::default());
        if copy.is_null() {
            return 0;
        }
        copy.cast::<u8>().copy_from_nonoverlapping(undone.as_ptr(), undone.len());
        H5free_memory(buffer.replace(copy));
        *capacity = undone.len();
        undone.len()
    }
}

/// Registers the filters and the driver with the library, and returns the driver's identifier.
fn register() -> Result<hid_t> {
    macro_rules! each {
        ($($index:literal)*) => { [$(Some(undo_filter::<$index>)),*] };
    }
    let functions: [H5Z_func_t; Filter::HDF5_PLUGINS.len()] = each!(0 1 2 3 4 5 6 7 8);
    for (id, filter) in Filter::HDF5_PLUGINS.into_iter().zip(functions) {
        let name = c"ndlake".as_ptr();
        let class = H5Z_class2_t {
            version: 1,
            id,
            encoder_present: 0,
            decoder_present: 1,
            name,
            can_apply: None,
            set_local: None,
            filter,
        };
        h5!(H5Zregister((&raw const class).cast()))?;
    }
    let class = Class {
        version: 1,
        value: 511,
        name: c"ndlake".as_ptr(),
        max_address: i64::MAX as haddr_t,
        close_degree: 1,
        superblock_and_properties: [0; 11],
        open,
        close,
        compare,
        query,
        allocation: [0; 3],
        get_end_of_addresses,
        set_end_of_addresses,
        get_end_of_file,
        get_handle: 0,
        read,
        write,
        vectors_and_locks: [0; 10],
        free_list_map: [0; 7],
    };
    h5!(H5FDregister((&raw const class).cast()))
}
