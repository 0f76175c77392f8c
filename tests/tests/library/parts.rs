//! The parts of a scan go as bytes to other processes, and their partial aggregates are combined here.

use std::path::{Path, PathBuf};
use std::process::Command;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type};
use ndlake_compute::{Aggregate, Boxes, Call, Comparison, Context, Dense, Expr, Function, Part, Scan, Stored};
use ndlake_compute::{batch_from_bytes, batch_to_bytes, converted};
use ndlake_core::{Lake, LayoutChoice, WriteOptions};
use ndlake_tests::*;

const LAKE: &str = "NDLAKE_TEST_PART_LAKE";
const PART: &str = "NDLAKE_TEST_PART";
const ROWS: u64 = 60;
const COLUMNS: u64 = 7;

/// What a child process does: it has only the lake's location and the bytes of one part.
fn work(location: &str, file: &Path) {
    let part = Part::from_bytes(&Lake::open(location).unwrap(), &std::fs::read(file).unwrap()).unwrap();
    let mut count = 0;
    let mut keep = |batch: RecordBatch| {
        count += 1;
        std::fs::write(file.with_extension(count.to_string()), batch_to_bytes(&batch)?).unwrap();
        Ok(())
    };
    part.run(&Context::default(), &mut keep).unwrap();
}

/// The finished aggregates as rows of numbers, sorted by their key.
fn in_other_processes(lake: &Lake, scan: &Scan, least_parts: usize) -> Vec<Vec<f64>> {
    let folder = tempfile::tempdir().unwrap();
    let parts = scan.parts(4).unwrap();
    assert!(parts.len() >= least_parts, "{scan}");
    let start = |(number, part): (usize, &Part)| {
        let file = folder.path().join(format!("part{number}"));
        std::fs::write(&file, part.to_bytes().unwrap()).unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "parts::partial_aggregates_from_other_processes_give_the_whole"]);
        child.env(LAKE, lake.location()).env(PART, file).output().unwrap()
    };
    assert!(parts.iter().enumerate().map(start).all(|ended| ended.status.success()));

    let mut groups = scan.groups().unwrap();
    let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension().is_some()) {
        groups.merge(&batch_from_bytes(&std::fs::read(file).unwrap()).unwrap()).unwrap();
    }
    let doubles =
        |column: &ArrayRef| converted(column, &DataType::Float64).unwrap().as_primitive::<Float64Type>().clone();
    let columns = Vec::from_iter(groups.finish().unwrap().iter().map(doubles));
    let mut rows =
        Vec::from_iter((0..columns[0].len()).map(|row| Vec::from_iter(columns.iter().map(|column| column.value(row)))));
    rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
    rows
}

/// The count, mean, variance and maximum of each column, over the rows from 10 on.
fn statistics(cells: Scan) -> Scan {
    let functions = [Aggregate::Count, Aggregate::Mean, Aggregate::Variance { is_sample: false }, Aggregate::Max];
    let later = Function::Compare(Comparison::AtLeast).of([Expr::Column(0), Expr::integer(10)]);
    cells
        .filter(&later)
        .unwrap()
        .partial(&[Expr::Column(1)], &functions.map(|function| Call::new(function, [Expr::Column(2)])))
        .unwrap()
}

fn expected(value: impl Fn(u64, u64) -> Option<f64>) -> Vec<Vec<f64>> {
    let of_column = |column: u64| {
        let values = Vec::from_iter((10..ROWS).filter_map(|row| value(row, column)));
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        vec![column as f64, count, mean, variance, values.into_iter().fold(f64::MIN, f64::max)]
    };
    (0..COLUMNS).map(of_column).collect()
}

#[test]
fn partial_aggregates_from_other_processes_give_the_whole() {
    if let (Ok(location), Some(file)) = (std::env::var(LAKE), std::env::var_os(PART)) {
        return work(&location, &PathBuf::from(file));
    }
    let cell = |row: u64, column: u64| ((row * 31 + column * 17) % 11) as f64;
    let cells = floats(&[ROWS, COLUMNS], (0..ROWS * COLUMNS).map(|at| cell(at / COLUMNS, at % COLUMNS) as f32));
    let place = TestLake::disk();
    let lake = place.open();
    let mut packed = chunked(&[8, 3]);
    packed.attributes = serde_json::from_str(r#"{"scale_factor": 0.5, "_FillValue": 3}"#).unwrap();
    let mut sparse: WriteOptions = chunked(&[4, 4]);
    sparse.layout = LayoutChoice::Bsgs;
    commit(&lake, |tx| tx.write("packed", &cells, &packed).and(tx.write("sparse", &cells, &sparse)));
    let [packed, sparse] = ["packed", "sparse"].map(|name| Stored::values(lake.head().unwrap().tensor(name).unwrap()));
    // The parts name their version, so they do not see this one.
    commit(&lake, |tx| tx.remove("packed").and(tx.remove("sparse")));

    let all = |stored: &Stored| Scan::of_tensor(stored.clone(), Boxes::all(&[ROWS, COLUMNS]));
    let unpacked = |row, column| Some(cell(row, column)).filter(|&cell| cell != 3.0).map(|cell| cell / 2.0);
    let running = Dense::of(packed.clone()).running(Aggregate::Sum, 0).unwrap().scan();
    let cases = [
        (all(&packed), 2, expected(unpacked)),
        (all(&sparse), 2, expected(|row, column| Some(cell(row, column)).filter(|&cell| cell != 0.0))),
        // An operator keeps so few cells together.
        (running, 1, expected(|row, column| Some((0..=row).filter_map(|earlier| unpacked(earlier, column)).sum()))),
    ];
    for (cells, least_parts, expected) in cases {
        let found = in_other_processes(&lake, &statistics(cells), least_parts);
        let are_close = found.concat().iter().zip(expected.concat()).all(|(a, b)| (a - b).abs() < 1e-9);
        assert!(found.len() == expected.len() && are_close, "{found:?} {expected:?}");
    }
}

#[test]
fn bytes_that_are_no_part_are_refused() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[4], [1.0; 4]), &chunked(&[2])));
    let scan = Scan::of_tensor(Stored::values(lake.head().unwrap().tensor("x").unwrap()), Boxes::all(&[4]));
    let bytes = scan.parts(1).unwrap()[0].to_bytes().unwrap();
    assert!(Part::from_bytes(&lake, &bytes).is_ok());
    assert!((0..bytes.len()).all(|len| Part::from_bytes(&lake, &bytes[..len]).is_err()));
}
