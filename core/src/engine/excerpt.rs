//! What a worker needs to read some chunks of a tensor without any metadata row: the tensor's outline, the chunks'
//! entries in its map, and their data rows.

use std::collections::HashMap;
use std::sync::Arc;

use ndlake_array::{DType, Kind, Result, Selection, fail};
use serde::{Deserialize, Serialize};

use crate::columnar::column::from_batch;
use crate::delta::engine::{Select, any_of};
use crate::handle::Lake;
use crate::history::chunk_map::Offset;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::ids::VersionNumber;
use crate::history::tree::{self, Node};
use crate::read::chunk_info::ChunkInfo;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;
use crate::rows::given::{check_not_linked, header_columns, rows_condition};
use crate::rows::locate::missing_row;
use crate::rows::row::RowHeader;

/// A chunk's entry in its tensor's map.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listed(ChunkEntry);

impl Listed {
    /// The entry of a chunk; `None` if it has no row.
    pub fn of(chunk: &ChunkInfo) -> Option<Listed> {
        chunk.entry.clone().map(Listed)
    }

    /// The key by which the map is sorted.
    pub fn key(&self) -> &[u64] {
        &self.0.origin
    }
}

/// A tensor at one version, without its chunk map.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Outline {
    version: VersionNumber,
    entry: TensorEntry,
}

impl Outline {
    /// The outline of a tensor.
    pub fn of(tensor: &Tensor) -> Outline {
        let entry = TensorEntry { map: Node::default(), ..(*tensor.entry).clone() };
        Outline { version: VersionNumber(tensor.version()), entry }
    }

    /// The tensor's full name.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// The column `tensor_id` of the tensor's rows. It changes with the dtype, fill value, layout, grid or codec.
    pub fn tensor_id(&self) -> i64 {
        self.entry.tensor_id.0
    }

    /// By how much the keys of the chunk map exceed the origins of the chunks; empty if they do not.
    pub fn offset(&self) -> Vec<u64> {
        self.entry.offset()
    }

    /// The same tensor, except that cells of dates or durations are read as their integer ticks.
    pub fn with_ticks(mut self) -> Outline {
        if self.entry.dtype.parse::<DType>().is_ok_and(|dtype| dtype.kind() == Kind::Time) {
            self.entry.dtype = DType::Int64.to_string();
        }
        self
    }

    /// The tensor as it would be if it had only `chunks`, which are in storage order. Their rows are in `lake`.
    pub fn with_chunks(&self, lake: &Lake, chunks: Vec<Listed>) -> Result<Tensor> {
        let offset = Offset(self.entry.offset());
        let map = Node { entries: chunks.into_iter().map(|chunk| offset.stored(chunk.0)).collect(), pages: Vec::new() };
        Tensor::new(lake, self.version, TensorEntry { map, ..self.entry.clone() })
    }
}

/// The `write_id` and `ordinal` of each row and page that the root of a tensor's map names. Every change to a cell
/// changes this list.
pub fn root_keys(tensor: &Tensor) -> Vec<(i64, i64)> {
    let map = &tensor.entry.map;
    let rows = map.entries.iter().map(|entry| (entry.row.write_id, entry.row.ordinal));
    rows.chain(map.pages.iter().map(|child| (child.page.write_id, child.page.ordinal))).collect()
}

/// How many levels of pages lie below the root of a tree, along its first branch.
fn depth_of<T: tree::Item>(root: &Node<T>, pages: &dyn tree::Pages<T>) -> Result<usize> {
    let mut depth = 0;
    let mut next = root.pages.first().map(|child| child.page);
    while next.is_some() {
        depth += 1;
        tree::check_depth(depth)?;
        next = tree::load_one(pages, next)?.pages.first().map(|child| child.page);
    }
    Ok(depth)
}

/// The levels of pages below the root of a tensor's catalog, and below that of its chunk map.
pub fn depths(tensor: &Tensor) -> Result<(usize, usize)> {
    let table = &*tensor.lake.table;
    tensor.check_kept()?;
    let snapshot = Snapshot::at(&tensor.lake, &tensor.version().into())?;
    Ok((depth_of(&snapshot.catalog, table)?, depth_of(&tensor.entry.map, table)?))
}

/// A stored chunk, and the `write_id` and `ordinal` of each row of its chain.
pub type Chained = (ChunkInfo, Vec<(i64, i64)>);

/// The stored chunks that a read touches, and the data rows that it takes to decode them.
pub struct RowsNeeded {
    /// For each tensor, its chunks in storage order.
    pub chunks: Vec<Vec<Chained>>,
    /// SQL that holds for those rows, and by which an engine can skip the files of others.
    pub condition: String,
}

/// The condition for the rows that `rows_of` gives for each chunk of the tensors.
fn condition_for(tensors: &[(&Tensor, Vec<ChunkInfo>)], rows_of: impl Fn(RowId) -> Vec<RowId>) -> String {
    let of_tensor = |(tensor, chunks): &(&Tensor, Vec<ChunkInfo>)| {
        let entries = || chunks.iter().flat_map(|chunk| &chunk.entry);
        let slots = Vec::from_iter(entries().map(|entry| entry.slot(&tensor.spec)));
        let is_whole = slots.len() as u64 == tensor.chunk_count();
        let rows = entries().flat_map(|entry| rows_of(entry.row));
        rows_condition(tensor.entry.tensor_id, &tensor.spec, (!is_whole).then_some(&slots), rows)
    };
    any_of(&Vec::from_iter(tensors.iter().filter(|(_, chunks)| !chunks.is_empty()).map(of_tensor)))
}

/// Finds the rows for some selections of a lake that an engine reads. It reads their headers, but no payload, and fails
/// if a chunk is linked or has lost its row.
pub fn rows_needed(lake: &Lake, selections: &[(&Tensor, Selection)]) -> Result<RowsNeeded> {
    let table = &*lake.table;
    let Some(through) = &table.through else { fail!(Invalid, "no engine reads this lake") };

    // One query brings the top pages of all maps.
    let mut top_pages = Vec::new();
    for (tensor, selection) in selections {
        tensor.check_kept()?;
        let offset = tensor.offset();
        let top = tensor.entry.map.pages.iter();
        let touched = top.filter(|child| offset.passes(child.region(), |region| selection.touches(region)));
        top_pages.extend(touched.map(|child| child.page));
    }
    tree::load::<ChunkEntry>(table, &top_pages)?;

    let mut tensors = Vec::new();
    for (tensor, selection) in selections {
        tensors.push((*tensor, tensor.stored_chunks(selection)?));
    }
    let mut headers = HashMap::<RowId, Arc<RowHeader>>::new();
    if tensors.iter().any(|(_, chunks)| !chunks.is_empty()) {
        let own_rows = Select::new(header_columns(), condition_for(&tensors, |row| vec![row]));
        for batch in through.engine.select(&own_rows)? {
            headers.extend(from_batch::<Arc<RowHeader>>(batch)?.into_iter().map(|header| (header.id(), header)));
        }
    }

    let chain_of = |row: RowId| headers.get(&row).map_or(Vec::new(), |own| [&own.chain[..], &[row]].concat());
    let condition = condition_for(&tensors, chain_of);
    let mut chunks = Vec::new();
    for (tensor, infos) in tensors {
        let mut with_rows = Vec::new();
        for info in infos {
            let row = info.entry.as_ref().map(|entry| entry.row).unwrap_or_default();
            let checked = match headers.get(&row) {
                Some(header) => check_not_linked(header),
                None => missing_row().map_err(|error| error.about(format_args!("chunk {}", info.region()))),
            };
            tensor.in_context(checked)?;
            with_rows.push((info, chain_of(row).iter().map(|row| (row.write_id, row.ordinal)).collect()));
        }
        chunks.push(with_rows);
    }
    Ok(RowsNeeded { chunks, condition })
}
