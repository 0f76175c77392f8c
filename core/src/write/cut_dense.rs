//! The cut stage for a dense source and a dense tensor: slabs of the source become chunks.

use super::encode::{Editor, Encoder, Job};
use super::source::{read_checked, runs_of};
use crate::layout::Content;
use crate::tensor::lanes::{self, Lane};
use crate::{Array, DenseSource, Region, Result, Selection};

/// The source's cells for one box of the tensor.
struct Slab<'a> {
    bounds: Region,
    array: Array<'a>,
    /// For each axis of the tensor, the array's stride; and the shift that accounts for where the
    /// array begins in the source.
    strides: Vec<i64>,
    shift: i64,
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
        let (array, mut strides) = (read_checked(source, &part)?, vec![0; bounds.origin.len()]);
        for (axis, &stride) in selection.result_axes().iter().zip(&array.strides) {
            axis.iter().for_each(|&axis| strides[axis] = stride);
        }
        let shift = -part.origin.iter().zip(&array.strides).map(|(&first, stride)| first as i64 * stride).sum::<i64>();
        Ok(Slab { bounds, array, strides, shift })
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
        runs_of(selection)?;
        let mut boxes = selection.slabs(chunks, table.batch_bytes() / spec.dtype.size() as u64);
        let mut read_next = || boxes.next().map(|bounds| Slab::read(source, selection, bounds)).transpose();
        let mut next = read_next()?;
        while let Some(slab) = next.take() {
            let region = |origin: &[u64]| Region::of_chunk(origin, chunks, &spec.shape);
            let job = |origin: Vec<u64>| Job { needs_old: !selection.covers(&region(&origin)), origin };
            let jobs: Vec<Job> = selection.grid_within(chunks, slab.bounds.clone()).map(job).collect();
            let cut = |index: usize, old: Option<Content>| {
                let chunk = region(&jobs[index].origin);
                let mut cells = match old {
                    Some(old) => old.into_dense(&chunk.extent, &spec.fill)?,
                    None if jobs[index].needs_old => spec.fill.repeat(chunk.volume() as usize),
                    None => vec![0; chunk.volume() as usize * spec.dtype.size()],
                };
                let axes = lanes::between(selection, &chunk, spec.dtype.size(), &slab.strides);
                slab.array.copy(
                    axes.into_iter().map(|lanes| lanes.into_iter().map(Lane::reversed).collect()).collect(),
                    slab.shift,
                    &mut cells,
                );
                Ok(Content::Dense { extent: chunk.extent, cells })
            };
            self.rewrite(&jobs, cut, || read_next().map(|slab| next = slab))?;
        }
        Ok(())
    }
}
