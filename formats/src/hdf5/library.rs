//! Calling the HDF Group's library, which is not safe for threads and reports errors on a stack.
//!
//! Calls go through [`h5!`], which takes the library's global lock and turns that stack into an [`Error`].

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::sync::Once;

use hdf5_metno_sys::h5::{H5dont_atexit, H5free_memory, H5open, herr_t};
use hdf5_metno_sys::h5e::{H5E_DEFAULT, H5E_direction_t, H5E_error2_t, H5Eset_auto2, H5Ewalk2};
use hdf5_metno_sys::h5i::{H5Idec_ref, hid_t};
use hdf5_metno_sys::h5s::{H5S_seloper_t, H5Screate_simple, H5Sget_simple_extent_dims, H5Sselect_hyperslab};
use ndlake_core::{Error, MAX_RANK, Region, Result};

/// The default of any property list.
pub(crate) const DEFAULT: hid_t = 0;

/// The maximum length that HDF5 reports for an axis that can grow without limit.
pub(crate) const UNLIMITED: u64 = u64::MAX;

/// Calls a function under the library's lock, and turns a negative result into its error. Each pointer
/// that is passed must be valid for what the function's documentation says it reads or writes.
macro_rules! h5 {
    ($call:expr) => {{
        let _lock = $crate::hdf5::library::lock();
        // SAFETY: the lock is held, the library checks identifiers, and the caller vouches for pointers.
        let result = unsafe { $call };
        if (result as i64) < 0 { Err($crate::hdf5::library::failure()) } else { Ok(result) }
    }};
}

/// [`h5!`] for a function that gives a new identifier.
macro_rules! h5_id {
    ($call:expr) => {
        $crate::hdf5::library::h5!($call).map($crate::hdf5::library::Id)
    };
}

pub(crate) use {h5, h5_id};

unsafe extern "C" {
    fn H5PLset_loading_state(mask: c_uint) -> herr_t;
}

/// Takes the library's global lock, which is reentrant. The first call also initialises the library, and only then do
/// its constants, such as `H5T_STD_U8LE`, have values.
pub(crate) fn lock() -> impl Sized {
    static START: Once = Once::new();
    let guard = hdf5_metno_sys::LOCK.lock();
    // SAFETY: the lock is held, and no pointer is read. No filter is ever loaded from a shared library.
    START.call_once(|| unsafe {
        H5dont_atexit();
        H5open();
        H5PLset_loading_state(0);
    });
    thread_local! {
        // SAFETY: the lock is held. Each thread has its own stack of errors, which by default is printed.
        static SILENCE: herr_t = unsafe { H5Eset_auto2(H5E_DEFAULT, None, std::ptr::null_mut()) };
    }
    SILENCE.try_with(|_| ()).ok();
    guard
}

/// The error that the last call left on the stack. The message names the outermost failure and its root cause.
pub(crate) fn failure() -> Error {
    unsafe extern "C" fn push_description(_: c_uint, error: *const H5E_error2_t, all: *mut c_void) -> herr_t {
        // SAFETY: the library passes a record whose description is null or a string, and our own list.
        unsafe { (*all.cast::<Vec<String>>()).push(text((*error).desc)) };
        0
    }
    let mut all = Vec::<String>::new();
    let _lock = lock();
    // SAFETY: the lock is held, and the list outlives the walk.
    unsafe { H5Ewalk2(H5E_DEFAULT, H5E_direction_t::H5E_WALK_DOWNWARD, Some(push_description), (&raw mut all).cast()) };

    if all.len() > 2 {
        all.drain(1..all.len() - 1);
    }
    Error::BadFile(format!("HDF5: {}", all.join(": ").replace("synchronously ", "").escape_debug()))
}

/// Copies a C string. A null pointer gives the empty string.
///
/// # Safety
/// `pointer` is null, or a string that ends in a zero.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller promises that a pointer that is not null leads to a string that ends in a zero.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

/// Copies a string that the library has allocated, and frees the original.
///
/// # Safety
/// `pointer` is null, or such a string, and the caller holds the library's [`lock`].
pub(crate) unsafe fn taken(pointer: *mut c_char) -> CString {
    // SAFETY: the caller promises null or a string of the library's allocator. It is copied before it is freed.
    unsafe {
        let owned = if pointer.is_null() { CString::default() } else { CStr::from_ptr(pointer).to_owned() };
        H5free_memory(pointer.cast());
        owned
    }
}

/// Calls `get` with a buffer and its size, and returns the string that `get` wrote there.
pub(crate) fn copied(get: impl FnOnce(*mut c_char, usize) -> Result<()>) -> Result<String> {
    let mut buffer = vec![0u8; 4097];
    get(buffer.as_mut_ptr().cast(), buffer.len() - 1)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}

pub(crate) fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Invalid(format!("HDF5 cannot hold the zero byte in {text:?}")))
}

/// An open file, object, type, dataspace or property list.
#[derive(Debug)]
pub(crate) struct Id(pub hid_t);

impl Drop for Id {
    fn drop(&mut self) {
        // A failure to close loses nothing: a writer has already flushed its file, and reported any error there.
        let _ = h5!(H5Idec_ref(self.0));
    }
}

impl Id {
    /// Creates a dataspace of a fixed shape.
    pub fn space(shape: &[u64]) -> Result<Id> {
        h5_id!(H5Screate_simple(shape.len() as i32, shape.as_ptr(), std::ptr::null()))
    }

    /// The shape of this dataspace.
    pub fn shape(&self) -> Result<Vec<u64>> {
        let mut shape = [0; MAX_RANK];
        let rank = h5!(H5Sget_simple_extent_dims(self.0, shape.as_mut_ptr(), std::ptr::null_mut()))?;
        Ok(shape[..rank as usize].to_vec())
    }

    /// Creates a dataspace that can grow up to `largest`.
    pub fn growing_space(shape: &[u64], largest: &[u64]) -> Result<Id> {
        assert_eq!(shape.len(), largest.len(), "the library reads as many items of both");
        h5_id!(H5Screate_simple(shape.len() as i32, shape.as_ptr(), largest.as_ptr()))
    }

    /// The shape up to which this dataspace can grow.
    pub fn largest_shape(&self) -> Result<Vec<u64>> {
        let mut largest = [0; MAX_RANK];
        let rank = h5!(H5Sget_simple_extent_dims(self.0, std::ptr::null_mut(), largest.as_mut_ptr()))?;
        Ok(largest[..rank as usize].to_vec())
    }

    /// Returns this dataspace with a region selected. The region must have the rank of the dataspace.
    pub fn selecting(self, Region { origin, extent }: &Region) -> Result<Id> {
        let set = H5S_seloper_t::H5S_SELECT_SET;
        let null = std::ptr::null();
        if self.shape()?.len() != origin.len() {
            ndlake_core::fail!(BadFile, "a dataset has changed its rank");
        } else if !origin.is_empty() {
            h5!(H5Sselect_hyperslab(self.0, set, origin.as_ptr(), null, extent.as_ptr(), null))?;
        }
        Ok(self)
    }
}
