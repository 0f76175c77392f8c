//! Which axes a user means by a dimension's name or by an axis number.
//!
//! *Ragged rows* are stored as two variables of one group: `lengths`, with one cell for each row, and `values`, with
//! the values of all rows in a line. If the rows lie along `DIM`, the first axis of `values` is called `DIM_values`. A
//! *matrix of pairs*, such as the distances between observations, has one dimension on two axes.

use ndlake_core::Region;

use crate::dimension::frame_group;
use crate::variable::Variable;

/// Which axis of each variable an append or a rolling window concerns.
#[derive(Debug, Clone)]
pub(crate) struct Along {
    /// The dimension, for variables whose axes have names. If `None`, those go by `number` too.
    name: Option<String>,
    /// The axis, for variables whose axes have no names. A negative number counts from the end.
    number: Option<isize>,
}

fn axis_numbered(variable: &Variable, number: isize) -> Option<usize> {
    let rank = variable.dimensions.len();
    let axis = if number < 0 { rank.checked_add_signed(number)? } else { number as usize };
    (axis < rank).then_some(axis)
}

impl Along {
    /// Reads `dim` as a dimension name, or else as an axis number such as `0` or `d0`.
    ///
    /// With `is_dataset`, a number stands for the dimension that the main variable has there: the first axis of a
    /// dataset is its time, and not also the first axis of its latitudes.
    pub fn resolve(variables: &[&Variable], dim: &str, is_dataset: bool) -> Along {
        let is_name = variables.iter().any(|variable| !variable.axes_named(dim).is_empty());
        let Some(number) = dim.trim_start_matches('d').parse().ok().filter(|_| !is_name) else {
            return Along { name: Some(dim.to_owned()), number: None };
        };

        // The main variable is in the outermost group, and there has the most axes, and then the most cells.
        let importance = |variable: &&&Variable| {
            let depth = variable.name.matches('/').count();
            (std::cmp::Reverse(depth), variable.dimensions.len(), Region::whole(&variable.spec.shape).volume())
        };
        let named = variables.iter().filter(|variable| is_dataset && !variable.spec.dims.is_empty());
        let with_axis =
            named.filter(|variable| axis_numbered(variable, number).is_some() && !holds_ragged_values(variable));
        let name = with_axis
            .max_by_key(importance)
            .and_then(|main| Some(main.dimensions[axis_numbered(main, number)?].name().to_owned()));

        // In an AnnData file, a tensor without axis names belongs to neither the observations nor the genes.
        let is_frame = name.as_deref().and_then(frame_group).is_some();
        Along { name, number: (!is_frame).then_some(number) }
    }

    /// The name of the dimension, unless each variable goes by the number of an axis.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether a variable holds the values of ragged rows, where the rows lie along this dimension.
    pub fn is_ragged(&self, variable: &Variable) -> bool {
        variable.is_ragged_along(self.name().unwrap_or("d0"))
            || self.number == Some(0) && variable.is_ragged_along("d0")
    }

    /// The axes of a variable that lie along this dimension. A matrix of pairs has two.
    pub fn axes(&self, variable: &Variable) -> Vec<usize> {
        match (&self.name, self.number) {
            _ if self.is_ragged(variable) => vec![0],
            (Some(name), None) => variable.axes_named(name),
            (Some(name), Some(_)) if !variable.spec.dims.is_empty() => variable.axes_named(name),
            (_, number) => Vec::from_iter(number.and_then(|number| axis_numbered(variable, number))),
        }
    }
}

fn holds_ragged_values(variable: &Variable) -> bool {
    variable.short_name() == "values" && variable.spec.dims.first().is_some_and(|dim| dim.ends_with("_values"))
}
