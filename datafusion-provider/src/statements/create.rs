//! Stores a query's result as new tensors: `CREATE TABLE AS`, and [`store`].

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use ndlake_compute::distinct_names;
use ndlake_core::{Duplicates, LayoutChoice, Transaction, WriteOptions, fail, split_name};

use super::definitions::remove_table;
use super::destination::{Destination, with_rule};
use super::outcome::Outcome;
use super::shape::ResultShape;
use super::writer::ResultWriter;
use crate::error::LakeResult;
use crate::exec::Statement;
use crate::runtime::write_apart;

/// A name for a column that has none of its own: `min(obs.t)` gives `min_t`.
fn variable_name(column: &str) -> String {
    if !column.contains(['(', '/', '.']) {
        return column.to_owned();
    }
    let words = column.split(|letter: char| !letter.is_alphanumeric() && !"_./".contains(letter));
    let words = words.filter_map(|word| word.rsplit(['.', '/']).next()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_")
}

/// The tensor for each column of values: `name` itself if there is one, unless `is_group`, and else one in the group `name`.
pub(crate) fn tensor_names(result: &ResultShape, name: &str, is_group: bool) -> LakeResult<Vec<String>> {
    let (dims, variables) = result.fields.split_at(result.rank());
    let own = Vec::from_iter(variables.iter().map(|field| variable_name(field.name())));
    let own = distinct_names(own.iter().map(String::as_str), &Vec::from_iter(dims.iter().map(|dim| &dim.name()[..])));

    let (group, last) = split_name(name);
    let mut sources = result.origins[result.rank()..].iter().filter_map(|origin| origin.source.as_ref());
    if own.len() > 1 && !group.is_empty() && sources.any(|source| split_name(source.tensor().name()).1 == last) {
        fail!(
            Query,
            "{name:?} names one variable, and the query gives {own:?}; name the group, {group:?}, to store them all"
        );
    }

    let tensors = if own.len() == 1 && !is_group {
        vec![name.to_owned()]
    } else {
        own.iter().map(|own| format!("{name}/{own}")).collect()
    };
    Ok(tensors)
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
        let tensors = tensor_names(&result, name, replaces_group)?;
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
