//! What the statistics of stored cells say about the values that they stand for.

use ndlake_core::{Kind, Scalar, Stats};

use super::coding::Coding;
use super::value::Value;

/// Statistics of the decoded values of some cells.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Bounds of the values other than NaN; `None` if there are none.
    pub range: Option<(Scalar, Scalar)>,
    /// How many values are NaN, and not missing.
    pub nans: u64,
    /// How many values are not missing, NaNs included. Known only if no cell within the stored range can be missing.
    pub count: Option<u64>,
    /// The sum of the values other than NaN, if it is known.
    pub sum: Option<Scalar>,
}

impl Coding {
    /// The summary of cells that have these statistics; `None` unless they stand for real numbers.
    pub fn summary(&self, stats: &Stats) -> Option<Summary> {
        // The statistics are of no use if `_Unsigned` has the cells read as another dtype than the stored one.
        let is_number = matches!(self.dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned);
        if !is_number || self.is_date() || self.read_as != self.dtype {
            return None;
        }
        let stored_nans = stats.nans + stats.negative_nans;
        let nans = if self.is_nan_missing() { 0 } else { stored_nans };
        let Some((low, high)) = stats.range else {
            return Some(Summary { range: None, nans, count: Some(nans), sum: Some(stats.sum) });
        };

        let is_between =
            |mark: Value| mark != Value::Missing && !mark.is_below(Value::of(low)) && !Value::of(high).is_below(mark);
        let are_ends_valid = [low, high].iter().all(|&end| self.unpacked(Value::of(end)).is_some());
        let is_exact = are_ends_valid && !self.missing_marks().map(Value::of).any(is_between);

        let range = match self.scaling {
            None => (low, high),
            Some(scaling) => {
                let ends = [low, high].map(|end| scaling.unpack(end.to_f64()));
                if ends.iter().any(|end| end.is_nan()) {
                    return None;
                }
                (Scalar::Float(ends[0].min(ends[1])), Scalar::Float(ends[0].max(ends[1])))
            }
        };
        Some(Summary {
            range: Some(range),
            nans,
            count: is_exact.then_some(stats.count - stored_nans + nans),
            // Each cell is rounded as it is unpacked, so the sum of the values does not follow from the stored sum.
            sum: (is_exact && self.scaling.is_none()).then_some(stats.sum),
        })
    }
}
