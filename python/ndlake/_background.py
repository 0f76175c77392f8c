"""Saves that run while their caller goes on. Those of one lake land in order, and the interpreter's exit waits."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from ndlake._version import Version

#: A further save waits for the oldest, since each holds a copy of the tensors.
_MOST_PENDING = 2


class _Save(Future[Version]):
    is_reported = False

    def result(self, timeout: float | None = None) -> Version:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_reported = super().exception(timeout), True
        return error


_saves: dict[str, list[_Save]] = {}
_lock = threading.Lock()
#: Has `is_saving` in the thread of a save, which must not wait for itself.
_thread = threading.local()


def _forget() -> None:
    global _lock
    _saves.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)


def wait_for_saves(location: str) -> None:
    """Waits for the saves that have been started, so that a read comes after them. It leaves their errors."""
    if _saves.get(location) and not hasattr(_thread, "is_saving"):
        with _lock:
            started = list(_saves[location])
        wait(started)


def settle(location: str, pending: int = 0) -> None:
    """Waits until at most `pending` saves are under way. Raises the error of one that nobody has asked for."""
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
    """`prepare` takes the copy, and gives the work."""
    settle(location, _MOST_PENDING - 1)
    work, save = prepare(), _Save()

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
