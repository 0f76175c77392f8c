//! Writing a slice as a FROSTT `.tns` file, with its shape and dtype in comments.

use ndlake_core::{DenseSource, Kind, Result, Slice, fail};

use crate::sink::cells::{non_zero, number, put_lines};
use crate::sink::output::Output;

pub(crate) fn write(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let shape = slice.shape();
    if dtype.kind() == Kind::Complex || shape.is_empty() {
        fail!(Invalid, "a .tns file holds real numbers with at least one axis; write .parquet instead");
    }

    let lengths: Vec<String> = shape.iter().map(u64::to_string).collect();
    out.put(format!("# shape: {}\n# dtype: {dtype}\n", lengths.join(" ")))?;
    non_zero(slice, &mut |cells| put_lines(cells, 1, " ", |cell| number(dtype, cell), out))
}
