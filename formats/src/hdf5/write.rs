//! Exporting slices to an HDF5 file, or to a NetCDF-4 file, which is HDF5 with further conventions.
//!
//! A tensor's *form* is its HDF5 type, with the conversion of its cells to that type.

use std::path::Path;

use hdf5_metno_sys::h5f::{H5F_ACC_EXCL, H5F_libver_t, H5F_scope_t, H5Fcreate, H5Fflush};
use hdf5_metno_sys::h5g::{H5Gcreate2, H5Gopen2};
use hdf5_metno_sys::h5p::*;
use ndlake_core::{Attributes, DenseSource, Error, Result, Slice, fail};

use super::library::{DEFAULT, Id, c_string, h5, h5_id};
use super::read::SCALE_NOTE;
use super::write_cells::{Form, cast_fill_value, put_attributes};
use super::write_dataset::{Variable, ordered};
use super::write_netcdf4::{self as netcdf, Groups};
use crate::sink::labelled::attributes_among;
use crate::sink::output::{dimension_names, nodes};

pub(crate) fn write(
    slices: &[(String, Slice)],
    groups: &[(String, Attributes)],
    path: &Path,
    is_netcdf: bool,
) -> Result<()> {
    let mut groups = nodes(slices, groups, "HDF5")?;
    let file = create_file(path)?;
    if is_netcdf {
        let properties = concat!("version=2,ndlake=", env!("CARGO_PKG_VERSION"));
        groups.entry("").or_default().insert("_NCProperties".to_owned(), properties.into());
    }
    write_groups(&file, &groups, is_netcdf)?;

    let mut variables = Vec::new();
    for (name, slice) in slices {
        variables.push(plan_variable(name, slice, slices, &groups, is_netcdf)?);
    }
    if is_netcdf {
        netcdf::write_variables(&file, variables, &groups)?;
    } else {
        for variable in &variables {
            variable
                .write(&file, false, &[])
                .map_err(|error| error.about(format_args!("tensor {:?}", variable.name)))?;
        }
    }
    h5!(H5Fflush(file.0, H5F_scope_t::H5F_SCOPE_GLOBAL)).map(drop)
}

fn create_file(path: &Path) -> Result<Id> {
    let Some(name) = path.to_str().map(c_string).transpose()? else { fail!(Invalid, "the path {path:?} is not UTF-8") };
    let access = h5_id!(H5Pcreate(*H5P_CLS_FILE_ACCESS))?;
    let creation = ordered(H5P_CLS_FILE_CREATE, true)?;
    // Every reader since 2008 opens the format of HDF5 1.8.
    h5!(H5Pset_libver_bounds(access.0, H5F_libver_t::H5F_LIBVER_V18, H5F_libver_t::H5F_LIBVER_V18))?;
    h5!(H5Pset_file_locking(access.0, Default::default(), Default::default()))?;
    h5_id!(H5Fcreate(name.as_ptr(), H5F_ACC_EXCL, creation.0, access.0))
}

fn write_groups(file: &Id, groups: &Groups<'_>, is_netcdf: bool) -> Result<()> {
    for (&group, attributes) in groups {
        let name = c_string(&format!("/{group}"))?;
        let creation = ordered(H5P_CLS_GROUP_CREATE, true)?;
        let opened = match group {
            "" => h5_id!(H5Gopen2(file.0, name.as_ptr(), DEFAULT)),
            _ => h5_id!(H5Gcreate2(file.0, name.as_ptr(), DEFAULT, creation.0, DEFAULT)),
        };
        opened
            .and_then(|opened| put_attributes(&opened, attributes, is_netcdf))
            .map_err(|error| error.about(format_args!("group {group:?}")))?;
    }
    Ok(())
}

/// Chooses the type, attributes and axes that `slice`, which is one of `slices`, gets in the file.
fn plan_variable<'a>(
    name: &str,
    slice: &'a Slice,
    slices: &[(String, Slice)],
    groups: &Groups<'_>,
    is_netcdf: bool,
) -> Result<Variable<'a>> {
    let spec = slice.tensor().spec();
    let dims = dimension_names(name, slice);
    let mut attributes = attributes_among(slice, slices);
    let form = Form::of(slice, &mut attributes, is_netcdf)
        .map_err(|error: Error| error.about(format_args!("tensor {name:?}")))?;

    if is_netcdf {
        cast_fill_value(&mut attributes, spec.dtype);
    } else if !spec.dims.is_empty() && !dims.is_empty() {
        attributes.insert("DIMENSION_LABELS".to_owned(), dims.clone().into());
    }
    // A tensor that was imported from a dimension scale of plain HDF5 has the scale's name in this attribute.
    let scale_name = attributes.remove(SCALE_NOTE);
    if !is_netcdf && let Some(scale_name) = scale_name {
        attributes.insert("CLASS".to_owned(), "DIMENSION_SCALE".into());
        attributes.insert("NAME".to_owned(), scale_name);
    }

    let axes = dims
        .iter()
        .map(|dim| if is_netcdf { netcdf::dimension_name(dim, groups) } else { dim.replace('/', "_") })
        .zip(slice.shape().iter().copied())
        .chain(form.characters.clone())
        .collect();
    Ok(Variable { name: name.to_owned(), slice, form, attributes, axes })
}
