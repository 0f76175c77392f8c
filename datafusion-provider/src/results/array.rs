//! A query's result as one array in memory.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use datafusion::dataframe::DataFrame;
use ndlake_array::limits::byte_size;
use ndlake_core::{DType, Region, fail};

use super::coordinates::{Seen, Steps, integers, span};
use super::source::{Computing, dtype_of, without_nulls};
use super::store::{datasets, labelled};
use crate::exec::{LakeResult, invalid, lake_error};
use crate::rules::dense::Dense;
use crate::runtime::write_apart;

/// The cells of a result, in C order.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ResultArray {
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub cells: Vec<u8>,
}

fn zeros(dtype: DType, shape: Vec<u64>) -> LakeResult<ResultArray> {
    let Ok(cells) = bytemuck::allocation::try_zeroed_vec(byte_size(&shape, dtype.size())?) else {
        fail!(Limit, "an array of shape {shape:?} does not fit in memory; select less")
    };
    Ok(ResultArray { dtype, shape, cells })
}

fn scattered(rows: &RecordBatch, dtype: DType, labelled: &[bool]) -> LakeResult<ResultArray> {
    let values = dtype.cells_from_arrow(&without_nulls(rows.column(labelled.len())))?;
    if labelled.is_empty() {
        return Ok(ResultArray {
            dtype,
            shape: Vec::from_iter(Some(rows.num_rows() as u64).filter(|&rows| rows != 1)),
            cells: values,
        });
    }
    let (mut shape, mut places) = (Vec::new(), vec![0u64; rows.num_rows()]);
    for (column, &has_labels) in rows.columns().iter().zip(labelled) {
        let steps = match has_labels || !column.data_type().is_integer() {
            true => {
                let mut seen = Seen::default();
                seen.add(column).and_then(|()| Steps::of(&seen.labels(column.data_type())?)?.find(column))?
            }
            false => column.clone(),
        };
        let Range { start, end } = span(&steps)?;
        places.iter_mut().zip(integers(&steps)?).for_each(|(place, step)| {
            *place = place.wrapping_mul(end.abs_diff(start)).wrapping_add(step.abs_diff(start))
        });
        shape.push(end.abs_diff(start));
    }
    let (mut array, size) = (zeros(dtype, shape)?, dtype.size());
    if labelled.contains(&true) && dtype.kind() == ndlake_core::Kind::Float {
        ndlake_array::lanes::fill_cells(&mut array.cells, &dtype.narrow_f64s(&[f64::NAN]));
    }
    let mut is_set = vec![0u64; (array.cells.len() / size).div_ceil(64)];
    for (place, value) in places.into_iter().map(|place| place as usize).zip(values.chunks_exact(size)) {
        if is_set[place / 64] >> (place % 64) & 1 == 1 {
            fail!(
                Invalid,
                "two rows have the same coordinates, so the result is no array; select every dimension, or group by them"
            );
        }
        is_set[place / 64] |= 1 << (place % 64);
        array.cells[place * size..][..size].copy_from_slice(value);
    }
    Ok(array)
}

/// The last column as an array over the others. An axis of integers runs from its least to its greatest, and
/// one of labels has a step for each. A float's NULL is NaN. A single column gives its rows, or its one value.
pub async fn to_array(query: DataFrame) -> LakeResult<ResultArray> {
    let fields = query.schema().fields().clone();
    let (labelled, dtype) = (
        labelled(&datasets(query.logical_plan()), &fields),
        dtype_of(fields.last().map_or(&DataType::Null, |value| value.data_type()))?,
    );
    if dtype.is_text() {
        fail!(Invalid, "an array has cells of one size, and the last column is text");
    }
    let dense = Dense::of(&query.clone().into_optimized_plan().map_err(lake_error)?);
    if let Some(Dense { field, .. }) = dense
        .filter(|dense| dense.dims.iter().zip(&labelled).all(|(dim, &has_labels)| has_labels || dim.labels.is_none()))
    {
        return write_apart(move || {
            let mut array = zeros(dtype, field.shape().to_vec())?;

            field.prepare()?;
            Computing { field, dtype, takes_nulls: true }
                .read_into(&Region::whole(&array.shape), &mut array.cells)
                .map(|()| array)
        })
        .await;
    }
    let stream = query.execute_stream().await.map_err(lake_error)?;
    let (schema, batches) =
        (stream.schema(), datafusion::physical_plan::common::collect(stream).await.map_err(lake_error)?);
    scattered(&arrow::compute::concat_batches(&schema, &batches).map_err(invalid)?, dtype, &labelled)
}
