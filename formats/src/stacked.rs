//! A file's tensor as one step of a new axis.

use ndlake_core::{Array, Cells, DType, DenseSource, Piece, Region, Result, Source, SparseSource, WriteOptions, fail};

/// A source with a new first axis of length 1.
pub(crate) struct Stacked<'a> {
    source: Source<'a>,
    shape: Vec<u64>,
}

impl<'a> Stacked<'a> {
    pub fn new(source: Source<'a>) -> Self {
        Stacked { source, shape: [vec![1], source.shape().unwrap_or_default()].concat() }
    }

    pub fn source(&self) -> Source<'_> {
        if matches!(self.source, Source::Dense(_)) { Source::Dense(self) } else { Source::Sparse(self) }
    }

    /// Adds the new axis to dimension names and a chunk shape that lack it.
    pub fn extend_options(&self, options: &mut WriteOptions, dim: &str) {
        let rank = self.source.rank();
        let dims = options.dims.get_or_insert_with(|| (1..=rank).map(|axis| format!("d{axis}")).collect());
        if dims.len() <= rank {
            dims.insert(0, dim.to_owned());
        }
        if let Some(chunks) = options.chunks.as_mut().filter(|chunks| chunks.len() <= rank) {
            chunks.insert(0, 1);
        }
    }
}

impl DenseSource for Stacked<'_> {
    fn dtype(&self) -> DType {
        self.source.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let Source::Dense(source) = self.source else { fail!(Invalid, "a sparse source cannot be read by regions") };
        source
            .read(&Region { origin: region.origin[1..].to_vec(), extent: region.extent[1..].to_vec() })
            .map(Array::with_leading_axis)
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let Source::Dense(source) = self.source else { return Ok(None) };
        let pieces =
            source.pieces(&Region { origin: region.origin[1..].to_vec(), extent: region.extent[1..].to_vec() })?;
        Ok(pieces.map(|pieces| pieces.into_iter().map(Piece::with_leading_axis).collect()))
    }

    fn occupied(&self) -> Option<ndlake_core::Occupied> {
        let Source::Dense(source) = self.source else { return None };
        let mut occupied = source.occupied()?;
        for region in &mut occupied.regions {
            region.origin.insert(0, 0);
            region.extent.insert(0, 1);
        }
        Some(occupied)
    }
}

impl SparseSource for Stacked<'_> {
    fn dtype(&self) -> DType {
        self.source.dtype()
    }

    fn rank(&self) -> usize {
        self.source.rank() + 1
    }

    fn shape(&self) -> Option<Vec<u64>> {
        self.source.shape().map(|_| self.shape.clone())
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        self.source.stream(&[], &mut |cells| {
            let coords = cells.iter().flat_map(|(point, _)| std::iter::once(&0).chain(point)).copied().collect();
            sink(&Cells::from_parts(self.source.dtype(), self.source.rank() + 1, coords, cells.values().to_vec())?)
        })
    }
}
