//! Write, read and slice speeds of the library alone: `cargo run --release -p ndlake-benches`.

use std::time::Instant;

use ndlake_core::{Array, DType, Lake, Result, Selection, WriteOptions};

const SHAPE: [u64; 3] = [256, 1024, 1024];

/// The median of five runs, in seconds.
fn median(mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let timed = |run| {
        let start = Instant::now();
        work(run).map(|()| start.elapsed().as_secs_f64())
    };
    let mut times = (0..5).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

/// `280 + 10 sin(x/97 + t/20) cos(y/131 - t/33)`, with noise of deviation 0.1.
fn field() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(0);
    let cell = |at: u64| {
        let [t, y, x] = [at >> 20, at >> 10 & 1023, at & 1023].map(|index| index as f32);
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
    let open = |run: usize| Lake::open(&folder.path().join(run.to_string()).to_string_lossy());
    let write = median(|run| {
        let mut tx = open(run)?.begin()?;
        tx.write("field", &Array::new(DType::Float32, &SHAPE, &cells[..])?, &options)?;
        tx.commit("").map(drop)
    })?;
    println!(
        "write 1 GiB: {write:.3} s, stored in {:.1}%",
        100.0 * open(0)?.usage()?.data_bytes as f64 / cells.len() as f64
    );
    for (label, text) in [("one index", "100"), ("16x64x64 box", "96:112, 300:364, 300:364"), ("everything", "")] {
        let selection = Selection::parse(text, &SHAPE)?;
        let mut out = vec![0; 4 * selection.volume() as usize];
        let time = median(|run| open(run)?.head()?.tensor("field")?.read_into(&selection, &mut out))?;
        assert!(!text.is_empty() || out == cells, "the cells differ");
        println!("open and read {label}: {:.2} ms", 1000.0 * time);
    }
    Ok(())
}
