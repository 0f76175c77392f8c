//! A list of cells by their coordinates.

/// The coordinates of some cells, one cell after another.
#[derive(Debug, Clone, Default)]
pub(crate) struct Points {
    pub rank: usize,
    /// The number of cells. The coordinates cannot tell it if the rank is 0.
    pub len: usize,
    pub coordinates: Vec<u64>,
}

impl Points {
    pub fn new(rank: usize) -> Self {
        Points { rank, ..Points::default() }
    }

    pub fn push(&mut self, point: &[u64]) {
        self.coordinates.extend_from_slice(point);
        self.len += 1;
    }

    pub fn get(&self, index: usize) -> &[u64] {
        &self.coordinates[index * self.rank..][..self.rank]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u64]> {
        (0..self.len).map(|index| self.get(index))
    }

    /// Each cell's step along one axis.
    pub fn along(&self, axis: usize) -> impl Iterator<Item = u64> {
        self.coordinates.chunks_exact(self.rank).map(move |point| point[axis])
    }

    /// The box around the cells, if there are any.
    pub fn bounds(&self) -> Option<ndlake_core::Region> {
        let origin: Vec<u64> = (0..self.rank).map(|axis| self.along(axis).min()).collect::<Option<_>>()?;
        let extent =
            (0..self.rank).map(|axis| Some(self.along(axis).max()? + 1 - origin[axis])).collect::<Option<_>>()?;
        (self.len > 0).then_some(ndlake_core::Region { origin, extent })
    }
}
