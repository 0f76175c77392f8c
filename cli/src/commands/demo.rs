use std::path::PathBuf;

use ndlake_core::{Array, DType, Error, Lake, Result, Selection, WriteOptions, fail};
use ndlake_datafusion::Session;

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

/// Writes a smooth, noisy field, and then changes 1% of it in each version.
fn evolve(lake: &Lake) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut options = WriteOptions::default();
    (options.chunks, options.dims) = (Some(vec![4, 256, 256]), Some(["t", "y", "x"].map(String::from).to_vec()));
    let smooth = |at: u64| {
        280.0
            + 10.0
                * ((at % 512) as f32 / 97.0 + (at >> 18) as f32 / 20.0).sin()
                * ((at / 512 % 512) as f32 / 131.0).cos()
    };
    let mut field: Vec<f32> = (0..SHAPE.iter().product()).map(|at| smooth(at) + 0.3 * random.f32()).collect();
    for version in 1..=VERSIONS {
        let mut tx = lake.begin()?;
        tx.write(
            "temps",
            &Array::new(DType::Float32, &SHAPE, field.iter().flat_map(|cell| cell.to_le_bytes()).collect::<Vec<_>>())?,
            &options,
        )?;
        tx.commit(&format!("analysis {version}"))?;
        let cells = field.len();
        (0..cells / 100)
            .map(|_| (random.usize(..cells), random.f32() - 0.5))
            .chain([(1, 0.25)])
            .for_each(|(at, change)| field[at] += change);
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
        context.progress("writing", None, || evolve(lake))?;
        let raw = 4 * SHAPE.iter().product::<u64>();
        let usage = lake.usage()?;
        if context.is_json() {
            return context.report(
                &serde_json::json!({"versions": VERSIONS, "logical_bytes": raw * VERSIONS, "usage": usage}),
                String::new,
            );
        }
        line(&format!("Wrote {VERSIONS} versions of a float32 tensor {SHAPE:?}, each with 1% of its cells changed."))?;
        line(&format!(
            "As copies they would take {}. The lake stores them in {}.",
            size(raw * VERSIONS),
            size(usage.data_bytes + usage.metadata_bytes)
        ))?;
        for version in [VERSIONS, 1] {
            let cold = Lake::open(&location)?;
            let cells = print::dense(
                &cold.at(version)?.tensor("temps")?.slice(Selection::parse("0,:2,:4", &SHAPE)?)?,
                None,
                false,
            )?;
            let stats = cold.stats();
            let cost = format!(
                "read {} of {} with {}, and fetched {}",
                stats.chunks_read,
                count(stats.chunks_total, "chunk"),
                count(stats.max_chain, "delta"),
                size(stats.bytes_fetched)
            );
            line(&format!("\n$ ndlake slice LAKE temps '0,:2,:4' --version {version}\n{cells}\n({cost})"))?;
        }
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
        lake.settle();
        line(&if self.dir.is_some() {
            format!("\nGo on with: ndlake log {}", print::safe(&location))
        } else {
            "\nTo keep the lake, give a folder: ndlake demo DIR".to_owned()
        })
    }
}
