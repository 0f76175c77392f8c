//! What a write to a table that the catalog has means for its tensor or its group.

use arrow::datatypes::{DataType, Schema};
use ndlake_array::chunking::default_chunks;
use ndlake_core::{Catalog, Result, Snapshot, TensorSpec, fail, split_name};

use crate::options::Settings;
use crate::types::GUESS_NOTE;
use crate::write::{Frame, Intent, Total, is_blank, position_of};

/// A table that is written, and the columns that it is given.
pub(super) struct WrittenTable<'a> {
    name: &'a str,
    schema: &'a Schema,
    /// The table's tensor, or the tensors directly in its group apart from the coordinates of its dimensions.
    variables: Vec<(String, TensorSpec)>,
    /// Whether the table was made without rows, and its dimensions were guessed.
    is_guessed: bool,
}

/// The chunks that a blank or a sparse tensor keeps when it is made anew. Those that were chosen without knowing the shape
/// do not stay.
fn kept_chunks(spec: &TensorSpec) -> Option<&[u64]> {
    let is_blind = |chunks: &[u64]| {
        chunks.len() > 1 && chunks[1..].iter().all(|&len| len == 1) || chunks == default_chunks(&spec.shape, spec.dtype)
    };
    spec.layout.chunks().filter(|chunks| spec.layout.is_sparse() || !is_blind(chunks))
}

impl<'a> WrittenTable<'a> {
    pub fn new(base: &Snapshot, name: &'a str, schema: &'a Schema) -> Result<Self> {
        if let Some(spec) = base.find(name)? {
            return Ok(WrittenTable { name, schema, variables: vec![("value".to_owned(), spec)], is_guessed: false });
        }
        let members = base.tensors_within(name)?.into_iter().filter(|(member, _)| split_name(member).0 == name);
        let members = members.map(|(member, spec)| (split_name(&member).1.to_owned(), spec));
        let variables = members.filter(|(member, spec)| spec.dims != [&member[..]]).collect();
        Ok(WrittenTable { name, schema, variables, is_guessed: base.group_attributes(name)?.contains_key(GUESS_NOTE) })
    }

    /// The dimensions that the rows run over: those of the largest variable that they have a column for.
    fn dims(&self) -> Vec<String> {
        let given = self
            .variables
            .iter()
            .filter(|(name, _)| self.variables.len() == 1 || position_of(self.schema, name).is_some());
        let largest = given.rev().max_by_key(|(_, spec)| (spec.shape.len(), ndlake_array::volume(&spec.shape)));
        largest.map(|(_, spec)| spec.dim_names()).unwrap_or_default()
    }

    /// The columns of the dimensions. A table renames one whose name is taken, and a stream of arrays has only some.
    fn keys(&self, dims: &[String]) -> Option<Vec<usize>> {
        let named = |(axis, dim): (usize, &String)| {
            position_of(self.schema, dim).filter(|_| dim != "value" && !dims[..axis].contains(dim))
        };
        let has_arrays = self.schema.fields().iter().any(|field| matches!(field.data_type(), DataType::List(_)));
        let first = || (!has_arrays && dims.len() < self.schema.fields().len()).then(|| (0..dims.len()).collect());
        dims.iter().enumerate().map(named).collect::<Option<_>>().or_else(first)
    }

    /// The columns of the variables that have other dimensions than the rows, and those of such dimensions.
    fn others(&self, dims: &[String], keys: &[usize]) -> Vec<usize> {
        let others = self.variables.iter().filter(|(_, spec)| spec.dim_names() != dims);
        let names = others.flat_map(|(name, spec)| spec.dim_names().into_iter().chain([name.clone()]));
        let mut columns = Vec::from_iter(
            names.filter_map(|name| position_of(self.schema, &name)).filter(|column| !keys.contains(column)),
        );
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// How the frame is meant. It adds the options by which a tensor that is made anew keeps its storage.
    pub fn intent(&self, overwrites: bool, settings: &mut Settings) -> Result<Intent> {
        let dims = self.dims();
        let keys = self.keys(&dims);
        let is_left_out =
            |(name, spec): &&(String, TensorSpec)| position_of(self.schema, name).is_none() || spec.dim_names() != dims;
        let left_out = self.variables.iter().filter(|_| self.variables.len() > 1).find(is_left_out);
        if let Some((name, _)) = left_out.filter(|_| overwrites) {
            fail!(
                Mismatch,
                "overwriting {:?} would remove {name:?}, which its rows cannot give; if that is meant, use CREATE OR REPLACE TABLE",
                self.name
            );
        }

        // The first rows of a blank table decide its layout and chunks, as they do for a new one.
        let first = self.variables.first().map(|(_, spec)| spec);
        let is_first = first.is_some() && left_out.is_none() && self.variables.iter().all(|(_, spec)| is_blank(spec));
        let stays_sparse = |spec: &&TensorSpec| overwrites && !spec.is_dense() && spec.layout.is_sparse();
        if let Some(spec) = first.filter(stays_sparse) {
            settings.0.entry("layout".to_owned()).or_insert(spec.layout.name().to_owned());
        }
        if let Some(chunks) = first.filter(|spec| is_first || stays_sparse(spec)).and_then(kept_chunks) {
            settings.0.entry("chunks".to_owned()).or_insert(serde_json::json!(chunks).to_string());
        }
        Ok(Intent {
            overwrites: overwrites || is_first,
            is_as_table: true,
            shapes_table: is_first && self.is_guessed,
            skipped: keys.as_ref().map(|keys| self.others(&dims, keys)).unwrap_or_default(),
            keys: keys.filter(|_| !(is_first && self.is_guessed)),
            ..Intent::default()
        })
    }
}

/// Looks at the columns that have only NULLs, since that is what Spark gives for one that an `INSERT` leaves out.
/// `is_padded` is false for a stream, whose columns are all its own.
pub(super) fn heed_null_columns(
    intent: &mut Intent,
    schema: &Schema,
    frame: &dyn Frame,
    is_padded: bool,
) -> Result<()> {
    let Some(keys) = intent.keys.as_ref().filter(|_| intent.is_as_table) else { return Ok(()) };
    let others = (0..schema.fields().len()).filter(|column| !keys.contains(column) && !intent.skipped.contains(column));
    let mut values = Vec::from_iter(others);
    if values.len() < 2 || !is_padded || intent.overwrites {
        values.clear();
    }
    let wanted = Vec::from_iter(intent.skipped.iter().chain(&values).map(|&column| Total::Known(column)));
    let totals = frame.totals(&wanted, &[])?.numbers;
    let has_values = |column: usize| totals.get(&Total::Known(column)).is_some_and(|&known| known > 0);

    if let Some(&column) = intent.skipped.iter().find(|&&column| has_values(column)) {
        fail!(
            Mismatch,
            "the column {:?} has other dimensions than the rows; list the columns without it, or give it NULL, and set it through its own table",
            schema.field(column).name()
        );
    }
    let unlisted = values.into_iter().find(|&column| !has_values(column) && totals[&Total::Rows] > 0);
    intent.unlisted = unlisted.map(|column| schema.field(column).name().clone());
    Ok(())
}
