//! Which axes are one dimension, and where its labels are.

use std::ops::Range;

use ndlake_core::{Attributes, Catalog, Result, Slice, TensorSpec, is_within, split_name};

use crate::path;

/// The note on the column of a data frame that labels its rows.
pub const INDEX_NOTE: &str = "_ndlake:index";

/// The dimensions of AnnData, each with the group that holds its data frame.
pub const FRAMES: [(&str, &str); 3] = [("obs", "obs"), ("var", "var"), ("raw_var", "raw/var")];

/// The name of the axis along which the values of ragged rows follow each other. It grows with that of the rows.
pub fn ragged_dimension(rows: &str) -> String {
    format!("{rows}_values")
}

/// The name of the second axis of a matrix that has a dimension twice, such as the distances between observations.
pub fn paired_dimension(first: &str) -> String {
    format!("{first}_paired")
}

/// The name of the dimension that each of these axes is.
pub(crate) fn dimension_names(axes: &[String]) -> Vec<String> {
    let first_of = |name: &String| axes.iter().find(|first| paired_dimension(first) == *name);
    axes.iter().map(|name| first_of(name).unwrap_or(name).clone()).collect()
}

/// Whether a tensor holds the labels of its one axis.
pub(crate) fn is_coordinate(name: &str, spec: &TensorSpec) -> bool {
    let [dimension] = &spec.dims[..] else { return false };
    let own = split_name(name).1;
    let is_index = own == "_index" || spec.attributes.contains_key(INDEX_NOTE);
    own == dimension || is_index && FRAMES.iter().any(|frame| frame.0 == dimension)
}

/// Axes that have the same steps. Two are equal if they have one name and one coordinate.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dimension {
    name: String,
    coordinate: Option<String>,
}

impl Dimension {
    /// What the variables of `group` mean by `name`. The coordinate is in that group or the nearest around it.
    pub fn find(catalog: &dyn Catalog, group: &str, name: &str) -> Result<Dimension> {
        let frame = FRAMES.iter().find(|frame| frame.0 == name).map(|frame| frame.1);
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

    pub(crate) fn unlabelled(name: &str) -> Dimension {
        Dimension { name: name.to_owned(), coordinate: None }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The full name of the variable that labels its steps.
    pub fn coordinate(&self) -> Option<&str> {
        self.coordinate.as_deref()
    }

    /// The outermost group whose variables can have it, if it has a coordinate.
    pub(crate) fn home(&self) -> Option<&str> {
        let (group, own) = split_name(self.coordinate()?);
        let frame = FRAMES.iter().find(|frame| frame.0 == self.name && own != self.name);
        let holds_frame = |around: &&str| frame.is_none_or(|frame| is_within(group, &path::join(around, frame.1)));
        path::outwards(group).find(holds_frame)
    }
}

/// The attributes in which a table keeps its first column and its header, which label its last two axes.
pub const TABLE_LABELS: [&str; 2] = ["rows", "columns"];

/// The attribute that would label an axis of a table of this rank.
pub(crate) fn table_key(rank: usize, axis: usize) -> Option<&'static str> {
    TABLE_LABELS.get((axis + 2).checked_sub(rank).filter(|_| rank >= 2)?).copied()
}

/// The labels that a table has for an axis. Steps that were added without labels come after them.
pub(crate) fn table_labels(spec: &TensorSpec, axis: usize) -> Option<Vec<String>> {
    let items = spec.attributes.get(table_key(spec.shape.len(), axis)?)?.as_array()?;
    let labels: Option<Vec<_>> = items.iter().map(|item| item.as_str().map(str::to_owned)).collect();
    labels.filter(|labels| labels.len() as u64 <= spec.shape[axis])
}

/// Keeps a table's labels on their steps when `axis` comes to consist of these runs.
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
            (0..run.count).for_each(|nth| cut[(first + nth) as usize] = labels[run.at(nth) as usize].clone());
        }
        attributes.extend(key.map(|key| (key.to_owned(), cut.into())));
    }
    attributes
}
