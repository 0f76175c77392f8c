-- Spark SQL views over an ndlake table. They need none of ndlake's code.
--
-- First make the table known as `ndlake`:
--   CREATE OR REPLACE TEMP VIEW ndlake AS SELECT * FROM delta.`s3://bucket/lake`;
-- The trees of pages are followed to a depth that holds millions of tensors and billions of chunks.

CREATE OR REPLACE TEMP VIEW ndlake_head AS
SELECT max_by(commit, commit.sequence) AS head FROM ndlake WHERE kind = 'meta' AND commit IS NOT NULL;

CREATE OR REPLACE TEMP VIEW ndlake_versions AS
SELECT version.number AS version, version.parents, version.time, version.author, version.message,
       exists(head.expired, span -> version.number BETWEEN span.first AND span.last) AS expired,
       version.catalog
FROM ndlake CROSS JOIN ndlake_head WHERE kind = 'meta' AND version IS NOT NULL;

-- Each page with itself and every page below it.
CREATE OR REPLACE TEMP VIEW ndlake_subtrees AS
WITH pages AS (
  SELECT named_struct('slot', slot, 'write_id', write_id, 'ordinal', ordinal) AS page,
         coalesce(catalog.pages.page, chunk_map.pages.page, names.pages.page) AS children
  FROM ndlake WHERE kind = 'meta' AND ordinal > 0
),
one AS (SELECT page AS root, explode(children) AS page FROM pages),
two AS (SELECT a.root, b.page FROM one a JOIN one b ON a.page = b.root),
three AS (SELECT a.root, b.page FROM two a JOIN one b ON a.page = b.root),
four AS (SELECT a.root, b.page FROM three a JOIN one b ON a.page = b.root)
SELECT root, page.write_id, page.ordinal FROM (
  SELECT page AS root, page FROM pages
  UNION ALL SELECT * FROM one UNION ALL SELECT * FROM two UNION ALL SELECT * FROM three UNION ALL SELECT * FROM four
);

CREATE OR REPLACE TEMP VIEW ndlake_refs AS
SELECT branch.name, 'branch' AS kind, branch.version FROM (SELECT explode(head.branches) AS branch FROM ndlake_head)
UNION ALL
SELECT substring(entry.name, 5), 'tag', entry.version FROM (
  SELECT explode(page.names.entries) AS entry
  FROM ndlake_head JOIN ndlake_subtrees tree ON tree.root = head.names
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE entry.name LIKE 'tag/%';

-- The tensors of every kept version.
CREATE OR REPLACE TEMP VIEW ndlake_tensors AS
SELECT version, tensor.* FROM (
  SELECT v.version, explode(page.catalog.entries) AS tensor
  FROM ndlake_versions v JOIN ndlake_subtrees tree ON tree.root = v.catalog AND NOT v.expired
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE tensor.layout <> 'group';

-- The key of the row that stores each chunk of a tensor at a version. Join it to `ndlake` on
-- tensor_id, write_id and ordinal.
CREATE OR REPLACE TEMP VIEW ndlake_rows AS
SELECT version, name, dtype, layout, grid, tensor_id, entry.origin, entry.row.write_id, entry.row.ordinal FROM (
  SELECT version, name, dtype, layout, grid, tensor_id, explode(map.entries) AS entry FROM ndlake_tensors
  UNION ALL
  SELECT t.version, t.name, t.dtype, t.layout, t.grid, t.tensor_id, explode(page.chunk_map.entries)
  FROM (SELECT *, explode(map.pages.page) AS top FROM ndlake_tensors) t
  JOIN ndlake_subtrees tree ON tree.root = t.top
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
);

-- The cells of a tensor of strings or bytes at a version, other than those that hold the fill value.
CREATE OR REPLACE TEMP VIEW ndlake_texts AS
WITH links AS (
  SELECT r.version, r.name, r.tensor_id, r.origin,
         posexplode(concat(own.chain, array(named_struct('write_id', own.write_id, 'ordinal', own.ordinal)))) AS (depth, link)
  FROM ndlake_rows r JOIN ndlake own
    ON r.dtype IN ('string', 'bytes') AND own.kind = 'ftsf'
    AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
),
payloads AS (
  SELECT l.version, l.name, l.origin, l.depth, d.extent, d.chunk, d.codec = 'patch' AS is_patch,
    IF(d.codec = 'patch',
       try_cast(conv(hex(concat(substr(chunk, 4, 1), substr(chunk, 3, 1), substr(chunk, 2, 1), substr(chunk, 1, 1))), 16, 10) AS INT),
       int(aggregate(d.extent, 1L, (volume, length) -> volume * length))) AS n
  FROM links l JOIN ndlake d
    ON d.tensor_id = l.tensor_id AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
  -- So that no dense file is read in a lake without text.
  WHERE d.kind = (SELECT max(layout) FROM ndlake_tensors WHERE dtype IN ('string', 'bytes')) AND d.codec IN ('raw', 'patch')
),
numbers AS (
  SELECT *, IF(is_patch, 5 + 8 * n, 1 + 4 * n) AS first_byte,
    transform(IF(is_patch, array(5 + 4 * n, 5), array(1)), low -> transform(sequence(low, low + n - 1), at ->
      int(conv(hex(concat(substr(chunk, at + 3 * n, 1), substr(chunk, at + 2 * n, 1), substr(chunk, at + n, 1), substr(chunk, at, 1))), 16, 10))
    )) AS lists
  FROM payloads WHERE n > 0
),
cells AS (
  SELECT version, name, origin, depth, extent, inline(arrays_zip(
    IF(is_patch, get(lists, 1), sequence(0, n - 1)),
    zip_with(slice(concat(array(0), lists[0]), 1, n), lists[0], (low, high) -> substr(chunk, first_byte + low, high - low))
  )) AS (at, bytes)
  FROM numbers
),
states AS (
  SELECT version, name, coordinates, max_by(bytes, depth) AS bytes FROM (
    SELECT *, transform(origin, (low, axis) ->
      low + (at DIV aggregate(slice(extent, axis + 2, size(extent)), 1L, (stride, length) -> stride * length)) % extent[axis]) AS coordinates
    FROM cells
  ) GROUP BY version, name, coordinates
)
SELECT version, name, coordinates, IF(dtype = 'string', string(bytes), NULL) AS text, bytes
FROM states JOIN ndlake_tensors USING (version, name) WHERE bytes <> substr(fill, 5);

-- The cells of a sparse tensor or one of text at a version. `value` is the value, or the real part, as a double.
-- `integer` is exact for integers, booleans and the ticks of times.
CREATE OR REPLACE TEMP VIEW ndlake_cells AS
WITH links AS (
  SELECT r.version, r.name, r.dtype, r.layout, r.grid, r.tensor_id,
         posexplode(concat(own.chain, array(named_struct('write_id', own.write_id, 'ordinal', own.ordinal)))) AS (depth, link)
  FROM ndlake_rows r JOIN ndlake own
    ON own.kind IN ('bsgs', 'csf') AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
),
lists AS (
  SELECT version_number AS version, name, dtype, depth, origin, ints, floats, doubles, deleted,
    IF(dtype LIKE 'complex%', 2, 1) AS width,
    CASE layout
      WHEN 'bsgs' THEN transform(offsets, at -> transform(origin, (low, axis) ->
        low + (at DIV aggregate(slice(grid, axis + 2, size(grid)), 1L, (stride, length) -> stride * length)) % grid[axis]))
      ELSE transform(
        aggregate(transform(coalesce(fptr, array()), (pointers, level) -> level), transform(fids[0], id -> array(id)), (paths, level) ->
          flatten(transform(paths, (path, node) -> transform(
            slice(fids[level + 1], int(fptr[level][node]) + 1, int(fptr[level][node + 1] - fptr[level][node])),
            id -> concat(path, array(id)))))),
        path -> transform(grid, (unused, axis) -> path[int(array_position(grid, bigint(axis))) - 1]))
    END AS points
  FROM (
    SELECT l.version AS version_number, l.name, l.dtype, l.layout, l.grid, l.depth,
           d.origin, d.offsets, d.fptr, d.fids, d.ints, d.floats, d.doubles, d.deleted
    FROM links l JOIN ndlake d
      ON d.kind IN ('bsgs', 'csf') AND d.tensor_id = l.tensor_id AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
  )
),
states AS (
  SELECT version, name, dtype, coordinates, max_by(named_struct(
    'is_deleted', coalesce(array_contains(deleted, bigint(cell)), false),
    'whole', ints[cell * width],
    'parts', transform(sequence(cell * width, cell * width + width - 1), at -> coalesce(double(ints[at]), double(floats[at]), doubles[at]))
  ), depth) AS last
  FROM (SELECT *, posexplode(points) AS (cell, coordinates) FROM lists)
  GROUP BY version, name, dtype, origin, coordinates
),
typed AS (
  SELECT *, CASE
    WHEN dtype = 'uint64' AND last.whole < 0 THEN CAST(last.whole + 18446744073709551616BD AS DECIMAL(20, 0))
    WHEN dtype NOT LIKE '%float%' AND dtype NOT LIKE 'complex%' THEN CAST(last.whole AS DECIMAL(20, 0))
  END AS integer
  FROM states WHERE NOT last.is_deleted
)
SELECT version, name, coordinates, coalesce(double(integer), last.parts[0]) AS value, get(last.parts, 1) AS imaginary, integer,
       string(NULL) AS text, binary(NULL) AS bytes
FROM typed
UNION ALL
SELECT version, name, coordinates, NULL, NULL, NULL, text, bytes FROM ndlake_texts;
