//! This crate's rules as the [`Conventions`] that a lake consults about the meaning of its tensors.
//!
//! A *table*, such as an imported CSV file, keeps its labels in attributes instead of coordinates.

use std::ops::Range;

use ndlake_core::{
    Attributes, Conflict, Conventions, DType, Lake, Landmarks, Options, Race, Result, TensorSpec, split_name,
};

use crate::cf::{self, Coding, DEFAULT_FILL_NOTE};
use crate::dependencies;
use crate::dimension::{move_table_labels, table_key, table_labels};

struct Cf;

/// The rules of this crate, for [`Options::conventions`].
pub const CF: &dyn Conventions = &Cf;

/// [`Lake::open_with`] for a lake whose commits and merges keep every value under its label.
pub fn open(location: &str, mut options: Options) -> Result<Lake> {
    options.conventions = CF;
    Lake::open_with(location, options)
}

impl Conventions for Cf {
    fn stands_alone(&self, name: &str, spec: &TensorSpec) -> bool {
        // Even without axis names, a scalar may label other variables, and `codes` depend on their `categories`.
        spec.dims.is_empty() && !spec.shape.is_empty() && !["codes", "categories"].contains(&split_name(name).1)
    }

    fn conflicts(&self, race: Race<'_>) -> Result<Vec<Conflict>> {
        dependencies::conflicts(race)
    }

    /// Drops the attributes that no longer hold: a table's labels on an axis of another length, and under another dtype
    /// the packing, with a valid range that is in packed numbers.
    fn inherited(&self, old: &TensorSpec, dtype: DType, shape: &[u64]) -> Attributes {
        let mut attributes = old.attributes.clone();
        let rank = old.shape.len();
        for axis in (0..rank).filter(|&axis| shape.len() != rank || shape[axis] != old.shape[axis]) {
            if let Some(key) = table_key(rank, axis).filter(|_| table_labels(old, axis).is_some()) {
                attributes.remove(key);
            }
        }
        if dtype != old.dtype {
            let validity = cf::VALIDITY.iter().filter(|_| Coding::of(old).is_scaled());
            for key in cf::PACKING.iter().chain(validity).chain(&[DEFAULT_FILL_NOTE]) {
                attributes.remove(*key);
            }
        }
        attributes
    }

    fn follow_steps(&self, spec: &mut TensorSpec, axis: usize, steps: &[Range<u64>]) {
        move_table_labels(spec, axis, steps);
    }

    fn keeps_values(&self, old: &TensorSpec, attributes: &Attributes) -> bool {
        Coding::of(old).reads_like(&Coding::new(old.dtype, attributes))
    }

    fn landmarks(&self, spec: &TensorSpec) -> Landmarks {
        Coding::new(spec.dtype.component(), &spec.attributes).landmarks()
    }
}
