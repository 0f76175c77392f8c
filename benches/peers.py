"""Each store behind the same calls, with its best lossless setting: byte shuffle and zstd level 1."""

import os
from collections.abc import Sequence
from typing import Any

import h5py
import hdf5plugin
import icechunk
import numpy as np
import tensorstore
import tiledb
import zarr

import ndlake

KEYS = {"access_key_id": "ndlake-test", "secret_access_key": "ndlake-test-secret"}
icechunk.set_logs_filter("error")


def blosc(cells: np.ndarray) -> dict[str, Any]:
    return {
        "name": "blosc",
        "configuration": {
            "cname": "zstd",
            "clevel": 1,
            "shuffle": "shuffle",
            "typesize": cells.itemsize,
            "blocksize": 0,
        },
    }


class Store:
    """An array at a path. With `endpoint`, the path is a prefix in the bucket `bench` there."""

    def __init__(self, path: str, endpoint: str | None = None) -> None:
        self.path, self.endpoint = path, endpoint

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        raise NotImplementedError

    def open(self) -> Any:
        raise NotImplementedError

    def read(self, array: Any, key: Any) -> np.ndarray:
        return array[key]


class Ndlake(Store):
    def lake(self) -> ndlake.Lake:
        if self.endpoint is None:
            return ndlake.open(self.path)
        return ndlake.open(
            f"s3://bench/{self.path}", storage_options={"endpoint": self.endpoint, "region": "us-east-1", **KEYS}
        )

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        with self.lake().commit() as tx:
            tx.write("x", cells, chunks=chunks)

    def open(self) -> Any:
        return self.lake()["x"]


class Zarr(Store):
    def create(self, store: Any, cells: np.ndarray, chunks: Sequence[int]) -> None:
        zarr.create_array(
            store,
            name="x",
            shape=cells.shape,
            dtype=cells.dtype,
            chunks=tuple(chunks),
            compressors=blosc(cells),
            dimension_names=list("tyxc"[: cells.ndim]),
        )[...] = cells

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        self.create(self.path, cells, chunks)

    def open(self) -> Any:
        return zarr.open_array(self.path, path="x", mode="r")


class Icechunk(Zarr):
    def storage(self) -> Any:
        if self.endpoint is None:
            return icechunk.local_filesystem_storage(self.path)
        options: dict[str, Any] = {"endpoint_url": self.endpoint, "allow_http": True, "force_path_style": True, **KEYS}
        return icechunk.s3_storage(bucket="bench", prefix=self.path, region="us-east-1", **options)

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        session = icechunk.Repository.create(self.storage()).writable_session("main")
        self.create(session.store, cells, chunks)
        session.commit("write")

    def open(self) -> Any:
        return zarr.open_array(
            icechunk.Repository.open(self.storage()).readonly_session("main").store, path="x", mode="r"
        )


class TensorStore(Store):
    def spec(self) -> dict[str, Any]:
        store = {"driver": "file", "path": self.path}
        if self.endpoint is not None:
            store = {
                "driver": "s3",
                "bucket": "bench",
                "path": self.path,
                "endpoint": self.endpoint,
                "aws_region": "us-east-1",
            }
        # Every store is synced once, after its write.
        return {
            "driver": "zarr3",
            "kvstore": store,
            "context": {"file_io_sync": False, "aws_credentials": {"type": "environment"}},
        }

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        metadata = {
            "shape": cells.shape,
            "data_type": cells.dtype.name,
            "chunk_grid": grid,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, blosc(cells)],
        }
        tensorstore.open({**self.spec(), "metadata": metadata}, create=True).result().write(cells).result()

    def open(self) -> Any:
        return tensorstore.open(self.spec()).result()

    def read(self, array: Any, key: Any) -> np.ndarray:
        return array[key].read().result()


class H5py(Store):
    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        os.mkdir(self.path)
        with h5py.File(f"{self.path}/x.h5", "w") as file:
            file.create_dataset(
                "x", data=cells, chunks=tuple(chunks), **hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.SHUFFLE)
            )

    def open(self) -> Any:
        # Without a cache of decoded chunks, like the others.
        return h5py.File(f"{self.path}/x.h5", rdcc_nbytes=0)["x"]

    def read(self, array: Any, key: Any) -> np.ndarray:
        return np.stack([array[index] for index in key]) if isinstance(key, np.ndarray) else array[key]


class TileDB(Store):
    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        dims = [
            tiledb.Dim(f"d{axis}", (0, length - 1), chunks[axis], dtype=np.int64)
            for axis, length in enumerate(cells.shape)
        ]
        value = tiledb.Attr(dtype=cells.dtype, filters=[tiledb.ByteShuffleFilter(), tiledb.ZstdFilter(1)])
        tiledb.Array.create(self.path, tiledb.ArraySchema(tiledb.Domain(*dims), [value]))
        with tiledb.open(self.path, "w") as array:
            array[...] = cells

    def open(self) -> Any:
        return tiledb.open(self.path)

    def read(self, array: Any, key: Any) -> np.ndarray:
        return array.multi_index[key.tolist()][""] if isinstance(key, np.ndarray) else array[key]


class Npy(Store):
    """The limit that file I/O sets: no compression, no checksum."""

    def write(self, cells: np.ndarray, chunks: Sequence[int]) -> None:
        os.mkdir(self.path)
        np.save(f"{self.path}/x.npy", cells)

    def open(self) -> Any:
        return np.load(f"{self.path}/x.npy", mmap_mode="r")

    def read(self, array: Any, key: Any) -> np.ndarray:
        return np.array(array[key])
