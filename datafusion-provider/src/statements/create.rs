//! Stores a query's result as new tensors: `CREATE TABLE AS`, and [`store`].
//!
//! The result's first columns are its *keys*, one for each axis, and each further column is a *variable*, which becomes
//! a tensor. A key holds indices or labels. Labels are stored in a coordinate, at one *step* each.
//!
//! A *gap* is a cell for which the result has no row. A column's *origin* says which stored axis, coordinate or
//! variable it comes from, and is *bare* if the column has it unchanged.

use std::fmt;
use std::sync::Arc;

use arrow::array::Array as _;
use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use ndlake_array::volume;
use ndlake_compute::distinct_names;
use ndlake_core::{
    Attributes, DType, Duplicates, Kind, LayoutChoice, Region, Source, TensorSpec, Transaction, WriteOptions, fail,
    is_within, overlaid, split_name,
};
use ndlake_dataset::internal::descriptions;
use ndlake_dataset::{Coding, Dimension, Group, Variable};

use super::axes::Key;
use super::cells::{Packing, RowCells};
use super::coordinates::{self, Coordinate, beside};
use super::definitions::remove_table;
use super::destination::{Destination, with_rule};
use super::outcome::Outcome;
use super::shape::ResultShape;
use crate::error::LakeResult;
use crate::exec::Statement;
use crate::runtime::write_apart;

fn is_identifier(name: &str) -> bool {
    name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

/// A name for a column that has none of its own: `min(obs.t)` gives `min_t`.
fn variable_name(column: &str) -> String {
    if !column.contains(['(', '/', '.']) {
        return column.to_owned();
    }
    let words = column.split(|letter: char| !letter.is_alphanumeric() && !"_./".contains(letter));
    let words = words.filter_map(|word| word.rsplit(['.', '/']).next()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_")
}

/// Writes a query's result into a transaction.
struct ResultWriter<'a> {
    result: &'a ResultShape,
    outcome: &'a Outcome,
    /// The name of the tensor for each variable. All are in one group.
    names: &'a [String],
    dims: Vec<String>,
    options: &'a WriteOptions,
}

impl<'a> ResultWriter<'a> {
    fn new(
        result: &'a ResultShape,
        outcome: &'a Outcome,
        names: &'a [String],
        options: &'a WriteOptions,
    ) -> LakeResult<Self> {
        let dim = |axis: usize| {
            Some(result.fields[axis].name().clone())
                .filter(|name| is_identifier(name))
                .unwrap_or_else(|| format!("d{axis}"))
        };
        let dims = options.dims.clone().unwrap_or_else(|| (0..result.rank()).map(dim).collect());
        if dims.len() != result.rank() {
            fail!(Query, "{} dimension names for a result of rank {}", dims.len(), result.rank());
        }
        Ok(ResultWriter { result, outcome, names, dims, options })
    }

    /// The name of an axis's coordinate: the one that the group's other variables use, or else one beside the new
    /// tensors.
    fn coordinate_name(&self, tx: &Transaction, axis: usize) -> LakeResult<String> {
        let group = split_name(&self.names[0]).0;
        let dimension = Dimension::find(tx, group, &self.dims[axis])?;
        let is_other = |variable: &Variable| {
            self.names.iter().all(|name| name != variable.name()) && is_within(variable.group(), group)
        };
        match dimension.coordinate() {
            Some(name) if Group::open(tx, group)?.members(&dimension).any(is_other) => Ok(name.to_owned()),
            _ => Ok(beside(&self.names[0], &self.dims[axis])),
        }
    }

    /// Gives the labels of an axis their steps, in the existing coordinate or in a new one. Returns the axis's length.
    fn store_labels(&self, tx: &mut Transaction, axis: usize, key: &mut Key) -> LakeResult<u64> {
        let name = self.coordinate_name(tx, axis)?;
        if self.names.contains(&name) {
            fail!(Query, "the tensor {name:?} cannot have the name of its own coordinate");
        }
        if tx.find(&name)?.is_none()
            && let Some(ordered) = self.result.order(axis, key)?
        {
            coordinates::write(tx, &name, &ordered, &self.result.origins[axis])?;
            return Ok(ordered.labels.len() as u64);
        }

        let coordinate = Coordinate::read(tx, &name)?;
        let found = key.distinct_labels(self.result.fields[axis].data_type())?;
        match found.and_then(|found| coordinate.find(&found).ok()).filter(|steps| steps.null_count() == 0) {
            Some(steps) => key.set_steps(steps.values().iter().copied()),
            None => {
                fail!(Mismatch, "the result has labels that the coordinate {name:?} lacks; store it in another group")
            }
        }
        Ok(coordinate.step_count())
    }

    /// The length of an axis of indices: up to `end`, or as far as the sparse tensor that the indices come from. If an
    /// existing coordinate would label the axis, that coordinate must fit it.
    fn length(&self, tx: &mut Transaction, axis: usize, end: i64) -> LakeResult<u64> {
        let origin = &self.result.origins[axis];
        let len = origin.length.unwrap_or(0).max(end.max(0) as u64);
        let group = split_name(&self.names[0]).0;
        let dimension = Dimension::find(tx, group, &self.dims[axis])?;
        let Some(name) = dimension.coordinate().filter(|name| self.names.iter().all(|own| own != name)) else {
            return Ok(len);
        };

        let labelled_len = volume(&tx.spec(name)?.shape);
        let own = match &origin.index_of {
            Some(source_axis) if origin.is_bare => source_axis.coordinate()?,
            _ => None,
        };
        let fits = match own {
            Some(own) => Coordinate::read(tx, name)
                .is_ok_and(|there| own.labels().is_ok_and(|labels| there.has_exactly(&labels))),
            None => len == labelled_len,
        };
        if fits {
            return Ok(labelled_len);
        }
        // A coordinate of another length in a group further up belongs to another dimension.
        if len != labelled_len && !is_within(name, group) {
            return Ok(len);
        }
        fail!(
            Mismatch,
            "the steps of {:?} are not those of the coordinate {name:?}; store the result in another group, or rename the column",
            self.dims[axis]
        )
    }

    /// The key columns along which a variable changes. Among several variables, one that is copied from a group keeps
    /// just its own dimensions.
    fn axes_of(&self, variable: usize) -> Vec<usize> {
        let origin = &self.result.origins[self.result.rank() + variable];
        let is_foreign = |key: &usize| match (origin.column, &origin.dims, self.result.origins[*key].column) {
            (Some((table, _)), Some(dims), Some((key_table, dim))) => table == key_table && !dims.contains(&dim),
            _ => false,
        };
        (0..self.result.rank()).filter(|key| self.names.len() == 1 || !is_foreign(key)).collect()
    }

    /// How a variable's values become cells, and its fill value. A tensor that is replaced keeps its packing.
    fn packing(&self, variable: usize, old: Option<&TensorSpec>, has_gaps: bool) -> LakeResult<(Packing, Vec<u8>)> {
        let given = self.result.fields[self.result.rank() + variable].data_type();
        let packs = |coding: &Coding| !coding.is_identity() && coding.arrow_type() == *given;
        if let Some(old) = old
            && let Some(coding) = Some(Coding::of(old)).filter(packs)
        {
            let coding = coding.with_nan_missing();
            let fill = coding.missing_cell().filter(|_| has_gaps).unwrap_or_else(|| old.fill.clone());
            return Ok((Packing::Coded(Box::new(coding)), fill));
        }
        let (dtype, fill) = self.result.dtype_and_fill(variable, self.outcome, has_gaps)?;
        Ok((Packing::Plain(dtype), fill))
    }

    /// A variable's attributes: those of the tensor that is replaced, or else of the variable that the values come
    /// from, with the caller's on top.
    fn attributes(&self, tx: &Transaction, variable: usize, old: Option<&TensorSpec>, dtype: DType) -> Attributes {
        let origin = &self.result.origins[self.result.rank() + variable];
        let mut attributes = match old {
            Some(old) => tx.lake().options().conventions.inherited(old, dtype, &old.shape),
            None => origin
                .source
                .as_ref()
                .map(|source| descriptions(&source.tensor().spec().attributes))
                .unwrap_or_default(),
        };
        if dtype.kind() == Kind::Float
            && Coding::new(dtype, &attributes).is_identity()
            && (!self.result.groups.is_empty() || origin.is_masked || self.outcome.has_null(variable))
        {
            // NULL is stored as NaN, and this makes it read as NULL again.
            attributes.entry("_FillValue").or_insert("NaN".into());
        }
        overlaid(attributes, self.options.attributes.clone().unwrap_or_default())
    }

    fn write_variable(&self, tx: &mut Transaction, variable: usize, keys: &[Key], shape: &[u64]) -> LakeResult<()> {
        let name = &self.names[variable];
        let old = tx.find(name)?;
        let has_gaps = self.options.fill.is_none() && self.outcome.count < volume(shape);
        let (packing, fill) = self.packing(variable, old.as_ref(), has_gaps)?;
        let axes = self.axes_of(variable);
        let shape = Vec::from_iter(axes.iter().map(|&axis| shape[axis]));

        let mut options = self.options.clone();
        options.attributes = Some(self.attributes(tx, variable, old.as_ref(), packing.dtype()));
        options.dims = Some(axes.iter().map(|&axis| self.dims[axis].clone()).collect());
        options.shape = Some(shape.clone());
        options.fill.get_or_insert(fill);
        if !self.result.groups.is_empty() && options.layout == LayoutChoice::Auto {
            options.layout = LayoutChoice::Ftsf;
        }

        let rows = RowCells { outcome: self.outcome, keys, axes: &axes, value: variable, packing };
        match rows.as_dense()?.filter(|(region, _)| *region == Region::whole(&shape)) {
            Some((_, cells)) => tx.write(name, Source::Dense(&cells), &options),
            None => {
                let cells = rows.cell_list(tx);
                tx.write(name, Source::Sparse(&cells), &options)
            }
        }
    }

    fn write(&self, tx: &mut Transaction) -> LakeResult<()> {
        let mut keys = self.result.keys(self.outcome)?;
        let mut shape = Vec::new();
        for (axis, key) in keys.iter_mut().enumerate() {
            let stated = self.options.shape.as_ref().and_then(|shape| shape.get(axis));
            shape.push(match (key, stated) {
                (Key::Indices { .. }, Some(&len)) => len,
                (Key::Indices { span, .. }, None) => self.length(tx, axis, span.end)?,
                (key, _) => self.store_labels(tx, axis, key)?,
            });
        }

        if let Some(stated) = self.options.shape.as_ref().filter(|stated| **stated != shape) {
            fail!(Query, "the shape {stated:?} does not fit a result of shape {shape:?}");
        }
        if self.outcome.count > volume(&shape)
            && tx.duplicates_rule() == Duplicates::Error
            && self.options.shape.is_none()
        {
            fail!(Query, "several rows have the same coordinates; select every dimension, or aggregate with GROUP BY");
        }

        for variable in 0..self.names.len() {
            self.write_variable(tx, variable, &keys, &shape)?;
        }
        for table in &self.result.groups {
            for name in self.names {
                coordinates::add_auxiliary(tx, name, table)?;
            }
        }
        Ok(())
    }
}

/// Creates or replaces a tensor with a query's result: a column for each dimension, then one for the value.
/// A replacement of the same rank keeps the shape and fill value, and stays dense or sparse, unless `options` says
/// otherwise. The attributes of `options` are added to those that it has. Rows with the same indices follow the
/// transaction's rule for duplicates. It gives the transaction back, for the caller to commit.
///
/// If some dimension is no integer, labels are stored beside the tensor.
pub async fn store(
    query: DataFrame,
    mut tx: Transaction,
    name: &str,
    options: &WriteOptions,
) -> LakeResult<Transaction> {
    let mut result = ResultShape::of(query.logical_plan())?;
    result.check_one_variable()?;
    let has_labels = result.fields[..result.rank()].iter().any(|dim| !dim.data_type().is_integer());
    if !has_labels {
        result.labelled.fill(false);
    }

    let mut options = options.clone();
    if let Some(old) = tx.find(name)?.filter(|old| old.shape.len() == result.rank() && !has_labels) {
        if options.layout == LayoutChoice::Auto && options.axis_order.is_none() && old.is_dense() {
            options.layout = LayoutChoice::Ftsf;
        }
        let keeps_dtype = old.dtype.arrow_type() == *result.fields[result.rank()].data_type()
            && !result.origins[result.rank()].is_masked;
        options.fill = options.fill.or(keeps_dtype.then_some(old.fill));
        options.shape.get_or_insert(old.shape);
    }

    let outcome = Outcome::of(query, result.rank()).await?;
    let names = [name.to_owned()];
    let rule = if has_labels { Duplicates::Error } else { tx.duplicates_rule() };
    write_apart(false, move || {
        with_rule(&mut tx, rule, |tx| ResultWriter::new(&result, &outcome, &names, &options)?.write(tx))?;
        Ok(tx)
    })
    .await
}

/// `CREATE TABLE AS`. One variable is stored as the tensor `name`, and several as the group `name`.
pub(crate) struct Create {
    destination: Destination,
    name: String,
    query: DataFrame,
    result: Arc<ResultShape>,
    tensors: Vec<String>,
}

impl Create {
    /// With `replaces_group`, even a single variable is stored in the group `name`.
    pub fn new(destination: Destination, name: &str, replaces_group: bool, query: DataFrame) -> LakeResult<Create> {
        let result = ResultShape::of(query.logical_plan())?;
        let (dims, variables) = result.fields.split_at(result.rank());
        let own = Vec::from_iter(variables.iter().map(|field| variable_name(field.name())));
        let own =
            distinct_names(own.iter().map(String::as_str), &Vec::from_iter(dims.iter().map(|dim| &dim.name()[..])));

        let (group, last) = split_name(name);
        let mut sources = result.origins[result.rank()..].iter().filter_map(|origin| origin.source.as_ref());
        if own.len() > 1 && !group.is_empty() && sources.any(|source| split_name(source.tensor().name()).1 == last) {
            fail!(
                Query,
                "{name:?} names one variable, and the query gives {own:?}; name the group, {group:?}, to store them all"
            );
        }

        let tensors = if own.len() == 1 && !replaces_group {
            vec![name.to_owned()]
        } else {
            own.iter().map(|own| format!("{name}/{own}")).collect()
        };
        Ok(Create { destination, name: name.to_owned(), query, result: Arc::new(result), tensors })
    }
}

impl fmt::Display for Create {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CREATE TABLE {}", self.name)
    }
}

#[async_trait]
impl Statement for Create {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let outcome = Outcome::of(self.query.clone(), self.result.rank()).await?;
        let result = self.result.clone();
        let name = self.name.clone();
        let tensors = self.tensors.clone();
        let change = self.destination.change(self.to_string(), move |tx| {
            remove_table(tx, &name, false)?;
            ResultWriter::new(&result, &outcome, &tensors, &WriteOptions::default())?.write(tx)
        });
        change.await.map(|()| None)
    }
}
