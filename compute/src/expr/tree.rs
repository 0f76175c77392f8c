//! The tree of an expression.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use serde::{Deserialize, Serialize};

use super::function::Function;
use crate::wire;

/// An expression, which gives a value for each row.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Expr {
    /// The column of this number.
    Column(usize),
    /// A constant, as an array of length 1.
    Literal(#[serde(with = "wire::array")] ArrayRef),
    /// A function of other expressions.
    Call(Function, Vec<Expr>),
}

impl Function {
    /// A call of this function with these arguments.
    pub fn of(self, arguments: impl Into<Vec<Expr>>) -> Expr {
        // A comparison needs no canonical floats, and only the comparison of a bare column can rule out chunks.
        let bare = |argument| match argument {
            Expr::Call(Function::Canonical, mut inner) if inner.len() == 1 => inner.remove(0),
            other => other,
        };
        match self {
            Function::Compare(_) => Expr::Call(self, arguments.into().into_iter().map(bare).collect()),
            _ => Expr::Call(self, arguments.into()),
        }
    }
}

impl Expr {
    /// An Int64 literal.
    pub fn integer(value: i64) -> Expr {
        Expr::Literal(Arc::new(Int64Array::from(vec![value])))
    }

    /// NULL of a type.
    pub fn null(data_type: &DataType) -> Expr {
        Expr::Literal(arrow::array::new_null_array(data_type, 1))
    }

    /// The condition that this expression is not NULL.
    pub fn is_known(self) -> Expr {
        Function::Not.of([Function::IsNull.of([self])])
    }

    /// The number of the column, if the expression is a bare column.
    pub fn as_column(&self) -> Option<usize> {
        if let Expr::Column(column) = self { Some(*column) } else { None }
    }

    pub(crate) fn as_integer(&self) -> Option<i64> {
        let Expr::Literal(value) = self else { return None };
        value.as_primitive_opt::<Int64Type>().filter(|value| value.is_valid(0)).map(|value| value.value(0))
    }

    /// The columns that the expression reads.
    pub fn columns(&self) -> BTreeSet<usize> {
        match self {
            Expr::Column(column) => BTreeSet::from([*column]),
            Expr::Literal(_) => BTreeSet::new(),
            Expr::Call(_, arguments) => arguments.iter().flat_map(Expr::columns).collect(),
        }
    }

    /// Whether the expression calls a function that fails on some values.
    pub fn can_fail(&self) -> bool {
        use Function::{Add, Cast, Divide, Multiply, Negate, Remainder, Subtract};
        let Expr::Call(function, arguments) = self else { return false };
        let is_partial = match function {
            Cast(to) => !to.is_floating(),
            other => matches!(other, Add | Subtract | Multiply | Divide | Remainder | Negate | Function::Custom(_)),
        };
        is_partial || arguments.iter().any(Expr::can_fail)
    }

    /// The number of nodes in the tree.
    pub fn size(&self) -> usize {
        match self {
            Expr::Call(_, arguments) => 1 + arguments.iter().map(Expr::size).sum::<usize>(),
            _ => 1,
        }
    }

    /// A copy with `replacement(column)` in place of each column.
    pub fn substituted(&self, replacement: &impl Fn(usize) -> Expr) -> Expr {
        match self {
            Expr::Column(column) => replacement(*column),
            Expr::Literal(_) => self.clone(),
            Expr::Call(function, arguments) => {
                function.clone().of(Vec::from_iter(arguments.iter().map(|argument| argument.substituted(replacement))))
            }
        }
    }

    /// The same expression for a table that has `count` more columns in front.
    pub fn moved(&self, count: usize) -> Expr {
        self.substituted(&|column| Expr::Column(column + count))
    }

    /// Whether the expression gives what `old` gave, wherever that one did not fail.
    pub(crate) fn extends(&self, old: &Expr) -> bool {
        let (Expr::Call(function, arguments), Expr::Call(old_function, old_arguments)) = (self, old) else {
            return self == old;
        };
        let has_its_function = match (function, old_function) {
            (Function::Pick(own), Function::Pick(other)) => {
                own.len() >= other.len() && *own.slice(0, other.len()) == **other
            }
            _ => function == old_function,
        };
        has_its_function
            && arguments.len() == old_arguments.len()
            && arguments.iter().zip(old_arguments).all(|(own, other)| own.extends(other))
    }

    /// Splits a condition at its ANDs.
    pub(crate) fn conjuncts(&self) -> Vec<&Expr> {
        match self {
            Expr::Call(Function::And, sides) => sides.iter().flat_map(Expr::conjuncts).collect(),
            other => vec![other],
        }
    }
}
