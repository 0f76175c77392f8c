//! `einsum(formula, a, b, ...)`. Dense operands are multiplied two at a time, block by block. With a sparse one
//! it is a join of the stored cells and a sum, which spill to disk if they must.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int64Type};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use faer::{Accum, MatMut, MatRef, Par};
use ndlake_array::lanes::Lane;
use ndlake_array::{c_strides, volume};
use ndlake_core::{Region, Selection, Snapshot, fail, slabs};

use super::arguments::Arguments;
use super::operand::{Operand, converted, room};
use crate::exec::{LakeResult, lake_error, threads};
use crate::grid::fetch::Variable;
use crate::grid::field::{Field, Kept, by_boxes};
use crate::grid::pick::picked;
use crate::grid::table::{Column, GridTable};

type Term = (Arc<dyn Field>, Vec<char>);
type Lengths = BTreeMap<char, u64>;

/// The letters of each operand, and of the result.
fn parse(formula: &str) -> LakeResult<(Vec<Vec<char>>, Vec<char>)> {
    let formula: String = formula.split_whitespace().collect();
    let (inputs, output) =
        formula.split_once("->").map_or((&*formula, None), |(inputs, output)| (inputs, Some(output)));
    let inputs = Vec::from_iter(inputs.split(',').map(|letters| Vec::from_iter(letters.chars())));
    let uses = |letter: &char, among: &[char]| among.iter().filter(|other| *other == letter).count();
    let all = inputs.concat();
    let once = || ('A'..='z').filter(|letter| uses(letter, &all) == 1).collect();
    let output: Vec<char> = output.map_or_else(once, |letters| letters.chars().collect());
    if let Some(other) = all.iter().chain(&output).find(|letter| !letter.is_ascii_alphabetic()) {
        fail!(Invalid, "the formula has {other:?}; write it with a letter for each axis, like 'ij,jk->ik'");
    }
    if let Some(letter) = output.iter().find(|letter| uses(letter, &output) > 1 || !all.contains(letter)) {
        fail!(Invalid, "the result's letter {letter:?} must stand there once, and in some operand");
    }
    Ok((inputs, output))
}

/// Sums of products of one or two operands.
struct Contraction {
    /// Over the axes batch, rows, summed; and batch, summed, columns. Without the second, the first is only summed.
    sides: Vec<Variable>,
    /// The axes of the result that are of the batch, of the rows and of the columns.
    axes: [Vec<usize>; 3],
    summed: Vec<u64>,
    shape: Vec<u64>,
    chunks: Vec<u64>,
    data_type: DataType,
    room: u64,
}

fn multiply<T: faer::traits::RealField + Copy>(out: &mut [T], a: &[T], b: &[T], [m, k, n]: [usize; 3]) {
    let (a, b) = (MatRef::from_row_major_slice(a, m, k), MatRef::from_row_major_slice(b, k, n));
    let out = MatMut::from_row_major_slice_mut(out, m, n);
    faer::linalg::matmul::matmul(out, Accum::Add, a, b, faer::traits::math_utils::one::<T>(), Par::Seq)
}

fn multiply_wholes(out: &mut [i64], a: &[i64], b: &[i64], [_, k, n]: [usize; 3]) {
    for (out, a) in out.chunks_exact_mut(n).zip(a.chunks_exact(k)) {
        for (a, b) in a.iter().zip(b.chunks_exact(n)) {
            out.iter_mut().zip(b).for_each(|(sum, b)| *sum = sum.wrapping_add(a.wrapping_mul(*b)));
        }
    }
}

impl Contraction {
    fn new(terms: &[Term], output: &[char], lengths: &Lengths, data_type: DataType, room: u64) -> Self {
        let has = |side: usize, letter: &char| terms.get(side).is_some_and(|term| term.1.contains(letter));
        let axes = [(true, true), (true, false), (false, true)].map(|sides| {
            Vec::from_iter((0..output.len()).filter(|&axis| (has(0, &output[axis]), has(1, &output[axis])) == sides))
        });
        let mut summed = Vec::new();
        terms.iter().flat_map(|term| &term.1).for_each(|letter| {
            summed.extend((!output.contains(letter) && !summed.contains(letter)).then_some(*letter))
        });
        let [batch, rows, columns] = axes.each_ref().map(|axes| Vec::from_iter(axes.iter().map(|&axis| output[axis])));
        let orders = [[&batch[..], &rows, &summed].concat(), [&batch[..], &summed, &columns].concat()];
        let side = |((field, letters), order): (&Term, &Vec<char>)| {
            Variable::on(field.clone(), letters.iter().filter_map(|letter| order.iter().position(|own| own == letter)))
        };
        let shape = Vec::from_iter(output.iter().map(|letter| lengths[letter]));
        let summed = Vec::from_iter(summed.iter().map(|letter| lengths[letter]));
        // Square blocks read least. A long sum is worth sharing among the cores, however few its results.
        let (mut chunks, shares) = (
            Vec::from_iter(shape.iter().map(|&len| len.max(1))),
            if volume(&summed) > 256 { threads() as u64 } else { 1 },
        );
        while volume(&chunks) > room.min(volume(&shape).div_ceil(shares)).max(1) {
            let weight = |axis: &usize| (chunks[*axis] > 1, axes[0].contains(axis), chunks[*axis]);
            (0..chunks.len())
                .rev()
                .max_by_key(weight)
                .into_iter()
                .for_each(|axis| chunks[axis] = chunks[axis].div_ceil(2));
        }
        Contraction {
            sides: terms.iter().zip(&orders).map(side).collect(),
            axes,
            summed,
            shape,
            chunks,
            data_type,
            room,
        }
    }

    /// `missing` stands for NULL.
    fn compute<T: ArrowPrimitiveType>(
        &self,
        region: &Region,
        [one, missing]: [T::Native; 2],
        multiply: impl Fn(&mut [T::Native], &[T::Native], &[T::Native], [usize; 3]),
    ) -> LakeResult<ArrayRef> {
        let part = |axes: &Vec<usize>| Region {
            origin: axes.iter().map(|&axis| region.origin[axis]).collect(),
            extent: axes.iter().map(|&axis| region.extent[axis]).collect(),
        };
        let ([batch, rows, columns], mut out) =
            (self.axes.each_ref().map(part), vec![T::Native::default(); region.volume() as usize]);
        let (m, n) = (rows.volume() as usize, columns.volume() as usize);
        for summed in slabs(&self.summed, self.room / batch.volume() / m.max(n) as u64) {
            ndlake_core::check_interrupt()?;
            let read = |side: usize, parts: [&Region; 3]| {
                let all = Region {
                    origin: parts.map(|part| &part.origin[..]).concat(),
                    extent: parts.map(|part| &part.extent[..]).concat(),
                };
                let Some(side) = self.sides.get(side) else { return Ok(vec![one; all.volume() as usize].into()) };
                let cells = converted(&side.read(&Selection::of_region(&all))?, &T::DATA_TYPE)?;
                let cells = cells.as_primitive::<T>();
                LakeResult::Ok(if cells.null_count() == 0 {
                    cells.values().clone()
                } else {
                    cells.iter().map(|cell| cell.unwrap_or(missing)).collect()
                })
            };
            let (a, b, k) =
                (read(0, [&batch, &rows, &summed])?, read(1, [&batch, &summed, &columns])?, summed.volume() as usize);
            for ((out, a), b) in out.chunks_exact_mut(m * n).zip(a.chunks_exact(m * k)).zip(b.chunks_exact(k * n)) {
                multiply(out, a, b, [m, k, n]);
            }
        }
        let (order, to) = (self.axes.concat(), c_strides(&region.extent, 1));
        let from = c_strides(&Vec::from_iter(order.iter().map(|&axis| region.extent[axis])), 1);
        let lane = |axis: usize| {
            vec![Lane::along(
                order.iter().position(|&own| own == axis).map_or(0, |at| from[at]),
                to[axis],
                region.extent[axis],
            )]
        };
        picked(
            &(Arc::new(PrimitiveArray::<T>::new(out.into(), None)) as ArrayRef),
            (0..to.len()).map(lane).collect(),
            region.volume() as usize,
        )
    }
}

impl Field for Contraction {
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

    fn prepare(&self) -> LakeResult<()> {
        self.sides.iter().try_for_each(|side| side.field.prepare())
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        by_boxes(self, selection, |region| match self.data_type {
            DataType::Float32 => self.compute::<Float32Type>(region, [1.0, f32::NAN], multiply),
            DataType::Float64 => self.compute::<Float64Type>(region, [1.0, f64::NAN], multiply),
            _ => self.compute::<Int64Type>(region, [1, 0], multiply_wholes),
        })
    }
}

fn is_sparse(operand: &Operand) -> bool {
    operand
        .field
        .tensor()
        .is_some_and(|tensor| tensor.spec().layout.is_sparse() && tensor.spec().fill.iter().all(|&byte| byte == 0))
}

fn by_joins(
    snapshot: &Snapshot,
    operands: &[Operand],
    inputs: &[Vec<char>],
    output: &[char],
    to: DataType,
) -> datafusion::error::Result<LogicalPlan> {
    let (mut joined, mut first, mut product) =
        (None::<LogicalPlanBuilder>, BTreeMap::<char, Expr>::new(), None::<Expr>);
    let mut numbers = Vec::from_iter(0..operands.len());
    numbers.sort_by_key(|&number| !is_sparse(&operands[number]));
    for number in numbers {
        let (operand, name) = (&operands[number], |axis: usize| format!("t{number}_{axis}"));
        let indices = Vec::from_iter((0..operand.dims.len()).map(|axis| (format!("d{axis}"), Column::Index(axis, 0))));
        let table = match operand.tensor.clone().filter(|_| is_sparse(operand)) {
            Some(tensor) => crate::cells::table(tensor),
            None => Arc::new(GridTable::of(snapshot.lake(), &indices, operand.field.clone())),
        };
        let columns = Vec::from_iter(
            table.schema().fields().iter().enumerate().map(|(axis, field)| ident(field.name()).alias(name(axis))),
        );
        let scan = LogicalPlanBuilder::scan(format!("t{number}"), provider_as_source(table), None)?.project(columns)?;
        let mut equal = Vec::new();
        for (axis, letter) in inputs[number].iter().enumerate() {
            equal.extend(first.get(letter).map(|earlier| earlier.clone().eq(ident(name(axis)))));
            first.entry(*letter).or_insert(ident(name(axis)));
        }
        joined = Some(match joined {
            Some(left) => left.join_on(scan.build()?, JoinType::Inner, equal)?,
            None => equal.into_iter().try_fold(scan, LogicalPlanBuilder::filter)?,
        });
        let value = cast(ident(name(indices.len())), if to.is_floating() { DataType::Float64 } else { to.clone() });
        product = Some(product.map_or(value.clone(), |product| product * value));
    }
    let keys = Vec::from_iter(output.iter().map(|letter| first[letter].clone()));
    let sums = joined
        .unwrap_or(LogicalPlanBuilder::empty(false))
        .aggregate(keys.clone(), [sum(product.unwrap_or(lit(1))).alias("total")])?;
    let sums = if output.is_empty() { sums } else { sums.filter(ident("total").not_eq(lit(0)))? };
    let value = datafusion::functions::core::coalesce().call(vec![cast(ident("total"), to.clone()), cast(lit(0), to)]);
    sums.project(
        keys.into_iter().zip(output).map(|(key, letter)| key.alias(letter.to_string())).chain([value.alias("value")]),
    )?
    .build()
}

pub(super) fn einsum(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<LogicalPlan> {
    let ((inputs, output), mut lengths, room) = (parse(&args.required("formula")?)?, Lengths::new(), room(snapshot));
    let operands = inputs.iter().map(|_| Operand::next(snapshot, args, false)).collect::<LakeResult<Vec<_>>>()?;
    for (Operand { field, .. }, letters) in operands.iter().zip(&inputs) {
        if letters.len() != field.shape().len() {
            fail!(Invalid, "{} has {} axes, and {} letters", field.name(), field.shape().len(), letters.len());
        }
        if let Some((letter, len)) =
            letters.iter().zip(field.shape()).find(|(letter, len)| lengths.entry(**letter).or_insert(**len) != *len)
        {
            fail!(Invalid, "the letter {letter:?} stands for axes of the lengths {} and {len}", lengths[letter]);
        }
    }
    let types = Vec::from_iter(operands.iter().map(|operand| operand.field.data_type()));
    let data_type = match () {
        _ if types.iter().all(|own| *own == DataType::Float32) => DataType::Float32,
        _ if types.iter().all(|own| own.is_integer() || *own == DataType::Boolean) => DataType::Int64,
        _ => DataType::Float64,
    };
    if operands.iter().any(is_sparse) {
        return by_joins(snapshot, &operands, &inputs, &output, data_type).map_err(lake_error);
    }
    let mut terms = Vec::from_iter(operands.iter().map(|operand| operand.field.clone()).zip(inputs.iter().cloned()));
    while terms.len() > 2 {
        // The pair with the smallest result goes first.
        let kept = |pair: [usize; 2]| {
            let is_needed = |letter: &char| {
                output.contains(letter)
                    || (0..terms.len()).any(|other| !pair.contains(&other) && terms[other].1.contains(letter))
            };
            Vec::from_iter(
                lengths
                    .keys()
                    .copied()
                    .filter(|letter| pair.iter().any(|&own| terms[own].1.contains(letter)) && is_needed(letter)),
            )
        };
        let pairs = (0..terms.len()).flat_map(|b| (0..b).map(move |a| [a, b]));
        let [a, b] = pairs
            .min_by_key(|&pair| volume(&Vec::from_iter(kept(pair).iter().map(|letter| lengths[letter]))))
            .unwrap_or([0, 1]);
        let (letters, second) = (kept([a, b]), terms.remove(b));
        let field: Arc<dyn Field> =
            Arc::new(Contraction::new(&[terms[a].clone(), second], &letters, &lengths, data_type.clone(), room));
        let all = Region::whole(field.shape());
        terms[a] = (if all.volume() <= room { Kept::of(field, all) } else { field }, letters);
    }
    let dims =
        Vec::from_iter(output.iter().enumerate().map(|(axis, letter)| (letter.to_string(), Column::Index(axis, 0))));
    crate::exec::scan_of(
        "einsum",
        Arc::new(GridTable::of(
            snapshot.lake(),
            &dims,
            Arc::new(Contraction::new(&terms, &output, &lengths, data_type, room)),
        )),
    )
}
