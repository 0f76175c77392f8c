//! What NetCDF-4 adds to HDF5: a dimension scale for each axis, and rules for names.
//!
//! A *scale* is the dataset that stands for a dimension: the dimension's coordinate, or else an empty placeholder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_uint};

use hdf5_metno_sys::h5::herr_t;
use hdf5_metno_sys::h5d::{H5Dcreate2, H5Dopen2};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::{H5P_CLS_DATASET_CREATE, H5Pcreate, H5Pset_chunk};
use ndlake_core::{
    Attributes, DType, DenseSource, Result, TensorSpec, TypedAttribute, fail, split_name, without_notes,
};
use ndlake_dataset::Group;
use ndlake_dataset::internal::FRAMES;

use super::library::{DEFAULT, Id, UNLIMITED, c_string, h5, h5_id};
use super::read::{BARE_DIMENSION, NOT_A_COORDINATE};
use super::types::number_type;
use super::write_cells::put_attribute;
use super::write_dataset::Variable;
use crate::source::input::join;
use crate::source::variables::unlimited_names;

unsafe extern "C" {
    fn H5DSset_scale(scale: hid_t, name: *const c_char) -> herr_t;
    fn H5DSattach_scale(dataset: hid_t, scale: hid_t, axis: c_uint) -> herr_t;
}

/// The library's `NC_MAX_NAME` is 256, but it reads a name of just that length back wrongly.
const MAX_NAME_BYTES: usize = 255;

/// The attributes of each group of the file, by its path.
pub(super) type Groups<'a> = BTreeMap<&'a str, Attributes>;

/// The name of a dimension in a file with these groups. AnnData has a group for each of its dimensions, which NetCDF
/// does not allow, so there `obs` is `n_obs`.
pub(super) fn dimension_name(dim: &str, groups: &Groups<'_>) -> String {
    let is_also_a_group = FRAMES.iter().any(|(name, frame)| *name == dim && groups.contains_key(frame));
    if is_also_a_group { format!("n_{dim}") } else { dim.replace('/', "_") }
}

/// Refuses a path whose last part netCDF's library could not read.
fn check_name(path: &str) -> Result<()> {
    let name = split_name(path).1;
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

/// Where a variable's dimensions are in the file.
struct Axes {
    /// For each axis the path of its coordinate, or else one in the variable's own group.
    paths: Vec<String>,
    /// Whether the variable is the coordinate, and so the scale, of its one dimension.
    is_scale: bool,
}

/// The [`Axes`] of each variable, in the same order.
fn axes_of(variables: &[Variable<'_>]) -> Result<Vec<Axes>> {
    let describe = |variable: &Variable<'_>| {
        let (dims, shape) = variable.axes.iter().cloned().unzip();
        let mut spec = TensorSpec::new(variable.slice.dtype(), shape);
        spec.dims = dims;
        (variable.name.clone(), spec)
    };
    let file = Group::described(variables.iter().map(describe))?;
    let axes = |variable: &Variable<'_>| {
        let path = |(axis, (dim, _)): (usize, &(String, u64))| {
            let coordinate = file.get(&variable.name).and_then(|own| file.coordinate_of(own, axis));
            let coordinate = coordinate.filter(|coordinate| coordinate.short_name() == dim);
            coordinate
                .map_or_else(|| join(split_name(&variable.name).0, dim), |coordinate| coordinate.name().to_owned())
        };
        let paths = Vec::from_iter(variable.axes.iter().enumerate().map(path));
        Axes { is_scale: paths == [&*variable.name], paths }
    };
    Ok(variables.iter().map(axes).collect())
}

struct Dimension {
    len: u64,
    /// The name of the first variable that has this dimension, for error messages.
    first_variable: String,
    has_coordinate: bool,
    is_unlimited: bool,
}

impl Dimension {
    /// Marks the dimension's coordinate as the scale with this number. A dimension that has no coordinate gets a
    /// dataset that is never written.
    fn write_scale(&self, file: &Id, path: &str, number: i32) -> Result<()> {
        let (scale, label) = if self.has_coordinate {
            (open(file, path)?, split_name(path).1.to_owned())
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

/// Collects the dimensions of all variables by path, and checks that the variables agree on their lengths. `axes` has
/// one entry for each variable.
fn dimensions<'a>(
    variables: &[Variable<'_>],
    axes: &'a [Axes],
    groups: &Groups<'_>,
) -> Result<BTreeMap<&'a str, Dimension>> {
    let noted = |(group, attributes): (&&str, &Attributes)| {
        Vec::from_iter(unlimited_names(attributes).iter().map(|name| join(group, name)))
    };
    let unlimited = BTreeSet::from_iter(groups.iter().flat_map(noted));
    let mut dimensions = BTreeMap::new();
    for (variable, own) in variables.iter().zip(axes) {
        for (path, &(_, len)) in own.paths.iter().zip(&variable.axes) {
            check_name(path)?;
            if groups.contains_key(&**path) {
                fail!(
                    Invalid,
                    "{path:?} is both a dimension and a group, which NetCDF does not allow; rename one, or write .h5"
                );
            }
            let known = dimensions.entry(&**path).or_insert_with(|| Dimension {
                len,
                first_variable: variable.name.clone(),
                has_coordinate: false,
                is_unlimited: unlimited.contains(path),
            });
            if known.len != len {
                fail!(
                    Invalid,
                    "the dimension {path:?} has {} steps in {:?} and {len} in {:?}, which NetCDF does not allow; rename one, or write .h5",
                    known.len,
                    known.first_variable,
                    variable.name
                );
            }
            known.has_coordinate |= own.is_scale;
        }
    }
    Ok(dimensions)
}

/// Writes the variables and their dimensions to a file in which the groups already exist.
pub(super) fn write_variables(file: &Id, mut variables: Vec<Variable<'_>>, groups: &Groups<'_>) -> Result<()> {
    for (group, attributes) in groups {
        check_name(group)?;
        check_attribute_names(attributes)?;
    }

    let axes = axes_of(&variables)?;
    let dimensions = dimensions(&variables, &axes, groups)?;
    for (variable, own) in variables.iter_mut().zip(&axes) {
        if !own.is_scale && dimensions.contains_key(&*variable.name) {
            // The scale of the dimension takes this path, so the variable needs another.
            let (group, name) = split_name(&variable.name);
            variable.name = join(group, &format!("{NOT_A_COORDINATE}{name}"));
        }
        check_name(&variable.type_name().unwrap_or_else(|| variable.name.clone()))?;
        check_attribute_names(&variable.attributes)?;
    }

    for (variable, Axes { paths, .. }) in variables.iter().zip(&axes) {
        let unlimited = Vec::from_iter((0..paths.len()).filter(|&axis| dimensions[&*paths[axis]].is_unlimited));
        variable
            .write(file, true, &unlimited)
            .map_err(|error| error.about(format_args!("tensor {:?}", variable.name)))?;
    }

    for (number, (path, dimension)) in (0..).zip(&dimensions) {
        dimension.write_scale(file, path, number)?;
    }
    for (variable, own) in variables.iter().zip(&axes).filter(|(_, own)| !own.is_scale) {
        let dataset = open(file, &variable.name)?;
        for (axis, path) in (0..).zip(&own.paths) {
            let scale = open(file, path)?;
            h5!(H5DSattach_scale(dataset.0, scale.0, axis))?;
        }
    }
    Ok(())
}
