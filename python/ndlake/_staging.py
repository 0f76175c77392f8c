"""Copies of arrays for a save in the background.

Touching fresh memory takes several times as long as copying, so the copies share one mapping of huge pages, which
is kept for the next save. The system may reclaim its pages in between.
"""

import contextlib
import copy
import mmap
import sys
from typing import Any

import numpy as np

from ndlake import _cells

#: A smaller array is not worth a place in the mapping.
_SMALL = 64 << 10
#: Each copy begins at a multiple of this many bytes.
_ALIGNMENT = 64
#: The mapping of the last save, if no other save is using it.
_spare: list[mmap.mmap] = []


def _advise(memory: mmap.mmap, advice: str) -> None:
    """Passes a hint to the system, which may not have or may not take it."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(getattr(mmap, advice))


def _room(value: Any) -> int:
    """Returns the bytes that a value takes in the mapping, which is 0 unless it is a large, plain array of numbers."""
    torch = sys.modules.get("torch")
    if torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    else:
        is_plain = type(value) is np.ndarray and not _cells.is_text(value.dtype) and not value.dtype.hasobject
    if not is_plain or value.nbytes < _SMALL:
        return 0
    return (value.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


class Staging:
    """Memory that has room for one copy of each of `values`."""

    def __init__(self, values: list[Any]) -> None:
        size = max(sum(map(_room, values)), 1)
        try:
            memory = _spare.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            _advise(memory, "MADV_HUGEPAGE")
        self._memory = memory
        self._used = 0

    def copy(self, value: Any) -> Any:
        """Returns a copy of one of the values, which is valid until `release`."""
        is_dense_torch = _cells.is_instance(value, "torch", "Tensor") and not _cells.is_sparse(value)
        if is_dense_torch and "float4" in str(value.dtype):
            # PyTorch copies pairs of float4 only where they are contiguous.
            return self.copy(value.view(sys.modules["torch"].uint8)).view(value.dtype)
        start = self._used
        room = _room(value)
        self._used += room
        if room and isinstance(value, np.ndarray):
            array = np.ndarray(value.shape, value.dtype, self._memory, start)
            np.copyto(array, value)
            return array
        if room:
            cells = sys.modules["torch"].frombuffer(self._memory, dtype=value.dtype, count=value.numel(), offset=start)
            return cells.view(value.shape).copy_(value.detach())
        if hasattr(value, "detach"):
            return value.detach().to("cpu", copy=True)
        return copy.deepcopy(value) if _cells.is_sparse(value) else _cells.as_array(value).copy()

    def release(self) -> None:
        _advise(self._memory, "MADV_FREE")
        _spare[:] = [self._memory]
