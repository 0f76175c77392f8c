//! HDF5, and NetCDF-4, which adds a dimension scale for each axis.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{c_char, c_uint};
use std::path::Path;

use hdf5_metno_sys::h5::herr_t;
use hdf5_metno_sys::h5d::{H5Dcreate2, H5Dopen2, H5Dwrite};
use hdf5_metno_sys::h5f::{H5F_ACC_EXCL, H5F_libver_t, H5F_scope_t, H5Fcreate, H5Fflush};
use hdf5_metno_sys::h5g::{H5Gcreate2, H5Gopen2};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::*;
use hdf5_metno_sys::h5t::H5Tcommit2;
use ndlake_core::{Attributes, DType, DenseSource, Error, Region, Result, Slice, TypedAttribute, fail};

use super::hdf5_cells::{Conversion, Form, cast_fill_value, put_attribute, put_attributes};
use super::output::{chunk_shape, chunk_slabs, dimension_names, nodes};
use crate::hdf5::library::{DEFAULT, Id, c_string, h5, h5_id};
use crate::hdf5::types::number_type;
use crate::hdf5::{BARE_DIMENSION, NOT_A_COORDINATE};
use crate::input::join;

unsafe extern "C" {
    fn H5DSset_scale(scale: hid_t, name: *const c_char) -> herr_t;
    fn H5DSattach_scale(dataset: hid_t, scale: hid_t, axis: c_uint) -> herr_t;
}

/// NetCDF can add only to files that keep the order in which things were made.
fn ordered(class: &hid_t, has_links: bool) -> Result<Id> {
    let (creation, order) = (h5_id!(H5Pcreate(*class))?, H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED);
    if has_links {
        h5!(H5Pset_link_creation_order(creation.0, order))?;
    }
    h5!(H5Pset_attr_creation_order(creation.0, order)).map(|_| creation)
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

struct Variable<'a> {
    /// Its path in the file.
    name: String,
    slice: &'a Slice,
    form: Form,
    attributes: Attributes,
    /// The name and the length of each axis, that of the characters too.
    axes: Vec<(String, u64)>,
}

impl Variable<'_> {
    fn is_coordinate(&self) -> bool {
        matches!(&self.axes[..], [(dim, _)] if dim == split(&self.name).1)
    }

    fn write(&self, file: &Id, is_netcdf: bool) -> Result<()> {
        let (dtype, chunks, name) = (self.slice.dtype(), chunk_shape(self.slice), c_string(&self.name)?);
        let (shape, creation) =
            (Vec::from_iter(self.axes.iter().map(|axis| axis.1)), ordered(H5P_CLS_DATASET_CREATE, false)?);
        if !dtype.is_text() && Region::whole(&shape).volume() > 64 {
            h5!(H5Pset_chunk(creation.0, chunks.len() as i32, chunks.as_ptr()))?;
            h5!(H5Pset_shuffle(creation.0)).and_then(|_| h5!(H5Pset_deflate(creation.0, 1)))?;
        }
        if is_netcdf && self.form.is_custom {
            let own = c_string(&format!("{}_type", self.name))?;
            h5!(H5Tcommit2(file.0, own.as_ptr(), self.form.kind.0, DEFAULT, DEFAULT, DEFAULT))?;
        }
        let (kind, space) = (self.form.kind.0, Id::space(&shape)?);
        let dataset = h5_id!(H5Dcreate2(file.0, name.as_ptr(), kind, space.0, DEFAULT, creation.0, DEFAULT))?;
        put_attributes(&dataset, &self.attributes, is_netcdf)?;
        let width = if let Conversion::Padded(width) = self.form.conversion { width as u64 } else { 1 };
        let step = if dtype.is_text() { vec![1; chunks.len()] } else { chunks };
        for mut slab in chunk_slabs(self.slice, &step, width) {
            let cells = self.slice.read(&slab)?.into_bytes()?;
            slab.origin.resize(shape.len(), 0);
            slab.extent.resize(shape.len(), width);
            let (memory, stored) = (Id::space(&slab.extent)?, Id::space(&shape)?.selecting(&slab)?);
            self.form.with_items(dtype, &cells, |items| {
                h5!(H5Dwrite(dataset.0, kind, memory.0, stored.0, DEFAULT, items.as_ptr().cast())).map(drop)
            })?;
        }
        h5!(H5Fflush(dataset.0, H5F_scope_t::H5F_SCOPE_LOCAL)).map(drop)
    }
}

/// The path of each variable's dimensions: that of the nearest coordinate that fits, or else one in its own group.
fn dimension_paths(variables: &[Variable<'_>]) -> Vec<Vec<String>> {
    let coordinates: HashMap<&str, u64> =
        variables.iter().filter(|own| own.is_coordinate()).map(|own| (&*own.name, own.axes[0].1)).collect();
    let path = |group: &str, (dim, len): &(String, u64)| {
        let around = std::iter::successors(Some(group), |group| (!group.is_empty()).then(|| split(group).0));
        let nearest = around.map(|group| join(group, dim)).find(|path| coordinates.contains_key(&**path));
        nearest.filter(|path| coordinates[&**path] == *len).unwrap_or_else(|| join(group, dim))
    };
    variables.iter().map(|own| own.axes.iter().map(|axis| path(split(&own.name).0, axis)).collect()).collect()
}

fn write_netcdf(file: &Id, mut variables: Vec<Variable<'_>>) -> Result<()> {
    let (paths, mut dimensions) = (dimension_paths(&variables), BTreeMap::new());
    for (variable, own) in variables.iter().zip(&paths) {
        for (path, &(_, len)) in own.iter().zip(&variable.axes) {
            let (known, other, has_coordinate) = dimensions.entry(path).or_insert((len, variable.name.clone(), false));
            if *known != len {
                fail!(
                    Invalid,
                    "the dimension {path:?} has {known} steps in {other:?} and {len} in {:?}, which NetCDF does not allow; rename one, or write .h5",
                    variable.name
                );
            }
            *has_coordinate |= variable.is_coordinate();
        }
    }
    for variable in &mut variables {
        if !variable.is_coordinate() && dimensions.contains_key(&variable.name) {
            variable.name = join(split(&variable.name).0, &format!("{NOT_A_COORDINATE}{}", split(&variable.name).1));
        }
        variable.write(file, true).map_err(|error| error.about(format_args!("tensor {:?}", variable.name)))?;
    }
    let open = |path: &str| c_string(path).and_then(|path| h5_id!(H5Dopen2(file.0, path.as_ptr(), DEFAULT)));
    for (number, (path, (len, _, has_coordinate))) in (0i32..).zip(dimensions) {
        let (name, kind, space) = (c_string(path)?, number_type(DType::Float32)?, Id::space(&[len])?);
        let (scale, label) = match has_coordinate {
            true => (open(path)?, c_string(split(path).1)?),
            false => (
                h5_id!(H5Dcreate2(file.0, name.as_ptr(), kind.0, space.0, DEFAULT, DEFAULT, DEFAULT))?,
                c_string(&format!("{BARE_DIMENSION}{len:10}"))?,
            ),
        };
        h5!(H5DSset_scale(scale.0, label.as_ptr()))?;
        put_attribute(&scale, "_Netcdf4Dimid", TypedAttribute::flat(DType::Int32, number.to_le_bytes().into()), false)?;
    }
    for (variable, own) in variables.iter().zip(&paths).filter(|(variable, _)| !variable.is_coordinate()) {
        for (axis, path) in (0..).zip(own) {
            let (dataset, scale) = (open(&variable.name)?, open(path)?);
            h5!(H5DSattach_scale(dataset.0, scale.0, axis))?;
        }
    }
    Ok(())
}

pub(super) fn write(
    slices: &[(String, Slice)],
    groups: &[(String, Attributes)],
    path: &Path,
    is_netcdf: bool,
) -> Result<()> {
    let mut groups = nodes(slices, groups, "HDF5")?;
    let Some(name) = path.to_str().map(c_string).transpose()? else { fail!(Invalid, "the path {path:?} is not UTF-8") };
    let (access, creation) = (h5_id!(H5Pcreate(*H5P_CLS_FILE_ACCESS))?, ordered(H5P_CLS_FILE_CREATE, true)?);
    // What every reader since 2008 opens.
    h5!(H5Pset_libver_bounds(access.0, H5F_libver_t::H5F_LIBVER_V18, H5F_libver_t::H5F_LIBVER_V18))?;
    h5!(H5Pset_file_locking(access.0, Default::default(), Default::default()))?;
    let file = h5_id!(H5Fcreate(name.as_ptr(), H5F_ACC_EXCL, creation.0, access.0))?;
    if is_netcdf {
        groups
            .entry("")
            .or_default()
            .insert("_NCProperties".to_owned(), concat!("version=2,ndlake=", env!("CARGO_PKG_VERSION")).into());
    }
    for (group, attributes) in groups {
        let (name, creation) = (c_string(&format!("/{group}"))?, ordered(H5P_CLS_GROUP_CREATE, true)?);
        let made = match group {
            "" => h5_id!(H5Gopen2(file.0, name.as_ptr(), DEFAULT)),
            _ => h5_id!(H5Gcreate2(file.0, name.as_ptr(), DEFAULT, creation.0, DEFAULT)),
        };
        made.and_then(|made| put_attributes(&made, &attributes, is_netcdf))
            .map_err(|error| error.about(format_args!("group {group:?}")))?;
    }
    let mut variables = Vec::new();
    for (name, slice) in slices {
        let (spec, dims) = (slice.tensor().spec(), dimension_names(name, slice));
        let mut attributes = spec.attributes.clone();
        let form = Form::of(slice, &mut attributes, is_netcdf)
            .map_err(|error: Error| error.about(format_args!("tensor {name:?}")))?;
        if is_netcdf {
            cast_fill_value(&mut attributes, spec.dtype);
        } else if !spec.dims.is_empty() && !dims.is_empty() {
            attributes.insert("DIMENSION_LABELS".to_owned(), dims.clone().into());
        }
        let axes = dims
            .iter()
            .map(|dim| dim.replace('/', "_"))
            .zip(slice.shape().iter().copied())
            .chain(form.characters.clone())
            .collect();
        variables.push(Variable { name: name.clone(), slice, form, attributes, axes });
    }
    if is_netcdf {
        write_netcdf(&file, variables)?;
    } else {
        variables.iter().try_for_each(|own| {
            own.write(&file, false).map_err(|error| error.about(format_args!("tensor {:?}", own.name)))
        })?;
    }
    h5!(H5Fflush(file.0, H5F_scope_t::H5F_SCOPE_GLOBAL)).map(drop)
}
