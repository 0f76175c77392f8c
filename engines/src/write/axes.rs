//! Settles the axis of each key: whether it has labels or indices, how long it becomes, and what limits it.

use arrow::array::{Array, RecordBatch};
use ndlake_array::volume;
use ndlake_core::{Catalog, Result, TensorSpec, fail, is_within, split_name};
use ndlake_dataset::Dimension;

use super::columns::{ValueColumn, about_column, in_group, is_whole};
use super::frame::{MAX_LABELS, Total};
use super::labels::{has_all, is_ambiguous, place, write_coordinate};
use super::plan::Key;
use super::prepare::Preparation;
use super::survey::{Survey, fills};

/// One key's axis, once it is settled.
pub(super) struct KeyAxis {
    pub key: Key,
    pub len: u64,
    /// How many steps lie from the first row's to the last one's.
    pub spanned: u64,
    pub labels: Option<RecordBatch>,
}

impl Preparation<'_> {
    /// The coordinate that labels a key's axis.
    fn coordinate(&self, axis: usize) -> Result<Option<String>> {
        let stored = self.stored().next();
        if stored.is_some_and(|(_, spec)| spec.dims.is_empty()) {
            return Ok(None);
        }
        let dimension = Dimension::find(&self.tx, &self.columns.group, &self.columns.dim_name(axis))?;
        let Some(name) = dimension.coordinate().filter(|name| !self.columns.writes(name)) else { return Ok(None) };
        // A coordinate of another length, in a group further up, belongs to another dimension of that name.
        let len = self.tx.spec(name)?.shape[0];
        let is_foreign =
            !is_within(name, &self.columns.group) && stored.is_some_and(|(_, spec)| spec.shape[axis] != len);
        Ok((!is_foreign).then(|| name.to_owned()))
    }

    /// The tensors that the write goes to and that stay, as they were before it.
    fn stored(&self) -> impl Iterator<Item = (&str, &TensorSpec)> {
        let staying = self.columns.values.iter().filter(|value| !value.is_new);
        staying.filter_map(|value| Some((&value.tensor[..], value.old.as_ref()?)))
    }

    /// A tensor of the named group that has a key's dimension, stays, and is not written.
    fn bystander(&self, axis: usize) -> Result<Option<(&str, u64)>> {
        let dim = self.columns.dim_name(axis);
        for (name, spec) in &self.columns.members {
            if let Some(own) = spec.dims.iter().position(|own| *own == dim)
                && !self.columns.writes(name)
                && self.tx.find(name)?.is_some()
            {
                return Ok(Some((name, spec.shape[own])));
            }
        }
        Ok(None)
    }

    /// A tensor that is not written, and that a new coordinate for a key would label too.
    fn neighbour(&self, axis: usize) -> Result<Option<String>> {
        let (group, dim) = (&self.columns.group, self.columns.dim_name(axis));
        for (name, spec) in self.tx.tensors_within(group)? {
            if spec.dims.contains(&dim) && !self.columns.writes(&name) {
                let dimension = Dimension::find(&self.tx, split_name(&name).0, &dim)?;
                if dimension.coordinate().is_none_or(|own| !is_within(own, group)) {
                    return Ok(Some(name));
                }
            }
        }
        Ok(None)
    }

    /// Whether the integers of a new group's one key lie too far apart for indices. A group's table has a row for every
    /// step, so as indices they would come back among many rows that nobody wrote.
    pub fn has_scattered_ids(&self, survey: &Survey<'_>) -> Result<bool> {
        let [(column, _)] = self.columns.keys[..] else { return Ok(false) };
        let is_open = self.stored().next().is_none() && self.bystander(0)?.is_none() && self.stated[0].is_none();
        let are_scattered = !survey.span(column).is_ok_and(|span| fills(survey.rows, &[span.end]));
        Ok(self.columns.is_group
            && is_open
            && self.settings.text("layout").is_none()
            && (1..=MAX_LABELS).contains(&survey.rows)
            && are_scattered)
    }

    /// Whether the frame's keys are labels, as in a group's table, wherever an axis has or needs those.
    pub fn has_labels(&self) -> Result<bool> {
        for (axis, (_, field)) in self.columns.keys.iter().enumerate() {
            let has_coordinate = self.coordinate(axis)?.is_some();
            let is_open = self.stored().next().is_none() && self.stated[axis].is_none();
            let is_label = match field.data_type() {
                whole if is_whole(whole) => self.columns.is_group && has_coordinate,
                other => !other.is_numeric() || has_coordinate || is_open,
            };
            if is_label {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Settles an axis whose key has labels; `None` if it has indices after all.
    fn labelled_axis(&mut self, axis: usize, survey: &Survey<'_>) -> Result<Option<KeyAxis>> {
        let (column, field) = &self.columns.keys[axis];
        let labels = survey.labels(*column)?;
        let is_stored = self.stored().next().is_some() || self.bystander(axis)?.is_some();
        let are_indices = is_whole(field.data_type())
            && (is_stored || survey.span(*column).is_ok_and(|span| span == (0..labels.len() as u64)));
        let own = in_group(&self.columns.group, field.name());
        let replaced = self.columns.members.iter().find(|(name, _)| *name == own && self.columns.is_as_table);
        let replaced = replaced.map(|(_, spec)| spec);
        let (name, placed) = match self.coordinate(axis)? {
            // New tensors do not lengthen those of a group further up, which may only share a name with their key.
            Some(name)
                if !is_within(&name, &self.columns.group)
                    && !is_stored
                    && !has_all(&mut self.tx, &name, &labels)?
                    && self.neighbour(axis)?.is_none() =>
            {
                (own.clone(), write_coordinate(&mut self.tx, &own, &labels, replaced)?)
            }
            Some(name) => (name.clone(), place(&mut self.tx, &name, &labels)?),
            None if are_indices => return Ok(None),
            None if is_stored => fail!(Mismatch, "its dimension has no labels, so it takes integer indices"),
            None => match self.neighbour(axis)? {
                Some(other) => fail!(
                    Mismatch,
                    "its labels would become those of {other:?} too, which has a dimension of that name; rename the column, or write to another group"
                ),
                None => (own.clone(), write_coordinate(&mut self.tx, &own, &labels, replaced)?),
            },
        };

        self.unmarked.extend(placed.unmarked);
        let len = self.tx.spec(&name)?.shape[0];
        let limit = Some((len, "its labels have changed since the write began".to_owned()));
        let key = Key { column: *column, name: field.name().clone(), limit, new_steps: placed.new_steps };
        Ok(Some(KeyAxis { key, len, spanned: labels.len() as u64, labels: Some(placed.steps) }))
    }

    /// Settles an axis whose key has indices. Unless something limits it, it grows with the rows.
    fn indexed_axis(&mut self, axis: usize, survey: Option<&Survey<'_>>) -> Result<KeyAxis> {
        let (column, field) = &self.columns.keys[axis];
        let span = survey.map_or(Ok(0..0), |survey| survey.span(*column))?;
        let stored = self.stored().map(|(_, spec)| spec.shape[axis]).max();
        let stated = self.stated[axis];

        let mut coordinate = self.coordinate(axis)?;
        let labelled_len = coordinate.as_ref().map(|name| self.tx.spec(name)).transpose()?.map(|spec| spec.shape[0]);
        if stored.is_none() && labelled_len != stated.or(Some(span.end)) {
            coordinate = coordinate.filter(|name| is_within(name, &self.columns.group) && stated.is_none());
        }
        let is_as_group = self.columns.values.iter().any(ValueColumn::is_named_as_variable);
        if let Some(name) = coordinate.as_ref().filter(|_| is_as_group)
            && is_ambiguous(&mut self.tx, name)?
        {
            fail!(
                Invalid,
                "its integers could be indices, or labels of {name:?}; write to the group for labels, or call the values \"value\" for indices"
            );
        }

        let limit = match (coordinate.zip(labelled_len), self.bystander(axis)?, stated) {
            (Some((name, len)), ..) => Some((
                len,
                format!(
                    "new steps need labels for {name:?}; give those in place of indices, or write to another group"
                ),
            )),
            (_, Some((name, len)), _) => Some((len, format!("{name:?} has the dimension too; write it as well"))),
            (.., Some(len)) => Some((len.max(stored.unwrap_or(0)), "the option shape says so".to_owned())),
            _ => None,
        };
        // A sparse table has no rows for the cells that are not set, so its rows do not tell its shape.
        let replaced =
            self.columns.values.iter().filter_map(|value| value.old.as_ref().filter(|_| self.columns.is_as_table));
        let kept = replaced.filter(|old| !old.is_dense()).filter_map(|old| old.shape.get(axis).copied()).max();
        let len = limit.as_ref().map_or(stored.or(kept).unwrap_or(0).max(span.end), |(len, _)| *len);
        let key = Key { column: *column, name: field.name().clone(), limit, new_steps: Vec::new() };
        key.check(span.end)?;
        Ok(KeyAxis { key, len, spanned: span.end - span.start, labels: None })
    }

    /// Settles the axes of all keys.
    pub fn axes(&mut self, survey: Option<&Survey<'_>>, has_labels: bool) -> Result<Vec<KeyAxis>> {
        let mut axes = Vec::new();
        for (axis, (_, field)) in self.columns.keys.iter().enumerate() {
            let labelled = survey.filter(|_| has_labels).map(|survey| self.labelled_axis(axis, survey));
            let settled = labelled.and_then(Result::transpose).unwrap_or_else(|| self.indexed_axis(axis, survey));
            axes.push(settled.map_err(about_column(field))?);
        }
        Ok(axes)
    }

    /// Fails unless all rows lie in new steps, where the NULLs of the column `unlisted` erase nothing.
    pub fn check_steps_are_new(&self, axes: &[KeyAxis], unlisted: &str) -> Result<()> {
        let indexed = axes.iter().filter(|axis| axis.labels.is_none());
        let wanted = Vec::from_iter(indexed.map(|axis| Total::Least(axis.key.column)));
        let least = self.frame.map(|frame| frame.totals(&wanted, &[])).transpose()?.unwrap_or_default().numbers;
        let is_new = |(number, axis): (usize, &KeyAxis)| match least.get(&Total::Least(axis.key.column)) {
            Some(&least) => self.stored().all(|(_, spec)| least >= spec.shape[number] as i64),
            None => axis.key.new_steps.len() as u64 == axis.spanned,
        };
        if !axes.iter().enumerate().any(is_new) {
            fail!(
                Invalid,
                "the column {unlisted:?} is left out or has only NULLs, which would erase stored cells; to set only some variables, or to erase cells, write a DataFrame with format(\"ndlake\")"
            );
        }
        Ok(())
    }

    /// The tensor that needs a row for each cell of its new steps, and the number of those rows.
    pub fn rows_needed(&self, axes: &[KeyAxis]) -> Result<Option<(String, u64)>> {
        if let Some(name) = self.unmarked.iter().find(|name| !self.columns.writes(name)) {
            fail!(
                Mismatch,
                "{name:?} cannot have missing cells, so new steps need its values; write the group with it"
            );
        }
        let before = volume(&Vec::from_iter(axes.iter().map(|axis| axis.len - axis.key.new_steps.len() as u64)));
        let after = volume(&Vec::from_iter(axes.iter().map(|axis| axis.len)));
        Ok(self.unmarked.first().map(|name| (name.clone(), after - before)))
    }
}
