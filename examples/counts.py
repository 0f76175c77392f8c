"""Sparse counts: add each day's events, correct a cell, and query cells and their history.

    python examples/counts.py NEW_LAKE

It needs SciPy.
"""

import sys

import numpy as np
import scipy.sparse

import ndlake

PLACES, random = 100_000, np.random.default_rng(0)


def events() -> scipy.sparse.coo_array:
    """A day of made-up trips, each a 1 at its origin and destination. Repeats are summed when written."""
    origin, destination = random.zipf(1.3, (2, 200_000)) % PLACES
    coordinates = (np.zeros_like(origin), origin, destination)
    return scipy.sparse.coo_array((np.ones(len(origin), np.int32), coordinates), shape=(1, PLACES, PLACES))


lake = ndlake.open(sys.argv[1])
with lake.commit("an empty tensor") as tx:
    tx.create("trips", (0, PLACES, PLACES), np.int32, layout="csf", dims=["day", "origin", "destination"])
for day in range(5):
    with lake.commit(f"day {day}") as tx:
        tx["trips"].append(events(), axis="day")
assert lake.sql("SELECT sum(value) FROM trips")[0][0].as_py() == 5 * 200_000

usage = lake["trips"].usage()
print(f"{usage['stored_cells']} of {lake['trips'].size:.0e} cells are set, in {usage['stored_bytes'] // 1024} KiB")
print("day 2 as SciPy has it:", repr(lake["trips"].sparse(2)))

with lake.commit("correct two meters") as tx:
    tx["trips"].set_cells([[2, 1, 1], [2, 1, 2]], [12_000, 0])  # A zero deletes the cell.
assert lake["trips"][2, 1, :3].tolist() == [0, 12_000, 0]

for query in [
    "SELECT origin, sum(value) AS trips FROM trips WHERE day = 2 GROUP BY origin ORDER BY trips DESC LIMIT 3",
    "SELECT * FROM diff('trips', 6, 7)",
    "SELECT version, value FROM history('trips', '2, 1, 1', first => 4) ORDER BY version",
]:
    print(query, *lake.sql(query).to_pylist(), sep="\n  ")
