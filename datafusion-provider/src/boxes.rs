//! Sets of cells as unions of selections, from filters on dimensions and from selection text.

use std::ops::Range;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use ndlake_core::{Axis, Index, Region, Run, Selection, fail};

use crate::exec::LakeResult;

/// Filters that need more products than this are left to DataFusion.
const MAX_PRODUCTS: usize = 256;
const MAX_RUNS: u64 = 1 << 20;

/// Sorted, disjoint ranges of coordinates.
pub(crate) type Ranges = Vec<Range<u64>>;

fn tidy(mut ranges: Ranges) -> Ranges {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| (next.start <= merged.end).then(|| merged.end = merged.end.max(next.end)).is_some());
    ranges
}

fn complement(ranges: &Ranges) -> Ranges {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    tidy(starts.zip(ranges.iter().map(|range| range.start).chain([u64::MAX])).map(|(start, end)| start..end).collect())
}

pub(crate) fn ranges_of(coordinates: impl Iterator<Item = u64>) -> Ranges {
    tidy(coordinates.map(|at| at..at + 1).collect())
}

/// A filter as an OR of ANDs of conditions on single axes.
#[derive(Debug, Clone)]
pub(crate) struct Condition(Vec<Vec<(usize, Ranges)>>);

impl Condition {
    pub fn on(axis: usize, ranges: Ranges) -> Self {
        Condition(vec![vec![(axis, ranges)]])
    }

    /// An OR of ANDs.
    pub fn any(products: Vec<Vec<(usize, Ranges)>>) -> Self {
        Condition(products)
    }

    fn single(&self) -> Option<&(usize, Ranges)> {
        if let [product] = &self.0[..]
            && let [only] = &product[..]
        {
            Some(only)
        } else {
            None
        }
    }

    fn and(self, other: Condition) -> Option<Self> {
        if let (Some((axis, a)), Some((same, b))) = (self.single(), other.single())
            && axis == same
        {
            return Some(Condition::on(*axis, complement(&tidy([complement(a), complement(b)].concat()))));
        }
        (self.0.len() * other.0.len() <= MAX_PRODUCTS)
            .then(|| Condition(self.0.iter().flat_map(|a| other.0.iter().map(move |b| [&a[..], b].concat())).collect()))
    }

    fn or(self, other: Condition) -> Option<Self> {
        if let (Some((axis, a)), Some((same, b))) = (self.single(), other.single())
            && axis == same
        {
            return Some(Condition::on(*axis, tidy([&a[..], b].concat())));
        }
        Some(Condition([self.0, other.0].concat())).filter(|both| both.0.len() <= MAX_PRODUCTS)
    }

    fn negated_if(self, negated: bool) -> Option<Self> {
        if negated { self.single().map(|(axis, ranges)| Condition::on(*axis, complement(ranges))) } else { Some(self) }
    }

    /// The exact meaning of `filter`, if it only compares dimensions with integers.
    pub fn of(filter: &Expr, axis_of: &dyn Fn(&str) -> Option<usize>) -> Option<Self> {
        let compare = |column: &Expr, op: Operator, value: &Expr| {
            let (Expr::Column(column), Expr::Literal(ScalarValue::Int64(Some(value)), _)) = (column, value) else {
                return None;
            };
            let (at, after) = ((*value).max(0) as u64, (i128::from(*value) + 1).max(0) as u64);
            let range = match op {
                Operator::Eq | Operator::NotEq => at..after,
                Operator::Lt => 0..at,
                Operator::LtEq => 0..after,
                Operator::Gt => after..u64::MAX,
                Operator::GtEq => at..u64::MAX,
                _ => return None,
            };
            Condition::on(axis_of(&column.name)?, tidy(vec![range])).negated_if(op == Operator::NotEq)
        };
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                Condition::of(left, axis_of)?.and(Condition::of(right, axis_of)?)
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                Condition::of(left, axis_of)?.or(Condition::of(right, axis_of)?)
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                compare(left, *op, right).or_else(|| compare(right, op.swap()?, left))
            }
            Expr::Between(between) => compare(&between.expr, Operator::GtEq, &between.low)?
                .and(compare(&between.expr, Operator::LtEq, &between.high)?)?
                .negated_if(between.negated),
            Expr::InList(list) => {
                let each: Vec<(usize, Ranges)> = list
                    .list
                    .iter()
                    .map(|value| compare(&list.expr, Operator::Eq, value)?.single().cloned())
                    .collect::<Option<_>>()?;
                Condition::on(each.first()?.0, tidy(each.into_iter().flat_map(|one| one.1).collect()))
                    .negated_if(list.negated)
            }
            Expr::Not(inner) => Condition::of(inner, axis_of)?.negated_if(true),
            _ => None,
        }
    }
}

/// A union of selections. They may overlap; each takes a coordinate at most once, with positive steps.
#[derive(Debug, Clone)]
pub(crate) struct Boxes(pub Vec<Selection>);

impl Boxes {
    pub fn all(shape: &[u64]) -> Self {
        Boxes(vec![Selection::all(shape)])
    }

    fn of(selections: impl Iterator<Item = Selection>) -> Self {
        Boxes(selections.filter(|selection| !selection.axes().iter().any(Axis::is_empty)).collect())
    }

    /// Terms joined by `|`, each NumPy basic indexing in which an axis may also be a hyperslab,
    /// `start:stride:count:block`.
    pub fn parse(text: &str, shape: &[u64]) -> LakeResult<Self> {
        let term = |term: &str| {
            let parts: Vec<&str> =
                term.trim().trim_start_matches(['(', '[']).trim_end_matches([')', ']']).split_terminator(',').collect();
            let is_hyperslab = |part: &str| part.matches(':').count() == 3;
            let plain: Vec<&str> = parts.iter().map(|&part| if is_hyperslab(part) { ":" } else { part }).collect();
            let indices = Index::parse_all(&plain.join(","))?;
            let ascending = |run: Run| {
                if run.step > 0 { run } else { Run { start: run.at(run.count - 1), count: run.count, step: -run.step } }
            };
            let mut axes: Vec<Axis> = Selection::new(&indices, shape)?
                .axes()
                .iter()
                .map(|axis| Axis::new(axis.runs().map(ascending)))
                .collect();
            for (position, part) in parts.iter().enumerate().filter(|(_, part)| is_hyperslab(part)) {
                let count = |indices: &[Index]| indices.iter().filter(|index| **index != Index::NewAxis).count();
                let axis = if indices[..position].contains(&Index::Ellipsis) {
                    shape.len() - count(&indices[position..])
                } else {
                    count(&indices[..position])
                };
                axes[axis] = hyperslab(part, shape[axis])?;
            }
            Ok(Selection::from_axes(axes))
        };
        Ok(Boxes::of(text.split('|').map(term).collect::<LakeResult<Vec<_>>>()?.into_iter()))
    }

    pub fn restricted(&self, condition: &Condition) -> Self {
        let restrict = |selection: &Selection, product: &Vec<(usize, Ranges)>| {
            let mut axes = selection.axes().to_vec();
            for (axis, ranges) in product {
                // The column of an axis that the tensor lacks is NULL, which passes no comparison.
                let old = axes.get(*axis)?;
                axes[*axis] = Axis::new(ranges.iter().flat_map(|range| old.within(range.clone())).map(|(_, run)| run));
            }
            Some(Selection::from_axes(axes))
        };
        Boxes::of(
            self.0
                .iter()
                .flat_map(|selection| condition.0.iter().filter_map(move |product| restrict(selection, product))),
        )
    }

    /// At least the number of their cells.
    pub fn volume(&self) -> u64 {
        self.0.iter().map(Selection::volume).fold(0, u64::saturating_add)
    }

    /// About the most cells of `tensor` that are listed in them.
    pub fn rows_of(&self, tensor: &ndlake_core::Tensor) -> u64 {
        const CELLS_OF_A_SPARSE_ROW: u64 = 1 << 16;
        let cells = self.volume();
        if tensor.spec().layout.is_sparse() {
            cells.min(tensor.chunk_count().saturating_mul(CELLS_OF_A_SPARSE_ROW))
        } else {
            cells
        }
    }

    pub fn within(&self, region: &Region) -> Self {
        Boxes::of(self.0.iter().map(|selection| selection.within(region)))
    }

    /// The cells in both; `None` unless one of them has no strides.
    pub fn intersection(&self, other: &Boxes) -> Option<Self> {
        let product = |selection: &Selection| {
            let ranges = |axis: &Axis| {
                axis.runs()
                    .map(|run| (run.step == 1).then(|| run.start..run.start + run.count))
                    .collect::<Option<Ranges>>()
            };
            selection
                .axes()
                .iter()
                .enumerate()
                .map(|(index, axis)| Some((index, ranges(axis)?)))
                .collect::<Option<Vec<_>>>()
        };
        let restricted = |a: &Boxes, b: &Boxes| {
            b.0.iter().map(product).collect::<Option<_>>().map(|products| a.restricted(&Condition(products)))
        };
        restricted(self, other).or_else(|| restricted(other, self))
    }
}

fn hyperslab(text: &str, len: u64) -> LakeResult<Axis> {
    let numbers: Option<Vec<u64>> =
        text.split(':').map(|part| part.trim().parse().ok().filter(|&number| number <= i64::MAX as u64)).collect();
    let Some(&[start, stride @ (1..), count @ (1..), block @ (1..)]) = numbers.as_deref() else {
        fail!(Invalid, "cannot read the hyperslab {text:?}; write start:stride:count:block, all but the start positive")
    };
    if count > 1 && block > stride || count.min(block) > MAX_RUNS {
        fail!(
            Invalid,
            "the blocks of the hyperslab {text:?} overlap, or both its count and its block exceed {MAX_RUNS}"
        );
    }
    if (count - 1).saturating_mul(stride).saturating_add(start).saturating_add(block) > len {
        fail!(OutOfRange, "the hyperslab {text:?} is out of range for an axis of length {len}");
    }
    Ok(match count <= MAX_RUNS {
        true => Axis::new((0..count).map(|index| Run { start: start + index * stride, count: block, step: 1 })),
        false => Axis::new((0..block).map(|offset| Run { start: start + offset, count, step: stride as i64 })),
    })
}
