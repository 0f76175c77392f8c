//! Plain HDF5, decoded by hdf5-reader. Links to other files are never followed.

use std::collections::HashSet;
use std::sync::Arc;

use hdf5_reader::storage::{BlockCacheStorage, DynStorage, RangeRequestStorage};
use hdf5_reader::{Attribute, ByteOrder, Dataset, Datatype, H5Type, Hdf5File, SliceInfo, SliceInfoElem};
use ndlake_core::{Array, Attributes, DType, DenseSource, Region, Result, in_pool};

use crate::blob::Blob;
use crate::input::{Input, InputTensor, guarded, invalid, join, numbers_to_json, one_or_list};

pub(crate) const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

pub(crate) fn storage(blob: &Blob) -> DynStorage {
    let source = blob.clone();
    let read = move |start, len| {
        source.read(start, len as u64).map(Vec::from).map_err(|error| std::io::Error::other(error).into())
    };
    Arc::new(BlockCacheStorage::new(Arc::new(RangeRequestStorage::new(blob.len, read)), 256 << 10, 64))
}

/// The dtype, and whether it is big-endian. h5py stores booleans as an enum and complex numbers as a pair.
fn dtype_of(datatype: &Datatype) -> Option<(DType, bool)> {
    let (name, size, order) = match datatype {
        Datatype::FixedPoint { size, signed, byte_order } => (if *signed { "int" } else { "uint" }, size, byte_order),
        Datatype::FloatingPoint { size, byte_order } => ("float", size, byte_order),
        Datatype::Enum { base, members } if members.iter().map(|member| &member.name).eq(["FALSE", "TRUE"]) => {
            return dtype_of(base).filter(|base| base.0.size() == 1).map(|_| (DType::Bool, false));
        }
        Datatype::Enum { base, .. } => return dtype_of(base),
        Datatype::Compound { size, fields }
            if fields.iter().map(|field| (&*field.name, field.byte_offset)).eq([("r", 0), ("i", size / 2)]) =>
        {
            let (part, big_endian) =
                dtype_of(&fields[0].datatype).filter(|&part| Some(part) == dtype_of(&fields[1].datatype))?;
            return [DType::Complex64, DType::Complex128]
                .into_iter()
                .find(|dtype| dtype.component() == part && dtype.size() == *size as usize)
                .map(|dtype| (dtype, big_endian));
        }
        _ => return None,
    };
    Some((format!("{name}{}", 8 * u32::from(*size)).parse().ok()?, *order == ByteOrder::BigEndian))
}

/// A cell's bytes as they are stored.
#[derive(Clone)]
struct Stored<const N: usize>([u8; N]);

impl<const N: usize> H5Type for Stored<N> {
    fn hdf5_type() -> Datatype {
        Datatype::Opaque { size: N as u32, tag: String::new() }
    }

    fn from_bytes(bytes: &[u8], _: &Datatype) -> hdf5_reader::error::Result<Self> {
        Ok(Stored(*bytes.first_chunk().ok_or(std::io::Error::from(std::io::ErrorKind::UnexpectedEof))?))
    }

    fn element_size(_: &Datatype) -> usize {
        N
    }
}

struct Hdf5Array {
    blob: Blob,
    dataset: Dataset,
    dtype: DType,
    big_endian: bool,
}

impl DenseSource for Hdf5Array {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        self.dataset.shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        fn read<const N: usize>(dataset: &Dataset, slice: &SliceInfo) -> Result<Vec<u8>> {
            let cells =
                if slice.selections.is_empty() { dataset.read_array::<Stored<N>>() } else { dataset.read_slice(slice) };
            Ok(cells.map_err(invalid)?.iter().flat_map(|cell| cell.0).collect())
        }
        let slice = SliceInfo {
            selections: (0..region.origin.len())
                .map(|axis| SliceInfoElem::Slice { start: region.origin[axis], end: region.end(axis), step: 1 })
                .collect(),
        };
        let read = [read::<1>, read::<2>, read::<4>, read::<8>, read::<16>][self.dtype.size().ilog2() as usize];
        Ok(Array::new(self.dtype, &region.extent, in_pool(|| guarded(&self.blob, |_| read(&self.dataset, &slice)))?)?
            .with_big_endian(self.big_endian))
    }
}

fn attributes(list: Vec<Attribute>) -> Attributes {
    let convert = |attribute: Attribute| {
        let value = match dtype_of(&attribute.datatype) {
            Some((dtype, big_endian)) => {
                let mut cells = attribute.raw_data;
                cells.truncate((Region::whole(&attribute.shape).volume() as usize).saturating_mul(dtype.size()));
                if big_endian {
                    dtype.swap_bytes(&mut cells);
                }
                numbers_to_json(dtype, &cells)
            }
            None => one_or_list(attribute.read_strings().ok()?.into_iter().map(Into::into).collect()),
        };
        Some((attribute.name, value))
    };
    list.into_iter().filter_map(convert).collect()
}

/// `None` if it is a NetCDF-4 file.
pub(crate) fn open(blob: &Blob) -> Result<Option<Input>> {
    let root = Hdf5File::from_storage(storage(blob)).and_then(|file| file.root_group()).map_err(invalid)?;
    let (mut input, mut seen, mut groups) = (Input::default(), HashSet::new(), vec![(String::new(), root)]);
    while let Some((path, group)) = groups.pop() {
        // Hard links can form a circle.
        if !seen.insert(group.address()) {
            continue;
        }
        let (own, (children, datasets)) = (group.attributes().map_err(invalid)?, group.members().map_err(invalid)?);
        let datasets: Vec<_> = datasets.into_iter().map(|dataset| (dataset.attributes(), dataset)).collect();
        let is_netcdf =
            |attribute: &Attribute| ["_NCProperties", "_Netcdf4Dimid", "_nc3_strict"].contains(&&*attribute.name);
        if own.iter().chain(datasets.iter().flat_map(|(own, _)| own)).any(is_netcdf) {
            return Ok(None);
        }
        input.groups.push((path.clone(), attributes(own)));
        groups.extend(children.into_iter().map(|child| (join(&path, child.name()), child)));
        for (own, dataset) in datasets {
            let (name, mut own) = (join(&path, dataset.name()), attributes(own));
            let Some((dtype, big_endian)) = dtype_of(dataset.dtype()) else {
                input
                    .skip(&name, format!("{:?}", dataset.dtype()).split(' ').next().unwrap_or_default().to_lowercase());
                continue;
            };
            let labels = own
                .remove("DIMENSION_LABELS")
                .map(|labels| if labels.is_string() { vec![labels].into() } else { labels });
            let dims = labels
                .and_then(|labels| serde_json::from_value::<Vec<String>>(labels).ok())
                .filter(|dims| !dims.contains(&String::new()));
            let mut tensor =
                InputTensor::dense(Some(name), Hdf5Array { blob: blob.clone(), dataset, dtype, big_endian })?;
            (tensor.options.attributes, tensor.options.dims) = (Some(own), dims);
            input.tensors.push(tensor);
        }
    }
    Ok(Some(input))
}
