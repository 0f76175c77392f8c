//! `dataset(group)`: coordinates as labels and a column per variable, decoded by the CF conventions.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, TimestampMicrosecondArray};
use arrow::datatypes::{Field, Float32Type, Float64Type, Schema};
use ndlake_core::{CfTime, DType, Kind, Scalar, Selection, Snapshot, Tensor, fail};
use serde_json::Value;

use super::Arguments;
use crate::boxes::Boxes;
use crate::exec::{LakeResult, invalid};
use crate::gather::dim_fields;
use crate::planner::Table;
use crate::zip::{Variable, ZipTable};

/// How stored values become meaningful ones. The default leaves them as they are.
#[derive(Debug, Clone, Default)]
pub(crate) struct Decoding {
    /// Stored values that stand for NULL.
    missing: Vec<Scalar>,
    /// `scale_factor` and `add_offset`.
    packing: Option<(f64, f64)>,
    time: Option<CfTime>,
    /// `_Unsigned`: how to read integers that classic NetCDF could only store as signed.
    unsigned: Option<DType>,
}

fn numbers(value: Option<&Value>) -> Vec<Scalar> {
    match value {
        Some(Value::Array(items)) => items.iter().flat_map(|item| numbers(Some(item))).collect(),
        Some(Value::Number(number)) => {
            number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float)).into_iter().collect()
        }
        Some(Value::String(text)) => text.parse().map(Scalar::Float).into_iter().collect(),
        _ => Vec::new(),
    }
}

impl Decoding {
    fn of(tensor: &Tensor) -> Self {
        let (attributes, dtype) = (&tensor.spec().attributes, tensor.dtype());
        if !matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned) {
            return Decoding::default();
        }
        let [scale, offset] = ["scale_factor", "add_offset"]
            .map(|key| numbers(attributes.get(key)).first().map(|number| number.to_f64()));
        let as_stored = |value| {
            let mut cell = Vec::new();
            dtype.encode(value, &mut cell).ok().map(|()| dtype.decode(&cell))
        };
        Decoding {
            missing: ["_FillValue", "missing_value"]
                .iter()
                .flat_map(|key| numbers(attributes.get(*key)))
                .filter_map(as_stored)
                .collect(),
            packing: scale.or(offset).map(|_| (scale.unwrap_or(1.0), offset.unwrap_or(0.0))),
            time: CfTime::of(attributes),
            unsigned: format!("u{dtype}")
                .parse()
                .ok()
                .filter(|_| attributes.get("_Unsigned").is_some_and(|flag| flag == "true")),
        }
    }

    pub fn apply(&self, stored: DType, cells: Vec<u8>) -> LakeResult<ArrayRef> {
        let missing = |value: f64| {
            self.missing.iter().any(|missing| missing.to_f64() == value || missing.to_f64().is_nan() && value.is_nan())
        };
        let mask: Option<BooleanArray> = (!self.missing.is_empty()).then(|| match stored.kind() {
            Kind::Float => stored.to_f64s(&cells).into_iter().map(missing).collect(),
            _ => stored
                .to_i64s(&cells)
                .into_iter()
                .map(|value| {
                    self.missing
                        .iter()
                        .any(|missing| matches!(missing, Scalar::Int(missing) if *missing as i64 == value))
                })
                .collect(),
        });
        let dtype = self.unsigned.unwrap_or(stored);
        let unpacked = self
            .packing
            .map(|(scale, offset)| dtype.to_f64s(&cells).into_iter().map(move |value| value * scale + offset));
        let values: ArrayRef = match (&self.time, unpacked) {
            (Some(time), unpacked) => {
                let values: Vec<Scalar> = unpacked.map_or_else(
                    || cells.chunks_exact(dtype.size()).map(|cell| dtype.decode(cell)).collect(),
                    |values| values.map(Scalar::Float).collect(),
                );
                Arc::new(
                    values
                        .into_iter()
                        .map(|value| i64::try_from(time.instant(value)?.div_euclid(1000)).ok())
                        .collect::<TimestampMicrosecondArray>(),
                )
            }
            (None, Some(values)) => Arc::new(Float64Array::from_iter_values(values)),
            (None, None) => dtype.to_arrow(cells)?,
        };
        mask.map_or(Ok(values.clone()), |mask| arrow::compute::nullif(&values, &mask).map_err(invalid))
    }
}

pub(super) fn dataset(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Table> {
    let (group, chosen) = (args.next("group").unwrap_or_default(), args.list("variables"));
    let prefix =
        if group.trim_matches('/').is_empty() { String::new() } else { format!("{}/", group.trim_matches('/')) };
    let short = |name: &str| name.strip_prefix(&prefix).filter(|name| !name.contains('/')).map(str::to_owned);
    let members = snapshot
        .tensors_named(|name| short(name).is_some())?
        .into_iter()
        .filter_map(|tensor| Some((short(tensor.name())?, tensor)));
    let (coordinates, mut variables): (Vec<_>, Vec<_>) =
        members.partition(|(name, tensor)| tensor.spec().dims == [name.as_str()]);
    if let Some(name) = chosen.iter().flatten().find(|&name| !variables.iter().any(|variable| variable.0 == *name)) {
        fail!(Invalid, "the group {group:?} has no variable {name:?}");
    }
    variables.retain(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen.contains(name)));
    // The first of the largest variables gives the rows.
    variables
        .sort_by_key(|(_, tensor)| std::cmp::Reverse((tensor.shape().len(), Selection::all(tensor.shape()).volume())));
    let Some((_, leader)) = variables.first().cloned() else { fail!(Invalid, "the group {group:?} has no variables") };
    let (dims, shape) = (leader.spec().dim_names(), leader.shape());
    let mut fields = dim_fields(&dims, &variables.iter().map(|variable| variable.0.as_str()).collect::<Vec<_>>());
    let mut labels = vec![None; dims.len()];
    for (axis, dim) in dims.iter().enumerate() {
        let Some((_, coordinate)) = coordinates.iter().find(|(name, _)| name == dim) else { continue };
        if coordinate.shape() != [shape[axis]] {
            fail!(
                Invalid,
                "the coordinate {dim:?} has shape {:?}, but {:?} has {} steps along it",
                coordinate.shape(),
                leader.name(),
                shape[axis]
            );
        }
        let values = Decoding::of(coordinate)
            .apply(coordinate.dtype(), coordinate.read(&Selection::all(coordinate.shape()))?)?;
        // As the decimals that they were written as, so that a label of 50.1 equals the literal 50.1.
        let values = values.as_primitive_opt::<Float32Type>().map_or(values.clone(), |labels| {
            Arc::new(labels.unary::<_, Float64Type>(|label| label.to_string().parse().unwrap_or(f64::NAN)))
        });
        fields[axis] = Field::new(fields[axis].name(), values.data_type().clone(), true);
        labels[axis] = Some(values);
    }
    let mut columns = Vec::new();
    for (name, tensor) in variables {
        let own = tensor.spec().dim_names();
        let axis =
            |(dim, len): (&String, &u64)| (0..dims.len()).find(|&axis| dims[axis] == *dim && shape[axis] == *len);
        let axes = if own == dims && tensor.shape() == shape {
            Some((0..dims.len()).collect())
        } else {
            own.iter().zip(tensor.shape()).map(axis).collect()
        };
        match axes {
            Some(axes) => {
                let decoding = Decoding::of(&tensor);
                fields.push(Field::new(name, decoding.apply(tensor.dtype(), Vec::new())?.data_type().clone(), true));
                columns.push(Variable { tensor, axes, decoding });
            }
            None if chosen.is_some() => {
                fail!(Invalid, "{name:?} has dimensions that {:?} lacks, so they do not make one table", leader.name())
            }
            None => {}
        }
    }
    Ok(Arc::new(ZipTable {
        schema: Arc::new(Schema::new(fields)),
        labels,
        variables: columns,
        boxes: Boxes::all(shape),
        is_join: false,
    }))
}
