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

mod boxes;
mod catalog;
mod cells;
mod exec;
mod files;
mod functions;
mod gather;
mod grid;
mod parameters;
mod parse;
mod planner;
mod prune;
mod results;
mod rules;
mod runtime;
mod session;
mod system;
mod views;
mod zip;

pub use catalog::LakeCatalog;
pub use cells::table;
pub use datafusion;
pub use exec::lake_error;
pub use parameters::Parameters;
pub use parse::{calls_files, parse};
pub use results::array::{ResultArray, to_array};
pub use results::store::store;
pub use runtime::run;
pub use session::Session;
pub use views::Views;
