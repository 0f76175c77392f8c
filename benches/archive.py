"""Daily files that stay where they are, beside VirtualiZarr with Icechunk."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import boto3
import datasets
import icechunk
import network
import numpy as np
import obstore
import peers
import virtualizarr
import xarray
import zarr
from measure import race
from obspec_utils.registry import ObjectStoreRegistry
from virtualizarr.parsers import HDFParser

import ndlake

DAYS, PREFIX = 1000, "s3://bench/days/"
URLS = [f"{PREFIX}{day:04}.nc" for day in range(DAYS)]


def _lake(name: str, endpoint: str) -> ndlake.Lake:
    storage = {"endpoint": endpoint, "region": "us-east-1", **peers.KEYS}
    return ndlake.open(f"s3://bench/lake-{name}", storage_options=storage, allow_links=[PREFIX])


def _link(name: str, endpoint: str) -> None:
    with _lake(name, endpoint).commit() as tx:
        tx.import_files(*URLS, link=True, append="time")


def _repository(name: str, endpoint: str) -> icechunk.Repository:
    config = icechunk.RepositoryConfig.default()
    store = icechunk.s3_store(region="us-east-1", endpoint_url=endpoint, allow_http=True, force_path_style=True)
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(PREFIX, store))
    keys: Any = peers.KEYS
    access = icechunk.containers_credentials({PREFIX: icechunk.s3_credentials(**keys)})
    storage = peers.Icechunk(f"ice-{name}", endpoint).storage()
    return icechunk.Repository.open_or_create(storage, config, authorize_virtual_chunk_access=access)


def _virtualize(name: str, endpoint: str, parallel: Any) -> None:
    store = obstore.store.from_url("s3://bench", endpoint=endpoint, client_options={"allow_http": True}, **peers.KEYS)
    dataset = virtualizarr.open_virtual_mfdataset(
        URLS,
        registry=ObjectStoreRegistry({"s3://bench": store}),
        parser=HDFParser(),
        combine="nested",
        concat_dim="time",
        parallel=parallel,
    )
    session = _repository(name, endpoint).writable_session("main")
    dataset.vz.to_icechunk(session.store)
    session.commit("link")


def archive() -> None:
    warnings.simplefilter("ignore")
    cells = datasets.field(64).reshape(-1, 256, 256)[:DAYS]
    with network.minio(Path("minio").absolute()) as port:
        endpoint = f"http://127.0.0.1:{port}"
        client = boto3.client("s3", endpoint_url=endpoint)
        for day, url in enumerate(URLS):
            labels = {"time": [np.datetime64("2020-01-01") + day], "y": np.arange(256.0), "x": np.arange(256.0)}
            encoding: Any = {"u": {"zlib": True, "complevel": 1}, "time": {"units": "days since 2020-01-01"}}
            one = xarray.Dataset({"u": (("time", "y", "x"), cells[day : day + 1])}, labels)
            one.to_netcdf("day.nc", encoding=encoding)
            client.upload_file("day.nc", "bench", url.removeprefix("s3://bench/"))
        links = {
            "ndlake": lambda turn: _link(f"{turn}", endpoint),
            "VirtualiZarr": lambda turn: _virtualize(f"{turn}", endpoint, False),
            "VirtualiZarr with threads": lambda turn: _virtualize(f"t{turn}", endpoint, ThreadPoolExecutor),
        }
        race("1,000 daily files on MinIO: link", links, rounds=1)

        def theirs(key: Any, _: int) -> Any:
            session = _repository("0", endpoint).readonly_session("main")
            return zarr.open_array(session.store, path="u", mode="r")[key]

        for work, key in (("a box of every day", np.s_[:, 100:120, 30:60]), ("30 days whole", np.s_[500:530])):
            reads = {
                "ndlake": partial(lambda key, _: _lake("0", endpoint)["u"][key], key),
                "Icechunk": partial(theirs, key),
            }
            check = partial(lambda key, found, _: np.array_equal(found, cells[key]), key)
            race(f"1,000 daily files on MinIO: open and read {work}", reads, check, rounds=5)
