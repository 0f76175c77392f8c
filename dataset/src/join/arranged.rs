//! A lazy view of new cells with their axes and steps in another order. The *origin* is the source underneath.

use std::sync::Arc;

use ndlake_array::{c_strides, lanes};
use ndlake_core::{
    Array, Axis, Cells, DType, DenseSource, Occupied, Piece, Region, Result, Run, Selection, Source, SparseSource,
    fail, slabs,
};

/// The most cells of the origin that are held at once while scattered steps are gathered from it.
const GATHER_CELLS: u64 = 1 << 22;

#[derive(Clone)]
enum Origin<'a> {
    /// The caller's source.
    Given(Source<'a>),
    /// Cells that the join has computed.
    Held(Arc<Array<'static>>),
}

/// A source after three optional changes, in this order: it gains a leading axis, its axes are permuted, and only some
/// steps of each axis are taken.
#[derive(Clone)]
pub(super) struct Arranged<'a> {
    origin: Origin<'a>,
    /// The dtype as which the origin's bytes are read.
    dtype: DType,
    has_added_axis: bool,
    /// For each axis, its number before the axes were permuted.
    pub order: Vec<usize>,
    /// For each axis, the steps that are taken; `None` for all as they are.
    pub steps: Vec<Option<Arc<[u64]>>>,
    /// The shape after all changes. Empty for a sparse source that states no shape.
    shape: Vec<u64>,
}

/// The items at the positions in `order`.
fn picked<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

/// A selection of these steps, in as few runs as strides of 1 and -1 allow.
fn axis_of(steps: &[u64]) -> Axis {
    let mut runs = Vec::<Run>::new();
    for &step in steps {
        match runs.last_mut() {
            Some(run) if run.count == 1 && run.start.abs_diff(step) == 1 => {
                *run = Run { count: 2, step: if step > run.start { 1 } else { -1 }, ..*run };
            }
            Some(run) if run.count > 1 && run.at(run.count) == step => run.count += 1,
            _ => runs.push((step..step + 1).into()),
        }
    }
    Axis::new(runs)
}

impl Origin<'_> {
    fn source(&self) -> Source<'_> {
        match self {
            Origin::Given(source) => *source,
            Origin::Held(array) => Source::Dense(&**array),
        }
    }
}

impl<'a> Arranged<'a> {
    fn of(origin: Origin<'a>) -> Self {
        let source = origin.source();
        Arranged {
            dtype: source.dtype(),
            has_added_axis: false,
            order: (0..source.rank()).collect(),
            steps: vec![None; source.rank()],
            shape: source.shape().unwrap_or_default(),
            origin,
        }
    }

    pub fn new(source: Source<'a>) -> Self {
        Arranged::of(Origin::Given(source))
    }

    pub fn holding(array: Array<'static>) -> Self {
        Arranged::of(Origin::Held(Arc::new(array)))
    }

    fn dense_origin(&self) -> Result<&dyn DenseSource> {
        match self.origin.source() {
            Source::Dense(source) => Ok(source),
            Source::Sparse(_) => fail!(Invalid, "a sparse source cannot be read by regions"),
        }
    }

    /// The shape; `None` for a sparse source that states none.
    pub fn stated_shape(&self) -> Option<Vec<u64>> {
        (self.shape.len() == self.order.len()).then(|| self.shape.clone())
    }

    pub fn has_added_axis(&self) -> bool {
        self.has_added_axis
    }

    /// Whether every axis has all its steps, in their original order.
    fn takes_all(&self) -> bool {
        self.steps.iter().all(Option::is_none)
    }

    /// The cells as they are arranged. This is the origin itself if nothing has changed.
    pub fn source(&self) -> Source<'_> {
        let is_unchanged = !self.has_added_axis
            && self.order.is_sorted()
            && self.takes_all()
            && self.dtype == self.origin.source().dtype();
        match self.origin.source() {
            source if is_unchanged => source,
            Source::Dense(_) => Source::Dense(self),
            Source::Sparse(_) => Source::Sparse(self),
        }
    }

    /// Adds a first axis of length 1.
    pub fn add_axis(&mut self) {
        if self.stated_shape().is_some() {
            self.shape.insert(0, 1);
        }
        self.has_added_axis = true;
        self.order = std::iter::once(0).chain(self.order.iter().map(|axis| axis + 1)).collect();
        self.steps.insert(0, None);
    }

    /// Makes axis `order[i]` the `i`-th.
    pub fn permute(&mut self, order: &[usize]) {
        if self.stated_shape().is_some() {
            self.shape = picked(&self.shape, order);
        }
        self.order = picked(&self.order, order);
        self.steps = picked(&self.steps, order);
    }

    /// Takes these steps of an axis, in this order. The source must state its shape.
    pub fn take(&mut self, axis: usize, steps: &[u64]) {
        if steps.iter().copied().eq(0..self.shape[axis]) {
            return;
        }
        self.shape[axis] = steps.len() as u64;
        self.steps[axis] = Some(match &self.steps[axis] {
            Some(earlier) => steps.iter().map(|&step| earlier[step as usize]).collect(),
            None => steps.into(),
        });
    }

    /// Reads the bytes of dense cells as another dtype, without converting them.
    pub fn reinterpret(&mut self, dtype: DType) {
        if let Source::Dense(_) = self.origin.source() {
            self.dtype = dtype;
        }
    }

    /// The origin's box for a box of the permuted axes. It ignores which steps are taken.
    fn region_in_origin(&self, region: &Region) -> Region {
        let Region { origin, extent } = region.before_permuting(&self.order);
        let first = usize::from(self.has_added_axis);
        Region { origin: origin[first..].to_vec(), extent: extent[first..].to_vec() }
    }

    /// Reads a box with the axes added and permuted, but with all steps in their original order.
    fn read_before_taking(&self, region: &Region) -> Result<Array<'_>> {
        let array = self.dense_origin()?.read(&self.region_in_origin(region))?;
        let array = if self.has_added_axis { array.with_leading_axis() } else { array };
        Ok(array.permuted(&self.order))
    }

    /// The bytes of a box whose steps are scattered in the origin.
    fn gather(&self, region: &Region) -> Result<Vec<u8>> {
        let axis = |(axis, steps): (usize, &Option<Arc<[u64]>>)| match steps {
            Some(steps) => axis_of(&steps[region.origin[axis] as usize..region.end(axis) as usize]),
            None => Axis::range(region.origin[axis]..region.end(axis)),
        };
        let selection = Selection::from_axes(self.steps.iter().enumerate().map(axis).collect());
        let bounds = selection.bounds();
        let count = region.volume() as usize;

        // Texts vary in length, so they are moved as items, and offsets count cells instead of bytes.
        let is_text = self.dtype.is_text();
        let size = if is_text { 1 } else { self.dtype.size() };
        let strides = c_strides(&region.extent, size);
        let mut numbers = vec![0; if is_text { 0 } else { count * size }];
        let mut texts = vec![Vec::new(); if is_text { count } else { 0 }];

        let parts = slabs(&bounds.extent, GATHER_CELLS).map(|slab| slab.shifted(&bounds.origin));
        for part in parts.filter(|part| count > 0 && selection.touches(part)) {
            let cells = self.read_before_taking(&part)?.into_bytes()?;
            let items = if is_text { Vec::from_iter(self.dtype.split(&cells)) } else { Vec::new() };
            lanes::walk(lanes::between(&selection, &part, size, &strides), 0, 0, &mut |lane| {
                if is_text {
                    for (from, to) in lane.steps() {
                        texts[to] = items[from].to_vec();
                    }
                } else {
                    lane.copy(&cells, &mut numbers, size);
                }
            });
        }
        Ok(if is_text { texts.concat() } else { numbers })
    }
}

impl DenseSource for Arranged<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        if !self.takes_all() {
            return Array::new(self.dtype, &region.extent, self.gather(region)?);
        }
        match self.read_before_taking(region)? {
            array if array.dtype() == self.dtype => Ok(array),
            array => Array::new(self.dtype, &region.extent, array.into_bytes()?),
        }
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        if !self.takes_all() {
            return Ok(None);
        }
        let arranged = |piece: Piece| {
            let piece = if self.has_added_axis { piece.with_leading_axis() } else { piece };
            piece.permuted(&self.order)
        };
        let pieces = self.dense_origin()?.pieces(&self.region_in_origin(region))?;
        Ok(pieces.map(|pieces| pieces.into_iter().map(arranged).collect()))
    }

    fn occupied(&self) -> Option<Occupied> {
        let mut occupied = self.dense_origin().ok()?.occupied().filter(|_| self.takes_all())?;
        for region in &mut occupied.regions {
            if self.has_added_axis {
                region.origin.insert(0, 0);
                region.extent.insert(0, 1);
            }
            *region =
                Region { origin: picked(&region.origin, &self.order), extent: picked(&region.extent, &self.order) };
        }
        Some(occupied)
    }
}

/// For each step of the origin, its position in `steps`; `None` if it is not taken.
fn destinations(steps: &[u64]) -> Vec<Option<u64>> {
    let mut destinations = vec![None; steps.iter().max().map_or(0, |&last| last as usize + 1)];
    for (to, &from) in (0..).zip(steps) {
        destinations[from as usize] = Some(to);
    }
    destinations
}

impl SparseSource for Arranged<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn rank(&self) -> usize {
        self.order.len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        self.stated_shape()
    }

    fn fill(&self) -> Option<&[u8]> {
        if let Source::Sparse(cells) = self.origin.source() { cells.fill() } else { None }
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        let destinations = Vec::from_iter(self.steps.iter().map(|steps| steps.as_deref().map(destinations)));
        let coordinate = |point: &[u64], axis: usize| {
            let own = self.order[axis].checked_sub(usize::from(self.has_added_axis)).map_or(0, |from| point[from]);
            destinations[axis].as_ref().map_or(Some(own), |destinations| *destinations.get(own as usize)?)
        };
        let mut moved = Vec::new();
        self.origin.source().stream(&[], &mut |cells| {
            let mut arranged = Cells::new(self.dtype, self.order.len());
            for (point, value) in cells.iter() {
                moved.clear();
                moved.extend((0..self.order.len()).map_while(|axis| coordinate(point, axis)));
                if moved.len() == self.order.len() {
                    arranged.push(&moved, value);
                }
            }
            sink(&arranged)
        })
    }
}
