//! Writes a query's result as tensors and coordinates.
//!
//! The result's first columns are its *keys*, one for each axis, and each further column is a *variable*, which becomes
//! a tensor. A key holds indices or labels. Labels are stored in a coordinate, at one *step* each.
//!
//! A *gap* is a cell for which the result has no row. A column's *origin* says which stored axis, coordinate or
//! variable it comes from, and is *bare* if the column has it unchanged.

use arrow::array::Array as _;
use ndlake_array::volume;
use ndlake_core::{
    Attributes, DType, Duplicates, Kind, LayoutChoice, Region, Source, TensorSpec, Transaction, WriteOptions, fail,
    is_within, overlaid, split_name,
};
use ndlake_dataset::internal::descriptions;
use ndlake_dataset::{Coding, Dimension, Group, Variable};

use super::axes::Key;
use super::cells::{Packing, RowCells};
use super::coordinates::{self, Coordinate, beside};
use super::outcome::Outcome;
use super::shape::ResultShape;
use crate::error::LakeResult;

fn is_identifier(name: &str) -> bool {
    name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

/// Writes a query's result into a transaction.
pub(super) struct ResultWriter<'a> {
    pub result: &'a ResultShape,
    pub outcome: &'a Outcome,
    /// The name of the tensor for each variable. All are in one group.
    pub names: &'a [String],
    pub dims: Vec<String>,
    pub options: &'a WriteOptions,
}

impl<'a> ResultWriter<'a> {
    pub fn new(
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
    pub fn coordinate_name(&self, tx: &Transaction, axis: usize) -> LakeResult<String> {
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
    pub fn store_labels(&self, tx: &mut Transaction, axis: usize, key: &mut Key) -> LakeResult<u64> {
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
    pub fn length(&self, tx: &mut Transaction, axis: usize, end: i64) -> LakeResult<u64> {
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
    pub fn axes_of(&self, variable: usize) -> Vec<usize> {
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
    pub fn attributes(&self, tx: &Transaction, variable: usize, old: Option<&TensorSpec>, dtype: DType) -> Attributes {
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

    /// Writes the variables, their coordinates, and the auxiliary coordinates that fit them.
    pub fn write(&self, tx: &mut Transaction) -> LakeResult<()> {
        self.write_variables(tx)?;
        self.add_auxiliary(tx).map(drop)
    }

    /// Writes the variables, and those of their coordinates that the lake lacks.
    pub fn write_variables(&self, tx: &mut Transaction) -> LakeResult<()> {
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
        Ok(())
    }

    /// Gives the variables the auxiliary coordinates that fit them. Returns the names of the new ones.
    pub fn add_auxiliary(&self, tx: &mut Transaction) -> LakeResult<Vec<String>> {
        let mut copies = Vec::new();
        for table in &self.result.groups {
            for name in self.names {
                copies.extend(coordinates::add_auxiliary(tx, name, table)?);
            }
        }
        Ok(copies)
    }
}
