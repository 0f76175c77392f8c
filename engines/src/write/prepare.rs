//! The driver's work before the tasks run: it makes or grows the tensors, and stages that as a receipt.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use ndlake_array::{check_vector, volume};
use ndlake_core::{Kind, Lake, Result, TensorSpec, Transaction, Version, fail, split_name};
use ndlake_dataset::{Coding, remove_with_coordinates};

use super::cells::{Packing, dtype_for};
use super::columns::{Columns, ValueColumn, about_column, leaf_of};
use super::create::Creation;
use super::frame::Frame;
use super::intent::Intent;
use super::keys::reconsidered;
use super::plan::{Value, Writing, begin_at};
use super::survey::Survey;
use crate::options::Settings;
use crate::types::{GUESS_NOTE, ORDER_NOTE};

/// The outcome of planning a write.
pub enum Planned {
    /// An earlier write with the same idempotency key has made this version.
    Committed(Version),
    /// The write, and for each key that has labels, a table of each `label` and its `step`.
    Ready(Box<Writing>, Vec<Option<RecordBatch>>),
}

pub(super) struct Preparation<'a> {
    pub tx: Transaction,
    pub columns: &'a Columns,
    pub settings: &'a Settings,
    /// The frame, if the driver can query it.
    pub frame: Option<&'a dyn Frame>,
    /// The lengths that the option `shape` gives the keys' axes. `None` leaves one to the rows.
    pub stated: Vec<Option<u64>>,
    /// The variables that have gained steps, and in which nothing marks a cell as missing.
    pub unmarked: Vec<String>,
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Whether a column has the values that a tensor's cells stand for, and not the cells themselves. Stored floats look like
/// decoded ones, so there only the column's name tells.
fn is_decoded(columns: &Columns, value: &ValueColumn, coding: &Coding) -> Result<bool> {
    let given = dtype_for(leaf_of(value.field.data_type()).0, false)?.kind();
    let is_decoded = match given {
        _ if coding.is_identity() || value.has_bytes => false,
        Kind::Time | Kind::Text => coding.is_date(),
        Kind::Float if coding.dtype().kind() != Kind::Float => true,
        Kind::Float | Kind::Signed | Kind::Unsigned => columns.is_as_table || value.is_named_as_variable(),
        _ => false,
    };
    let says_so = given == Kind::Float && value.is_named_as_variable();
    if is_decoded && coding.is_scaled() && columns.is_from_packed && !says_so {
        fail!(
            Invalid,
            "the frame was read from packed cells, so these numbers could be packed or not; give unpacked ones as floats called {:?}, and packed ones as integers called \"value\"",
            split_name(&value.tensor).1
        );
    }
    Ok(is_decoded)
}

/// How a column's values become the cells of a tensor.
fn packed(
    columns: &Columns,
    value: &ValueColumn,
    spec: &TensorSpec,
    inner: Vec<u64>,
    is_widened: bool,
) -> Result<Value> {
    let coding = Coding::of(spec);
    let packing = Packing { is_decoded: is_decoded(columns, value, &coding)?, coding, is_widened, inner };
    packing.check(value.field.data_type())?;
    Ok(Value { column: value.column, name: value.field.name().clone(), tensor: value.tensor.clone(), packing })
}

/// About the most bytes that one value of this shape takes in Arrow.
fn value_bytes((spec, inner): (&TensorSpec, &Vec<u64>)) -> u64 {
    volume(inner) * if spec.dtype.is_text() { spec.cell_bytes() / 8 } else { 8 }
}

/// Notes for a catalog in which order the columns of a new group were given, and whether its keys are only a guess.
fn note_columns(tx: &mut Transaction, columns: &Columns, schema: &Schema, is_empty: bool) -> Result<()> {
    let mut attributes = tx.group_attributes(&columns.group)?;
    attributes.remove(ORDER_NOTE);
    attributes.remove(GUESS_NOTE);
    // The table of a group with arrays has other columns than the frame.
    if !columns.values.iter().any(ValueColumn::is_array) {
        attributes.insert(ORDER_NOTE.to_owned(), schema.fields().iter().map(|field| &field.name()[..]).collect());
    }
    if is_empty && columns.are_keys_guessed {
        attributes.insert(GUESS_NOTE.to_owned(), true.into());
    }
    tx.set_group_attributes_and_notes(&columns.group, &attributes)
}

impl Preparation<'_> {
    /// Removes what an overwrite replaces, apart from the tensors that are written anew.
    fn remove_replaced(&mut self, name: &str) -> Result<()> {
        for (member, _) in self.columns.members.iter().filter(|(member, _)| !self.columns.writes(member)) {
            self.tx.remove(member)?;
        }
        if self.columns.is_group && self.tx.find(name)?.is_some() {
            self.tx.remove(name)?;
        }
        Ok(())
    }

    /// Runs the survey, unless the write can do without.
    fn survey<'b>(&self, frame: Option<&'b dyn Frame>, has_labels: bool) -> Result<Option<Survey<'b>>> {
        let creates = self.columns.values.iter().any(|value| value.is_new);
        match frame {
            Some(frame) if has_labels || creates => Survey::of(frame, self.columns, has_labels).map(Some),
            None if has_labels => {
                fail!(Invalid, "the data source takes only indices; write labels with ndlake.spark.write")
            }
            _ => Ok(None),
        }
    }
}

/// For each of `keys` axes, the steps that hold whole chunks of all the tensors, and the length of their smallest chunks.
fn common_chunks(specs: &[TensorSpec], keys: usize) -> (Option<Vec<u64>>, Vec<u64>) {
    let grids = specs.iter().map(|spec| spec.layout.chunks()).collect::<Option<Vec<&[u64]>>>();
    let Some(grids) = grids.filter(|_| keys > 0) else { return (None, vec![1; keys]) };
    let multiple =
        |unit: u64, len: u64| (unit / greatest_common_divisor(unit, len)).saturating_mul(len).min(i64::MAX as u64);
    let along = |axis: usize| grids.iter().map(move |grid| grid[axis]);
    let units = (0..keys).map(|axis| along(axis).fold(1, multiple)).collect();
    (Some(units), (0..keys).filter_map(|axis| along(axis).min()).collect())
}

impl Writing {
    /// Fails if the columns of a frame, whatever its rows, cannot go to the tensor or group `name`.
    pub(crate) fn check(
        tx: &Transaction,
        name: &str,
        schema: &Schema,
        settings: &Settings,
        intent: &Intent,
    ) -> Result<()> {
        Columns::of(tx, name, schema, settings, intent).map(drop)
    }

    /// Plans the write of a frame with this `schema` to the tensor or group `name`. `frame` has its rows, if the
    /// caller can query them. Without it, what must be known before the rows are seen has to be in the options.
    pub fn plan(
        lake: &Lake,
        name: &str,
        schema: &Schema,
        settings: &Settings,
        overwrites: bool,
        frame: Option<&dyn Frame>,
    ) -> Result<Planned> {
        let intent = Intent { overwrites, ..Intent::default() };
        Writing::plan_in(lake.begin_on(settings.branch())?, name, schema, settings, &intent, frame)
    }

    /// [`Writing::plan`] in a transaction that has been begun on the write's branch.
    pub(crate) fn plan_in(
        tx: Transaction,
        name: &str,
        schema: &Schema,
        settings: &Settings,
        intent: &Intent,
        frame: Option<&dyn Frame>,
    ) -> Result<Planned> {
        let lake = tx.lake().clone();
        let branch = settings.branch();
        let base = tx.base().map(|base| base.version().number);
        let idempotency_key = settings.text("idempotencykey");
        if let Some(key) = idempotency_key
            && let Some(number) = lake.begin_on(branch)?.set_idempotency_key(key)?
        {
            return Ok(Planned::Committed(lake.version(number)?));
        }

        let columns = Columns::of(&tx, name, schema, settings, intent)?;
        let keys = columns.keys.len();
        let mut work =
            Preparation { tx, columns: &columns, settings, frame, stated: vec![None; keys], unmarked: Vec::new() };
        let mut inner_shapes = Vec::new();
        for value in &columns.values {
            let inner = work.inner_shape(value).and_then(|inner| check_vector(&inner).map(|()| inner));
            inner_shapes.push(inner.map_err(about_column(&value.field))?);
        }

        if intent.overwrites {
            work.remove_replaced(name)?;
        }
        let mut has_labels = intent.are_labels || work.has_labels()?;
        for value in columns.values.iter().filter(|value| has_labels && value.is_new && value.old.is_some()) {
            remove_with_coordinates(&mut work.tx, &value.tensor)?;
        }
        let mut survey = work.survey(frame, has_labels)?;
        let may_be_labels = ["shape", "layout"].iter().all(|option| settings.text(option).is_none());
        if let Some(survey) = &survey
            && let Some(intent) = reconsidered(&columns, survey, intent, has_labels, may_be_labels)?
        {
            return Writing::plan_in(begin_at(&lake, branch, base)?, name, schema, settings, &intent, frame);
        }
        if !has_labels && survey.as_ref().map(|survey| work.has_scattered_ids(survey)).transpose()? == Some(true) {
            has_labels = true;
            survey = work.survey(frame, has_labels)?;
        }
        let axes = work.axes(survey.as_ref(), has_labels)?;
        if let Some(unlisted) = &intent.unlisted {
            work.check_steps_are_new(&axes, unlisted)?;
        }
        let unmarked = work.rows_needed(&axes)?;
        let mut tx = work.tx;

        let lengths = Vec::from_iter(axes.iter().map(|axis| axis.len));
        let spanned = Vec::from_iter(axes.iter().map(|axis| axis.spanned));
        let creation = Creation {
            columns: &columns,
            settings,
            survey: survey.as_ref(),
            lengths: &lengths,
            spanned: &spanned,
            has_labels,
        };
        let mut new = Vec::new();
        let mut stored_chunks = Vec::new();
        for (value, inner) in columns.values.iter().zip(&inner_shapes) {
            if value.is_new {
                new.push(creation.describe(&tx, value, inner).map_err(about_column(&value.field))?);
                continue;
            }
            let spec = tx.spec(&value.tensor)?;
            // The options are for the new tensors, if there are any. Text is stored in its own way.
            if columns.values.iter().all(|value| !value.is_new) && !spec.dtype.is_text() {
                creation.check_options(value, &spec)?;
            }
            super::task::grow(&mut tx, &value.tensor, &lengths)?;
            stored_chunks.extend(spec.layout.chunks().filter(|_| !spec.layout.is_sparse()).map(<[u64]>::to_vec));
        }
        creation.create(&mut tx, &mut new, &stored_chunks)?;
        if intent.shapes_table && columns.is_group {
            note_columns(&mut tx, &columns, schema, survey.as_ref().is_some_and(|survey| survey.rows == 0))?;
        }

        let specs = columns.values.iter().map(|value| tx.spec(&value.tensor)).collect::<Result<Vec<_>>>()?;
        let row_bytes = specs.iter().zip(&inner_shapes).map(value_bytes).fold(0, u64::saturating_add);
        let mut values = Vec::new();
        for ((value, spec), inner) in columns.values.iter().zip(&specs).zip(inner_shapes) {
            let is_widened = new.iter().any(|new| new.is_widened && new.value.column == value.column);
            values.push(packed(&columns, value, spec, inner, is_widened).map_err(about_column(&value.field))?);
        }

        let (units, chunks) = common_chunks(&specs, keys);
        let is_undecided = frame.is_none() && new.len() == values.len() && settings.text("layout").is_none();
        let (keys, labels) = axes.into_iter().map(|axis| (axis.key, axis.labels)).unzip();
        let writing = Writing {
            branch: branch.to_owned(),
            base,
            message: settings.text("message").map_or_else(|| format!("write {name} from Spark"), str::to_owned),
            idempotency_key: idempotency_key.map(str::to_owned),
            keys,
            values,
            units,
            chunks,
            row_bytes,
            unmarked,
            is_undecided,
            has_given_chunks: settings.text("chunks").is_some(),
            prepared: tx.stage()?.to_bytes(),
        };
        Ok(Planned::Ready(Box::new(writing), labels))
    }
}
