//! Finding the groups and datasets of a file, and the references in them that lead to other files.
//!
//! A "link" in this file is HDF5's: a named entry of a group, which is hard, soft or external.

use std::ffi::{CStr, CString, c_char, c_void};

use hdf5_metno_sys::h5::{H5_index_t, H5_iter_order_t, herr_t};
use hdf5_metno_sys::h5d::{H5D_layout_t, H5Dget_create_plist, H5Dopen2};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5l::{H5L_info2_t, H5L_type_t, H5Lget_val, H5Literate2};
use hdf5_metno_sys::h5o::{H5O_INFO_BASIC, H5O_info2_t, H5O_type_t, H5Oget_info3, H5Oopen};
use hdf5_metno_sys::h5p::*;
use ndlake_core::{Result, fail};

use super::driver::open_file;
use super::library::{DEFAULT, Id, c_string, copied, h5, h5_id};
use crate::source::input::Input;

const MAX_DEPTH: usize = 64;
const MAX_OBJECTS: usize = 1 << 20;
const ADVICE: &str = "the option to follow links reads it";

/// An object's file number and token, which are the same for every path that leads to the object.
pub(super) type Identity = (u64, [u8; 16]);

/// The identity of an open object, and whether it is a group, a dataset or a named type.
pub(super) fn describe(object: &Id) -> Result<(Identity, H5O_type_t)> {
    let mut info = std::mem::MaybeUninit::<H5O_info2_t>::zeroed();
    h5!(H5Oget_info3(object.0, info.as_mut_ptr(), H5O_INFO_BASIC))?;
    // SAFETY: the record was zeroed, and the call has filled in its basic fields.
    let info = unsafe { info.assume_init() };
    // SAFETY: a token is sixteen plain bytes.
    let token: [u8; 16] = unsafe { std::mem::transmute_copy(&info.token) };
    Ok(((info.fileno, token), info.type_))
}

/// A group or a dataset.
pub(super) struct Object {
    /// The path from the root, as the file spells it.
    pub path: CString,
    pub identity: Identity,
    pub is_group: bool,
}

/// The name in the lake of the object at `path`.
pub(super) fn name_of(path: &CStr) -> String {
    path.to_string_lossy().trim_matches('/').to_owned()
}

/// The name and kind of each link in a group, sorted by name. A user-defined kind counts as external.
fn links(group: &Id) -> Result<Vec<(CString, H5L_type_t)>> {
    unsafe extern "C" fn push_link(
        _: hid_t,
        name: *const c_char,
        info: *const H5L_info2_t,
        all: *mut c_void,
    ) -> herr_t {
        // SAFETY: the library passes a string, a record whose first field is a number, and our own list.
        unsafe {
            let known = [H5L_type_t::H5L_TYPE_HARD, H5L_type_t::H5L_TYPE_SOFT]
                .into_iter()
                .find(|&kind| kind as i32 == *info.cast::<i32>());
            (*all.cast::<Vec<(CString, H5L_type_t)>>())
                .push((CStr::from_ptr(name).to_owned(), known.unwrap_or(H5L_type_t::H5L_TYPE_EXTERNAL)));
        }
        0
    }
    let mut all = Vec::new();
    let by_name = H5_index_t::H5_INDEX_NAME;
    let ascending = H5_iter_order_t::H5_ITER_INC;
    h5!(H5Literate2(group.0, by_name, ascending, std::ptr::null_mut(), Some(push_link), (&raw mut all).cast()))?;
    Ok(all)
}

/// The path that a soft link names, or the file that an external one does.
fn target(group: &Id, name: &CStr, is_external: bool) -> Result<String> {
    let mut value = vec![0u8; 4097];
    h5!(H5Lget_val(group.0, name.as_ptr(), value.as_mut_ptr().cast(), value.len() - 1, DEFAULT))?;
    Ok(CStr::from_bytes_until_nul(&value[is_external.into()..]).unwrap_or_default().to_string_lossy().into_owned())
}

/// Collects every object under each of its names.
pub(super) struct Walk<'a> {
    pub follows_links: bool,
    pub input: &'a mut Input,
    pub found: Vec<Object>,
    /// The groups that contain the object being visited, outermost first.
    pub ancestors: Vec<Identity>,
}

impl Walk<'_> {
    /// Collects `object` and everything below it. A soft or external link that cannot be followed is reported as
    /// skipped.
    pub fn visit(&mut self, object: &Id, path: CString) -> Result<()> {
        let (identity, kind) = describe(object)?;
        if self.ancestors.contains(&identity) {
            self.input.warnings.push(format!("skipped {:?}: it links to a group around it", name_of(&path)));
            return Ok(());
        }
        if self.ancestors.len() > MAX_DEPTH || self.found.len() > MAX_OBJECTS {
            fail!(Limit, "groups may be nested {MAX_DEPTH} deep, and have {MAX_OBJECTS} members in all");
        }
        if kind == H5O_type_t::H5O_TYPE_NAMED_DATATYPE {
            return Ok(());
        }

        let is_group = kind == H5O_type_t::H5O_TYPE_GROUP;
        let prefix = path.to_bytes().strip_suffix(b"/").unwrap_or(path.to_bytes()).to_vec();
        self.found.push(Object { path, identity, is_group });
        self.ancestors.push(identity);

        let members = if is_group { links(object)? } else { Vec::new() };
        for (name, link) in members {
            let path = CString::new([&prefix, &b"/"[..], name.to_bytes()].concat()).unwrap_or_default();
            let is_external = link == H5L_type_t::H5L_TYPE_EXTERNAL;
            match h5_id!(H5Oopen(object.0, name.as_ptr(), DEFAULT)) {
                Ok(child) => self.visit(&child, path)?,
                Err(error) if link == H5L_type_t::H5L_TYPE_HARD => {
                    return Err(error.about(name_of(&path).escape_debug()));
                }
                Err(_) => {
                    let target = target(object, &name, is_external)?;
                    let reason = match (is_external, self.follows_links) {
                        (true, false) => format!("another file; {ADVICE}"),
                        (false, false) => "which is not in this file".to_owned(),
                        (_, true) => "which cannot be opened".to_owned(),
                    };
                    if is_external && !self.follows_links {
                        self.input.settings.insert(ndlake_core::Setting::FollowLinks);
                    }
                    self.input.skip_because(&name_of(&path), format_args!("it links to {target:?}, {reason}"));
                }
            }
        }
        self.ancestors.pop();
        Ok(())
    }
}

/// Which other files may be read.
#[derive(Clone, Copy)]
pub(super) struct Allowed {
    /// Other HDF5 files, as the sources of a virtual dataset.
    pub hdf5: bool,
    /// Files of raw cells, which the library opens by itself and only on disk.
    pub raw: bool,
}

/// The reason why a dataset's cells cannot be read, if they lie in a file that is missing or not allowed. The library
/// would silently give fill values for a missing source. `depth` counts the virtual datasets that led to this one.
pub(super) fn out_of_reach(file: &Id, dataset: &Id, allowed: Allowed, depth: usize) -> Result<Option<String>> {
    let creation = h5_id!(H5Dget_create_plist(dataset.0))?;
    if h5!(H5Pget_external_count(creation.0))? > 0 && !allowed.raw {
        let offset = std::ptr::null_mut();
        let len = std::ptr::null_mut();
        let name = copied(|name, size| h5!(H5Pget_external(creation.0, 0, size, name, offset, len)).map(drop))?;
        return Ok(Some(format!("its cells are in {name:?}, another file; {ADVICE} from a disk")));
    }

    let mut count = 0;
    if h5!(H5Pget_layout(creation.0))? == H5D_layout_t::H5D_VIRTUAL {
        h5!(H5Pget_virtual_count(creation.0, &mut count))?;
    }
    for index in 0..count {
        let other = copied(|name, size| h5!(H5Pget_virtual_filename(creation.0, index, name, size)).map(drop))?;
        let source = copied(|name, size| h5!(H5Pget_virtual_dsetname(creation.0, index, name, size)).map(drop))?;
        // A name with `%b` is a pattern that stands for whichever sources exist, so none of them can be missing.
        let is_pattern = other.contains("%b") || source.contains("%b");
        if (other != "." || is_pattern) && !allowed.hdf5 {
            return Ok(Some(format!("its cells are in {source:?} of the file {other:?}; {ADVICE}")));
        } else if is_pattern {
            continue;
        }

        let other = other.replace("%%", "%");
        let path = c_string(&source.replace("%%", "%"))?;
        let beside = || open_file(other.rsplit('/').next().unwrap_or_default());
        let opened = (other != ".").then(|| open_file(&other).or_else(|_| beside())).transpose();
        let found =
            opened.and_then(|own| Ok((h5_id!(H5Dopen2(own.as_ref().unwrap_or(file).0, path.as_ptr(), DEFAULT))?, own)));
        let reason = match found {
            Ok((source, own)) if depth < 4 => out_of_reach(own.as_ref().unwrap_or(file), &source, allowed, depth + 1)?,
            _ => Some(format!("its source {source:?} in the file {other:?} cannot be opened")),
        };
        if reason.is_some() {
            return Ok(reason);
        }
    }
    Ok(None)
}
