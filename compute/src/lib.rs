//! The array engine of ndlake. It knows nothing of SQL.
//!
//! A [`Scan`] is plain data: tensors at a version, boxes, filters, columns and partial aggregates. It gives Arrow
//! batches, here or in [`Part`]s that other processes run. The operators are methods of [`Dense`], and every
//! aggregate keeps its totals in a [`Reducer`].
//!
//! Some terms recur in the source:
//!
//! - A *step* is an index along one axis, and a *box* is a selection of steps on each axis.
//! - A *field* is a dense array that can be read in parts: a tensor, or the result of an operator.
//! - A *grid* is a table with a row for each cell of a shape. Its columns are indices, labels and fields.
//!
//! ```
//! # use ndlake_core::{Array, DType, Lake, Options, WriteOptions};
//! use ndlake_compute::{Aggregate, Boxes, Call, Context, Expr, Part, Scan, Stored};
//! # let lake = Lake::temporary(Options::default())?;
//! # let mut tx = lake.begin()?;
//! # tx.write("counts", &Array::new(DType::UInt8, &[2, 3], vec![1, 2, 3, 4, 5, 6])?, &WriteOptions::default())?;
//! # tx.commit("")?;
//!
//! let counts = lake.head()?.tensor("counts")?;
//! let cells = Scan::of_tensor(Stored::values(counts), Boxes::all(&[2, 3]));
//! let sums = cells.partial(&[Expr::Column(0)], &[Call::new(Aggregate::Sum, [Expr::Column(2)])])?;
//!
//! let mut groups = sums.groups()?;
//! for part in sums.parts(4)? {
//!     let sent = Part::from_bytes(&lake, &part.to_bytes()?)?;
//!     sent.run(&Context::default(), &mut |batch| groups.merge(&batch))?;
//! }
//! assert_eq!(*groups.finish()?[1], arrow::array::UInt64Array::from(vec![6, 15]));
//! # Ok::<(), ndlake_core::Error>(())
//! ```
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod arrays;
mod boxes;
mod changes;
mod context;
mod expr;
mod field;
mod grid;
mod keys;
mod operators;
mod overflow;
mod part;
mod places;
mod reduce;
mod scan;
mod wire;

pub use arrays::{as_written, canonical, converted, holds, nan_for_null};
pub use boxes::{Boxes, ascending, steps_of};
pub use changes::{Patch, StepMap, apart};
pub use context::{Context, Counts, Memory};
pub use expr::{BlockFunction, Comparison, Custom, Expr, Function, Math};
pub use field::Stored;
pub use grid::{Call, Dependence};
pub use keys::{KeyTable, NO_KEY, sorted_rows};
pub use operators::{Between, Edge, Formula, Metric};
pub use part::Part;
pub use places::{Covered, Edges, Shape, covered, nearest_cells, on_axis};
pub use reduce::{Aggregate, Groups, Pair, Reducer};
pub use scan::{
    Cube, Dense, DenseCells, Dim, GroupColumns, GroupDim, GroupTable, Line, Member, Places, Portion, Scan, Sizing,
    Steps, distinct_names,
};
pub use wire::{batch_from_bytes, batch_to_bytes};
