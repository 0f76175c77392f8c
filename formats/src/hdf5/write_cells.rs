//! The type that cells and attributes have in HDF5 or NetCDF-4, and their bytes in that type.
//!
//! An *item* is one cell as the HDF5 library takes it from memory, such as a number or a pointer to a string.

use hdf5_metno_sys::h5a::{H5Acreate2, H5Awrite};
use hdf5_metno_sys::h5s::{H5S_class_t, H5Screate};
use hdf5_metno_sys::h5t::*;
use ndlake_core::{Attributes, DType, DenseSource, Kind, Result, Scalar, Slice, TypedAttribute, fail};
use ndlake_dataset::internal::forms_for_a_file;
use ndlake_dataset::{Characters, Coding};

use super::library::{DEFAULT, Id, c_string, h5, h5_id};
use super::types::{ENUM_KEY, enum_type, number_type};
use crate::sink::output::{chunk_shape, chunk_slabs};
use crate::sink::padding::{Survey, padded};

/// The memory that one time takes while it is converted.
pub(super) const TIME_BYTES: u64 = 128;

/// How cells become items of the file.
pub(super) enum Conversion {
    None,
    ToFloat32,
    /// Times, from the first coding to the second.
    Times(Box<[Coding; 2]>),
    /// Text, padded to this many bytes.
    Padded(usize),
    /// Pointers to strings.
    Strings,
    /// Lengths, and pointers to that many bytes, for byte strings that contain zeros.
    Sequences,
}

/// How a tensor or an attribute is stored in the file.
pub(super) struct Form {
    /// The HDF5 datatype.
    pub kind: Id,
    pub conversion: Conversion,
    /// The name and length of the extra dimension that NetCDF's characters lie along.
    pub characters: Option<(String, u64)>,
    /// Whether NetCDF needs the type to have a name.
    pub is_custom: bool,
}

fn string_type(size: usize, is_utf8: bool) -> Result<Id> {
    let kind = h5_id!(H5Tcopy(*H5T_C_S1))?;
    h5!(H5Tset_size(kind.0, size))?;
    let character_set = if is_utf8 { H5T_cset_t::H5T_CSET_UTF8 } else { H5T_cset_t::H5T_CSET_ASCII };
    h5!(H5Tset_cset(kind.0, character_set))?;
    Ok(kind)
}

fn opaque_type(size: usize, tag: &str) -> Result<Id> {
    let kind = h5_id!(H5Tcreate(H5T_OPAQUE, size))?;
    let tag = c_string(tag)?;
    h5!(H5Tset_tag(kind.0, tag.as_ptr()))?;
    Ok(kind)
}

/// Finds the first numeric coding that holds all times of a slice, since NetCDF has no type for times. Adds the
/// attributes that say what the numbers mean.
fn form_of_times(slice: &Slice, attributes: &mut Attributes) -> Result<Form> {
    let own = Coding::of(slice.tensor().spec());
    'forms: for (dtype, added) in forms_for_a_file(slice.dtype(), attributes) {
        let target = Coding::new(dtype, &added);
        for slab in chunk_slabs(slice, &chunk_shape(slice), TIME_BYTES) {
            if own.convert(&slice.read(&slab)?.into_bytes()?, &target).is_none() {
                continue 'forms;
            }
        }
        attributes.extend(added);
        return Ok(Form::new(number_type(dtype)?, Conversion::Times(Box::new([own, target]))));
    }
    fail!(Invalid, "NetCDF has no unit for these times of {}; write .zarr instead", slice.dtype())
}

impl Form {
    fn new(kind: Id, conversion: Conversion) -> Form {
        Form { kind, conversion, characters: None, is_custom: false }
    }

    fn of_dtype(dtype: DType, is_netcdf: bool) -> Result<Form> {
        Ok(match dtype.kind() {
            Kind::Text => Form::new(string_type(H5T_VARIABLE, dtype == DType::String)?, Conversion::Strings),
            Kind::Float if dtype.size() < if is_netcdf { 4 } else { 2 } => {
                Form::new(number_type(DType::Float32)?, Conversion::ToFloat32)
            }
            Kind::Bool if is_netcdf => Form::new(number_type(DType::Int8)?, Conversion::None),
            Kind::Time if !is_netcdf => Form::new(
                opaque_type(8, &format!("NUMPY:<{}", crate::common::type_code::type_code(dtype).unwrap_or_default()))?,
                Conversion::None,
            ),
            kind => Form { is_custom: kind == Kind::Complex, ..Form::new(number_type(dtype)?, Conversion::None) },
        })
    }

    /// Chooses the form of a slice. Removes the attributes that the HDF5 type expresses, such as an enum's labels, and
    /// adds those that say what the type cannot, such as the unit of times.
    pub fn of(slice: &Slice, attributes: &mut Attributes, is_netcdf: bool) -> Result<Form> {
        let dtype = slice.dtype();
        let characters = Characters::of(slice.tensor().spec());
        if dtype == DType::Bytes {
            attributes.retain(|key, _| !Characters::KEYS.contains(&key.as_str()));
            let survey = Survey::of(slice)?;
            let stated = characters.as_ref().and_then(|own| own.dimension.clone());
            let width = (survey.longest as u64).max(stated.as_ref().map_or(1, |dim| dim.1));
            if is_netcdf {
                let is_single = width == 1 && characters.is_some() && stated.is_none();
                let dimension = stated.filter(|dim| dim.1 == width).unwrap_or((format!("string{width}"), width));
                return Ok(Form {
                    characters: (!is_single).then_some(dimension),
                    ..Form::new(string_type(1, false)?, Conversion::Padded(width as usize))
                });
            } else if survey.has_zeros {
                return Ok(Form::new(h5_id!(H5Tvlen_create(*H5T_STD_U8LE))?, Conversion::Sequences));
            }
        }

        let labels = attributes.get(ENUM_KEY).and_then(|labels| labels.as_object());
        let labels = labels.and_then(|labels| {
            labels.iter().map(|(label, value)| Some((label.as_str(), value.as_i64()?))).collect::<Option<Vec<_>>>()
        });
        if let (Some(labels), Kind::Signed | Kind::Unsigned) = (labels, dtype.kind()) {
            let kind = enum_type(dtype, &labels)?;
            attributes.remove(ENUM_KEY);
            return Ok(Form { is_custom: true, ..Form::new(kind, Conversion::None) });
        }

        match dtype.kind() {
            Kind::Bool if is_netcdf => {
                attributes.insert("dtype".to_owned(), "bool".into());
            }
            Kind::Time if is_netcdf => return form_of_times(slice, attributes),
            _ => {}
        }
        Form::of_dtype(dtype, is_netcdf)
    }

    /// The item for the `_FillValue` among `attributes`, if that is one number of the variable's `dtype`.
    pub fn fill_item(&self, dtype: DType, attributes: &Attributes) -> Result<Option<Vec<u8>>> {
        let is_one_cell = |fill: &TypedAttribute| fill.dtype == dtype && fill.shape.is_empty() && !dtype.is_text();
        let mut item = None;
        if let Some(fill) = TypedAttribute::of(attributes, "_FillValue").filter(is_one_cell) {
            self.with_items(dtype, &fill.cells, |items| {
                item = Some(items.to_vec());
                Ok(())
            })?;
        }
        Ok(item)
    }

    /// Converts `cells` to items, and calls `write` with them. Pointers among the items are valid only during that
    /// call.
    pub fn with_items(&self, dtype: DType, cells: &[u8], write: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        match self.conversion {
            Conversion::None => write(cells),
            Conversion::ToFloat32 => write(&DType::Float32.narrow_f64s(&dtype.to_f64s(cells))),
            Conversion::Times(ref codings) => match codings[0].convert(cells, &codings[1]) {
                Some(numbers) => write(&numbers),
                None => fail!(Invalid, "a time does not fit the unit that the others have in NetCDF"),
            },
            Conversion::Padded(width) => write(&padded(dtype, cells, width)?),
            Conversion::Strings => {
                let Ok(strings) = dtype.texts(cells).map(std::ffi::CString::new).collect::<Result<Vec<_>, _>>() else {
                    fail!(Invalid, "a string has a zero byte, which HDF5 cannot hold; write .zarr instead")
                };
                let pointers = Vec::from_iter(strings.iter().map(|string| string.as_ptr() as usize));
                write(bytemuck::cast_slice(&pointers))
            }
            Conversion::Sequences => {
                let sequences = Vec::from_iter(dtype.texts(cells).map(|text| [text.len(), text.as_ptr() as usize]));
                write(bytemuck::cast_slice(&sequences))
            }
        }
    }
}

/// Casts a numeric `_FillValue` to the variable's `dtype` if it fits, because NetCDF wants the two to agree.
pub(super) fn cast_fill_value(attributes: &mut Attributes, dtype: DType) {
    let stated = TypedAttribute::of(attributes, "_FillValue");
    let mut cell = Vec::new();
    let number: Option<Scalar> = stated
        .filter(|typed| !typed.dtype.is_text() && typed.shape.is_empty())
        .map(|typed| typed.dtype.decode(&typed.cells));
    if number.is_some_and(|number| dtype.encode(number, &mut cell).is_ok()) {
        TypedAttribute::flat(dtype, cell).put(attributes, "_FillValue");
    }
}

/// Writes `_FillValue` in the type of its variable, which NetCDF demands also of an enum. `item` is one of that type.
pub(super) fn put_fill_value(dataset: &Id, kind: &Id, item: &[u8]) -> Result<()> {
    let space = Id::space(&[1])?;
    let attribute = h5_id!(H5Acreate2(dataset.0, c"_FillValue".as_ptr(), kind.0, space.0, DEFAULT, DEFAULT))?;
    h5!(H5Awrite(attribute.0, kind.0, item.as_ptr().cast())).map(drop)
}

pub(super) fn put_attribute(
    object: &Id,
    key: &str,
    TypedAttribute { dtype, mut shape, mut cells }: TypedAttribute,
    is_netcdf: bool,
) -> Result<()> {
    let name = c_string(key)?;
    let mut form = Form::of_dtype(dtype, is_netcdf)?;
    // NetCDF stores one string as characters, unless it is the `_FillValue` of a variable of strings.
    if shape.is_empty() && (dtype == DType::Bytes || dtype == DType::String && is_netcdf && key != "_FillValue") {
        cells = dtype.texts(&cells).flatten().copied().collect();
        let size = cells.len().max(1);
        form = Form::new(if is_netcdf { string_type(size, false)? } else { opaque_type(size, "")? }, Conversion::None);
    } else if shape.is_empty() && is_netcdf {
        shape.push(1);
    }
    // NetCDF stores empty text with a null dataspace, and its library writes an empty list that way too.
    let is_null = cells.is_empty() && (is_netcdf || shape.is_empty());
    let space = if is_null { h5_id!(H5Screate(H5S_class_t::H5S_NULL))? } else { Id::space(&shape)? };
    let attribute = h5_id!(H5Acreate2(object.0, name.as_ptr(), form.kind.0, space.0, DEFAULT, DEFAULT))?;
    if cells.is_empty() {
        return Ok(());
    }
    form.with_items(dtype, &cells, |items| h5!(H5Awrite(attribute.0, form.kind.0, items.as_ptr().cast())).map(drop))
}

/// Writes the attributes of an object. A value that the format cannot hold, such as a dictionary, is written as JSON
/// text.
pub(super) fn put_attributes(object: &Id, attributes: &Attributes, is_netcdf: bool) -> Result<()> {
    for (key, value) in ndlake_core::without_notes(attributes) {
        let fits = |typed: &TypedAttribute| !is_netcdf || typed.shape.len() < 2 && typed.dtype.kind() != Kind::Complex;
        let as_text =
            || DType::String.join_texts([value.to_string()]).map(|cells| TypedAttribute::flat(DType::String, cells));
        let typed = TypedAttribute::of(attributes, &key).filter(fits).map_or_else(as_text, Ok)?;
        put_attribute(object, &key, typed, is_netcdf)
            .map_err(|error| error.about(format_args!("attribute {key:?}")))?;
    }
    Ok(())
}
