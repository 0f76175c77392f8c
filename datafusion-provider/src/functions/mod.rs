//! The table functions.

mod arguments;
mod call;
mod cells;
mod changes;
mod einsum;
mod files;
mod members;
mod nearest;
mod operand;
mod operators;
mod places;
mod regions;
mod sample;

pub(crate) use arguments::{Argument, Arguments};
pub(crate) use call::{NAMES, call};
pub(crate) use operand::Caller;
