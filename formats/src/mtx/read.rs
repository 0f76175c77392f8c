//! Reading Matrix Market files, with every field and every symmetry.
//!
//! The *banner* is the first line, which names the form, the field and the symmetry. The *coordinate* form lists each
//! entry with its row and column. The *array* form lists only the values, column by column. *Titles* are any lines of
//! text before the first row of numbers.

use ndlake_core::{DType, LayoutChoice, Result, Scalar, fail};

use crate::source::blob::Blob;
use crate::source::input::{Batcher, InputTensor, ReadOptions};
use crate::text::dialect::{Dialect, Tabs};
use crate::text::fields::{Records, encode};

#[derive(Clone, Copy, PartialEq)]
enum Symmetry {
    General,
    Symmetric,
    Skew,
    Hermitian,
}

impl Symmetry {
    /// The value across the diagonal. Subtracting from zero keeps a zero from turning into -0.0.
    fn mirror(self, value: Scalar) -> Scalar {
        match (self, value) {
            (Symmetry::Skew, Scalar::Int(value)) => Scalar::Int(value.saturating_neg()),
            (Symmetry::Skew, Scalar::Float(value)) => Scalar::Float(0.0 - value),
            (Symmetry::Skew, Scalar::Complex(re, im)) => Scalar::Complex(0.0 - re, 0.0 - im),
            (Symmetry::Hermitian, Scalar::Complex(re, im)) => Scalar::Complex(re, 0.0 - im),
            _ => value,
        }
    }

    /// In array form, the first row that is listed of a column.
    fn top(self, column: u64) -> u64 {
        match self {
            Symmetry::General => 0,
            Symmetry::Skew => column + 1,
            _ => column,
        }
    }
}

/// What the banner says about a matrix.
struct Banner {
    is_array: bool,
    dtype: DType,
    /// How many numbers spell one value: none in a pattern, and two for a complex value.
    numbers_per_value: usize,
    symmetry: Symmetry,
}

/// Finds the banner among the first lines of a file, and parses it.
fn read_banner(start: &[String]) -> Result<Banner> {
    let banner =
        start.iter().map(|line| line.to_lowercase()).find(|line| line.contains("matrixmarket")).unwrap_or_default();
    let words: Vec<&str> = banner.split([' ', '\t', ',', ';', '"']).filter(|word| !word.is_empty()).collect();
    let [_, "matrix", form @ ("coordinate" | "array"), field, symmetry] = words[..] else {
        fail!(
            BadFile,
            "cannot read the banner {banner:?}; expected %%MatrixMarket matrix coordinate|array FIELD SYMMETRY"
        )
    };
    let (dtype, numbers_per_value) = match field {
        "real" | "double" => (DType::Float64, 1),
        "integer" => (DType::Int64, 1),
        "unsigned-integer" => (DType::UInt64, 1),
        "complex" => (DType::Complex128, 2),
        "pattern" if form == "coordinate" => (DType::Float64, 0),
        _ => fail!(BadFile, "unknown Matrix Market field {field:?} for the {form} form"),
    };
    let symmetry = match symmetry {
        "general" => Symmetry::General,
        "symmetric" => Symmetry::Symmetric,
        "skew-symmetric" => Symmetry::Skew,
        "hermitian" => Symmetry::Hermitian,
        _ => fail!(BadFile, "unknown Matrix Market symmetry {symmetry:?}"),
    };
    Ok(Banner { is_array: form == "array", dtype, numbers_per_value, symmetry })
}

/// Reads the line of sizes. Returns the shape of the matrix, and the number of entries that the file must list.
fn read_sizes(rows: &mut Records, is_array: bool, symmetry: Symmetry) -> Result<([u64; 2], u128)> {
    let sizes = if rows.skip_titles()?.is_some() { rows.whole_numbers()? } else { Vec::new() };
    Ok(match (&sizes[..], is_array, symmetry) {
        (&[height, width, ..], ..) if symmetry != Symmetry::General && height != width => {
            fail!(BadFile, "a matrix with a symmetry must be square, not {height} by {width}")
        }
        (&[height, width, count], false, _) => ([height, width], u128::from(count)),
        (&[height, width], true, Symmetry::General) => ([height, width], u128::from(height) * u128::from(width)),
        (&[side, _], true, _) => {
            ([side; 2], u128::from(side) * (u128::from(side) + 1) / 2 - u128::from(side * symmetry.top(0)))
        }
        _ => fail!(
            BadFile,
            "line {}: expected the numbers of rows and columns{}",
            rows.lines.number,
            if is_array { "" } else { " and entries" }
        ),
    })
}

/// Opens a matrix as a stream of its entries. `start` holds the first lines of the file.
pub(crate) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<InputTensor> {
    let Banner { is_array, dtype, numbers_per_value, symmetry } = read_banner(start)?;
    let dialect = Dialect::of_numbers(start, options.decimal_comma, Tabs::AreSpace);
    let dtype = options.dtype.unwrap_or(dtype);
    let mut rows = Records::new(blob, &dialect);
    let (shape, count) = read_sizes(&mut rows, is_array, symmetry)?;

    let blob = blob.clone();
    let first = rows.lines.number + 1;
    let base = options.index_base.unwrap_or(1);
    let stream = move |out: &mut Batcher<'_>| {
        let mut point = [symmetry.top(0), 0];
        let mut cell = Vec::new();
        let mut found = 0;
        let index_fields = if is_array { 0 } else { 2 };
        Records::new(&blob, &dialect).for_each_row(first, |row| {
            found += 1;
            if found > count {
                fail!(BadFile, "the header announces only {count} entries");
            }
            row.check_len(index_fields + numbers_per_value)?;
            row.point(base, Some(&shape), &mut point[..index_fields])?;
            let value = match numbers_per_value {
                0 => Scalar::Int(1),
                1 => row.number(index_fields)?,
                _ => Scalar::Complex(row.number(index_fields)?.to_f64(), row.number(index_fields + 1)?.to_f64()),
            };
            out.push(&point, encode(dtype, value, &mut cell)?)?;
            if symmetry != Symmetry::General && point[0] != point[1] {
                out.push(&[point[1], point[0]], encode(dtype, symmetry.mirror(value), &mut cell)?)?;
            }

            // In array form, the next value belongs one row down, or at the top of the next column.
            point = if point[0] + 1 < shape[0] {
                [point[0] + 1, point[1]]
            } else {
                [symmetry.top(point[1] + 1), point[1] + 1]
            };
            Ok(())
        })?;
        if found < count {
            fail!(BadFile, "the file is truncated: the header announces {count} entries, but it has {found}");
        }
        Ok(())
    };

    let mut tensor = InputTensor::sparse(dtype, 2, Some(shape.to_vec()), stream)?;
    tensor.options.layout = if is_array { LayoutChoice::Ftsf } else { LayoutChoice::Auto };
    Ok(tensor)
}
