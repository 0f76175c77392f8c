//! The steps of one refresh, in order.

use std::collections::BTreeSet;

use arrow::array::BooleanArray;
use ndlake_compute::{Cube, Steps};
use ndlake_core::{
    Catalog, CatalogStamp, Derivation, Derived, Duplicates, LayoutChoice, Transaction, fail, split_name,
};
use ndlake_dataset::Dimension;
use ndlake_dataset::internal::{descriptions, remove_view};

use super::super::axes::Key;
use super::super::coordinates::{Coordinate, beside};
use super::super::destination::with_rule;
use super::super::outcome::Outcome;
use super::super::writer::ResultWriter;
use super::arrays::{Arrays, Work};
use super::job::{Computable, Form, Job};
use super::layout::{Stored, keys_of};
use super::presence::Presence;
use super::{shared_axes, sparse};
use crate::error::{LakeResult, wrong_query};

/// What a refresh has done.
pub(crate) struct Written {
    /// The cells that were computed.
    pub cells: u64,
    pub is_incremental: bool,
    /// The coordinates that it has changed, and the other variables that have followed them.
    pub moved: BTreeSet<String>,
}

struct Refresh<'a> {
    job: &'a Job,
    moved: BTreeSet<String>,
}

/// The axes of the view in one state of the lake; `None` if its tensors do not fit the result.
fn axes_in(catalog: &mut dyn Catalog, job: &Job, dims: &[String]) -> LakeResult<Option<Vec<Stored>>> {
    let mut axes = Vec::from_iter(dims.iter().map(|_| None));
    for name in &job.tensors {
        let Some(spec) = catalog.find(name)? else { return Ok(None) };
        for (own_axis, dim) in spec.dims.iter().enumerate() {
            let Some(axis) = dims.iter().position(|own| own == dim) else { return Ok(None) };
            match &axes[axis] {
                None => axes[axis] = Stored::of(catalog, name, &spec, own_axis, job.result.labelled[axis])?,
                Some(known) if Stored::len(known) == spec.shape[own_axis] => {}
                Some(_) => return Ok(None),
            }
        }
    }
    Ok(axes.into_iter().collect())
}

impl Refresh<'_> {
    /// Makes the view's tensors have the cells of the last refresh, and returns their axes; `None` if it cannot.
    ///
    /// Since then they may have followed the steps of a coordinate, and lost cells on the way.
    fn restore(&self, tx: &mut Transaction, dims: &[String]) -> LakeResult<Option<Vec<Stored>>> {
        let Some(earlier) = &self.job.earlier else { return Ok(None) };
        let Some(then) = &earlier.stored else { return axes_in(tx, self.job, dims) };
        let mut then = tx.lake().at(then.version().number)?;
        let Some(axes) = axes_in(&mut then, self.job, dims)? else { return Ok(None) };

        for name in &self.job.tensors {
            let attributes = tx.find(name)?.map(|spec| spec.attributes);
            tx.copy_from(&then.tensor(name)?, name)?;
            if let Some(attributes) = attributes {
                tx.set_attributes_and_notes(name, attributes)?;
            }
        }
        Ok(Some(axes))
    }

    /// For each axis of a cube, the steps that have rows; `None` where all have, or it does not matter.
    fn presence(
        &self,
        tx: &Transaction,
        writer: &ResultWriter<'_>,
        cube: &Cube,
        stored: Option<&[Stored]>,
    ) -> LakeResult<Vec<Option<BooleanArray>>> {
        let result = &self.job.result;
        let Some(has_row) = &cube.has_row else { return Ok(vec![None; result.rank()]) };
        let mut asked = Vec::new();
        for axis in 0..result.rank() {
            asked.push(match result.labelled[axis] {
                true => shared_axes::is_own(tx, self.job, &writer.coordinate_name(tx, axis)?)?,
                false => result.origins[axis].length.is_none(),
            });
        }
        if !asked.contains(&true) {
            return Ok(vec![None; result.rank()]);
        }
        Presence::new(self.job, has_row, &asked).find(stored)
    }

    /// The axes that the view is to have. Its coordinates are written.
    fn target(
        &mut self,
        tx: &mut Transaction,
        writer: &ResultWriter<'_>,
        cube: &Cube,
        stored: Option<&[Stored]>,
    ) -> LakeResult<Vec<Stored>> {
        let array = &cube.values[0];
        let mut target = Vec::new();
        for (axis, present) in self.presence(tx, writer, cube, stored)?.into_iter().enumerate() {
            let is_labelled = self.job.result.labelled[axis];
            let about = |error: ndlake_core::Error| error.about(format_args!("the dimension {:?}", writer.dims[axis]));
            let mut key = if is_labelled { Key::labels() } else { Key::indices() };
            match (present, &array.dims[axis].steps) {
                (Some(present), _) => key
                    .add(&arrow::compute::filter(&keys_of(array, axis), &present).map_err(wrong_query)?)
                    .map_err(about)?,
                (None, &Steps::From(first)) if !is_labelled => {
                    key = Key::Indices { span: first..first + array.shape()[axis] as i64, first: 0 }
                }
                (None, _) => key.add(&keys_of(array, axis)).map_err(about)?,
            }

            target.push(match key {
                Key::Indices { span, .. } if span.start < 0 => {
                    fail!(OutOfRange, "the index {} of {:?} is negative", span.start, writer.dims[axis])
                }
                Key::Indices { span, .. } => Stored::Indices { len: writer.length(tx, axis, span.end)? },
                mut key => {
                    shared_axes::settle(tx, self.job, writer, axis, &key, &mut self.moved)?;
                    writer.store_labels(tx, axis, &mut key)?;
                    let name = writer.coordinate_name(tx, axis)?;
                    Stored::Labelled(Box::new(Coordinate::read(tx, &name)?))
                }
            });
        }
        Ok(target)
    }

    /// Writes all rows of a result, as `CREATE TABLE` does.
    fn write_rows(&mut self, tx: &mut Transaction, outcome: &Outcome) -> LakeResult<Work> {
        let job = self.job;
        let mut options = job.options.storing.clone();
        // Chunks are for dense cells, unless the source is sparse.
        if options.chunks.is_some() && job.result.origins.iter().all(|origin| origin.length.is_none()) {
            options.layout = LayoutChoice::Ftsf;
        }
        let writer = ResultWriter::new(&job.result, outcome, &job.tensors, &options)?;
        if job.result.labelled.contains(&true) {
            for (axis, key) in job.result.keys(outcome)?.iter().enumerate() {
                shared_axes::settle(tx, job, &writer, axis, key, &mut self.moved)?;
            }
        }
        writer.write_variables(tx)?;
        self.describe(tx, &writer)?;
        Ok(Work { cells: outcome.count * job.tensors.len() as u64, is_whole: true })
    }

    fn write_cube(&mut self, tx: &mut Transaction, computable: &Computable) -> LakeResult<Work> {
        let job = self.job;
        let cube = &computable.cube;
        let outcome = Outcome::of_arrays(cube.values.clone(), job.context());
        let writer = ResultWriter::new(&job.result, &outcome, &job.tensors, &job.options.storing)?;
        let stored = self.restore(tx, &writer.dims)?;

        let work = if cube.is_sparse {
            match stored.map_or(Ok(None), |stored| sparse::patch(tx, job, computable, &stored))? {
                Some(cells) => Work { cells, is_whole: false },
                None => {
                    return self
                        .write_rows(tx, &Outcome::of_scan(&computable.scan, job.result.rank(), &job.context())?);
                }
            }
        } else {
            let target = self.target(tx, &writer, cube, stored.as_deref())?;
            Arrays { job, writer: &writer, cube, target: &target, stored: stored.as_deref() }.write(tx)?
        };
        self.describe(tx, &writer)?;
        Ok(work)
    }

    /// Gives the variables their sources' present units and auxiliary coordinates.
    fn describe(&mut self, tx: &mut Transaction, writer: &ResultWriter<'_>) -> LakeResult<()> {
        let job = self.job;
        for (name, origin) in job.tensors.iter().zip(&job.result.origins[job.result.rank()..]) {
            let source = origin.source.as_ref().map(|source| descriptions(&source.tensor().spec().attributes));
            let mut attributes = tx.spec(name)?.attributes;
            if let Some(units) = source.and_then(|mut source| source.remove("units"))
                && attributes.insert("units".to_owned(), units.clone()) != Some(units)
            {
                tx.set_attributes(name, attributes)?;
            }
        }

        for table in &job.result.groups {
            for ((stored, _), _) in
                table.variables.iter().zip(&table.are_describing).filter(|(_, is_describing)| **is_describing)
            {
                let source = stored.tensor().name();
                let copy = beside(&job.tensors[0], split_name(source).1);
                let has_changed = job
                    .earlier
                    .as_ref()
                    .map_or(Ok(true), |earlier| earlier.sources.differs_in(&job.snapshot, source))?;
                let is_copy =
                    copy != source && tx.find(&copy)?.is_some_and(|spec| spec.derived == Some(Derived::Coordinate));
                let shape_fits =
                    tx.spec(&job.tensors[0])?.shape.iter().any(|len| stored.tensor().shape().contains(len))
                        || stored.tensor().shape().is_empty();
                if has_changed && is_copy && shape_fits && !job.old_tensors.is_empty() {
                    tx.remove(&copy)?;
                }
            }
        }
        for copy in writer.add_auxiliary(tx)? {
            tx.set_derived(&copy, Some(Derived::Coordinate))?;
            self.moved.insert(copy);
        }
        Ok(())
    }

    /// Notes in each of the view's tensors what it now reflects.
    fn record(&self, tx: &mut Transaction) -> LakeResult<()> {
        let job = self.job;
        let mut own = BTreeSet::from_iter(job.tensors.iter().cloned());
        for name in &job.tensors {
            for dim in tx.spec(name)?.dims {
                own.extend(Dimension::find(tx, split_name(name).0, &dim)?.coordinate().map(str::to_owned));
            }
        }

        let derivation = Derivation {
            definition: job.definition.clone(),
            is_group: job.is_group,
            is_steady: job.is_steady,
            sources: tx.stamp(job.sources.clone())?,
            patterns: job.patterns.clone(),
            result: CatalogStamp::at_commit(own.into_iter().collect()),
        };
        for name in &job.tensors {
            tx.set_derived(name, Some(Derived::Variable(Box::new(derivation.clone()))))?;
        }
        Ok(())
    }

    fn run(mut self, tx: &mut Transaction) -> LakeResult<Written> {
        let job = self.job;
        if let Some(chunks) = job.options.storing.chunks.as_ref().filter(|chunks| chunks.len() != job.result.rank()) {
            fail!(
                Invalid,
                "the chunks {chunks:?} need a length for each of the view's {} dimensions",
                job.result.rank()
            );
        }
        for name in job.tensors.iter().filter(|name| !job.old_tensors.contains(name)) {
            if tx.find(name)?.is_some() {
                fail!(Exists, "the view would replace the tensor {name:?}");
            }
        }

        let work = match &job.form {
            Form::Cube(computable) => self.write_cube(tx, computable)?,
            Form::Rows(outcome) => self.write_rows(tx, outcome)?,
        };
        let gone = Vec::from_iter(job.old_tensors.iter().filter(|name| !job.tensors.contains(name)).cloned());
        remove_view(tx, &gone)?;
        self.record(tx)?;
        Ok(Written { cells: work.cells, is_incremental: !work.is_whole, moved: self.moved })
    }
}

/// Creates or refreshes a view.
pub(crate) fn write(tx: &mut Transaction, job: &Job) -> LakeResult<Written> {
    with_rule(tx, Duplicates::Error, |tx| tx.deriving(|tx| Refresh { job, moved: BTreeSet::new() }.run(tx)))
}
