//! Reading NetCDF's classic format, whose header netcdf-reader parses.

use ndlake_core::{Attributes, DType, Error, Result, TypedAttribute, fail};
use netcdf_reader::classic::data::compute_record_stride;
use netcdf_reader::classic::header::{ClassicHeader, parse_header};
use netcdf_reader::{NcAttrValue, NcAttribute, NcFormat, NcType};

use crate::source::blob::Blob;
use crate::source::input::Input;
use crate::source::raw::RawArray;
use crate::source::variables::{Variable, add_variables, attribute_text, note_unlimited};

const MAX_HEADER_BYTES: u64 = 256 << 20;

fn dtype_of(kind: &NcType) -> Result<DType> {
    Ok(match kind {
        NcType::Byte => DType::Int8,
        NcType::Short => DType::Int16,
        NcType::Int => DType::Int32,
        NcType::Int64 => DType::Int64,
        NcType::UByte | NcType::Char => DType::UInt8,
        NcType::UShort => DType::UInt16,
        NcType::UInt => DType::UInt32,
        NcType::UInt64 => DType::UInt64,
        NcType::Float => DType::Float32,
        NcType::Double => DType::Float64,
        other => fail!(BadFile, "a classic NetCDF file cannot have the type {other:?}"),
    })
}

/// Converts the attributes of the variable `owner`. Text that is not UTF-8 adds a warning to `input`.
fn attributes(list: &[NcAttribute], owner: &str, input: &mut Input) -> Result<Attributes> {
    use bytemuck::cast_slice;
    let mut attributes = Attributes::new();
    for NcAttribute { name, value } in list {
        let (dtype, cells) = match value {
            NcAttrValue::Chars(text) if name == "_FillValue" => (DType::Bytes, &DType::Bytes.join_texts([text])?[..]),
            NcAttrValue::Chars(text) => {
                (DType::String, &DType::String.join_texts([attribute_text(text, name, owner, input)])?[..])
            }
            NcAttrValue::Strings(texts) => (DType::String, &DType::String.join_texts(texts)?[..]),
            NcAttrValue::Bytes(values) => (DType::Int8, cast_slice(values)),
            NcAttrValue::Shorts(values) => (DType::Int16, cast_slice(values)),
            NcAttrValue::Ints(values) => (DType::Int32, cast_slice(values)),
            NcAttrValue::Int64s(values) => (DType::Int64, cast_slice(values)),
            NcAttrValue::UBytes(values) => (DType::UInt8, &values[..]),
            NcAttrValue::UShorts(values) => (DType::UInt16, cast_slice(values)),
            NcAttrValue::UInts(values) => (DType::UInt32, cast_slice(values)),
            NcAttrValue::UInt64s(values) => (DType::UInt64, cast_slice(values)),
            NcAttrValue::Floats(values) => (DType::Float32, cast_slice(values)),
            NcAttrValue::Doubles(values) => (DType::Float64, cast_slice(values)),
            _ => fail!(BadFile, "the attribute {name:?} has a type that a classic NetCDF file cannot have"),
        };
        TypedAttribute::flat(dtype, cells.to_vec()).put(&mut attributes, name);
    }
    Ok(attributes)
}

/// Parses the header. It does not state its own length, so ever longer prefixes of the file are tried.
fn header(blob: &Blob, format: NcFormat) -> Result<ClassicHeader> {
    let mut len = 16 << 10;
    loop {
        match parse_header(&blob.head(len)?, format) {
            // A header that is cut off can fail in any way.
            Err(_) if len < blob.len.min(MAX_HEADER_BYTES) => len *= 4,
            header => return header.map_err(Error::bad_file),
        }
    }
}

/// The length of the unlimited dimension. `start` is the first eight bytes of the file, and a record, which is one step
/// of all variables along that dimension, takes `stride` bytes.
fn record_count(blob: &Blob, start: &[u8], header: &ClassicHeader, stride: u64) -> u64 {
    let is_streamed = start[3] != 5 && start[4..] == [0xff; 4];
    if !is_streamed {
        return header.numrecs;
    }
    // A file that was streamed does not state the count, and has as many records as fit.
    let in_records = header.variables.iter().filter(|variable| variable.is_record_var);
    let first = in_records.map(|variable| variable.data_offset).min();
    blob.len.saturating_sub(first.unwrap_or(0)) / stride.max(1)
}

pub(crate) fn open_classic(blob: &Blob) -> Result<Input> {
    let start = blob.read(0, 8)?;
    let format = match start[3] {
        1 => NcFormat::Classic,
        2 => NcFormat::Offset64,
        _ => NcFormat::Cdf5,
    };
    let header = header(blob, format)?;
    let stride = compute_record_stride(&header.variables).map_err(Error::bad_file)?;
    let records = record_count(blob, &start, &header, stride);

    let mut input = Input::default();
    let global_attributes = attributes(&header.global_attributes, "", &mut input)?;
    input.groups.push((String::new(), global_attributes));
    for dimension in header.dimensions.iter().filter(|dimension| dimension.is_unlimited) {
        note_unlimited(&mut input, &dimension.name);
    }

    let mut variables = Vec::new();
    for variable in &header.variables {
        let (dims, mut shape): (_, Vec<u64>) =
            variable.dimensions.iter().map(|dim| (dim.name.clone(), dim.size)).unzip();
        let dtype = dtype_of(&variable.dtype)?;
        let start = variable.data_offset;
        let mut array = if variable.is_record_var {
            shape[0] = records;
            RawArray::in_records(blob, start, stride, dtype, shape)?
        } else {
            RawArray::new(blob, start, dtype, shape)?
        };
        array.big_endian = true;
        variables.push(Variable {
            name: variable.name.clone(),
            dims,
            attributes: attributes(&variable.attributes, &variable.name, &mut input)?,
            chunks: None,
            is_characters: variable.dtype == NcType::Char,
            source: Box::new(array),
        });
    }
    add_variables(variables, &mut input)?;
    Ok(input)
}
