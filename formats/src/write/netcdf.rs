//! What NetCDF-4 adds to HDF5: a dimension scale for each axis, and rules for names.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{c_char, c_uint};

use hdf5_metno_sys::h5::herr_t;
use hdf5_metno_sys::h5d::{H5Dcreate2, H5Dopen2};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::{H5P_CLS_DATASET_CREATE, H5Pcreate, H5Pset_chunk};
use ndlake_core::{Attributes, DType, Result, TypedAttribute, fail, without_notes};

use super::hdf5_cells::put_attribute;
use super::hdf5_dataset::Variable;
use crate::hdf5::library::{DEFAULT, Id, UNLIMITED, c_string, h5, h5_id};
use crate::hdf5::types::number_type;
use crate::hdf5::{BARE_DIMENSION, NOT_A_COORDINATE};
use crate::input::join;
use crate::netcdf::unlimited_names;

unsafe extern "C" {
    fn H5DSset_scale(scale: hid_t, name: *const c_char) -> herr_t;
    fn H5DSattach_scale(dataset: hid_t, scale: hid_t, axis: c_uint) -> herr_t;
}

/// The library's `NC_MAX_NAME` is 256, but it reads a name of just that length back wrongly.
const MAX_NAME_BYTES: usize = 255;

type Groups<'a> = BTreeMap<&'a str, Attributes>;

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

fn is_coordinate(variable: &Variable<'_>) -> bool {
    matches!(&variable.axes[..], [(dim, _)] if dim == split(&variable.name).1)
}

/// Refuses a path whose last part netCDF's library could not read.
fn check_name(path: &str) -> Result<()> {
    let name = split(path).1;
    if name.len() > MAX_NAME_BYTES {
        fail!(
            Invalid,
            "the name {name:?} has {} bytes, and NetCDF allows {MAX_NAME_BYTES}; rename it, or write .h5",
            name.len()
        );
    }
    Ok(())
}

fn check_attribute_names(attributes: &Attributes) -> Result<()> {
    without_notes(attributes).keys().try_for_each(|key| check_name(&key.replace('/', "_")))
}

/// The path of each variable's dimensions: that of the nearest coordinate that fits, or else one in its own group.
fn dimension_paths(variables: &[Variable<'_>]) -> Vec<Vec<String>> {
    let coordinates: HashMap<&str, u64> =
        variables.iter().filter(|own| is_coordinate(own)).map(|own| (&*own.name, own.axes[0].1)).collect();
    let path = |group: &str, (dim, len): &(String, u64)| {
        let around = std::iter::successors(Some(group), |group| (!group.is_empty()).then(|| split(group).0));
        let nearest = around.map(|group| join(group, dim)).find(|path| coordinates.contains_key(&**path));
        nearest.filter(|path| coordinates[&**path] == *len).unwrap_or_else(|| join(group, dim))
    };
    variables.iter().map(|own| own.axes.iter().map(|axis| path(split(&own.name).0, axis)).collect()).collect()
}

struct Dimension {
    len: u64,
    /// The name of the first variable that has it.
    user: String,
    has_coordinate: bool,
    is_unlimited: bool,
}

impl Dimension {
    /// Makes its coordinate, or else a dataset that is never written, the scale with this number.
    fn write_scale(&self, file: &Id, path: &str, number: i32) -> Result<()> {
        let (scale, label) = if self.has_coordinate {
            (open(file, path)?, split(path).1.to_owned())
        } else {
            let creation = h5_id!(H5Pcreate(*H5P_CLS_DATASET_CREATE))?;
            if self.is_unlimited {
                h5!(H5Pset_chunk(creation.0, 1, [1].as_ptr()))?;
            }
            let space = Id::growing_space(&[self.len], &[if self.is_unlimited { UNLIMITED } else { self.len }])?;
            let name = c_string(path)?;
            let kind = number_type(DType::Float32)?;
            let scale = h5_id!(H5Dcreate2(file.0, name.as_ptr(), kind.0, space.0, DEFAULT, creation.0, DEFAULT))?;
            (scale, format!("{BARE_DIMENSION}{:10}", self.len))
        };
        let label = c_string(&label)?;
        h5!(H5DSset_scale(scale.0, label.as_ptr()))?;
        put_attribute(&scale, "_Netcdf4Dimid", TypedAttribute::flat(DType::Int32, number.to_le_bytes().into()), false)
    }
}

fn open(file: &Id, path: &str) -> Result<Id> {
    let path = c_string(path)?;
    h5_id!(H5Dopen2(file.0, path.as_ptr(), DEFAULT))
}

/// Each dimension by its path. `paths` has those of each variable's axes.
fn dimensions<'a>(
    variables: &[Variable<'_>],
    paths: &'a [Vec<String>],
    groups: &Groups<'_>,
) -> Result<BTreeMap<&'a str, Dimension>> {
    let noted = |(group, attributes): (&&str, &Attributes)| {
        Vec::from_iter(unlimited_names(attributes).iter().map(|name| join(group, name)))
    };
    let unlimited = BTreeSet::from_iter(groups.iter().flat_map(noted));
    let mut dimensions = BTreeMap::new();
    for (variable, own) in variables.iter().zip(paths) {
        for (path, &(_, len)) in own.iter().zip(&variable.axes) {
            check_name(path)?;
            if groups.contains_key(&**path) {
                fail!(
                    Invalid,
                    "{path:?} is both a dimension and a group, which NetCDF does not allow; rename one, or write .h5"
                );
            }
            let known = dimensions.entry(&**path).or_insert_with(|| Dimension {
                len,
                user: variable.name.clone(),
                has_coordinate: false,
                is_unlimited: unlimited.contains(path),
            });
            if known.len != len {
                fail!(
                    Invalid,
                    "the dimension {path:?} has {} steps in {:?} and {len} in {:?}, which NetCDF does not allow; rename one, or write .h5",
                    known.len,
                    known.user,
                    variable.name
                );
            }
            known.has_coordinate |= is_coordinate(variable);
        }
    }
    Ok(dimensions)
}

/// Writes the variables and their dimensions to a file that has the groups.
pub(super) fn write_variables(file: &Id, mut variables: Vec<Variable<'_>>, groups: &Groups<'_>) -> Result<()> {
    groups
        .iter()
        .try_for_each(|(group, attributes)| check_name(group).and_then(|()| check_attribute_names(attributes)))?;
    let paths = dimension_paths(&variables);
    let dimensions = dimensions(&variables, &paths, groups)?;
    for variable in &mut variables {
        if !is_coordinate(variable) && dimensions.contains_key(&*variable.name) {
            variable.name = join(split(&variable.name).0, &format!("{NOT_A_COORDINATE}{}", split(&variable.name).1));
        }
        check_name(&variable.type_name().unwrap_or_else(|| variable.name.clone()))?;
        check_attribute_names(&variable.attributes)?;
    }
    for (variable, own) in variables.iter().zip(&paths) {
        let unlimited = Vec::from_iter((0..own.len()).filter(|&axis| dimensions[&*own[axis]].is_unlimited));
        variable
            .write(file, true, &unlimited)
            .map_err(|error| error.about(format_args!("tensor {:?}", variable.name)))?;
    }
    for (number, (path, dimension)) in (0..).zip(&dimensions) {
        dimension.write_scale(file, path, number)?;
    }
    for (variable, own) in variables.iter().zip(&paths).filter(|(variable, _)| !is_coordinate(variable)) {
        let dataset = open(file, &variable.name)?;
        for (axis, path) in (0..).zip(own) {
            let scale = open(file, path)?;
            h5!(H5DSattach_scale(dataset.0, scale.0, axis))?;
        }
    }
    Ok(())
}
