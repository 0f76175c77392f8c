//! The steps of a view that follow the lake's trees, from the newest commit down to the entry of each tensor.
//!
//! Every check stands in a generator or an aggregate that decides which rows there are. Spark would drop a check in a
//! column that the query does not use.

use ndlake_core::internal::{Outline, depths, root_keys};
use ndlake_core::{Attributes, Result};
use ndlake_dataset::internal::DECODING_KEYS;

use super::sql::{Steps, joined, literal, longs, or_empty, raise, raise_about};
use super::subject::{Member, Table};

pub(super) const PRINT_AGAIN: &str = "print the view again with ndlake views";

/// By how much the keys in the chunk map of `entry` exceed the origins of the chunks; NULL if they do not.
const OFFSET: &str = "from_json(entry.attributes, '`_ndlake:offset` ARRAY<BIGINT>').`_ndlake:offset`";

/// The levels of pages that a view follows in a tree which has `depth` of them now. One more lets it grow 32 times.
pub(super) fn levels(depth: usize) -> usize {
    (depth + 1).max(2)
}

/// What a tensor's entry in the catalog must say, for the view's literals to hold.
fn expected(member: &Member) -> String {
    let mut attributes: Attributes = member.tensor().spec().attributes.clone();
    attributes.retain(|key, _| DECODING_KEYS.contains(&key.as_str()));
    for key in ["units", "calendar"].into_iter().filter(|_| member.stored.coding().is_date()) {
        attributes.insert(key.to_owned(), member.spec().attributes.get(key).cloned().unwrap_or_default());
    }
    let keys = root_keys(member.tensor()).into_iter().flat_map(|(write_id, ordinal)| [write_id as u64, ordinal as u64]);
    let written = member
        .written_labels
        .as_ref()
        .map(|_| joined(keys.chain(member.spec().shape.clone()).chain(Outline::of(member.tensor()).offset()), " "));
    let spec = member.spec();
    let fields = [
        ("n", member.number.to_string()),
        ("name", literal(member.tensor().name())),
        ("tensor_id", format!("{}L", Outline::of(member.tensor()).tensor_id())),
        ("dims", literal(&spec.dims.join("\n"))),
        ("axes", longs(&member.dims)),
        ("is_converted", (spec.is_dense() == spec.layout.is_sparse()).to_string()),
        ("attributes", literal(&serde_json::Value::Object(attributes).to_string())),
        ("written", written.map_or("string(NULL)".to_owned(), |keys| literal(&keys))),
    ];
    format!("named_struct({})", joined(fields.map(|(name, value)| format!("'{name}', {value}")), ", "))
}

/// A tensor's entry as the later steps need it, if it is still as `expected`.
fn checked_entry() -> String {
    let attributes = |of: &str| format!("from_json({of}, 'MAP<STRING, STRING>')");
    let keys = joined(DECODING_KEYS.map(literal), ", ");
    let key = |of: &str| format!("concat({of}.write_id, ' ', {of}.ordinal)");
    let root = format!(
        "concat_ws(' ', transform(entry.map.entries, e -> {}), transform(entry.map.pages, p -> {}), CAST(entry.shape AS ARRAY<STRING>), CAST({OFFSET} AS ARRAY<STRING>))",
        key("e.row"),
        key("p.page")
    );
    format!(
        "CASE WHEN entry IS NULL THEN {missing}
        WHEN entry.tensor_id <> tensor_id OR concat_ws(char(10), entry.dims) <> dims
        OR coalesce(entry.layout_reason RLIKE '^(dense|sparse) input: ', false) <> is_converted THEN {stored_anew}
        WHEN exists(concat(array({keys}), map_keys({own})),
        key -> NOT try_element_at({now}, key) <=> try_element_at({own}, key)) THEN {recoded}
        WHEN written <> {root} THEN {relabelled}
        ELSE named_struct('n', n, 'name', name, 'axes', axes, 'shape', {shape}, 'shift', {OFFSET}, 'entries', entry.map.entries, 'pages', entry.map.pages.page) END",
        own = attributes("attributes"),
        now = attributes("entry.attributes"),
        shape = or_empty("entry.shape"),
        missing = raise_about(&format!("is gone, or the catalog has lost a page or grown far; if it exists, {PRINT_AGAIN}")),
        stored_anew = raise_about(&format!("has another dtype, layout, codec, chunk shape or dimension now; {PRINT_AGAIN}")),
        recoded = raise_about(&format!("has other attributes for decoding now; {PRINT_AGAIN}")),
        relabelled = raise_about(&format!(
            "has changed, and its labels stand in the view; {PRINT_AGAIN}, after giving it the codec open if the view is to follow it"
        )),
    )
}

/// Whether the entry `e` of a page of names says in which versions one of the view's tensors has expired. Such an entry
/// stays true, so the page need not be a current one.
fn expires_a_member(table: &Table) -> String {
    let names =
        joined(table.members.iter().map(|member| literal(&format!("expired/{}/", member.tensor().name()))), ", ");
    format!(
        "e.name LIKE 'expired/%' AND exists(array({names}), own -> startswith(own, concat(left(e.name, length(e.name) - 21), '/')))"
    )
}

/// Adds the steps up to `_tensors`, which has a row for each of the view's tensors, with the root of its chunk map.
/// `rows` is the lake's table. The version is the newest of `branch`, if there is one.
pub(super) fn find_tensors(
    steps: &mut Steps,
    rows: &str,
    table: &Table,
    branch: Option<&str>,
    version: u64,
) -> Result<()> {
    let (number, unknown) = match branch {
        Some(branch) => (
            format!("try_element_at(filter(head.branches, b -> b.name = {}), 1).version", literal(branch)),
            format!("the table has no branch {branch}"),
        ),
        None => (format!("{version}L"), format!("the table has no version {version}")),
    };
    steps.add(
        "head",
        &format!(
            "SELECT {number} AS number, head.expired, expiries
            FROM (SELECT min_by(commit, ordinal) AS head, flatten(collect_set(filter(names.entries, e -> {is_of_member}))) AS expiries
            FROM {rows} WHERE kind = 'meta' AND (ordinal < 0 OR names IS NOT NULL))",
            is_of_member = expires_a_member(table),
        ),
    );
    steps.add(
        "catalogs",
        &format!(
            "SELECT write_id, ordinal, catalog FROM {rows} WHERE kind = 'meta' AND ordinal > 0 AND catalog IS NOT NULL"
        ),
    );
    steps.add(
        "catalog_0",
        &format!(
            "SELECT v.version.catalog AS page, NULL AS entry, explode(CASE WHEN v.slot IS NULL THEN {unknown}
            WHEN exists(expired, span -> number BETWEEN span.first AND span.last) THEN {expired}
            WHEN exists(expiries, e -> number BETWEEN bigint(right(e.name, 20)) AND e.version) THEN {tensor_expired} ELSE array(
            {wanted}) END) AS wanted
            FROM _head LEFT JOIN (SELECT slot, version FROM {rows} WHERE kind = 'meta' AND ordinal = 0) v ON v.slot = number",
            unknown = raise(&unknown),
            expired = raise("the version of the view has expired"),
            tensor_expired = raise("a tensor of the view has expired in its version"),
            wanted = joined(table.members.iter().map(expected), ",\n"),
        ),
    );

    // The root of a catalog is a page too.
    let (depth, _) = depths(table.members[0].tensor())?;
    let last = levels(depth) + 1;
    for level in 1..=last {
        steps.add(
            &format!("catalog_{level}"),
            &format!(
                "SELECT wanted, try_element_at(filter(p.catalog.pages, c -> c.first <= wanted.name), -1).page AS page,
                coalesce(entry, try_element_at(filter(p.catalog.entries, e -> e.name = wanted.name), 1)) AS entry
                FROM _catalog_{} LEFT JOIN _catalogs p ON p.write_id = page.write_id AND p.ordinal = page.ordinal",
                level - 1
            ),
        );
    }

    let length = |dim: usize| {
        let mut owners =
            table.members.iter().filter_map(|member| Some((member, member.dims.iter().position(|&own| own == dim)?)));
        owners.next().map(|(owner, axis)| format!("max(IF(n = {}, get(entry.shape, {axis}), NULL))", owner.number))
    };
    steps.add(
        "found",
        &format!(
            "SELECT {lengths} AS lengths, collect_list({entry}) AS tensors
            FROM (SELECT wanted.*, entry FROM _catalog_{last})",
            lengths = longs((0..table.rank).filter_map(length)),
            entry = checked_entry(),
        ),
    );
    steps.add(
        "tensors",
        &format!(
            "SELECT lengths, inline(CASE WHEN size(tensors) <> {count} THEN {repeated}
            WHEN exists(tensors, t -> t.shape <> transform(t.axes, axis -> lengths[int(axis)])) THEN {uneven}
            WHEN NOT array_contains(lengths, 0) THEN tensors END)
            FROM _found",
            count = table.members.len(),
            repeated = raise("the table has some of its metadata rows twice"),
            uneven = raise("the tensors of the view differ in the length of a dimension"),
        ),
    );
    Ok(())
}
