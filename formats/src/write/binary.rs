//! `.npy`, `.npz` and safetensors.

use std::io::{Seek, Write};
use std::path::Path;

use ndlake_core::{Attributes, Cells, DType, DenseSource, Error, Result, Slice, SparseSource, fail};
use serde_json::{Value, json};
use zip::write::{SimpleFileOptions, ZipWriter};

use super::output::{Output, safe_path, slab_cells};
use super::text::{Survey, padded};
use crate::npy;
use ndlake_core::slabs;

fn descr(dtype: DType) -> Result<String> {
    match crate::type_code::type_code(dtype) {
        Some(code) => Ok(format!("{}{code}", if dtype.size() == 1 { '|' } else { '<' })),
        None => fail!(Invalid, "NumPy's files have no {dtype}; write .safetensors instead"),
    }
}

pub(super) fn npy(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.tensor().dtype();
    let shape = DenseSource::shape(slice);
    if !dtype.is_text() {
        return out.put(npy::header(&descr(dtype)?, shape)).and_then(|()| out.put_dense(slice));
    }
    let len = Survey::of(slice)?.longest.max(1);
    let (code, width) = if dtype == DType::String { ("<U", 4 * len) } else { ("|S", len) };
    out.put(npy::header(&format!("{code}{len}"), shape))?;
    slabs(shape, slab_cells(slice).min((32 << 20) / width as u64))
        .try_for_each(|slab| out.put(padded(dtype, &slice.read(&slab)?.into_bytes()?, width)?))
}

/// With `is_scipy`, the one sparse slice as SciPy's COO; else a dense array for each.
pub(super) fn npz(slices: &[(String, Slice)], is_scipy: bool, file: impl Write + Seek, path: &Path) -> Result<()> {
    let (mut zip, failed) = (ZipWriter::new(file), |error: zip::result::ZipError| Error::io(path, &error.into()));
    let mut member = |name: &str, write: &mut dyn FnMut(&mut Output<'_>) -> Result<()>| {
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
        zip.start_file(format!("{}.npy", safe_path(name)), options).map_err(failed)?;
        write(&mut Output { writer: &mut zip, path })
    };
    if is_scipy {
        let slice = &slices[0].1;
        let mut count = 0;
        let shape = DenseSource::shape(slice);
        let mut counting = |cells: &Cells| {
            count += cells.len() as u64;
            Ok(())
        };
        slice.stream(&mut counting)?;
        let axis = |axis: usize, out: &mut Output<'_>| {
            slice.stream(&mut |cells| {
                out.put(cells.iter().flat_map(|(point, _)| point[axis].to_le_bytes()).collect::<Vec<_>>())
            })
        };
        member("format", &mut |out| out.put([&npy::header("|S3", &[])[..], b"coo"].concat()))?;
        member("shape", &mut |out| {
            out.put([&npy::header("<i8", &[shape.len() as u64]), bytemuck::cast_slice(shape)].concat())
        })?;
        member("_is_array", &mut |out| out.put([&npy::header("|b1", &[])[..], &[1]].concat()))?;
        member("data", &mut |out| {
            out.put(npy::header(&descr(slice.tensor().dtype())?, &[count]))
                .and_then(|()| slice.stream(&mut |cells| out.put(cells.values())))
        })?;
        match shape.len() {
            2 => ["row", "col"].iter().enumerate().try_for_each(|(index, name)| {
                member(name, &mut |out| out.put(npy::header("<i8", &[count])).and_then(|()| axis(index, out)))
            })?,
            rank => member("coords", &mut |out| {
                out.put(npy::header("<i8", &[rank as u64, count]))
                    .and_then(|()| (0..rank).try_for_each(|index| axis(index, out)))
            })?,
        }
    } else {
        slices.iter().try_for_each(|(name, slice)| member(name, &mut |out| npy(slice, out)))?;
    }
    zip.finish().map(drop).map_err(failed)
}

/// Laid out as the safetensors library does: widest dtype first, then by name.
pub(super) fn safetensors(
    slices: &[(String, Slice)],
    groups: &[(String, Attributes)],
    out: &mut Output<'_>,
) -> Result<()> {
    let mut typed = Vec::new();
    for (name, slice) in slices {
        match crate::safetensors::DTYPES.iter().find(|pair| pair.1 == slice.tensor().dtype()) {
            Some(_) if name == "__metadata__" => fail!(Invalid, "safetensors reserves the name {name:?}"),
            Some((_, DType::Float4E2M1Fn)) if DenseSource::shape(slice).last().is_none_or(|len| len % 2 == 1) => {
                fail!(Invalid, "safetensors packs float4 in pairs, so {name:?} needs an even last axis")
            }
            Some(pair) => typed.push((std::cmp::Reverse(pair.0), name, slice)),
            None => fail!(
                Invalid,
                "safetensors has no {} for {name:?}; write .npz or .zarr instead",
                slice.tensor().dtype()
            ),
        }
    }
    typed.sort_by_key(|(dtype, name, _)| (*dtype, *name));
    let text = |(key, value): (String, Value)| {
        (key, Value::from(value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
    };
    let metadata: Attributes = groups
        .iter()
        .filter(|(group, _)| group.is_empty())
        .flat_map(|(_, attributes)| ndlake_core::without_notes(attributes))
        .map(text)
        .collect();
    let mut entries =
        Vec::from_iter((!metadata.is_empty()).then(|| format!("\"__metadata__\":{}", Value::from(metadata))));
    let mut end = 0;
    for (dtype, name, slice) in &typed {
        let offsets = [end, end + slice.selection().volume() * dtype.0.bitsize() as u64 / 8];
        entries.push(format!(
            "{}:{{\"dtype\":{},\"shape\":{},\"data_offsets\":{}}}",
            json!(name),
            json!(dtype.0),
            json!(DenseSource::shape(*slice)),
            json!(offsets)
        ));
        end = offsets[1];
    }
    let mut header = format!("{{{}}}", entries.join(",")).into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    out.put((header.len() as u64).to_le_bytes()).and_then(|()| out.put(header))?;
    for (dtype, _, slice) in typed {
        if dtype.0.bitsize() >= 8 {
            out.put_dense(slice)?;
            continue;
        }
        // The count is even, so that no pair is cut.
        for slab in slabs(DenseSource::shape(slice), slab_cells(slice).next_multiple_of(2)) {
            let cells = slice.read(&slab)?.into_bytes()?;
            out.put(Vec::from_iter(cells.as_chunks().0.iter().map(|[low, high]| low & 15 | high << 4)))?;
        }
    }
    Ok(())
}
