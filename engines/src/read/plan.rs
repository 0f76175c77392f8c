//! What a read gives: its columns, its form of rows, and the cells that it selects.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use ndlake_array::check_vector;
use ndlake_compute::{GroupColumns, Stored, ascending};
use ndlake_core::internal::Outline;
use ndlake_core::{Axis, DType, Kind, Result, Selection, Snapshot, Tensor, fail, split_name};
use ndlake_dataset::Coding;
use serde::{Deserialize, Serialize};

use crate::options::Settings;
use crate::types::{PACKED_NOTE, column_names, spark_type};

/// The decoded bytes that one task reads by default.
pub(crate) const PARTITION_BYTES: u64 = 32 << 20;

/// What a row of the result is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Form {
    /// A cell, with its indices or labels.
    Cells,
    /// A chunk, with a list of its cells.
    Chunks,
    /// A step of the first axis, with its cells as nested lists.
    Vectors,
}

/// A tensor that the read takes values or labels from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Source {
    pub outline: Outline,
    pub coding: Coding,
    /// For each of its axes, the dimension of the table.
    pub axes: Vec<usize>,
}

impl Source {
    fn decoded(stored: &Stored, axes: Vec<usize>) -> Source {
        Source { outline: Outline::of(stored.tensor()), coding: stored.coding().clone(), axes }
    }

    /// A tensor's cells as they are stored, with times as their ticks.
    fn stored(tensor: &Tensor) -> Source {
        let dtype = if tensor.dtype().kind() == Kind::Time { DType::Int64 } else { tensor.dtype() };
        let axes = (0..tensor.shape().len()).collect();
        Source { outline: Outline::of(tensor).with_ticks(), coding: Coding::plain(dtype), axes }
    }

    /// The source's own cells among some cells of the table.
    pub fn selection(&self, of_table: &Selection) -> Selection {
        Selection::from_axes(self.axes.iter().map(|&dim| of_table.axes()[dim].clone()).collect())
    }
}

/// A read of a tensor or a group at one version. It is plain data, which a task can run on any of its parts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reading {
    pub(crate) form: Form,
    /// The length of each dimension of the table.
    pub(super) shape: Vec<u64>,
    /// The selected steps of each dimension. Those of the first ascend.
    pub(crate) selection: Selection,
    /// For each dimension, whether it is an axis of the vectors. A single index drops it.
    is_kept: Vec<bool>,
    /// The variables, of which the first is the largest, and then the coordinates.
    pub(super) sources: Vec<Source>,
    pub(super) variables: usize,
    /// The names of the columns for the dimensions, and then for the variables.
    names: Vec<String>,
    /// Whether only the cells that differ from the fill value count.
    pub(super) is_sparse: bool,
    /// Whether the values are those that a packed tensor stores.
    is_packed: bool,
    pub(crate) partition_bytes: u64,
    /// The variables whose vectors nobody wants, and which are NULL.
    pub(super) unwanted: Vec<usize>,
}

fn form_of(settings: &Settings) -> Result<Form> {
    match settings.text("rows").map(str::to_lowercase).as_deref() {
        None | Some("cells") => Ok(Form::Cells),
        Some("chunks") => Ok(Form::Chunks),
        Some("vectors") => Ok(Form::Vectors),
        Some(other) => fail!(Invalid, "the option rows is cells, vectors or chunks, and not {other:?}"),
    }
}

impl Reading {
    /// Plans the read of the tensor or group `name`, with the options `slice`, `rows`, `variables` and
    /// `partitionbytes`. It reads only metadata, and the coordinates in which a slice names labels.
    pub fn new(snapshot: &Snapshot, name: &str, settings: &Settings) -> Result<Reading> {
        let form = form_of(settings)?;
        let chosen = settings.names("variables").filter(|names| !names.is_empty());
        let (mut reading, first) = match snapshot.find_tensor(name)? {
            Some(_) if chosen.is_some() => fail!(Invalid, "{name:?} is a tensor, so it has no variables to choose"),
            Some(tensor) => (Reading::of_tensor(&tensor, form), tensor),
            None => Reading::of_group(snapshot, name.trim_matches('/'), chosen.as_deref(), form)?,
        };

        reading.select(&first, settings.text("slice").unwrap_or_default())?;
        reading.partition_bytes = settings.number("partitionbytes")?.unwrap_or(PARTITION_BYTES).max(1);
        if form == Form::Vectors {
            reading.check_vectors()?;
        }
        Ok(reading)
    }

    fn whole(form: Form, shape: Vec<u64>, sources: Vec<Source>, names: Vec<String>) -> Reading {
        Reading {
            form,
            selection: Selection::all(&shape),
            is_kept: vec![true; shape.len()],
            variables: names.len() - shape.len(),
            shape,
            sources,
            names,
            is_sparse: false,
            is_packed: false,
            partition_bytes: PARTITION_BYTES,
            unwanted: Vec::new(),
        }
    }

    fn of_tensor(tensor: &Tensor, form: Form) -> Reading {
        let spec = tensor.spec();
        let names = column_names(&Vec::from_iter(spec.dim_names().iter().map(String::as_str)), &["value"]);
        let is_sparse = if form == Form::Chunks { spec.layout.is_sparse() } else { !spec.is_dense() };
        let is_packed = Coding::of(spec).is_scaled();
        Reading {
            is_sparse,
            is_packed,
            ..Reading::whole(form, spec.shape.clone(), vec![Source::stored(tensor)], names)
        }
    }

    /// Also returns the group's largest variable.
    fn of_group(snapshot: &Snapshot, path: &str, chosen: Option<&[String]>, form: Form) -> Result<(Reading, Tensor)> {
        if !path.is_empty() && ndlake_core::Catalog::tensors_within(snapshot, path)?.is_empty() {
            return Err(snapshot.unknown_tensor(path));
        }
        let GroupColumns { dims, variables, .. } = GroupColumns::of_group(snapshot, path, chosen, |_| false)?;
        if form == Form::Chunks {
            fail!(Invalid, "{path:?} is a group, and only a tensor has rows of chunks");
        }
        let short_names = Vec::from_iter(variables.iter().map(|(stored, _)| split_name(stored.tensor().name()).1));
        let names = column_names(&Vec::from_iter(dims.iter().map(|dim| &dim.name[..])), &short_names);

        let mut sources = Vec::from_iter(variables.iter().map(|(stored, axes)| Source::decoded(stored, axes.clone())));
        let labelled = if form == Form::Vectors { 1 } else { dims.len() };
        for (number, dim) in dims.iter().enumerate().take(labelled) {
            sources.extend(dim.coordinate.iter().map(|coordinate| Source::decoded(coordinate, vec![number])));
        }
        let shape = dims.iter().map(|dim| dim.len).collect();
        Ok((Reading::whole(form, shape, sources, names), variables[0].0.tensor().clone()))
    }

    /// Narrows the read by a slice of its first variable, whose axes are the first dimensions.
    fn select(&mut self, first: &Tensor, slice: &str) -> Result<()> {
        let about = |error: ndlake_core::Error| error.about(format_args!("the slice of {:?}", first.name()));
        let own = ndlake_dataset::select(first, slice).map_err(about)?;
        let mut axes = self.selection.axes().to_vec();
        for (axis, steps) in own.axes().iter().enumerate() {
            let keeps_order = self.form == Form::Vectors && axis > 0;
            axes[axis] = if keeps_order { steps.clone() } else { ascending(steps) };
            self.is_kept[axis] = own.result_axes().contains(&Some(axis));
        }
        self.selection = Selection::from_axes(axes);
        Ok(())
    }

    fn check_vectors(&self) -> Result<()> {
        for source in &self.sources[..self.variables] {
            if source.axes.first() != Some(&0) {
                let name = source.outline.name();
                match self.names.first().filter(|_| !self.shape.is_empty()) {
                    Some(dim) => {
                        fail!(Invalid, "{name:?} does not begin with the dimension {dim:?}; choose variables that do")
                    }
                    None => fail!(Invalid, "{name:?} has no axis, and so no vectors"),
                }
            }
            check_vector(&self.inner_shape(source))?;
        }
        Ok(())
    }

    /// The shape of a variable's vectors.
    pub(super) fn inner_shape(&self, source: &Source) -> Vec<u64> {
        let kept = source.axes[1..].iter().filter(|&&dim| self.is_kept[dim]);
        kept.map(|&dim| self.selection.axes()[dim].len()).collect()
    }

    /// The number among the sources of a dimension's coordinate.
    pub(super) fn coordinate_of(&self, dim: usize) -> Option<usize> {
        (self.variables..self.sources.len()).find(|&number| self.sources[number].axes == [dim])
    }

    /// The selection with other steps on its first axis.
    pub(super) fn with_first_axis(&self, steps: Axis) -> Selection {
        Selection::from_axes([steps].into_iter().chain(self.selection.axes()[1..].iter().cloned()).collect())
    }

    /// Narrows a read of vectors to some steps of its first axis, and to the variables among some of its columns.
    pub(crate) fn narrowed(&self, steps: Axis, columns: &[usize]) -> Reading {
        let unwanted = (0..self.variables).filter(|variable| !columns.contains(&(variable + 1))).collect();
        Reading { selection: self.with_first_axis(steps), unwanted, ..self.clone() }
    }

    /// How the cells of the first variable stand for its values.
    pub(crate) fn coding(&self) -> &Coding {
        &self.sources[0].coding
    }

    fn dim_field(&self, dim: usize) -> Field {
        let data_type = match self.coordinate_of(dim).map(|number| self.sources[number].coding.arrow_type()) {
            None => DataType::Int64,
            Some(DataType::Float32) => DataType::Float64,
            Some(own) => spark_type(&own),
        };
        // Spark keeps a column's note while the column stays as it is, which indices do more often than values.
        let notes = self.is_packed.then(|| (PACKED_NOTE.to_owned(), "true".to_owned()));
        Field::new(&self.names[dim], data_type, true).with_metadata(notes.into_iter().collect())
    }

    /// The columns of the result, in the types that Spark has.
    pub fn schema(&self) -> SchemaRef {
        let list = |item| DataType::new_list(item, true);
        let variables = self.sources[..self.variables].iter().zip(&self.names[self.shape.len()..]);
        let value_type = |source: &Source| spark_type(&source.coding.arrow_type());
        let fields: Vec<Field> = match self.form {
            Form::Cells => {
                let values = variables.map(|(source, name)| Field::new(name, value_type(source), true));
                (0..self.shape.len()).map(|dim| self.dim_field(dim)).chain(values).collect()
            }
            Form::Vectors => {
                let nested = |source| self.inner_shape(source).iter().fold(value_type(source), |item, _| list(item));
                let vectors = variables.map(|(source, name)| Field::new(name, nested(source), true));
                [self.dim_field(0)].into_iter().chain(vectors).collect()
            }
            Form::Chunks => {
                let point = || list(DataType::Int64);
                let columns = [("origin", point()), ("extent", point()), ("cells", list(value_type(&self.sources[0])))];
                let of_sparse = self.is_sparse.then(|| ("coordinates", list(point())));
                columns.into_iter().chain(of_sparse).map(|(name, own)| Field::new(name, own, true)).collect()
            }
        };
        Arc::new(Schema::new(fields))
    }

    /// The tensor of each source, in the snapshot for which the read was planned.
    pub(super) fn tensors(&self, snapshot: &Snapshot) -> Result<Vec<Tensor>> {
        self.sources.iter().map(|source| snapshot.tensor(source.outline.name())).collect()
    }
}
