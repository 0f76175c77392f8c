//! Finds the vectors along the last axis of a field that are most like some given vectors. The search looks at them
//! all, and so is exact. The number of a vector is its position among the other axes, in C order.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{Float32Type, Float64Type};
use faer::{Accum, MatMut, MatRef, Par};
use ndlake_array::kernels::vectorised;
use ndlake_array::volume;
use ndlake_core::{Lake, Region, Result, Selection};
use serde::{Deserialize, Serialize};

use crate::arrays::{filled, numbers};
use crate::context::{Context, UNIT_CELLS, is_local, room, threads};
use crate::field::{Field, Points};

/// How alike two vectors are. A lower score is better for `L2`, and a higher one for the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Metric {
    Dot,
    Cosine,
    L2,
}

/// A search for the `count` vectors of `field` that are most like each of `vectors`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Nearest {
    pub field: Field,
    /// The given vectors: one, or a list of them.
    pub vectors: Field,
    pub metric: Metric,
    pub count: usize,
    /// The sorted C-order numbers of the vectors that may be found; `None` for all.
    pub among: Option<Arc<[u64]>>,
}

/// A vector that was found, by its number, with its score.
#[derive(Clone, Copy)]
struct Found {
    score: f64,
    number: u64,
}

/// The sum of `term` over each pair of values, kept in several partial sums so that the loop vectorises.
#[inline(always)]
fn sum<T, U>(left: &[T], right: &[U], term: impl Fn(&T, &U) -> f64) -> f64 {
    const LANES: usize = 16;
    let (blocks, rest) = left.as_chunks::<LANES>();
    let (other_blocks, other_rest) = right.as_chunks::<LANES>();
    let mut parts = [0.0; LANES];
    for (block, other) in blocks.iter().zip(other_blocks) {
        (0..LANES).for_each(|lane| parts[lane] += term(&block[lane], &other[lane]));
    }
    let rest = rest.iter().zip(other_rest).fold(0.0, |sum, (a, b)| sum + term(a, b));
    if blocks.is_empty() { rest } else { parts.iter().sum::<f64>() + rest }
}

#[inline(always)]
fn length<T: Copy + Into<f64>>(vector: &[T]) -> f64 {
    sum(vector, vector, |&a, _| a.into() * a.into()).sqrt()
}

impl Nearest {
    /// The number of values in a vector.
    fn width(&self) -> usize {
        self.field.shape().last().map_or(1, |&len| len as usize)
    }

    /// The shape in which the results are points: an axis for the given vectors, if they are a list, and then all axes
    /// of the field but the last.
    pub fn shape(&self) -> Vec<u64> {
        [self.vectors.shape(), self.field.shape()].map(|shape| &shape[..shape.len() - 1]).concat()
    }

    /// For each vector in `cells`, its score against each given vector.
    fn scores<T: Copy + Into<f64>>(&self, cells: &[T], vectors: &[f64]) -> Vec<f64> {
        /// With at least this many given vectors, a product of matrices is quicker.
        const MANY: usize = 4;
        let width = self.width();
        let count = vectors.len() / width;
        let mut scores = vec![0.0; cells.len() / width * count];
        let has_products = count >= MANY && self.metric != Metric::L2;
        if has_products {
            let cells = Vec::from_iter(cells.iter().map(|&cell| cell.into()));
            let rows = MatRef::from_row_major_slice(&cells, cells.len() / width, width);
            let given = MatRef::from_column_major_slice(vectors, width, count);
            let out = MatMut::from_row_major_slice_mut(&mut scores, rows.nrows(), count);
            faer::linalg::matmul::matmul(out, Accum::Replace, rows, given, 1.0, Par::Seq);
        }

        let lengths = Vec::from_iter(vectors.chunks_exact(width).map(length));
        vectorised(
            #[inline(always)]
            || {
                for (scores, row) in scores.chunks_exact_mut(count).zip(cells.chunks_exact(width)) {
                    for (score, vector) in scores.iter_mut().zip(vectors.chunks_exact(width)).filter(|_| !has_products)
                    {
                        *score = match self.metric {
                            Metric::L2 => sum(row, vector, |&a, b| (a.into() - b) * (a.into() - b)).sqrt(),
                            _ => sum(row, vector, |&a, b| a.into() * b),
                        };
                    }
                    if self.metric == Metric::Cosine {
                        let row_length = length(row);
                        scores.iter_mut().zip(&lengths).for_each(|(score, given)| *score /= given * row_length);
                    }
                }
            },
        );
        scores
    }

    /// Keeps the `count` best, in order. The lower number wins a tie.
    fn trim(&self, found: &mut Vec<Found>) {
        let sign = if self.metric == Metric::L2 { 1.0 } else { -1.0 };
        // Adding zero makes the two zeros equal.
        found.sort_unstable_by(|a, b| {
            (sign * a.score + 0.0).total_cmp(&(sign * b.score + 0.0)).then(a.number.cmp(&b.number))
        });
        found.truncate(self.count);
    }

    /// The vectors of a region that may be found, each as its index in the region and its number in the field.
    fn candidates(&self, region: &Region) -> Vec<(usize, u64)> {
        let leading = &self.field.shape()[..region.origin.len() - 1];
        let mut point = region.origin.clone();
        let mut number = |row: usize| {
            region.point_at((row * self.width()) as u64, &mut point);
            leading.iter().zip(&point).fold(0, |number, (len, step)| number * len + step)
        };
        let rows = (0..region.volume() as usize / self.width()).map(|row| (row, number(row)));
        rows.filter(|(_, number)| self.among.as_ref().is_none_or(|among| among.binary_search(number).is_ok())).collect()
    }

    /// For each given vector, the best vectors of a region. `thresholds` has, for each given vector, the worst score
    /// that can still be among the best, or `None` while fewer than `count` have been found.
    fn search(
        &self,
        field: &Field,
        region: &Region,
        vectors: &[f64],
        thresholds: &[Option<f64>],
    ) -> Result<Vec<Vec<Found>>> {
        let candidates = self.candidates(region);
        let mut found = vec![Vec::new(); thresholds.len()];
        if candidates.is_empty() {
            return Ok(found);
        }

        let cells = field.read(&Selection::of_region(region))?;
        let scores = match cells.as_primitive_opt::<Float32Type>().filter(|_| cells.null_count() == 0) {
            Some(singles) => self.scores(singles.values(), vectors),
            None => self.scores(&filled(&numbers::<Float64Type>(&cells)?, f64::NAN), vectors),
        };

        let passes = |score: f64, threshold: Option<f64>| {
            threshold.map_or(!score.is_nan(), |threshold| {
                if self.metric == Metric::L2 { score <= threshold } else { score >= threshold }
            })
        };
        for (row, number) in candidates {
            for ((found, &score), &threshold) in found.iter_mut().zip(&scores[row * thresholds.len()..]).zip(thresholds)
            {
                if passes(score, threshold) {
                    found.push(Found { score, number });
                }
            }
        }
        for list in &mut found {
            self.trim(list);
        }
        Ok(found)
    }

    /// Boxes of whole vectors, whose cells and scores fit in memory.
    fn boxes(&self, lake: &Lake, given: usize) -> impl Iterator<Item = Region> {
        let shape = self.field.shape();
        let room = room(lake) / given.div_ceil(self.width()) as u64;
        let mut chunks = self.field.chunks();
        chunks[shape.len() - 1] = shape[shape.len() - 1];
        while volume(&chunks) > room
            && let Some(len) = chunks[..shape.len() - 1].iter_mut().max().filter(|len| **len > 1)
        {
            *len = len.div_ceil(2);
        }
        let slabs = Selection::all(shape).slabs(&chunks, if is_local(lake) { UNIT_CELLS.min(room) } else { room });
        slabs.map(|slab| Region::of_chunk(&slab.origin, &slab.extent, shape))
    }

    /// The places and the scores of the best vectors, for each given vector in turn and best first.
    pub fn run(&self, lake: &Lake, context: &Context) -> Result<(Points, ArrayRef)> {
        let field = self.field.prepared(context)?;
        let vectors = self.vectors.prepared(context)?.read(&Selection::all(self.vectors.shape()))?;
        let vectors = filled(&numbers::<Float64Type>(&vectors)?, f64::NAN);

        let mut best = vec![Vec::<Found>::new(); vectors.len() / self.width()];
        let mut boxes = self.boxes(lake, best.len().max(1)).filter(|_| !vectors.is_empty()).peekable();
        let mut wave = threads();
        while boxes.peek().is_some() {
            let regions = Vec::from_iter(boxes.by_ref().take(wave));
            wave = (2 * wave).min(16 * threads());
            let thresholds =
                Vec::from_iter(best.iter().map(|best| best.get(self.count.wrapping_sub(1)).map(|worst| worst.score)));
            let results = ndlake_runtime::parallel::map(regions.len(), |index| {
                self.search(&field, &regions[index], &vectors, &thresholds)
            })?;
            for found in results {
                for (list, more) in best.iter_mut().zip(found) {
                    list.extend(more);
                }
            }
            for list in &mut best {
                self.trim(list);
            }
        }

        let all = Region::whole(&self.shape());
        let searched = volume(self.field.shape()) / self.width() as u64;
        let mut points = Points::new(all.extent.len());
        let mut point = all.origin.clone();
        for (given, best) in (0..).zip(&best) {
            for found in best {
                all.point_at(given * searched + found.number, &mut point);
                points.push(&point);
            }
        }
        Ok((points, Arc::new(Float64Array::from_iter_values(best.iter().flatten().map(|found| found.score)))))
    }
}
