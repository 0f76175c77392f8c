//! Translates Spark's expressions into the engine's. It refuses any for which the engine might give another value than
//! Spark, or fail where Spark does not, and Spark then evaluates that one itself.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::compute::DatePart;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use ndlake_compute::{Comparison, Dependence, Expr, Function, Math, Scan, converted};
use ndlake_core::{Error, Result, fail};
use serde::Deserialize;
use serde_json::Value;

use crate::connector::schema::type_of_json;
use crate::types::spark_type;

/// A longer `IN` list of floats or text is hashed. A shorter one can rule out chunks by their statistics.
const MAX_COMPARISONS: usize = 8;

/// An expression of Spark.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Term {
    Column(String),
    /// Spark's internal value as text, so that a time is its microseconds; and its type.
    Literal(Option<String>, Value),
    Cast(Box<Term>, Value),
    /// An operator or a function by the name that Spark gives it. `AND` and `OR` take any number of arguments.
    Call(String, Vec<Term>),
}

pub(super) fn refused<T>() -> Result<T> {
    fail!(Unsupported, "Spark must evaluate this expression itself")
}

fn literals(texts: Vec<Option<&str>>, data_type: &Value) -> Result<ArrayRef> {
    let Some(data_type) = type_of_json(data_type).filter(|own| !own.is_nested() && *own != DataType::Binary) else {
        return refused();
    };
    let texts: ArrayRef = Arc::new(StringArray::from(texts));
    match data_type {
        DataType::Date32 => converted(&converted(&texts, &DataType::Int32)?, &data_type),
        _ if data_type.is_temporal() => converted(&converted(&texts, &DataType::Int64)?, &data_type),
        _ => converted(&texts, &data_type),
    }
}

/// Joins conditions as a balanced tree.
fn joined(function: &Function, conditions: &[Expr]) -> Result<Expr> {
    match conditions {
        [] => literals(vec![Some(if *function == Function::And { "true" } else { "false" })], &"boolean".into())
            .map(Expr::Literal),
        [only] => Ok(only.clone()),
        _ => {
            let (left, right) = conditions.split_at(conditions.len() / 2);
            Ok(function.clone().of([joined(function, left)?, joined(function, right)?]))
        }
    }
}

fn comparison_named(name: &str) -> Option<Comparison> {
    Some(match name {
        "=" => Comparison::Equal,
        "<>" | "!=" => Comparison::Unequal,
        "<" => Comparison::Less,
        "<=" => Comparison::AtMost,
        ">" => Comparison::Greater,
        ">=" => Comparison::AtLeast,
        _ => return None,
    })
}

fn date_part_named(name: &str) -> Option<DatePart> {
    Some(match name {
        "YEAR" => DatePart::Year,
        "QUARTER" => DatePart::Quarter,
        "MONTH" => DatePart::Month,
        "DAY" => DatePart::Day,
        "DAY_OF_YEAR" => DatePart::DayOfYear,
        "HOUR" => DatePart::Hour,
        "MINUTE" => DatePart::Minute,
        _ => return None,
    })
}

/// Whether an expression is a number other than those by which a division can fail.
fn is_safe_divisor(expr: &Expr) -> bool {
    let Expr::Literal(value) = expr else { return false };
    let number =
        converted(value, &DataType::Float64).ok().and_then(|own| own.as_primitive::<Float64Type>().iter().next()?);
    number.is_some_and(|number| number != 0.0 && (number != -1.0 || value.data_type().is_floating()))
}

/// A scan, to which a translation may add columns of labels.
pub(super) struct Translator<'a> {
    pub scan: Scan,
    /// The scan's column for each name that an expression may use.
    pub columns: Vec<(&'a str, usize)>,
}

impl Translator<'_> {
    /// A column in the type that it has in the scan, which may be narrower than in Spark.
    pub fn own_column(&self, name: &str) -> Result<Expr> {
        self.columns.iter().find(|(own, _)| *own == name).map_or_else(refused, |(_, column)| Ok(Expr::Column(*column)))
    }

    /// An expression in the type that it has in Spark.
    pub fn expr(&mut self, term: &Term) -> Result<Expr> {
        let expr = match term {
            Term::Column(name) => {
                let column = self.own_column(name)?;
                let own = self.scan.type_of(&column)?;
                if spark_type(&own) == own { column } else { Function::Cast(spark_type(&own)).of([column]) }
            }
            Term::Literal(text, data_type) => Expr::Literal(literals(vec![text.as_deref()], data_type)?),
            Term::Cast(inner, to) => self.cast(inner, type_of_json(to))?,
            Term::Call(name, terms) if name == "IN" && !terms.is_empty() => self.is_in(&terms[0], &terms[1..])?,
            Term::Call(name, terms) => {
                let arguments = terms.iter().map(|term| self.expr(term)).collect::<Result<Vec<_>>>()?;
                self.call(name, arguments)?
            }
        };
        self.scan.type_of(&expr).map(|_| expr)
    }

    /// The values of an expression that depends on one axis, at all its steps. It refuses one that fails at any.
    fn labels(&self, expr: &Expr) -> Result<(ArrayRef, Dependence)> {
        match self.scan.dependence(expr) {
            axis @ Dependence::Axis(_) => {
                self.scan.values_over(expr, axis).map_or_else(refused, |values| Ok((values, axis)))
            }
            _ => refused(),
        }
    }

    fn cast(&mut self, inner: &Term, to: Option<DataType>) -> Result<Expr> {
        let inner = self.expr(inner)?;
        let from = self.scan.type_of(&inner)?;
        let Some(to) = to else { return refused() };
        let is_wider = from.primitive_width() <= to.primitive_width();
        let cast = Function::Cast(to.clone()).of([inner.clone()]);
        match (&from, &to) {
            _ if from == to => Ok(inner),
            _ if from.is_integer() && (to.is_floating() || to.is_integer() && is_wider) => Ok(cast),
            (DataType::Float32, DataType::Float64) => Ok(cast),
            (DataType::Timestamp(_, None), DataType::Date32) => self.labels(&cast).map(|_| cast),
            _ => refused(),
        }
    }

    fn is_in(&mut self, subject: &Term, list: &[Term]) -> Result<Expr> {
        let subject = self.expr(subject)?;
        let own = self.scan.type_of(&subject)?;
        let mut texts = Vec::new();
        let mut listed_type = None;
        for term in list {
            match term {
                Term::Literal(text, data_type) if type_of_json(data_type).as_ref() == Some(&own) => {
                    texts.extend(text.as_deref().map(Some));
                    listed_type = Some(data_type);
                }
                _ => return refused(),
            }
        }
        let Some(listed_type) = listed_type else { return joined(&Function::Or, &[]) };

        let has_null = texts.len() < list.len();
        let values = literals(texts, listed_type)?;
        let mut conditions = if own.is_integer() {
            let mut numbers = converted(&values, &DataType::Int64)?.as_primitive::<Int64Type>().values().to_vec();
            numbers.sort_unstable();
            vec![Function::Among(numbers).of([subject])]
        } else if values.len() > MAX_COMPARISONS {
            vec![Function::In(values).of([subject])]
        } else {
            let equals =
                |item| Function::Compare(Comparison::Equal).of([subject.clone(), Expr::Literal(values.slice(item, 1))]);
            (0..values.len()).map(equals).collect()
        };
        conditions.extend(has_null.then(|| Expr::null(&DataType::Boolean)));
        joined(&Function::Or, &conditions)
    }

    /// The type of some expressions, which must be the same for all.
    fn common_type<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Result<DataType> {
        let types = exprs.into_iter().map(|expr| self.scan.type_of(expr)).collect::<Result<Vec<_>>>()?;
        match types.split_first() {
            Some((first, others)) if !first.is_nested() && others.iter().all(|other| other == first) => {
                Ok(first.clone())
            }
            _ => refused(),
        }
    }

    /// Arithmetic that cannot fail. Spark raises its own errors for an overflow and for a division by zero.
    fn arithmetic(&self, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
        let own = self.common_type(&arguments)?;
        let function = match (name, &arguments[..]) {
            _ if !own.is_integer() && !own.is_floating() => return refused(),
            ("%", [_, divisor]) if is_safe_divisor(divisor) => return Ok(Function::Remainder.of(arguments)),
            ("/", [_, divisor]) if own == DataType::Float64 && is_safe_divisor(divisor) => Function::Divide,
            ("+", [_, _]) => Function::Add,
            ("-", [_, _]) => Function::Subtract,
            ("*", [_, _]) => Function::Multiply,
            ("-", [_]) => Function::Negate,
            ("ABS", [_]) if own.is_floating() => Function::Math(Math::Abs),
            ("SQRT", [_]) if own == DataType::Float64 => Function::Math(Math::Sqrt),
            _ => return refused(),
        };
        let expr = function.of(arguments);
        if own.is_integer() { self.labels(&expr).map(|_| expr) } else { Ok(expr) }
    }

    fn date_part(&mut self, part: DatePart, time: &Expr) -> Result<Expr> {
        let (times, axis) = self.labels(time)?;
        if !matches!(times.data_type(), DataType::Date32 | DataType::Timestamp(_, None)) {
            return refused();
        }
        let parts = arrow::compute::date_part(&times, part).map_err(Error::invalid)?;
        if parts.null_count() > times.null_count() { refused() } else { self.scan.add_values(&parts, axis) }
    }

    /// `CASE` from pairs of a condition and a value, and perhaps a last value.
    fn case(&self, arguments: &[Expr]) -> Result<Expr> {
        let own = self.common_type(arguments.chunks(2).filter_map(<[Expr]>::last))?;
        let branch = |otherwise: Expr, pair: &[Expr]| match pair {
            [condition, value] => Function::If.of([condition.clone(), value.clone(), otherwise]),
            last => last[0].clone(),
        };
        if arguments.len() > 4 * MAX_COMPARISONS {
            refused()
        } else {
            Ok(arguments.chunks(2).rfold(Expr::null(&own), branch))
        }
    }

    fn call(&mut self, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
        let is_null = |expr: &Expr| Function::IsNull.of([expr.clone()]);
        match (name, &arguments[..]) {
            (_, [_, _]) if let Some(comparison) = comparison_named(name) => {
                self.common_type(&arguments).map(|_| Function::Compare(comparison).of(arguments))
            }
            (_, [time]) if let Some(part) = date_part_named(name) => self.date_part(part, time),
            ("<=>", [left, right]) => {
                let are_equal = self.call("=", arguments.clone())?;
                let both_known =
                    joined(&Function::And, &[left.clone().is_known(), right.clone().is_known(), are_equal])?;
                Ok(Function::Or.of([Function::And.of([is_null(left), is_null(right)]), both_known]))
            }
            ("AND" | "ALWAYS_TRUE", _) => joined(&Function::And, &arguments),
            ("OR" | "ALWAYS_FALSE", _) => joined(&Function::Or, &arguments),
            ("NOT", [_]) => Ok(Function::Not.of(arguments)),
            ("IS_NULL", [only]) => Ok(is_null(only)),
            ("IS_NOT_NULL", [only]) => Ok(only.clone().is_known()),
            ("BOOLEAN_EXPRESSION", [only]) => Ok(only.clone()),
            ("CASE_WHEN", [_, _, ..]) => self.case(&arguments),
            ("COALESCE", [first, second]) => self.case(&[first.clone().is_known(), first.clone(), second.clone()]),
            _ => self.arithmetic(name, arguments),
        }
    }
}
