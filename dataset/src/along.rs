//! The axis that a user means by a dimension's name or by a number.

use ndlake_core::Region;

use crate::dimension::FRAMES;
use crate::variable::Variable;

/// Which axis of each variable an append or a rolling window concerns.
#[derive(Debug, Clone)]
pub(crate) struct Along {
    /// For the variables whose axes have names, unless they go by the number too.
    name: Option<String>,
    /// For the others. A negative one counts from the end.
    number: Option<isize>,
}

fn axis_numbered(variable: &Variable, number: isize) -> Option<usize> {
    let rank = variable.dimensions.len();
    let axis = if number < 0 { rank.checked_add_signed(number)? } else { number as usize };
    (axis < rank).then_some(axis)
}

impl Along {
    /// With `is_dataset`, a number stands for the dimension that the main variable has there: the first axis of a
    /// dataset is its time, and not also the first axis of its latitudes.
    pub fn resolve(variables: &[&Variable], dim: &str, is_dataset: bool) -> Along {
        let is_name = variables.iter().any(|variable| !variable.axes_named(dim).is_empty());
        let Some(number) = dim.trim_start_matches('d').parse().ok().filter(|_| !is_name) else {
            return Along { name: Some(dim.to_owned()), number: None };
        };
        let importance = |variable: &&&Variable| {
            let depth = variable.name.matches('/').count();
            (std::cmp::Reverse(depth), variable.dimensions.len(), Region::whole(&variable.spec.shape).volume())
        };
        let named = variables.iter().filter(|variable| is_dataset && !variable.spec.dims.is_empty());
        let with_axis = named.filter(|variable| axis_numbered(variable, number).is_some() && !is_values(variable));
        let name = with_axis
            .max_by_key(importance)
            .and_then(|main| Some(main.dimensions[axis_numbered(main, number)?].name().to_owned()));
        // What has no named axes in an AnnData file belongs to neither the observations nor the genes.
        let is_frame = FRAMES.iter().any(|frame| name.as_deref() == Some(frame.0));
        Along { name, number: (!is_frame).then_some(number) }
    }

    /// The name of the dimension, unless each variable goes by the number of an axis.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether a variable has the values of ragged rows that follow it.
    pub fn is_ragged(&self, variable: &Variable) -> bool {
        variable.is_ragged_along(self.name().unwrap_or("d0"))
            || self.number == Some(0) && variable.is_ragged_along("d0")
    }

    /// The axes concerned. A matrix of pairs has two.
    pub fn axes(&self, variable: &Variable) -> Vec<usize> {
        match (&self.name, self.number) {
            _ if self.is_ragged(variable) => vec![0],
            (Some(name), None) => variable.axes_named(name),
            (Some(name), Some(_)) if !variable.spec.dims.is_empty() => variable.axes_named(name),
            (_, number) => Vec::from_iter(number.and_then(|number| axis_numbered(variable, number))),
        }
    }
}

fn is_values(variable: &Variable) -> bool {
    variable.short_name() == "values" && variable.spec.dims.first().is_some_and(|dim| dim.ends_with("_values"))
}
