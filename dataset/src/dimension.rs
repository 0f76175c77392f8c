//! Which axes are one dimension, and where the labels of that dimension are.
//!
//! A *step* is one index along an axis, and a *label* is the value that names a step. Labels are held by a
//! *coordinate*, a variable of one axis. A *table*, such as an imported CSV file, keeps its labels in attributes
//! instead.

use std::ops::Range;

use ndlake_core::{Attributes, Catalog, Result, Slice, TensorSpec, is_within, split_name};

use crate::path;

/// The hidden attribute that marks the column of a data frame which labels the frame's rows.
pub const INDEX_NOTE: &str = "_ndlake:index";

/// The dimensions of AnnData, each as its name and the group that holds its data frame.
pub const FRAMES: [(&str, &str); 3] = [("obs", "obs"), ("var", "var"), ("raw_var", "raw/var")];

/// The group that holds the data frame of a dimension; `None` unless the dimension is one of AnnData's.
pub(crate) fn frame_group(dimension: &str) -> Option<&'static str> {
    FRAMES.iter().find(|(name, _)| *name == dimension).map(|(_, group)| *group)
}

/// The name of the axis along which the values of ragged rows follow each other. `rows` names the dimension of the
/// rows, with which that axis grows.
pub fn ragged_dimension(rows: &str) -> String {
    format!("{rows}_values")
}

/// The name of the second axis of a matrix that has a dimension twice, such as the distances between observations.
pub fn paired_dimension(first: &str) -> String {
    format!("{first}_paired")
}

/// The dimension name of each axis. The second axis of a matrix of pairs gets the name of the first.
pub(crate) fn dimension_names(axes: &[String]) -> Vec<String> {
    let first_of = |name: &String| axes.iter().find(|first| paired_dimension(first) == *name);
    axes.iter().map(|name| first_of(name).unwrap_or(name).clone()).collect()
}

/// Whether a tensor holds the labels of its one axis.
pub(crate) fn is_coordinate(name: &str, spec: &TensorSpec) -> bool {
    let [dimension] = &spec.dims[..] else { return false };
    let own = split_name(name).1;
    let is_index = own == "_index" || spec.attributes.contains_key(INDEX_NOTE);
    own == dimension || is_index && frame_group(dimension).is_some()
}

/// Axes that have the same steps. Two dimensions are equal if they have the same name and the same coordinate.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dimension {
    name: String,
    coordinate: Option<String>,
}

impl Dimension {
    /// The dimension that the variables of `group` mean by `name`. Its coordinate is looked for in `group`, and then in
    /// each group around it.
    pub fn find(catalog: &dyn Catalog, group: &str, name: &str) -> Result<Dimension> {
        let frame = frame_group(name);
        for around in path::outwards(group) {
            let namesake = path::join(around, name);
            let mut candidates = Vec::from_iter(catalog.find(&namesake)?.map(|spec| (namesake, spec)));
            if let Some(frame) = frame {
                candidates.extend(catalog.tensors_within(&path::join(around, frame))?);
            }
            let found = candidates.into_iter().find(|(own, spec)| spec.dims == [name] && is_coordinate(own, spec));
            if let Some((coordinate, _)) = found {
                return Ok(Dimension { name: name.to_owned(), coordinate: Some(coordinate) });
            }
        }
        Ok(Dimension::unlabelled(name))
    }

    /// A dimension without a coordinate.
    pub(crate) fn unlabelled(name: &str) -> Dimension {
        Dimension { name: name.to_owned(), coordinate: None }
    }

    /// The dimension's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The full name of the variable that labels the steps.
    pub fn coordinate(&self) -> Option<&str> {
        self.coordinate.as_deref()
    }

    /// The outermost group whose variables can have this dimension; `None` if the dimension has no coordinate.
    pub(crate) fn home(&self) -> Option<&str> {
        let (group, own) = split_name(self.coordinate()?);
        let frame = frame_group(&self.name).filter(|_| own != self.name);
        let holds_frame = |around: &&str| frame.is_none_or(|frame| is_within(group, &path::join(around, frame)));
        path::outwards(group).find(holds_frame)
    }
}

/// The attributes in which a table keeps its first column and its header. They label the table's last two axes.
pub const TABLE_LABELS: [&str; 2] = ["rows", "columns"];

/// The attribute that would label an axis of a table of this rank.
pub(crate) fn table_key(rank: usize, axis: usize) -> Option<&'static str> {
    if rank < 2 {
        return None;
    }
    let among_last_two = (axis + 2).checked_sub(rank)?;
    TABLE_LABELS.get(among_last_two).copied()
}

/// The labels that a table has for an axis. They may be fewer than the steps, if later steps were added without labels.
pub(crate) fn table_labels(spec: &TensorSpec, axis: usize) -> Option<Vec<String>> {
    let items = spec.attributes.get(table_key(spec.shape.len(), axis)?)?.as_array()?;
    let labels: Option<Vec<_>> = items.iter().map(|item| item.as_str().map(str::to_owned)).collect();
    labels.filter(|labels| labels.len() as u64 <= spec.shape[axis])
}

/// Keeps a table's labels with their steps when `axis` is rearranged to consist of the runs in `steps`.
pub(crate) fn move_table_labels(spec: &mut TensorSpec, axis: usize, steps: &[Range<u64>]) {
    let (Some(old), Some(key)) = (table_labels(spec, axis), table_key(spec.shape.len(), axis)) else { return };
    let count = old.len() as u64;
    let labelled_runs = steps.iter().rposition(|run| run.start < count).map_or(0, |last| last + 1);

    let mut moved = Vec::new();
    for (number, run) in steps[..labelled_runs].iter().enumerate() {
        let end = if number + 1 == labelled_runs { run.end.min(count) } else { run.end };
        moved.extend((run.start..end).map(|step| old.get(step as usize).cloned().unwrap_or_default()));
    }
    spec.attributes.insert(key.to_owned(), moved.into());
}

/// The attributes of a slice's tensor, with the labels of a table cut like the slice.
pub fn attributes_of_part(slice: &Slice) -> Attributes {
    let spec = slice.tensor().spec();
    let selection = slice.selection();
    let mut attributes = spec.attributes.clone();
    let rank = spec.shape.len();
    let labelled = Vec::from_iter((0..rank).filter_map(|axis| Some((axis, table_labels(spec, axis)?))));
    attributes.retain(|key, _| !labelled.iter().any(|(axis, _)| table_key(rank, *axis) == Some(key)));

    for (axis, labels) in labelled {
        let axes = selection.result_axes();
        let Some(position) = axes.iter().position(|own| *own == Some(axis)) else { continue };
        let key = if axes.len() == 1 { table_key(rank, axis) } else { table_key(axes.len(), position) };
        let mut cut = Vec::new();
        for (first, run) in selection.axes()[axis].within(0..labels.len() as u64) {
            cut.resize(cut.len().max((first + run.count) as usize), String::new());
            for nth in 0..run.count {
                cut[(first + nth) as usize] = labels[run.at(nth) as usize].clone();
            }
        }
        if let Some(key) = key {
            attributes.insert(key.to_owned(), cut.into());
        }
    }
    attributes
}
