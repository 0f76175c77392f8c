//! Writing a slice as a `.npy` file.

use ndlake_core::{DType, DenseSource, Result, Slice, fail, slabs};

use crate::common::magic;
use crate::sink::output::{Output, slab_cells};
use crate::sink::padding::{Survey, padded};

/// A version 1 header, padded so that the cells are aligned.
pub(crate) fn header(descr: &str, shape: &[u64]) -> Vec<u8> {
    let shape: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    // Ten bytes of magic, version and length come before the text, and a newline ends it.
    let len = (10 + text.len() + 1).next_multiple_of(64) - 10;
    [magic::NPY, &[1, 0], &(len as u16).to_le_bytes(), format!("{text:0$}\n", len - 1).as_bytes()].concat()
}

/// The dtype as a header spells it.
pub(crate) fn descr(dtype: DType) -> Result<String> {
    match crate::common::type_code::type_code(dtype) {
        Some(code) => Ok(format!("{}{code}", if dtype.size() == 1 { '|' } else { '<' })),
        None => fail!(Invalid, "NumPy's files have no {dtype}; write .safetensors instead"),
    }
}

pub(crate) fn write(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.tensor().dtype();
    let shape = DenseSource::shape(slice);
    if !dtype.is_text() {
        out.put(header(&descr(dtype)?, shape))?;
        return out.put_dense(slice);
    }

    // Text is padded to its longest cell, and strings take four bytes for each character.
    let len = Survey::of(slice)?.longest.max(1);
    let (code, width) = if dtype == DType::String { ("<U", 4 * len) } else { ("|S", len) };
    out.put(header(&format!("{code}{len}"), shape))?;
    for slab in slabs(shape, slab_cells(slice).min((32 << 20) / width as u64)) {
        let cells = slice.read(&slab)?.into_bytes()?;
        out.put(padded(dtype, &cells, width)?)?;
    }
    Ok(())
}
