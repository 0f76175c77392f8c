//! Formats that list cells: CSV, `.tns`, Matrix Market and Parquet.

use std::fmt::Write as _;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use ndlake_core::{Cells, DType, DenseSource, Error, Kind, Result, Scalar, Slice, Source, fail, slabs};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::WriterProperties;

use super::output::{Output, slab_cells};
use crate::columnar::{DIMS_KEY, SHAPE_KEY, column_names};
use crate::input::invalid;
use crate::spreadsheet::{inert, inert_name};

type Sink<'a> = &'a mut dyn FnMut(&Cells) -> Result<()>;

/// Whether leaving out the cells that are not stored loses nothing.
pub(super) fn has_implicit_zeros(slice: &Slice) -> bool {
    let spec = slice.tensor().spec();
    spec.layout.is_sparse() && spec.fill.iter().all(|&byte| byte == 0)
}

fn non_zero(slice: &Slice, sink: Sink<'_>) -> Result<()> {
    let zero = vec![0; slice.dtype().size()];
    if slice.tensor().spec().fill == zero { Source::Sparse(slice) } else { Source::Dense(slice) }.stream(&zero, sink)
}

/// The stored cells of a sparse tensor; else every cell.
fn listed(slice: &Slice, sink: Sink<'_>) -> Result<()> {
    const BATCH: usize = 1 << 16;
    if has_implicit_zeros(slice) {
        return non_zero(slice, sink);
    }
    let dtype = slice.dtype();
    let mut point = vec![0; slice.shape().len()];
    for slab in slabs(slice.shape(), slab_cells(slice)) {
        let mut cells = Cells::new(dtype, point.len());
        for (index, value) in (0..).zip(dtype.split(&slice.read(&slab)?.into_bytes()?)) {
            slab.point_at(index, &mut point);
            cells.push(&point, value);
            if cells.len() == BATCH || index + 1 == slab.volume() {
                sink(&cells)?;
                cells.clear();
            }
        }
    }
    Ok(())
}

fn dim_names(slice: &Slice) -> Vec<String> {
    let dims = slice.tensor().spec().dim_names();
    slice
        .selection()
        .result_axes()
        .iter()
        .enumerate()
        .map(|(index, axis)| axis.map_or_else(|| format!("new{index}"), |axis| dims[axis].clone()))
        .collect()
}

/// One line for each cell: its coordinates from `base`, and its value.
fn put_lines(
    cells: &Cells,
    base: u64,
    separator: &str,
    value: impl Fn(&[u8]) -> String,
    out: &mut Output<'_>,
) -> Result<()> {
    let mut text = String::new();
    for (point, cell) in cells.iter() {
        point.iter().try_for_each(|at| write!(text, "{}{separator}", at + base)).ok();
        text.push_str(&value(cell));
        text.push('\n');
    }
    out.put(text)
}

/// Text is always in quotes, so that an empty cell keeps its line.
fn field(dtype: DType, cell: &[u8]) -> String {
    if dtype.is_text() {
        format!("\"{}\"", inert(&dtype.format(cell)).replace('"', "\"\""))
    } else {
        dtype.format(cell)
    }
}

/// A dense vector or matrix as it is, and anything else as coordinates and values.
pub(super) fn table(slice: &Slice, separator: &str, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let shape = slice.shape();
    if has_implicit_zeros(slice) || shape.len() > 2 {
        let mut header = csv::WriterBuilder::new().delimiter(separator.as_bytes()[0]).from_writer(Vec::new());
        header
            .write_record(dim_names(slice).iter().map(|name| inert_name(name)).chain(["value".to_owned()]))
            .map_err(invalid)?;
        out.put(header.into_inner().map_err(invalid)?)?;
        return listed(slice, &mut |cells| put_lines(cells, 0, separator, |cell| field(dtype, cell), out));
    }
    let ending = |point: &[u64]| if point.len() < 2 || point[1] + 1 == shape[1] { "\n" } else { separator };
    listed(slice, &mut |cells| {
        out.put(cells.iter().map(|(point, cell)| field(dtype, cell) + ending(point)).collect::<String>())
    })
}

/// Wide enough that a reader of doubles gets the exact value.
fn number(dtype: DType, cell: &[u8]) -> String {
    match dtype.decode(cell) {
        Scalar::Complex(re, im) => format!("{re:?} {im:?}"),
        value => value.to_string(),
    }
}

pub(super) fn tns(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let shape = slice.shape();
    if dtype.kind() == Kind::Complex || shape.is_empty() {
        fail!(Invalid, "a .tns file holds real numbers with at least one axis; write .parquet instead");
    }
    out.put(format!(
        "# shape: {}\n# dtype: {dtype}\n",
        shape.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")
    ))?;
    non_zero(slice, &mut |cells| put_lines(cells, 1, " ", |cell| number(dtype, cell), out))
}

pub(super) fn mtx(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let dtype = slice.dtype();
    let mut count = 0;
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
    non_zero(slice, &mut |cells| {
        count += cells.len();
        Ok(())
    })?;
    out.put(format!("%%MatrixMarket matrix coordinate {field} general\n{height} {width} {count}\n"))?;
    non_zero(slice, &mut |cells| put_lines(cells, 1, " ", |cell| number(dtype, cell), out))
}

pub(super) fn parquet(slice: &Slice, file: impl std::io::Write + Send, path: &Path) -> Result<()> {
    let dtype = slice.dtype();
    let dims = column_names(&dim_names(slice));
    let failed = |error| Error::io(path, &std::io::Error::other(error));
    let fields = dims.iter().map(|dim| Field::new(dim, DataType::Int64, false)).chain([Field::new(
        "value",
        dtype.arrow_type(),
        dtype.kind() == Kind::Time,
    )]);
    let schema = Arc::new(
        Schema::new(fields.collect::<Vec<_>>()).with_metadata(
            [
                (SHAPE_KEY.to_owned(), format!("{:?}", slice.shape())),
                (DIMS_KEY.to_owned(), serde_json::json!(dim_names(slice)).to_string()),
            ]
            .into(),
        ),
    );
    let properties = dims.iter().fold(WriterProperties::builder(), |properties, dim| {
        properties
            .set_column_dictionary_enabled(dim.as_str().into(), false)
            .set_column_encoding(dim.as_str().into(), Encoding::DELTA_BINARY_PACKED)
    });
    let mut writer = ArrowWriter::try_new(
        file,
        schema.clone(),
        Some(properties.set_compression(Compression::ZSTD(ZstdLevel::default())).build()),
    )
    .map_err(failed)?;
    listed(slice, &mut |cells| {
        let axis = |axis: usize| {
            Arc::new(Int64Array::from_iter_values(cells.iter().map(|(point, _)| point[axis] as i64))) as ArrayRef
        };
        let columns = (0..dims.len()).map(axis).chain([dtype.to_arrow(cells.values().to_vec())?]).collect();
        writer.write(&RecordBatch::try_new(schema.clone(), columns).map_err(invalid)?).map_err(failed)
    })?;
    writer.close().map(drop).map_err(failed)
}
