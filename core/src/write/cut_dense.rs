//! The cut stage for a dense source and a dense tensor: slabs of the source become chunks.

use ndlake_array::lanes::{self, Lane};
use ndlake_array::{Array, DenseSource, Region, Result, Selection, volume};

use super::encode::{Editor, Encoder, Job};
use super::source::{occupied_regions, read_checked, runs_of};
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::spill::map::SpillMap;
use crate::stream::counted;

/// The source's cells for one box of the tensor.
struct Slab<'a> {
    bounds: Region,
    array: Array<'a>,
    /// For each axis of the tensor, the array's stride; and the shift that accounts for where the
    /// array begins in the source.
    strides: Vec<i64>,
    shift: i64,
}

fn chunk_at(spec: &TensorSpec, origin: &[u64]) -> Region {
    Region::of_chunk(origin, spec.layout.chunks().unwrap_or_default(), &spec.shape)
}

fn job(spec: &TensorSpec, selection: &Selection, origin: Vec<u64>) -> Job {
    Job { needs_old: !selection.covers(&chunk_at(spec, &origin)), origin }
}

impl<'a> Slab<'a> {
    fn read(source: &'a dyn DenseSource, selection: &Selection, bounds: Region) -> Result<Self> {
        let mut part = Region::default();
        for axis in selection.result_axes() {
            let positions =
                axis.and_then(|axis| selection.axes()[axis].within(bounds.origin[axis]..bounds.end(axis)).next());
            let (first, count) = positions.map_or((0, 1), |(first, run)| (first, run.count));
            part.origin.push(first);
            part.extent.push(count);
        }
        let array = read_checked(source, &part)?;
        let mut strides = vec![0; bounds.origin.len()];
        for (axis, &stride) in selection.result_axes().iter().zip(array.strides()) {
            axis.iter().for_each(|&axis| strides[axis] = stride);
        }
        let shift = -part.origin.iter().zip(array.strides()).map(|(&first, stride)| first as i64 * stride).sum::<i64>();
        Ok(Slab { bounds, array, strides, shift })
    }

    /// The new content of a chunk inside the slab.
    fn cut(&self, spec: &TensorSpec, selection: &Selection, job: &Job, old: Option<Content>) -> Result<Content> {
        let chunk = chunk_at(spec, &job.origin);
        let mut cells = match old {
            Some(old) => old.into_dense(&chunk.extent, spec)?,
            None if job.needs_old => spec.fill.repeat(chunk.volume() as usize),
            None => vec![0; chunk.volume() as usize * spec.dtype.size()],
        };
        let size = if spec.dtype.is_text() { 1 } else { spec.dtype.size() };
        let axes = lanes::between(selection, &chunk, size, &self.strides);
        let axes = axes.into_iter().map(|lanes| lanes.into_iter().map(Lane::reversed).collect()).collect();
        if spec.dtype.is_text() {
            let mut texts = Vec::from_iter(spec.dtype.split(&cells));
            self.array.place_texts(axes, self.shift, &mut texts);
            cells = texts.concat();
        } else {
            self.array.copy(axes, self.shift, &mut cells);
        }
        Ok(Content::Dense { extent: chunk.extent, cells })
    }
}

impl Editor<'_> {
    /// Sets the selected cells from `source`, which has the shape of the selection.
    pub(super) fn write_dense(
        &mut self,
        selection: &Selection,
        chunks: &[u64],
        source: &dyn DenseSource,
    ) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        if runs_of(selection)?.iter().all(|run| run.step == 1)
            && selection.result_axes().iter().copied().eq((0..chunks.len()).map(Some))
        {
            if let Some(regions) = occupied_regions(source, &spec.fill)? {
                return self.write_occupied(selection, chunks, source, regions);
            } else if self.encoder.links_to(source)? {
                return self.write_each(selection, source, selection.grid(chunks).map(Ok));
            }
        }
        let mut boxes = selection.slabs(chunks, table.batch_bytes() / spec.cell_bytes());
        let mut read_next = || boxes.next().map(|bounds| Slab::read(source, selection, bounds)).transpose();
        let mut next = read_next()?;
        while let Some(slab) = next.take() {
            let jobs: Vec<Job> =
                selection.grid_within(chunks, slab.bounds.clone()).map(|origin| job(spec, selection, origin)).collect();
            let cut = |index: usize, old| slab.cut(spec, selection, &jobs[index], old);
            self.rewrite(&jobs, cut, || read_next().map(|slab| next = slab))?;
        }
        Ok(())
    }

    /// The same for a box, visiting only the chunks that are stored or that the source's `regions` touch.
    fn write_occupied(
        &mut self,
        selection: &Selection,
        chunks: &[u64],
        source: &dyn DenseSource,
        regions: Vec<Region>,
    ) -> Result<()> {
        let table = self.encoder.table;
        let bounds = selection.bounds();
        let mut origins = SpillMap::new(&table.spill_space());
        for mut region in regions {
            region.origin.iter_mut().zip(&bounds.origin).for_each(|(at, low)| *at += low);
            Selection::of_region(&region).grid(chunks).try_for_each(|origin| origins.insert(origin, ()))?;
        }
        self.draft
            .select(table, |region| selection.touches(region))
            .try_for_each(|entry| origins.insert(entry?.origin, ()))?;
        self.draft.cleared.push(bounds);
        self.write_each(selection, source, origins.iter().map(|origin| Ok(origin?.0)))
    }

    /// Links or copies these chunks of a box, each by itself.
    fn write_each(
        &mut self,
        selection: &Selection,
        source: &dyn DenseSource,
        origins: impl Iterator<Item = Result<Vec<u64>>>,
    ) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let links = self.encoder.links_to(source)?;
        let at_once = (table.batch_bytes() / (volume(&spec.grid()) * spec.cell_bytes()).max(1)).max(1);
        for jobs in counted(origins.map(|origin| Ok(job(spec, selection, origin?))), 256) {
            let jobs = if links { self.link(jobs?, &selection.bounds(), source)? } else { jobs? };
            for jobs in jobs.chunks(at_once as usize) {
                let cut = |index: usize, old| {
                    let job = &jobs[index];
                    Slab::read(source, selection, chunk_at(spec, &job.origin))?.cut(spec, selection, job, old)
                };
                self.rewrite(jobs, cut, || Ok(()))?;
            }
        }
        Ok(())
    }
}
