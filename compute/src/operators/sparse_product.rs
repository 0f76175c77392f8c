//! Sums of products (einsum) of one sparse operand and others that fit in memory.
//!
//! The sparse operand is the leader. Its fill value is zero, and its other cells are called set. Its stored chunks are
//! read once, and each set cell adds its products to the result. The free letters of the formula are those that the
//! leader lacks.

use std::sync::Arc;

use arrow::array::{ArrayRef, PrimitiveArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float64Type, Int64Type};
use ndlake_array::kernels::vectorised;
use ndlake_array::{c_strides, volume};
use ndlake_core::{Cells, Lake, Region, Result, Selection, fail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::formula::{Formula, Lengths};
use crate::arrays::{converted, filled, numbers};
use crate::context::{Context, budget, threads};
use crate::field::{Field, Held, Operator, Stored, plain_chunks};
use crate::overflow::overflow;

/// The result of a formula with a sparse operand. Preparing the field computes all of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct SparseProduct {
    formula: Formula,
    operands: Vec<Field>,
    /// The index of the leader in `operands`.
    leader_index: usize,
    leader: Stored,
    shape: Vec<u64>,
}

/// A number of which products are summed. Each operation also says whether it overflowed.
trait Term: arrow::datatypes::ArrowNativeType {
    type Type: ArrowPrimitiveType<Native = Self>;
    /// What stands for NULL.
    const MISSING: Self;

    fn times(self, other: Self) -> (Self, bool);

    fn plus(self, other: Self) -> (Self, bool);
}

impl Term for f64 {
    type Type = Float64Type;
    const MISSING: f64 = f64::NAN;

    #[inline(always)]
    fn times(self, other: f64) -> (f64, bool) {
        (self * other, false)
    }

    #[inline(always)]
    fn plus(self, other: f64) -> (f64, bool) {
        (self + other, false)
    }
}

impl Term for i64 {
    type Type = Int64Type;
    const MISSING: i64 = 0;

    #[inline(always)]
    fn times(self, other: i64) -> (i64, bool) {
        self.overflowing_mul(other)
    }

    #[inline(always)]
    fn plus(self, other: i64) -> (i64, bool) {
        self.overflowing_add(other)
    }
}

/// The offsets in a dense array of the cells that go with one set cell of the leader. There is one for each combination
/// of the free letters.
struct Places {
    /// For each axis of the sparse operand, how far one of its steps moves the first place.
    strides: Vec<u64>,
    /// The offset of each place from the first one.
    offsets: Vec<usize>,
    /// Whether `offsets` is 0, 1, 2 and so on.
    are_adjacent: bool,
}

impl Places {
    /// `letters` names the axes of the dense array, and `sparse` those of the leader.
    fn new(letters: &[char], sparse: &[char], lengths: &Lengths) -> Places {
        let strides = c_strides(&Vec::from_iter(letters.iter().map(|letter| lengths[letter])), 1);
        let stride = |letter: &char| {
            letters.iter().zip(&strides).filter(|(other, _)| *other == letter).map(|(_, &stride)| stride as u64).sum()
        };
        let first_stride = |(axis, letter)| if sparse[..axis].contains(letter) { 0 } else { stride(letter) };
        let mut offsets = vec![0];
        for (letter, &len) in lengths.iter().filter(|(letter, _)| !sparse.contains(letter)) {
            let stride: u64 = stride(letter);
            offsets =
                offsets.iter().flat_map(|outer| (0..len).map(move |step| outer + (step * stride) as usize)).collect();
        }
        let are_adjacent = offsets.iter().copied().eq(0..offsets.len());
        Places { strides: sparse.iter().enumerate().map(first_stride).collect(), offsets, are_adjacent }
    }

    /// The first place for the set cell at `point`.
    #[inline(always)]
    fn first(&self, point: &[u64]) -> usize {
        point.iter().zip(&self.strides).map(|(step, stride)| step * stride).sum::<u64>() as usize
    }
}

/// The dense operands and the places of the result.
struct Kernel<T> {
    factors: Vec<(Vec<T>, Places)>,
    result: Places,
    /// Pairs of axes of the sparse operand that have the same letter. A cell counts only if its indices on both agree.
    diagonals: Vec<[usize; 2]>,
}

impl<T: Term> Kernel<T> {
    /// Adds the products of some set cells to `sums`. Returns whether anything overflowed.
    #[inline(always)]
    fn add(&self, cells: &Cells, values: &[T], sums: &mut [T]) -> bool {
        let mut has_overflowed = false;
        let mut update = |target: &mut T, (value, overflows): (T, bool)| {
            *target = value;
            has_overflowed |= overflows;
        };
        let mut terms = vec![T::default(); self.result.offsets.len()];
        for (index, &value) in values.iter().enumerate() {
            let point = cells.point(index);
            if self.diagonals.iter().any(|&[a, b]| point[a] != point[b]) {
                continue;
            }
            terms.fill(value);
            for (factors, places) in &self.factors {
                let factors = &factors[places.first(point)..];
                if places.are_adjacent {
                    terms.iter_mut().zip(factors).for_each(|(term, &factor)| update(term, term.times(factor)));
                } else {
                    terms.iter_mut().zip(&places.offsets).for_each(|(term, &at)| update(term, term.times(factors[at])));
                }
            }
            let sums = &mut sums[self.result.first(point)..];
            if self.result.are_adjacent {
                sums.iter_mut().zip(&terms).for_each(|(sum, &term)| update(sum, sum.plus(term)));
                continue;
            }
            for (&at, &term) in self.result.offsets.iter().zip(&terms) {
                let sum = &mut sums[at];
                update(sum, sum.plus(term));
            }
        }
        has_overflowed
    }
}

impl SparseProduct {
    /// `None` unless an operand is sparse around zero, and the others and the result fit the memory budget.
    pub fn field(formula: &Formula, operands: &[Field], lake: &Lake) -> Result<Option<Field>> {
        let lengths = formula.lengths(operands)?;
        let sparse = operands.iter().enumerate().filter_map(|(number, operand)| {
            Some((number, operand.downcast::<Stored>().filter(|stored| stored.is_sparse_around_zero())?.clone()))
        });
        let Some((leader_index, leader)) = sparse.max_by_key(|(_, stored)| volume(stored.shape())) else {
            return Ok(None);
        };

        let free = lengths.iter().filter(|(letter, _)| !formula.inputs[leader_index].contains(letter));
        let free = free.fold(1u64, |product, (_, &len)| product.saturating_mul(len));
        let shape = formula.output.iter().map(|letter| lengths[letter]).collect();
        let product =
            SparseProduct { formula: formula.clone(), operands: operands.to_vec(), leader_index, leader, shape };
        let fits = product.bytes() <= budget(lake) * 3 / 8 && free <= 1 << 16;
        Ok(fits.then(|| Field::new(product)))
    }

    /// The operands other than the leader, each with its letters.
    fn others(&self) -> impl Iterator<Item = (&Field, &Vec<char>)> {
        let all = self.operands.iter().zip(&self.formula.inputs).enumerate();
        all.filter(|(number, _)| *number != self.leader_index).map(|(_, other)| other)
    }

    /// The memory for the other operands and one copy of the result. More copies, for other threads, are made only if
    /// there is room.
    fn bytes(&self) -> u64 {
        let cells =
            self.others().map(|(field, _)| volume(field.shape())).fold(volume(&self.shape), u64::saturating_add);
        cells.saturating_mul(8)
    }

    fn kernel<T: Term>(&self, context: &Context) -> Result<Kernel<T>> {
        let lengths = self.formula.lengths(&self.operands)?;
        let sparse = &self.formula.inputs[self.leader_index];
        let mut factors = Vec::new();
        for (field, letters) in self.others() {
            let cells = field.prepared(context)?.read(&Selection::all(field.shape()))?;
            factors.push((filled(&numbers::<T::Type>(&cells)?, T::MISSING), Places::new(letters, sparse, &lengths)));
        }
        let pairs = (0..sparse.len()).flat_map(|b| (0..b).map(move |a| [a, b]));
        let diagonals = pairs.filter(|&[a, b]| sparse[a] == sparse[b]).collect();
        Ok(Kernel { factors, result: Places::new(&self.formula.output, sparse, &lengths), diagonals })
    }

    /// Computes the result. The threads add into `copies` copies of it, which are summed at the end.
    fn compute<T: Term>(&self, context: &Context, copies: u64) -> Result<ArrayRef> {
        let kernel = self.kernel::<T>(context)?;
        let len = volume(&self.shape) as usize;
        let all = Vec::from_iter((0..copies).map(|_| Mutex::new(vec![T::default(); len])));
        let sparse = &self.leader;
        let tensor = sparse.tensor();
        let plan =
            if kernel.result.offsets.is_empty() { None } else { Some(tensor.plan(&Selection::all(tensor.shape()))?) };
        for chunks in plan.into_iter().flatten() {
            let chunks = chunks?;
            tensor.read_chunks(&chunks, |index, chunk| {
                let cells = sparse.set_cells(chunk, chunks[index].region());
                let values = numbers::<T::Type>(&sparse.decode(cells.values().to_vec())?)?;
                let mut sums = all.iter().find_map(Mutex::try_lock).unwrap_or_else(|| all[index % all.len()].lock());
                let has_overflowed = vectorised(
                    #[inline(always)]
                    || kernel.add(&cells, values.values(), &mut sums),
                );
                if has_overflowed { overflow("sum of products") } else { Ok(()) }
            })?;
        }

        let mut all = all.into_iter().map(Mutex::into_inner);
        let mut sums = all.next().unwrap_or_default();
        for other in all {
            for (sum, term) in sums.iter_mut().zip(other) {
                let (total, has_overflowed) = sum.plus(term);
                if has_overflowed {
                    return overflow("sum of products");
                }
                *sum = total;
            }
        }
        Ok(Arc::new(PrimitiveArray::<T::Type>::new(sums.into(), None)))
    }
}

impl Operator for SparseProduct {
    fn name(&self) -> String {
        format!("einsum over the set cells of {}", self.leader.name())
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        Formula::result_type(&Vec::from_iter(self.operands.iter().map(|operand| operand.data_type())))
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(&self.shape)
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        context.hold(self.bytes(), "einsum")?;
        let copy_bytes = 8 * Region::whole(&self.shape).volume().max(1);
        let spare = (copy_bytes * (threads() as u64 - 1)).min(budget(self.leader.tensor().lake()) / 8);
        let sums = context.borrowing(spare, |granted| match self.data_type() {
            DataType::Int64 => self.compute::<i64>(context, 1 + granted / copy_bytes),
            _ => self.compute::<f64>(context, 1 + granted / copy_bytes),
        })?;
        Ok(Held::whole(&self.name(), &self.shape, converted(&sums, &self.data_type())?))
    }

    fn read(&self, _: &Selection) -> Result<ArrayRef> {
        fail!(Invalid, "a sparse product is read before it is prepared")
    }

    fn inputs(&self) -> Vec<Field> {
        self.operands.clone()
    }
}
