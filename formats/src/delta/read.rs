//! Reading the rows of any Delta table, through the Delta kernel.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::{Engine, Snapshot};
use delta_kernel_engine::DefaultEngineBuilder;
use ndlake_core::{Error, Files, Result};

pub(crate) struct Table {
    engine: Arc<dyn Engine>,
    snapshot: Arc<Snapshot>,
    pub schema: SchemaRef,
}

impl Table {
    pub fn open(files: &Files) -> Result<Self> {
        let (store, is_sorted) = files.object_store()?;
        let engine: Arc<dyn Engine> = Arc::new(DefaultEngineBuilder::new(store).build());
        // The store is rooted at the table, so its URL is a mere label. The scheme says whether listings are sorted.
        let snapshot = Snapshot::builder_for(if is_sorted { "memory:///" } else { "file:///" })
            .build(&*engine)
            .map_err(Error::bad_file)?;
        let schema: Schema = snapshot.schema().as_ref().try_into_arrow().map_err(Error::bad_file)?;
        Ok(Table { engine, snapshot, schema: schema.into() })
    }

    pub fn read(&self, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let scan = self.snapshot.clone().scan_builder().build().map_err(Error::bad_file)?;
        for rows in scan.execute(self.engine.clone()).map_err(Error::bad_file)? {
            sink(rows.try_into_record_batch().map_err(Error::bad_file)?)?;
        }
        Ok(())
    }
}
