//! `ndlake demo`: writes a tensor with many versions, and shows what it costs to store, slice and query.

use std::path::PathBuf;

use ndlake_core::{Array, DType, Error, Lake, Result, Selection, WriteOptions, fail};
use ndlake_datafusion::Session;

use crate::cells::format_dense;
use crate::context::Context;
use crate::print::{self, count, line, size};
use crate::results::Format;

const SHAPE: [u64; 3] = [8, 512, 512];
const VERSIONS: u64 = 20;

#[derive(clap::Args)]
pub struct Args {
    /// A new folder to keep the lake in [default: a temporary one]
    dir: Option<PathBuf>,
}

/// The value of a smooth field at a row-major position in [`SHAPE`].
fn smooth(position: u64) -> f32 {
    let t = (position / (512 * 512)) as f32;
    let y = (position / 512 % 512) as f32;
    let x = (position % 512) as f32;
    280.0 + 10.0 * (x / 97.0 + t / 20.0).sin() * (y / 131.0).cos()
}

/// Writes a smooth field with some noise, and then changes 1% of its cells in each version.
fn write_versions(lake: &Lake) -> Result<()> {
    let mut options = WriteOptions::default();
    options.chunks = Some(vec![4, 256, 256]);
    options.dims = Some(["t", "y", "x"].map(String::from).to_vec());

    let mut random = fastrand::Rng::with_seed(1);
    let mut field: Vec<f32> = (0..SHAPE.iter().product()).map(|at| smooth(at) + 0.3 * random.f32()).collect();
    for version in 1..=VERSIONS {
        let mut tx = lake.begin()?;
        let bytes: Vec<u8> = field.iter().flat_map(|cell| cell.to_le_bytes()).collect();
        tx.write("temps", &Array::new(DType::Float32, &SHAPE, bytes)?, &options)?;
        tx.commit(&format!("analysis {version}"))?;

        let cell_count = field.len();
        for _ in 0..cell_count / 100 {
            let position = random.usize(..cell_count);
            field[position] += random.f32() - 0.5;
        }
        // The tour shows the history of this cell, so it changes in every version.
        field[1] += 0.25;
    }
    Ok(())
}

/// Prints a small slice of one version, and what reading it cost.
fn show_slice(location: &str, version: u64) -> Result<()> {
    // A new handle has empty caches, and counts only this read.
    let lake = Lake::open(location)?;
    let slice = lake.at(version)?.tensor("temps")?.slice(Selection::parse("0,:2,:4", &SHAPE)?)?;
    let cells = format_dense(&slice, None, false)?;

    let stats = lake.stats();
    let cost = format!(
        "read {} of {} with {}, and fetched {}",
        stats.chunks_read,
        count(stats.chunks_total, "chunk"),
        count(stats.max_chain, "delta"),
        size(stats.bytes_fetched)
    );
    line(&format!("\n$ ndlake slice LAKE temps '0,:2,:4' --version {version}\n{cells}\n({cost})"))
}

/// Prints two queries, their results and what they fetched.
fn show_queries(lake: &Lake) -> Result<()> {
    let session = std::sync::Arc::new(Session::new(lake)?);
    for query in [
        "SELECT * FROM history('temps', '0,0,1') ORDER BY version LIMIT 3",
        "SELECT min(value), max(value), avg(value) FROM temps VERSION AS OF 5",
    ] {
        let before = lake.stats().payload_bytes;
        line(&format!("\n$ ndlake sql LAKE \"{query}\""))?;
        super::query::execute(&session, query, Format::Table, None)?;
        line(&format!("(fetched {} of chunks)", size(lake.stats().payload_bytes - before)))?;
    }
    Ok(())
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let temporary = tempfile::tempdir().map_err(|error| Error::io(std::env::temp_dir(), &error))?;
        let location = self.dir.as_deref().unwrap_or(temporary.path()).to_string_lossy();
        let lake = context.open(&location)?;
        if lake.exists() {
            fail!(Invalid, "{location} holds a lake already; give the demo a new folder");
        }

        context.progress("writing", None, || write_versions(lake))?;
        let logical_bytes = 4 * SHAPE.iter().product::<u64>() * VERSIONS;
        let usage = lake.usage()?;
        if context.is_json() {
            let report = serde_json::json!({"versions": VERSIONS, "logical_bytes": logical_bytes, "usage": usage});
            return context.report(&report, String::new);
        }

        line(&format!("Wrote {VERSIONS} versions of a float32 tensor {SHAPE:?}, each with 1% of its cells changed."))?;
        line(&format!(
            "As copies they would take {}. The lake stores them in {}.",
            size(logical_bytes),
            size(usage.data_bytes + usage.metadata_bytes)
        ))?;
        show_slice(&location, VERSIONS)?;
        show_slice(&location, 1)?;
        show_queries(lake)?;

        // Background work must end before the temporary folder is deleted.
        lake.settle();
        if self.dir.is_some() {
            line(&format!("\nGo on with: ndlake log {}", print::safe(&location)))
        } else {
            line("\nTo keep the lake, give a folder: ndlake demo DIR")
        }
    }
}
