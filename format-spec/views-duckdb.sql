-- DuckDB views over an ndlake table, with the rows and columns of those in views.sql. They need none of ndlake's code.
--
-- First make the table known as `ndlake`:
--   CREATE OR REPLACE VIEW ndlake AS FROM delta_scan('s3://bucket/lake')
--
-- Cells that the views cannot give are an error. Each error is raised in the argument of `unnest`, which DuckDB
-- evaluates whatever columns a query uses, and only for the rows that pass its filters on name and version.

CREATE OR REPLACE MACRO ndlake_missing(what, name, version) AS
error(concat('The lake is damaged: ', what, ' of the tensor ', name, ' at version ', version, ' is missing'));

CREATE OR REPLACE MACRO ndlake_volume(extent) AS list_reduce(extent, lambda a, b: a * b, 1::BIGINT);

CREATE OR REPLACE MACRO ndlake_strides(extent) AS list_transform(extent, lambda unused, axis: ndlake_volume(extent[axis + 1:]));

-- The coordinates of the cell with this index in C order.
CREATE OR REPLACE MACRO ndlake_point(origin, extent, strides, spot) AS
list_transform(origin, lambda corner, axis: corner + spot // strides[axis] % extent[axis]);

-- The 32-bit number whose bytes begin at `spot`, and lie `step` apart.
CREATE OR REPLACE MACRO ndlake_number(chunk, spot, step) AS
('0x' || hex(chunk[spot + 3 * step : spot + 3 * step]) || hex(chunk[spot + 2 * step : spot + 2 * step]) || hex(chunk[spot + step : spot + step]) || hex(chunk[spot : spot]))::BIGINT;

CREATE OR REPLACE VIEW ndlake_head AS
SELECT arg_max("commit", "commit".sequence) AS head,
       -- What has expired stays so, and therefore any page of names is right about it.
       flatten(list(DISTINCT list_filter(coalesce(names.entries, []), lambda entry: entry.name LIKE 'expired/%'))) AS expiries
FROM ndlake WHERE kind = 'meta' AND ("commit" IS NOT NULL OR names IS NOT NULL);

CREATE OR REPLACE VIEW ndlake_versions AS
SELECT row.number AS version, row.parents, row.time, row.author, row.message,
       len(list_filter(head.expired, lambda span: row.number BETWEEN span.first AND span.last)) > 0 AS expired, row.catalog
FROM (SELECT version AS row FROM ndlake WHERE kind = 'meta' AND version IS NOT NULL) CROSS JOIN ndlake_head;

-- Each page with itself and every page below it.
CREATE OR REPLACE VIEW ndlake_subtrees AS
WITH RECURSIVE pages AS (
  SELECT {'slot': slot, 'write_id': write_id, 'ordinal': ordinal} AS page,
         coalesce([child.page FOR child IN catalog.pages], [child.page FOR child IN chunk_map.pages], [child.page FOR child IN names.pages]) AS children
  FROM ndlake WHERE kind = 'meta' AND ordinal > 0
),
below AS (
  SELECT page AS root, page FROM pages
  UNION SELECT root, unnest(children) FROM below JOIN pages USING (page)
)
SELECT root, page.write_id, page.ordinal FROM below;

CREATE OR REPLACE VIEW ndlake_refs AS
SELECT branch.name, 'branch' AS kind, branch.version FROM (SELECT unnest(head.branches) AS branch FROM ndlake_head)
UNION ALL
SELECT entry.name[5:], 'tag', entry.version FROM (
  SELECT unnest(page.names.entries) AS entry
  FROM ndlake_head JOIN ndlake_subtrees tree ON tree.root = head.names
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE entry.name LIKE 'tag/%';

CREATE OR REPLACE VIEW ndlake_tensors AS
SELECT version, tensor.* FROM (
  SELECT v.version, expiries, unnest(page.catalog.entries) AS tensor
  FROM ndlake_head CROSS JOIN ndlake_versions v JOIN ndlake_subtrees tree ON tree.root = v.catalog AND NOT v.expired
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE tensor.layout <> 'group' AND len(list_filter(expiries, lambda entry:
  version BETWEEN right(entry.name, 20)::BIGINT AND entry.version AND starts_with(tensor.name || '/', entry.name[9:-22] || '/'))) = 0;

CREATE OR REPLACE VIEW ndlake_rows AS
SELECT version, name, dtype, layout, grid, tensor_id,
       list_transform(entry.origin, lambda corner, axis: corner - coalesce(shift[axis], 0)) AS origin,
       entry.row.write_id, entry.row.ordinal, codec,
       list_transform(entry.origin, lambda corner, axis: coalesce(entry.low[axis], corner) - coalesce(shift[axis], 0)) AS low,
       list_transform(entry.extent, lambda length, axis:
         coalesce(entry.low[axis], entry.origin[axis]) - coalesce(shift[axis], 0) + length - 1) AS high
FROM (
  SELECT version, name, dtype, layout, grid, tensor_id, codec, (attributes::JSON -> '_ndlake:offset')::BIGINT[] AS shift,
         unnest(t.map.entries) AS entry
  FROM ndlake_tensors t
  UNION ALL
  SELECT t.version, t.name, t.dtype, t.layout, t.grid, t.tensor_id, t.codec, (t.attributes::JSON -> '_ndlake:offset')::BIGINT[],
         unnest(CASE WHEN page.ordinal IS NULL THEN ndlake_missing('a page of the chunk map', t.name, t.version) ELSE page.chunk_map.entries END)
  FROM (SELECT *, unnest(t.map.pages) AS top FROM ndlake_tensors t) t
  LEFT JOIN ndlake_subtrees tree ON tree.root = t.top.page
  LEFT JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
);

CREATE OR REPLACE VIEW ndlake_links AS
SELECT version, name, low, high, piece.file.url, piece.offset, piece.length, piece.filters FROM (
  SELECT r.version, r.name, r.low, r.high, unnest(from_json(decode(own.chunk),
    '[{"file": {"url": "VARCHAR"}, "offset": "BIGINT", "length": "BIGINT", "filters": ["VARCHAR"]}]')) AS piece
  FROM ndlake_rows r JOIN ndlake own
    ON own.kind = 'ftsf' AND own.codec = 'link' AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
) WHERE piece.file.url IS NOT NULL;

-- For each chunk, the keys of the rows to apply in turn.
CREATE OR REPLACE VIEW ndlake_chains AS
SELECT r.*, unnest(range(coalesce(len(own.chain), 0) + 1)) AS depth,
       unnest(list_append(coalesce(own.chain, []), {'write_id': r.write_id, 'ordinal': r.ordinal})) AS link
FROM ndlake_rows r LEFT JOIN ndlake own ON own.kind <> 'meta' AND own.write_id = r.write_id AND own.ordinal = r.ordinal;

CREATE OR REPLACE VIEW ndlake_texts AS
WITH payloads AS (
  SELECT l.version, l.name, l.low, l.high, l.depth, d.extent, d.chunk, d.codec = 'patch' AS is_patch,
         CASE WHEN is_patch THEN ndlake_number(chunk, 1, 1) ELSE ndlake_volume(d.extent) END AS n,
         if(is_patch, 5 + 4 * n, 1) AS first_end
  FROM ndlake_chains l LEFT JOIN ndlake d ON d.kind = 'ftsf' AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
  WHERE l.dtype IN ('string', 'bytes')
),
states AS (
  SELECT version, name, low, high,
         ndlake_point(low, extent, ndlake_strides(extent), CASE WHEN is_patch THEN ndlake_number(chunk, 5 + i, n) ELSE i END) AS coordinates,
         arg_max(chunk[first_end + 4 * n + CASE WHEN i > 0 THEN ndlake_number(chunk, first_end + i - 1, n) ELSE 0 END
                       : first_end + 4 * n + ndlake_number(chunk, first_end + i, n) - 1], depth) AS bytes
  FROM (SELECT *, unnest(CASE WHEN is_patch IS NULL THEN ndlake_missing('a data row', name, version) ELSE range(n) END) AS i FROM payloads)
  GROUP BY ALL
)
SELECT version, name, coordinates, CASE WHEN dtype = 'string' THEN decode(bytes) END AS text, bytes, low, high
FROM states JOIN ndlake_tensors USING (version, name) WHERE bytes <> fill[5:]
-- A base may reach further than the row that stands on it.
AND len(list_filter(coordinates, lambda spot, axis: spot > high[axis])) = 0;

CREATE OR REPLACE VIEW ndlake_numbers AS
WITH payloads AS (
  SELECT l.* EXCLUDE (codec), d.codec, d.extent, d.offsets, d.fptr, d.fids, d.ints, d.deleted, ndlake_strides(d.extent) AS strides,
         coalesce(list_transform(d.ints, lambda multiple: multiple * coalesce(d.doubles[1], 1)), d.floats::DOUBLE[], d.doubles) AS parts
  FROM ndlake_chains l LEFT JOIN ndlake d ON d.kind <> 'meta' AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
  WHERE (l.layout <> 'ftsf' OR l.codec = 'open') AND l.dtype NOT IN ('string', 'bytes')
),
cells AS (
  SELECT version, name, dtype, low, high, depth, origin, grid, extent, strides,
    unnest(CASE WHEN codec IS NULL THEN ndlake_missing('a data row', name, version)
                WHEN codec = 'values' THEN range(ndlake_volume(extent)) ELSE offsets END) AS spot,
    -- For each level of a fibre tree, the coordinate of the node above each cell.
    unnest(list_reduce(list_transform(coalesce(fptr, []), lambda pointers, level: [[level]]), lambda paths, level:
      flatten(list_transform(paths, lambda path, node: list_transform(
        fids[level[1][1] + 1][fptr[level[1][1]][node] + 1 : fptr[level[1][1]][node + 1]], lambda id: list_append(path, id)))),
      list_transform(fids[1], lambda id: [id]))) AS path,
    unnest(list_filter(parts, lambda part, i: dtype NOT LIKE 'complex%' OR i % 2 = 1)) AS real,
    unnest(CASE WHEN dtype LIKE 'complex%' THEN list_filter(parts, lambda part, i: i % 2 = 0) END) AS imaginary,
    unnest(CASE WHEN dtype NOT LIKE '%float%' AND dtype NOT LIKE 'complex%' THEN ints END) AS whole,
    unnest(CASE WHEN deleted IS NOT NULL THEN list_transform(parts, lambda part, i: list_contains(deleted, i - 1)) END) AS is_deleted
  FROM payloads
),
states AS (
  SELECT version, name, dtype, low, high,
    CASE WHEN path IS NULL THEN ndlake_point(origin, extent, strides, spot)
         ELSE list_transform(grid, lambda unused, axis: path[list_position(grid, axis - 1)]) END AS coordinates,
    arg_max({'real': real, 'imaginary': imaginary, 'whole': whole, 'is_deleted': is_deleted}, depth) AS state
  FROM cells WHERE real IS NOT NULL GROUP BY ALL
)
SELECT version, name, coordinates, coalesce(exact::DOUBLE, state.real) AS value, state.imaginary, exact AS integer, low, high FROM (
  SELECT *, (state.whole + if(dtype = 'uint64' AND state.whole < 0, 18446744073709551616, 0))::DECIMAL(20, 0) AS exact FROM states
  -- A base may reach further than the row that stands on it.
  WHERE state.is_deleted IS NOT TRUE AND len(list_filter(coordinates, lambda spot, axis: spot > high[axis])) = 0
);

CREATE OR REPLACE VIEW ndlake_fills AS
WITH grids AS (
  SELECT version, name, dtype, shape, grid, list_transform(grid, lambda step, axis: (shape[axis] + step - 1) // step) AS counts,
         (attributes::JSON -> '_ndlake:fill')::VARCHAR[] AS fill, unnest(range(ndlake_volume(counts))) AS spot
  FROM ndlake_tensors WHERE layout = 'ftsf' AND codec = 'open' AND dtype NOT IN ('string', 'bytes')
),
chunks AS (
  SELECT *, list_transform(low, lambda corner, axis: least(corner + grid[axis], shape[axis]) - 1) AS high FROM (
    SELECT *, list_transform(strides, lambda stride, axis: grid[axis] * (spot // stride % counts[axis])) AS low
    FROM (SELECT *, ndlake_strides(counts) AS strides FROM grids)
  )
),
-- This groups where it could join, because DuckDB gives a filter with IN or LIKE to only one side of a join.
unfilled AS (
  SELECT *, list_transform(low, lambda corner, axis: high[axis] - corner + 1) AS extent FROM (
    SELECT version, name, low, any_value(dtype) AS dtype, any_value(fill) AS fill, any_value(high) AS high, any_value(stored) AS stored
    FROM (FROM chunks UNION ALL BY NAME SELECT version, name, low, high AS stored FROM ndlake_rows WHERE codec = 'open') GROUP BY ALL
  ) WHERE high IS NOT NULL AND stored IS DISTINCT FROM high
),
cells AS (
  SELECT *, ndlake_point(low, extent, strides, spot) AS coordinates
  FROM (SELECT *, ndlake_strides(extent) AS strides, unnest(range(ndlake_volume(extent))) AS spot FROM unfilled)
)
SELECT version, name, coordinates, fill[1]::DOUBLE AS value, fill[2]::DOUBLE AS imaginary,
       CASE WHEN dtype NOT LIKE '%float%' AND dtype NOT LIKE 'complex%' THEN fill[1]::DECIMAL(20, 0) END AS integer, low, high
FROM cells WHERE stored IS NULL OR len(list_filter(coordinates, lambda spot, axis: spot > stored[axis])) > 0;

CREATE OR REPLACE VIEW ndlake_cells AS
SELECT version, name, coordinates, value, imaginary, integer, NULL::VARCHAR AS text, NULL::BLOB AS bytes, low, high
FROM (FROM ndlake_numbers UNION ALL FROM ndlake_fills)
UNION ALL
SELECT version, name, coordinates, NULL, NULL, NULL, text, bytes, low, high FROM ndlake_texts
UNION ALL
-- The other columns all come out of `unnest`, so that no filter on them can remove this branch.
SELECT version, name, unnest(error(concat(
    'The views cannot read the tensor ', name, ' at version ', version, ', because its dense cells have the codec ', codec, '. ',
    'Read it in Spark through `ndlake views LAKE --tensor NAME`, or convert it with `ndlake rechunk LAKE NAME --codec open`, ',
    'or leave it out with a filter on name and version.'
  ))::STRUCT(coordinates BIGINT[], value DOUBLE, imaginary DOUBLE, "integer" DECIMAL(20, 0),
             text VARCHAR, bytes BLOB, low BIGINT[], high BIGINT[])[], max_depth := 2)
FROM ndlake_tensors WHERE layout = 'ftsf' AND codec <> 'open' AND dtype NOT IN ('string', 'bytes') AND NOT list_contains(shape, 0);
