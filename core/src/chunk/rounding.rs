//! A tolerance, as a rounding before the hash. All below stays lossless, and rounding twice changes nothing,
//! so error never adds up.

use ndlake_array::Kind;
use ndlake_array::kernels::vectorised;

use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;

/// The numbers that have a meaning of their own in a tensor, so that a tolerance does not apply to them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Landmarks {
    /// A cell with such a value stays, and no other becomes one.
    pub markers: Vec<f64>,
    /// No cell is moved across one of these, or onto it.
    pub limits: Vec<f64>,
}

pub(crate) struct Rounding<'a> {
    spec: &'a TensorSpec,
    /// A power of two, whose multiples every binary float holds exactly.
    step: f64,
    landmarks: Landmarks,
}

impl<'a> Rounding<'a> {
    pub fn of(spec: &'a TensorSpec, landmarks: impl FnOnce() -> Landmarks) -> Option<Self> {
        let tolerance = spec.tolerance?;
        let part = spec.dtype.component();
        // The errors of a complex number's parts add up as the sides of a right triangle.
        let most =
            tolerance * if spec.dtype.kind() == Kind::Complex { std::f64::consts::SQRT_2.next_down() } else { 2.0 };
        let step = f64::from_bits(most.min(1e300).to_bits() >> 52 << 52);
        let mut landmarks = landmarks();
        landmarks.markers = part.to_f64s(&part.narrow_f64s(&landmarks.markers));
        // To become the usual fill value is no loss of meaning.
        landmarks.markers.extend(part.to_f64s(&spec.fill).into_iter().filter(|fill| fill.to_bits() != 0));
        step.is_normal().then_some(Rounding { spec, step, landmarks })
    }

    fn keeps_meaning(&self, old: f64, new: f64) -> bool {
        let Landmarks { markers, limits } = &self.landmarks;
        markers.iter().all(|&marker| marker != old && marker != new)
            && limits.iter().all(|limit| !(old.min(new)..=old.max(new)).contains(limit))
    }

    fn round(&self, cells: &mut [u8]) {
        let part = self.spec.dtype.component();
        for block in cells.chunks_mut(4096 * part.size()) {
            let old = part.to_f64s(block);
            let per_step = self.step.recip();
            let new: Vec<f64> = vectorised(
                #[inline(always)]
                || old.iter().map(|value| (value * per_step).round_ties_even() * self.step + 0.0).collect(),
            );
            let rounded = part.narrow_f64s(&new);
            let words = block.chunks_exact_mut(part.size()).zip(rounded.chunks_exact(part.size()));
            // What overflows or is not finite fails the comparison, and keeps its bits.
            for ((word, rounded), (old, new)) in words.zip(old.into_iter().zip(part.to_f64s(&rounded))) {
                if (new - old).abs() <= self.step / 2.0 && self.keeps_meaning(old, new) {
                    word.copy_from_slice(rounded);
                }
            }
        }
    }

    pub fn apply(&self, content: Content) -> Content {
        match content {
            Content::Dense { extent, mut cells } => {
                self.round(&mut cells);
                Content::Dense { extent, cells }
            }
            Content::Sparse(mut cells) => {
                self.round(cells.parts_mut().1);
                Content::Sparse(cells.filter(|_, value| value != self.spec.fill))
            }
        }
    }
}
