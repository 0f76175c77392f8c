//! Groups of tensors as datasets, in which every value stays under its label and keeps its meaning.
//!
//! [`Group`], [`Variable`] and [`Dimension`] say how tensors belong together, and [`Coding`] what their cells stand
//! for. Each rule about what may be joined to a dataset, and about which concurrent changes conflict, stands here once.
//! Imports, the command line, SQL and Python all call it. Open a lake with [`open`] to have those rules.
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod along;
mod cf;
mod conventions;
mod dependencies;
mod dimension;
mod direction;
mod group;
mod join;
mod labels;
mod materialized;
mod part;
mod path;
mod select;
mod steps;
mod transfer;
mod variable;
mod views;

pub use cf::{Calendar, Characters, Coding, Date, Summary};
pub use conventions::{CF, open};
pub use dimension::Dimension;
pub use group::Group;
pub use join::{
    Combine, IfStored, Joined, NewVariable, Placement, Window, add, append, back_fill, extend, insert, overwrite,
    set_cells, stack, upsert, write, write_at,
};
pub use materialized::{MaterializedView, materialized_views};
pub use select::select;
pub use steps::{Steps, drop_steps, keep_last};
pub use transfer::{Transfer, remove_matching, remove_with_coordinates, transfer};
pub use variable::{Role, Variable};

/// What ndlake's other crates need from this one. It is no part of the supported API, and may change in any release.
pub mod internal {
    pub use crate::cf::{
        DECODING_KEYS, DEFAULT_FILL_NOTE, Dates, Recipe, as_stored, default_fill, descriptions, forms_for_a_file,
        without_references,
    };
    pub use crate::dimension::{
        FRAMES, INDEX_NOTE, TABLE_LABELS, attributes_of_part, paired_dimension, ragged_dimension,
    };
    pub use crate::direction::{Direction, direction, is_in_degrees};
    pub use crate::join::{MAX_TABLE_LABEL_BYTES, add_steps, check_storage, find_steps, labels_among};
    pub use crate::materialized::{remove_view, view_named};
    pub use crate::part::{Companion, Orientation, Part};
    pub use crate::transfer::remove_table;
    pub use crate::views::{plain_groups, set_view, view_in, views};
}
