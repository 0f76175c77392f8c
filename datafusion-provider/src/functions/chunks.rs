//! `chunks(tensor)`: one row per chunk, with its cells as a list.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema};
use ndlake_core::{Chunk, ChunkInfo, Tensor};

use crate::boxes::Boxes;
use crate::exec::Provider;
use crate::exec::{LakeResult, Produced, Sink, invalid};
use crate::gather;
use crate::system::lists;

const CELLS: usize = 3;
const COORDINATES: usize = 4;

fn list(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> LakeResult<ArrayRef> {
    Ok(Arc::new(
        ListArray::try_new(
            Field::new_list_field(values.data_type().clone(), true).into(),
            OffsetBuffer::from_lengths(lengths),
            values,
            None,
        )
        .map_err(invalid)?,
    ))
}

fn send(tensor: &Tensor, infos: &[ChunkInfo], chunk: Option<Chunk>, sink: &mut Sink) -> LakeResult<()> {
    let (values, coords) = match chunk {
        Some(Chunk::Sparse(cells)) => (cells.values().to_vec(), cells.coords().iter().map(|&at| at as i64).collect()),
        Some(Chunk::Dense(cells)) => (cells, Vec::new()),
        None => Default::default(),
    };
    let (count, mut values, mut coords) = (tensor.dtype().count(&values), Some(values), Some(coords));
    sink.send(infos.len(), |column| match column {
        0 => Ok(lists(infos, |info| Some(&info.region().origin[..]))),
        1 => Ok(lists(infos, |info| Some(&info.region().extent[..]))),
        2 => Ok(Arc::new(infos.iter().map(|info| info.cell_count() as i64).collect::<Int64Array>())),
        CELLS => list(tensor.dtype().to_arrow(values.take().unwrap_or_default())?, [count]),
        _ => list(
            list(Arc::new(Int64Array::from(coords.take().unwrap_or_default())), vec![tensor.shape().len(); count])?,
            [count],
        ),
    })
}

pub(super) fn chunks(tensor: Tensor, boxes: Boxes) -> Provider {
    let indices = DataType::new_list(DataType::Int64, true);
    let mut columns = vec![
        ("origin", indices.clone()),
        ("extent", indices.clone()),
        ("count", DataType::Int64),
        ("cells", DataType::new_list(tensor.dtype().arrow_type(), true)),
    ];
    columns.extend(tensor.spec().layout.is_sparse().then(|| ("coordinates", DataType::new_list(indices, true))));
    let schema =
        Schema::new(columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect::<Vec<_>>());
    let description = format!("chunks of {:?} at version {}", tensor.name(), tensor.version());
    let produce = move |sink: &mut Sink| {
        gather::plan(&tensor, &boxes, |infos| {
            if !sink.wants(CELLS) && !sink.wants(COORDINATES) {
                return send(&tensor, &infos, None, sink);
            }
            for batch in tensor.batches(&infos) {
                let (chunks, stats) = tensor.map_chunks(batch, |_, chunk| Ok(chunk))?;
                sink.count_read(stats);
                batch.chunks(1).zip(chunks).try_for_each(|(info, chunk)| send(&tensor, info, Some(chunk), sink))?;
            }
            Ok(())
        })
    };
    Arc::new(Produced::new(description, Arc::new(schema), false, produce))
}
