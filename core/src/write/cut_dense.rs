//! The cut stage for a dense source and a dense tensor. The source is read in *slabs*, boxes of whole chunks that fit
//! in memory, and each slab is cut into its chunks.
//!
//! A *job* is one chunk to rewrite. A source that knows where its cells lie in outside files may be *linked* instead of
//! read: the chunk then stores only those places.

use ndlake_array::lanes::{self, Lane};
use ndlake_array::{Array, DenseSource, Region, Result, Selection, volume};

use super::encode::{Editor, Encoder, Job};
use super::source::{move_by, occupied_regions, read_checked, runs_of};
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::spill::map::SpillMap;
use crate::stream::counted;

/// The source's cells for one box of the tensor.
struct Slab<'a> {
    bounds: Region,
    array: Array<'a>,
    /// The array's stride along each axis of the tensor; 0 where the selection drops the axis.
    strides: Vec<i64>,
    /// Added to an offset that counts from the source's first cell, it gives the offset in the array.
    shift: i64,
}

fn chunk_at(spec: &TensorSpec, origin: &[u64]) -> Region {
    Region::of_chunk(origin, spec.layout.chunks().unwrap_or_default(), &spec.shape)
}

/// The job for the chunk at `origin`. It needs the old cells unless the selection covers the whole chunk.
fn job(spec: &TensorSpec, selection: &Selection, origin: Vec<u64>) -> Job {
    Job { needs_old: !selection.covers(&chunk_at(spec, &origin)), origin }
}

impl<'a> Slab<'a> {
    /// Reads the part of `source` that the selection puts into the box `bounds` of the tensor.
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
            if let Some(axis) = *axis {
                strides[axis] = stride;
            }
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

        // A lane is a copy of evenly spaced cells. `between` gives those from the chunk to the source, so they are
        // reversed. For text, the offsets in the chunk count cells instead of bytes.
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
        let is_box = runs_of(selection)?.iter().all(|run| run.step == 1)
            && selection.result_axes().iter().copied().eq((0..chunks.len()).map(Some));
        if is_box {
            if let Some(regions) = occupied_regions(source, &spec.fill)? {
                return self.write_occupied(selection, chunks, source, regions);
            } else if self.encoder.links_to(source)? {
                return self.write_each(selection, source, selection.grid(chunks).map(Ok));
            }
        }

        // The next slab is read while this one is encoded.
        let mut boxes = selection.slabs(chunks, table.batch_bytes() / spec.cell_bytes());
        let mut read_next = || boxes.next().map(|bounds| Slab::read(source, selection, bounds)).transpose();
        let mut next = read_next()?;
        while let Some(slab) = next.take() {
            let jobs: Vec<Job> =
                selection.grid_within(chunks, slab.bounds.clone()).map(|origin| job(spec, selection, origin)).collect();
            let cut = |index: usize, old| slab.cut(spec, selection, &jobs[index], old);
            self.rewrite(&jobs, cut, || {
                next = read_next()?;
                Ok(())
            })?;
        }
        Ok(())
    }

    /// [`Editor::write_dense`] for a box, from a source that is all fill outside `regions`. It visits only the chunks
    /// that those regions touch, and the stored ones.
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
            move_by(&mut region, &bounds.origin);
            for origin in Selection::of_region(&region).grid(chunks) {
                origins.insert(origin, ())?;
            }
        }
        for entry in self.draft.select(table, |region| selection.touches(region)) {
            origins.insert(entry?.origin, ())?;
        }

        // The draft notes the box, so that conflicts are found in the chunks that are not visited too.
        self.draft.cleared.push(bounds);
        self.write_each(selection, source, origins.iter().map(|origin| Ok(origin?.0)))
    }

    /// Writes the chunks at `origins`, for a selection that is a box. Each chunk is linked, or else read from the
    /// source by itself.
    fn write_each(
        &mut self,
        selection: &Selection,
        source: &dyn DenseSource,
        origins: impl Iterator<Item = Result<Vec<u64>>>,
    ) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let has_links = self.encoder.links_to(source)?;
        let at_once = (table.batch_bytes() / (volume(&spec.grid()) * spec.cell_bytes()).max(1)).max(1);
        for jobs in counted(origins.map(|origin| Ok(job(spec, selection, origin?))), 256) {
            let jobs = if has_links { self.link(jobs?, &selection.bounds(), source)? } else { jobs? };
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
