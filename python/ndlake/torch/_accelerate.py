"""Finds out whether a loader from `Accelerator.prepare` is the caller.

Such a loader shares an iterable dataset out by itself, so the dataset must give it all rows and not one rank's. It
tells the dataset nothing, and the same dataset may serve a plain DataLoader too. Only the call stack shows which of
them is asking. A forked worker inherits that stack.

A *pass* is one iteration over a loader. A *stateful* loader is one that wraps torchdata's `StatefulDataLoader`.
"""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import Any


def _frames() -> Iterator[FrameType]:
    """The frames of the call stack that are in Accelerate's loaders, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            yield frame
        frame = frame.f_back


def _class_of(frame: FrameType) -> str:
    return frame.f_code.co_qualname.partition(".")[0]


def receivers(processes: int) -> int | None:
    """How many of the dataset's batches the calling loader takes for one step. None if it shares nothing out."""
    for frame in _frames():
        if _class_of(frame) in ("DataLoaderDispatcher", "IterableDatasetShard"):
            # While the loader is being made, its settings are still arguments.
            settings = {**vars(frame.f_locals["self"]), **frame.f_locals}
            mesh = settings.get("torch_device_mesh")
            is_replicated = mesh is not None and "tp" in mesh.mesh_dim_names
            return 1 if settings.get("split_batches") or is_replicated else settings.get("num_processes", processes)
    return None


def is_calling() -> bool:
    """Whether any of Accelerate's loaders is on the call stack."""
    return any(_frames())


def loader_beginning_a_pass() -> Any:
    """The loader that calls `set_epoch` of its own accord, with its count of passes. None if the user is calling."""
    for called, caller in pairwise(_frames()):
        if (called.f_code.co_name, caller.f_code.co_name) == ("set_epoch", "__iter__"):
            return caller.f_locals["self"]
    return None


def is_dispatcher(loader: Any) -> bool:
    """Whether the loader concatenates batches on the first process, and sends slices to the others."""
    return any(kind.__name__ == "DataLoaderDispatcher" for kind in type(loader).__mro__)


def drop_early_pass(loader: Any) -> bool:
    """Drops the pass that a stateful loader begins in `prepare`, before any epoch is set. True if there was one."""
    if not getattr(loader.base_dataloader, "_initial_iter_for_state_dict", False):
        return False
    loader.base_dataloader.load_state_dict({})
    return True


def finished_state(loader: Any) -> dict[str, Any] | None:
    """The state that a stateful loader is about to load, if that is from the end of a pass."""
    state = getattr(loader.base_dataloader, "next_iter_state", None)
    return state if state and state.get("_iterator_finished") else None
