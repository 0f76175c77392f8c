"""The states that resume an epoch. A state names a *position*, which is an index into the epoch's order of rows."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from ndlake._snapshot import Snapshot
from ndlake.errors import InvalidError, NotFoundError


@dataclass(frozen=True)
class Source:
    """All that decides which rows lie before a position."""

    #: The tensors that are read, offsets included, as JSON.
    tensors: str
    version: int
    #: The version's time, which tells it from a version with the same number in another lake.
    committed: str
    rows: int
    #: The seed, and the digest of the blocks that are shuffled. Both are None without shuffling.
    seed: int | None
    blocks: str | None

    def check(self, saved: "Source", snapshot: Snapshot) -> None:
        """Refuses a state whose position means other rows here, at `snapshot`."""
        for name in ("tensors", "rows"):
            if getattr(saved, name) != getattr(self, name):
                raise InvalidError(f"the state is for the {name} {getattr(saved, name)}, not {getattr(self, name)}")
        if saved.seed != self.seed:
            wanted = "shuffle=False" if saved.seed is None else f"shuffle=True and seed={saved.seed}"
            raise InvalidError(f"the state is for another order; make the Dataset with {wanted}")
        if (saved.version, saved.committed) != (self.version, self.committed) and not saved._is_unchanged_at(snapshot):
            raise InvalidError(
                f"the state is for other data; make the Dataset with version={saved.version} of the lake that it read"
            )
        if saved.blocks != self.blocks:
            raise InvalidError("the state is for another order; make the Dataset with the buffer and chunks it had")

    def _is_unchanged_at(self, snapshot: Snapshot) -> bool:
        """Whether the tensors are the same at `snapshot`. Commits to others, such as checkpoints, do not count."""
        try:
            old = Snapshot._numbered(snapshot._handle, self.version)
            if old.version.time.isoformat() != self.committed:
                return False
            return not any(json.loads(old._native.diff(snapshot._native, name)) for name in json.loads(self.tensors))
        except NotFoundError:
            return False


@dataclass(frozen=True)
class Progress:
    """How far a pass has come, as of the last batch that one process has delivered."""

    epoch: int
    position: int
    #: The positions that one more batch would take.
    stride: int
    #: Whether this process has no more batches.
    is_over: bool
    #: The workers of the DataLoader; 0 if the progress is that of the whole pass.
    workers: int = 0
    #: The batches of all workers so far, even before a resume, which says whose turn is next. 0 without workers.
    batches: int = 0


class Saved(NamedTuple):
    """The two halves of a state."""

    source: Source
    progress: Progress


def to_dict(source: Source, progress: Progress) -> dict[str, Any]:
    return {**asdict(source), **asdict(progress)}


def from_dict(state: Mapping[str, Any]) -> Saved:
    """Reads a dataset's own state."""
    source = Source(**{field.name: state[field.name] for field in fields(Source)})
    progress = Progress(**{field.name: state[field.name] for field in fields(Progress)})
    return Saved(source, progress)


def is_own(state: object) -> bool:
    """Whether `state` is a dict that `Dataset.state_dict` made."""
    names = [field.name for field in (*fields(Source), *fields(Progress))]
    return isinstance(state, Mapping) and all(name in state for name in names)


def of_whole_pass(state: Mapping[str, Any]) -> Saved:
    """Reads a dataset's own state, or that of a StatefulDataLoader, which holds one for each worker."""
    found = [from_dict(own) for own in _nested(state)]
    if not found or len(found) != max(found[0].progress.workers, 1):
        raise InvalidError("this is neither the state of one ndlake.torch.Dataset nor of a StatefulDataLoader over one")
    source, last = max(found, key=lambda saved: saved.progress.batches)
    # A StatefulDataLoader may record its workers' states only now and then, and counts the batches since.
    position = last.position + state.get("_steps_since_snapshot", 0) * last.stride
    if state.get("_iterator_finished"):
        position = source.rows
    is_over = position >= source.rows or all(saved.progress.is_over for saved in found)
    return Saved(source, replace(last, position=min(position, source.rows), is_over=is_over, workers=0, batches=0))


def _nested(state: object) -> Iterator[Mapping[str, Any]]:
    """The states of datasets anywhere inside nested dicts."""
    if not isinstance(state, Mapping):
        return
    if is_own(state):
        yield state
        return
    for value in state.values():
        yield from _nested(value)
