"""Whole jobs of xarray's users, beside `to_zarr`."""

from typing import Any

import dask.array
import datasets
import distributed
import numpy as np
import xarray as xr
from measure import durable, race, report, size

import ndlake

DIMS = ("time", "y", "x")


def _race_writes(work: str, ours: Any, theirs: Any, expected: xr.DataArray) -> None:
    race(
        work,
        {"ndlake": durable(lambda turn: ours(f"lake-{turn}")), "to_zarr": durable(lambda turn: theirs(f"{turn}.zarr"))},
    )
    for found in (xr.open_dataset("lake-0", engine="ndlake", chunks={}), xr.open_zarr("0.zarr", consolidated=False)):
        if not found.t.variable.equals(expected.variable):
            raise AssertionError(f"{work} went wrong")
    report(f"{work}: size", "MiB", {"ndlake": size("lake-0") / 2**20, "to_zarr": size("0.zarr") / 2**20})


def netcdf() -> None:
    field = xr.DataArray(datasets.field(256), dims=DIMS, name="t")
    field.to_netcdf("in.nc", encoding={"t": {"zlib": True, "complevel": 4, "chunksizes": (4, 256, 256)}})

    def ours(location: str) -> None:
        with ndlake.open(location).commit() as tx:
            tx.import_files("in.nc")

    def theirs(location: str) -> None:
        xr.open_dataset("in.nc", chunks={}).to_zarr(location, consolidated=False)

    _race_writes("import 1 GiB of compressed NetCDF-4", ours, theirs, field)


def _block(block_id: tuple[int, ...]) -> np.ndarray:
    """Cheap to compute, so that the time is that of writing."""
    along = np.sin(np.arange(1024, dtype=np.float32) / 97 + block_id[0] / 5)
    return 280 + 10 * np.outer(along, along) + np.random.default_rng(block_id).random((4, 1024, 1024), np.float32) / 3


def cluster() -> None:
    cells = dask.array.map_blocks(_block, chunks=((4,) * 128, (1024,), (1024,)), meta=np.ones((0, 0, 0), np.float32))
    field, options = xr.DataArray(cells, dims=DIMS, name="t"), {"host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as workers, distributed.Client(workers):
        _race_writes(
            "write 2 GiB from two Dask workers",
            lambda location: ndlake.xarray.write(field, location),
            lambda location: field.to_zarr(location, consolidated=False),
            field,
        )
