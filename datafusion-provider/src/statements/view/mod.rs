//! Writes a materialized view: whole, or only the cells that may have changed since its last refresh.
//!
//! A *cube* is a query's result as arrays. The *target* is the shape that the view's tensors are to have, with its labels.
//! A *step* is a position along an axis. A refresh of a cube goes like this:
//!
//! 1. `presence` finds the steps that have rows, if the query filters values.
//! 2. `shared_axes` gives the view's coordinates the labels that it needs.
//! 3. `arrays` moves the stored cells to their steps in the target, compares the cube with that of the last refresh, and
//!    computes the cells that differ.

mod arrays;
mod job;
mod layout;
mod presence;
mod shared_axes;
mod sparse;
mod write;

pub(crate) use job::{Computable, Earlier, Form, Job, ViewOptions};
pub(crate) use write::write;
