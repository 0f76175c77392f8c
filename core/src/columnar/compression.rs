//! Which columns of a Parquet file of metadata are worth compressing.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterPropertiesBuilder;
use parquet::schema::types::SchemaDescriptor;

/// A reader sets up zstd for each compressed column, which in a virtual machine takes as long as
/// decoding several kilobytes. Most of our seventy columns hold less.
const WORTH_COMPRESSING_BYTES: usize = 4 << 10;

/// Appends to `sizes` how many bytes the values of each leaf column take, in Parquet's order of columns.
fn leaf_sizes(array: &dyn Array, sizes: &mut Vec<usize>) {
    match array.data_type() {
        DataType::Struct(_) => array.as_struct().columns().iter().for_each(|column| leaf_sizes(column, sizes)),
        DataType::List(_) => leaf_sizes(array.as_list::<i32>().values(), sizes),
        DataType::Map(..) => leaf_sizes(array.as_map().entries(), sizes),
        DataType::Utf8 => sizes.push(array.as_string::<i32>().values().len()),
        DataType::Binary => sizes.push(array.as_binary::<i32>().values().len()),
        other => sizes.push((array.len() - array.null_count()) * other.primitive_width().unwrap_or(1)),
    }
}

/// Turns on zstd in `properties` for the large columns of `batch`, whose Parquet schema is `schema`.
pub(crate) fn compress_large(
    mut properties: WriterPropertiesBuilder,
    batch: &RecordBatch,
    schema: &SchemaDescriptor,
) -> WriterPropertiesBuilder {
    let mut sizes = Vec::new();
    for column in batch.columns() {
        leaf_sizes(column, &mut sizes);
    }

    for (leaf, size) in schema.columns().iter().zip(sizes) {
        if size >= WORTH_COMPRESSING_BYTES {
            let zstd = Compression::ZSTD(ZstdLevel::default());
            properties = properties.set_column_compression(leaf.path().clone(), zstd);
        }
    }
    properties
}
