//! Finds where two computed arrays may differ, from their recipes and the hashes of chunks, without reading a cell.
//!
//! The arrays are usually one query at two versions. A [`StepMap`] for each axis says which old step (index) each new step
//! is compared with. Each operator passes that down to its inputs, until the tensors and labels at the bottom can be
//! compared. Where those differ, and wherever the two operators use their inputs in different ways, the result may differ.
//!
//! The answer is right for any maps: a poor one only finds more.

mod compare;
mod leaves;
mod pairing;
mod patches;
mod step_map;

pub(crate) use compare::{changes, is_traceable};
pub use patches::{Patch, apart};
pub use step_map::StepMap;
