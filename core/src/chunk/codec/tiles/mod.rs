//! The `tiles` codec: a chunk as boxes that are fetched and decoded apart, each while it is in the cache.
//!
//! Real fields are smooth in several directions, have land or missing cells of one value, and often hold few
//! distinct values, being unpacked integers or short decimals. So a tile is predicted along several axes, without
//! the cells of that one value, and from ranks in the chunk's dictionary where that pays.

mod choose;
mod codec;
mod dictionary;
pub(crate) mod grid;
mod tile;

pub(super) use codec::Tiles;
