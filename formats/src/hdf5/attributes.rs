//! Reading the attributes of a group or dataset, and the dimension scales that a dataset refers to.
//!
//! A *record* is HDF5's compound type. A *part* is a whole type, or one innermost field of a record, and each becomes
//! one attribute. *Ragged* values are rows of varying length.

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
use crate::source::variables::attribute_text;

/// The attributes that tie datasets to their dimension scales. They hold object references, and are not imported.
const REFERENCES: [&CStr; 2] = [c"DIMENSION_LIST", c"REFERENCE_LIST"];

pub(super) fn has(object: &Id, name: &CStr) -> Result<bool> {
    h5!(H5Aexists(object.0, name.as_ptr())).map(|exists| exists > 0)
}

fn names(object: &Id) -> Result<Vec<CString>> {
    unsafe extern "C" fn push_name(_: hid_t, name: *const c_char, _: *const H5A_info_t, all: *mut c_void) -> herr_t {
        // SAFETY: the library passes a string, and our own list.
        unsafe { (*all.cast::<Vec<CString>>()).push(CStr::from_ptr(name).to_owned()) };
        0
    }
    let mut all = Vec::new();
    let by_name = H5_index_t::H5_INDEX_NAME;
    let any = H5_iter_order_t::H5_ITER_NATIVE;
    h5!(H5Aiterate2(object.0, by_name, any, std::ptr::null_mut(), Some(push_name), (&raw mut all).cast()))?;
    Ok(all)
}

/// The value of an attribute, or of one field if the attribute is a record.
#[derive(Default)]
struct Contents {
    cells: Vec<u8>,
    shape: Vec<u64>,
    /// The length of each row if the attribute is ragged, and otherwise empty.
    lengths: Vec<u64>,
}

/// An attribute with a null dataspace reads as an empty string or an empty list.
fn read(attribute: &Id, part: &Part) -> Result<Contents> {
    let space = h5_id!(H5Aget_space(attribute.0))?;
    if h5!(H5Sget_simple_extent_type(space.0))? == H5S_class_t::H5S_NULL {
        return Ok(if part.dtype().is_text() {
            Contents { cells: part.dtype().join_texts([""])?, ..Contents::default() }
        } else {
            Contents { shape: vec![0], ..Contents::default() }
        });
    }

    let shape = space.shape()?;
    let fill = |items: &mut [u8]| h5!(H5Aread(attribute.0, part.memory.0, items.as_mut_ptr().cast())).map(drop);
    let (cells, lengths) = part.read(Region::whole(&shape).volume(), fill)?;
    Ok(Contents { cells, shape: [&shape[..], &part.inner].concat(), lengths })
}

/// Reads the attributes of the object named `owner`. A field of a record becomes the attribute `NAME.FIELD`. An
/// attribute of an unsupported type is skipped, with a warning in `input`.
pub(super) fn all(object: &Id, owner: &str, is_netcdf: bool, input: &mut Input) -> Result<Attributes> {
    let mut attributes = Attributes::new();
    for name in names(object)?.into_iter().filter(|name| !REFERENCES.contains(&&**name)) {
        let attribute = h5_id!(H5Aopen(object.0, name.as_ptr(), DEFAULT))?;
        for (path, part) in parts(&h5_id!(H5Aget_type(attribute.0))?, is_netcdf)? {
            let separator = if path.is_empty() { "" } else { "." };
            let key = format!("{}{separator}{}", name.to_string_lossy(), path.replace('/', "."));
            let part = match part {
                Ok(Part { item: Item::Ragged(_), .. }) => Err("ragged rows"),
                part => part,
            };
            match part {
                Ok(part) => {
                    let typed = read_typed(&attribute, &part, &key, owner, is_netcdf, input)?;
                    typed.put(&mut attributes, &key);
                }
                Err(kind) => {
                    let warning = format!("skipped the attribute {key:?} of {owner:?}: unsupported dtype {kind}");
                    input.warnings.push(warning);
                }
            }
        }
    }
    Ok(attributes)
}

/// Reads one part of an attribute, and decides whether its text is strings or bytes.
fn read_typed(
    attribute: &Id,
    part: &Part,
    key: &str,
    owner: &str,
    is_netcdf: bool,
    input: &mut Input,
) -> Result<TypedAttribute> {
    let Contents { cells, mut shape, .. } = read(attribute, part)?;
    let dtype = part.dtype();
    // A list of one value becomes a scalar, because NetCDF has no other way to write a single value.
    if shape == [1] {
        shape.clear();
    }

    let is_text = dtype.is_text() && !matches!(part.item, Item::Fixed(Stored::Opaque(_)));
    let is_fill_character = key == "_FillValue" && dtype == DType::Bytes;
    if !is_text || is_fill_character {
        return Ok(TypedAttribute { dtype, shape, cells });
    }
    if is_netcdf {
        let texts = dtype.texts(&cells).map(|text| attribute_text(&String::from_utf8_lossy(text), key, owner, input));
        let strings = DType::String.join_texts(texts)?;
        return Ok(TypedAttribute { dtype: DType::String, shape, cells: strings });
    }
    let is_utf8 = dtype.texts(&cells).all(|text| str::from_utf8(text).is_ok());
    Ok(TypedAttribute { dtype: if is_utf8 { DType::String } else { DType::Bytes }, shape, cells })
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
    let Contents { cells, lengths, .. } = read(&attribute, &part).unwrap_or_default();
    let mut addresses = DType::UInt64.to_i64s(&cells).into_iter();
    let first = |len: u64| {
        let address = *Vec::from_iter(addresses.by_ref().take(len as usize)).first()?;
        h5_id!(H5Rdereference2(dataset.0, DEFAULT, H5R_type_t::H5R_OBJECT1, (&raw const address).cast())).ok()
    };
    Ok(lengths.into_iter().map(first).collect())
}
