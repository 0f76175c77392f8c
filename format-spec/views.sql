-- Spark SQL views over an ndlake table. They need none of ndlake's code.
--
-- First make the table known as `ndlake`:
--   CREATE OR REPLACE TEMP VIEW ndlake AS SELECT * FROM delta.`s3://bucket/lake`;
-- The trees of pages are followed to a depth that holds millions of tensors and billions of chunks.
--
-- Cells that the views cannot give are an error. Each error is raised in the argument of `explode` or `inline`, which
-- Spark evaluates whatever columns a query uses, and only for the rows that pass its filters on name and version.

CREATE OR REPLACE TEMP VIEW ndlake_head AS
SELECT max_by(commit, commit.sequence) AS head,
       -- What has expired stays so, and therefore any page of names is right about it.
       flatten(collect_set(filter(names.entries, entry -> entry.name LIKE 'expired/%'))) AS expiries
FROM ndlake WHERE kind = 'meta' AND (commit IS NOT NULL OR names IS NOT NULL);

CREATE OR REPLACE TEMP VIEW ndlake_versions AS
SELECT version.number AS version, version.parents, version.time, version.author, version.message,
       exists(head.expired, span -> version.number BETWEEN span.first AND span.last) AS expired,
       version.catalog
FROM ndlake CROSS JOIN ndlake_head WHERE kind = 'meta' AND version IS NOT NULL;

-- Each page with itself and every page below it. Each level adds the children of the pages that the last one added.
CREATE OR REPLACE TEMP VIEW ndlake_subtrees AS
WITH pages AS (
  SELECT named_struct('slot', slot, 'write_id', write_id, 'ordinal', ordinal) AS page,
         coalesce(catalog.pages.page, chunk_map.pages.page, names.pages.page) AS children
  FROM ndlake WHERE kind = 'meta' AND ordinal > 0
),
one AS (SELECT page AS root, posexplode(concat(array(page), coalesce(children, array()))) AS (added, page) FROM pages),
two AS (
  SELECT a.root, posexplode(concat(array(a.page), coalesce(b.children, array()))) AS (added, page)
  FROM one a LEFT JOIN pages b ON a.added > 0 AND a.page = b.page
),
three AS (
  SELECT a.root, posexplode(concat(array(a.page), coalesce(b.children, array()))) AS (added, page)
  FROM two a LEFT JOIN pages b ON a.added > 0 AND a.page = b.page
),
four AS (
  SELECT a.root, explode(concat(array(a.page), coalesce(b.children, array()))) AS page
  FROM three a LEFT JOIN pages b ON a.added > 0 AND a.page = b.page
)
SELECT root, page.write_id, page.ordinal FROM four;

CREATE OR REPLACE TEMP VIEW ndlake_refs AS
SELECT branch.name, 'branch' AS kind, branch.version FROM (SELECT explode(head.branches) AS branch FROM ndlake_head)
UNION ALL
SELECT substring(entry.name, 5), 'tag', entry.version FROM (
  SELECT explode(page.names.entries) AS entry
  FROM ndlake_head JOIN ndlake_subtrees tree ON tree.root = head.names
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE entry.name LIKE 'tag/%';

-- The tensors of every kept version, other than those that have expired in it.
CREATE OR REPLACE TEMP VIEW ndlake_tensors AS
SELECT version, tensor.* FROM (
  SELECT v.version, v.gone, explode(page.catalog.entries) AS tensor
  FROM (
    SELECT version.number AS version, version.catalog,
           transform(filter(expiries, entry -> version.number BETWEEN bigint(right(entry.name, 20)) AND entry.version),
                     entry -> concat(substr(entry.name, 9, length(entry.name) - 29), '/')) AS gone
    FROM ndlake CROSS JOIN ndlake_head
    WHERE kind = 'meta' AND version IS NOT NULL AND NOT exists(head.expired, span -> version.number BETWEEN span.first AND span.last)
  ) v JOIN ndlake_subtrees tree ON tree.root = v.catalog
  JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
) WHERE tensor.layout <> 'group' AND NOT exists(gone, prefix -> startswith(concat(tensor.name, '/'), prefix));

-- The key of the row that stores each chunk of a tensor at a version. Join it to `ndlake` on
-- tensor_id, write_id and ordinal. `low` and `high` are the corners of the box around its cells.
CREATE OR REPLACE TEMP VIEW ndlake_rows AS
SELECT version, name, dtype, layout, grid, tensor_id,
       transform(entry.origin, (first, axis) -> first - coalesce(get(shift, axis), 0)) AS origin,
       entry.row.write_id, entry.row.ordinal, codec,
       transform(IF(size(entry.low) > 0, entry.low, entry.origin), (first, axis) -> first - coalesce(get(shift, axis), 0)) AS low,
       transform(IF(size(entry.low) > 0, entry.low, entry.origin),
                 (first, axis) -> first - coalesce(get(shift, axis), 0) + entry.extent[axis] - 1) AS high
FROM (
  SELECT version, name, dtype, layout, grid, tensor_id, codec,
         from_json(attributes, '`_ndlake:offset` ARRAY<BIGINT>').`_ndlake:offset` AS shift, explode(map.entries) AS entry
  FROM ndlake_tensors
  UNION ALL
  SELECT t.version, t.name, t.dtype, t.layout, t.grid, t.tensor_id, t.codec,
         from_json(t.attributes, '`_ndlake:offset` ARRAY<BIGINT>').`_ndlake:offset`, explode(IF(page.ordinal IS NULL,
    raise_error(printf('The lake is damaged: a page of the chunk map of the tensor %s at version %s is missing', t.name, t.version)),
    page.chunk_map.entries))
  FROM (SELECT *, explode(map.pages.page) AS top FROM ndlake_tensors) t
  LEFT JOIN ndlake_subtrees tree ON tree.root = t.top
  LEFT JOIN ndlake page ON page.kind = 'meta' AND page.write_id = tree.write_id AND page.ordinal = tree.ordinal
);

-- The byte ranges of other files in which the cells of linked chunks lie.
CREATE OR REPLACE TEMP VIEW ndlake_links AS
SELECT version, name, low, high, piece.file.url, piece.`offset`, piece.length, piece.filters FROM (
  SELECT r.version, r.name, r.low, r.high, explode(from_json(string(own.chunk),
    'ARRAY<STRUCT<file: STRUCT<url: STRING>, `offset`: BIGINT, length: BIGINT, filters: ARRAY<STRING>>>')) AS piece
  FROM ndlake_rows r JOIN ndlake own
    ON own.kind = 'ftsf' AND own.codec = 'link' AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
) WHERE piece.file IS NOT NULL;

-- The cells of a tensor of strings or bytes at a version, other than those that hold the fill value.
CREATE OR REPLACE TEMP VIEW ndlake_texts AS
WITH links AS (
  SELECT r.version, r.name, r.tensor_id, r.origin, r.high,
         posexplode(concat(coalesce(own.chain, array()), array(named_struct('write_id', r.write_id, 'ordinal', r.ordinal)))) AS (depth, link)
  FROM ndlake_rows r LEFT JOIN ndlake own
    ON own.kind = 'ftsf' AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
  WHERE r.dtype IN ('string', 'bytes')
),
stored AS (
  SELECT * FROM ndlake WHERE codec IN ('raw', 'patch')
  -- So that no dense file is read in a lake without text.
  AND kind = (SELECT max('ftsf') FROM ndlake WHERE kind = 'meta' AND arrays_overlap(catalog.entries.dtype, array('string', 'bytes')))
),
payloads AS (
  SELECT l.version, l.name, l.origin, l.high, l.depth, d.extent, d.chunk, d.codec = 'patch' AS is_patch,
    IF(d.codec = 'patch',
       try_cast(conv(hex(concat(substr(chunk, 4, 1), substr(chunk, 3, 1), substr(chunk, 2, 1), substr(chunk, 1, 1))), 16, 10) AS INT),
       int(aggregate(d.extent, 1L, (volume, length) -> volume * length))) AS n
  FROM links l LEFT JOIN stored d
    ON d.tensor_id = l.tensor_id AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
),
-- Spark copies a binary column at each use, so the outer `transform` binds the chunk once, as `c`.
numbers AS (
  SELECT *, IF(is_patch, 5 + 8 * n, 1 + 4 * n) AS first_byte,
    transform(array(chunk), c -> transform(IF(is_patch, array(5 + 4 * n, 5), array(1)), low -> transform(sequence(low, low + n - 1), at ->
      int(conv(hex(concat(substr(c, at + 3 * n, 1), substr(c, at + 2 * n, 1), substr(c, at + n, 1), substr(c, at, 1))), 16, 10))
    )))[0] AS lists
  FROM payloads WHERE n IS DISTINCT FROM 0
),
cells AS (
  SELECT version, name, origin, high, depth, extent, inline(arrays_zip(
    CASE WHEN is_patch IS NULL
      THEN raise_error(printf('The lake is damaged: a data row of the tensor %s at version %s is missing', name, version))
      WHEN is_patch THEN get(lists, 1) ELSE sequence(0, n - 1)
    END,
    transform(array(chunk), c ->
      zip_with(slice(concat(array(0), lists[0]), 1, n), lists[0], (start, stop) -> substr(c, first_byte + start, stop - start)))[0]
  )) AS (at, bytes)
  FROM numbers
),
states AS (
  SELECT version, name, origin, high, coordinates, max_by(bytes, depth) AS bytes FROM (
    SELECT *, transform(origin, (low, axis) ->
      low + (at DIV aggregate(slice(extent, axis + 2, size(extent)), 1L, (stride, length) -> stride * length)) % extent[axis]) AS coordinates
    FROM cells
  ) WHERE forall(zip_with(coordinates, high, (at, most) -> at <= most), fits -> fits)
  GROUP BY version, name, origin, high, coordinates
)
SELECT version, name, coordinates, IF(dtype = 'string', string(bytes), NULL) AS text, bytes, origin AS low, high
FROM states JOIN ndlake_tensors USING (version, name) WHERE bytes <> substr(fill, 5);

-- The numbers in the rows of sparse tensors and of dense ones with the codec `open`, with their deltas applied.
CREATE OR REPLACE TEMP VIEW ndlake_numbers AS
WITH links AS (
  SELECT r.version, r.name, r.dtype, r.layout, r.grid, r.tensor_id, r.origin, r.low, r.high,
         posexplode(concat(coalesce(own.chain, array()), array(named_struct('write_id', r.write_id, 'ordinal', r.ordinal)))) AS (depth, link)
  FROM ndlake_rows r LEFT JOIN ndlake own
    ON own.kind <> 'meta' AND own.tensor_id = r.tensor_id AND own.write_id = r.write_id AND own.ordinal = r.ordinal
  WHERE (r.layout <> 'ftsf' OR r.codec = 'open') AND r.dtype NOT IN ('string', 'bytes')
),
payloads AS (
  SELECT l.*, d.codec, d.extent, d.offsets, d.fptr, d.fids, d.ints, d.deleted,
    coalesce(transform(d.ints, multiple -> multiple * coalesce(get(d.doubles, 0), 1D)), CAST(d.floats AS ARRAY<DOUBLE>), d.doubles) AS parts,
    transform(d.extent, (unused, axis) -> aggregate(slice(d.extent, axis + 2, size(d.extent)), 1L, (a, b) -> a * b)) AS strides
  FROM links l LEFT JOIN ndlake d
    ON d.kind <> 'meta' AND d.tensor_id = l.tensor_id AND d.write_id = l.link.write_id AND d.ordinal = l.link.ordinal
),
cells AS (
  SELECT version, name, dtype, low, high, depth, inline(arrays_zip(
    CASE WHEN codec IS NULL
      THEN raise_error(printf('The lake is damaged: a data row of the tensor %s at version %s is missing', name, version))
      WHEN layout = 'csf' THEN transform(
        aggregate(transform(coalesce(fptr, array()), (pointers, level) -> level), transform(fids[0], id -> array(id)), (paths, level) ->
          flatten(transform(paths, (path, node) -> transform(
            slice(fids[level + 1], int(fptr[level][node]) + 1, int(fptr[level][node + 1] - fptr[level][node])),
            id -> concat(path, array(id)))))),
        path -> transform(grid, (unused, axis) -> path[int(array_position(grid, bigint(axis))) - 1]))
      ELSE transform(IF(codec = 'values', sequence(0L, aggregate(extent, 1L, (a, b) -> a * b) - 1), offsets),
        at -> transform(origin, (first, axis) -> first + (at DIV strides[axis]) % extent[axis]))
    END,
    filter(parts, (part, at) -> dtype NOT LIKE 'complex%' OR at % 2 = 0),
    filter(parts, (part, at) -> dtype LIKE 'complex%' AND at % 2 = 1),
    IF(dtype LIKE '%float%' OR dtype LIKE 'complex%', array(), ints),
    IF(deleted IS NULL, array(), transform(parts, (part, at) -> array_contains(deleted, bigint(at))))
  )) AS (coordinates, real, imaginary, whole, is_deleted)
  FROM payloads
),
states AS (
  SELECT version, name, dtype, low, high, coordinates, max_by(struct(real, imaginary, whole, is_deleted), depth) AS last
  FROM cells
  -- A base may reach further than the row that stands on it.
  WHERE coordinates IS NOT NULL AND forall(zip_with(coordinates, high, (at, most) -> at <= most), fits -> fits)
  GROUP BY version, name, dtype, low, high, coordinates
)
SELECT version, name, coordinates, coalesce(double(integer), last.real) AS value, last.imaginary, integer, low, high FROM (
  SELECT *, CAST(last.whole + IF(dtype = 'uint64' AND last.whole < 0, 18446744073709551616BD, 0) AS DECIMAL(20, 0)) AS integer
  FROM states WHERE NOT coalesce(last.is_deleted, false)
);

-- The cells of dense tensors with the codec `open` that no row holds, and that so have the fill value.
CREATE OR REPLACE TEMP VIEW ndlake_fills AS
WITH grids AS (
  SELECT version, name, dtype, shape, grid, zip_with(shape, grid, (length, step) -> (length + step - 1) DIV step) AS counts,
         from_json(attributes, '`_ndlake:fill` ARRAY<STRING>').`_ndlake:fill` AS fill
  FROM ndlake_tensors WHERE layout = 'ftsf' AND codec = 'open' AND dtype NOT IN ('string', 'bytes') AND NOT array_contains(shape, 0)
),
chunks AS (
  SELECT *, transform(low, (first, axis) -> least(first + grid[axis], shape[axis]) - 1) AS high FROM (
    SELECT *, transform(grid, (step, axis) ->
      step * ((at DIV aggregate(slice(counts, axis + 2, size(counts)), 1L, (a, b) -> a * b)) % counts[axis])) AS low
    FROM (SELECT *, explode(sequence(0L, aggregate(counts, 1L, (a, b) -> a * b) - 1)) AS at FROM grids)
  )
),
unfilled AS (
  SELECT version, name, c.dtype, c.fill, low, c.high, r.high AS stored, zip_with(low, c.high, (a, b) -> b - a + 1) AS extent
  FROM chunks c LEFT JOIN ndlake_rows r USING (version, name, low) WHERE NOT r.high <=> c.high
),
cells AS (
  SELECT *, transform(low, (first, axis) ->
    first + (at DIV aggregate(slice(extent, axis + 2, size(extent)), 1L, (a, b) -> a * b)) % extent[axis]) AS coordinates
  FROM (SELECT *, explode(sequence(0L, aggregate(extent, 1L, (a, b) -> a * b) - 1)) AS at FROM unfilled)
)
SELECT version, name, coordinates, double(fill[0]) AS value, double(get(fill, 1)) AS imaginary,
       IF(dtype LIKE '%float%' OR dtype LIKE 'complex%', NULL, try_cast(fill[0] AS DECIMAL(20, 0))) AS integer, low, high
FROM cells WHERE stored IS NULL OR exists(zip_with(coordinates, stored, (a, b) -> a > b), beyond -> beyond);

-- The cells of a tensor at a version. `value` is the value, or the real part, as a double. `integer` is exact for
-- integers, booleans and the ticks of times. A query that covers a dense tensor which SQL cannot read is an error.
CREATE OR REPLACE TEMP VIEW ndlake_cells AS
SELECT version, name, coordinates, value, imaginary, integer, string(NULL) AS text, binary(NULL) AS bytes, low, high
FROM (SELECT * FROM ndlake_numbers UNION ALL SELECT * FROM ndlake_fills)
UNION ALL
SELECT version, name, coordinates, NULL, NULL, NULL, text, bytes, low, high FROM ndlake_texts
UNION ALL
-- The other columns all come out of `inline`, so that no filter on them can remove this branch.
SELECT version, name, inline(CAST(raise_error(concat(
    'The views cannot read the tensor ', name, ' at version ', version, ', because its dense cells have the codec ', codec, '. ',
    'Read it in Spark through `ndlake views LAKE --tensor NAME`, or convert it with `ndlake rechunk LAKE NAME --codec open`, ',
    'or leave it out with a filter on name and version.'
  )) AS ARRAY<STRUCT<coordinates: ARRAY<BIGINT>, value: DOUBLE, imaginary: DOUBLE, integer: DECIMAL(20, 0),
                     text: STRING, bytes: BINARY, low: ARRAY<BIGINT>, high: ARRAY<BIGINT>>>))
FROM ndlake_tensors WHERE layout = 'ftsf' AND codec <> 'open' AND dtype NOT IN ('string', 'bytes') AND NOT array_contains(shape, 0);
