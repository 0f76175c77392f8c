//! A file of HDF5, or of NetCDF-4 as its convention.

use std::path::Path;

use hdf5_metno_sys::h5f::{H5F_ACC_EXCL, H5F_libver_t, H5F_scope_t, H5Fcreate, H5Fflush};
use hdf5_metno_sys::h5g::{H5Gcreate2, H5Gopen2};
use hdf5_metno_sys::h5p::*;
use ndlake_core::{Attributes, DenseSource, Error, Result, Slice, fail};

use super::library::{DEFAULT, c_string, h5, h5_id};
use super::read::SCALE_NOTE;
use super::write_cells::{Form, cast_fill_value, put_attributes};
use super::write_dataset::{Variable, ordered};
use super::write_netcdf4 as netcdf;
use crate::sink::labelled::attributes_among;
use crate::sink::output::{dimension_names, nodes};

pub(crate) fn write(
    slices: &[(String, Slice)],
    groups: &[(String, Attributes)],
    path: &Path,
    is_netcdf: bool,
) -> Result<()> {
    let mut groups = nodes(slices, groups, "HDF5")?;
    let Some(name) = path.to_str().map(c_string).transpose()? else { fail!(Invalid, "the path {path:?} is not UTF-8") };
    let access = h5_id!(H5Pcreate(*H5P_CLS_FILE_ACCESS))?;
    let creation = ordered(H5P_CLS_FILE_CREATE, true)?;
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
    for (&group, attributes) in &groups {
        let name = c_string(&format!("/{group}"))?;
        let creation = ordered(H5P_CLS_GROUP_CREATE, true)?;
        let made = match group {
            "" => h5_id!(H5Gopen2(file.0, name.as_ptr(), DEFAULT)),
            _ => h5_id!(H5Gcreate2(file.0, name.as_ptr(), DEFAULT, creation.0, DEFAULT)),
        };
        made.and_then(|made| put_attributes(&made, attributes, is_netcdf))
            .map_err(|error| error.about(format_args!("group {group:?}")))?;
    }
    let mut variables = Vec::new();
    for (name, slice) in slices {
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
        if let Some(scale_name) = attributes.remove(SCALE_NOTE).filter(|_| !is_netcdf) {
            attributes.extend([("CLASS".to_owned(), "DIMENSION_SCALE".into()), ("NAME".to_owned(), scale_name)]);
        }
        let axes = dims
            .iter()
            .map(|dim| if is_netcdf { netcdf::dimension_name(dim, &groups) } else { dim.replace('/', "_") })
            .zip(slice.shape().iter().copied())
            .chain(form.characters.clone())
            .collect();
        variables.push(Variable { name: name.clone(), slice, form, attributes, axes });
    }
    if is_netcdf {
        netcdf::write_variables(&file, variables, &groups)?;
    } else {
        variables.iter().try_for_each(|own| {
            own.write(&file, false, &[]).map_err(|error| error.about(format_args!("tensor {:?}", own.name)))
        })?;
    }
    h5!(H5Fflush(file.0, H5F_scope_t::H5F_SCOPE_GLOBAL)).map(drop)
}
