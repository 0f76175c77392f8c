//! NetCDF 3 and 4, decoded by netcdf-reader. Values stay as stored: not scaled, not masked.

use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Region, Result, in_pool};
use netcdf_reader::{NcAttrValue, NcAttribute, NcFile, NcGroup, NcReadable, NcSliceInfo, NcSliceInfoElem, NcType};

use crate::blob::Blob;
use crate::input::{Input, InputTensor, guarded, invalid, join, numbers_to_json, one_or_list};

type Reader = fn(&NcFile, &str, &NcSliceInfo) -> Result<Vec<u8>>;

fn read<T: NcReadable + bytemuck::Pod>(file: &NcFile, name: &str, slice: &NcSliceInfo) -> Result<Vec<u8>> {
    let cells =
        if slice.selections.is_empty() { file.read_variable::<T>(name) } else { file.read_variable_slice(name, slice) }
            .map_err(invalid)?;
    Ok(bytemuck::cast_slice(cells.as_standard_layout().as_slice().unwrap_or_default()).to_vec())
}

fn reader_for(kind: &NcType) -> Option<(DType, Reader)> {
    Some(match kind {
        NcType::Byte => (DType::Int8, read::<i8>),
        NcType::Short => (DType::Int16, read::<i16>),
        NcType::Int => (DType::Int32, read::<i32>),
        NcType::Int64 => (DType::Int64, read::<i64>),
        NcType::UByte => (DType::UInt8, read::<u8>),
        NcType::UShort => (DType::UInt16, read::<u16>),
        NcType::UInt => (DType::UInt32, read::<u32>),
        NcType::UInt64 => (DType::UInt64, read::<u64>),
        NcType::Float => (DType::Float32, read::<f32>),
        NcType::Double => (DType::Float64, read::<f64>),
        _ => return None,
    })
}

fn numbers(value: &NcAttrValue) -> Option<(DType, &[u8])> {
    use bytemuck::cast_slice;
    Some(match value {
        NcAttrValue::Bytes(values) => (DType::Int8, cast_slice(values)),
        NcAttrValue::Shorts(values) => (DType::Int16, cast_slice(values)),
        NcAttrValue::Ints(values) => (DType::Int32, cast_slice(values)),
        NcAttrValue::Int64s(values) => (DType::Int64, cast_slice(values)),
        NcAttrValue::UBytes(values) => (DType::UInt8, values),
        NcAttrValue::UShorts(values) => (DType::UInt16, cast_slice(values)),
        NcAttrValue::UInts(values) => (DType::UInt32, cast_slice(values)),
        NcAttrValue::UInt64s(values) => (DType::UInt64, cast_slice(values)),
        NcAttrValue::Floats(values) => (DType::Float32, cast_slice(values)),
        NcAttrValue::Doubles(values) => (DType::Float64, cast_slice(values)),
        _ => return None,
    })
}

fn attributes(list: &[NcAttribute]) -> Attributes {
    let value = |attribute: &NcAttribute| match &attribute.value {
        NcAttrValue::Chars(text) => Some(text.trim_end_matches('\0').into()),
        NcAttrValue::Strings(texts) => Some(one_or_list(texts.iter().cloned().map(Into::into).collect())),
        other => numbers(other).map(|(dtype, cells)| numbers_to_json(dtype, cells)),
    };
    list.iter().filter_map(|attribute| Some((attribute.name.clone(), value(attribute)?))).collect()
}

struct Variable {
    blob: Blob,
    file: Arc<NcFile>,
    name: String,
    shape: Vec<u64>,
    dtype: DType,
    reader: Reader,
}

impl DenseSource for Variable {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let selections = (0..self.shape.len())
            .map(|axis| NcSliceInfoElem::Slice { start: region.origin[axis], end: region.end(axis), step: 1 })
            .collect();
        let slice = NcSliceInfo { selections };
        Array::new(
            self.dtype,
            &region.extent,
            in_pool(|| guarded(&self.blob, |_| (self.reader)(&self.file, &self.name, &slice)))?,
        )
    }
}

fn collect(blob: &Blob, file: &Arc<NcFile>, path: &str, group: &NcGroup, input: &mut Input) -> Result<()> {
    input.groups.push((path.to_owned(), attributes(&group.attributes)));
    for variable in &group.variables {
        let (name, shape): (String, Vec<u64>) =
            (join(path, &variable.name), variable.dimensions.iter().map(|dim| dim.size).collect());
        let Some((dtype, reader)) = reader_for(&variable.dtype) else {
            input.skip(&name, format!("{:?}", variable.dtype).split(' ').next().unwrap_or_default().to_lowercase());
            continue;
        };
        if file.as_classic().is_some() {
            blob.part(0, Region::whole(&shape).volume().saturating_mul(dtype.size() as u64))?;
        }
        let mut tensor = InputTensor::dense(
            Some(name.clone()),
            Variable { blob: blob.clone(), file: file.clone(), name, shape, dtype, reader },
        )?;
        let fill = variable
            .attributes
            .iter()
            .find(|attribute| attribute.name == "_FillValue")
            .and_then(|attribute| numbers(&attribute.value));
        tensor.options.fill =
            fill.filter(|fill| fill.0 == dtype && fill.1.len() == dtype.size()).map(|fill| fill.1.to_vec());
        tensor.options.dims = Some(variable.dimensions.iter().map(|dim| dim.name.clone()).collect());
        tensor.options.attributes = Some(attributes(&variable.attributes));
        input.tensors.push(tensor);
    }
    group.groups.iter().try_for_each(|child| collect(blob, file, &join(path, &child.name), child, input))
}

pub(crate) fn open(blob: &Blob) -> Result<Input> {
    let (file, mut input) =
        (Arc::new(NcFile::from_storage(crate::hdf5::storage(blob)).map_err(invalid)?), Input::default());
    collect(blob, &file, "", file.root_group().map_err(invalid)?, &mut input).map(|()| input)
}
