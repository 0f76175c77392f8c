//! HDF5's types as cells. The library converts each to a plain type in memory, and picks fields out of records.
//!
//! An *item* is one element of a dataset or attribute as the library lays it out in memory. A *record* is HDF5's
//! compound type. A *part* is what becomes one tensor: a whole type, or one innermost field of a record. A variable
//! named `kind` holds an HDF5 datatype. The flag of `Stored::Number` says whether the number is big-endian in memory.

use std::ffi::{CStr, c_char};

use hdf5_metno_sys::h5t::*;
use ndlake_core::{Attributes, DType, Kind, MAX_RANK, Region, Result, TypedAttribute, fail};

use super::library::{DEFAULT, Id, h5, h5_id, taken};
use crate::source::input::join;
use crate::source::record::Stored;

/// The attribute that has an enum's number for each label.
pub(crate) const ENUM_KEY: &str = "_enum";

/// What the library puts in memory for one cell.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Item {
    /// The value itself, in a fixed number of bytes.
    Fixed(Stored),
    /// A pointer to a string.
    Text(DType),
    /// A length and a pointer to that many values.
    Ragged(Stored),
}

/// All of a type, or one field if it is a record.
pub(super) struct Part {
    /// The type that reads just this part.
    pub memory: Id,
    /// The shape of one item if the part has an array type, and otherwise empty.
    pub inner: Vec<u64>,
    pub item: Item,
    /// The number of each label, if the part is an enum.
    pub labels: Option<Attributes>,
}

/// The parts of a type, each with the path of field names that leads to it, which is empty outside a record. An `Err`
/// names a kind of type that no tensor can hold.
pub(super) type Parts = Vec<(String, Result<Part, &'static str>)>;

fn size(kind: &Id) -> Result<usize> {
    h5!(H5Tget_size(kind.0))
}

/// The little-endian type of a dtype of numbers. Booleans and complex numbers are as h5py writes them.
pub(crate) fn number_type(dtype: DType) -> Result<Id> {
    let _lock = super::library::lock();
    let width = dtype.size().ilog2() as usize;
    match dtype.kind() {
        Kind::Bool => enum_type(DType::Int8, &[("FALSE", 0), ("TRUE", 1)]),
        Kind::Unsigned => h5_id!(H5Tcopy(*[H5T_STD_U8LE, H5T_STD_U16LE, H5T_STD_U32LE, H5T_STD_U64LE][width])),
        Kind::Complex => {
            let part = number_type(dtype.component())?;
            let pair = h5_id!(H5Tcreate(H5T_COMPOUND, dtype.size()))?;
            h5!(H5Tinsert(pair.0, c"r".as_ptr(), 0, part.0))?;
            h5!(H5Tinsert(pair.0, c"i".as_ptr(), dtype.size() / 2, part.0))?;
            Ok(pair)
        }
        Kind::Float if dtype.size() == 2 => {
            let half = h5_id!(H5Tcopy(*H5T_IEEE_F32LE))?;
            let exponent = if dtype == DType::Float16 { 5 } else { 8 };
            h5!(H5Tset_fields(half.0, 15, 15 - exponent, exponent, 0, 15 - exponent))?;
            h5!(H5Tset_size(half.0, 2))?;
            h5!(H5Tset_ebias(half.0, (1 << (exponent - 1)) - 1))?;
            Ok(half)
        }
        Kind::Float => h5_id!(H5Tcopy(if dtype.size() == 8 { *H5T_IEEE_F64LE } else { *H5T_IEEE_F32LE })),
        _ => h5_id!(H5Tcopy(*[H5T_STD_I8LE, H5T_STD_I16LE, H5T_STD_I32LE, H5T_STD_I64LE][width])),
    }
}

pub(crate) fn enum_type(base: DType, labels: &[(&str, i64)]) -> Result<Id> {
    let base = number_type(base)?;
    let kind = h5_id!(H5Tenum_create(base.0))?;
    for (label, value) in labels {
        let label = super::library::c_string(label)?;
        h5!(H5Tenum_insert(kind.0, label.as_ptr(), (&raw const *value).cast()))?;
    }
    Ok(kind)
}

fn member_name(kind: &Id, index: u32) -> std::ffi::CString {
    let _lock = super::library::lock();
    // SAFETY: the lock is held, and the library allocates the name.
    unsafe { taken(H5Tget_member_name(kind.0, index)) }
}

/// The narrowest dtype that holds every value of a type of integers or floats.
fn number_dtype(kind: &Id) -> Result<Option<DType>> {
    let bits = 8 * size(kind)?.next_power_of_two();
    Ok(match h5!(H5Tget_class(kind.0))? {
        H5T_INTEGER if h5!(H5Tget_sign(kind.0))? != H5T_sign_t::H5T_SGN_NONE => format!("int{bits}").parse().ok(),
        H5T_INTEGER | H5T_BITFIELD => format!("uint{bits}").parse().ok(),
        H5T_FLOAT => {
            let mut exponent = 0;
            let mut mantissa = 0;
            let null = std::ptr::null_mut();
            h5!(H5Tget_fields(kind.0, null, null, &mut exponent, null, &mut mantissa))?;
            match (exponent, mantissa, bits) {
                (5, 10, 16) => Some(DType::Float16),
                (8, 7, 16) => Some(DType::BFloat16),
                (..=8, ..=23, ..=32) => Some(DType::Float32),
                (..=11, ..=52, _) => Some(DType::Float64),
                _ => None,
            }
        }
        _ => None,
    })
}

/// The parts of a type that has just one.
fn only(memory: Id, item: Item) -> Parts {
    vec![(String::new(), Ok(Part { memory, inner: Vec::new(), item, labels: None }))]
}

fn unsupported(what: &'static str) -> Parts {
    vec![(String::new(), Err(what))]
}

fn number(memory: Id, dtype: DType) -> Parts {
    only(memory, Item::Fixed(Stored::Number(dtype, false)))
}

/// An enum is read as its integers, except that h5py's enum of `FALSE` and `TRUE` is read as booleans.
fn enumeration(kind: &Id) -> Result<Parts> {
    let memory = h5_id!(H5Tget_native_type(kind.0, H5T_direction_t::H5T_DIR_ASCEND))?;
    let Some(dtype) = number_dtype(&h5_id!(H5Tget_super(memory.0))?)? else {
        return Ok(unsupported("enum"));
    };
    let mut labels = Attributes::new();
    for index in 0..h5!(H5Tget_nmembers(memory.0))? as u32 {
        let mut cell = [0u8; 8];
        h5!(H5Tget_member_value(memory.0, index, cell.as_mut_ptr().cast()))?;
        let value = TypedAttribute::flat(dtype, cell[..dtype.size()].to_vec()).to_json();
        labels.insert(member_name(&memory, index).to_string_lossy().into_owned(), value);
    }
    if dtype.size() == 1 && serde_json::json!({"FALSE": 0, "TRUE": 1}).as_object() == Some(&labels) {
        return Ok(number(memory, DType::Bool));
    }
    let item = Item::Fixed(Stored::Number(dtype, false));
    Ok(vec![(String::new(), Ok(Part { memory, inner: Vec::new(), item, labels: Some(labels) }))])
}

/// The parts of all fields of a record. A record of just the floats `r` and `i` is one complex number.
fn record(kind: &Id, is_netcdf: bool, depth: usize) -> Result<Parts> {
    let count = h5!(H5Tget_nmembers(kind.0))? as u32;
    let mut all = Vec::new();
    let members = (0..count).map(|index| Ok((member_name(kind, index), h5_id!(H5Tget_member_type(kind.0, index))?)));
    let members = members.collect::<Result<Vec<_>>>()?;
    if let [(re, first), (im, second)] = &members[..]
        && (&**re, &**im) == (c"r", c"i")
        && let Some(dtype) = complex(first)?.filter(|&dtype| complex(second).is_ok_and(|other| other == Some(dtype)))
    {
        return Ok(number(number_type(dtype)?, dtype));
    }

    for (name, member) in members {
        for (path, mut part) in parts_at(&member, is_netcdf, depth + 1)? {
            if let Ok(part) = &mut part {
                // Given a record with only this field, the library reads just that field.
                let len = size(&part.memory)?;
                let around = h5_id!(H5Tcreate(H5T_COMPOUND, len))?;
                h5!(H5Tinsert(around.0, name.as_ptr(), 0, part.memory.0))?;
                part.memory = around;
            }
            all.push((join(&name.to_string_lossy(), &path), part));
        }
    }
    Ok(all)
}

/// The complex dtype whose real and imaginary halves have the type `component`, if there is one.
fn complex(component: &Id) -> Result<Option<DType>> {
    let component = number_dtype(component)?;
    Ok([DType::Complex64, DType::Complex128].into_iter().find(|dtype| Some(dtype.component()) == component))
}

/// Splits an HDF5 type into the parts that become tensors or attributes.
pub(super) fn parts(kind: &Id, is_netcdf: bool) -> Result<Parts> {
    parts_at(kind, is_netcdf, 0)
}

/// [`parts`] of a type that is nested `depth` deep in records, arrays and ragged rows.
fn parts_at(kind: &Id, is_netcdf: bool, depth: usize) -> Result<Parts> {
    let class = h5!(H5Tget_class(kind.0))?;
    if depth > MAX_RANK {
        fail!(Limit, "a type is nested more than {MAX_RANK} deep");
    }

    match class {
        H5T_INTEGER | H5T_FLOAT | H5T_BITFIELD => real_number(kind, class),
        H5T_class_t::H5T_COMPLEX => match complex(&h5_id!(H5Tget_super(kind.0))?)? {
            Some(dtype) => Ok(number(number_type(dtype)?, dtype)),
            None => Ok(unsupported("complex")),
        },
        H5T_STRING => string(kind, is_netcdf),
        H5T_OPAQUE => opaque(kind),
        H5T_ENUM => enumeration(kind),
        H5T_COMPOUND => record(kind, is_netcdf, depth),
        H5T_ARRAY | H5T_VLEN => sequence(kind, class, is_netcdf, depth),
        H5T_REFERENCE => Ok(unsupported("reference")),
        _ => Ok(unsupported("time")),
    }
}

/// The part for a type of integers, floats or bit fields.
fn real_number(kind: &Id, class: H5T_class_t) -> Result<Parts> {
    let Some(dtype) = number_dtype(kind)? else { return Ok(unsupported("number of more than 64 bits")) };

    // Asked for little-endian, the library would only swap the bytes of a big-endian integer that has unused bits, and
    // not extend its sign. So such an integer is read as big-endian, and swapped afterwards.
    if class == H5T_INTEGER
        && h5!(H5Tget_order(kind.0))? == H5T_order_t::H5T_ORDER_BE
        && h5!(H5Tget_precision(kind.0))? < 8 * dtype.size()
    {
        let memory = number_type(dtype)?;
        h5!(H5Tset_order(memory.0, H5T_order_t::H5T_ORDER_BE))?;
        return Ok(only(memory, Item::Fixed(Stored::Number(dtype, true))));
    }

    // The native type of a bit field goes by its precision, and may be narrower than the dtype.
    if class == H5T_BITFIELD {
        let width = dtype.size().ilog2() as usize;
        let memory = h5_id!(H5Tcopy(*[H5T_STD_B8LE, H5T_STD_B16LE, H5T_STD_B32LE, H5T_STD_B64LE][width]))?;
        return Ok(number(memory, dtype));
    }
    Ok(number(number_type(dtype)?, dtype))
}

/// NetCDF's strings are UTF-8 whatever their type says, and its characters may have zeros among them.
fn string(kind: &Id, is_netcdf: bool) -> Result<Parts> {
    let memory = h5_id!(H5Tcopy(kind.0))?;
    let is_variable = h5!(H5Tis_variable_str(kind.0))? > 0;
    let is_utf8 = h5!(H5Tget_cset(kind.0))? == H5T_cset_t::H5T_CSET_UTF8 || is_netcdf && is_variable;
    let dtype = if is_utf8 { DType::String } else { DType::Bytes };
    if !is_variable && !is_netcdf {
        h5!(H5Tset_strpad(memory.0, H5T_str_t::H5T_STR_NULLPAD))?;
    }

    let item = if is_variable { Item::Text(dtype) } else { Item::Fixed(Stored::Padded(dtype, size(kind)?)) };
    Ok(only(memory, item))
}

/// An opaque type is read as bytes, unless its tag names a NumPy dtype, which is how h5py stores times.
fn opaque(kind: &Id) -> Result<Parts> {
    let _lock = super::library::lock();
    let len = size(kind)?;
    // SAFETY: the lock is held, and the library allocates the tag.
    let tag = unsafe { taken(H5Tget_tag(kind.0)) };

    let descr = tag.to_str().ok().and_then(|tag| tag.strip_prefix("NUMPY:"));
    let known = descr.and_then(crate::common::type_code::parse_descr).filter(|dtype| dtype.size() == len);
    let big_endian = descr.is_some_and(|descr| descr.starts_with('>'));
    let stored = known.map_or(Stored::Opaque(len), |dtype| Stored::Number(dtype, big_endian));
    Ok(only(h5_id!(H5Tcopy(kind.0))?, Item::Fixed(stored)))
}

/// The parts of an array type or a type of ragged rows: those of its values, each wrapped in the array or the row.
fn sequence(kind: &Id, class: H5T_class_t, is_netcdf: bool, depth: usize) -> Result<Parts> {
    let mut all = parts_at(&h5_id!(H5Tget_super(kind.0))?, is_netcdf, depth + 1)?;
    for (_, found) in &mut all {
        match found {
            Ok(part) if class == H5T_ARRAY => {
                let mut shape = [0; MAX_RANK];
                let rank = h5!(H5Tget_array_dims2(kind.0, shape.as_mut_ptr()))? as usize;
                part.memory = h5_id!(H5Tarray_create2(part.memory.0, rank as u32, shape.as_ptr()))?;
                part.inner = [&shape[..rank], &part.inner].concat();
            }
            Ok(Part { memory, inner, item, .. }) if let (Item::Fixed(stored), []) = (*item, &inner[..]) => {
                if size(memory)? != stored.size() {
                    fail!(BadFile, "the values of ragged rows have an unexpected size");
                }
                *memory = h5_id!(H5Tvlen_create(memory.0))?;
                *item = Item::Ragged(stored);
            }
            Ok(_) => *found = Err("ragged rows of arrays or of strings"),
            Err(_) => {}
        }
    }
    Ok(all)
}

impl Part {
    pub fn dtype(&self) -> DType {
        match self.item {
            Item::Fixed(stored) | Item::Ragged(stored) => stored.dtype(),
            Item::Text(dtype) => dtype,
        }
    }

    /// The bytes of one item in memory.
    pub fn size(&self) -> Result<usize> {
        size(&self.memory)
    }

    /// Calls `read` to fill a buffer with `count` items. Returns their cells, and the length of each row if they are
    /// ragged.
    pub fn read(&self, count: u64, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<(Vec<u8>, Vec<u64>)> {
        let bytes = usize::try_from(count).ok().zip(self.size().ok()).and_then(|(count, size)| count.checked_mul(size));
        let Some(Ok(mut items)) = bytes.map(bytemuck::allocation::try_zeroed_vec::<u8>) else {
            fail!(Limit, "{count} items do not fit in memory")
        };
        read(&mut items)?;

        let words = items.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        let mut lengths = Vec::new();
        let cells = match self.item {
            Item::Fixed(stored) => {
                return Ok((stored.cells(items, (count * Region::whole(&self.inner).volume()) as usize)?, lengths));
            }
            Item::Text(dtype) => dtype.join_texts(words.map(|address| match address {
                0 => &[][..],
                // SAFETY: the library has put the address of a string there, which is not freed yet.
                _ => unsafe { CStr::from_ptr(address as *const c_char) }.to_bytes(),
            })),
            Item::Ragged(stored) => {
                let mut values = Vec::new();
                for &[len, address] in Vec::from_iter(words).as_chunks().0 {
                    lengths.push(if address == 0 { 0 } else { len as u64 });
                    if address != 0 {
                        // SAFETY: the library has put the address of `len` values there, which are not freed yet.
                        // Each has the size of `stored`, as `sequence` has checked.
                        values.extend_from_slice(unsafe {
                            std::slice::from_raw_parts(address as *const u8, len * stored.size())
                        });
                    }
                }
                stored.cells(values, lengths.iter().sum::<u64>() as usize)
            }
        };

        // Free the strings and rows that the library has allocated, even if they could not be converted.
        let space = Id::space(&[count])?;
        h5!(H5Treclaim(self.memory.0, space.0, DEFAULT, items.as_mut_ptr().cast()))?;
        Ok((cells?, lengths))
    }
}
