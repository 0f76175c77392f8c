"""ndlake beside its peers, interleaved on the same data. Run it with benches/run."""

import argparse
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import archive
import boto3
import datasets
import duckdb
import icechunk
import network
import numcodecs
import numpy as np
import peers
import pipelines
import products
import pyarrow as pa
import pyarrow.parquet as pq
import queries
import questions
import real_fields
import scipy.sparse
import spark
import tiledb
import training
import xarray
import zarr
from measure import chart, durable, race, report, size

import ndlake

CHUNKS = (4, 256, 256)
STORES = {
    "ndlake": peers.Ndlake,
    "TensorStore": peers.TensorStore,
    "h5py": peers.H5py,
    "Zarr": peers.Zarr,
    "Icechunk": peers.Icechunk,
    "TileDB": peers.TileDB,
    "(.npy)": peers.Npy,
}


def race_reads(
    work: str, stores: Mapping[str, peers.Store], cells: np.ndarray, keys: Sequence[Any], is_open: bool
) -> None:
    arrays = {name: store.open() for name, store in stores.items()}

    def read(name: str, turn: int) -> np.ndarray:
        return stores[name].read(arrays[name] if is_open else stores[name].open(), keys[turn])

    race(
        work,
        {name: partial(read, name) for name in stores},
        lambda found, turn: np.array_equal(found, cells[keys[turn]]),
        len(keys),
    )


def write_and_read(work: str, cells: np.ndarray, chunks: Sequence[int]) -> dict[str, peers.Store]:
    def write(name: str, turn: int) -> None:
        STORES[name](f"{os.getcwd()}/{name}-{turn}").write(cells, chunks)

    race(f"{work}: write", {name: durable(partial(write, name)) for name in STORES})
    stores = {name: store(f"{os.getcwd()}/{name}-0") for name, store in STORES.items()}
    report(f"{work}: size", "% of raw", {name: 100 * size(store.path) / cells.nbytes for name, store in stores.items()})
    # The writes take minutes, in which the kernel may drop the first files from its cache.
    for store in stores.values():
        store.read(store.open(), ...)
    race_reads(f"{work}: open and read all", stores, cells, [...] * 5, False)
    return stores


def slices(count: int, steps: int) -> dict[str, list[Any]]:
    starts = np.random.default_rng(0).integers(0, [steps - 16, 960, 960], (count, 3)).tolist()
    return {
        "one index": [t for t, _, _ in starts],
        "16x64x64 box": [np.s_[t : t + 16, y : y + 64, x : x + 64] for t, y, x in starts],
    }


def field() -> None:
    cells = datasets.field(256)
    stores = write_and_read("1 GiB field", cells, CHUNKS)
    for shape, keys in slices(21, 256).items():
        race_reads(f"1 GiB field: {shape}, already open", stores, cells, keys, True)
        race_reads(f"1 GiB field: open and {shape}", stores, cells, keys, False)
    codec, pieces = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.SHUFFLE), np.split(cells.ravel(), 1024)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        packed = list(pool.map(codec.encode, pieces))
        alone = {
            "(encode)": lambda _: sum(pool.map(lambda piece: len(codec.encode(piece)), pieces)),
            "(decode)": lambda _: sum(pool.map(lambda piece: len(codec.decode(piece)), packed)),
        }
        race("1 GiB field: shuffle and zstd-1 alone", alone)


def open_codec() -> None:
    cells, names = datasets.field(256), {"(auto)": "auto", "(open)": "open"}

    def write(codec: str, turn: int) -> None:
        with ndlake.open(f"{codec}-{turn}").commit() as tx:
            tx.write("x", cells, chunks=CHUNKS, codec=codec)

    race("1 GiB field by codec: write", {name: partial(write, codec) for name, codec in names.items()})
    sizes = {name: 100 * size(f"{codec}-0") / cells.nbytes for name, codec in names.items()}
    report("1 GiB field by codec: size", "% of raw", sizes)
    reads = {
        name: partial(lambda codec, _: ndlake.open(f"{codec}-0")["x"][...], codec) for name, codec in names.items()
    }
    race("1 GiB field by codec: open and read all", reads, lambda found, _: np.array_equal(found, cells), 7)


def weights() -> None:
    write_and_read("DistilBERT", datasets.weights(), (2**18,))


def photographs() -> None:
    cells = datasets.photographs(2000)
    batches = list(np.random.default_rng(0).permutation(len(cells))[: 64 * 11].reshape(11, 64))
    race_reads(
        "photographs: shuffled batch of 64",
        write_and_read("photographs", cells, (1, 224, 224, 3)),
        cells,
        batches,
        True,
    )


def committers(
    cells: np.ndarray, chunks: Sequence[int], folder: str
) -> tuple[dict[str, peers.Store], dict[str, Callable[[Any, Any], None]]]:
    """ndlake and Icechunk with `cells` written, and for each a function that commits an assignment."""
    ours, theirs = peers.Ndlake(f"{os.getcwd()}/{folder}/n"), peers.Icechunk(f"{os.getcwd()}/{folder}/i")
    ours.write(cells, chunks)
    theirs.write(cells, chunks)
    lake, repository = ours.lake(), icechunk.Repository.open(theirs.storage())

    def to_ndlake(key: Any, value: Any) -> None:
        with lake.commit() as tx:
            tx["x"][key] = value

    def to_icechunk(key: Any, value: Any) -> None:
        session = repository.writable_session("main")
        zarr.open_array(session.store, path="x")[key] = value
        session.commit("change")

    return {"ndlake": ours, "Icechunk": theirs}, {"ndlake": to_ndlake, "Icechunk": to_icechunk}


def versions() -> None:
    cells = datasets.field(16)
    first, (stores, commits) = cells.copy(), committers(cells, CHUNKS, "versions")
    changes = datasets.drift(cells, 200)
    runs: dict[str, Callable[[int], Any]] = {"(making the change)": lambda _: next(changes)}
    race(
        "64 MiB field: commit 1% of cells",
        runs
        | {name: durable(partial(lambda commit, _: commit(..., cells), commit)) for name, commit in commits.items()},
        rounds=50,
    )
    assert all(np.array_equal(store.read(store.open(), ...), cells) for store in stores.values())
    shutil.copytree(stores["ndlake"].path, "compacted")
    ndlake.open("compacted").compact()
    ndlake.open("compacted").vacuum(grace=timedelta(0))
    report(
        "64 MiB field: 51 versions",
        "MiB",
        {name: size(store.path) / 2**20 for name, store in stores.items()}
        | {"(ndlake compacted)": size("compacted") / 2**20},
    )
    for _ in range(149):
        commits["ndlake"](..., next(changes))
    lake = ndlake.open(stores["ndlake"].path)
    lake.compact()
    reads = {"(head)": lambda _: (lake["x"][...], cells), "(oldest)": lambda _: (lake.at(1)["x"][...], first)}
    race("64 MiB field: read one of 200 compacted versions", reads, lambda pair, _: np.array_equal(*pair), 7)


def small_commits() -> None:
    cells = datasets.field(1)[0]
    stores, commits = committers(cells, (64, 64), "small")
    places = np.random.default_rng(0).integers(0, 1024, (1100, 2)).tolist()

    def commit(name: str, step: int) -> None:
        cells[tuple(places[step])] = step
        commits[name](tuple(places[step]), step)

    for done, start in ((10, 0), (1000, 31)):
        for step in range(start, done):
            for name in commits:
                commit(name, step)
        os.sync()
        race_reads(f"after {done} commits: open and read a chunk", stores, cells, [np.s_[:64, :64]] * 21, False)
        race(
            f"after {done} commits: small commit",
            {
                name: durable(partial(lambda name, done, turn: commit(name, done + turn), name, done))
                for name in commits
            },
            rounds=21,
        )


def sparse() -> None:
    coords, counts = datasets.trips()
    axes, names = [np.ascontiguousarray(axis) for axis in coords.T], ["d0", "d1", "d2", "d3"]
    array, table = (
        scipy.sparse.coo_array((counts, axes), shape=datasets.TRIPS_SHAPE),
        pa.table([*axes, counts], names=[*names, "v"]),
    )

    # TileDB takes a relative path from the folder in which it first ran.
    def to_tiledb(turn: int) -> None:
        filters = [tiledb.DoubleDeltaFilter(), tiledb.ZstdFilter(1)]
        dims = [
            tiledb.Dim(name, (0, length - 1), 1 if name == "d0" else length, dtype=np.int64, filters=filters)
            for name, length in zip(names, array.shape, strict=True)
        ]
        value = tiledb.Attr("v", np.float64, filters=[tiledb.ByteShuffleFilter(), tiledb.ZstdFilter(1)])
        tiledb.Array.create(
            os.path.abspath(f"TileDB-{turn}"), tiledb.ArraySchema(tiledb.Domain(*dims), [value], sparse=True)
        )
        with tiledb.open(os.path.abspath(f"TileDB-{turn}"), "w") as target:
            target[tuple(axes)] = counts

    def from_tiledb(day: int | None) -> np.ndarray:
        with tiledb.open(os.path.abspath("TileDB-0")) as source:
            return source.multi_index[slice(None) if day is None else day]["v"]

    def to_parquet(turn: int) -> None:
        os.mkdir(f"Parquet-{turn}")
        options = {
            "compression": "zstd",
            "use_dictionary": ["v"],
            "column_encoding": dict.fromkeys(names, "DELTA_BINARY_PACKED"),
        }
        pq.write_table(table, f"Parquet-{turn}/x", row_group_size=2**17, **options)

    writes = {
        "ndlake": lambda turn: ndlake.open(f"ndlake-{turn}").save({"x": array}),
        "TileDB": to_tiledb,
        "Parquet": to_parquet,
    }
    race("sparse trips: write", {name: durable(write) for name, write in writes.items()}, rounds=7)
    report(
        f"sparse trips, {len(counts)} cells: size",
        "% of COO",
        {name: 100 * size(f"{name}-0") / (40 * len(counts)) for name in writes},
    )
    for work, days in (("read all", [None] * 11), ("read one day", list(range(3, 180, 16)))):
        reads = {
            "ndlake": lambda day: ndlake.open("ndlake-0")["x"].cells(... if day is None else day)[1],
            "TileDB": from_tiledb,
            "Parquet": lambda day: pq.read_table("Parquet-0/x", filters=None if day is None else [("d0", "=", day)])[
                "v"
            ],
        }
        expected = [counts if day is None else counts[axes[0] == day] for day in days]
        runs = {name: partial(lambda read, days, turn: read(days[turn]), read, days) for name, read in reads.items()}
        race(
            f"sparse trips: open and {work}",
            runs,
            partial(lambda expected, found, turn: np.array_equal(found, expected[turn]), expected),
            len(days),
        )
    lake, before = ndlake.open("ndlake-0"), size("ndlake-0")
    lake["x"].cells(90)
    fetched = 100 * lake.stats()["bytes_fetched"] / lake["x"].usage()["stored_bytes"]
    with lake.commit() as tx:
        tx["x"].set_cells(coords[::1000], counts[::1000] + 1)
    report(
        f"sparse trips as {lake['x'].layout}",
        "% of stored",
        {"(fetched for one day)": fetched, "(added by changing 0.1%)": 100 * (size("ndlake-0") / before - 1)},
    )


def sql() -> None:
    cells = datasets.field(64)
    peers.Ndlake("lake").write(cells, CHUNKS)
    peers.Zarr("x.zarr").write(cells, CHUNKS)
    lake, connection = ndlake.open("lake"), duckdb.connect()
    y, x = np.indices(cells.shape[1:]).reshape(2, -1)
    with pq.ParquetWriter(
        "cells.parquet",
        pa.schema(dict.fromkeys(["d0", "d1", "d2"], pa.int64()) | {"value": pa.float32()}),
        compression="zstd",
    ) as writer:
        for t, step in enumerate(cells):
            writer.write_table(pa.table([np.full(step.size, t), y, x, step.ravel()], schema=writer.schema))
    connection.sql("CREATE VIEW x AS FROM 'cells.parquet'")
    array = xarray.open_dataset("x.zarr", engine="zarr", consolidated=False, cache=False)
    box = np.s_[5:45, 100:700, 100:700]

    def mean(work: str, query: str, reduce: Callable[[int], Any], covered: np.ndarray) -> None:
        runs = {"ndlake": lambda _: lake.sql(query)["m"], "xarray on Zarr": reduce}
        runs["DuckDB"] = lambda _: connection.sql(query).fetchnumpy()["m"]
        expected = covered.mean(dtype=np.float64)
        race(
            f"256 MiB field: SQL {work}",
            runs,
            lambda found, _: abs(np.asarray(found).mean(dtype=float) - expected) < 0.01,
        )

    mean(
        "mean over an axis",
        "SELECT d1, d2, avg(value) AS m FROM x GROUP BY d1, d2",
        lambda _: array["x"].mean("t"),
        cells,
    )
    inside = "d0 BETWEEN 5 AND 44 AND d1 BETWEEN 100 AND 699 AND d2 BETWEEN 100 AND 699"
    mean(
        "mean over a box", f"SELECT avg(value) AS m FROM x WHERE {inside}", lambda _: array["x"][box].mean(), cells[box]
    )


def reductions() -> None:
    cells = datasets.field(256)
    peers.Ndlake("lake").write(cells, CHUNKS)
    lake = ndlake.open("lake")
    statements = {
        "(mean over d0)": "SELECT d1, d2, avg(value) AS m FROM x GROUP BY d1, d2",
        "(mean over d2)": "SELECT d0, d1, avg(value) AS m FROM x GROUP BY d0, d1",
        "(mean at each d0)": "SELECT d0, avg(value) AS m FROM x GROUP BY d0",
        "(min, max and mean)": "SELECT min(value), max(value), avg(value) AS m FROM x",
    }
    runs: dict[str, Callable[[int], Any]] = {"(full read)": lambda _: lake["x"][...]}
    runs |= {name: partial(lambda query, _: lake.sql(query)["m"], query) for name, query in statements.items()}
    expected = cells.mean(dtype=np.float64)
    race("1 GiB field: SQL", runs, lambda found, _: abs(np.asarray(found).mean(dtype=float) - expected) < 1e-6, 5)
    unread = ndlake.open("lake")
    unread.sql(statements["(min, max and mean)"])
    report("1 GiB field: min, max and mean", "bytes", {"(payload fetched)": unread.stats()["payload_bytes"]})


def object_store() -> None:
    cells, photos = datasets.field(64), datasets.photographs(1000)
    with network.minio(Path("minio").absolute()) as port:
        for name in ("ndlake", "Icechunk", "TensorStore"):
            STORES[name](name, f"http://127.0.0.1:{port}").write(cells, CHUNKS)
        with network.proxy(port, latency=0.03) as endpoint:
            stores = {name: STORES[name](name, endpoint) for name in ("ndlake", "Icechunk", "TensorStore")}
            for shape, keys in (slices(31, 64) | {"read all 256 MiB": [...] * 3}).items():
                race_reads(f"S3 with 30 ms: {shape}, already open", stores, cells, keys, True)
            race_reads("S3 with 30 ms: open and 16x64x64 box", stores, cells, slices(31, 64)["16x64x64 box"], False)
            lake = peers.Ndlake("ndlake", endpoint).lake()
            assert np.array_equal(lake["x"][:32, 500, 500], cells[:32, 500, 500])
            report("S3: open and a point through 8 chunks", "MB", {"(fetched)": lake.stats()["bytes_fetched"] / 1e6})
        with network.proxy(port, bits_per_second=1e9) as endpoint:
            client = boto3.client("s3", endpoint_url=endpoint)

            def put_blob(turn: int) -> None:
                np.save(blob := io.BytesIO(), photos)
                client.put_object(Bucket="bench", Key=f"blob-{turn}", Body=blob.getvalue())

            def read_blob(key: Any, _: int) -> np.ndarray:
                return np.load(io.BytesIO(client.get_object(Bucket="bench", Key="blob-0")["Body"].read()))[key]

            race(
                "S3 at 1 Gbit/s: write photographs",
                {
                    "ndlake": lambda turn: peers.Ndlake(f"p-{turn}", endpoint).write(photos, (1, 224, 224, 3)),
                    "one blob": put_blob,
                },
            )
            for work, key in (("read all", np.s_[:]), ("read a 2% slice", np.s_[500:520])):
                runs = {
                    "ndlake": partial(lambda key, _: peers.Ndlake("p-0", endpoint).open()[key], key),
                    "one blob": partial(read_blob, key),
                }
                race(
                    f"S3 at 1 Gbit/s: open and {work}",
                    runs,
                    partial(lambda key, found, _: np.array_equal(found, photos[key]), key),
                    rounds=7,
                )


def main() -> None:
    parts = {
        part.__name__: part
        for part in (field, weights, photographs, versions, small_commits, sparse, sql, reductions, object_store)
        + (open_codec, real_fields.real_fields, pipelines.netcdf, pipelines.cluster)
        + (queries.arrays, queries.climate, queries.large, queries.mttkrp, questions.questions)
        + (training.checkpoints, training.batches, archive.archive, products.products, products.stations, spark.spark)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; by default all")
    parser.add_argument("--chart", type=os.path.abspath, help="save a chart of the ratios as this PNG")
    arguments = parser.parse_args()
    keys = {f"AWS_{key.upper()}": value for key, value in peers.KEYS.items()}
    os.environ.update(keys, AWS_REGION="us-east-1", AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    print(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1], os.cpu_count(), "cores")
    print("| work | medians | best peer / ndlake |\n|---|---|---|")
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.sync()
            parts[name]()
            os.chdir("/")
    if arguments.chart:
        chart(arguments.chart)


if __name__ == "__main__":
    main()
