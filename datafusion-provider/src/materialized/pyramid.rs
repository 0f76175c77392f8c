//! Pyramids: overviews of a tensor or a group at halved resolutions, as materialized views.
//!
//! Level 0 shares the chunks of the source. Level `n` has the mean of each block of `2^n` steps along the halved dimensions.

use arrow::datatypes::DataType;
use ndlake_compute::{GroupColumns, Stored, distinct_names};
use ndlake_core::{Attributes, Layout, MAX_CHUNK_BYTES, Snapshot, Transaction, fail, split_name};
use ndlake_dataset::internal::{Direction, direction, remove_view};
use ndlake_dataset::materialized_views;
use serde_json::{Value, json};

use super::commits::take_back;
use super::refresh::Refresher;
use crate::error::{LakeResult, lake_error};
use crate::reads::name_in;
use crate::runtime::run;
use crate::statements::SharedTransaction;
use crate::text::Definition;

/// By default, levels are added until no halved dimension is longer than this.
const TILE: u64 = 256;
/// A level is computed from the source, or from the last level whose number is a multiple of this. So a block fits in memory.
const LEVELS_AT_ONCE: u32 = 8;

/// How to build a pyramid.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct PyramidOptions {
    /// The group that gets the levels. The default is `pyramids/NAME`.
    pub to: Option<String>,
    /// How many overviews to make, besides level 0. By default the last is at most 256 steps wide.
    pub levels: Option<u32>,
    /// The dimensions to halve. The default is those that point north and east, or else the last two that are longer than 4.
    pub dims: Option<Vec<String>>,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// One variable of the source, with the dimension of each of its axes.
type Variable = (Stored, Vec<usize>);

struct Pyramid {
    source: GroupColumns,
    /// The group of the source's variables; `None` if the source is a tensor without coordinates.
    group: Option<String>,
    to: String,
    halved: Vec<usize>,
    levels: u32,
}

fn halved_dims(source: &GroupColumns, given: Option<&[String]>) -> LakeResult<Vec<usize>> {
    let own = &source.variables[0].1;
    if let Some(given) = given {
        let names = Vec::from_iter(source.dims.iter().map(|dim| &dim.name));
        let find = |name: &String| match names.iter().position(|own| *own == name) {
            Some(dim) => Ok(dim),
            None => fail!(Invalid, "there is no dimension {name:?} to halve; there are {names:?}"),
        };
        return given.iter().map(find).collect();
    }

    let is_horizontal = |&dim: &usize| {
        let own = &source.dims[dim];
        let attributes = own.coordinate.as_ref().map(|coordinate| coordinate.tensor().spec().attributes.clone());
        matches!(direction(&own.name, &attributes.unwrap_or_default()), Some(Direction::North | Direction::East))
    };
    let horizontal = Vec::from_iter(own.iter().copied().filter(is_horizontal));
    // A short last axis holds the channels of a picture.
    let long = Vec::from_iter(own.iter().copied().filter(|&dim| source.dims[dim].len > 4));
    let chosen = [horizontal, long].into_iter().find(|dims| dims.len() >= 2).unwrap_or_else(|| own.clone());
    Ok(chosen[chosen.len().saturating_sub(2)..].to_vec())
}

impl Pyramid {
    fn of(snapshot: &Snapshot, name: &str, options: &PyramidOptions) -> LakeResult<Pyramid> {
        let is_tensor = snapshot.find_tensor(name)?.is_some();
        let mut source = if is_tensor {
            GroupColumns::of_tensor(snapshot, name)?
        } else {
            GroupColumns::of_group(snapshot, name, None, |_| false)?
        };
        let halved = halved_dims(&source, options.dims.as_deref())?;

        let group = source.group.clone();
        source.variables.retain(|(stored, dims)| {
            let describes = !is_tensor && group.get(stored.tensor().name()).is_some_and(|own| own.describes_others());
            let has_numbers = stored.value_type().is_numeric() || *stored.value_type() == DataType::Boolean;
            has_numbers && !describes && halved.iter().all(|dim| dims.contains(dim))
        });
        if halved.is_empty() || source.variables.is_empty() {
            fail!(Invalid, "{name:?} has no real numbers along dimensions that could be halved");
        }

        let longest = halved.iter().map(|&dim| source.dims[dim].len).max().unwrap_or(0);
        let halvings = |len: u64| len.max(1).next_power_of_two().ilog2();
        let levels = options.levels.unwrap_or(halvings(longest.div_ceil(TILE)).max(1));
        if !(1..=halvings(longest).max(1)).contains(&levels) {
            fail!(Invalid, "{name:?} can have 1 to {} levels of overviews, and not {levels}", halvings(longest).max(1));
        }

        let is_labelled = source.dims.iter().any(|dim| dim.coordinate.is_some());
        let group = if is_tensor { is_labelled.then(|| split_name(name).0.to_owned()) } else { Some(name.to_owned()) };
        let to = options.to.clone().unwrap_or_else(|| format!("pyramids/{name}")).trim_matches('/').to_owned();
        if to.is_empty() {
            fail!(Invalid, "a pyramid needs a group of its own");
        }
        Ok(Pyramid { source, group, to, halved, levels })
    }

    /// The name of a variable's tensor at one level, within the pyramid.
    fn path(&self, level: u32, (stored, _): &Variable) -> String {
        match self.group {
            Some(_) => format!("{level}/{}", split_name(stored.tensor().name()).1),
            None => level.to_string(),
        }
    }

    fn dim_list(&self, dims: &[usize]) -> String {
        let names = distinct_names(dims.iter().map(|&dim| &self.source.dims[dim].name[..]), &["value"]);
        Vec::from_iter(names.iter().map(|name| quoted(name))).join(", ")
    }

    /// The name of a tensor without coordinates at one level; `None` is the source.
    fn tensor_at(&self, level: Option<u32>) -> String {
        level.map_or(self.source.variables[0].0.tensor().name().to_owned(), |level| format!("{}/{level}", self.to))
    }

    /// The query for some variables at a level that exists already; `None` is the source.
    fn select(&self, level: Option<u32>, variables: &[&Variable]) -> String {
        let dims = self.dim_list(&variables[0].1);
        let Some(group) = &self.group else {
            return format!("SELECT {dims}, value FROM {}", quoted(&self.tensor_at(level)));
        };
        let group = level.map_or(group.clone(), |level| format!("{}/{level}", self.to));
        let columns = Vec::from_iter(variables.iter().map(|(stored, _)| quoted(split_name(stored.tensor().name()).1)));
        format!("SELECT {dims}, {} FROM dataset({})", columns.join(", "), literal(&group))
    }

    /// Gives an overview the chunks of a dense source, so that steps come and go as cheaply as they do there.
    fn options(&self, level: u32, (stored, dims): &Variable) -> Option<String> {
        let Layout::Ftsf(chunks) = &stored.tensor().spec().layout else { return None };
        let cut = |(&chunk, dim): (&u64, &usize)| {
            let len = self.source.dims[*dim].len.div_ceil(1 << level).max(1);
            if self.halved.contains(dim) { chunk.min(len) } else { chunk }
        };
        let chunks = Vec::from_iter(chunks.iter().zip(dims).map(cut));
        // A mean may be wider than the stored cells.
        let fits = ndlake_array::volume(&chunks) <= (MAX_CHUNK_BYTES / size_of::<f64>()) as u64;
        fits.then(|| format!("WITH (chunks = '{}') ", Vec::from_iter(chunks.iter().map(u64::to_string)).join(",")))
    }

    /// The definition of one variable's overview. Its means have the source's dtype, if that can hold them.
    fn overview(&self, level: u32, variable: &Variable) -> String {
        let (stored, dims) = variable;
        let from = (level - 1) / LEVELS_AT_ONCE * LEVELS_AT_ONCE;
        let factor = |dim: &usize| if self.halved.contains(dim) { 1u64 << (level - from) } else { 1 };
        let factors = Vec::from_iter(dims.iter().map(factor));

        // The mean of two classes would be a third.
        let has_classes = stored.tensor().spec().attributes.contains_key("flag_meanings");
        let operation = if has_classes { "max" } else { "avg" };
        let mean = match stored.value_type() {
            own if own.is_integer() && !stored.may_be_null() => format!("arrow_cast(round(value), '{own}')"),
            _ if stored.tensor().dtype().size() <= 4 => "CAST(value AS REAL)".to_owned(),
            _ => "value".to_owned(),
        };
        let from = (from > 0).then_some(from);
        // Only by its name can a sparse tensor be an operand.
        let cells = match self.group {
            Some(_) => format!("({})", self.select(from, &[variable])),
            None => literal(&self.tensor_at(from)),
        };
        format!(
            "{}AS SELECT {}, {mean} AS value FROM regrid({cells}, '{operation}', {factors:?}, skip_nan => true, labels => 'mean')",
            self.options(level, variable).unwrap_or_default(),
            self.dim_list(dims)
        )
    }

    /// The name and the definition of each view.
    fn views(&self) -> Vec<(String, String)> {
        let variables = &self.source.variables;
        let name = |level: u32, variable: &Variable| name_in(&self.to, &self.path(level, variable));
        let shared = |variables: &[&Variable]| format!("WITH (shared = true) AS {}", self.select(None, variables));

        // The variables that make one table are one view, so that they gain and lose their steps together.
        let (together, apart): (Vec<_>, Vec<_>) =
            variables.iter().partition(|(_, dims)| variables[0].1.iter().filter(|dim| dims.contains(dim)).eq(dims));
        let first = if together.len() > 1 { format!("{}/0", self.to) } else { name(0, &variables[0]) };
        let mut views = vec![(first, shared(&together))];
        views.extend(apart.into_iter().map(|variable| (name(0, variable), shared(&[variable]))));
        for level in 1..=self.levels {
            views.extend(variables.iter().map(|variable| (name(level, variable), self.overview(level, variable))));
        }
        views
    }

    /// A variable's entry in the attribute `multiscales`, as OME-Zarr defines it.
    fn multiscale(&self, variable: &Variable) -> Value {
        let (stored, dims) = variable;
        let axis = |dim: &usize| {
            let own = &self.source.dims[*dim];
            let is_time = ["t", "time"].contains(&&own.name[..])
                || own.coordinate.as_ref().is_some_and(|own| own.coding().is_date());
            let is_space = self.halved.contains(dim) || own.name == "z";
            json!({"name": own.name, "type": if is_time { "time" } else if is_space { "space" } else { "channel" }})
        };
        let dataset = |level: u32| {
            let scale = Vec::from_iter(
                dims.iter().map(|dim| if self.halved.contains(dim) { (1u64 << level) as f64 } else { 1.0 }),
            );
            let translation = Vec::from_iter(scale.iter().map(|scale| (scale - 1.0) / 2.0));
            json!({
                "path": self.path(level, variable),
                "coordinateTransformations": [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}],
            })
        };
        json!({
            "version": "0.4",
            "name": split_name(stored.tensor().name()).1,
            "type": "mean",
            "axes": Vec::from_iter(dims.iter().map(axis)),
            "datasets": Vec::from_iter((0..=self.levels).map(dataset)),
        })
    }

    /// Zarr's format 2 has the metadata at the top, and format 3 under `ome`.
    fn attributes(&self) -> Attributes {
        let all = Vec::from_iter(self.source.variables.iter().map(|variable| self.multiscale(variable)));
        let mut unversioned = all.clone();
        for entry in unversioned.iter_mut().filter_map(Value::as_object_mut) {
            entry.shift_remove("version");
        }
        Attributes::from_iter([
            ("multiscales".to_owned(), json!(all)),
            ("ome".to_owned(), json!({"version": "0.5", "multiscales": unversioned})),
        ])
    }
}

/// Keeps overviews of a tensor or a group at halved resolutions, as materialized views. It blocks.
///
/// They replace an earlier pyramid in the same group. It gives the transaction back, for the caller to commit.
pub fn pyramid(tx: Transaction, name: &str, options: &PyramidOptions) -> LakeResult<Transaction> {
    let (name, options) = (name.trim_matches('/').to_owned(), options.clone());
    run(async move {
        let shared = SharedTransaction::new(tx);
        let mut refresher = Refresher::new(&shared)?;
        let snapshot = refresher.preview().await?;
        let pyramid = Pyramid::of(&snapshot, &name, &options)?;

        // An earlier pyramid goes. Those of the group's single variables lie deeper, and stay.
        let to = pyramid.to.clone();
        let is_level = |name: &str| {
            name.strip_prefix(&format!("{to}/")).and_then(|rest| rest.split('/').next()?.parse::<u32>().ok()).is_some()
        };
        let old = materialized_views(&snapshot)?.into_iter().filter(|view| is_level(&view.name));
        let old = Vec::from_iter(old.flat_map(|view| view.variables));
        let added = pyramid.attributes();
        let describe = move |tx: &mut Transaction| {
            tx.deriving(|tx| remove_view(tx, &old))?;
            tx.set_group_attributes(&to, &ndlake_core::overlaid(tx.group_attributes(&to)?, added))
        };
        refresher.change(describe).await?;

        for (view, definition) in pyramid.views() {
            refresher.create(&view, &Definition::parse(&definition).map_err(lake_error)?).await?;
        }
        take_back(&shared)
    })
}
