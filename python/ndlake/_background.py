"""Runs the saves of `Lake.save(wait=False)` in threads.

The saves of one lake land in the order in which they were started, and the interpreter's exit waits for them.
"""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from ndlake._version import Version

#: How many saves of one lake may be under way, since each holds a copy of its tensors.
_MOST_PENDING = 2


class _Save(Future[Version]):
    """A future that knows whether its caller has asked for the outcome."""

    is_reported = False

    def result(self, timeout: float | None = None) -> Version:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error


#: By the location of their lake, oldest first.
_saves: dict[str, list[_Save]] = {}
_lock = threading.Lock()
#: Has the attribute `is_saving` in the thread of a save, which must not wait for itself.
_thread = threading.local()


def _forget() -> None:
    """A forked child has none of its parent's threads, so it must not wait for their saves or their lock."""
    global _lock
    _saves.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)


def wait_for_saves(location: str) -> None:
    """Waits for the saves that have been started, so that a read comes after them. Raises none of their errors."""
    if _saves.get(location) and not hasattr(_thread, "is_saving"):
        with _lock:
            started = list(_saves[location])
        wait(started)


def settle(location: str, pending: int = 0) -> None:
    """Waits until at most `pending` saves are under way. Raises a save's error if nobody has asked for it."""
    while not hasattr(_thread, "is_saving"):
        with _lock:
            saves = _saves.get(location, [])
            if not saves or (len(saves) <= pending and not saves[0].done()):
                return
            oldest = saves[0]
        wait([oldest])
        with _lock:
            saves[:] = [save for save in saves if save is not oldest]
        if not oldest.is_reported and not oldest.cancelled() and (error := oldest.exception()) is not None:
            error.add_note("This is the error of an earlier save with wait=False.")
            raise error


def start(location: str, prepare: Callable[[], Callable[[], Version]]) -> Future[Version]:
    """Starts a save. Once there is room for it, `prepare` copies the arrays and returns the work for the thread."""
    settle(location, _MOST_PENDING - 1)
    work = prepare()
    save = _Save()

    def run(earlier: list[_Save]) -> None:
        _thread.is_saving = True
        wait(earlier)
        if not save.set_running_or_notify_cancel():
            return
        try:
            save.set_result(work())
        except BaseException as error:
            logging.getLogger("ndlake").error("a save to %r has failed: %s", location, error)
            save.set_exception(error)

    with _lock:
        saves = _saves.setdefault(location, [])
        threading.Thread(target=run, args=(list(saves),), name="ndlake save", daemon=False).start()
        saves.append(save)
    return save
