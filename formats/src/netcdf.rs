//! The variables of NetCDF, and its classic format, whose header netcdf-reader parses. Values stay as
//! stored: not scaled, not masked.

use std::collections::HashSet;
use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Region, Result, TypedAttribute, fail, split_name};
use ndlake_dataset::{Characters, DEFAULT_FILL_NOTE, default_fill};
use netcdf_reader::classic::data::compute_record_stride;
use netcdf_reader::classic::header::{ClassicHeader, parse_header};
use netcdf_reader::{NcAttrValue, NcAttribute, NcFormat, NcType};

use crate::blob::Blob;
use crate::input::{Input, InputTensor, invalid};
use crate::raw::RawArray;
use crate::record::{Field, ItemBytes, Member, Stored};

const MAX_HEADER_BYTES: u64 = 256 << 20;

/// Of a group: the names of its dimensions that can grow.
const UNLIMITED_NOTE: &str = "_ndlake:unlimited";

/// Notes in its group that the dimension with this path is unlimited.
pub(crate) fn note_unlimited(input: &mut Input, dimension: &str) {
    let (group, name) = split_name(dimension);
    if let Some((_, attributes)) = input.groups.iter_mut().find(|(own, _)| own == group) {
        let mut names = unlimited_names(attributes);
        names.push(name.to_owned());
        attributes.insert(UNLIMITED_NOTE.to_owned(), names.into());
    }
}

/// The unlimited dimensions of the group with these attributes.
pub(crate) fn unlimited_names(attributes: &Attributes) -> Vec<String> {
    attributes.get(UNLIMITED_NOTE).and_then(|names| serde_json::from_value(names.clone()).ok()).unwrap_or_default()
}

pub(crate) struct Variable {
    pub name: String,
    pub dims: Vec<String>,
    pub attributes: Attributes,
    pub chunks: Option<Vec<u64>>,
    /// Whether its `uint8` cells are characters.
    pub is_characters: bool,
    pub source: Box<dyn DenseSource + Send>,
}

/// Bytes with a last axis of length 1.
struct Single(Box<dyn DenseSource + Send>, Vec<u64>);

impl DenseSource for Single {
    fn dtype(&self) -> DType {
        DType::UInt8
    }

    fn shape(&self) -> &[u64] {
        &self.1
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let rank = self.1.len() - 1;
        let cells =
            self.0.read(&Region { origin: region.origin[..rank].to_vec(), extent: region.extent[..rank].to_vec() })?;
        Array::new(DType::UInt8, &region.extent, cells.into_bytes()?)
    }
}

/// Characters become one cell for each run along their last dimension, unless that is also another's.
pub(crate) fn add_variables(variables: Vec<Variable>, input: &mut Input) -> Result<()> {
    let mut shared = HashSet::new();
    for Variable { name, dims, is_characters, .. } in &variables {
        let others = &dims[..dims.len().saturating_sub((*is_characters).into())];
        shared.extend(others.iter().cloned().chain(name.rsplit('/').next().map(str::to_owned)));
    }
    for Variable { name, mut dims, mut attributes, chunks, is_characters, source } in variables {
        // Bytes have too few values to spare one, so NetCDF's readers take none of them for missing.
        let has_default_fill = default_fill(source.dtype()).is_some() && source.dtype().size() > 1;
        if has_default_fill && !attributes.contains_key("_FillValue") {
            attributes.insert(DEFAULT_FILL_NOTE.to_owned(), true.into());
        }
        let fill = TypedAttribute::of(&attributes, "_FillValue")
            .filter(|fill| fill.shape.is_empty() && fill.dtype == source.dtype());
        let mut tensor = if is_characters {
            let dimension = dims.pop_if(|last| !shared.contains(last)).zip(source.shape().last().copied());
            let len = dimension.as_ref().map_or(1, |dim| dim.1);
            let shape = [source.shape(), &[1]].concat();
            let items: ItemBytes = if dimension.is_some() { source.into() } else { Arc::new(Single(source, shape)) };
            Characters { dimension }.put(&mut attributes);
            InputTensor::dense(
                Some(name),
                Field::new(&items, Member::whole(Stored::Padded(DType::Bytes, len as usize))),
            )?
        } else {
            InputTensor::boxed(Some(name), source)?
        };
        tensor.options.fill = fill.filter(|fill| !fill.dtype.is_text() && !is_characters).map(|fill| fill.cells);
        (tensor.options.dims, tensor.options.attributes, tensor.options.chunks) =
            (Some(dims), Some(attributes), chunks);
        input.tensors.push(tensor);
    }
    Ok(())
}

/// As the netCDF4 library reads it: without zeros, and with a mark for each byte that is not UTF-8.
pub(crate) fn attribute_text(text: &str, key: &str, owner: &str, input: &mut Input) -> String {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        input.warnings.push(format!(
            "the attribute {key:?} of {owner:?} is not UTF-8, and was read as {:?}",
            String::from_iter(text.chars().take(80))
        ));
    }
    text.replace('\0', "")
}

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
        other => fail!(Invalid, "a classic NetCDF file cannot have the type {other:?}"),
    })
}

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
            _ => fail!(Invalid, "the attribute {name:?} has a type that a classic NetCDF file cannot have"),
        };
        TypedAttribute::flat(dtype, cells.to_vec()).put(&mut attributes, name);
    }
    Ok(attributes)
}

/// The header does not state its length.
fn header(blob: &Blob, format: NcFormat) -> Result<ClassicHeader> {
    let mut len = 16 << 10;
    loop {
        match parse_header(&blob.head(len)?, format) {
            // A header that is cut off can fail in any way.
            Err(_) if len < blob.len.min(MAX_HEADER_BYTES) => len *= 4,
            header => return header.map_err(invalid),
        }
    }
}

pub(crate) fn open_classic(blob: &Blob) -> Result<Input> {
    let start = blob.read(0, 8)?;
    let header = header(
        blob,
        match start[3] {
            1 => NcFormat::Classic,
            2 => NcFormat::Offset64,
            _ => NcFormat::Cdf5,
        },
    )?;
    let stride = compute_record_stride(&header.variables).map_err(invalid)?;
    let mut input = Input::default();
    let mut variables = Vec::new();
    // A file that was streamed has as many records as fit.
    let first =
        header.variables.iter().filter(|variable| variable.is_record_var).map(|variable| variable.data_offset).min();
    let fitting = blob.len.saturating_sub(first.unwrap_or(0)) / stride.max(1);
    let records = if start[3] != 5 && start[4..] == [0xff; 4] { fitting } else { header.numrecs };
    let own = attributes(&header.global_attributes, "", &mut input)?;
    input.groups.push((String::new(), own));
    for dimension in header.dimensions.iter().filter(|dimension| dimension.is_unlimited) {
        note_unlimited(&mut input, &dimension.name);
    }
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
    add_variables(variables, &mut input).map(|()| input)
}
