"""`files(...)`: SQL on files that are in no lake."""

import json
import os
import re
from pathlib import Path

import harness
import numpy as np
import pytest
import xarray as xr
import zarr
from conftest import run

import ndlake

CELLS = np.random.default_rng(0).integers(0, 1000, (3, 8, 200, 300)).astype("f4")
NAMES = ["data/2024/a.nc", "data/2025/b's.nc", "data/c.nc"]


@pytest.fixture(autouse=True)
def archive(path):
    for name, cells, kind in zip(NAMES, CELLS, ["NETCDF4", "NETCDF4", "NETCDF3_CLASSIC"], strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        encoding = {"u": {"zlib": True, "chunksizes": (2, 200, 300)}} if kind == "NETCDF4" else {}
        xr.Dataset({"u": (("time", "y", "x"), cells), "small": ("time", cells[:, 0, 0])}).to_netcdf(
            name, format=kind, encoding=encoding
        )


def rows(query, **options):
    return [tuple(row.values()) for row in ndlake.sql(query, **options).to_pylist()]


def test_every_way_to_ask_needs_no_lake_and_leaves_none(path, monkeypatch, tmp_path):
    os.mkdir("scratch")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    query = "SELECT file, sum(value) AS total FROM files('data/**/*.nc', 'u') WHERE y = 7 GROUP BY file ORDER BY file"
    expected = [{"file": name, "total": cells[:, 7].sum(dtype="f8")} for name, cells in zip(NAMES, CELLS, strict=True)]
    assert ndlake.sql(query).to_pylist() == ndlake.open(path).sql(query).to_pylist() == expected
    for arguments in ([query], [path, query]):
        assert json.loads(run("sql", *arguments, "--format", "json").stdout) == expected
    assert not os.path.exists(path) and os.listdir("scratch") == []
    assert "not a lake" in run("sql", path, "SELECT * FROM u", status=1).stderr
    assert "read-only" in run("sql", path, f"CREATE TABLE t AS {query}", status=1).stderr


def test_cells_selections_and_tables_of_ones_own():
    query = "SELECT * FROM files('data/*.nc', 'u', '1, 2:4, 5') ORDER BY y"
    assert ndlake.sql(query).column_names == ["file", "time", "y", "x", "value"]
    assert rows(query) == [(NAMES[2], 1, y, 5, CELLS[2, 1, y, 5]) for y in (2, 3)]
    for pattern in ("'data/**'", "['data/c.nc', 'data/202?/*']"):
        assert rows(f"SELECT DISTINCT file FROM files({pattern}, 'small') ORDER BY file") == [(name,) for name in NAMES]
    Path("steps.csv").write_text("time\n3\n")
    query = "SELECT value FROM files('data/*/*.nc', 'small') JOIN steps USING (time) ORDER BY file"
    assert rows(query, tables={"steps": "steps.csv"}) == [(cell,) for cell in CELLS[:2, 3, 0, 0]]


def test_filters_leave_files_unopened_and_chunks_unread():
    Path("data/z.nc").write_bytes(b"CDF\1 broken")
    query = "SELECT value FROM files('data/**/*.nc', 'u') WHERE file LIKE '%2025%' AND time = 5 AND y = 0 AND x = 1"
    assert rows(query) == [(CELLS[1, 5, 0, 1],)]
    assert re.search(r"chunks_read=(\d+)", str(rows(f"EXPLAIN ANALYZE {query}")))[1] == "1"
    assert rows("SELECT count(*) FROM files('data/**/*.nc', 'u') WHERE file = 'none'") == [(0,)]
    with pytest.raises(ndlake.InvalidError, match="z.nc"):
        rows("SELECT max(value) FROM files('data/**/*.nc', 'u')")


def test_files_that_disagree_are_named():
    xr.Dataset({"v": ("time", [1])}).to_netcdf("data/0.nc")
    xr.Dataset({"small": ("time", np.int8([5]))}).to_netcdf("data/d.nc")
    xr.Dataset({"u": (("time", "x", "y"), CELLS[0])}).to_netcdf("data/e.nc")
    for arguments, cause in [
        ("'data/*.nc', 'small'", '0.nc" has no variable "small", only ."v"'),
        ("'data/*.nc', 'small', skip_missing => true", "d.nc.* dtype int8"),
        ("'data/[ce].nc', 'u'", "e.nc.* dimensions"),
        ("'data/c.nc'", "several variables"),
        ("'data/*.h5', 'u'", "no file matches"),
    ]:
        with pytest.raises(ndlake.InvalidError, match=cause):
            rows(f"SELECT sum(value) FROM files({arguments})")
    query = "SELECT sum(value) FROM files('data/*.nc', 'small', skip_missing => true, cast_to => 'float64')"
    assert rows(query) == [(CELLS[2, :, 0, 0].sum() + 5,)]


def test_other_formats_on_an_object_store_beside_a_lakes_tensors(s3, path):
    np.save("a.npy", CELLS[0, 0])
    np.savetxt("b.csv", CELLS[0, 1] + 0.5, delimiter=",")
    zarr.create_array("c.zarr", data=CELLS[0, 2], chunks=(64, 64))
    for file in [Path("a.npy"), Path("b.csv"), *filter(Path.is_file, Path("c.zarr").rglob("*"))]:
        harness.put(s3, str(file), file.read_bytes())
    lake = ndlake.open(path)
    lake.save({"mask": CELLS[1, 0] > 500})
    query = f"""SELECT file, sum(f.value) FROM files('{s3}/*', cast_to => 'float64') f JOIN mask USING (d0, d1)
        WHERE mask.value GROUP BY file ORDER BY file"""
    expected = [(CELLS[0, step] + 0.5 * (step == 1))[CELLS[1, 0] > 500].sum(dtype="f8") for step in range(3)]
    assert lake.sql(query)[1].to_pylist() == expected
