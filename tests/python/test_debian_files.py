"""The NetCDF and HDF5 files of Debian's ferret-datasets and libncarg-data, in and out again."""

import os
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from conftest import files, need, run, same

import ndlake

FOLDER = Path(os.environ.get("NDLAKE_TEST_DEBIAN", os.devnull))
pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning", "ignore::FutureWarning")


def is_netcdf(file):
    with file.open("rb") as stream:
        return stream.read(4) in (b"CDF\1", b"CDF\2", b"CDF\5", b"\x89HDF")


FILES = sorted(file for file in FOLDER.rglob("*") if file.is_file() and not file.is_symlink() and is_netcdf(file))


def test_the_files_are_there():
    need(FILES, "the unpacked packages at NDLAKE_TEST_DEBIAN")
    assert len(FILES) == 105


def assert_same(found, expected, exactly=True):
    """NetCDF makes up names for the axes of plain HDF5, and reads its bytes as strings and beyond their end."""
    if any("phony_dim_0" in node.dims for node in expected.subtree):
        assert set(found.groups) == set(expected.groups)
    else:
        (xr.testing.assert_identical if exactly else xr.testing.assert_equal)(found, expected)
    for node in expected.subtree:
        for name, variable in node.variables.items():
            cells = found[node.path][name].values
            cells = cells.astype(variable.dtype) if variable.dtype.kind in "OSUT" else cells
            np.testing.assert_array_equal(cells, variable.values, name, strict=exactly)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_file_is_the_same_by_every_way(path, file):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.import_files(file, strict=True)
    # Where xarray cannot read a file's times, its other cells are still compared.
    for options in ({}, {"decode_times": False}, {"decode_cf": False}):
        try:
            expected = xr.open_datatree(file, engine="netcdf4", **options).load()
            break
        except ValueError:
            continue
    else:
        pytest.fail("xarray cannot open it")
    assert_same(xr.open_datatree(path, engine="ndlake", **options), expected)
    ndlake.xarray.write(expected, "written")
    assert_same(xr.open_datatree("written", engine="ndlake", **options), expected)
    lake.export("out.nc")
    assert_same(xr.open_datatree("out.nc", engine="netcdf4", **options), expected)
    lake.export("out.zarr")
    assert_same(xr.open_datatree("out.zarr", engine="zarr", consolidated=False, **options), expected, exactly=False)


def test_the_largest_files_link_into_a_fiftieth_of_their_size(path):
    need(FILES, "the unpacked packages at NDLAKE_TEST_DEBIAN")
    largest, compared = sorted(FILES, key=lambda file: -file.stat().st_size)[:40], 0
    for number, file in enumerate(largest):
        run("import", path, file, "--link", "--prefix", f"f{number}")
    assert sum(files(path).values()) <= 0.02 * sum(file.stat().st_size for file in largest)
    lake = ndlake.open(path, allow_links=[FOLDER])

    def variables(group):
        yield from group.variables.values()
        for inner in group.groups.values():
            yield from variables(inner)

    for number, file in enumerate(largest):
        with netCDF4.Dataset(file) as dataset:
            dataset.set_auto_maskandscale(False)
            dataset.set_auto_chartostring(False)
            for variable in variables(dataset):
                found = lake[f"f{number}{variable.group().path.rstrip('/')}/{variable.name}"][...]
                expected = np.asarray(variable[...])
                if expected.dtype.kind in "OSU":
                    texts = [
                        [cell.encode() if isinstance(cell, str) else cell for cell in own.flat]
                        for own in (found, expected)
                    ]
                    assert b"".join(texts[0]).replace(b"\0", b"") == b"".join(texts[1]), variable.name
                else:
                    assert same(found, expected.astype(expected.dtype.newbyteorder("="))), (file, variable.name)
                compared += 1
    assert compared > 200 and lake.verify()["damage"] == []
