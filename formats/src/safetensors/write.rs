//! Writing slices as one safetensors file.

use ndlake_core::{Attributes, DType, DenseSource, Result, Slice, fail, slabs};
use serde_json::{Value, json};

use crate::sink::output::{Output, slab_cells};

/// Laid out as the safetensors library does: widest dtype first, then by name.
pub(crate) fn write(slices: &[(String, Slice)], groups: &[(String, Attributes)], out: &mut Output<'_>) -> Result<()> {
    let mut typed = Vec::new();
    for (name, slice) in slices {
        match super::read::DTYPES.iter().find(|pair| pair.1 == slice.tensor().dtype()) {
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
