//! `cells(pattern)` and `files(pattern)`: the cells of every matching tensor, in one lake or several, or of every matching file.

use std::sync::Arc;

use arrow::array::{Array, AsArray, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use ndlake_core::{At, DType, Error, Glob, Lake, Snapshot, Tensor, fail};

use super::arguments::Arguments;
use crate::boxes::Boxes;
use crate::cells::{CellTable, Member};
use crate::exec::Provider;
use crate::exec::{LakeResult, invalid};
use crate::gather::{dim_fields, value_field};
use crate::system::attributes_of;

const LABELS: [&str; 4] = ["name", "lake", "dtype", "attributes"];

/// `attribute(attributes, key)`: one attribute as text, or NULL.
pub(crate) fn attribute() -> ScalarUDF {
    let find = |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let value = |(json, key): (Option<&str>, Option<&str>)| {
            let value = serde_json::from_str::<serde_json::Value>(json?).ok()?.get(key?)?.clone();
            Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        let values: StringArray =
            arrays[0].as_string_view().iter().zip(arrays[1].as_string_view()).map(value).collect();
        Ok(ColumnarValue::Array(Arc::new(values) as Arc<dyn Array>))
    };
    create_udf("attribute", vec![DataType::Utf8View; 2], DataType::Utf8, Volatility::Immutable, Arc::new(find))
}

pub(super) fn files(lake: &Lake, args: &mut Arguments) -> LakeResult<Provider> {
    let Some(patterns) = args.next_list("pattern") else { fail!(Invalid, "the argument pattern is missing") };
    let variable = args.next("variable").filter(|name| !name.is_empty());
    let (selection, cast) = (args.next("selection").unwrap_or_default(), args.option("cast_to")?);
    let skips = args.option("skip_missing")?.unwrap_or(false);
    Ok(Arc::new(crate::files::table(lake, &patterns, (variable, selection), cast, skips)?))
}

pub(super) fn cells(own: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (pattern, selection) = (args.required("pattern")?, args.next("selection").unwrap_or_default());
    let (is_regex, skips, cast) = (
        args.option("regex")?.unwrap_or(false),
        args.option("skip_missing")?.unwrap_or(false),
        args.option::<DType>("cast_to")?,
    );
    let matches: Box<dyn Fn(&str) -> bool> = match is_regex {
        true => regex::Regex::new(&pattern)
            .map(|regex| Box::new(move |name: &str| regex.is_match(name)))
            .map_err(invalid)?,
        false => Glob::new(&pattern).map(|glob| Box::new(move |name: &str| glob.matches(name)))?,
    };
    let snapshots = match args.list("lakes") {
        Some(locations) => {
            let (at, options) = (args.at(At::default())?, own.lake().options().clone());
            locations.iter().map(|location| Lake::open_with(location, options.clone())?.at(at.clone())).collect()
        }
        None => vec![args.snapshot(own)],
    };
    let mut members = Vec::new();
    for snapshot in snapshots {
        let snapshot = match snapshot {
            Err(Error::NotALake { .. } | Error::UnknownVersion(_) | Error::Expired(_)) if skips => continue,
            snapshot => snapshot?,
        };
        let tensors = snapshot.tensors_named(&matches)?;
        if tensors.is_empty() && !skips {
            fail!(
                Invalid,
                "no tensor in {} matches {pattern:?}; skip_missing => true allows that",
                snapshot.lake().location()
            );
        }
        for tensor in tensors {
            match Boxes::parse(&selection, tensor.shape()) {
                Err(Error::OutOfRange(_)) if skips => {}
                boxes => members.push(Member {
                    boxes: boxes.map_err(|error| error.about(format_args!("tensor {:?}", tensor.name())))?,
                    tensor,
                    labels: Vec::new(),
                }),
            }
        }
    }
    let first = members.first().map(|member| member.tensor.clone());
    let dtype = cast.or(first.as_ref().map(Tensor::dtype)).unwrap_or(DType::Float64);
    if let (Some(first), Some(other), None) =
        (&first, members.iter().find(|member| member.tensor.dtype() != dtype), cast)
    {
        fail!(
            Invalid,
            "{:?} is {dtype} but {:?} is {}; give a common dtype, such as cast_to => 'float64'",
            first.name(),
            other.tensor.name(),
            other.tensor.dtype()
        );
    }
    let rank = members.iter().map(|member| member.tensor.shape().len()).max().unwrap_or(0);
    let shared_names = first
        .map(|first| first.spec().dim_names())
        .filter(|names| members.iter().all(|member| member.tensor.spec().dim_names() == *names));
    let names = shared_names.unwrap_or_else(|| (0..rank).map(|axis| format!("d{axis}")).collect());
    let label = |name: &&str| Field::new(*name, DataType::Utf8View, false);
    let mut fields = vec![label(&LABELS[0])];
    fields.extend(
        dim_fields(&names, &[&LABELS[..], &["value"]].concat()).into_iter().map(|field| field.with_nullable(true)),
    );
    fields.extend([value_field("value", dtype).with_nullable(true)].into_iter().chain(LABELS[1..].iter().map(label)));
    for Member { tensor, labels, .. } in &mut members {
        let [name, rest @ ..] = [
            tensor.name().to_owned(),
            tensor.lake().location().to_owned(),
            tensor.dtype().to_string(),
            attributes_of(tensor),
        ]
        .map(|text| ScalarValue::Utf8View(Some(text)));
        *labels = [name].into_iter().chain(vec![ScalarValue::Null; rank + 1]).chain(rest).collect();
    }
    Ok(Arc::new(CellTable { members, schema: Arc::new(Schema::new(fields)), first_dim: 1, rank, branch: None }))
}
