//! Finds out from a frame's columns what it is written to, and which columns are keys and which values.

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use ndlake_core::{Catalog, DType, Error, Result, TensorSpec, Transaction, fail, split_name};

use super::intent::Intent;
use crate::options::Settings;
use crate::types::PACKED_NOTE;

/// The full name of a tensor in a group.
pub(super) fn in_group(group: &str, name: &str) -> String {
    if group.is_empty() { name.to_owned() } else { format!("{group}/{name}") }
}

/// Whether a type holds only whole numbers.
pub(super) fn is_whole(data_type: &DataType) -> bool {
    data_type.is_integer() || matches!(data_type, DataType::Decimal128(_, 0))
}

/// Whether a tensor is as `CREATE TABLE` without a query leaves it.
pub(crate) fn is_blank(spec: &TensorSpec) -> bool {
    !spec.shape.is_empty() && spec.shape.iter().all(|&len| len == 0) && !spec.layout.is_sparse()
}

fn is_binary(field: &Field) -> bool {
    DType::from_arrow(field.data_type()) == Some(DType::Bytes)
}

/// Puts a column's name before an error.
pub(super) fn about_column(field: &Field) -> impl FnOnce(Error) -> Error {
    |error| error.about(format!("column {:?}", field.name()))
}

/// The type inside all lists of a type, and the number of those lists.
pub(super) fn leaf_of(data_type: &DataType) -> (&DataType, usize) {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            let (leaf, depth) = leaf_of(item.data_type());
            (leaf, depth + 1)
        }
        _ => (data_type, 0),
    }
}

/// A column of values.
pub(super) struct ValueColumn {
    pub column: usize,
    pub field: Field,
    pub tensor: String,
    /// The tensor that has this name before the write.
    pub old: Option<TensorSpec>,
    /// Whether the write makes the tensor anew.
    pub is_new: bool,
    /// Whether each value is the bytes of an array of numbers.
    pub has_bytes: bool,
}

impl ValueColumn {
    pub fn is_array(&self) -> bool {
        self.has_bytes || leaf_of(self.field.data_type()).1 > 0
    }

    /// Whether the column has the name that a group's table gives it, and so has decoded values.
    pub fn is_named_as_variable(&self) -> bool {
        self.field.name() != "value" && self.field.name().eq_ignore_ascii_case(split_name(&self.tensor).1)
    }
}

/// What a frame is written to, and with which columns.
pub(super) struct Columns {
    /// The group that directly holds the tensors.
    pub group: String,
    /// Whether the write names that group, and not one tensor.
    pub is_group: bool,
    /// The tensors that are directly in the named group before the write.
    pub members: Vec<(String, TensorSpec)>,
    /// The position and the field of each key, in the order of the axes.
    pub keys: Vec<(usize, Field)>,
    pub values: Vec<ValueColumn>,
    /// Whether a column comes from a read of a packed tensor, which gives the values as they are stored.
    pub is_from_packed: bool,
    /// As in the [`Intent`].
    pub is_as_table: bool,
    /// Whether the keys are the first columns only by the rule for something new, which the rows may overturn.
    pub are_keys_guessed: bool,
}

/// The column that has this name, or else the first that has it in another letter case.
pub(crate) fn position_of(schema: &Schema, name: &str) -> Option<usize> {
    let alike = || schema.fields().iter().position(|field| field.name().to_lowercase() == name.to_lowercase());
    schema.index_of(name).ok().or_else(alike)
}

/// The columns that are named after dimensions of a group's tensors, in the order that its written variables have.
fn keys_by_name(schema: &Schema, members: &[(String, TensorSpec)]) -> Vec<usize> {
    let mut members = Vec::from_iter(members);
    members.sort_by_key(|(name, spec)| {
        let is_written = position_of(schema, split_name(name).1).is_some();
        std::cmp::Reverse((is_written && spec.dims != [split_name(name).1], spec.shape.len()))
    });
    let mut keys = Vec::new();
    for column in members.iter().flat_map(|(_, spec)| spec.dim_names()).filter_map(|dim| position_of(schema, &dim)) {
        if !keys.contains(&column) {
            keys.push(column);
        }
    }
    keys
}

/// The columns that the option `index` names.
fn named_keys(schema: &Schema, names: &[String]) -> Result<Vec<usize>> {
    let find = |name: &String| match position_of(schema, name) {
        Some(column) => Ok(column),
        None => fail!(Invalid, "the option index names {name:?}, which is no column"),
    };
    names.iter().map(find).collect()
}

/// The keys of a write to a new tensor, or to a group in which `members` stay.
fn guessed_keys(
    schema: &Schema,
    members: &[(String, TensorSpec)],
    settings: &Settings,
    asks_for_numbers: bool,
) -> Result<Vec<usize>> {
    let by_name = keys_by_name(schema, members);
    if !by_name.is_empty() {
        return Ok(by_name);
    }
    let is_array = |field: &FieldRef| leaf_of(field.data_type()).1 > 0 || is_binary(field) && asks_for_numbers;
    let before_last = &schema.fields()[..schema.fields().len() - 1];
    let count = if schema.fields().iter().any(is_array) {
        1
    } else if settings.numbers::<i64>("shape")?.is_some_and(|shape| shape.len() == before_last.len()) {
        before_last.len()
    } else {
        let is_key = |field: &&FieldRef| is_whole(field.data_type()) || field.data_type().is_temporal();
        1 + before_last.iter().skip(1).take_while(is_key).count()
    };
    Ok((0..count.min(before_last.len())).collect())
}

/// Whether the one column of values for the new name `name` becomes a group, together with the labels of its keys.
/// Beside a tensor those would be shared with all its neighbours, so the frame must ask for that: by calling the values
/// as a read would, or by using a coordinate that is already there.
fn keeps_labels_apart(tx: &Transaction, name: &str, keys: &[&Field], value: &Field, has_shape: bool) -> Result<bool> {
    let (parent, own) = split_name(name);
    for key in keys {
        if tx.find(&in_group(parent, key.name()))?.is_some_and(|spec| spec.dims == [key.name().as_str()]) {
            return Ok(false);
        }
    }
    let is_label = |key: &&Field| !(is_whole(key.data_type()) || key.data_type().is_numeric() && has_shape);
    Ok(keys.iter().any(is_label) && value.name() != "value" && !value.name().eq_ignore_ascii_case(own))
}

impl Columns {
    pub fn of(tx: &Transaction, name: &str, schema: &Schema, settings: &Settings, intent: &Intent) -> Result<Columns> {
        let overwrites = intent.overwrites;
        let Some(last) = schema.fields().len().checked_sub(1) else { fail!(Invalid, "the frame has no columns") };
        let tensor = tx.find(name)?;
        let group = name.trim_matches('/');
        let mut members = if tensor.is_none() { tx.tensors_within(group)? } else { Vec::new() };
        members.retain(|(member, _)| split_name(member).0 == group);

        let asks_for_numbers = settings.parsed::<DType>("dtype")?.is_some_and(|dtype| !dtype.is_text());
        let keys = match settings.names("index") {
            Some(names) => named_keys(schema, &names)?,
            None if let Some(keys) = &intent.keys => keys.clone(),
            None if tensor.is_some() && !overwrites => (0..last).collect(),
            None => guessed_keys(schema, if overwrites { &[] } else { &members }, settings, asks_for_numbers)?,
        };

        let others =
            Vec::from_iter((0..=last).filter(|column| !keys.contains(column) && !intent.skipped.contains(column)));
        let is_group = match others[..] {
            [] => fail!(Invalid, "the frame has no column of values beside its keys"),
            [_] if tensor.is_some() => false,
            [only] if members.is_empty() => {
                let keys = Vec::from_iter(keys.iter().map(|&key| schema.field(key)));
                intent.are_labels
                    || keeps_labels_apart(tx, name, &keys, schema.field(only), settings.text("shape").is_some())?
            }
            [only] => {
                schema.field(only).name() != "value"
                    || members.iter().any(|(member, _)| split_name(member).1 == "value")
            }
            _ => true,
        };
        if is_group && tensor.is_some() && !overwrites {
            fail!(Mismatch, "{name:?} is one tensor, and the frame has {} columns of values", others.len());
        }

        let mut values: Vec<ValueColumn> = Vec::new();
        for column in others {
            let field = schema.field(column).clone();
            let namesake = members.iter().find(|(member, _)| position_of(schema, split_name(member).1) == Some(column));
            let tensor = match namesake {
                _ if !is_group => name.to_owned(),
                Some((member, _)) => member.clone(),
                None => in_group(group, field.name()),
            };
            if values.iter().any(|other| other.tensor == tensor) || is_group && field.name().contains('/') {
                fail!(Invalid, "the column {:?} cannot name a tensor of its own; give it another name", field.name());
            }
            let old = tx.find(&tensor)?;
            let is_new = overwrites || old.is_none();
            let takes_numbers = old.as_ref().filter(|_| !is_new).map_or(asks_for_numbers, |old| !old.dtype.is_text());
            values.push(ValueColumn {
                column,
                has_bytes: is_binary(&field) && takes_numbers,
                field,
                tensor,
                old,
                is_new,
            });
        }

        let keys = Vec::from_iter(keys.into_iter().map(|column| (column, schema.field(column).clone())));
        let is_open = settings.text("index").is_none() && intent.keys.is_none() && (overwrites || members.is_empty());
        let columns = Columns {
            are_keys_guessed: is_open && values.iter().all(|value| value.is_new && !value.is_array()),
            group: if is_group { group } else { split_name(name).0 }.to_owned(),
            is_group,
            members: if is_group { members } else { Vec::new() },
            keys,
            values,
            is_from_packed: schema.fields().iter().any(|field| field.metadata().contains_key(PACKED_NOTE)),
            is_as_table: intent.is_as_table,
        };
        columns.check_keys()?;
        Ok(columns)
    }

    fn check_keys(&self) -> Result<()> {
        let names = Vec::from_iter(self.keys.iter().map(|(_, field)| field.name()));
        if let Some((_, field)) = self.keys.iter().find(|(_, field)| field.data_type().is_nested()) {
            fail!(
                Invalid,
                "the column {:?} cannot say where a row goes; put an index first, or name one with the option index",
                field.name()
            );
        }
        for value in &self.values {
            if value.is_array() && self.keys.is_empty() {
                fail!(Invalid, "a column of arrays needs a column of indices before it, such as row_number() - 1");
            }
            let Some(old) = value.old.as_ref().filter(|_| !value.is_new) else { continue };
            let dims = old.dim_names();
            if names.len() > dims.len() || names.len() < dims.len() && !value.is_array() {
                fail!(
                    Mismatch,
                    "{:?} has the {} axes {dims:?}, so it takes as many columns of coordinates and then a value, and not {names:?}",
                    value.tensor,
                    dims.len()
                );
            }
            let is_same = |name: &str, dim: &str| name.to_lowercase() == dim.to_lowercase();
            let is_misplaced = |(name, dim): (&&String, &String)| {
                !is_same(name, dim) && (self.is_group || dims.iter().any(|other| is_same(name, other)))
            };
            if names.iter().zip(&dims).any(is_misplaced) {
                fail!(
                    Mismatch,
                    "the columns {names:?} are not in the order of the dimensions {dims:?} of {:?}",
                    value.tensor
                );
            }
        }
        Ok(())
    }

    /// Whether a column goes to the tensor of this name.
    pub fn writes(&self, tensor: &str) -> bool {
        self.values.iter().any(|value| value.tensor == tensor)
    }

    /// The name of the dimension for which a key stands: that of a tensor which stays, or else the column's own.
    pub fn dim_name(&self, axis: usize) -> String {
        let stored = self.values.iter().find_map(|value| value.old.as_ref().filter(|_| !value.is_new));
        stored.map_or_else(|| self.keys[axis].1.name().clone(), |spec| spec.dim_names().swap_remove(axis))
    }
}
