//! Joining tables, which have no coordinates: a table keeps its header and its first column as labels in attributes.
//!
//! An *arrival* is a new variable on its way into the lake.

use std::ops::Range;

use ndlake_core::{Result, TensorSpec, fail};

use super::arrival::Arrival;
use super::state::Join;
use crate::cf::Value;
use crate::dimension::{table_key, table_labels};
use crate::labels::order_like;

/// The labels of an axis are kept up to this many bytes.
pub const MAX_TABLE_LABEL_BYTES: usize = 1 << 20;

/// For each stored label, its step among the new ones. People retype a header, so letter case and surrounding spaces
/// may differ.
fn order_of(stored: &[String], new: &[String]) -> Option<Vec<u64>> {
    let loosely = |texts: &[String]| Value::texts(&Vec::from_iter(texts.iter().map(|text| text.trim().to_lowercase())));
    order_like(&Value::texts(stored), &Value::texts(new)).or_else(|| order_like(&loosely(stored), &loosely(new)))
}

/// Puts the rows and columns of a new table in the stored order. `steps_of` gives the stored steps that an axis is to
/// cover, or `None` for an axis along which the table grows.
pub(super) fn align(
    new: &mut Arrival<'_>,
    stored: &TensorSpec,
    steps_of: impl Fn(usize) -> Option<Range<u64>>,
) -> Result<()> {
    let rank = stored.shape.len();
    if new.variable.spec.shape.len() != rank {
        return Ok(());
    }
    for axis in 0..rank {
        let (Some(steps), Some(known), Some(own)) =
            (steps_of(axis), table_labels(stored, axis), table_labels(&new.variable.spec, axis))
        else {
            continue;
        };
        // Stored steps without labels accept any new labels.
        let Some(known) = known.get(steps.start as usize..steps.end as usize) else { continue };
        if known.iter().all(String::is_empty) {
            continue;
        }
        let Some(order) = order_of(known, &own) else {
            let key = table_key(rank, axis).unwrap_or_default();
            let first = |labels: &[String]| format!("{:?}", &labels[..labels.len().min(8)]);
            fail!(
                Mismatch,
                "its {key} are {} and the stored ones {}, so the cells would get other labels",
                first(&own),
                first(known)
            );
        };
        new.take(axis, own.len() as u64, &order)?;
    }
    Ok(())
}

impl Join<'_> {
    /// Adds the labels of the appended steps to a stored table, whose `axis` had `start` steps before.
    pub fn append_table_labels(&mut self, new: &Arrival<'_>, axis: usize, start: u64) -> Result<()> {
        let mut spec = self.tx.spec(new.name())?;
        let (Some(key), Some(added)) = (table_key(spec.shape.len(), axis), table_labels(&new.variable.spec, axis))
        else {
            return Ok(());
        };
        let mut labels = match table_labels(&spec, axis) {
            Some(labels) => labels,
            // The attribute holds something other than labels, and is left alone.
            None if spec.attributes.contains_key(key) => return Ok(()),
            None => Vec::new(),
        };

        let bytes: usize = labels.iter().chain(&added).map(String::len).sum();
        // In JSON, each label also takes two quotes and a comma.
        let json_bytes = (start + added.len() as u64).saturating_mul(3).saturating_add(bytes as u64);
        if json_bytes > MAX_TABLE_LABEL_BYTES as u64 {
            self.outcome.warnings.push(format!(
                "the new {key} of {:?} have no labels, since those are too many for an attribute",
                new.name()
            ));
            return Ok(());
        }

        labels.resize(start as usize, String::new());
        labels.extend(added);
        spec.attributes.insert(key.to_owned(), labels.into());
        self.tx.set_attributes(new.name(), spec.attributes)
    }
}
