//! Write, read and slice speeds of the library alone: `cargo run --release -p ndlake-benches`.

use std::time::Instant;

use ndlake_core::{Array, DType, Lake, Result, Selection, WriteOptions};

const SHAPE: [u64; 3] = [256, 1024, 1024];

/// Runs `work` five times, with the number of the run, and returns the median time in seconds.
fn median_seconds(mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for run in 0..5 {
        let start = Instant::now();
        work(run)?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

/// The float32 cells of `280 + 10 sin(x/97 + t/20) cos(y/131 - t/33)`, with noise of standard deviation 0.1.
fn field() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(0);
    let cell = |position: u64| {
        let t = (position / (SHAPE[1] * SHAPE[2])) as f32;
        let y = (position / SHAPE[2] % SHAPE[1]) as f32;
        let x = (position % SHAPE[2]) as f32;
        let noise = 0.2 * (random.f32() + random.f32() + random.f32() - 1.5);
        (280.0 + 10.0 * (x / 97.0 + t / 20.0).sin() * (y / 131.0 - t / 33.0).cos() + noise).to_le_bytes()
    };
    (0..SHAPE.iter().product()).flat_map(cell).collect()
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let cells = field();
    let mut options = WriteOptions::default();
    options.chunks = Some(vec![4, 256, 256]);
    // Each run has its own lake, and opens it anew so that the handle has cached nothing.
    let open = |run: usize| Lake::open(&folder.path().join(run.to_string()).to_string_lossy());

    let write_seconds = median_seconds(|run| {
        let mut tx = open(run)?.begin()?;
        tx.write("field", &Array::new(DType::Float32, &SHAPE, &cells[..])?, &options)?;
        tx.commit("")?;
        Ok(())
    })?;
    let stored_percent = 100.0 * open(0)?.usage()?.data_bytes as f64 / cells.len() as f64;
    println!("write 1 GiB: {write_seconds:.3} s, stored in {stored_percent:.1}%");

    for (label, text) in [("one index", "100"), ("16x64x64 box", "96:112, 300:364, 300:364"), ("everything", "")] {
        let selection = Selection::parse(text, &SHAPE)?;
        let mut out = vec![0; 4 * selection.volume() as usize];
        let seconds = median_seconds(|run| open(run)?.head()?.tensor("field")?.read_into(&selection, &mut out))?;
        if text.is_empty() {
            assert!(out == cells, "the cells differ");
        }
        println!("open and read {label}: {:.2} ms", 1000.0 * seconds);
    }
    Ok(())
}
