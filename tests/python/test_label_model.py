"""A group equals a map from labels to decoded values, whatever is done to it through whichever front end.

NDLAKE_TEST_EFFORT multiplies the number of histories. `python test_label_model.py FIRST LAST` plays those seeds,
goes on after failures, and prints a tally. 2,000 seeds are over 50,000 operations.
"""

import argparse
import os
import sys
import time
from collections import Counter

import pytest
from label_model import Footprint, Group, Unmergeable, merge
from label_model_fronts import tensor_name
from label_model_history import Operation, draw
from label_model_replay import Replay
from label_model_shrink import shrink

SEEDS = range(20 * int(os.environ.get("NDLAKE_TEST_EFFORT", 1)))


def shrunk(setup, operations, failure, replay_type=Replay):
    """The fewest operations found that break the same rule as `failure`."""

    def fails(fewer):
        again = replay_type(setup).run(fewer)
        return again is not None and again.rule == failure.rule

    return shrink(operations, fails)


def play(seed):
    """The tally of a seed's history, and the report of its failure or None."""
    setup, operations = draw(seed)
    replay = Replay(setup)
    failure = replay.run(operations)
    if failure is None:
        return replay.tally, None
    replay.tally[f"failed: {failure.rule}"] += 1
    minimal = shrunk(setup, operations[: replay.tally["operations"]], failure)
    again = Replay(setup)
    failure = again.run(minimal) or failure
    lines = [f"seed {seed}: {str(failure).strip()}", f"  {setup}"]
    lines += [f"  {operation}" for operation in minimal]
    lines += [f"  # {line}" for line in again.log]
    return replay.tally, "\n".join(lines)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_acknowledged_version_equals_the_model(seed):
    _, report = play(seed)
    if report is not None:
        pytest.fail(report, pytrace=False)


class Relabelling(Replay):
    """A replay with one more operation, which reverses lat behind the model's back."""

    def step(self, operation):
        if operation.kind != "relabel":
            return super().step(operation)
        with self.lake.commit() as tx:
            lat = tx[tensor_name(self.setup, "lat")]
            lat[...] = lat[...][::-1]


def test_a_planted_relabelling_is_found_and_shrunk():
    setup, _ = draw(0)
    harmless = [Operation("put", "raw", names=(name,), packing="int16") for name in "abcsm"]
    operations = [*harmless, Operation("relabel"), *harmless]
    assert Relabelling(setup).run(harmless) is None
    failure = Relabelling(setup).run(operations)
    assert failure.rule == "wrong order"
    assert shrunk(setup, operations, failure, Relabelling) == [Operation("relabel")]


def test_shrinking_keeps_the_items_that_fail_together():
    assert shrink(list(range(30)), lambda items: {3, 17, 18} <= set(items)) == [3, 17, 18]


def series(**variables):
    """A group of variables along time, each given as {day: value}."""
    labels = {"time": list(variables["s"]), "lat": []}
    return Group(labels, {name: {(day, None): own[day] for day in own} for name, own in variables.items()})


def test_the_model_merges_by_label():
    base = series(s={1: 0.5, 2: 1.0})
    assert merge(base, series(s={2: 1.0}), series(s={1: 0.5, 2: 7.0})) == series(s={2: 7.0})
    for ours, theirs, reason in [
        (series(s={1: 0.5, 2: 6.0}), series(s={1: 0.5, 2: 7.0}), "two values"),
        (series(s={1: 0.5}), series(s={1: 0.5, 2: 7.0}), "dropped"),
        (series(s={1: 0.5, 2: 1.0, 3: 6.0}), series(s={1: 0.5, 2: 1.0}, t={1: 7.0, 2: 8.0}), "lacks"),
    ]:
        with pytest.raises(Unmergeable, match=reason):
            merge(base, ours, theirs)
    assert Footprint(appends=True).is_independent_of(Footprint(frozenset("m")))
    assert not Footprint(appends=True).is_independent_of(Footprint(frozenset("s")))


def main():
    parser = argparse.ArgumentParser(description="Plays the histories of the seeds FIRST to LAST, both included.")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    arguments = parser.parse_args()
    total = Counter()
    start = time.monotonic()
    for seed in range(arguments.first, arguments.last + 1):
        tally, report = play(seed)
        total += tally
        if report is not None:
            total["failures"] += 1
            print(report, end="\n\n", flush=True)
    seconds = time.monotonic() - start
    for name, count in sorted(total.items()):
        print(f"{count:8}  {name}")
    print(f"{total['operations']} operations and {total['failures']} failures in {seconds:.0f} s")
    return 1 if total["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
