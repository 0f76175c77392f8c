//! Bits, shapes and selections at their edges.

use ndlake_core::{Array, DType, Error, LayoutChoice, Selection, WriteOptions};
use ndlake_tests::*;

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn negative_zero_and_nan_payloads_survive_every_row() {
    for (place, layout) in [LayoutChoice::Ftsf, LayoutChoice::Bsgs, LayoutChoice::Csf]
        .into_iter()
        .flat_map(|layout| TestLake::all().map(move |place| (place, layout)))
    {
        let lake = place.open();
        let mut options = WriteOptions::default();
        let mut cells = noise(1, 2000);
        options.layout = layout;
        cells[..3].copy_from_slice(&[-0.0, f32::from_bits(0x7f80_0001), 0.0]);
        commit(&lake, |tx| tx.write("x", &floats(&[2000], cells.clone()), &options));
        let first = cells.clone();
        cells[..3].copy_from_slice(&[0.0, f32::from_bits(0xffc1_2345), -0.0]);
        commit(&lake, |tx| tx.write("x", &floats(&[2000], cells.clone()), &options));
        for _ in 0..2 {
            let lake = place.open();
            assert_eq!(bits(&read_floats(&lake, 1, "x", "")), bits(&first));
            assert_eq!(bits(&read_floats(&lake, 2, "x", "")), bits(&cells));
            assert_eq!(lake.stats().max_chain, 1, "one of the two is a delta");
            compact(&lake).unwrap();
        }
    }
}

#[test]
fn any_strides_and_byte_order_give_the_same_cells() {
    let lake = TestLake::disk();
    let lake = lake.open();
    let stored = (1..=6u16).flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let view = |strides: &[i64], offset| Array::strided(DType::UInt16, &[2, 3], strides, offset, &stored[..]).unwrap();
    let cases = [
        (view(&[2, 4], 0), [1, 3, 5, 2, 4, 6]),
        (view(&[-6, -2], 10), [6, 5, 4, 3, 2, 1]),
        (view(&[0, 4], 2), [2, 4, 6, 2, 4, 6]),
        (view(&[6, 2], 0).with_big_endian(true), [256, 512, 768, 1024, 1280, 1536u16]),
    ];
    for (array, expected) in cases {
        commit(&lake, |tx| tx.write("x", &array, &chunked(&[2, 2])));
        assert_eq!(
            lake.head().unwrap().tensor("x").unwrap().read(&Selection::all(&[2, 3])).unwrap(),
            expected.map(u16::to_le_bytes).concat()
        );
    }
    assert!(Array::strided(DType::UInt16, &[2, 3], &[8, 2], 0, &stored[..]).is_err());
}

#[test]
fn scalars_and_empty_tensors_work_and_grow() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| {
        tx.write("scalar", &floats(&[], [7.0]), &WriteOptions::default()).and(tx.write(
            "empty",
            &floats(&[10, 20, 0], []),
            &WriteOptions::default(),
        ))
    });
    commit(&lake, |tx| {
        tx.append("empty", 2, &floats(&[10, 20, 2], noise(1, 400))).and(tx.write_at("scalar", &[], &floats(&[], [8.0])))
    });
    compact(&lake).unwrap();
    assert_eq!([1, 2].map(|version| read_floats(&lake, version, "scalar", "...")), [[7.0], [8.0]]);
    assert_eq!([1, 2].map(|version| read_floats(&lake, version, "empty", "")), [vec![], noise(1, 400)]);
}

#[test]
fn cells_that_were_cut_off_do_not_return() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[4, 6], [1.0; 24]), &chunked(&[2, 3])));
    commit(&lake, |tx| tx.resize("x", &[1, 1]));
    commit(&lake, |tx| tx.resize("x", &[4, 6]));
    assert_eq!(read_floats(&lake, 3, "x", ""), [&[1.0][..], &[0.0; 23]].concat());
}

#[test]
fn a_plan_has_exactly_the_touched_chunks() {
    let place = TestLake::disk();
    let lake = place.open();
    let shape = [7500, 7500, 20];
    commit(&lake, |tx| tx.create("x", DType::Float32, &shape, &chunked(&[750, 750, 2])));
    let plan = lake
        .head()
        .unwrap()
        .tensor("x")
        .unwrap()
        .plan(&Selection::parse("3000:4001, 1000:7001, 5:12", &shape).unwrap())
        .unwrap();
    assert_eq!(plan.map(|batch| batch.unwrap().len()).sum::<usize>(), 72);
}

#[test]
fn unchanged_chunks_cost_nothing() {
    let place = TestLake::disk();
    let lake = place.open();
    let cells = floats(&[100, 100], noise(1, 10_000));
    commit(&lake, |tx| tx.write("x", &cells, &chunked(&[10, 10])));
    let files = place.files("kind=ftsf");
    commit(&lake, |tx| tx.write("x", &cells, &WriteOptions::default()).and(tx.copy("x", "y")));
    assert_eq!((place.files("kind=ftsf"), lake.stats().payload_bytes), (files, 0));
}

#[test]
fn bad_writes_name_the_cause_and_leave_no_trace() {
    let place = TestLake::disk();
    let lake = place.open();
    let one = floats(&[1, 1], [1.0]);
    commit(&lake, |tx| tx.write("x", &floats(&[4, 4], noise(1, 16)), &WriteOptions::default()));
    let before = place.files("");
    let mut tx = lake.begin().unwrap();
    let attempts = [
        (tx.write_at("x", &[4, 0], &one), "out of range"),
        (tx.write_at("x", &[0], &one), "rank"),
        (tx.write_at("x", &[0, 0], &Array::new(DType::UInt8, &[1, 1], vec![1]).unwrap()), "uint8"),
        (tx.write_at("y", &[0, 0], &one), "no tensor \"y\""),
        (tx.append("x", 0, &one), "cannot be appended"),
        (tx.resize("x", &[1 << 63, 1]), "limit"),
        (tx.write("a//b", &one, &WriteOptions::default()), "not a valid name"),
        (tx.write("y", &one, &chunked(&[1 << 20, 1 << 20])), "limit of 64 MiB"),
        (tx.write("y", &one, &chunked(&[0, 1])), "positive"),
        (tx.create("y", DType::Bool, &[1; 33], &WriteOptions::default()), "rank 33"),
    ];
    for (result, cause) in attempts {
        assert!(
            result.as_ref().is_err_and(|error| error.to_string().contains(cause)),
            "{result:?} should mention {cause}"
        );
    }
    tx.write("large", &floats(&[3 << 20], noise(2, 3 << 20)), &WriteOptions::default()).unwrap();
    assert_ne!(place.files(""), before);
    drop(tx);
    assert_eq!(place.files(""), before);
    assert!(matches!(lake.at(2), Err(Error::UnknownVersion(_))));
}

#[test]
fn an_interrupt_stops_a_write_and_a_read() {
    let place = TestLake::disk();
    let lake = place.open();
    let cells = floats(&[64, 64], noise(1, 4096));
    commit(&lake, |tx| tx.write("x", &cells, &chunked(&[64, 64])));
    let mut tx = lake.begin().unwrap();
    let tensor = lake.head().unwrap().tensor("x").unwrap();
    ndlake_core::with_interrupt(
        || true,
        || assert!(matches!(tensor.read(&Selection::all(&[64, 64])), Err(Error::Interrupted))),
    );
    let result = ndlake_core::with_interrupt(
        || true,
        || tx.write("y", &floats(&[512, 512], noise(1, 1 << 18)), &chunked(&[8, 8])),
    );
    assert!(matches!(result, Err(Error::Interrupted)) && tx.commit("").is_err());
}
