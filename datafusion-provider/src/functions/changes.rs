//! `history(tensor, selection)` and `diff(tensor, old, new)`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::{DataType, Field, Schema};
use ndlake_core::{At, ChunkInfo, Region, Snapshot, Tensor, fail};

use super::arguments::Arguments;
use crate::boxes::Boxes;
use crate::exec::Provider;
use crate::exec::{LakeResult, Produced, Sink};
use crate::gather::{self, CellColumns, dim_fields, value_field};

pub(super) fn diff(own: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (name, snapshot) = (args.required("tensor")?, own);
    let old = snapshot.lake().at(At::parse(&args.required("old")?))?.tensor(&name)?;
    let new = args
        .next("new")
        .map_or_else(|| Ok(snapshot.clone()), |at| snapshot.lake().at(At::parse(&at)))?
        .tensor(&name)?;
    let (mut fields, dtype) = (dim_fields(&new.spec().dim_names(), &["old", "new"]), new.dtype());
    let rank = fields.len();
    fields.extend(["old", "new"].map(|name| value_field(name, dtype)));
    let description = format!("diff of {name:?} between versions {} and {}", old.version(), new.version());
    let produce = move |sink: &mut Sink| {
        sink.counting(old.lake(), |sink| {
            old.diff(&new, &mut |difference| {
                let mut rows = CellColumns::new((0..rank).map(|axis| sink.wants(axis)));
                difference.old.iter().for_each(|(point, _)| rows.push(point, &[]));
                let values = [difference.old.values(), &difference.new];
                sink.send(rows.len, |column| {
                    column
                        .checked_sub(rank)
                        .map_or_else(|| Ok(rows.take_axis(column)), |side| dtype.to_arrow(values[side].to_vec()))
                })
            })
        })
    };
    Ok(Arc::new(Produced::new(description, Arc::new(Schema::new(fields)), false, produce)))
}

pub(super) fn history(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (name, selection, lake) =
        (args.required("tensor")?, args.next("selection").unwrap_or_default(), snapshot.lake());
    let mut bound = |key| {
        args.next(key)
            .map(|at| At::parse(&at))
            .map(|at| {
                if let At::Version(number) = at { Ok(number) } else { lake.at(at).map(|found| found.version().number) }
            })
            .transpose()
    };
    let (first, last) = (bound("first")?.unwrap_or(1), bound("last")?.unwrap_or(u64::MAX));
    let states: Vec<Tensor> = lake
        .history(&name, snapshot.version().number)?
        .into_iter()
        .filter_map(|(_, tensor)| tensor)
        .filter(|tensor| (first..=last).contains(&tensor.version()))
        .collect();
    let Some(newest) = states.last().cloned() else { fail!(Invalid, "{name:?} did not change in these versions") };
    if let Some(other) =
        states.iter().rfind(|state| state.shape().len() != newest.shape().len() || state.dtype() != newest.dtype())
    {
        fail!(
            Invalid,
            "{name:?} had another rank or dtype at version {}; begin later, with first => {}",
            other.version(),
            other.version() + 1
        );
    }
    let longest = |axis: usize| states.iter().map(|state| state.shape()[axis]).max().unwrap_or(0);
    let boxes = Boxes::parse(&selection, &(0..newest.shape().len()).map(longest).collect::<Vec<_>>())?;
    let mut fields = vec![Field::new("version", DataType::Int64, false)];
    fields.extend(
        dim_fields(&newest.spec().dim_names(), &["version", "value"])
            .into_iter()
            .chain([value_field("value", newest.dtype())]),
    );
    let description = format!("history of {name:?} over {} versions", states.len());
    let produce = move |sink: &mut Sink| {
        states.chunk_by(Tensor::shares_rows_with).try_for_each(|states| send_history(states, &boxes, sink))
    };
    Ok(Arc::new(Produced::new(description, Arc::new(Schema::new(fields)), false, produce)))
}

/// Reads all states of a chunk together, so that each row is fetched, and each state decoded, once.
fn send_history(states: &[Tensor], boxes: &Boxes, sink: &mut Sink) -> LakeResult<()> {
    let (tensor, rank) = (&states[0], states[0].shape().len());
    let mut distinct: BTreeMap<_, (ChunkInfo, Vec<u64>)> = BTreeMap::new();
    for state in states {
        gather::plan(state, &boxes.within(&Region::whole(state.shape())), |chunks| {
            for chunk in chunks {
                let key = (chunk.region().origin.clone(), chunk.region().extent.clone(), chunk.hash().copied());
                distinct.entry(key).or_insert((chunk, Vec::new())).1.push(state.version());
            }
            Ok(())
        })?;
    }
    let (chunks, versions): (Vec<ChunkInfo>, Vec<Vec<u64>>) = distinct.into_values().unzip();
    let selected = |chunk: &ChunkInfo| {
        boxes
            .within(chunk.region())
            .0
            .iter()
            .map(|part| part.volume())
            .fold(0, u64::saturating_add)
            .min(chunk.cell_count())
    };
    let (mut start, mut bytes) = (0, 0);
    for end in 1..=chunks.len() {
        bytes += selected(&chunks[end - 1]) * (8 * rank as u64 + tensor.spec().cell_bytes());
        if bytes < tensor.lake().options().memory_budget as u64 / 8 && end < chunks.len() {
            continue;
        }
        let (batch, empty) = (&chunks[start..end], CellColumns::new((0..rank).map(|axis| sink.wants(1 + axis))));
        let (all, stats) = tensor.map_chunks(batch, |index, chunk| {
            Ok(empty.clone().gather(&chunk, batch[index].region(), tensor.dtype(), boxes))
        })?;
        sink.count_read(stats);
        for (rows, &version) in all
            .iter()
            .zip(&versions[start..])
            .flat_map(|(rows, versions)| versions.iter().map(move |version| (rows, version)))
        {
            let mut rows = rows.clone();
            sink.send(rows.len, |column| match column {
                0 => Ok(Arc::new(Int64Array::from_value(version as i64, rows.len))),
                _ if column <= rank => Ok(rows.take_axis(column - 1)),
                _ => tensor.dtype().to_arrow(std::mem::take(&mut rows.values)),
            })?;
        }
        (start, bytes) = (end, 0);
    }
    Ok(())
}
