"""The pickles in which PyTorch's planners keep what is no tensor, read without running their code.

`torch.load(weights_only=True)` does the reading. It lacks NumPy's arrays, which hold the states of NumPy's generators,
and a few builtin types. A pickle's references to those are pointed at the stand-ins below, which make only plain data.
"""

import io
import pickletools
import threading
import zipfile
from typing import Any

import numpy as np
import torch

from ndlake.errors import InvalidError


class _Dtype:
    """Stands in for a NumPy dtype, and refuses all but booleans, numbers and text of fixed width."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSU":
            raise ValueError(f"it has an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for a NumPy array, and pickles as that array."""

    def __init__(self, *unused: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, cells = state
        self.array = np.frombuffer(cells, dtype.dtype).reshape(shape, order="F" if is_fortran else "C")

    def __reduce__(self) -> Any:
        return self.array.__reduce__()


def _scalar(dtype: _Dtype, cell: bytes) -> Any:
    return np.frombuffer(cell, dtype.dtype)[0]


def _no_bytes() -> bytes:
    return b""


def _frozenset(items: list[Any]) -> frozenset[Any]:
    return frozenset(items)


def _range(*bounds: int) -> range:
    return range(*bounds)


#: The stand-in for each global, by its module and name as pickle's protocol 2 spells them.
_STAND_INS: dict[str, Any] = {
    "__builtin__ bytes": _no_bytes,
    "__builtin__ frozenset": _frozenset,
    "__builtin__ xrange": _range,
    "numpy dtype": _Dtype,
    "numpy ndarray": _Array,
    "numpy._core.multiarray _reconstruct": _Array,
    "numpy._core.multiarray scalar": _scalar,
    "numpy.core.multiarray _reconstruct": _Array,
    "numpy.core.multiarray scalar": _scalar,
}
#: PyTorch's list of allowed globals belongs to the whole process.
_lock = threading.Lock()


def _with_stand_ins(pickled: bytes) -> bytes:
    """A pickle in which each reference to a global of `_STAND_INS` names the stand-in."""
    parts = []
    copied = 0
    for opcode, argument, start in pickletools.genops(pickled):
        if opcode.name == "GLOBAL" and argument in _STAND_INS and start is not None:
            parts.append(pickled[copied:start])
            parts.append(f"c{__name__}\n{_STAND_INS[argument].__name__}\n".encode())
            copied = start + len(f"c{argument}\n")
    return b"".join([*parts, pickled[copied:]])


def _rewritten(saved: bytes) -> io.BytesIO:
    """The ZIP archive from `torch.save`, with the stand-ins in its pickle. Older formats are unsafe, and fail here."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, _with_stand_ins(content) if name.endswith("/data.pkl") else content)
    result.seek(0)
    return result


def dump(value: Any) -> io.BytesIO:
    """Pickles a value as a planner expects it."""
    result = io.BytesIO()
    torch.save(value, result)
    result.seek(0)
    return result


def harmless(key: str, saved: bytes) -> io.BytesIO:
    """The same value pickled anew, so that the planner, which unpickles anything, never sees the stored bytes."""
    try:
        with _lock, torch.serialization.safe_globals(list(set(_STAND_INS.values()))):
            return dump(torch.load(_rewritten(saved), weights_only=True))
    except Exception as error:
        raise InvalidError(
            f"{key!r} is not plain data, and unpickling it could run any code; "
            "if you trust the checkpoint, pass trust=True to the Reader"
        ) from error
