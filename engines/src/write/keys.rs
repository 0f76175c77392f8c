//! Corrects the keys of something new, which were guessed from the types of its columns, once the rows have been surveyed.

use arrow::datatypes::Field;
use ndlake_array::volume;
use ndlake_core::Result;

use super::columns::Columns;
use super::frame::MAX_LABELS;
use super::intent::Intent;
use super::survey::{Survey, fills};
use crate::types::DIM_NOTE;

/// The names of columns that follow a time as further dimensions, even if the first rows have only one value in them.
const USUAL_DIMS: [&str; 8] = ["lat", "latitude", "lon", "longitude", "level", "lev", "plev", "depth"];

/// Whether a column comes from a dimension of a catalog's table.
fn is_dim(field: &Field) -> bool {
    field.metadata().contains_key(DIM_NOTE)
}

/// The number of keys among `fields`, which are all columns but the last. The first `guessed` were taken for keys.
fn count_keys(fields: &[&Field], guessed: usize, survey: &Survey<'_>, may_be_fewer: bool) -> Result<usize> {
    let dims = fields.iter().take_while(|field| is_dim(field)).count();
    let mut extent = (0..guessed.max(dims)).map(|column| survey.steps(column)).collect::<Result<Vec<_>>>()?;

    // Integers that follow a label which every row has to itself are values, such as the counts of a `GROUP BY`.
    let suffice = |&count: &usize| volume(&extent[..count]) == survey.rows && extent[count] > 1;
    if let Some(count) = (dims.max(1)..extent.len()).find(suffice).filter(|_| may_be_fewer) {
        return Ok(count);
    }

    // Floats and text are keys if the rows need them, and fill the grid that they span.
    let mut count = extent.len();
    let has_time = fields[..count].iter().any(|field| field.data_type().is_temporal());
    for (column, field) in fields.iter().enumerate().skip(count) {
        let is_usual = has_time && USUAL_DIMS.contains(&&field.name().to_lowercase()[..]);
        let lacks_places = volume(&extent) < survey.rows;
        if field.data_type().is_nested() || !lacks_places && !is_usual {
            break;
        }
        extent.push(survey.steps(column)?);
        if !lacks_places && extent[column] > 1 {
            break;
        }
        if volume(&extent) >= survey.rows && fills(survey.rows, &extent) {
            count = extent.len();
        }
    }
    Ok(count)
}

/// Whether integer keys would as indices bring rows that nobody wrote, as the months from 1 to 12 would a row for 0.
fn are_numbers_labels(columns: &Columns, survey: &Survey<'_>) -> bool {
    let spans = columns.keys.iter().map(|(column, field)| survey.span(*column).ok().filter(|_| !is_dim(field)));
    let Some(spans) = spans.collect::<Option<Vec<_>>>() else { return false };
    let extent = Vec::from_iter(spans.iter().map(|span| span.end - span.start));
    let has_room = extent.iter().all(|&len| len.min(survey.rows) <= MAX_LABELS);
    let is_named = columns.is_group
        || columns.values.iter().any(|value| value.field.name() != "value" && !value.is_named_as_variable());
    match &spans[..] {
        _ if !has_room || !is_named => false,
        [only] => only.end != survey.rows,
        _ => spans.iter().any(|span| span.start > 0) && fills(survey.rows, &extent),
    }
}

/// The intent with which the write should be planned again, if the rows contradict the guess. `may_be_labels` says that
/// no option has made indices of integer keys.
pub(super) fn reconsidered(
    columns: &Columns,
    survey: &Survey<'_>,
    intent: &Intent,
    has_labels: bool,
    may_be_labels: bool,
) -> Result<Option<Intent>> {
    if !columns.are_keys_guessed || columns.keys.is_empty() || survey.rows == 0 {
        return Ok(None);
    }
    let values = columns.values[..columns.values.len() - 1].iter().map(|value| &value.field);
    let fields = Vec::from_iter(columns.keys.iter().map(|(_, field)| field).chain(values));
    // The first rows for a table without any may be too few to tell.
    let may_be_fewer = intent.shapes_table && !intent.is_as_table && (has_labels || is_dim(fields[0]));
    let count = count_keys(&fields, columns.keys.len(), survey, may_be_fewer)?;

    let is_same = count == columns.keys.len();
    let are_labels =
        is_same && intent.shapes_table && !has_labels && may_be_labels && are_numbers_labels(columns, survey);
    Ok((!is_same || are_labels).then(|| Intent { keys: Some((0..count).collect()), are_labels, ..intent.clone() }))
}
