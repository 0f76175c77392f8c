"""Files as their usual writers save them, against what those libraries read back."""

import json
import os
from pathlib import Path

import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from conftest import run
from numpy.testing import assert_array_equal

import ndlake

GAPPY = pd.DataFrame({"a": [np.nan, 2.5, 3.5, 1], "b": [4, np.nan, np.nan, 2], "c": [5, np.nan, 6, np.nan]})


def imported(path, *arguments):
    run("import", path, *arguments)
    return ndlake.open(path)


def opened(path, **options):
    return xr.load_dataset(path, engine="ndlake", **options)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("missing", ["", "NA", "#N/A", "null", "nan"])
@pytest.mark.parametrize(
    "index", [None, range(4), pd.Index(list("wxyz"), name="station")], ids=["bare", "index", "names"]
)
def test_a_table_with_missing_values_and_row_labels(index, missing, separator, path):
    frame = GAPPY if index is None else GAPPY.set_axis(index)
    frame.to_csv("in.csv", sep=separator, na_rep=missing, index=index is not None)
    tensor = imported(path, "in.csv")["in"]
    assert_array_equal(tensor[...], GAPPY.to_numpy(), strict=True)
    assert tensor.attrs == {"columns": list("abc")} | ({} if index is None else {"rows": list(map(str, index))})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n,\n3,4\n", "line 3"),
        ("a,b\n,\n3,4\n", "line 2"),
        ("country,2019,2020\nChad,1,2\n", "--header"),
        ('a\n1\n""\n2\n', "line 3"),
        ("a,b\n#DIV/0!,2\n3,4\n", "line 2"),
        (f"a,b\n{2**60 + 1},NA\n", "large integers"),
    ],
)
def test_a_table_that_could_mean_two_things(text, cause, path):
    Path("in.csv").write_text(text)
    assert cause in run("import", path, "in.csv", status=1).stderr


@pytest.mark.parametrize("save", ["to_csv", "to_parquet"])
def test_a_pandas_index_does_not_hide_a_list_of_cells(save, path):
    frame = pd.DataFrame({"i": [0, 0, 1, 1], "j": [0, 2, 0, 1], "value": [1.5, 2.5, -1.0, 3.5]})
    getattr(frame[frame.value > 0], save)("in.data")
    assert imported(path, "in.data")["in"][...].tolist() == [[1.5, 0, 2.5], [0, 3.5, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "name,a,b\nalice,1.5,\nbob,2.5,3.5\n",
        "name,x\nApple,1.5\n3M,2.5\nIBM,3.5\n",
        "name,x\nApple,1.5\n",
        "country,2019,2020\nChad,1,2\n",
    ],
)
def test_a_labelled_row_is_no_title(text, path):
    Path("in.csv").write_text(text)
    assert_array_equal(
        imported(path, "in.csv", *["--header"] * ("2019" in text))["in"][...], pd.read_csv("in.csv", index_col=0)
    )


def test_a_skipped_column_neither_shifts_nor_stands_for_another(path):
    pq.write_table(pa.table({"id": [1, 2], "counts": [3, 4]}), "whole.parquet")
    pq.write_table(pa.table({"id": [1, 2], "counts": [3, None]}), "gap.parquet")
    for files in (["whole.parquet", "gap.parquet"], ["gap.parquet", "whole.parquet"]):
        assert "NULL" in run("import", path, *files, "--append", "0", status=1).stderr
    imported(path, "whole.parquet")
    run("import", path, "gap.parquet", "--replace", status=1)
    run("write", path, "counts", "gap.parquet", status=1)


def test_durations_keep_their_fractions_and_their_gaps(path):
    def add(group, values, **encoding):
        xr.Dataset({"v": ("x", values, {"units": "days"})}).to_netcdf("in.nc", encoding={"v": encoding})
        return imported(path, "in.nc", "--append", "x", "--prefix", group)

    add("floats", [1 / 7], _FillValue=None)
    assert add("floats", [1 / 7], _FillValue=np.nan)["floats/v"][...].tolist() == [1 / 7] * 2
    add("whole", [1, np.nan], dtype="i2", _FillValue=-999)
    assert add("whole", [0.5]).sql("SELECT v FROM dataset('whole') ORDER BY x")[0].to_pylist() == [24, None, 12]


def test_nulls_are_nan_or_named(path):
    columns = {kind: pa.array([1.5, None, 3]).cast(kind) for kind in ("float16", "float32", "float64")}
    pq.write_table(pa.table({**columns, "label": [1, 2, None]}), "in.parquet", row_group_size=2)
    assert "label" in run("import", path, "in.parquet", "--strict", status=1).stderr
    with pytest.raises(ndlake.InvalidError, match="label"), ndlake.open(path).commit() as tx:
        tx.import_files("in.parquet", strict=True)
    assert 'skipped "label"' in run("import", path, "in.parquet").stderr
    assert ndlake.open(path).keys() == list(columns)
    for kind in columns:
        assert_array_equal(ndlake.open(path)[kind][...], np.array([1.5, np.nan, 3], kind), strict=True)


def test_arrow_tensors_with_a_permutation(path):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(np.arange(48), 24))
    pq.write_table(pa.table({"x": column}), "in.parquet")
    assert_array_equal(imported(path, "in.parquet")["x"][...], np.arange(48).reshape(2, 2, 3, 4).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("fill", [-9999.0, np.nan])
def test_a_dataset_goes_through_zarr_and_back(fill, version, path):
    dataset = xr.Dataset({"t": ("x", np.float32([1, np.nan, 3]))}, {"x": [0.5, 1.5, 2.5]})
    dataset.to_zarr("in.zarr", zarr_format=version, consolidated=False, encoding={"t": {"_FillValue": fill}})
    imported(path, "in.zarr").save({"bare": np.ones((2, 4))})
    run("export", path, "-o", "out.zarr")
    xr.testing.assert_identical(opened(path).drop_vars("bare"), dataset)
    xr.testing.assert_identical(xr.load_dataset("out.zarr", engine="zarr", consolidated=False), opened(path))


@pytest.mark.parametrize(
    ("dtype", "options", "edit"),
    [
        ("M8[ns]", {}, {}),
        (">m8[s]", {}, {}),
        ("u1", {}, {"fill_value": 7.0}),
        ("f4", {}, {"fill_value": "7"}),
        ("c8", {}, {"fill_value": None}),
        ("i4", {"compressors": numcodecs.BZ2()}, {}),
    ],
)
def test_zarr_2_as_it_is_written(dtype, options, edit, path):
    zarr.create_array("in.zarr", shape=(4, 4), dtype=dtype, chunks=(2, 2), zarr_format=2, **options)[:2] = (
        np.arange(1, 9).reshape(2, 4).astype(dtype)
    )
    metadata = Path("in.zarr/.zarray")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | edit))
    assert_array_equal(imported(path, "in.zarr")["in"][...], zarr.open("in.zarr")[...])


def test_zarr_chunks_in_undeclared_or_linked_folders(path):
    cells, keys = np.arange(1, 17).reshape(4, 4), {"name": "v2", "separator": "/"}
    zarr.create_array("in.zarr", data=cells, chunks=(2, 2), zarr_format=2, chunk_key_encoding=keys)
    metadata = Path("in.zarr/.zarray")
    metadata.write_text(
        json.dumps({key: value for key, value in json.loads(metadata.read_text()).items() if "separator" not in key})
    )
    os.rename("in.zarr/1", "moved")
    os.symlink("../moved", "in.zarr/1")
    assert_array_equal(imported(path, "in.zarr")["in"][...], cells)
    os.symlink(".", "in.zarr/circle")
    assert "links" in run("import", path, "in.zarr", status=1).stderr


@pytest.mark.parametrize("route", ["import", "write"])
@pytest.mark.parametrize("calendar", ["noleap", "all_leap", "360_day", "julian"])
def test_every_calendar_appends_across_epochs(calendar, route, path):
    parts = []
    for start in ["1899-02-27", "1900-02-28 06:00", "1900-03-05", "2004-02-20", "2004-12-01"]:
        times = xr.date_range(start, periods=2, calendar=calendar, use_cftime=True)
        parts.append(xr.Dataset({"t": ("time", [1.0, 2.0]), "wet": ("time", [True, False])}, {"time": times}))
        parts[-1].to_netcdf(f"{len(parts)}.nc")
    imported(path, "1.nc")
    if route == "import":
        imported(path, "2.nc", "3.nc", "4.nc", "5.nc", "--append", "time")
    else:
        with pytest.warns(match="cannot hold"):
            for part in parts[1:]:
                ndlake.xarray.write(part, path, append_dim="time")
    xr.testing.assert_equal(opened(path), xr.concat(parts, "time"))


def test_two_imports_of_one_transaction_see_each_other(path):
    parts = [
        xr.Dataset({"mask": ("x", np.eye(1, 5000)[0])}, {"time": [np.datetime64(time, "s")]})
        for time in ("2020-01-01", "2020-01-02", "2020-01-02T06")
    ]
    with pytest.warns(match="cannot hold|stored sparse"), ndlake.open(path).commit() as tx:
        for part in parts:
            part.to_netcdf(
                "in.nc",
                encoding={
                    "time": {"units": "days since 2020-01-01" if part is not parts[2] else "hours since 2020-01-01"}
                },
            )
            tx.import_files("in.nc", append="time")
    assert_array_equal(opened(path).time, [part.time[0].values for part in parts])


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("value", "fill"), [(400.0, -1), (-400.0, -1), (np.inf, -1), (np.nan, None)])
def test_packing_never_makes_another_number(value, fill, chunked, path):
    dataset = xr.Dataset({"t": ("x", [327.67, value])})
    dataset = dataset.chunk(x=1) if chunked else dataset
    dataset.t.encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": fill}
    with pytest.raises(ndlake.InvalidError, match="'t'"):
        ndlake.xarray.write(dataset, path)
    ndlake.xarray.write(dataset.isel(x=[0]), path)
    assert ndlake.open(path)["t"][...].tolist() == [32767]


def test_a_large_dask_variable_is_appended_in_the_stored_order(path):
    cells = np.arange(3 * 2**20, dtype="f8").reshape(3, -1)
    dataset = xr.Dataset({"t": (("time", "x"), cells)})
    ndlake.xarray.write(dataset.isel(time=[0]), path)
    ndlake.xarray.write(dataset.transpose().chunk(time=2), path, append_dim="time")
    assert_array_equal(ndlake.open(path)["t"][...], cells[[0, 0, 1, 2]])


def test_masks_in_a_list_are_not_dropped(path):
    rows = [np.ma.masked_equal([1.0, -9.0], -9.0)] * 2
    with ndlake.open(path).commit() as tx:
        tx["x"] = np.zeros((2, 2))
        for write in (lambda: tx.write("y", rows), lambda: tx["x"].__setitem__(..., rows)):
            with pytest.raises(ndlake.InvalidError, match="mask"):
                write()


def test_a_folder_whose_name_looks_url_encoded(path):
    ndlake.open("my%20data/lake").save({"x": np.ones(2)})
    run("verify", "my%20data/lake")


def test_a_listed_cell_without_a_value_is_nan(path):
    for text in ("i,j,value\n0,1,\n1,0,2.5\n", "i,j,value\n1,0,2.5\n0,1,\n"):
        with open("cells.csv", "w") as file:
            file.write(text)
        run("write", path, "x", "cells.csv")
        np.testing.assert_array_equal(ndlake.open(path)["x"], [[0, np.nan], [2.5, 0]])
