//! The `tiles` codec. It cuts a chunk into boxes, the *tiles*, which can be fetched alone and are small enough to be
//! decoded within the processor's cache.
//!
//! Real fields are smooth in several directions. They have land or missing cells, which share one value. And they often
//! hold few distinct values, being unpacked integers or short decimals. So a tile stores differences along several
//! axes, leaves out the cells of that one value, and replaces values by their ranks in a dictionary where that pays.

mod choose;
mod codec;
mod dictionary;
pub(crate) mod grid;
mod tile;

pub(super) use codec::Tiles;
