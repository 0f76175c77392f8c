//! What the writers of all formats share.

use std::io::Write;
use std::path::Path;

use ndlake_core::{DenseSource, Error, Result, Slice, slabs};

/// A writer whose errors name the output.
pub(super) struct Output<'a> {
    pub writer: &'a mut dyn Write,
    pub path: &'a Path,
}

impl Output<'_> {
    pub(super) fn put(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.writer.write_all(bytes.as_ref()).map_err(|error| Error::io(self.path, &error))
    }

    /// All cells in C order.
    pub(super) fn put_dense(&mut self, slice: &Slice) -> Result<()> {
        slabs(slice.shape(), slab_cells(slice)).try_for_each(|slab| self.put(slice.read(&slab)?.into_bytes()?))
    }
}

/// How many cells to read at once: whole chunks where the budget allows, so that each is decoded once.
pub(super) fn slab_cells(slice: &Slice) -> u64 {
    let (tensor, shape) = (slice.tensor(), slice.shape());
    let most = (tensor.lake().options().memory_budget / 2 / tensor.dtype().size()) as u64;
    let height = slice
        .selection()
        .result_axes()
        .first()
        .and_then(|axis| Some(tensor.spec().layout.chunks()?[(*axis)?]))
        .unwrap_or(1);
    let band = shape.iter().skip(1).fold(height, |cells, &len| cells.saturating_mul(len)).max(1);
    if band > most { most } else { band * (most / 8 / band).max(1) }
}

/// A name as a relative path that stays below the output, with `%XX` for what could escape.
pub(super) fn safe_path(name: &str) -> String {
    let escape = |part: &str| {
        let is_reserved = part.starts_with('.') || part.starts_with("__") || part == "zarr.json";
        part.char_indices()
            .map(|(at, c)| {
                if "%\\:".contains(c) || at == 0 && is_reserved { format!("%{:02X}", c as u32) } else { c.to_string() }
            })
            .collect::<String>()
    };
    name.split('/').map(escape).collect::<Vec<_>>().join("/")
}
