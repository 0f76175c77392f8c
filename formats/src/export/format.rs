//! The format of an export, which the name of its output gives.

use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npy,
    Npz,
    Safetensors,
    Zarr,
    NetCdf4,
    Hdf5,
    Parquet,
    Csv,
    Tsv,
    Tns,
    Mtx,
    Png,
}

impl Format {
    fn of_extension(extension: &str) -> Option<Format> {
        Some(match extension {
            "npy" => Format::Npy,
            "npz" => Format::Npz,
            "safetensors" => Format::Safetensors,
            "zarr" => Format::Zarr,
            "nc" | "nc4" => Format::NetCdf4,
            "h5" | "hdf5" => Format::Hdf5,
            "parquet" => Format::Parquet,
            "csv" => Format::Csv,
            "tsv" => Format::Tsv,
            "tns" => Format::Tns,
            "mtx" => Format::Mtx,
            "png" => Format::Png,
            _ => return None,
        })
    }

    pub fn is_text(self) -> bool {
        matches!(self, Format::Csv | Format::Tsv | Format::Tns | Format::Mtx)
    }

    pub fn holds_many_tensors(self) -> bool {
        matches!(self, Format::Npz | Format::Safetensors | Format::Zarr | Format::NetCdf4 | Format::Hdf5)
    }

    pub fn holds_only_numbers(self) -> bool {
        matches!(self, Format::Tns | Format::Mtx | Format::Png)
    }

    /// Whether a slice comes with its coordinates.
    pub fn is_labelled(self) -> bool {
        matches!(self, Format::Zarr | Format::NetCdf4)
    }

    /// Whether a sparse tensor is written as a list of the cells that are set.
    pub fn lists_cells(self) -> bool {
        self.is_text() || self == Format::Parquet
    }
}

/// What the name of an output asks for.
pub(super) struct OutputKind {
    pub format: Format,
    /// In lower case, and without `.gz`.
    pub extension: String,
    pub is_gzipped: bool,
}

impl OutputKind {
    /// `None` if the name has no known ending. Only the text formats may end in `.gz`.
    pub fn of(path: &Path) -> Option<OutputKind> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let is_gzipped = name.ends_with(".gz");
        let extension = name.trim_end_matches(".gz").rsplit('.').next()?.to_owned();
        let format = Format::of_extension(&extension).filter(|format| format.is_text() || !is_gzipped)?;
        Some(OutputKind { format, extension, is_gzipped })
    }
}
