//! Rounding a tensor's floats to within its tolerance, so that they compress better.
//!
//! Cells are rounded before they are hashed and encoded, so every codec stays lossless. Rounding a second time changes
//! nothing, so the error never adds up.

use ndlake_array::Kind;
use ndlake_array::kernels::vectorised;

use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;

/// The numbers that have a meaning of their own in a tensor, so that a tolerance does not apply to them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Landmarks {
    /// Values such as the one for a missing cell. A cell with such a value is not rounded, and no cell is rounded to
    /// one.
    pub markers: Vec<f64>,
    /// Values such as the ends of the valid range. No cell is rounded across one of these, onto one, or away from one.
    pub limits: Vec<f64>,
}

/// How the cells of one tensor are rounded.
pub(crate) struct Rounding<'a> {
    spec: &'a TensorSpec,
    /// Cells are rounded to multiples of this. It is a power of two, so binary floats hold the multiples exactly.
    step: f64,
    landmarks: Landmarks,
}

impl<'a> Rounding<'a> {
    /// The rounding for a tensor; `None` if it has no tolerance, or one too small to use.
    pub fn of(spec: &'a TensorSpec, landmarks: impl FnOnce() -> Landmarks) -> Option<Self> {
        let tolerance = spec.tolerance?;
        // A number moves by at most half a step. The errors of a complex number's two parts add up as the sides of a
        // right triangle, so its step must be smaller.
        let factor = if spec.dtype.kind() == Kind::Complex { std::f64::consts::SQRT_2.next_down() } else { 2.0 };
        let max_step = (tolerance * factor).min(1e300);
        // Clearing the mantissa rounds down to a power of two.
        let step = f64::from_bits(max_step.to_bits() >> 52 << 52);

        // Markers are compared with cells, so they get the precision of cells.
        let component = spec.dtype.component();
        let mut landmarks = landmarks();
        landmarks.markers = component.to_f64s(&component.narrow_f64s(&landmarks.markers));
        // The fill value is a marker too, unless it is the default of zero, which has no special meaning.
        landmarks.markers.extend(component.to_f64s(&spec.fill).into_iter().filter(|fill| fill.to_bits() != 0));

        step.is_normal().then_some(Rounding { spec, step, landmarks })
    }

    /// Whether the landmarks allow a cell to be rounded from `old` to `new`.
    fn keeps_meaning(&self, old: f64, new: f64) -> bool {
        let Landmarks { markers, limits } = &self.landmarks;
        markers.iter().all(|&marker| marker != old && marker != new)
            && limits.iter().all(|limit| !(old.min(new)..=old.max(new)).contains(limit))
    }

    fn round(&self, cells: &mut [u8]) {
        let component = self.spec.dtype.component();
        for block in cells.chunks_mut(4096 * component.size()) {
            let old = component.to_f64s(block);
            let per_step = self.step.recip();
            // Adding zero turns -0.0 into 0.0.
            let new: Vec<f64> = vectorised(
                #[inline(always)]
                || old.iter().map(|value| (value * per_step).round_ties_even() * self.step + 0.0).collect(),
            );

            let rounded = component.narrow_f64s(&new);
            let words = block.chunks_exact_mut(component.size()).zip(rounded.chunks_exact(component.size()));
            // A cell that is not finite, or that overflows when rounded, fails the comparison and keeps its bits.
            for ((word, rounded), (old, new)) in words.zip(old.into_iter().zip(component.to_f64s(&rounded))) {
                if (new - old).abs() <= self.step / 2.0 && self.keeps_meaning(old, new) {
                    word.copy_from_slice(rounded);
                }
            }
        }
    }

    /// Rounds the cells of a row. Sparse cells that become the fill value are dropped.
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
