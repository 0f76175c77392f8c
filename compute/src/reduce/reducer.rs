//! The totals of one aggregate for any number of groups.
//!
//! Some aggregates take their values as ranks: signed integers that sort as the values do.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Float64Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use ndlake_array::lanes::Lane;
use ndlake_core::{Result, Scalar, fail};
use ndlake_dataset::Summary;

use super::aggregate::{Aggregate, is_integral};
use super::columns::Columns;
use super::finish::{exact_sums, ranks, results};
use super::folds;
use super::gathered::Gathered;
use super::totals::{Assignment, Sliding, Totals};
use crate::arrays::{both, converted, filled, flags, mapped, numbers};

/// The totals of one aggregate for any number of groups.
///
/// Their state is a few arrays with a row for each group. It can be sent to another reducer, and merged there.
pub struct Reducer {
    function: Aggregate,
    /// The type of the first argument.
    input: DataType,
    result_type: DataType,
    totals: Box<dyn Totals>,
}

/// Empty totals for an aggregate. In `Columns<F, K, A>`, the fold `F` keeps `K` numbers for each group and takes `A`
/// arguments in each row.
fn totals_for(function: Aggregate, input: &DataType) -> Box<dyn Totals> {
    match function {
        Aggregate::Count => Columns::<folds::Count, 1, 0>::boxed(),
        Aggregate::Sum if is_integral(input) => Columns::<folds::IntegerSum, 3, 1>::boxed(),
        Aggregate::Sum | Aggregate::Mean => Columns::<folds::Sum, 2, 1>::boxed(),
        Aggregate::Product if is_integral(input) => Columns::<folds::IntegerProduct, 3, 1>::boxed(),
        Aggregate::Product => Columns::<folds::Product, 2, 1>::boxed(),
        Aggregate::Min if input.is_floating() => Columns::<folds::Least, 2, 1>::boxed(),
        Aggregate::Max if input.is_floating() => Columns::<folds::Greatest, 2, 1>::boxed(),
        Aggregate::Min => Columns::<folds::IntegerLeast, 2, 1>::boxed(),
        Aggregate::Max => Columns::<folds::IntegerGreatest, 2, 1>::boxed(),
        Aggregate::Variance { .. } | Aggregate::Deviation { .. } => Columns::<folds::Moments, 4, 1>::boxed(),
        Aggregate::Skewness | Aggregate::Kurtosis => Columns::<folds::Moments, 6, 1>::boxed(),
        Aggregate::Pair(_) => Columns::<folds::CoMoments, 8, 2>::boxed(),
        Aggregate::Position { .. } => Columns::<folds::Best, 2, 2>::boxed(),
        Aggregate::Quantile { .. } | Aggregate::Mode if *input == DataType::Float32 => Gathered::<Int32Type>::boxed(),
        Aggregate::Quantile { .. } | Aggregate::Mode => Gathered::<Int64Type>::boxed(),
    }
}

impl Reducer {
    /// Totals without any group, for arguments of these types.
    pub fn new(function: Aggregate, arguments: &[DataType]) -> Result<Self> {
        let Some(result_type) = function.result_type(arguments) else {
            fail!(Invalid, "the aggregate {function:?} cannot take arguments of the types {arguments:?}")
        };
        if let Aggregate::Quantile { share, .. } = function
            && !(0.0..=1.0).contains(&share)
        {
            fail!(Invalid, "a quantile must be between 0 and 1, and not {share}");
        }
        let input = arguments.first().cloned().unwrap_or(DataType::Null);
        Ok(Reducer { function, totals: totals_for(function, &input), input, result_type })
    }

    /// A reducer for the same aggregate and types, without any group.
    pub fn fresh(&self) -> Reducer {
        let totals = totals_for(self.function, &self.input);
        Reducer { function: self.function, input: self.input.clone(), result_type: self.result_type.clone(), totals }
    }

    /// The type of the results.
    pub fn result_type(&self) -> &DataType {
        &self.result_type
    }

    /// The types of the arrays of a state.
    pub fn state_types(&self) -> Vec<DataType> {
        self.totals.state_types()
    }

    /// The number of groups.
    pub fn groups(&self) -> usize {
        self.totals.len()
    }

    /// Adds empty groups until there are so many.
    pub fn grow(&mut self, groups: usize) {
        self.totals.grow(groups)
    }

    /// Roughly the memory that the totals take.
    pub fn bytes(&self) -> usize {
        self.totals.bytes()
    }

    /// The memory to plan for a group of so many rows.
    pub(crate) fn bytes_for(&self, rows: u64) -> u64 {
        if self.function.is_holistic() {
            rows.saturating_mul(if self.input == DataType::Float32 { 6 } else { 12 }).saturating_add(48)
        } else {
            8 * self.state_types().len() as u64
        }
    }

    /// Converts the arguments to the form that the totals take. Also returns which rows count: those of `mask` in which
    /// no converted argument is NULL, or `None` for all.
    fn inputs(
        &self,
        arguments: &[ArrayRef],
        mask: Option<&BooleanBuffer>,
    ) -> Result<(Vec<ArrayRef>, Option<Vec<bool>>)> {
        let mut mask = mask.cloned();
        let mut inputs = arguments.to_vec();
        match self.function {
            Aggregate::Position { is_least, does_null_win } => {
                inputs[0] = converted(&ranks(&arguments[0])?, &DataType::Int64)?;
                // The fold finds the greatest rank, and inverting the bits reverses the order.
                if is_least {
                    inputs[0] = mapped::<Int64Type, Int64Type>(&inputs[0], |rank| !rank);
                }
                if inputs[0].null_count() > 0 {
                    let null_rank = if does_null_win { i64::MAX } else { i64::MIN };
                    inputs[0] = Arc::new(Int64Array::from(filled(&numbers::<Int64Type>(&inputs[0])?, null_rank)));
                }
            }
            Aggregate::Sum | Aggregate::Min | Aggregate::Max if self.input == DataType::UInt64 => {
                inputs[0] = ranks(&arguments[0])?
            }
            Aggregate::Quantile { .. } | Aggregate::Mode => inputs[0] = ranks(&arguments[0])?,
            _ => {}
        }

        for known in inputs.iter().filter_map(|input| input.logical_nulls()).filter(|known| known.null_count() > 0) {
            mask = both(mask, Some(known.inner()));
        }
        Ok((inputs, mask.as_ref().map(flags)))
    }

    /// Adds each row that `mask` does not leave out to the group that `assignment` gives it.
    pub(crate) fn add_assigned(
        &mut self,
        assignment: Assignment<'_>,
        arguments: &[ArrayRef],
        mask: Option<&BooleanBuffer>,
    ) -> Result<()> {
        let (inputs, included) = self.inputs(arguments, mask)?;
        self.totals.add(assignment, &inputs, included.as_deref())
    }

    /// Adds each row that `mask` does not leave out to its group.
    pub fn add(&mut self, groups: &[usize], arguments: &[ArrayRef], mask: Option<&BooleanBuffer>) -> Result<()> {
        self.add_assigned(Assignment::Each(groups), arguments, mask)
    }

    /// Adds all rows to one group.
    pub fn add_all(&mut self, group: usize, arguments: &[ArrayRef]) -> Result<()> {
        let rows = arguments.first().map_or(0, |argument| argument.len());
        let lane = Lane { to: group as i64, ..Lane::along(1, 0, rows as u64) };
        self.add_assigned(Assignment::Lanes(&[lane]), arguments, None)
    }

    /// A new reducer with a group for each frame of each line of `sliding`.
    pub(crate) fn slid(&self, sliding: &Sliding<'_>, arguments: &[ArrayRef]) -> Result<Reducer> {
        let (inputs, included) = self.inputs(arguments, None)?;
        let mut frames = self.fresh();
        frames.totals.slide(sliding, &inputs, included.as_deref())?;
        Ok(frames)
    }

    /// The state of one group whose values have this summary; `None` if the summary does not say enough.
    pub(crate) fn state_of(&self, summary: &Summary) -> Option<Vec<ArrayRef>> {
        let count = summary.count?;
        let integers =
            |words: &[i64]| words.iter().map(|&word| Arc::new(Int64Array::from(vec![word])) as ArrayRef).collect();
        let floats = |total: f64| {
            [total, count as f64].map(|word| Arc::new(Float64Array::from(vec![word])) as ArrayRef).to_vec()
        };
        // UInt64 is kept as ranks, which are lower than the values by this much.
        let lowered = if self.input == DataType::UInt64 { 1 << 63 } else { 0 };
        let has_nan = summary.nans > 0;

        // Each arm lists the numbers that its fold keeps. An integer sum has its low half, its high half and the count.
        // An integer extreme has the value, and 1 for "has a row". A total of floats has the value and the count.
        Some(match (self.function, summary.range, summary.sum) {
            (Aggregate::Count, ..) => integers(&[count.try_into().ok()?]),
            (Aggregate::Sum, _, Some(Scalar::Int(sum))) if is_integral(&self.input) => {
                let sum = sum - lowered * i128::from(count);
                integers(&[sum as i64, (sum >> 64) as i64, count.try_into().ok()?])
            }
            (Aggregate::Sum, ..) if is_integral(&self.input) => return None,
            (Aggregate::Sum | Aggregate::Mean, _, Some(sum)) => floats(if has_nan { f64::NAN } else { sum.to_f64() }),
            (Aggregate::Min, range, _) if self.input.is_floating() => {
                floats(range.map_or(f64::NAN, |(low, _)| low.to_f64()))
            }
            (Aggregate::Max, range, _) if self.input.is_floating() => {
                floats(if has_nan { f64::NAN } else { range.map_or(f64::NEG_INFINITY, |(_, high)| high.to_f64()) })
            }
            (Aggregate::Min, Some((Scalar::Int(end), _)), _) | (Aggregate::Max, Some((_, Scalar::Int(end))), _) => {
                integers(&[(end - lowered) as i64, 1])
            }
            _ => return None,
        })
    }

    /// Adds each row of a state to its group.
    pub fn merge(&mut self, groups: impl IntoIterator<Item = usize>, state: &[ArrayRef]) -> Result<()> {
        self.totals.merge(&mut groups.into_iter(), state)
    }

    /// Removes the first groups, and gives their state.
    pub fn take_state(&mut self, groups: usize) -> Vec<ArrayRef> {
        self.totals.take_state(groups)
    }

    /// The result for each row of a state.
    pub fn results_of(&self, state: Vec<ArrayRef>) -> Result<ArrayRef> {
        converted(&results(self.function, &self.input, state)?, &self.result_type)
    }

    /// If this is a sum of integers, its result for each row of a state in 128 bits, where it cannot overflow.
    pub fn wide_sums_of(&self, state: &[ArrayRef]) -> Option<Decimal128Array> {
        let is_exact = self.function == Aggregate::Sum && is_integral(&self.input);
        let (sums, nulls) = is_exact.then(|| exact_sums(state, &self.input))?;
        Some(Decimal128Array::new(sums.collect(), nulls))
    }

    /// Removes the first groups, and gives their results.
    pub fn take_results(&mut self, groups: usize) -> Result<ArrayRef> {
        let state = self.take_state(groups);
        self.results_of(state)
    }
}
