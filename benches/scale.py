"""Time and peak memory at one size and at ten times that size. Run it with `benches/run scale`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ndlake


def command(*arguments: str, output: str = os.devnull) -> str:
    """Runs ndlake, and gives its time and peak memory. A fresh interpreter starts it, whose own peak is small."""
    watch = "import resource, subprocess as s, sys; s.run(sys.argv[2:], check=True, stdout=open(sys.argv[1], 'w'))\n"
    watch += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", watch, output, "ndlake", *arguments]))
    return f"{arguments[0]} {time.perf_counter() - start:.2f} s in {peak // 1024} MiB"


def timed(label: str, work: Callable[[], Any]) -> str:
    start = time.perf_counter()
    work()
    return f"{label} {time.perf_counter() - start:.3f} s"


def gibibytes(count: int) -> list[str]:
    part = datasets.field(16)
    with open("in.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (256 * count, 1024, 1024)}
        )
        for _ in range(16 * count):
            file.write(part.data)
    os.sync()
    figures = [command("write", "lake", "x", "in.npy"), command("slice", "lake", "x", "-o", "out.npy")]
    found = np.load("out.npy", mmap_mode="r")
    assert len(found) == 256 * count and all(
        np.array_equal(found[start : start + 16], part) for start in range(0, len(found), 16)
    )
    return figures


def chunks(count: int) -> list[str]:
    np.save("in.npy", cells := np.random.default_rng(0).random((count, 16), np.float32))
    figures = [command("write", "lake", "x", "in.npy", "--chunks", "1,16"), command("export", "lake", "-o", "out.npy")]
    assert np.array_equal(np.load("out.npy"), cells)
    np.save("row.npy", cells[:1])
    return [
        *figures,
        "one chunk: " + command("slice", "lake", "x", "777"),
        command("write", "lake", "x", "row.npy", "--at", "777,0"),
        *within_budget(cells),
    ]


def within_budget(cells: np.ndarray) -> list[str]:
    """Two versions of `cells`, which `in.npy` holds, and their maintenance, in a lake of their own."""

    def limited(name: str, *arguments: str) -> tuple[str, Any]:
        figure = command(name, "limited", *arguments, "--memory", "128MiB", "--json", output="report.json")
        return figure, json.loads(Path("report.json").read_text())

    first, _ = limited("write", "x", "in.npy", "--chunks", "1,16")
    cells[::2, 5] += 1
    np.save("in.npy", cells)
    second, _ = limited("write", "x", "in.npy")
    diff, [changes] = limited("diff", "1", "2")
    verify, _ = limited("verify")
    compact, _ = limited("compact")
    expire, report = limited("expire", "--keep-last", "1")
    assert changes["cells_changed"] == len(cells[::2]) and report["expired"] == [1]
    command("export", "limited", "-o", "last.npy")
    assert np.array_equal(np.load("last.npy"), cells)
    return [f"with 128 MiB: {first}", f"second {second}", diff, verify, compact, expire]


def tensors(count: int) -> list[str]:
    arrays: dict[str, Any] = {f"t{index}": np.full(256, index + 1.0) for index in range(count)}
    np.savez("in.npz", **arrays)
    figures = [command("import", "lake", "in.npz"), command("export", "lake", "-o", "out.npz")]
    assert np.load("out.npz")[f"t{count - 1}"][0] == count
    return [*figures, "one tensor: " + command("slice", "lake", "t777")]


def versions(count: int) -> list[str]:
    lake, random = ndlake.open("lake"), np.random.default_rng(0)
    with lake.commit() as tx:
        tx.write("x", random.random((64, 1024)), chunks=(1, 1024))

    def commit_all() -> None:
        for step in range(count):
            with lake.commit() as tx:
                tx["x"][step % 64, random.integers(1024)] = step

    return [timed("commits", commit_all), command("slice", "lake", "x", "7"), command("compact", "lake")]


def branches(count: int) -> list[str]:
    """`count` includes main. Each of the others begins at its own version of main, and has one commit."""
    lake = ndlake.open("lake")
    with lake.commit() as tx:
        tx.write("x", np.zeros((2, count)), chunks=(1, count))
    for step in range(1, count):
        with lake.create_branch(f"b{step}").commit() as tx:
            tx["x"][1, step] = 1
        # The first of these versions is no branch's merge base, so it can expire.
        for value in (1, 2):
            with lake.commit() as tx:
                tx["x"][0, step] = value
    reports = []
    figures = [
        timed("dry run of expire", lambda: reports.append(lake.expire(keep_last=1, dry_run=True))),
        timed("expire", lambda: reports.append(lake.expire(keep_last=1))),
    ]
    assert reports[0]["expired"] == reports[1]["expired"] == list(range(3, 3 * count - 1, 3))
    assert all(lake.on(f"b{step}")["x"][...].sum() == 2 * step - 1 for step in range(1, count))
    return figures


def sorted_rows(count: int) -> list[str]:
    np.save("in.npy", cells := np.random.default_rng(0).random(count, np.float32))
    command("write", "lake", "x", "in.npy")
    figure = command("sql", "lake", "SELECT * FROM x ORDER BY value", "-o", "out.parquet", "--memory", "64MiB")
    places, values = (column.to_numpy() for column in pq.read_table("out.parquet").columns)
    assert np.array_equal(values, np.sort(cells)) and np.array_equal(cells[places], values)
    return [f"{cells.nbytes >> 20} MiB of cells with 64 MiB: {figure}"]


def unsorted_cells(count: int) -> list[str]:
    random, names = np.random.default_rng(0), ["i", "j", "k", "value"]
    with pq.ParquetWriter(
        "in.parquet", pa.schema(dict.fromkeys(names, pa.int64())), compression="none", use_dictionary=False
    ) as writer:
        for _ in range(count // 10**6):
            writer.write_table(
                pa.table([*random.integers(0, 50_000, (3, 10**6)), np.ones(10**6, np.int64)], names=names)
            )
    figures = [command("write", "lake", "x", "in.parquet")]
    assert ndlake.open("lake").sql("SELECT sum(value) FROM x")[0][0].as_py() == count
    return figures


def links(count: int) -> list[str]:
    with h5py.File("in.h5", "w") as file:
        cells = np.random.default_rng(0).random((count, 64), np.float32)
        file.create_dataset("x", data=cells, chunks=(1, 64), shuffle=True)
    small, allowed = ("--memory", "64MiB"), ("--allow-links", ".")
    figures = [
        f"with 64 MiB: {command('import', 'lake', 'in.h5', '--link', *small)}",
        command("export", "lake", "-o", "out.npy", *allowed, *small),
        f"a row for each link: {command('import', 'rows', 'in.h5', '--link', '--chunks', '1,64', *small)}",
        command("compact", "lake", "--materialize", *allowed, *small),
    ]
    assert np.array_equal(np.load("out.npy"), cells) and np.array_equal(ndlake.open("lake")["x"], cells)
    assert ndlake.open("rows")["x"].usage()["linked_chunks"] == count
    return figures


def main() -> None:
    sizes = {
        gibibytes: (1, 10),
        chunks: (100_000, 1_000_000),
        tensors: (1000, 10_000),
        versions: (1000, 10_000),
        branches: (100, 1000),
        sorted_rows: (25 << 18, 256 << 18),
        unsorted_cells: (10**7, 10**8),
        links: (100_000, 1_000_000),
    }
    print("| size | time and peak memory |\n|---|---|")
    for work, counts in sizes.items():
        for count in counts if work.__name__ in sys.argv[1:] or len(sys.argv) == 1 else ():
            os.chdir(folder := tempfile.mkdtemp())
            print(f"| {count:,} {work.__name__.replace('_', ' ')} | {'; '.join(work(count))} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
