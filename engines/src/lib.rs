//! What Spark needs from ndlake, whatever language calls it. This crate is no part of the supported API.
//!
//! Spark has a *driver*, which plans, and *tasks*, which run in other processes. A [`Reading`] and a [`Writing`] are plans
//! as plain data. A [`View`] is SQL that walks a lake's table by itself, and sends its chunks to the [`Decoder`].
//! The [`connector`] is all that the JAR needs.
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod connector;
mod decoder;
mod json;
mod options;
mod read;
mod requests;
mod sections;
mod types;
mod view;
mod wire;
mod write;

pub use decoder::{Decoder, TensorRow};
pub use options::Settings;
pub use read::{Excerpts, Part, Reading};
pub use requests::answer;
pub use view::{Decoding, FUNCTION, View, quoted_name};
pub use wire::{from_bytes, to_bytes};
pub use write::{Frame, Planned, Queried, Task, Total, Totals, Writing};
