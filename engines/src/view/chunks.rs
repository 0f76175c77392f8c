//! The steps of a view that follow the tensors' chunk maps down to the rows of each chunk.
//!
//! Spark plans a step anew for each use. So each step reads the one before it only once, and the boxes of fill pass
//! through the same joins as the chunks.

use std::collections::BTreeSet;

use ndlake_core::Result;
use ndlake_core::internal::{Outline, depths};

use super::sql::{Steps, by_tensor, joined, literal, longs, or_empty, positions, raise_about};
use super::subject::Member;
use super::walk::{PRINT_AGAIN, levels};

/// The columns that pass through all steps.
const KEPT: &str = "n, name, shape, lengths";
/// The columns of a data row that plain SQL reads, and those that only the decoder needs.
const PLAIN_COLUMNS: [&str; 10] =
    ["extent", "codec", "chunk", "offsets", "fptr", "fids", "ints", "floats", "doubles", "deleted"];
const DECODER_COLUMNS: [&str; 9] =
    ["tensor_id", "slot", "checksum", "origin", "chain", "step", "settled", "size", "nan_bits"];
/// The key of the blank row to which boxes of fill are joined. No data row has it.
const BLANK_KEY: &str = "0L AS write_id, -1L AS ordinal";

/// The number of boxes of `grid` that cover the column `shape`, and the origin of the box number `at`.
fn boxes_of(grid: &[u64]) -> (String, String) {
    let along = |axis: usize| format!("((shape[{axis}] + {0}L - 1) DIV {0}L)", grid[axis]);
    let from = |axis: usize| joined(["1L".to_owned()].into_iter().chain((axis..grid.len()).map(along)), " * ");
    let start = |axis: usize| format!("at DIV ({}) % {} * {}L", from(axis + 1), along(axis), grid[axis]);
    (from(0), longs((0..grid.len()).map(start)))
}

/// Adds the steps up to `_PREFIX_entries`. It has a row for each entry `e` of a map, and one with `is_fill` for each tensor.
fn find_entries(steps: &mut Steps, prefix: &str, table: &str, members: &[&Member]) -> Result<()> {
    steps.add(
        "maps",
        &format!("SELECT write_id, ordinal, chunk_map FROM {table} WHERE kind = 'meta' AND ordinal > 0 AND chunk_map IS NOT NULL"),
    );
    let numbers = joined(members.iter().map(|member| member.number), ", ");
    steps.add(
        &format!("{prefix}_map_0"),
        &format!(
            "SELECT {KEPT}, is_fill, shift, IF(is_fill, NULL, entries) AS entries, explode_outer(IF(is_fill, NULL, pages)) AS page
            FROM (SELECT *, explode(array(false, true)) AS is_fill FROM _tensors WHERE n IN ({numbers}))"
        ),
    );
    let mut last = 0;
    for member in members {
        last = levels(depths(member.tensor())?.1).max(last);
    }
    for level in 1..=last {
        steps.add(
            &format!("{prefix}_map_{level}"),
            &format!(
                "SELECT {KEPT}, is_fill, shift, coalesce(p.chunk_map.entries, entries) AS entries,
                explode_outer(IF(m.page IS NOT NULL AND p.write_id IS NULL, {lost}, p.chunk_map.pages.page)) AS page
                FROM _{prefix}_map_{above} m LEFT JOIN _maps p ON p.write_id = m.page.write_id AND p.ordinal = m.page.ordinal",
                lost = raise_about("has lost a page of its chunk map"),
                above = level - 1,
            ),
        );
    }
    steps.add(
        &format!("{prefix}_entries"),
        &format!(
            "SELECT {KEPT}, is_fill, shift, explode(CASE WHEN is_fill THEN array(NULL) WHEN page IS NULL THEN entries ELSE {grown} END) AS e
            FROM _{prefix}_map_{last}",
            grown = raise_about(&format!("has grown far since the view was printed; {PRINT_AGAIN}")),
        ),
    );
    Ok(())
}

/// Adds `_PREFIX_chains`, which has the key of each row that a chunk stands on, and the blank key for each box of fill.
fn find_chains(steps: &mut Steps, prefix: &str, members: &[&Member], is_for_decoder: bool) {
    let shifted = |key: &str| format!("transform({key}, (at, axis) -> at - coalesce(get(shift, axis), 0))");
    let mut boxes = Vec::new();
    let mut origins = Vec::new();
    let mut apart = Vec::new();
    for member in members {
        let (count, origin) = member.fill_grid().map_or(("0L".to_owned(), "NULL".to_owned()), |grid| boxes_of(&grid));
        boxes.push((member.number, positions(&count)));
        origins.push((member.number, origin));
        apart.push((member.number, (!is_for_decoder || member.spec().layout.is_sparse()).to_string()));
    }
    steps.add(
        &format!("{prefix}_chains"),
        &format!(
            "SELECT {KEPT}, IF(is_fill, {origins}, {origin}) AS origin, is_fill AND {apart} AS is_apart,
            IF(is_fill, 0, size({chain}) + 1) AS chain_length,
            zip_with({low}, e.extent, (low, length) -> low + length) AS ends,
            posexplode(CASE WHEN is_fill THEN array(struct({BLANK_KEY})) WHEN d.write_id IS NULL THEN {lost}
            WHEN d.codec = 'link' THEN {linked} ELSE concat({chain}, array(e.row)) END) AS (depth, wanted)
            FROM (SELECT *, explode(IF(is_fill, {boxes}, array(0L))) AS at FROM _{prefix}_entries)
            LEFT JOIN _{prefix}_data d ON d.write_id = e.row.write_id AND d.ordinal = e.row.ordinal",
            origins = by_tensor(origins),
            apart = by_tensor(apart),
            boxes = by_tensor(boxes),
            origin = or_empty(&shifted("e.origin")),
            low = shifted("IF(size(e.low) > 0, e.low, e.origin)"),
            chain = or_empty("d.chain"),
            lost = raise_about("has lost the row of a chunk"),
            linked = raise_about("is linked to files outside the table; have compaction materialize the links"),
        ),
    );
}

/// Adds the steps up to `_PREFIX_chunks`, which has a row for each chunk of the `members`, with the list of its `rows`.
/// A box of fill has no rows. If `is_for_decoder`, a dense chunk that has rows gets no such box beside it.
pub(super) fn find_chunks(
    steps: &mut Steps,
    prefix: &str,
    table: &str,
    members: &[&Member],
    is_for_decoder: bool,
) -> Result<()> {
    find_entries(steps, prefix, table, members)?;
    let ids = joined(members.iter().map(|member| Outline::of(member.tensor()).tensor_id()), ", ");
    let kinds = BTreeSet::from_iter(members.iter().map(|member| literal(member.spec().layout.name())));
    steps.add(
        &format!("{prefix}_data"),
        &format!("SELECT * FROM {table} WHERE kind IN ({}) AND tensor_id IN ({ids})", joined(kinds, ", ")),
    );
    find_chains(steps, prefix, members, is_for_decoder);

    let columns = [&PLAIN_COLUMNS[..], if is_for_decoder { &DECODER_COLUMNS } else { &[] }].concat();
    let field = |column: &&str| match *column {
        "chunk" if is_for_decoder => "hex(d.chunk) AS chunk".to_owned(),
        "floats" if is_for_decoder => "CAST(d.floats AS ARRAY<DOUBLE>) AS floats".to_owned(),
        other => format!("d.{other}"),
    };
    steps.add(
        &format!("{prefix}_rows"),
        &format!(
            "SELECT /*+ BROADCAST(c) */ {KEPT}, c.origin, is_apart, chain_length, ends,
            IF(chain_length > 0, struct({own}, {fields}), NULL) AS row
            FROM _{prefix}_chains c JOIN (SELECT write_id, ordinal, {names} FROM _{prefix}_data
            UNION ALL SELECT {BLANK_KEY}, {nulls}) d ON d.write_id = wanted.write_id AND d.ordinal = wanted.ordinal",
            own = if is_for_decoder { "d.write_id, d.ordinal" } else { "depth" },
            fields = joined(columns.iter().map(field), ", "),
            names = columns.join(", "),
            nulls = joined(columns.iter().map(|_| "NULL"), ", "),
        ),
    );
    steps.add(
        &format!("{prefix}_chunks"),
        &format!(
            "SELECT {KEPT}, origin, max(ends) AS ends, IF(count(row) = max(chain_length), collect_list(row), {broken}) AS rows
            FROM _{prefix}_rows GROUP BY {KEPT}, origin, is_apart",
            broken = raise_about("has lost a row that a chunk stands on, or has it twice"),
        ),
    );
    Ok(())
}
