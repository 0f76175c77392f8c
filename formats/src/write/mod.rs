//! Exports. The output's name gives the format, and it appears whole or not at all.

mod binary;
mod cells;
mod colour_bar;
mod hdf5;
mod hdf5_cells;
mod hdf5_dataset;
mod labelled;
mod model;
mod netcdf;
mod output;
mod png;
mod selected;
mod staging;
mod text;
mod zarr;

use std::io::{BufWriter, Write};
use std::path::Path;

use ndlake_core::{Attributes, DenseSource, Error, Result, Slice, fail};
use output::Output;
pub use selected::Selected;
pub use staging::Staging;

/// The endings of the formats that hold many tensors.
const CONTAINERS: [&str; 7] = ["npz", "safetensors", "zarr", "nc", "nc4", "h5", "hdf5"];

/// Refuses at once what cannot fit on the disk.
fn check_dense(slices: &[&Slice], staging: &Staging) -> Result<()> {
    let bytes = slices.iter().fold(0u64, |sum, slice| {
        sum.saturating_add(slice.selection().volume().saturating_mul(slice.dtype().size() as u64))
    });
    match staging.free_bytes() {
        free if bytes > free => fail!(
            Limit,
            "as dense cells the output takes {bytes} bytes, and the disk has {free} free; select less, or write sparse cells to .tns, .mtx, .npz or .parquet"
        ),
        _ => Ok(()),
    }
}

/// Writes named slices, and the attributes of their groups where the format has a place for them.
///
/// `.npz`, `.safetensors`, `.zarr`, `.nc` and `.h5` take any number of slices. `.npy`, `.parquet`, `.csv`, `.tsv`,
/// `.tns`, `.mtx` and `.png` take one, and the text formats may end in `.gz`. A model that was imported from a folder
/// becomes a folder again under any other name. In `.zarr` and `.nc`, a slice comes with its coordinates.
pub fn export(slices: &[(String, Slice)], groups: &[(String, Attributes)], path: &Path) -> Result<()> {
    if let Some(target) = path.to_str().map_or(Ok(Some(path.to_owned())), ndlake_core::local_path)? {
        let mut lakes = Vec::from_iter(slices.iter().map(|(_, slice)| slice.tensor().lake()));
        lakes.dedup_by(|a, b| a.location() == b.location());
        lakes.iter().try_for_each(|lake| lake.check_not_linked_to(&target))?;
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let format = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
    let is_zipped = name.ends_with(".gz");
    let is_text = ["csv", "tsv", "tns", "mtx"].contains(&format);
    let (files, weights): (Vec<_>, Vec<_>) =
        slices.iter().cloned().partition(|(_, slice)| crate::model::is_file(&slice.tensor().spec().attributes));
    let slices = if weights.is_empty() { slices } else { &weights };
    if !(is_text || !is_zipped && (CONTAINERS.contains(&format) || ["npy", "parquet", "png"].contains(&format))) {
        let is_model = !files.is_empty() || groups.iter().any(|(_, own)| own.contains_key(crate::model::WEIGHTS_NOTE));
        if is_model && !weights.is_empty() {
            let staging = Staging::new(path)?;
            check_dense(&Vec::from_iter(weights.iter().map(|own| &own.1)), &staging)?;
            return model::write(&weights, &files, groups, staging.path()).and_then(|()| staging.publish());
        }
        fail!(
            Invalid,
            "cannot tell a format from {path:?}; end it in .npy, .npz, .safetensors, .zarr, .nc, .h5, .parquet, .csv, .tsv, .tns, .mtx or .png. Only a model that was imported from a folder becomes one"
        );
    }
    let labelled = ["zarr", "nc", "nc4"].contains(&format).then(|| labelled::with_companions(slices)).transpose()?;
    let own_group = match (slices, groups, &labelled) {
        ([(name, only)], [], Some(_)) => Some(labelled::group_of(name, only)?),
        _ => None,
    };
    let groups = own_group.as_ref().map_or(groups, std::slice::from_ref);
    let slices = labelled.as_deref().unwrap_or(slices);
    let all: Vec<&Slice> = slices.iter().map(|(_, slice)| slice).collect();
    let only = match all[..] {
        [only] => only,
        [first, ..] if CONTAINERS.contains(&format) => first,
        _ => fail!(
            Invalid,
            "a .{format} file holds one tensor, and {} were selected; name one, or write .safetensors, .npz or .zarr",
            all.len()
        ),
    };
    if only.dtype().is_text() && ["tns", "mtx", "png"].contains(&format) {
        fail!(
            Invalid,
            "a .{format} file holds numbers, and {:?} is text; write .csv or .parquet instead",
            only.tensor().name()
        );
    }
    let staging = Staging::new(path)?;
    let is_scipy = format == "npz" && all.len() == 1 && cells::has_implicit_zeros(only) && !only.shape().is_empty();
    if !(is_scipy || (is_text || format == "parquet") && cells::has_implicit_zeros(only)) {
        check_dense(&all, &staging)?;
    }
    if format == "zarr" {
        return zarr::write(slices, groups, staging.path()).and_then(|()| staging.publish());
    }
    if format.starts_with('h') || format.starts_with("nc") {
        return hdf5::write(slices, groups, staging.path(), format.starts_with("nc")).and_then(|()| staging.publish());
    }
    let failed = |error| Error::io(path, &error);
    let mut file = BufWriter::new(std::fs::File::create(staging.path()).map_err(failed)?);
    let write_stream = |writer: &mut dyn Write| {
        let out = &mut Output { writer, path };
        match format {
            "npy" => binary::npy(only, out),
            "safetensors" => binary::safetensors(slices, groups, out),
            "png" => png::heat_map(only, out),
            "tns" => cells::tns(only, out),
            "mtx" => cells::mtx(only, out),
            _ => cells::table(only, if format == "csv" { "," } else { "\t" }, out),
        }
    };
    match format {
        "npz" => binary::npz(slices, is_scipy, &mut file, path)?,
        "parquet" => cells::parquet(only, &mut file, path)?,
        _ if is_zipped => {
            let mut zipped = BufWriter::new(flate2::write::GzEncoder::new(&mut file, flate2::Compression::fast()));
            write_stream(&mut zipped)?;
            zipped
                .into_inner()
                .map_err(|error| error.into_error())
                .and_then(|encoder| encoder.finish())
                .map_err(failed)?;
        }
        _ => write_stream(&mut file)?,
    }
    file.flush().map_err(failed).and_then(|()| staging.publish())
}
