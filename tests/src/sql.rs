//! Running SQL from blocking tests.

use arrow::array::RecordBatch;
use arrow::util::display::array_value_to_string;
use datafusion::error::Result;
use ndlake_core::Lake;
use ndlake_datafusion::Session;

pub struct Sql {
    pub session: Session,
    pub runtime: tokio::runtime::Runtime,
}

impl Sql {
    pub fn new(lake: &Lake) -> Self {
        Sql { session: Session::new(lake).unwrap(), runtime: tokio::runtime::Runtime::new().unwrap() }
    }

    pub fn batches(&self, query: &str) -> Result<Vec<RecordBatch>> {
        self.runtime.block_on(async { self.session.sql(query).await?.collect().await })
    }

    /// Each row as its values with spaces between them.
    pub fn rows(&self, query: &str) -> Vec<String> {
        texts(&self.batches(query).unwrap_or_else(|error| panic!("{query}: {error}")))
            .iter()
            .map(|row| row.join(" "))
            .collect()
    }
}

/// Times as their ticks, since random ones lie beyond what can be printed.
pub fn texts(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let rows = |batch: &RecordBatch| {
        let plain = |column: &arrow::array::ArrayRef| {
            if column.data_type().is_temporal() {
                arrow::compute::cast(column, &arrow::datatypes::DataType::Int64).unwrap()
            } else {
                column.clone()
            }
        };
        let columns: Vec<_> = batch.columns().iter().map(plain).collect();
        (0..batch.num_rows())
            .map(move |row| columns.iter().map(|column| array_value_to_string(column, row).unwrap()).collect())
    };
    batches.iter().flat_map(rows).collect()
}

pub fn sorted(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let mut rows = texts(batches);
    rows.sort();
    rows
}
