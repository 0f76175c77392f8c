"""Makes a frozen lake with every feature: python tests/python/freeze.py tests/frozen/NAME

A lake that has been released is never made again. Its digests come from NumPy's arrays, not from reads.
"""

import copy
import hashlib
import json
import os
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import zarr

import ndlake

#: Where the linked files are while the lake is made, and their time. A copy of them goes beside it.
ARCHIVE, MODIFIED = Path("/tmp/archive"), 1_700_000_000


def digest(cells):
    if cells.dtype.kind in "OSUT":
        texts = [cell.encode() if isinstance(cell, str) else cell for cell in cells.flat]
        return f"text {list(cells.shape)} {hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}"
    return f"{cells.dtype.name} {list(cells.shape)} {hashlib.sha256(cells.tobytes()).hexdigest()[:16]}"


def stamp(folder):
    for file in folder.rglob("*"):
        os.utime(file, (MODIFIED, MODIFIED))


def make_archive(cells):
    ARCHIVE.mkdir()
    with h5py.File(ARCHIVE / "0.h5", "w") as file:
        file.create_dataset("u", data=cells[:5], chunks=(2, 9, 30), compression="gzip", shuffle=True, fletcher32=True)
    with h5py.File(ARCHIVE / "1.h5", "w") as file:
        file.create_dataset("u", (7, 16, 30), ">i2", chunks=(2, 16, 30), fillvalue=7)[:4] = cells[5:9]
    zarr.create_array(ARCHIVE / "sharded.zarr", data=cells, chunks=(3, 8, 30), shards=(6, 16, 30))
    np.save(ARCHIVE / "fortran.npy", np.asfortranarray(cells))
    stamp(ARCHIVE)


def freeze(folder):
    random, states = np.random.default_rng(1), {0: {}}
    lake = ndlake.open(folder / "lake", author="ndlake", allow_links=[ARCHIVE])
    smooth = np.add.outer(np.arange(160), np.arange(512)) % 97
    counts = np.concatenate([random.integers(0, 4, (9, 16, 30)), np.full((3, 16, 30), 7)]).astype("i2")

    def commit(change):
        """`change` does the same to a transaction and to a dict of arrays."""
        arrays = copy.deepcopy(states[max(states)])
        with lake.commit(change.__name__) as tx:
            change(tx, arrays)
        states[tx.version.number] = arrays

    def create(tx, arrays):
        words = np.array([f"é{n * 7919 % 1000}" * (n % 4) for n in range(60)], object).reshape(6, 10)
        masked = np.where(smooth > 70, 1e20, smooth * 0.37).astype("f4")
        for name, cells, options in [
            ("text/strings", words, {"chunks": (4, 8)}),
            ("text/bytes", np.array([b"", b"\0\xff", b"abc"], object), {}),
            ("narrow/fnuz", np.arange(40, dtype="u1").view(ml_dtypes.float8_e4m3fnuz), {}),
            ("narrow/float4", np.arange(16, dtype="u1").view(ml_dtypes.float4_e2m1fn), {}),
            ("open/floats", 280 + random.integers(0, 99, (6, 9)) / 4, {"codec": "open", "chunks": (4, 4)}),
            ("open/complex", random.normal(size=(5, 4)).astype("c8"), {"codec": "open", "fill": 1}),
            ("tiles/masked", masked, {}),
            ("tiles/counts", smooth.astype("i4") * 1001, {}),
            ("window", random.integers(1, 9, (6, 5)).astype("u2"), {"chunks": (2, 5), "dims": ["t", "x"]}),
            # Whole numbers need no rounding.
            ("within", smooth[:9, :9].astype("f4"), {"tolerance": 0.25}),
        ]:
            arrays[name] = cells
            tx.write(name, cells, **options)

    def link(tx, arrays):
        tx.import_files(ARCHIVE / "?.h5", link=True, append="0", prefix="linked")
        tx.import_files(ARCHIVE / "fortran.npy", link=True, prefix="linked")
        tx.import_files(ARCHIVE / "sharded.zarr", link=True, prefix="linked")
        arrays |= {f"linked/{name}": counts.copy() for name in ("u", "fortran", "sharded")}

    def link_and_materialize(tx, arrays):
        tx.import_files(ARCHIVE / "fortran.npy", link=True, prefix="materialized")
        arrays["materialized/fortran"] = counts.copy()

    def move(tx, arrays):
        tx.drop("t", slice(2), group="window")
        arrays["window"] = arrays["window"][2:]

    def tune(tx, arrays):
        arrays["tuned/masked"] = arrays["tiles/masked"].copy()
        arrays["tuned/masked"][5] += 1
        tx.copy("tiles/masked", "tuned/masked")
        tx["tuned/masked"][5] = arrays["tuned/masked"][5]

    def edit(tx, arrays):
        for name in ("open/floats", "tiles/masked", "window", "within", "text/strings"):
            row, value = random.integers(4), "new" * len(states) if name.startswith("text") else len(states)
            tx[name][row, 1] = arrays[name][row, 1] = value

    def write_on_a_link(tx, arrays):
        tx["linked/u"][0, 0, 0] = arrays["linked/u"][0, 0, 0] = 99

    make_archive(counts)
    for change in (create, link_and_materialize, edit, tune, edit):
        commit(change)
    lake.compact(materialize=True)
    lake.vacuum(grace=timedelta(0))
    for change in (link, move, edit, write_on_a_link, edit):
        commit(change)
    shutil.move(ARCHIVE, folder / "archive")
    del states[0]

    # Each version lists what differs from the one numbered before it.
    digests, before = {}, {}
    for number, arrays in sorted(states.items()):
        now = {name: digest(cells) for name, cells in arrays.items()}
        digests[number] = {name: now.get(name) for name in sorted(now | before) if now.get(name) != before.get(name)}
        before = now
    (folder / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    freeze(Path(sys.argv[1]))
