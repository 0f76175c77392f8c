//! Writing one tensor as a dataset of HDF5 or a variable of NetCDF-4.
//!
//! A variable's *form* is its HDF5 type, with the conversion of its cells to that type. An *item* is one converted
//! cell, as the library takes it from memory.

use hdf5_metno_sys::h5d::{H5Dcreate2, H5Dwrite};
use hdf5_metno_sys::h5f::{H5F_scope_t, H5Fflush};
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::*;
use hdf5_metno_sys::h5t::H5Tcommit2;
use ndlake_core::{Attributes, DType, DenseSource, Region, Result, Slice};
use ndlake_dataset::internal::{DEFAULT_FILL_NOTE, default_fill};

use super::library::{DEFAULT, Id, UNLIMITED, c_string, h5, h5_id};
use super::write_cells::{Conversion, Form, TIME_BYTES, put_attributes, put_fill_value};
use crate::sink::output::{chunk_shape, chunk_slabs};

/// Creation properties of the given class that track the order in which attributes are made, and with `has_members`
/// also that of a group's members. NetCDF's library can add only to files that track both.
pub(super) fn ordered(class: &hid_t, has_members: bool) -> Result<Id> {
    let creation = h5_id!(H5Pcreate(*class))?;
    let order = H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED;
    if has_members {
        h5!(H5Pset_link_creation_order(creation.0, order))?;
    }
    h5!(H5Pset_attr_creation_order(creation.0, order))?;
    Ok(creation)
}

/// The cell that NetCDF's library gives to cells that were never written.
fn default_fill_cell(dtype: DType) -> Option<Vec<u8>> {
    let mut cell = Vec::new();
    dtype.encode(default_fill(dtype)?, &mut cell).ok().map(|()| cell)
}

/// A slice, with the name, type and attributes that it gets in the file.
pub(super) struct Variable<'a> {
    /// The path of the dataset in the file.
    pub name: String,
    pub slice: &'a Slice,
    pub form: Form,
    pub attributes: Attributes,
    /// The name and the length of each axis, including the extra axis of NetCDF's characters.
    pub axes: Vec<(String, u64)>,
}

impl Variable<'_> {
    /// The path under which the variable's type is stored, if NetCDF needs that type to have a name.
    pub fn type_name(&self) -> Option<String> {
        self.form.is_custom.then(|| format!("{}_type", self.name))
    }

    /// The properties with which the dataset is created. Only a chunked dataset can grow.
    fn creation(&self, shape: &[u64], can_grow: bool, fill: Option<&[u8]>) -> Result<Id> {
        let creation = ordered(H5P_CLS_DATASET_CREATE, false)?;
        let is_compressed = !self.slice.dtype().is_text() && Region::whole(shape).volume() > 64;
        if is_compressed || can_grow {
            let mut chunks = chunk_shape(self.slice);
            chunks.extend(shape[chunks.len()..].iter().map(|&characters| characters.max(1)));
            h5!(H5Pset_chunk(creation.0, chunks.len() as i32, chunks.as_ptr()))?;
        }
        if is_compressed {
            h5!(H5Pset_shuffle(creation.0))?;
            h5!(H5Pset_deflate(creation.0, 1))?;
        }
        if let Some(item) = fill {
            h5!(H5Pset_fill_value(creation.0, self.form.kind.0, item.as_ptr().cast()))?;
        }
        Ok(creation)
    }

    /// Creates the dataset, and writes its attributes and cells. `unlimited` has the numbers of the axes that can grow.
    pub fn write(&self, file: &Id, is_netcdf: bool, unlimited: &[usize]) -> Result<()> {
        let dtype = self.slice.dtype();
        let kind = self.form.kind.0;
        let shape = Vec::from_iter(self.axes.iter().map(|&(_, len)| len));
        let mut largest = shape.clone();
        for &axis in unlimited {
            largest[axis] = UNLIMITED;
        }
        if let Some(type_name) = self.type_name().filter(|_| is_netcdf) {
            let type_name = c_string(&type_name)?;
            h5!(H5Tcommit2(file.0, type_name.as_ptr(), kind, DEFAULT, DEFAULT, DEFAULT))?;
        }

        let fill = self.form.fill_item(dtype, &self.attributes)?;
        let can_grow = !unlimited.is_empty();
        let has_default_fill = can_grow || is_netcdf && self.attributes.contains_key(DEFAULT_FILL_NOTE);
        let unwritten =
            fill.clone().or_else(|| default_fill_cell(dtype).filter(|_| has_default_fill && !self.form.is_custom));
        let creation = self.creation(&shape, can_grow, unwritten.as_deref())?;
        let name = c_string(&self.name)?;
        let space = Id::growing_space(&shape, &largest)?;
        let dataset = h5_id!(H5Dcreate2(file.0, name.as_ptr(), kind, space.0, DEFAULT, creation.0, DEFAULT))?;

        let mut attributes = self.attributes.clone();
        if let Some(item) = fill.filter(|_| is_netcdf) {
            put_fill_value(&dataset, &self.form.kind, &item)?;
            attributes.remove("_FillValue");
        }
        put_attributes(&dataset, &attributes, is_netcdf)?;

        self.write_cells(&dataset, &shape)?;
        h5!(H5Fflush(dataset.0, H5F_scope_t::H5F_SCOPE_LOCAL)).map(drop)
    }

    /// Writes the cells, a slab at a time, to the new dataset of this `shape`.
    fn write_cells(&self, dataset: &Id, shape: &[u64]) -> Result<()> {
        let dtype = self.slice.dtype();
        let kind = self.form.kind.0;
        let chunks = chunk_shape(self.slice);
        let width = if let Conversion::Padded(width) = self.form.conversion { width as u64 } else { 1 };
        let step = if dtype.is_text() { vec![1; chunks.len()] } else { chunks };
        let cell_bytes = if let Conversion::Times(_) = self.form.conversion { TIME_BYTES } else { width };
        for mut slab in chunk_slabs(self.slice, &step, cell_bytes) {
            let cells = self.slice.read(&slab)?.into_bytes()?;
            slab.origin.resize(shape.len(), 0);
            slab.extent.resize(shape.len(), width);
            let memory = Id::space(&slab.extent)?;
            let stored = Id::space(shape)?.selecting(&slab)?;
            self.form.with_items(dtype, &cells, |items| {
                h5!(H5Dwrite(dataset.0, kind, memory.0, stored.0, DEFAULT, items.as_ptr().cast())).map(drop)
            })?;
        }
        Ok(())
    }
}
