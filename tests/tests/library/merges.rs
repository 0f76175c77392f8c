//! Joining branches.

use ndlake_core::{At, Error, Lake, Merged, RefKind, Result, Transaction};
use ndlake_tests::*;

fn on(lake: &Lake, branch: &str, change: impl FnOnce(&mut Transaction) -> Result<()>) -> u64 {
    let mut tx = lake.begin_on(branch).unwrap();
    change(&mut tx).and_then(|()| tx.commit("")).unwrap().number
}

/// Two one-cell tensors, `x` and `y`, and a branch `side`.
fn forked(place: &TestLake) -> (Lake, impl Fn(&str, &str, f32) -> u64) {
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[1], [9.0]), &chunked(&[1])).and(tx.copy("x", "y")));
    lake.create_ref(RefKind::Branch, "side", "main").unwrap();
    (lake.clone(), move |branch: &str, name: &str, value| {
        on(&lake, branch, |tx| tx.write_at(name, &[0], &floats(&[1], [value])))
    })
}

#[test]
fn merges_join_different_cells_and_name_the_others() {
    for place in TestLake::all() {
        let lake = place.open();
        let set = |branch, at, value| {
            let mut tx = lake.begin_on(branch).unwrap();
            tx.write_at("x", &[at], &floats(&[1], [value])).and_then(|()| tx.commit("")).unwrap();
        };
        commit(&lake, |tx| tx.write("x", &floats(&[6], [1.0; 6]), &chunked(&[2])));
        lake.create_ref(RefKind::Branch, "side", "main").unwrap();
        set("side", 0, 2.0);
        assert!(matches!(lake.merge("side", "main", "").unwrap(), Merged::FastForward(_)));
        set("side", 2, 3.0);
        set("main", 4, 4.0);
        set("main", 5, 5.0);
        assert_eq!(expire(&lake, 1).unwrap(), [1, 4], "the merge base stays");
        let fetched = lake.stats().payload_bytes;
        assert_eq!(lake.merge("side", "main", "").unwrap().version().parents, [5, 3]);
        assert_eq!(lake.stats().payload_bytes, fetched);
        assert_eq!(read_floats(&lake, "main", "x", ""), [2.0, 1.0, 3.0, 1.0, 4.0, 5.0]);
        set("side", 0, 6.0);
        set("main", 1, 7.0);
        lake.merge("side", "main", "").unwrap();
        assert_eq!(read_floats(&lake, "main", "x", ":2"), [6.0, 7.0]);
        set("side", 0, 8.0);
        set("main", 0, 9.0);
        assert_eq!(
            lake.merge("side", "main", "").unwrap_err().to_string(),
            "conflict: tensor \"x\" [0:1]: both sides changed this cell"
        );
    }
}

#[test]
fn two_appends_merge_only_if_they_are_the_same() {
    for (theirs, merges) in [([0.0, 3.0], false), ([1.0, 0.0], true)] {
        let place = TestLake::disk();
        let lake = place.open();
        commit(&lake, |tx| tx.write("x", &floats(&[1, 2], [5.0; 2]), &chunked(&[1, 1])));
        lake.create_ref(RefKind::Branch, "side", "main").unwrap();
        on(&lake, "main", |tx| tx.append("x", 0, &floats(&[1, 2], [1.0, 0.0])));
        on(&lake, "side", |tx| tx.append("x", 0, &floats(&[1, 2], theirs)));
        assert_eq!(lake.merge("side", "main", "").is_ok(), merges);
        assert_eq!(read_floats(&lake, "main", "x", ""), [5.0, 5.0, 1.0, 0.0]);
    }
}

#[test]
fn a_merge_leaves_the_past_of_the_branch_alone() {
    let place = TestLake::disk();
    let (lake, set) = forked(&place);
    (0..3).for_each(|step| assert!(set("side", "y", step as f32) > 1));
    let before = lake.at(set("main", "x", 1.0)).unwrap().version().clone();
    lake.merge("main", "side", "").unwrap();
    assert!(matches!(lake.merge("side", "main", "").unwrap(), Merged::Joined(_)));
    assert_eq!(lake.at(At::Time(before.time, Box::default())).unwrap().version(), &before);
    lake.delete_ref(RefKind::Branch, "side").unwrap();
    assert_eq!(expire(&lake, 3).unwrap(), [2, 3, 4, 6], "the last three of main's own line stay");
}

#[test]
fn common_ancestors_that_disagree_are_a_conflict() {
    let place = TestLake::disk();
    let (lake, set) = forked(&place);
    let ours = set("main", "x", 1.0);
    let theirs = set("side", "y", 1.0);
    lake.merge(theirs, "main", "").and(lake.merge(ours, "side", "")).unwrap();
    set("main", "x", 9.0);
    assert!(
        matches!(lake.merge("side", "main", ""), Err(Error::Conflict(found)) if found.len() == 1 && found[0].tensor == "x")
    );
    on(&lake, "side", |tx| tx.copy_from(&lake.head()?.tensor("x")?, "x"));
    lake.merge("side", "main", "").unwrap();
    assert_eq!(["x", "y"].map(|name| read_floats(&lake, "main", name, "")), [[9.0], [1.0]]);
}

#[test]
fn a_tensor_that_both_sides_made_alike_is_no_conflict() {
    for (theirs, merges) in [(2.0, true), (3.0, false)] {
        let place = TestLake::disk();
        let (lake, _) = forked(&place);
        on(&lake, "main", |tx| tx.write("new", &floats(&[2], [1.0, 2.0]), &chunked(&[1])));
        on(&lake, "side", |tx| tx.write("new", &floats(&[2], [1.0, theirs]), &chunked(&[1])));
        assert_eq!(lake.merge("side", "main", "").is_ok(), merges);
        assert_eq!(read_floats(&lake, "main", "new", ""), [1.0, 2.0]);
    }
}

#[test]
fn new_cells_conflict_with_a_new_meaning_but_not_with_a_description() {
    for (key, merges) in [("scale_factor", false), ("units", false), ("calendar", true), ("title", true)] {
        for (from, to) in [("side", "main"), ("main", "side")] {
            let place = TestLake::disk();
            let (lake, set) = forked(&place);
            let mut attributes: ndlake_core::Attributes = [("units".to_owned(), "m".into())].into_iter().collect();
            commit(&lake, |tx| tx.set_attributes("x", attributes.clone()));
            lake.merge("main", "side", "").unwrap();
            attributes.insert(key.to_owned(), 2.into());
            commit(&lake, |tx| tx.set_attributes("x", attributes));
            set("side", "x", 1.0);
            let failure = lake.merge(from, to, "").err().map(|error| error.to_string());
            assert_eq!(failure.map(|text| text.contains(key)), (!merges).then_some(true), "{key}");
        }
    }
}

#[test]
fn a_lake_without_conventions_takes_any_attribute_or_dimension_to_matter() {
    type Change = fn(&mut ndlake_core::Transaction) -> ndlake_core::Result<()>;
    let titled: Change = |tx| tx.set_attributes("x", [("title".to_owned(), "a".into())].into_iter().collect());
    let beside: Change = |tx| tx.write_at("y", &[0], &floats(&[1], [1.0]));
    let apart: Change = |tx| tx.write("z", &floats(&[1], [1.0]), &chunked(&[1]));
    for (rival, is_safe_anyway) in [(titled, false), (beside, false), (apart, true)] {
        for has_conventions in [true, false] {
            let place = TestLake::disk();
            let lake = if has_conventions { place.open() } else { ndlake_core::Lake::open(&place.location).unwrap() };
            let mut options = chunked(&[1]);
            options.dims = Some(vec!["t".to_owned()]);
            commit(&lake, |tx| ["x", "y"].iter().try_for_each(|name| tx.write(name, &floats(&[1], [0.0]), &options)));
            let mut late = lake.begin().unwrap();
            late.write_at("x", &[0], &floats(&[1], [2.0])).unwrap();
            commit(&lake, rival);
            assert_eq!(late.commit("").is_ok(), has_conventions || is_safe_anyway);
        }
    }
}
