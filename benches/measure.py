"""Interleaved timing, and the lines of the report."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

#: Each line's work, with the figure of each contestant.
RESULTS: list[tuple[str, str, dict[str, float]]] = []


def size(folder: str | Path) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def report(work: str, unit: str, figures: dict[str, float]) -> None:
    """Prints the figures, and how many times ndlake's the best peer's is. Names in brackets are limits, not peers."""
    RESULTS.append((work, unit, figures))
    peers = [figure for name, figure in figures.items() if name != "ndlake" and not name.startswith("(")]
    ratio = f"{min(peers) / figures['ndlake']:.2f}" if peers and "ndlake" in figures else ""
    print(
        f"| {work}, {unit} | {', '.join(f'{name} {figure:.4g}' for name, figure in figures.items())} | {ratio} |",
        flush=True,
    )


def race(
    work: str,
    runs: Mapping[str, Callable[[int], Any]],
    check: Callable[[Any, int], bool] | None = None,
    rounds: int = 3,
    prepare: Callable[[int], None] | None = None,
) -> None:
    """Runs the contestants in turn, `rounds` times, checks every result and reports the medians.

    `prepare` runs before each round, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        if prepare is not None:
            prepare(turn)
        for name, run in runs.items():
            start = time.perf_counter()
            result = run(turn)
            times[name].append(time.perf_counter() - start)
            if check is not None and not check(result, turn):
                raise AssertionError(f"{name} got {work} wrong")
            del result
    report(work, "ms", {name: 1000 * statistics.median(all_times) for name, all_times in times.items()})


def durable(write: Callable[[int], Any]) -> Callable[[int], None]:
    """ndlake acknowledges nothing before fsync, so every write's time includes reaching the disk."""

    def run(turn: int) -> None:
        write(turn)
        os.sync()

    return run


def chart(path: str) -> None:
    import matplotlib.pyplot as plt

    def lead(figures: dict[str, float]) -> float:
        return (
            min(figure for name, figure in figures.items() if name != "ndlake" and not name.startswith("("))
            / figures["ndlake"]
        )

    rows = {
        work: lead(figures)
        for work, unit, figures in RESULTS
        if unit == "ms" and "ndlake" in figures and len(figures) > 1
    }
    _, axes = plt.subplots(figsize=(9, 0.27 * len(rows) + 1), layout="constrained")
    bars = axes.barh(
        list(rows),
        [ratio - 1 for ratio in rows.values()],
        left=1,
        color=["#2a7ab0" if ratio >= 1 else "#c4502e" for ratio in rows.values()],
    )
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in rows.values()], padding=3, fontsize=8)
    axes.set(
        xscale="log",
        xlabel="the fastest peer's time over ndlake's",
        xlim=(0.7 * min(1, *rows.values()), 1.5 * max(rows.values())),
    )
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.margins(y=0.01)
    axes.invert_yaxis()
    plt.savefig(path, dpi=90)
