//! SQL over ndlake tensors, with DataFusion.
//!
//! ```
//! # use ndlake_core::{Array, DType, Lake, WriteOptions};
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = std::env::temp_dir().join(format!("ndlake-doc-{}", std::process::id()));
//! # let lake = Lake::open(folder.to_str().unwrap())?;
//! # let mut tx = lake.begin()?;
//! # tx.write("counts", &Array::new(DType::UInt8, &[3], vec![1, 2, 3])?, &WriteOptions::default())?;
//! # tx.commit("")?;
//! let session = ndlake_datafusion::Session::new(&lake)?;
//! let rows = session.sql("SELECT d0, value FROM counts VERSION AS OF 1 WHERE d0 > 0").await?;
//! assert_eq!(rows.count().await?, 2);
//! # Ok(std::fs::remove_dir_all(folder)?)
//! # }
//! ```
//!
//! To use a lake in a `SessionContext` of your own, see [`LakeCatalog`] and [`table`].

#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod catalog;
mod context;
mod dialect;
mod dispatch;
mod error;
mod exec;
mod functions;
mod lineage;
mod materialized;
mod memory;
mod origin;
mod planner;
mod planning;
mod reads;
mod rules;
mod runtime;
mod session;
mod statements;
mod system;
mod table;
mod text;
mod translate;
mod udfs;
mod views;

pub use catalog::LakeCatalog;
pub use datafusion;
pub use error::lake_error;
pub use materialized::{Maintained, PyramidOptions, RefreshReport, Refreshed, maintain, pyramid, refresh, refresh_in};
pub use ndlake_compute::BlockFunction;
pub use runtime::run;
pub use session::Session;
pub use statements::{ResultArray, SharedTransaction, store, to_array};
pub use table::table;
pub use text::{Parameters, parse};
pub use views::Views;

/// What ndlake's other crates need from this one. It is no part of the supported API, and may change in any release.
pub mod internal {
    pub use crate::text::calls_files;
}
