//! Sums of products (einsum) of dense operands. They are multiplied two at a time, block by block.
//!
//! Each product is a batch of matrix products. An axis of the result is a batch axis if both operands have it, a row
//! axis if only the first has it, and a column axis if only the second has it. The axes that the result lacks are
//! summed.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, PrimitiveArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int64Type};
use faer::{Accum, MatMut, MatRef, Par};
use ndlake_array::{c_strides, volume};
use ndlake_core::{Region, Result, Selection, slabs};
use serde::{Deserialize, Serialize};

use super::formula::{Formula, Lengths};
use crate::arrays::{filled, numbers, strided};
use crate::context::{Context, threads};
use crate::field::{Field, Held, Operator, Placed, by_boxes};
use crate::overflow::overflow;
use crate::wire;

/// An operand, with the letter of each of its axes.
#[derive(Clone)]
struct Term {
    field: Field,
    letters: Vec<char>,
}

/// Sums of products of one or two operands.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Contraction {
    /// The first operand is placed on the batch, row and summed axes, and the second on the batch, summed and column
    /// axes. Without a second operand, the first is only summed.
    sides: Vec<Placed>,
    /// The batch axes, the row axes and the column axes of the result.
    axes: [Vec<usize>; 3],
    /// The lengths of the summed axes.
    summed: Vec<u64>,
    shape: Vec<u64>,
    chunks: Vec<u64>,
    #[serde(with = "wire::data_type")]
    data_type: DataType,
    /// The most cells in one buffer.
    room: u64,
    /// Whether the result is computed once and held in memory, since the next product reads it many times.
    is_held: bool,
}

/// Adds the product of an `m` by `k` and a `k` by `n` matrix to `out`.
fn multiply<T: faer::traits::RealField + Copy>(out: &mut [T], a: &[T], b: &[T], [m, k, n]: [usize; 3]) -> Result<()> {
    let left = MatRef::from_row_major_slice(a, m, k);
    let right = MatRef::from_row_major_slice(b, k, n);
    let out = MatMut::from_row_major_slice_mut(out, m, n);
    faer::linalg::matmul::matmul(out, Accum::Add, left, right, faer::traits::math_utils::one::<T>(), Par::Seq);
    Ok(())
}

/// Like [`multiply`], for integers. It checks each step for overflow, unless the sizes of the values rule that out.
fn multiply_integers(out: &mut [i64], a: &[i64], b: &[i64], [_, k, n]: [usize; 3]) -> Result<()> {
    let largest = |cells: &[i64]| cells.iter().map(|cell| cell.unsigned_abs()).max().unwrap_or(0);
    let bound = largest(a).saturating_mul(largest(b)).saturating_mul(k as u64).saturating_add(largest(out));
    for (out, a) in out.chunks_exact_mut(n).zip(a.chunks_exact(k)) {
        for (a, b) in a.iter().zip(b.chunks_exact(n)) {
            if bound <= i64::MAX as u64 {
                out.iter_mut().zip(b).for_each(|(sum, b)| *sum = sum.wrapping_add(a.wrapping_mul(*b)));
                continue;
            }
            for (sum, b) in out.iter_mut().zip(b) {
                *sum = a
                    .checked_mul(*b)
                    .and_then(|product| sum.checked_add(product))
                    .map_or_else(|| overflow("sum of products"), Ok)?;
            }
        }
    }
    Ok(())
}

impl Contraction {
    /// The field for a whole formula. The pair of operands with the smallest result is multiplied first.
    pub fn field(formula: &Formula, operands: &[Field], room: u64) -> Result<Field> {
        let lengths = formula.lengths(operands)?;
        let data_type = Formula::result_type(&Vec::from_iter(operands.iter().map(|operand| operand.data_type())));
        let with_letters = operands.iter().cloned().zip(formula.inputs.iter().cloned());
        let mut terms = Vec::from_iter(with_letters.map(|(field, letters)| Term { field, letters }));

        while terms.len() > 2 {
            // The product of a pair keeps the letters that the result or another operand has.
            let kept = |pair: [usize; 2]| {
                let is_elsewhere = |letter| {
                    (0..terms.len()).any(|other| !pair.contains(&other) && terms[other].letters.contains(letter))
                };
                let of_pair =
                    lengths.keys().filter(|letter| pair.iter().any(|&term| terms[term].letters.contains(letter)));
                Vec::from_iter(
                    of_pair.filter(|letter| formula.output.contains(letter) || is_elsewhere(letter)).copied(),
                )
            };
            let size = |pair: &[usize; 2]| volume(&Vec::from_iter(kept(*pair).iter().map(|letter| lengths[letter])));
            let [a, b] = (0..terms.len()).flat_map(|b| (0..b).map(move |a| [a, b])).min_by_key(size).unwrap_or([0, 1]);
            let letters = kept([a, b]);

            let second = terms.remove(b);
            let mut product =
                Contraction::new(&[terms[a].clone(), second], &letters, &lengths, data_type.clone(), room);
            product.is_held = volume(&product.shape) <= room;
            terms[a] = Term { field: Field::new(product), letters };
        }
        Ok(Field::new(Contraction::new(&terms, &formula.output, &lengths, data_type, room)))
    }

    fn new(terms: &[Term], output: &[char], lengths: &Lengths, data_type: DataType, room: u64) -> Self {
        let has = |side: usize, letter: &char| terms.get(side).is_some_and(|term| term.letters.contains(letter));
        let axes = [[true, true], [true, false], [false, true]].map(|sides| {
            Vec::from_iter((0..output.len()).filter(|&axis| [has(0, &output[axis]), has(1, &output[axis])] == sides))
        });
        let mut summed = Vec::new();
        for letter in terms.iter().flat_map(|term| &term.letters) {
            if !output.contains(letter) && !summed.contains(letter) {
                summed.push(*letter);
            }
        }

        let [batch, rows, columns] = axes.each_ref().map(|axes| Vec::from_iter(axes.iter().map(|&axis| output[axis])));
        let orders = [[&batch[..], &rows, &summed].concat(), [&batch[..], &summed, &columns].concat()];
        let side = |(Term { field, letters }, order): (&Term, &Vec<char>)| {
            Placed::on(
                field.clone(),
                letters.iter().filter_map(|letter| order.iter().position(|other| other == letter)),
            )
        };
        let sides = terms.iter().zip(&orders).map(side).collect();
        let shape = Vec::from_iter(output.iter().map(|letter| lengths[letter]));
        let summed = Vec::from_iter(summed.iter().map(|letter| lengths[letter]));

        // Square blocks read least. A long sum is worth sharing among the cores, however few its results.
        let shares = if volume(&summed) > 256 { threads() as u64 } else { 1 };
        let mut chunks = Vec::from_iter(shape.iter().map(|&len| len.max(1)));
        while volume(&chunks) > room.min(volume(&shape).div_ceil(shares)).max(1) {
            // Batch axes are halved first, and then the longest axis.
            let weight = |axis: &usize| (chunks[*axis] > 1, axes[0].contains(axis), chunks[*axis]);
            let axis = (0..chunks.len()).rev().max_by_key(weight).unwrap_or(0);
            chunks[axis] = chunks[axis].div_ceil(2);
        }
        Contraction { sides, axes, summed, shape, chunks, data_type, room, is_held: false }
    }

    /// The cells of one operand in the box whose axes are those of the three `parts` in turn. `missing` stands for
    /// NULL. An absent second operand is `one` everywhere.
    fn block<T: ArrowPrimitiveType>(
        &self,
        side: usize,
        parts: [&Region; 3],
        [one, missing]: [T::Native; 2],
    ) -> Result<ScalarBuffer<T::Native>> {
        let origin = parts.map(|part| &part.origin[..]).concat();
        let all = Region { origin, extent: parts.map(|part| &part.extent[..]).concat() };
        let Some(side) = self.sides.get(side) else { return Ok(vec![one; all.volume() as usize].into()) };
        let cells = numbers::<T>(&side.read(&Selection::of_region(&all))?)?;
        Ok(if cells.null_count() == 0 { cells.values().clone() } else { filled(&cells, missing).into() })
    }

    /// The result in one region, added up from slabs of the summed axes.
    fn compute<T: ArrowPrimitiveType>(
        &self,
        region: &Region,
        one_and_missing: [T::Native; 2],
        multiply: impl Fn(&mut [T::Native], &[T::Native], &[T::Native], [usize; 3]) -> Result<()>,
    ) -> Result<ArrayRef> {
        let part = |axes: &Vec<usize>| Region {
            origin: axes.iter().map(|&axis| region.origin[axis]).collect(),
            extent: axes.iter().map(|&axis| region.extent[axis]).collect(),
        };
        let [batch, rows, columns] = self.axes.each_ref().map(part);
        let m = rows.volume() as usize;
        let n = columns.volume() as usize;

        let mut out = vec![T::Native::default(); region.volume() as usize];
        for summed in slabs(&self.summed, self.room / batch.volume() / m.max(n) as u64) {
            ndlake_core::check_interrupt()?;
            let a = self.block::<T>(0, [&batch, &rows, &summed], one_and_missing)?;
            let b = self.block::<T>(1, [&batch, &summed, &columns], one_and_missing)?;
            let k = summed.volume() as usize;
            for ((out, a), b) in out.chunks_exact_mut(m * n).zip(a.chunks_exact(m * k)).zip(b.chunks_exact(k * n)) {
                multiply(out, a, b, [m, k, n])?;
            }
        }

        // Transpose from batch, rows and columns to the order of the result's axes.
        let order = self.axes.concat();
        let computed = c_strides(&Vec::from_iter(order.iter().map(|&axis| region.extent[axis])), 1);
        let stride = |axis| order.iter().position(|&other| other == axis).map_or(0, |at| computed[at]);
        let out: ArrayRef = Arc::new(PrimitiveArray::<T>::new(out.into(), None));
        strided(&out, &Vec::from_iter((0..order.len()).map(stride)), &region.extent)
    }
}

impl Operator for Contraction {
    fn name(&self) -> String {
        format!("einsum of {}", Vec::from_iter(self.sides.iter().map(|side| side.field.name())).join(" and "))
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        self.chunks.clone()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        let sides = self.sides.iter().map(|side| side.prepared(context)).collect::<Result<_>>()?;
        let field = Field::new(Contraction { sides, ..self.clone() });
        if self.is_held { Held::read_from(&field, Region::whole(&self.shape)) } else { Ok(field) }
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        by_boxes(self, selection, |region| match self.data_type {
            DataType::Float32 => self.compute::<Float32Type>(region, [1.0, f32::NAN], multiply),
            DataType::Float64 => self.compute::<Float64Type>(region, [1.0, f64::NAN], multiply),
            _ => self.compute::<Int64Type>(region, [1, 0], multiply_integers),
        })
    }

    fn inputs(&self) -> Vec<Field> {
        self.sides.iter().map(|side| side.field.clone()).collect()
    }
}
