//! Writing a matrix as a Matrix Market file in coordinate form.

use ndlake_core::{DType, DenseSource, Kind, Result, Slice, fail};

use crate::sink::cells::{non_zero, number, put_lines};
use crate::sink::output::Output;

pub(crate) fn write(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let &[height, width] = slice.shape() else {
        fail!(
            Invalid,
            "a .mtx file holds a matrix, and the selection has shape {:?}; write .tns instead",
            slice.shape()
        )
    };
    let field = match dtype.kind() {
        Kind::Float => "real",
        Kind::Complex => "complex",
        _ if dtype == DType::UInt64 => "unsigned-integer",
        _ => "integer",
    };

    // The header states the number of entries, so a first pass counts them.
    let mut count = 0;
    non_zero(slice, &mut |cells| {
        count += cells.len();
        Ok(())
    })?;
    out.put(format!("%%MatrixMarket matrix coordinate {field} general\n{height} {width} {count}\n"))?;
    non_zero(slice, &mut |cells| put_lines(cells, 1, " ", |cell| number(dtype, cell), out))
}
