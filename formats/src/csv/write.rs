//! Writing a slice as CSV or TSV.

use ndlake_core::{DType, DenseSource, Error, Result, Slice};

use crate::common::spreadsheet::{inert, inert_name};
use crate::sink::cells::{dim_names, has_implicit_zeros, listed, put_lines};
use crate::sink::output::Output;

/// A cell as a field. Text is always in quotes, so that an empty cell keeps its line. Text that a spreadsheet would run
/// as a formula gets an apostrophe in front.
fn field(dtype: DType, cell: &[u8]) -> String {
    if dtype.is_text() {
        format!("\"{}\"", inert(&dtype.format(cell)).replace('"', "\"\""))
    } else {
        dtype.format(cell)
    }
}

/// Writes a dense vector or matrix row by row, and anything else as a list of coordinates and values.
pub(crate) fn write(slice: &Slice, separator: &str, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let shape = slice.shape();
    if has_implicit_zeros(slice) || shape.len() > 2 {
        let mut header = csv::WriterBuilder::new().delimiter(separator.as_bytes()[0]).from_writer(Vec::new());
        header
            .write_record(dim_names(slice).iter().map(|name| inert_name(name)).chain(["value".to_owned()]))
            .map_err(Error::invalid)?;
        out.put(header.into_inner().map_err(Error::invalid)?)?;
        return listed(slice, &mut |cells| put_lines(cells, 0, separator, |cell| field(dtype, cell), out));
    }
    let ending = |point: &[u64]| if point.len() < 2 || point[1] + 1 == shape[1] { "\n" } else { separator };
    listed(slice, &mut |cells| {
        out.put(cells.iter().map(|(point, cell)| field(dtype, cell) + ending(point)).collect::<String>())
    })
}
