//! Brings the tensors of a view whose result is a cube to the target shape, and computes the cells that may have changed.

use ndlake_array::volume;
use ndlake_compute::{Cube, Dense, Patch, StepMap, apart};
use ndlake_core::{DType, Kind, LayoutChoice, MAX_CHUNK_BYTES, Source, TensorSpec, Transaction, fail};
use ndlake_dataset::internal::without_references;

use super::super::writer::ResultWriter;
use super::job::Job;
use super::layout::{Stored, move_steps};
use crate::error::LakeResult;

/// With more boxes to write than this, whole chunks are written, so that none is encoded many times.
const MOST_BOXES: u64 = 64;

/// One variable on its way to the target.
struct Variable<'a> {
    name: &'a str,
    /// The key column of each of its axes.
    axes: Vec<usize>,
    dtype: DType,
    fill: Vec<u8>,
    /// Its cells in the target shape.
    cells: Dense,
}

/// What a refresh has computed.
#[derive(Default)]
pub(super) struct Work {
    pub cells: u64,
    /// Whether some variable could not build on its stored cells.
    pub is_whole: bool,
}

pub(super) struct Arrays<'a> {
    pub job: &'a Job,
    pub writer: &'a ResultWriter<'a>,
    pub cube: &'a Cube,
    pub target: &'a [Stored],
    /// The axes as the tensors have them now, if those have the cells of the last refresh.
    pub stored: Option<&'a [Stored]>,
}

impl<'a> Arrays<'a> {
    /// A column of a cube in the target shape, along `axes`. With `is_old`, the cube is that of the last refresh.
    fn placed(&self, cube: &Cube, column: usize, axes: &[usize], fill: &[u8], is_old: bool) -> LakeResult<Dense> {
        let values = &cube.values[column];
        let dropped = |axis: usize| if is_old { self.job.steps_dropped(axis) } else { 0 };
        let maps = axes.iter().map(|&axis| self.target[axis].steps_in(values, axis, dropped(axis)));
        let maps = maps.collect::<LakeResult<Vec<_>>>()?;
        let shape = Vec::from_iter(axes.iter().map(|&axis| self.target[axis].len()));
        let in_target = |array: &Dense| array.along_only(axes).rearranged(&maps, &shape);

        let is_zero_if_absent = fill.iter().all(|&byte| byte == 0) && self.has_gaps();
        if is_zero_if_absent {
            in_target(values).or_zero(&in_target(&cube.has_row.clone().unwrap_or_else(|| values.all_true())))
        } else {
            Ok(in_target(values))
        }
    }

    /// Whether some cell of the target may have no row.
    fn has_gaps(&self) -> bool {
        let cells = volume(&Vec::from_iter(self.target.iter().map(Stored::len)));
        self.cube.has_row.is_some() || volume(self.cube.values[0].shape()) < cells
    }

    fn variable(&self, column: usize) -> LakeResult<Variable<'a>> {
        let result = &self.job.result;
        let (dtype, mut fill) = result.dtype_and_fill(column, self.writer.outcome, self.has_gaps())?;
        // Steps that the view gains before its next refresh must read as missing.
        if dtype.kind() == Kind::Float && !result.origins[result.rank() + column].is_zero_if_absent {
            fill = dtype.narrow_f64s(&[f64::NAN]);
        }
        let axes = self.writer.axes_of(column);
        let cells = self.placed(self.cube, column, &axes, &fill, false)?;
        Ok(Variable { name: &self.job.tensors[column], axes, dtype, fill, cells })
    }

    fn dims(&self, variable: &Variable<'_>) -> Vec<String> {
        variable.axes.iter().map(|&axis| self.writer.dims[axis].clone()).collect()
    }

    /// Whether a tensor can take the variable's cells as it is.
    fn suits(&self, variable: &Variable<'_>, spec: &TensorSpec) -> bool {
        let is_plain = ndlake_dataset::Coding::of(spec).arrow_type() == variable.dtype.arrow_type();
        (spec.dtype, &spec.fill, &spec.dims) == (variable.dtype, &variable.fill, &self.dims(variable))
            && is_plain
            && !spec.layout.is_sparse()
    }

    /// Makes the variable a copy of its source, if the view asks for that and has just the source's cells.
    fn share(&self, tx: &mut Transaction, column: usize, variable: &Variable<'_>) -> LakeResult<bool> {
        let origin = &self.job.result.origins[self.job.result.rank() + column];
        let Some(source) = origin.source.as_ref().filter(|_| self.job.options.is_shared) else { return Ok(false) };
        let tensor = source.tensor();
        let in_place = Vec::from_iter(tensor.shape().iter().map(|&len| StepMap::shifted(0..len, 0)));
        let is_source = tensor.version() == self.job.snapshot.version().number
            && tensor.shape() == variable.cells.shape()
            && variable.cells.changes(&Dense::of(source.clone()), &in_place)?.is_empty();
        if is_source {
            tx.copy(tensor.name(), variable.name)?;
            tx.set_dims(variable.name, self.dims(variable))?;
            tx.set_attributes_and_notes(variable.name, without_references(&tensor.spec().attributes))?;
        }
        Ok(is_source)
    }

    /// The chunks that were asked for, or else those of a source that has the same dimensions.
    fn chunks(&self, variable: &Variable<'_>) -> LakeResult<Option<Vec<u64>>> {
        if let Some(chunks) = &self.job.options.storing.chunks {
            return Ok(Some(variable.axes.iter().map(|&axis| chunks[axis]).collect()));
        }
        for name in &self.job.sources {
            if let Some(source) = self.job.snapshot.find_tensor(name)?
                && let ndlake_core::Layout::Ftsf(chunks) = &source.spec().layout
                && (source.shape(), source.spec().dim_names()) == (variable.cells.shape(), self.dims(variable))
                && volume(chunks) <= (MAX_CHUNK_BYTES / variable.dtype.size()) as u64
            {
                return Ok(Some(chunks.clone()));
            }
        }
        Ok(None)
    }

    fn create(&self, tx: &mut Transaction, column: usize, variable: &Variable<'_>) -> LakeResult<()> {
        let old = tx.find(variable.name)?.filter(|_| !self.job.options.is_shared);
        let mut options = self.job.options.storing.clone();
        options.layout = LayoutChoice::Ftsf;
        options.chunks = self.chunks(variable)?;
        options.dims = Some(self.dims(variable));
        options.fill = Some(variable.fill.clone());
        options.attributes = Some(self.writer.attributes(tx, column, old.as_ref(), variable.dtype));
        tx.create(variable.name, variable.dtype, variable.cells.shape(), &options)
    }

    /// Gives the variable's tensor the target shape, and returns the cells that must be computed; `None` for all.
    fn prepare(&self, tx: &mut Transaction, column: usize, variable: &Variable<'_>) -> LakeResult<Option<Vec<Patch>>> {
        if !tx.find(variable.name)?.is_some_and(|spec| self.suits(variable, &spec)) {
            self.create(tx, column, variable)?;
            return Ok(None);
        }
        let Some((earlier, stored)) = self.job.earlier.as_ref().zip(self.stored) else {
            tx.resize(variable.name, variable.cells.shape())?;
            return Ok(None);
        };

        let mut in_place = Vec::new();
        for (own_axis, &axis) in variable.axes.iter().enumerate() {
            let steps = self.target[axis].steps_among(&stored[axis], self.job.steps_dropped(axis))?;
            move_steps(tx, variable.name, own_axis, &steps, self.target[axis].len())?;
            in_place.push(steps.in_place());
        }
        let old = self.placed(&earlier.cube, column, &variable.axes, &variable.fill, true)?;
        variable.cells.changes(&old, &in_place).map(Some)
    }

    /// Computes and writes the same patches of some variables, which may share their aggregates.
    fn compute(&self, tx: &mut Transaction, variables: &[Variable<'_>], mut patches: Vec<Patch>) -> LakeResult<u64> {
        let spec = tx.spec(variables[0].name)?;
        let chunks = spec.layout.chunks().unwrap_or_default();
        if patches.iter().map(Patch::region_count).fold(0, u64::saturating_add) > MOST_BOXES {
            patches = apart(patches.iter().map(|patch| patch.widened(chunks, &spec.shape)).collect(), &spec.shape);
        }
        for variable in variables {
            let pieces = patches.into_iter().map(|patch| variable.cells.pieces(patch, chunks));
            let Some(pieces) = pieces.collect::<Option<Vec<_>>>() else {
                fail!(Limit, "an aggregate of the view needs more than the memory budget; raise it")
            };
            patches = pieces.concat();
        }

        let mut cells = 0;
        for patch in &patches {
            let context = self.job.context();
            for variable in variables {
                variable.cells.prefetch(patch)?;
                let narrowed = variable.cells.narrowed(patch);
                for region in patch.regions() {
                    let source = narrowed.part(&region).cells(variable.dtype, &context)?;
                    tx.write_at(variable.name, &region.origin, Source::Dense(&source))?;
                    cells += region.volume();
                }
            }
        }
        Ok(cells)
    }

    pub fn write(&self, tx: &mut Transaction) -> LakeResult<Work> {
        let mut work = Work::default();
        let mut by_patches = Vec::<(Vec<Patch>, Vec<Variable<'_>>)>::new();
        for column in 0..self.cube.values.len() {
            let variable = self.variable(column)?;
            if self.share(tx, column, &variable)? {
                continue;
            }

            let changes = self.prepare(tx, column, &variable)?;
            work.is_whole |= changes.is_none();
            let shape = variable.cells.shape();
            let patches = apart(changes.unwrap_or_else(|| vec![Patch::whole(shape)]), shape);
            match by_patches.iter_mut().find(|(own, others)| *own == patches && others[0].axes == variable.axes) {
                Some((_, others)) => others.push(variable),
                None => by_patches.push((patches, vec![variable])),
            }
        }

        for (patches, variables) in by_patches {
            work.cells += self.compute(tx, &variables, patches)?;
        }
        Ok(work)
    }
}
