//! What a caller gives to a join, and what it gets back.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Attributes, Kind, Layout, LayoutChoice, Result, Source, TensorSpec, WriteOptions, fail};

use crate::group::Group;
use crate::variable::{Role, Variable};

/// What becomes of a variable that the lake has, and that is not joined along a dimension.
///
/// Labels on which other variables rely stay as they are in any case, unless they are [forced](IfStored::Force).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IfStored {
    /// The new variable must equal the stored one.
    #[default]
    Agree,
    /// The stored variable stays.
    Keep,
    /// The new cells replace the stored ones, and the new attributes are added to the stored ones.
    Update,
    /// The new variable replaces the stored one.
    Replace,
    /// The new variable replaces the stored one even if that is a coordinate, and so relabels other variables.
    Force,
    /// The new variable is never written. It only says which labels the other new variables have.
    Refer,
}

impl IfStored {
    /// Whether nothing of the stored variable stays, not even its axes.
    pub(super) fn starts_afresh(self) -> bool {
        matches!(self, IfStored::Replace | IfStored::Force)
    }
}

/// One variable of a file or of a dataset in memory.
#[derive(Clone)]
#[non_exhaustive]
pub struct NewVariable<'a> {
    /// The name of the variable's tensor.
    pub name: String,
    /// The cells.
    pub source: Source<'a>,
    /// The variable's dimensions and own attributes, and how to store it if the lake lacks it.
    pub options: WriteOptions,
    /// Attributes that the user sets, on top of the variable's own or the stored ones.
    pub added_attributes: Attributes,
    /// What happens if the lake has the variable, and it is not joined along a dimension.
    pub if_stored: IfStored,
    /// Whether `source` has only the dtype and shape. The caller then writes the cells, where a [`Placement`] says.
    pub is_deferred: bool,
}

impl<'a> NewVariable<'a> {
    /// A variable whose cells can be read.
    pub fn new(name: String, source: Source<'a>, options: WriteOptions) -> Self {
        let added_attributes = Attributes::new();
        NewVariable { name, source, options, added_attributes, if_stored: IfStored::default(), is_deferred: false }
    }

    /// The variable's description. A sparse source that states no shape has the length 0 on each axis.
    pub fn spec(&self) -> TensorSpec {
        let shape = self.source.shape().unwrap_or_else(|| vec![0; self.source.rank()]);
        let mut spec = TensorSpec::new(self.source.dtype(), shape);
        spec.dims = self.options.dims.clone().filter(|dims| dims.len() == spec.shape.len()).unwrap_or_default();
        spec.attributes = self.options.attributes.clone().unwrap_or_default();
        spec
    }
}

/// Where the caller must write the cells of a deferred [`NewVariable`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The tensor.
    pub name: String,
    /// For each axis of the tensor, the variable's axis. If the tensor has one axis more, the variable first gets a
    /// leading axis of length 1.
    pub order: Vec<usize>,
    /// For each axis of the tensor, the variable's steps in the order in which they are written; `None` for all steps
    /// as they are.
    pub steps: Vec<Option<Vec<u64>>>,
    /// Where the cells begin in the tensor.
    pub origin: Vec<u64>,
    /// Whether the tensor is being replaced, but keeps its old cells until the caller writes, so that unchanged chunks
    /// cost nothing.
    pub has_old_cells: bool,
}

/// What a join leaves to the caller.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Joined {
    /// What the user should know.
    pub warnings: Vec<String>,
    /// One for each deferred variable that has cells to write.
    pub placements: Vec<Placement>,
}

/// The roles, by name, of the variables that describe others or are scalars. A writer should store these exactly,
/// whatever tolerance the data has, and keep the coordinates among them in the lake, since every reader needs those.
pub fn labels_among(variables: &[NewVariable<'_>]) -> Result<BTreeMap<String, Role>> {
    let group = Group::described(variables.iter().map(|new| (new.name.clone(), new.spec())))?;
    let axes = BTreeSet::from_iter(group.variables().flat_map(|variable| &variable.spec.dims).map(String::as_str));
    let role = |variable: &Variable| match variable.role() {
        Role::Data if variable.spec.shape.is_empty() || axes.contains(variable.short_name()) => Role::Auxiliary,
        role => role,
    };
    let roles = group.variables().map(|variable| (variable.name.clone(), role(variable)));
    Ok(roles.filter(|(_, role)| *role != Role::Data).collect())
}

/// Refuses options for writing a part of a tensor if they ask for another storage than the tensor has.
pub fn check_storage(name: &str, spec: &TensorSpec, options: &WriteOptions) -> Result<()> {
    let is_float = spec.dtype.component().kind() == Kind::Float;
    let same_layout = [LayoutChoice::Auto, spec.layout.name().parse()?].contains(&options.layout);
    let same_chunks = options.chunks.as_deref().is_none_or(|chunks| Some(chunks) == spec.layout.chunks());
    let same_order = options.axis_order.clone().is_none_or(|order| spec.layout == Layout::Csf(order));
    let same_codec = options.codec.is_none_or(|codec| codec == spec.codec);
    let same_tolerance =
        options.tolerance.is_none_or(|tolerance| !is_float || tolerance == spec.tolerance.unwrap_or(0.0));
    let same_fill = options.fill.as_ref().is_none_or(|fill| *fill == spec.fill);
    if !(same_layout && same_chunks && same_order && same_codec && same_tolerance && same_fill) {
        fail!(
            Invalid,
            "writing a part of {name:?} cannot change its layout, chunks, codec, tolerance or fill value; rechunk it"
        );
    }
    Ok(())
}
