//! Damage is an error that names its cause, and never reads as other cells.

use std::fs;

use ndlake_core::{Error, Lake, LayoutChoice, Selection, WriteOptions};
use ndlake_tests::*;

fn read_all(place: &TestLake) -> ndlake_core::Result<Vec<Vec<u8>>> {
    let lake = Lake::open(&place.location)?;
    let mut all = Vec::new();
    for version in lake.versions()? {
        for tensor in lake.at(version.number)?.tensors()? {
            all.push(tensor.read(&Selection::all(tensor.shape()))?);
        }
    }
    Ok(all)
}

fn two_versions(place: &TestLake) {
    let lake = place.open();
    let write = |tx: &mut ndlake_core::Transaction, layout| {
        let mut options = if layout == LayoutChoice::Csf { WriteOptions::default() } else { chunked(&[500]) };
        options.layout = layout;
        tx.write(&format!("{layout:?}"), &floats(&[1000], noise(1, 1000)), &options)
    };
    commit(&lake, |tx| {
        [LayoutChoice::Ftsf, LayoutChoice::Bsgs, LayoutChoice::Csf].into_iter().try_for_each(|layout| write(tx, layout))
    });
    commit(&lake, |tx| tx.names()?.iter().try_for_each(|name| tx.write_at(name, &[600], &floats(&[1], [7.0]))));
}

#[test]
fn a_flipped_truncated_or_missing_file_never_changes_cells() {
    let place = TestLake::disk();
    let mut random = fastrand::Rng::with_seed(4);
    two_versions(&place);
    let expected = read_all(&place).unwrap();
    for file in ["ftsf", "bsgs", "csf", "meta"].iter().flat_map(|kind| place.files(&format!("kind={kind}"))) {
        let bytes = fs::read(&file).unwrap();
        let mut noticed = 0;
        for _ in 0..80 {
            let mut flipped = bytes.clone();
            flipped[random.usize(..bytes.len())] ^= 1 << random.u8(..8);
            fs::write(&file, flipped).unwrap();
            match read_all(&place) {
                Ok(cells) => assert!(cells == expected),
                Err(error) => {
                    assert!(matches!(&error, Error::Damaged(text) if text.contains(".parquet")), "{error}");
                    noticed += 1;
                }
            }
        }
        assert!(noticed > 0, "{file:?}");
        fs::write(&file, &bytes[..bytes.len() / 4]).unwrap();
        assert!(read_all(&place).unwrap_err().to_string().contains("truncated"));
        fs::remove_file(&file).unwrap();
        assert!(read_all(&place).unwrap_err().to_string().contains("is missing"));
        fs::write(&file, bytes).unwrap();
    }
}

#[test]
fn verify_names_tensors_versions_and_regions() {
    let place = TestLake::disk();
    two_versions(&place);
    let files = place.files("kind=ftsf");
    let mut bytes = fs::read(&files[0]).unwrap();
    bytes[1000] ^= 1;
    fs::write(&files[0], bytes).and_then(|()| fs::remove_file(&files[1])).unwrap();
    let report = place.open().verify().unwrap();
    let found: Vec<_> = report
        .damage
        .iter()
        .filter_map(|damage| {
            Some(format!("{} {} {:?}", damage.tensor.as_ref()?, damage.region.as_ref()?, damage.versions))
        })
        .collect();
    assert_eq!(found, ["Ftsf [0:500] [1, 2]", "Ftsf [500:1000] [2]"]);
    assert!(matches!(compact(&place.open()), Err(Error::Damaged(_))));
}

#[test]
fn a_gap_in_the_log_is_no_silent_roll_back() {
    let place = TestLake::disk();
    crate::history::evolving(&place.open(), 100, 4);
    fs::remove_file(&place.files("_delta_log")[2]).unwrap();
    assert!(matches!(Lake::open(&place.location), Err(Error::Damaged(text)) if text.contains("00002.json")));
}

#[test]
fn other_folders_and_newer_formats_are_refused() {
    let place = TestLake::disk();
    assert!(matches!(place.open().head(), Err(Error::NotALake { .. })));
    two_versions(&place);
    assert!(matches!(Lake::open(&format!("{}/kind=meta", place.location)), Err(Error::NotALake { .. })));
    let entry = place.files("_delta_log").remove(0);
    let original = fs::read_to_string(&entry).unwrap();
    let open_with = |setting: &str| {
        fs::write(&entry, original.replace(r#""ndlake.formatVersion":"1""#, setting)).unwrap();
        Lake::open(&place.location)
    };
    assert!(open_with(r#""ndlake.formatVersion":"2""#).unwrap_err().to_string().contains("upgrade ndlake"));
    assert!(matches!(open_with(r#""other":"1""#), Err(Error::NotALake { .. })));
    assert!(matches!(
        open_with(r#""ndlake.formatVersion":"1","ndlake.readerFeatures":"x""#),
        Err(Error::Unsupported(_))
    ));
    let read_only = open_with(r#""ndlake.formatVersion":"1","ndlake.writerFeatures":"x""#).unwrap();
    assert!(read_only.head().is_ok() && matches!(read_only.begin(), Err(Error::Unsupported(_))));
}

#[test]
fn a_lake_that_lost_a_file_can_be_made_sound_again() {
    let place = TestLake::disk();
    let write =
        |tx: &mut ndlake_core::Transaction, seed| tx.write("x", &floats(&[5000], noise(seed, 5000)), &chunked(&[5000]));
    (1..=2).for_each(|seed| assert_eq!(commit(&place.open(), |tx| write(tx, seed)), seed));
    fs::remove_file(&place.files("kind=ftsf")[1]).unwrap();
    let lake = place.open();
    assert!(matches!(expire(&lake, 1), Err(Error::Damaged(_))));
    assert_eq!(read_floats(&place.open(), 1, "x", ""), noise(1, 5000), "the sound version has not expired");
    commit(&lake, |tx| tx.remove("x").and_then(|()| write(tx, 2)));
    assert_eq!(expire(&lake, 1).unwrap(), [1, 2]);
    assert_sound(&lake);
    assert_eq!(read_floats(&place.open(), "main", "x", ""), noise(2, 5000));
}
