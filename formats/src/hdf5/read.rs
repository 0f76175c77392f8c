//! Turning the datasets of an HDF5 or NetCDF-4 file into tensors: their names, dimensions, attributes and chunks.
//!
//! A *scale* is HDF5's dimension scale, a dataset that stands for a dimension of others. A *bare dimension* is a scale
//! that NetCDF writes only to give a length. A *part* is what becomes one tensor: a whole dataset, or one field of a
//! dataset of a compound type.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;

use hdf5_metno_sys::h5d::{H5Dget_space, H5Dget_type};
use hdf5_metno_sys::h5o::H5Oopen;
use hdf5_metno_sys::h5s::{H5S_class_t, H5Sget_simple_extent_type};
use ndlake_core::{Attributes, DType, Files, Region, Result, TypedAttribute, slabs};

use super::attributes;
use super::dataset::{Dataset, OpenFile, Storage};
use super::driver::{ROOT, Reach, open_file};
use super::library::{DEFAULT, Id, UNLIMITED, h5, h5_id};
use super::types::{ENUM_KEY, Item, Part, parts};
use super::walk::{Allowed, Identity, Object, Walk, describe, name_of, out_of_reach};
use crate::source::blob::{Blob, Scratch};
use crate::source::input::{Input, InputTensor, ReadOptions, join};
use crate::source::record::Stored;
use crate::source::spooled::{Spooled, ragged};
use crate::source::variables::{self, Variable};

/// How NetCDF begins the `NAME` of a dimension scale that only gives a length.
pub(crate) const BARE_DIMENSION: &str = "This is a netCDF dimension but not a netCDF variable.";
/// What NetCDF puts before the name of a variable that is not the coordinate of its namesake dimension.
pub(crate) const NOT_A_COORDINATE: &str = "_nc4_non_coord_";
/// The attribute that keeps the `NAME` of a dimension scale outside NetCDF, for an export to HDF5.
pub(crate) const SCALE_NOTE: &str = "_ndlake:scale";
/// Attributes that NetCDF's library writes for its own use. They are not imported.
const BOOKKEEPING: [&str; 4] = ["_NCProperties", "_Netcdf4Dimid", "_nc3_strict", "_Netcdf4Coordinates"];

/// A dataset, before its cells are looked at.
struct Described {
    object: Object,
    name: String,
    attributes: Attributes,
    shape: Vec<u64>,
    /// For each axis, the dataset that is its dimension.
    dimensions: Vec<Option<Identity>>,
    is_scale: bool,
}

fn is_bare_dimension(attributes: &Attributes) -> bool {
    attributes.get("NAME").and_then(|name| name.as_str()).is_some_and(|name| name.starts_with(BARE_DIMENSION))
}

fn open_object(file: &OpenFile, object: &Object) -> Result<Id> {
    h5_id!(H5Oopen(file.root.0, object.path.as_ptr(), DEFAULT))
}

/// Whether any object bears a mark that NetCDF's library leaves.
fn is_netcdf(file: &OpenFile, objects: &[Object]) -> Result<bool> {
    for object in objects {
        let opened = open_object(file, object)?;
        if attributes::has(&opened, c"_NCProperties")?
            || attributes::has(&opened, c"_Netcdf4Dimid")?
            || attributes::has(&opened, c"_nc3_strict")?
            || attributes::has(&opened, c"CLASS")?
                && is_bare_dimension(&attributes::all(&opened, "", false, &mut Input::default())?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn remove(attributes: &mut Attributes, keys: &[&str]) {
    attributes.retain(|key, _| !keys.contains(&key.as_str()));
}

/// Adds the groups among `objects` to `input`, and returns a description of each dataset.
fn describe_all(file: &OpenFile, objects: Vec<Object>, is_netcdf: bool, input: &mut Input) -> Result<Vec<Described>> {
    let mut all = Vec::new();
    for object in objects {
        let opened = open_object(file, &object)?;
        let name = name_of(&object.path);
        let mut attributes =
            attributes::all(&opened, &name, is_netcdf, input).map_err(|error| error.about(name.escape_debug()))?;
        if object.is_group {
            remove(&mut attributes, &BOOKKEEPING);
            input.groups.push((name, attributes));
            continue;
        }

        let space = h5_id!(H5Dget_space(opened.0))?;
        let shape =
            if h5!(H5Sget_simple_extent_type(space.0))? == H5S_class_t::H5S_NULL { vec![0] } else { space.shape()? };
        let is_scale = attributes.get("CLASS").is_some_and(|class| class == "DIMENSION_SCALE");
        if is_scale && is_netcdf && space.largest_shape()?.first() == Some(&UNLIMITED) {
            variables::note_unlimited(input, &name);
        }
        let mut dimensions: Vec<_> =
            attributes::scales(&opened)?.iter().map(|scale| Some(describe(scale.as_ref()?).ok()?.0)).collect();
        dimensions.resize(shape.len(), None);
        if is_scale && let Some(first) = dimensions.first_mut() {
            *first = Some(object.identity);
        }
        all.push(Described {
            name: name.replace(NOT_A_COORDINATE, ""),
            object,
            attributes,
            shape,
            dimensions,
            is_scale,
        });
    }
    resolve_numbered_dimensions(&mut all);
    Ok(all)
}

/// Fills in the dimensions that NetCDF gives by number. A scale cannot have scales attached, so a coordinate of several
/// axes lists the numbers of its dimensions in an attribute instead.
fn resolve_numbered_dimensions(all: &mut [Described]) {
    let numbers = |dataset: &Described, key| {
        TypedAttribute::of(&dataset.attributes, key)
            .filter(|typed| !typed.dtype.is_text())
            .map(|typed| typed.dtype.to_i64s(&typed.cells))
    };
    let scales = all.iter().filter(|dataset| dataset.is_scale);
    let numbered: HashMap<i64, Identity> =
        scales.filter_map(|scale| Some((*numbers(scale, "_Netcdf4Dimid")?.first()?, scale.object.identity))).collect();
    for dataset in all {
        let listed = numbers(dataset, "_Netcdf4Coordinates").unwrap_or_default();
        for (number, dimension) in listed.iter().zip(&mut dataset.dimensions) {
            *dimension = dimension.or(numbered.get(number).copied());
        }
    }
}

/// A chunk shape for the tensor that lines up with the file's `chunks`, so that each of those is decoded once. Small
/// chunks are grown by whole multiples. `None` leaves the choice to the default: for a dataset of one axis, for small
/// chunks of which a whole layer along the first axis fits in one chunk, and for chunks that are too large.
fn chunks_like(chunks: &[u64], shape: &[u64], cell_size: u64) -> Option<Vec<u64>> {
    const SMALL_BYTES: u64 = 128 << 10;
    const TARGET_BYTES: u64 = 1 << 20;
    const MAX_BYTES: u64 = 16 << 20;

    if chunks.len() != shape.len() || chunks.len() < 2 || chunks.contains(&0) {
        return None;
    }
    let bytes = |chunks: &[u64]| Region::whole(chunks).volume().saturating_mul(cell_size);
    let mut grown = chunks.to_vec();
    if bytes(chunks) < SMALL_BYTES {
        if bytes(&shape[1..]).saturating_mul(chunks[0]) <= MAX_BYTES {
            return None;
        }
        for axis in (0..shape.len()).rev() {
            grown[axis] *= (TARGET_BYTES / bytes(&grown)).clamp(1, shape[axis].div_ceil(chunks[axis]).max(1));
        }
    }
    (bytes(&grown) <= MAX_BYTES).then_some(grown)
}

struct Dimension {
    name: String,
    /// The length of the longest dataset along this dimension.
    len: u64,
}

/// The last segment of a path.
fn short_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The dimension that each scale among `datasets` stands for, by the identity of the scale.
fn dimensions_of(datasets: &[Described]) -> HashMap<Identity, Dimension> {
    let mut dimensions = HashMap::new();
    for scale in datasets.iter().filter(|dataset| dataset.is_scale) {
        dimensions.insert(scale.object.identity, Dimension { name: short_name(&scale.name).to_owned(), len: 0 });
    }
    for dataset in datasets {
        for (identity, &len) in dataset.dimensions.iter().zip(&dataset.shape) {
            if let Some(identity) = identity
                && let Some(dimension) = dimensions.get_mut(identity)
            {
                dimension.len = dimension.len.max(len);
            }
        }
    }
    dimensions
}

/// What the tensors that come from the parts of one dataset have in common.
struct Template {
    name: String,
    path: CString,
    storage: Storage,
    /// The shape of the dataset in the file.
    stored: Vec<u64>,
    /// `stored`, extended in a NetCDF file to the full length of each dimension.
    shape: Vec<u64>,
    dims: Option<Vec<String>>,
    attributes: Attributes,
}

/// Collects the tensors of one file, a dataset at a time.
struct Importer {
    file: Arc<OpenFile>,
    is_netcdf: bool,
    allowed: Allowed,
    /// Each dimension, by the identity of its scale.
    dimensions: HashMap<Identity, Dimension>,
    /// Temporary storage for ragged rows. It is created for the first ragged dataset.
    scratch: Option<Scratch>,
    input: Input,
    /// The variables of a NetCDF file, which become tensors once all of them are known.
    variables: Vec<Variable>,
}

impl Importer {
    /// Reads all rows of a ragged dataset into scratch storage, and adds one tensor of values and one of row lengths.
    fn add_ragged(
        &mut self,
        name: &str,
        dataset: &Dataset,
        dims: Option<Vec<String>>,
        attributes: Attributes,
    ) -> Result<()> {
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            none => none.insert(Scratch::new()?),
        };
        let mut lengths = Spooled::new(DType::Int64);
        let mut values = Spooled::new(dataset.part.dtype());
        for slab in slabs(&dataset.shape[..dataset.stored.len()], 1024) {
            let (cells, row_lengths) = dataset.cells(&slab)?;
            values.push(scratch, &cells)?;
            lengths.push(scratch, bytemuck::cast_slice(&row_lengths))?;
        }
        let count = values.count();
        let [mut values, lengths] =
            ragged(name, lengths.into_source(dataset.shape.clone())?, values.into_source(vec![count])?, dims)?;
        values.options.attributes = Some(attributes);
        self.input.tensors.extend([values, lengths]);
        Ok(())
    }

    /// The shape of a dataset's tensor. In NetCDF, a variable may be stored shorter than its unlimited dimension.
    fn full_shape(&self, dataset: &Described) -> Vec<u64> {
        let len = |axis: usize| match self.dimension(dataset, axis) {
            Some(dimension) if self.is_netcdf => dimension.len,
            _ => dataset.shape[axis],
        };
        (0..dataset.shape.len()).map(len).collect()
    }

    fn dimension(&self, dataset: &Described, axis: usize) -> Option<&Dimension> {
        self.dimensions.get(dataset.dimensions[axis].as_ref()?)
    }

    /// The name of each axis: its label, or else the name of its scale, or else `d0`, `d1` and so on. `None` for a
    /// dataset outside NetCDF that names none of its axes.
    fn dimension_names(&self, dataset: &Described) -> Option<Vec<String>> {
        let labels: Vec<String> = match TypedAttribute::of(&dataset.attributes, "DIMENSION_LABELS") {
            Some(labels) if labels.dtype == DType::String => {
                labels.dtype.split(&labels.cells).map(|label| labels.dtype.format(label)).collect()
            }
            _ => Vec::new(),
        };
        let name = |axis: usize| {
            let label = labels.get(axis).filter(|label| !label.is_empty());
            label.or(self.dimension(dataset, axis).map(|dimension| &dimension.name)).cloned()
        };

        let rank = dataset.shape.len();
        if !self.is_netcdf && (0..rank).all(|axis| name(axis).is_none()) {
            return None;
        }
        Some((0..rank).map(|axis| name(axis).unwrap_or_else(|| format!("d{axis}"))).collect())
    }

    /// Adds a tensor for each part of a dataset, or notes why the dataset is skipped.
    fn add(&mut self, dataset: Described) -> Result<()> {
        let opened = self.file.dataset(&dataset.object.path)?;
        let parts = parts(&h5_id!(H5Dget_type(opened.0))?, self.is_netcdf)?;
        let is_flat = parts.iter().all(|(_, part)| matches!(part, Ok(Part { item: Item::Fixed(_), .. })));
        let storage = Storage::of(&opened, is_flat)?;
        let unknown = storage
            .unknown_filter
            .map(|id| format!("ndlake cannot undo its HDF5 filter {id}; repack it with h5repack"));
        let unreached = out_of_reach(&self.file.root, &opened, self.allowed, 0)?;
        if unreached.is_some() && !self.allowed.hdf5 {
            self.input.settings.insert(ndlake_core::Setting::FollowLinks);
        }
        if let Some(reason) = unreached.or(unknown) {
            self.input.skip_because(&dataset.name, reason);
            return Ok(());
        }

        let shape = self.full_shape(&dataset);
        let dims = self.dimension_names(&dataset);
        let Described { object, name, mut attributes, shape: stored, is_scale, .. } = dataset;
        remove(&mut attributes, &BOOKKEEPING);
        remove(&mut attributes, &["DIMENSION_LABELS"]);
        if is_scale {
            attributes.remove("CLASS");
            let scale_name = attributes.remove("NAME").unwrap_or_else(|| "".into());
            if !self.is_netcdf {
                attributes.insert(SCALE_NOTE.to_owned(), scale_name);
            }
        }
        // A dataset of a compound type becomes a group, which takes the attributes, with a tensor for each field.
        if parts.iter().any(|(field, _)| !field.is_empty()) {
            self.input.groups.push((name.clone(), std::mem::take(&mut attributes)));
        }

        let template = Template { name, path: object.path, storage, stored, shape, dims, attributes };
        for (field, part) in parts {
            match part {
                Ok(part) => self.add_part(&template, field, part)?,
                Err(kind) => {
                    self.input.skip(&join(&template.name, &field), kind);
                }
            }
        }
        Ok(())
    }

    /// Adds the tensor for one part of a dataset. `field` is empty unless the dataset has a compound type.
    fn add_part(&mut self, template: &Template, field: String, mut part: Part) -> Result<()> {
        let name = join(&template.name, &field);
        let mut attributes = template.attributes.clone();
        if let Some(labels) = part.labels.take() {
            attributes.insert(ENUM_KEY.to_owned(), labels.into());
        }
        let is_characters = self.is_netcdf && matches!(part.item, Item::Fixed(Stored::Padded(_, 1)));
        if is_characters {
            part.item = Item::Fixed(Stored::Number(DType::UInt8, false));
        }

        // The axes of an array type follow those of the dataset.
        let short = short_name(&name);
        let inner_dims = (0..part.inner.len()).map(|axis| format!("{short}_d{}", template.shape.len() + axis));
        let dims: Option<Vec<String>> = template.dims.clone().map(|dims| dims.into_iter().chain(inner_dims).collect());
        let shape = [&template.shape[..], &part.inner].concat();
        let dtype = part.dtype();
        let chunks = chunks_like(&template.storage.chunks, &shape, dtype.size() as u64)
            .filter(|_| !dtype.is_text() && !is_characters);
        let dataset = Dataset {
            index: Default::default(),
            file: self.file.clone(),
            path: template.path.clone(),
            field,
            part,
            storage: template.storage.clone(),
            stored: template.stored.clone(),
            shape,
        };

        if let Item::Ragged(_) = dataset.part.item {
            self.add_ragged(&name, &dataset, dims, attributes)?;
        } else if self.is_netcdf {
            let dims = dims.unwrap_or_default();
            self.variables.push(Variable { name, dims, attributes, chunks, is_characters, source: Box::new(dataset) });
        } else {
            let mut tensor = InputTensor::dense(Some(name), dataset)?;
            tensor.options.attributes = Some(attributes);
            tensor.options.dims = dims;
            tensor.options.chunks = chunks;
            self.input.tensors.push(tensor);
        }
        Ok(())
    }
}

/// Opens an HDF5 or NetCDF-4 file. `folder` is the folder that contains the file, if external links are to be followed.
/// `path` is where on disk the library looks for files of raw cells, if the file is on disk.
pub(crate) fn open(blob: &Blob, folder: Option<Files>, path: Option<&str>, options: &ReadOptions) -> Result<Input> {
    let reach = Arc::new(Reach { blob: blob.clone(), folder });
    reach.within(|| {
        let file = Arc::new(OpenFile::new(open_file(ROOT)?, reach.clone(), path, options.store.memory_budget)?);
        let mut input = Input::default();
        let mut walk =
            Walk { follows_links: options.follow_links, input: &mut input, found: Vec::new(), ancestors: Vec::new() };
        walk.visit(&h5_id!(H5Oopen(file.root.0, c"/".as_ptr(), DEFAULT))?, c"/".to_owned())?;
        let objects = walk.found;

        let is_netcdf = is_netcdf(&file, &objects)?;
        let datasets = describe_all(&file, objects, is_netcdf, &mut input)?;
        let dimensions = dimensions_of(&datasets);

        let allowed = Allowed { hdf5: options.follow_links, raw: options.follow_links && path.is_some() };
        let mut importer =
            Importer { file, is_netcdf, allowed, dimensions, scratch: None, input, variables: Vec::new() };
        for dataset in datasets.into_iter().filter(|dataset| !is_bare_dimension(&dataset.attributes)) {
            let name = dataset.name.clone();
            importer.add(dataset).map_err(|error| error.about(name.escape_debug()))?;
        }
        variables::add_variables(importer.variables, &mut importer.input)?;
        Ok(importer.input)
    })
}
