"""What a long life costs: maintenance and searches at one size and at ten times. Run it with `benches/run nights`."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import network
import numpy as np
import peers
import scipy.sparse
import xarray as xr
import zarr

import ndlake

#: Files are merged on some nights only, so a night's cost is the mean of this many.
NIGHTS = 30

Cost = Counter[str]
Figures = Iterator[tuple[str, str]]


def noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def command(name: str, *arguments: object) -> Cost:
    """Runs the command on the lake, in a new process."""
    start = time.perf_counter()
    words = ["ndlake", name, "lake", *map(str, arguments), "--stats"]
    done = subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    return Counter(json.loads(done.stderr.splitlines()[-1]), ms=round(1000 * (time.perf_counter() - start)))


def call(work: Callable[[ndlake.Lake], Any]) -> Cost:
    """Runs `work` on a new handle."""
    start = time.perf_counter()
    lake = ndlake.open("lake")
    work(lake)
    return Counter(lake.stats() | {"ms": round(1000 * (time.perf_counter() - start))})


def shown(cost: Cost, runs: int = 1) -> str:
    read, written = (cost[key] / runs / 1e6 for key in ("bytes_fetched", "bytes_written"))
    return f"{cost['requests'] / runs:,.0f} requests, {read:,.2f} + {written:,.2f} MB, {cost['ms'] / runs / 1000:.2f} s"


def each_night(jobs: dict[str, Callable[[int], Cost]]) -> Figures:
    totals: dict[str, Cost] = {name: Counter() for name in jobs}
    for night in range(NIGHTS):
        for name, job in jobs.items():
            totals[name] += job(night)
    return ((name, shown(total, NIGHTS)) for name, total in totals.items())


def maintain(_: int = 0) -> Cost:
    return command("maintain", "--grace", 0)


def daily_variables(days: int) -> Figures:
    """Twenty variables of 4 KiB a day. Each night one version expires."""

    def append(lake: ndlake.Lake, day: int) -> None:
        lake.append({f"v{index}": noise(20 * day + index, 1, 32, 32) for index in range(20)})

    lake = ndlake.open("lake")
    with lake.commit() as tx:
        for index in range(20):
            tx.create(f"v{index}", (0, 32, 32), "f4", chunks=(1, 32, 32))
    for day in range(days):
        append(lake, day)
    maintain()
    command("info")
    yield from each_night(
        {
            "append": lambda night: call(lambda lake: append(lake, days + night)),
            "expire": lambda _: command("expire", "--keep-last", days),
            "compact": lambda _: command("compact"),
            "vacuum": lambda _: command("vacuum", "--grace", 0),
            "info": lambda _: command("info"),
        }
    )
    assert np.array_equal(ndlake.open("lake").at(days)["v7"][-1:], noise(20 * (days - 2) + 7, 1, 32, 32))


def window_days(days: int) -> Figures:
    """A day has 0.1 MB, and a week of versions is kept."""

    def roll(lake: ndlake.Lake, day: int) -> None:
        with lake.commit() as tx:
            tx["u"].append(noise(day, 1, 160, 160))
            tx.drop("time", keep_last=days, group="u")

    lake = ndlake.open("lake")
    with lake.commit() as tx:
        tx.create("u", (0, 160, 160), "f4", chunks=(1, 160, 160), dims=["time", "y", "x"])
    lake.set_retention(keep_last=7)
    for day in range(days + 7):
        roll(lake, day)
    maintain()
    first = days + 7
    yield from each_night(
        {"append and maintain": lambda night: call(lambda lake: roll(lake, first + night)) + maintain()}
    )
    assert np.array_equal(ndlake.open("lake")["u"][:1], noise(first + NIGHTS - days, 1, 160, 160))


def change_cells(lake: ndlake.Lake, steps: range) -> None:
    for step in steps:
        with lake.commit() as tx:
            tx["x"][step % 64, step * 7919 % 1024] = step


def with_versions(count: int) -> ndlake.Lake:
    lake = ndlake.open("lake")
    with lake.commit() as tx:
        tx.write("x", noise(0, 64, 1024), chunks=(1, 1024))
    change_cells(lake, range(1, count))
    return lake


def versions(count: int) -> Figures:
    """The lake has not been compacted."""
    lake = with_versions(count)
    middle = lake.at(count // 2).version.time.isoformat()
    lake.create_branch("other", count // 2).save({"y": 1})
    yield "slice --as-of", shown(command("slice", "x", 7, "--as-of", middle))
    yield "log -n 5", shown(command("log", "-n", 5))
    yield "merge", shown(command("merge", "other"))
    yield "verify --memory 64MiB", shown(command("verify", "--memory", "64MiB"))


def tensors(count: int) -> Figures:
    def create(lake: ndlake.Lake) -> None:
        with lake.commit() as tx:
            zarr.create_array(ndlake.zarr.Store(tx), name="new/x", shape=(4,), dtype="f4")[:] = 1

    ndlake.open("lake").save({f"g{index // 100}/t{index}": np.arange(2) + index for index in range(count)})
    yield "create one Zarr array", shown(call(create))


def megabytes_of_text(size: int) -> Figures:
    random = np.random.default_rng(0)
    words = np.array([random.bytes(100).hex() for _ in range(2000)], np.dtypes.StringDType())
    rows = size * 10**6 // (200 * len(words))
    with ndlake.open("lake").commit() as tx:
        tx.write("s", np.stack([np.roll(words, row) for row in range(rows)]), chunks=(1, len(words)))
    yield "rechunk --memory 32MiB", shown(command("rechunk", "s", "--chunks", f"{rows},10", "--memory", "32MiB"))
    assert np.array_equal(ndlake.open("lake")["s"][rows - 1], np.roll(words, rows - 1))


def sparse_cells(count: int) -> Figures:
    rows = count // 100
    columns = np.random.default_rng(0).integers(1, 200, (rows, 100), np.int32).cumsum(1, np.int32)
    lake = ndlake.open("lake")
    lake.save({"x": scipy.sparse.csr_array((np.ones(count, np.int32), columns.ravel(), np.arange(rows + 1) * 100))})
    command("compact")
    with lake.commit() as tx:
        tx["x"][rows // 2, 0] = 7
    yield "compact after one cell changed", shown(command("compact"))


def night_among_versions(count: int) -> Figures:
    """Each night brings 30 versions, and as many expire."""
    with_versions(count).set_retention(keep_last=count)
    yield "the first maintain", shown(maintain())

    def night(number: int) -> Cost:
        change_cells(ndlake.open("lake"), range(count + 30 * number, count + 30 * (number + 1)))
        return maintain()

    yield from each_night({"maintain": night})


def night_among_chunks(count: int) -> Figures:
    """Each night appends 1,000 chunks and corrects one of the night before. A week of versions is kept."""
    lake = ndlake.open("lake")
    with lake.commit() as tx:
        tx.write("x", noise(0, count, 16), chunks=(1, 16))
        tx["x"].append(noise(1, 1000, 16))
    lake.set_retention(keep_last=7)
    yield "the first maintain", shown(maintain())

    def write(lake: ndlake.Lake, night: int) -> None:
        with lake.commit() as tx:
            tx["x"][-500, 3] = night
            tx["x"].append(noise(night + 2, 1000, 16))

    yield from each_night({"append": lambda night: call(lambda lake: write(lake, night)), "maintain": maintain})


def default_chunk_days(days: int) -> Figures:
    """Each day is one append through xarray, of a map of 200 by 200."""
    lake = ndlake.open("lake")
    for day in range(days):
        maps = xr.Dataset({"u": (("time", "y", "x"), noise(day, 1, 200, 200))}, {"time": [day]})
        ndlake.xarray.write(maps, lake, append_dim="time")
    maintain()
    on_disk = sum(file.stat().st_size for file in Path("lake").rglob("*") if file.is_file())
    yield "all files over the head", f"{on_disk / ndlake.open('lake')['u'].usage()['stored_bytes']:.3f}"


def _commit_for(seconds: float, location: str, storage: dict[str, str], name: str, start: Barrier) -> None:
    lake = ndlake.open(location, storage_options=storage)
    start.wait()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        lake.save({name: np.array([time.time()])})


def commits_a_second(count: int, location: str, storage: dict[str, str]) -> str:
    ndlake.open(location, storage_options=storage).save({"first": 1})
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(count + 1)
    jobs = [context.Process(target=_commit_for, args=(20, location, storage, f"t{n}", start)) for n in range(count)]
    for job in jobs:
        job.start()
    start.wait()
    began = time.perf_counter()
    for job in jobs:
        job.join()
    assert all(job.exitcode == 0 for job in jobs)
    log = ndlake.open(location, storage_options=storage).log()
    seconds = min(time.perf_counter() - began, (log[0].time - log[-2].time).total_seconds())
    return f"{(len(log) - 2) / seconds:.0f} commits a second"


def writers(count: int) -> Figures:
    """Each is a process that commits to a tensor of its own for 20 seconds."""
    yield "on disk", commits_a_second(count, "lake", {})
    os.environ.update(
        {f"AWS_{key.upper()}": value for key, value in peers.KEYS.items()}, AWS_EC2_METADATA_DISABLED="true"
    )
    with network.minio(Path("minio").absolute()) as port:
        storage = {"endpoint": f"http://127.0.0.1:{port}", "region": "us-east-1", **peers.KEYS}
        yield "on MinIO", commits_a_second(count, "s3://bench/lake", storage)


def main() -> None:
    sizes: dict[Callable[[int], Figures], tuple[int, ...]] = {
        daily_variables: (365, 3650),
        window_days: (200, 2000),
        versions: (2000, 20_000),
        tensors: (10_000, 100_000),
        megabytes_of_text: (20, 200),
        sparse_cells: (10**7, 10**8),
        default_chunk_days: (365,),
        writers: (1, 32),
        night_among_versions: (10_000, 100_000),
        night_among_chunks: (10**6, 10**7),
    }
    print("| size | job | cost, with the bytes read + written |\n|---|---|---|")
    for work, counts in sizes.items():
        for count in counts if work.__name__ in sys.argv[1:] or len(sys.argv) == 1 else ():
            os.chdir(folder := tempfile.mkdtemp())
            for job, figure in work(count):
                print(f"| {count:,} {work.__name__.replace('_', ' ')} | {job} | {figure} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
