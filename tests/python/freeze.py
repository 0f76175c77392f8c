"""Makes a frozen lake for a new format version or feature: python tests/python/freeze.py tests/frozen/vN

A lake that has been released is never made again. Its digests come from NumPy's arrays, not from reads.
"""

import copy
import hashlib
import json
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import samples

import ndlake


def digest(cells):
    return f"{cells.dtype.name} {list(cells.shape)} {hashlib.sha256(cells.tobytes()).hexdigest()[:16]}"


def freeze(folder):
    location, random = str(folder / "lake"), np.random.default_rng(1)
    states, lake = samples.build(location, author="ndlake"), ndlake.open(location, author="ndlake")

    def commit(branch, change, **options):
        """`change` does the same to a transaction and to a dict of arrays."""
        arrays = copy.deepcopy(states[branch.head().version.number])
        with branch.commit(change.__name__, **options) as tx:
            change(tx, arrays)
        states[tx.version.number] = arrays

    def oddities(tx, arrays):
        for name, cells, options in [
            ("odd/scalar", np.array(-0.0), {}),
            ("odd/empty", np.zeros((0, 3), "i2"), {}),
            ("odd/paged", np.arange(2100, dtype="u2"), {"chunks": (1,)}),
            ("odd/growing", np.ones((3, 5), "f4"), {"chunks": (4, 4), "fill": np.nan, "dims": ["t", "x"]}),
            ("odd/filled", np.eye(9, dtype="i4") + 7, {"layout": "bsgs", "chunks": (4, 4), "fill": 7}),
            ("odd/cube", random.poisson(0.3, (5, 6, 7)) / 4, {"axis_order": (2, 0, 1), "attrs": {"units": "µm"}}),
        ]:
            arrays[name] = cells
            tx.write(name, cells, **options)
        tx.set_group_attrs("odd", {"title": "oddities"})

    def reshuffle(tx, arrays):
        tx["odd/growing"].resize((6, 7))
        arrays["odd/growing"] = np.pad(arrays["odd/growing"], [(0, 3), (0, 2)], constant_values=np.nan)
        tx.rename("ftsf/int8", "odd/renamed")
        arrays["odd/renamed"] = arrays.pop("ftsf/int8")

    def edit(*names):
        def edit(tx, arrays):
            for name in names:
                row = random.integers(len(arrays[name]))
                tx[name][row, :3] = arrays[name][row, :3] = random.integers(0, 3, 3)

        return edit

    commit(lake, oddities, idempotency_key="oddities")
    lake.create_tag("fourth", 4)
    assert lake.expire(keep_last=4)["expired"] == [1]
    del states[1]
    lake.compact()
    lake.vacuum(grace=timedelta(0))
    side = lake.create_branch("side")
    commit(side, edit("bsgs/counts", "odd/filled"))
    commit(lake, reshuffle)
    states[lake.merge("side").number] = states[7] | {name: states[6][name] for name in ("bsgs/counts", "odd/filled")}
    commit(side, edit("ftsf/float64"))
    for _ in range(7):
        commit(lake, edit("ftsf/drifting", "ftsf/smooth", "csf/int32", "bsgs/counts", "odd/growing", "raw"))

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
