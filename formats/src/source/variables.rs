//! NetCDF's variables as tensors, whether they come from a classic file or from HDF5. Values stay as they are stored:
//! not scaled, and not masked.

use std::collections::HashSet;
use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Region, Result, TypedAttribute, split_name};
use ndlake_dataset::Characters;
use ndlake_dataset::internal::{DEFAULT_FILL_NOTE, default_fill};

use super::input::{Input, InputTensor};
use super::record::{Field, ItemBytes, Member, Stored};

/// The attribute of a group that lists its dimensions that can grow.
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

/// A NetCDF variable as its file stores it.
pub(crate) struct Variable {
    pub name: String,
    pub dims: Vec<String>,
    pub attributes: Attributes,
    pub chunks: Option<Vec<u64>>,
    /// Whether its `uint8` cells are characters.
    pub is_characters: bool,
    pub source: Box<dyn DenseSource + Send>,
}

/// The bytes of `source`, with a further last axis of length 1.
struct SingleBytes {
    source: Box<dyn DenseSource + Send>,
    shape: Vec<u64>,
}

impl DenseSource for SingleBytes {
    fn dtype(&self) -> DType {
        DType::UInt8
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let rank = self.shape.len() - 1;
        let outer = Region { origin: region.origin[..rank].to_vec(), extent: region.extent[..rank].to_vec() };
        let cells = self.source.read(&outer)?;
        Array::new(DType::UInt8, &region.extent, cells.into_bytes()?)
    }
}

/// Adds the variables to `input` as tensors. In a variable of characters, each run along the last dimension becomes one
/// cell of text. If that dimension has another use, or a variable has its name, each character becomes a cell.
pub(crate) fn add_variables(variables: Vec<Variable>, input: &mut Input) -> Result<()> {
    // The names of the dimensions that are more than the length of a text.
    let mut shared = HashSet::new();
    for Variable { name, dims, is_characters, .. } in &variables {
        let others = &dims[..dims.len().saturating_sub((*is_characters).into())];
        shared.extend(others.iter().cloned());
        shared.extend(name.rsplit('/').next().map(str::to_owned));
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
            let len = dimension.as_ref().map_or(1, |(_, len)| *len);
            let shape = [source.shape(), &[1]].concat();
            let items: ItemBytes =
                if dimension.is_some() { source.into() } else { Arc::new(SingleBytes { source, shape }) };
            Characters { dimension }.put(&mut attributes);
            let text = Member::whole(Stored::Padded(DType::Bytes, len as usize));
            InputTensor::dense(Some(name), Field::new(&items, text))?
        } else {
            InputTensor::boxed(Some(name), source)?
        };
        tensor.options.fill = fill.filter(|fill| !fill.dtype.is_text() && !is_characters).map(|fill| fill.cells);
        tensor.options.dims = Some(dims);
        tensor.options.attributes = Some(attributes);
        tensor.options.chunks = chunks;
        input.tensors.push(tensor);
    }
    Ok(())
}

/// The text of the attribute `key` of `owner` without zero characters, as the netCDF4 library reads it. Warns if `text`
/// has replacement characters, which stand for bytes that are not UTF-8.
pub(crate) fn attribute_text(text: &str, key: &str, owner: &str, input: &mut Input) -> String {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        input.warnings.push(format!(
            "the attribute {key:?} of {owner:?} is not UTF-8, and was read as {:?}",
            String::from_iter(text.chars().take(80))
        ));
    }
    text.replace('\0', "")
}
