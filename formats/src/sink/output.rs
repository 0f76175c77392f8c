//! What the writers of tensors share: an output stream, the sizes in which a slice is read, and safe names.
//!
//! A *slab* is a box of a slice that is read and written at once.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;

use ndlake_core::{Attributes, DenseSource, Error, Region, Result, Selection, Slice, fail, slabs};

/// A writer whose errors name the output.
pub(crate) struct Output<'a> {
    pub writer: &'a mut dyn Write,
    pub path: &'a Path,
}

impl Output<'_> {
    pub(crate) fn put(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.writer.write_all(bytes.as_ref()).map_err(|error| Error::io(self.path, &error))
    }

    /// Writes all cells of `slice` in C order.
    pub(crate) fn put_dense(&mut self, slice: &Slice) -> Result<()> {
        for slab in slabs(slice.shape(), slab_cells(slice)) {
            self.put(slice.read(&slab)?.into_bytes()?)?;
        }
        Ok(())
    }
}

/// How many cells to read at once: whole chunks where the budget allows, so that each is decoded once.
pub(crate) fn slab_cells(slice: &Slice) -> u64 {
    let tensor = slice.tensor();
    let shape = slice.shape();
    let most = (tensor.lake().options().memory_budget / 2) as u64 / tensor.spec().cell_bytes();
    let height = slice
        .selection()
        .result_axes()
        .first()
        .and_then(|axis| Some(tensor.spec().layout.chunks()?[(*axis)?]))
        .unwrap_or(1);
    // A band is the cells of one chunk along the first axis, and of all along the others.
    let band = shape.iter().skip(1).fold(height, |cells, &len| cells.saturating_mul(len)).max(1);
    if band > most { most } else { band * (most / 8 / band).max(1) }
}

/// A name for each axis of the slice `name`, since xarray and NetCDF need one. They take equal names for one dimension,
/// so an unnamed axis is called after the slice.
pub(crate) fn dimension_names(name: &str, slice: &Slice) -> Vec<String> {
    let short = name.rsplit('/').next().unwrap_or(name);
    let dims = &slice.tensor().spec().dims;
    let dim = |(position, axis): (usize, &Option<usize>)| {
        axis.and_then(|axis| dims.get(axis).cloned()).unwrap_or_else(|| format!("{short}_d{position}"))
    };
    slice.selection().result_axes().iter().enumerate().map(dim).collect()
}

/// The chunk shape to export with: that of the tensor, cut to the slice. A sparse tensor gets chunks of a good size.
pub(crate) fn chunk_shape(slice: &Slice) -> Vec<u64> {
    let layout = &slice.tensor().spec().layout;
    let axes = slice.selection().result_axes();
    let lengths: Vec<u64> = slice.shape().iter().map(|&len| len.max(1)).collect();
    match layout.chunks().filter(|_| !layout.is_sparse()) {
        Some(chunks) => {
            axes.iter().zip(&lengths).map(|(axis, &len)| axis.map_or(1, |axis| chunks[axis].min(len))).collect()
        }
        None => slabs(&lengths, 1 << 18).next().unwrap_or_default().extent,
    }
}

/// Boxes of whole `chunks` that cover a slice whose cells take `cell_bytes` each.
pub(crate) fn chunk_slabs<'a>(
    slice: &'a Slice,
    chunks: &[u64],
    cell_bytes: u64,
) -> impl Iterator<Item = Region> + use<'a> {
    let cells = (32 << 20) / cell_bytes.max(slice.tensor().spec().cell_bytes());
    Selection::all(slice.shape())
        .slabs(chunks, cells)
        .map(|slab| Region::of_chunk(&slab.origin, &slab.extent, slice.shape()))
}

/// The attributes of each group to write: the groups around the slices, and those of `groups` that are not at or below
/// a slice's name. A slice that has the name of a group around another is refused, and the error names `format`.
pub(crate) fn nodes<'a>(
    slices: &'a [(String, Slice)],
    groups: &'a [(String, Attributes)],
    format: &str,
) -> Result<BTreeMap<&'a str, Attributes>> {
    let parents = slices.iter().flat_map(|(name, _)| {
        name.match_indices('/').map(|(end, _)| &name[..end]).chain((!name.is_empty()).then_some(""))
    });
    let mut nodes: BTreeMap<&str, Attributes> = parents.map(|group| (group, Attributes::new())).collect();
    if let Some((name, _)) = slices.iter().find(|(name, _)| nodes.contains_key(name.as_str())) {
        fail!(Invalid, "{name:?} is both a tensor and a group, which {format} does not allow; rename one of them");
    }

    let names = HashSet::<&str>::from_iter(slices.iter().map(|(name, _)| name.as_str()));
    for (group, attributes) in groups {
        let mut around = Vec::from_iter(group.match_indices('/').map(|(end, _)| &group[..end]));
        around.push(group);
        if !nodes.is_empty() && !around.iter().any(|group| names.contains(group)) {
            for group in around {
                nodes.entry(group).or_default();
            }
            nodes.insert(group, attributes.clone());
        }
    }
    Ok(nodes)
}

/// A name as a relative path that stays below the output, with `%XX` for what could escape.
pub(crate) fn safe_path(name: &str) -> String {
    let is_drive = |part: &str| part.len() == 2 && part.ends_with(':');
    escaped(name, "\\", |part| part == "." || part == ".." || is_drive(part))
}

/// Like [`safe_path`] for a node of a Zarr store, which must also avoid the store's own files and the reserved prefix
/// `__`.
pub(crate) fn zarr_path(name: &str) -> String {
    escaped(name, "%\\:", |part| part.starts_with('.') || part.starts_with("__") || part == "zarr.json")
}

/// `name` with `%XX` for each of `characters`, and for the first character of each part that `is_reserved`.
fn escaped(name: &str, characters: &str, is_reserved: impl Fn(&str) -> bool) -> String {
    let escape = |part: &str| {
        let mut spelled = String::new();
        for (at, character) in part.char_indices() {
            if characters.contains(character) || at == 0 && is_reserved(part) {
                spelled.push_str(&format!("%{:02X}", character as u32));
            } else {
                spelled.push(character);
            }
        }
        spelled
    };
    name.split('/').map(escape).collect::<Vec<_>>().join("/")
}
