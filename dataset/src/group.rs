//! A group of variables, and how those variables belong together: their dimensions, coordinates and roles.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ndlake_core::{Catalog, Region, Result, TensorSpec, fail, is_within, split_name};

use crate::cf;
use crate::dimension::{Dimension, dimension_names};
use crate::path;
use crate::variable::{InheritedUnits, Reference, Role, Variable, references};

/// Some variables of one state of a lake, and all variables that describe them, even from other groups.
#[derive(Debug, Clone, Default)]
pub struct Group {
    variables: BTreeMap<String, Variable>,
}

/// A catalog of variables that are not in a lake. It has their descriptions by name, and no cells.
struct SpecCatalog(BTreeMap<String, TensorSpec>);

impl Catalog for SpecCatalog {
    fn find(&self, name: &str) -> Result<Option<TensorSpec>> {
        Ok(self.0.get(name).cloned())
    }

    fn tensors_within(&self, group: &str) -> Result<Vec<(String, TensorSpec)>> {
        let inside = self.0.iter().filter(|(name, _)| is_within(split_name(name).0, group));
        Ok(inside.map(|(name, spec)| (name.clone(), spec.clone())).collect())
    }

    fn cells(&mut self, name: &str, _: &Region) -> Result<Vec<u8>> {
        fail!(Invalid, "the cells of {name:?} are not in a lake")
    }
}

/// Looks each dimension up in the catalog only once.
struct DimensionCache<'a> {
    catalog: &'a dyn Catalog,
    /// By group and dimension name.
    known: HashMap<(String, String), Dimension>,
}

impl DimensionCache<'_> {
    /// The dimension of each axis of the tensor `name`.
    fn of(&mut self, name: &str, spec: &TensorSpec) -> Result<Vec<Dimension>> {
        if spec.dims.is_empty() {
            return Ok(spec.dim_names().iter().map(|name| Dimension::unlabelled(name)).collect());
        }
        let group = split_name(name).0;
        let mut dimensions = Vec::new();
        for name in dimension_names(&spec.dims) {
            let key = (group.to_owned(), name);
            if !self.known.contains_key(&key) {
                self.known.insert(key.clone(), Dimension::find(self.catalog, group, &key.1)?);
            }
            dimensions.push(self.known[&key].clone());
        }
        Ok(dimensions)
    }
}

/// The variable `by` mentions the variable `name` in some role.
struct Mention {
    by: String,
    name: String,
    role: Role,
}

impl Group {
    /// The variables in a group and in the groups below it. The root group's name is empty.
    pub fn open(catalog: &dyn Catalog, group: &str) -> Result<Group> {
        Group::of(catalog, catalog.tensors_within(group.trim_matches('/'))?)
    }

    /// Variables that are not in a lake, such as those of a file.
    pub fn described(specs: impl IntoIterator<Item = (String, TensorSpec)>) -> Result<Group> {
        Group::open(&SpecCatalog(specs.into_iter().collect()), "")
    }

    /// Those of the named tensors that exist, and the variables that describe them.
    pub(crate) fn named<'a>(catalog: &dyn Catalog, names: impl IntoIterator<Item = &'a str>) -> Result<Group> {
        let mut tensors = Vec::new();
        for name in names {
            if let Some(spec) = catalog.find(name)? {
                tensors.push((name.to_owned(), spec));
            }
        }
        Group::of(catalog, tensors)
    }

    /// The given tensors, and the variables that describe them.
    pub fn of(catalog: &dyn Catalog, mut tensors: Vec<(String, TensorSpec)>) -> Result<Group> {
        let mut dimensions = DimensionCache { catalog, known: HashMap::new() };
        let mut seen = BTreeSet::from_iter(tensors.iter().map(|(name, _)| name.clone()));
        let mut group = Group::default();
        let mut mentions = Vec::new();

        while let Some((name, spec)) = tensors.pop() {
            let own_dimensions = dimensions.of(&name, &spec)?;
            for coordinate in own_dimensions.iter().filter_map(Dimension::coordinate) {
                if seen.insert(coordinate.to_owned())
                    && let Some(spec) = catalog.find(coordinate)?
                {
                    tensors.push((coordinate.to_owned(), spec));
                }
            }

            let mentioned = references(catalog, &name, &spec)?;
            let mut variable = Variable::new(name.clone(), spec, own_dimensions);
            for Reference { name: other, spec, role } in mentioned {
                variable.references.push(other.clone());
                mentions.push(Mention { by: name.clone(), name: other.clone(), role });
                if seen.insert(other.clone()) {
                    tensors.push((other, spec));
                }
            }
            group.variables.insert(name, variable);
        }

        for Mention { by, name, role } in mentions {
            group.assign_role(&name, role, &by);
        }
        Ok(group)
    }

    /// Gives `name` the role in which the variable `by` mentions it. A coordinate keeps its role, and only the role of
    /// bounds overrides an earlier one.
    fn assign_role(&mut self, name: &str, role: Role, by: &str) {
        let mut units = self.variables.get(by).map(|other| other.spec.attributes.clone()).unwrap_or_default();
        units.retain(|key, _| cf::UNITS.contains(&key.as_str()));
        let Some(variable) = self.variables.get_mut(name).filter(|variable| variable.role != Role::Coordinate) else {
            return;
        };
        if role == Role::Bounds || variable.role == Role::Data {
            variable.role = role;
        }
        if role == Role::Bounds && !variable.spec.attributes.contains_key("units") {
            variable.units_from = Some(InheritedUnits { coordinate: by.to_owned(), attributes: units });
        }
    }

    /// The innermost group that has every variable which shares a dimension with one of `tensors`. Each tensor is given
    /// as its name and the names of its axes, and need not exist yet.
    pub(crate) fn around<'a>(
        catalog: &dyn Catalog,
        tensors: impl IntoIterator<Item = (&'a str, &'a [String])>,
    ) -> Result<Group> {
        let mut axes = BTreeSet::new();
        // The groups that the result must contain: that of each tensor, and the outermost one in which each of its
        // dimensions can be used.
        let mut homes = BTreeSet::new();
        for (name, dims) in tensors {
            homes.insert(split_name(name).0.to_owned());
            axes.extend(dimension_names(dims).into_iter().map(|dim| (split_name(name).0, dim)));
        }
        for (group, name) in axes {
            homes.extend(Dimension::find(catalog, group, &name)?.home().map(str::to_owned));
        }

        let Some(first) = homes.first() else { return Ok(Group::default()) };
        let has_all = |around: &&str| homes.iter().all(|home| is_within(home, around));
        Group::open(catalog, path::outwards(first).find(has_all).unwrap_or_default())
    }

    /// Notes that a variable has been stored anew, with one more axis in front.
    pub(crate) fn add_axis(&mut self, name: &str, dimension: Dimension, spec: TensorSpec) {
        if let Some(variable) = self.variables.get_mut(name) {
            variable.dimensions.insert(0, dimension);
            variable.spec = spec;
        }
    }

    /// The variable that has this full name.
    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.variables.get(name)
    }

    /// All variables, sorted by name.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.variables.values()
    }

    /// The variables that have a dimension, including the dimension's coordinate.
    pub fn members<'a>(&'a self, dimension: &'a Dimension) -> impl Iterator<Item = &'a Variable> {
        self.variables().filter(move |variable| variable.dimensions.contains(dimension))
    }

    /// The variable that labels an axis. A coordinate of another length, in a group further up, belongs to another
    /// dimension of that name.
    pub fn coordinate_of(&self, variable: &Variable, axis: usize) -> Option<&Variable> {
        let coordinate = self.get(variable.dimensions[axis].coordinate()?)?;
        let fits = coordinate.spec.shape == [variable.spec.shape[axis]] || coordinate.group() == variable.group();
        fits.then_some(coordinate)
    }

    /// The variables that say where the cells of `variables` lie and what they mean: coordinates, their bounds, and so
    /// on.
    pub fn describing<'a>(&'a self, variables: impl IntoIterator<Item = &'a Variable>) -> Vec<&'a Variable> {
        let mut found = BTreeMap::new();
        let mut waiting = Vec::from_iter(variables);
        while let Some(variable) = waiting.pop() {
            let coordinates = (0..variable.dimensions.len()).filter_map(|axis| self.coordinate_of(variable, axis));
            for other in coordinates.chain(variable.references.iter().filter_map(|name| self.get(name))) {
                if other.name != variable.name && found.insert(&other.name, other).is_none() {
                    waiting.push(other);
                }
            }
        }
        found.into_values().collect()
    }
}
