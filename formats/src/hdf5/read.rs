//! From datasets to tensors: their names, dimensions and chunks.

use std::collections::HashMap;
use std::sync::Arc;

use hdf5_metno_sys::h5d::{H5Dget_space, H5Dget_type};
use hdf5_metno_sys::h5o::H5Oopen;
use hdf5_metno_sys::h5s::{H5S_class_t, H5Sget_simple_extent_type};
use ndlake_core::{Attributes, DType, Files, Region, Result, TypedAttribute, slabs};

use super::attributes;
use super::dataset::{Dataset, OpenFile, Storage};
use super::driver::{ROOT, Reach, open_file};
use super::library::{DEFAULT, Id, UNLIMITED, h5, h5_id};
use super::types::{ENUM_KEY, Item, parts};
use super::walk::{Allowed, Identity, Object, Walk, describe, name_of, out_of_reach};
use crate::source::blob::{Blob, Scratch};
use crate::source::input::{Input, InputTensor, ReadOptions, join};
use crate::source::record::Stored;
use crate::source::spooled::{Spooled, ragged};
use crate::source::variables::{self, Variable};

/// How NetCDF begins the `NAME` of a dimension scale that only gives a length.
pub(crate) const BARE_DIMENSION: &str = "This is a netCDF dimension but not a netCDF variable.";
/// What it puts before the name of a variable that is not the coordinate of its namesake dimension.
pub(crate) const NOT_A_COORDINATE: &str = "_nc4_non_coord_";
/// Keeps the `NAME` of a dimension scale outside NetCDF, for an export to HDF5.
pub(crate) const SCALE_NOTE: &str = "_ndlake:scale";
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

/// Notes the groups in `input`, and returns the datasets.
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
        dimensions.iter_mut().take(is_scale.into()).for_each(|first| *first = Some(object.identity));
        all.push(Described {
            name: name.replace(NOT_A_COORDINATE, ""),
            object,
            attributes,
            shape,
            dimensions,
            is_scale,
        });
    }
    // A scale cannot have scales, so a coordinate of several axes lists the numbers of its dimensions.
    let numbers = |dataset: &Described, key| {
        TypedAttribute::of(&dataset.attributes, key)
            .filter(|typed| !typed.dtype.is_text())
            .map(|typed| typed.dtype.to_i64s(&typed.cells))
    };
    let scales = all.iter().filter(|dataset| dataset.is_scale);
    let numbered: HashMap<i64, Identity> =
        scales.filter_map(|scale| Some((*numbers(scale, "_Netcdf4Dimid")?.first()?, scale.object.identity))).collect();
    for dataset in &mut all {
        for (number, dimension) in
            numbers(dataset, "_Netcdf4Coordinates").unwrap_or_default().iter().zip(&mut dataset.dimensions)
        {
            *dimension = dimension.or(numbered.get(number).copied());
        }
    }
    Ok(all)
}

/// The file's own chunks where they were chosen for a way of reading, so that each is decoded once.
fn chunks_like(chunks: &[u64], shape: &[u64], size: u64) -> Option<Vec<u64>> {
    let bytes = |chunks: &[u64]| Region::whole(chunks).volume().saturating_mul(size);
    let mut grown = Some(chunks.to_vec())
        .filter(|chunks| chunks.len() == shape.len() && chunks.len() > 1 && !chunks.contains(&0))?;
    if bytes(shape.get(1..)?).saturating_mul(chunks[0]) <= 16 << 20 && bytes(chunks) < 128 << 10 {
        return None;
    }
    for axis in (0..shape.len()).rev().filter(|_| bytes(chunks) < 128 << 10) {
        grown[axis] *= ((1 << 20) / bytes(&grown)).clamp(1, shape[axis].div_ceil(chunks[axis]).max(1));
    }
    (bytes(&grown) <= 16 << 20).then_some(grown)
}

struct Importer {
    file: Arc<OpenFile>,
    is_netcdf: bool,
    allowed: Allowed,
    /// The name of each dimension, and its length, which is that of its longest variable.
    dimensions: HashMap<Identity, (String, u64)>,
    scratch: Option<Scratch>,
    input: Input,
    variables: Vec<Variable>,
}

impl Importer {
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
            let (cells, own) = dataset.cells(&slab)?;
            values.push(scratch, &cells).and_then(|()| lengths.push(scratch, bytemuck::cast_slice(&own)))?;
        }
        let count = values.count();
        let [mut values, lengths] =
            ragged(name, lengths.into_source(dataset.shape.clone())?, values.into_source(vec![count])?, dims)?;
        values.options.attributes = Some(attributes);
        self.input.tensors.extend([values, lengths]);
        Ok(())
    }

    fn add(
        &mut self,
        Described { object, name, mut attributes, shape: stored, dimensions, is_scale }: Described,
    ) -> Result<()> {
        let opened = self.file.dataset(&object.path)?;
        let parts = parts(&h5_id!(H5Dget_type(opened.0))?, self.is_netcdf)?;
        let storage = Storage::of(
            &opened,
            parts.iter().all(|(_, part)| part.as_ref().is_ok_and(|part| matches!(part.item, Item::Fixed(_)))),
        )?;
        let unknown = storage
            .unknown_filter
            .map(|id| format!("ndlake cannot undo its HDF5 filter {id}; repack it with h5repack"));
        if let Some(reason) = out_of_reach(&self.file.root, &opened, self.allowed, 0)?.or(unknown) {
            self.input.skip_because(&name, reason);
            return Ok(());
        }
        let known: Vec<_> = dimensions.iter().map(|dimension| self.dimensions.get(dimension.as_ref()?)).collect();
        let shape = Vec::from_iter(
            known
                .iter()
                .zip(&stored)
                .map(|(known, &len)| known.filter(|_| self.is_netcdf).map_or(len, |known| known.1)),
        );
        let labels = TypedAttribute::of(&attributes, "DIMENSION_LABELS").filter(|labels| labels.dtype == DType::String);
        let labels = Vec::from_iter(
            labels.iter().flat_map(|labels| labels.dtype.split(&labels.cells).map(|label| labels.dtype.format(label))),
        );
        let dim = |axis: usize| {
            labels.get(axis).filter(|label| !label.is_empty()).or(known[axis].map(|known| &known.0)).cloned()
        };
        let is_named = self.is_netcdf || (0..shape.len()).any(|axis| dim(axis).is_some());
        let dims = is_named
            .then(|| Vec::from_iter((0..shape.len()).map(|axis| dim(axis).unwrap_or_else(|| format!("d{axis}")))));
        remove(&mut attributes, &BOOKKEEPING);
        remove(&mut attributes, &["DIMENSION_LABELS"]);
        if is_scale {
            attributes.remove("CLASS");
            let scale_name = attributes.remove("NAME").unwrap_or_else(|| "".into());
            attributes.extend((!self.is_netcdf).then(|| (SCALE_NOTE.to_owned(), scale_name)));
        }
        if parts.iter().any(|(field, _)| !field.is_empty()) {
            self.input.groups.push((name.clone(), std::mem::take(&mut attributes)));
        }
        for (field, part) in parts {
            let name = join(&name, &field);
            let mut attributes = attributes.clone();
            let mut part = match part {
                Ok(part) => part,
                Err(kind) => {
                    self.input.skip(&name, kind);
                    continue;
                }
            };
            attributes.extend(part.labels.take().map(|labels| (ENUM_KEY.to_owned(), labels.into())));
            let is_characters = self.is_netcdf && matches!(part.item, Item::Fixed(Stored::Padded(_, 1)));
            if is_characters {
                part.item = Item::Fixed(Stored::Number(DType::UInt8, false));
            }
            let short = name.rsplit('/').next().unwrap_or_default();
            let inner = (0..part.inner.len()).map(|axis| format!("{short}_d{}", shape.len() + axis));
            let dims = dims.clone().map(|dims| dims.into_iter().chain(inner).collect());
            let shape = [&shape[..], &part.inner].concat();
            let dtype = part.dtype();
            let chunks = chunks_like(&storage.chunks, &shape, dtype.size() as u64)
                .filter(|_| !dtype.is_text() && !is_characters);
            let dataset = Dataset {
                index: Default::default(),
                file: self.file.clone(),
                path: object.path.clone(),
                field,
                part,
                storage: storage.clone(),
                stored: stored.clone(),
                shape,
            };
            if let Item::Ragged(_) = dataset.part.item {
                self.add_ragged(&name, &dataset, dims, attributes)?;
            } else if self.is_netcdf {
                self.variables.push(Variable {
                    name,
                    dims: dims.unwrap_or_default(),
                    attributes,
                    chunks,
                    is_characters,
                    source: Box::new(dataset),
                });
            } else {
                let mut tensor = InputTensor::dense(Some(name), dataset)?;
                (tensor.options.attributes, tensor.options.dims, tensor.options.chunks) =
                    (Some(attributes), dims, chunks);
                self.input.tensors.push(tensor);
            }
        }
        Ok(())
    }
}

/// `folder` is around the file if links to others are followed, and `path` is its place on disk if it has one.
pub(crate) fn open(blob: &Blob, folder: Option<Files>, path: Option<&str>, options: &ReadOptions) -> Result<Input> {
    let reach = Arc::new(Reach { blob: blob.clone(), folder });
    reach.within(|| {
        let file = Arc::new(OpenFile::new(open_file(ROOT)?, reach.clone(), path, options.store.memory_budget)?);
        let mut input = Input::default();
        let mut walk =
            Walk { follows_links: options.follow_links, input: &mut input, found: Vec::new(), ancestors: Vec::new() };
        walk.visit(&h5_id!(H5Oopen(file.root.0, c"/".as_ptr(), DEFAULT))?, c"/".to_owned())?;
        let is_netcdf = is_netcdf(&file, &walk.found)?;
        let objects = walk.found;
        let datasets = describe_all(&file, objects, is_netcdf, &mut input)?;
        let short = |name: &str| name.rsplit('/').next().unwrap_or_default().to_owned();
        let scales = datasets.iter().filter(|dataset| dataset.is_scale);
        let mut dimensions: HashMap<_, _> =
            scales.map(|scale| (scale.object.identity, (short(&scale.name), 0))).collect();
        for (dimension, &len) in datasets.iter().flat_map(|dataset| dataset.dimensions.iter().zip(&dataset.shape)) {
            dimension
                .and_then(|dimension| dimensions.get_mut(&dimension))
                .into_iter()
                .for_each(|known| known.1 = known.1.max(len));
        }
        let allowed = Allowed { hdf5: options.follow_links, raw: options.follow_links && path.is_some() };
        let mut importer =
            Importer { file, is_netcdf, allowed, dimensions, scratch: None, input, variables: Vec::new() };
        for dataset in datasets.into_iter().filter(|dataset| !is_bare_dimension(&dataset.attributes)) {
            let name = dataset.name.clone();
            importer.add(dataset).map_err(|error| error.about(name.escape_debug()))?;
        }
        variables::add_variables(importer.variables, &mut importer.input).map(|()| importer.input)
    })
}
