"""Reads the batches of one pass, one load ahead of their use.

A *step* gives every rank one batch. A *load* is a run of the epoch's rows that are read together, given as the edges of
its *windows*, the shorter runs within which rows are shuffled. A *part* is one worker's rows of a load. With an
`Exchange`, the first worker to reach a load reads the parts of the others too.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndlake.torch._columns import Cells, Column
from ndlake.torch._exchange import Exchange
from ndlake.torch._order import Order
from ndlake.torch._steps import Steps


@dataclass(frozen=True)
class Turns:
    """A DataLoader takes one batch from each of its workers in turn, and the first from the worker `first`."""

    worker: int = 0
    workers: int = 1
    first: int = 0

    def worker_of(self, steps: Any) -> Any:
        return (steps + self.first) % self.workers


class _Part(NamedTuple):
    """A worker's rows of one load, and the step that each belongs to."""

    steps: np.ndarray
    cells: dict[str, Cells]


@dataclass(frozen=True)
class Batches:
    """The batches of one worker of one rank, each with its step."""

    columns: Mapping[str, Column]
    order: Order
    steps: Steps
    turns: Turns
    exchange: Exchange | None

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        # A step may lie in several loads.
        pieces: list[dict[str, Cells]] = []
        gathered = 0
        for part in self._parts():
            steps, starts, lengths = np.unique(part.steps, return_index=True, return_counts=True)
            for step, start, length in zip(steps.tolist(), starts.tolist(), lengths.tolist(), strict=True):
                pieces.append({name: cells[start : start + length] for name, cells in part.cells.items()})
                gathered += length
                if gathered == self.steps.size(step):
                    yield step, self._joined(pieces)
                    pieces = []
                    gathered = 0
                else:
                    # A view would keep its whole load in memory.
                    pieces[-1] = _copied(pieces[-1])
            # Frees this load before the read of another begins.
            del part

    def _joined(self, pieces: list[dict[str, Cells]]) -> dict[str, Any]:
        return {name: column.batch([piece[name] for piece in pieces]) for name, column in self.columns.items()}

    def _parts(self) -> Iterator[_Part]:
        """This worker's part of each load that it has a step in. The next part is read in the background."""
        with ThreadPoolExecutor(1) as reader:
            coming = []
            for number, load in enumerate(self.steps.loads(self.order)):
                if self.turns.worker not in self._workers_in(load):
                    continue
                coming.append(reader.submit(self._fetch, number, load))
                if len(coming) == 2:
                    yield coming.pop(0).result()
            if coming:
                yield coming.pop().result()

    def _workers_in(self, load: list[int]) -> list[int]:
        """The workers that have a step in a load."""
        steps = self.steps.covering(load[0], load[-1])
        return [self.turns.worker_of(step) for step in steps[: self.turns.workers]]

    def _fetch(self, number: int, load: list[int]) -> _Part:
        if self.exchange is None:
            return self._read(load, [self.turns.worker])[0]
        return self.exchange.part(number, self._workers_in(load), lambda workers: self._read(load, workers))

    def _read(self, load: list[int], workers: Sequence[int]) -> list[_Part]:
        """The parts of several workers, from one request for each column."""
        steps, rows = self.steps.rows(self.order, load)
        owners = self.turns.worker_of(steps)
        picks = [np.flatnonzero(owners == worker) for worker in workers]
        wanted = rows[np.concatenate(picks)]
        found = {name: column.read(wanted) for name, column in self.columns.items()} if len(wanted) else {}
        parts = []
        start = 0
        for pick in picks:
            stop = start + len(pick)
            parts.append(_Part(steps[pick], {name: cells[start:stop] for name, cells in found.items()}))
            start = stop
        if len(parts) > 1:
            # The first worker's part stays in this process, and should not keep those of the others alive.
            parts[0] = _Part(parts[0].steps, _copied(parts[0].cells))
        return parts


def _copied(columns: dict[str, Cells]) -> dict[str, Cells]:
    return {name: cells.copy() for name, cells in columns.items()}
