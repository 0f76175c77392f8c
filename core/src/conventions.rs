//! The questions that the lake asks about the meaning of tensors. The lake does not know that one tensor labels
//! another, or that an attribute marks missing cells, so it leaves such rules to its [`Conventions`].

use std::collections::HashSet;
use std::ops::Range;

use ndlake_array::{Conflict, DType, Region, Result};

use crate::attributes::Attributes;
use crate::chunk::rounding::Landmarks;
use crate::chunk::spec::TensorSpec;
use crate::typed::{TypedAttribute, without_notes};

/// Read access to the tensors of a version, or of a transaction with its changes so far.
pub trait Catalog {
    /// A tensor's description; `None` if there is no such tensor.
    fn find(&self, name: &str) -> Result<Option<TensorSpec>>;
    /// The tensors in a group and in the groups below it, sorted by name. The root group's name is empty. Tensors that
    /// only a newer release can read are left out.
    fn tensors_within(&self, group: &str) -> Result<Vec<(String, TensorSpec)>>;
    /// The cells of a box, little-endian and in C order.
    fn cells(&mut self, name: &str, region: &Region) -> Result<Vec<u8>>;
}

/// What one side of a [`Race`] did to one tensor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Edit {
    /// The tensor's name.
    pub name: String,
    /// Its description at the start; `None` if the side created it.
    pub before: Option<TensorSpec>,
    /// Its description at the end; `None` if the side removed it.
    pub after: Option<TensorSpec>,
    /// Whether the side wrote any of its cells.
    pub wrote_cells: bool,
}

/// One of the two lines of work in a [`Race`].
#[non_exhaustive]
pub struct Side<'a> {
    /// The tensors as this side left them.
    pub catalog: &'a mut dyn Catalog,
    /// What this side did to each tensor that it changed, sorted by name.
    pub edits: Vec<Edit>,
}

impl Side<'_> {
    /// What this side did to the tensor `name`; `None` if it left that alone.
    pub fn edit(&self, name: &str) -> Option<&Edit> {
        let found = self.edits.binary_search_by(|edit| edit.name.as_str().cmp(name));
        found.ok().map(|index| &self.edits[index])
    }
}

/// Two lines of work that began from one version and are about to be joined: by a merge, or by the commit of a
/// transaction during which others have committed.
#[non_exhaustive]
pub struct Race<'a> {
    /// The version from which both began.
    pub base: &'a mut dyn Catalog,
    /// The two sides, in no particular order.
    pub sides: [Side<'a>; 2],
}

/// The rules by which attributes and dimension names give cells a meaning, such as the CF conventions. A lake gets them
/// from [`Options::conventions`](crate::Options::conventions).
pub trait Conventions: Send + Sync {
    /// Whether no change to this tensor can depend on another tensor, or affect one.
    fn stands_alone(&self, name: &str, spec: &TensorSpec) -> bool;
    /// Finds the changes of either side that depend on something that the other side has changed.
    fn conflicts(&self, race: Race<'_>) -> Result<Vec<Conflict>>;
    /// The attributes of `old` that still hold for cells of this dtype and shape that replace it.
    fn inherited(&self, old: &TensorSpec, dtype: DType, shape: &[u64]) -> Attributes;
    /// Updates the attributes of a tensor that is about to keep only these ranges of indices along `axis`, in this
    /// order.
    fn follow_steps(&self, spec: &mut TensorSpec, axis: usize, steps: &[Range<u64>]);
    /// The values with a special meaning, such as markers of missing cells, which rounding to a tolerance must respect.
    fn landmarks(&self, spec: &TensorSpec) -> Landmarks;

    /// Whether the cells of `old` are known to stand for the same values under these attributes.
    fn keeps_values(&self, old: &TensorSpec, attributes: &Attributes) -> bool {
        old.attributes == *attributes
    }
}

/// The default conventions, which assume that any attribute or dimension name may matter.
pub(crate) struct Cautious;

/// The numbers in an attribute, including text that parses as a number.
fn numbers_in(attributes: &Attributes, key: &str) -> Vec<f64> {
    let Some(typed) = TypedAttribute::of(attributes, key) else { return Vec::new() };
    let number = |cell: &[u8]| match typed.dtype {
        DType::String => typed.dtype.format(cell).trim().parse().ok(),
        dtype => Some(dtype.decode(cell).to_f64()),
    };
    typed.dtype.split(&typed.cells).filter_map(number).collect()
}

fn dimension_names(edit: &Edit) -> impl Iterator<Item = &String> {
    edit.before.iter().chain(&edit.after).flat_map(|spec| &spec.dims)
}

impl Conventions for Cautious {
    fn stands_alone(&self, _: &str, spec: &TensorSpec) -> bool {
        spec.dims.is_empty()
    }

    fn conflicts(&self, race: Race<'_>) -> Result<Vec<Conflict>> {
        let [first, second] = &race.sides;
        let mut conflicts = Vec::new();
        for (side, other) in [(first, second), (second, first)] {
            let others_dimensions: HashSet<_> = other.edits.iter().flat_map(dimension_names).collect();
            for edit in &side.edits {
                let meaning =
                    |edit: &Edit| edit.after.as_ref().map(|spec| (spec.dims.clone(), spec.attributes.clone()));
                let reason = match other.edit(&edit.name) {
                    Some(theirs) if edit.wrote_cells && meaning(edit) != meaning(theirs) => {
                        "one side changed its cells, and the sides differ in its attributes or dimensions"
                    }
                    None if dimension_names(edit).any(|name| others_dimensions.contains(name)) => {
                        "the other side changed a tensor that shares a dimension with it"
                    }
                    _ => continue,
                };
                conflicts.push(Conflict::new(&edit.name, None, reason));
            }
        }
        Ok(conflicts)
    }

    /// If the dtype changes, drops every attribute that holds a number, since that may be a value of the old dtype.
    fn inherited(&self, old: &TensorSpec, dtype: DType, _: &[u64]) -> Attributes {
        let mut attributes = old.attributes.clone();
        for key in without_notes(&old.attributes).keys() {
            if dtype != old.dtype && !numbers_in(&old.attributes, key).is_empty() {
                attributes.remove(key);
            }
        }
        attributes
    }

    fn follow_steps(&self, _: &mut TensorSpec, _: usize, _: &[Range<u64>]) {}

    fn landmarks(&self, spec: &TensorSpec) -> Landmarks {
        let shown = without_notes(&spec.attributes);
        let markers = shown.keys().flat_map(|key| numbers_in(&spec.attributes, key)).collect();
        Landmarks { markers, limits: Vec::new() }
    }
}
