//! Maintenance. It moves, re-encodes and deletes rows, and never changes a kept version.

mod census;
mod compact;
mod expire;
mod housekeeping;
mod metadata;
mod plan;
mod recode;
mod usage;
mod vacuum;
mod verify;

pub use compact::{CompactOptions, CompactReport};
pub use expire::{ExpireOptions, ExpireReport};
pub(crate) use housekeeping::Housekeeper;
pub use usage::{LakeUsage, TensorUsage};
pub use vacuum::{VacuumOptions, VacuumReport};
pub use verify::{Damage, VerifyReport};
