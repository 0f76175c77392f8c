//! A tensor as a part of a dataset.

use std::borrow::Cow;

use ndlake_core::{Attributes, Catalog, Kind, Result, Tensor, TensorSpec, split_name};

use crate::cf::{self, Coding};
use crate::dimension::{Dimension, is_coordinate, ragged_dimension};
use crate::path;

/// What a variable is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It holds values, and describes no other variable.
    Data,
    /// It labels the steps of its one dimension.
    Coordinate,
    /// It labels cells in another way, as the latitudes of a curvilinear grid or a single height do.
    Auxiliary,
    /// It holds the edges of a coordinate's steps.
    Bounds,
    /// It describes a map projection.
    GridMapping,
    /// It is a term of the formula of a vertical coordinate, and has no dimension that the coordinate lacks.
    Term,
    /// It holds the names for which the `codes` beside it stand.
    Categories,
}

/// A variable's mention of another one.
#[derive(Debug, Clone)]
pub(crate) struct Reference {
    pub name: String,
    pub spec: TensorSpec,
    /// What the other one is for.
    pub role: Role,
}

/// The attributes that name other variables.
const REFERRING: [(&str, Role); 6] = [
    ("coordinates", Role::Auxiliary),
    ("bounds", Role::Bounds),
    ("climatology", Role::Bounds),
    ("edges", Role::Bounds),
    ("grid_mapping", Role::GridMapping),
    ("formula_terms", Role::Term),
];

/// The names in an attribute such as `lat lon`, `a: hya b: hyb`, or `crs: x y` for a grid mapping.
fn names_in<'a>(attributes: &'a Attributes, key: &str, role: Role) -> Vec<&'a str> {
    let words = cf::text(attributes, key).unwrap_or_default().split_whitespace();
    match role {
        Role::GridMapping if words.clone().any(|word| word.ends_with(':')) => {
            words.filter_map(|word| word.strip_suffix(':')).collect()
        }
        _ => words.filter_map(|word| word.rsplit(':').next()).filter(|name| !name.is_empty()).collect(),
    }
}

/// The name of the categories for which a variable's cells would stand.
pub(crate) fn categories_of(name: &str, spec: &TensorSpec) -> Option<String> {
    let (group, own) = split_name(name);
    let is_integer = matches!(spec.dtype.kind(), Kind::Signed | Kind::Unsigned);
    (own == "codes" && is_integer).then(|| path::join(group, "categories"))
}

/// The variables of `catalog` that describe the tensor `name`, apart from the coordinates of its dimensions.
pub(crate) fn references(catalog: &dyn Catalog, name: &str, spec: &TensorSpec) -> Result<Vec<Reference>> {
    let mut mentions = Vec::new();
    for (key, role) in REFERRING {
        let names = names_in(&spec.attributes, key, role);
        mentions.extend(names.into_iter().map(|other| (path::candidates(split_name(name).0, other), role)));
    }
    mentions.extend(categories_of(name, spec).map(|categories| (vec![categories], Role::Categories)));

    let mut found = Vec::new();
    for (candidates, role) in mentions {
        for candidate in candidates {
            let Some(other) = catalog.find(&candidate)? else { continue };
            let fits = match role {
                // A term such as the surface pressure is data.
                Role::Term => other.dims.iter().all(|dim| spec.dims.contains(dim)),
                Role::Categories => other.shape.len() == 1,
                _ => true,
            };
            if fits && candidate != name {
                found.push(Reference { name: candidate, spec: other, role });
            }
            break;
        }
    }
    Ok(found)
}

/// A tensor with its place in a [`Group`](crate::Group).
#[derive(Debug, Clone)]
pub struct Variable {
    pub(crate) name: String,
    pub(crate) spec: TensorSpec,
    pub(crate) role: Role,
    /// One for each axis.
    pub(crate) dimensions: Vec<Dimension>,
    /// The names of the variables that its attributes mention.
    pub(crate) references: Vec<String>,
    /// The coordinate whose steps it bounds, if it has that one's units for lack of its own.
    pub(crate) units_from: Option<(String, Attributes)>,
}

impl Variable {
    pub(crate) fn new(name: String, spec: TensorSpec, dimensions: Vec<Dimension>) -> Variable {
        let role = if is_coordinate(&name, &spec) { Role::Coordinate } else { Role::Data };
        Variable { name, spec, role, dimensions, references: Vec::new(), units_from: None }
    }

    /// A tensor without regard to any other.
    pub fn alone(tensor: &Tensor) -> Variable {
        let dimensions = tensor.spec().dim_names().iter().map(|name| Dimension::unlabelled(name)).collect();
        Variable::new(tensor.name().to_owned(), tensor.spec().clone(), dimensions)
    }

    /// Its full name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the group that it is directly in.
    pub fn group(&self) -> &str {
        split_name(&self.name).0
    }

    /// Its name in its group.
    pub fn short_name(&self) -> &str {
        split_name(&self.name).1
    }

    /// Its tensor's description.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// What it is for.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether it is no data of its own. Many files have bounds that no attribute mentions, and only their name says so.
    pub fn describes_others(&self) -> bool {
        self.role != Role::Data || ["_bnds", "_bounds", "_vertices"].iter().any(|end| self.name.ends_with(end))
    }

    /// The dimension of each axis. An axis without a name is `d0`, `d1` and so on, and has no coordinate.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions
    }

    /// The axes that are the dimension of this name. A matrix of pairs has two.
    pub fn axes_named(&self, name: &str) -> Vec<usize> {
        (0..self.dimensions.len()).filter(|&axis| self.dimensions[axis].name() == name).collect()
    }

    /// Whether its first axis has the values of ragged rows that follow the dimension of this name.
    pub(crate) fn is_ragged_along(&self, name: &str) -> bool {
        self.spec.dims.first() == Some(&ragged_dimension(name))
    }

    /// Its description, with the units and the calendar that bounds inherit (CF 7.1).
    pub(crate) fn effective_spec(&self) -> Cow<'_, TensorSpec> {
        let mut spec = Cow::Borrowed(&self.spec);
        for (key, value) in self.units_from.iter().flat_map(|(_, units)| units) {
            spec.to_mut().attributes.entry(key).or_insert_with(|| value.clone());
        }
        spec
    }

    /// Its attributes, with those that it inherits.
    pub(crate) fn attributes(&self) -> Attributes {
        self.effective_spec().into_owned().attributes
    }

    /// How its cells stand for values. A coordinate has no invalid ones, whatever range it states.
    pub fn coding(&self) -> Coding {
        let coding = Coding::of(&self.effective_spec());
        if self.role == Role::Coordinate { coding.with_valid_range([None; 2]) } else { coding }
    }
}
