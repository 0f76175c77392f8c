//! The attributes of a group or dataset.

use std::ffi::{CStr, CString, c_char, c_void};

use hdf5_metno_sys::h5::{H5_index_t, H5_iter_order_t, herr_t};
use hdf5_metno_sys::h5a::{H5A_info_t, H5Aexists, H5Aget_space, H5Aget_type, H5Aiterate2, H5Aopen, H5Aread};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5r::{H5R_type_t, H5Rdereference2};
use hdf5_metno_sys::h5s::{H5S_class_t, H5Sget_simple_extent_type};
use hdf5_metno_sys::h5t::{H5T_STD_REF_OBJ, H5Tvlen_create};
use ndlake_core::{Attributes, DType, Region, Result, TypedAttribute};

use super::library::{DEFAULT, Id, h5, h5_id};
use super::types::{Item, Part, parts};
use crate::source::input::Input;
use crate::source::record::Stored;

/// They tie datasets to their dimensions.
const REFERENCES: [&CStr; 2] = [c"DIMENSION_LIST", c"REFERENCE_LIST"];

pub(super) fn has(object: &Id, name: &CStr) -> Result<bool> {
    h5!(H5Aexists(object.0, name.as_ptr())).map(|exists| exists > 0)
}

fn names(object: &Id) -> Result<Vec<CString>> {
    unsafe extern "C" fn note(_: hid_t, name: *const c_char, _: *const H5A_info_t, all: *mut c_void) -> herr_t {
        // SAFETY: the library passes a string, and our own list.
        unsafe { (*all.cast::<Vec<CString>>()).push(CStr::from_ptr(name).to_owned()) };
        0
    }
    let mut all = Vec::new();
    let by_name = H5_index_t::H5_INDEX_NAME;
    let any = H5_iter_order_t::H5_ITER_NATIVE;
    h5!(H5Aiterate2(object.0, by_name, any, std::ptr::null_mut(), Some(note), (&raw mut all).cast())).map(|_| all)
}

/// Its cells, its shape, and the length of each row if it is ragged.
fn read(attribute: &Id, part: &Part) -> Result<(Vec<u8>, Vec<u64>, Vec<u64>)> {
    let space = h5_id!(H5Aget_space(attribute.0))?;
    if h5!(H5Sget_simple_extent_type(space.0))? == H5S_class_t::H5S_NULL {
        return Ok(if part.dtype().is_text() {
            (part.dtype().join_texts([""])?, vec![], vec![])
        } else {
            (vec![], vec![0], vec![])
        });
    }
    let shape = space.shape()?;
    let fill = |items: &mut [u8]| h5!(H5Aread(attribute.0, part.memory.0, items.as_mut_ptr().cast())).map(drop);
    let (cells, lengths) = part.read(Region::whole(&shape).volume(), fill)?;
    Ok((cells, [&shape[..], &part.inner].concat(), lengths))
}

/// A field of a record becomes `NAME.FIELD`. What cannot be kept is a warning about `owner`.
pub(super) fn all(object: &Id, owner: &str, is_netcdf: bool, input: &mut Input) -> Result<Attributes> {
    let mut attributes = Attributes::new();
    for name in names(object)?.into_iter().filter(|name| !REFERENCES.contains(&&**name)) {
        let attribute = h5_id!(H5Aopen(object.0, name.as_ptr(), DEFAULT))?;
        for (path, part) in parts(&h5_id!(H5Aget_type(attribute.0))?, is_netcdf)? {
            let key = format!(
                "{}{}{}",
                name.to_string_lossy(),
                if path.is_empty() { "" } else { "." },
                path.replace('/', ".")
            );
            let part = match part {
                Ok(Part { item: Item::Ragged(_), .. }) => Err("ragged rows"),
                part => part,
            };
            let part = match part {
                Ok(part) => part,
                Err(kind) => {
                    input
                        .warnings
                        .push(format!("skipped the attribute {key:?} of {owner:?}: unsupported dtype {kind}"));
                    continue;
                }
            };
            let (cells, mut shape, _) = read(&attribute, &part)?;
            let dtype = part.dtype();
            // NetCDF has no other way to write a single value.
            shape.retain({
                let is_single = shape == [1];
                move |_| !is_single
            });
            let is_text = dtype.is_text() && !matches!(part.item, Item::Fixed(Stored::Opaque(_)));
            let is_character = key == "_FillValue" && dtype == DType::Bytes;
            let typed = match dtype {
                _ if is_text && is_netcdf && !is_character => {
                    let texts = dtype.texts(&cells).map(|text| {
                        crate::source::variables::attribute_text(&String::from_utf8_lossy(text), &key, owner, input)
                    });
                    TypedAttribute { dtype: DType::String, shape, cells: DType::String.join_texts(texts)? }
                }
                _ if is_text && !is_character => {
                    let is_utf8 = dtype.texts(&cells).all(|text| str::from_utf8(text).is_ok());
                    TypedAttribute { dtype: if is_utf8 { DType::String } else { DType::Bytes }, shape, cells }
                }
                _ => TypedAttribute { dtype, shape, cells },
            };
            typed.put(&mut attributes, &key);
        }
    }
    Ok(attributes)
}

/// For each axis, the first dimension scale that is attached to it. Empty if the dataset has none.
pub(super) fn scales(dataset: &Id) -> Result<Vec<Option<Id>>> {
    if !has(dataset, REFERENCES[0])? {
        return Ok(Vec::new());
    }
    let attribute = h5_id!(H5Aopen(dataset.0, REFERENCES[0].as_ptr(), DEFAULT))?;
    let memory = h5_id!(H5Tvlen_create(*H5T_STD_REF_OBJ))?;
    let part =
        Part { memory, inner: Vec::new(), item: Item::Ragged(Stored::Number(DType::UInt64, false)), labels: None };
    // Tools that copy a dataset to another file leave references that lead nowhere.
    let (addresses, _, lengths) = read(&attribute, &part).unwrap_or_default();
    let mut addresses = DType::UInt64.to_i64s(&addresses).into_iter();
    let first = |len: u64| {
        let address = *Vec::from_iter(addresses.by_ref().take(len as usize)).first()?;
        h5_id!(H5Rdereference2(dataset.0, DEFAULT, H5R_type_t::H5R_OBJECT1, (&raw const address).cast())).ok()
    };
    Ok(lengths.into_iter().map(first).collect())
}
