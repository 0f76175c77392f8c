"""Copies of arrays for a save in the background.

Touching fresh memory takes several times as long as copying, so the copies share one mapping of huge pages, which
is kept for the next save. The system may take it back in between.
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
_spare: list[mmap.mmap] = []


def _advise(memory: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(getattr(mmap, advice))


def _room(value: Any) -> int:
    """The bytes that it takes in the mapping; 0 unless it is a plain array of numbers."""
    torch = sys.modules.get("torch")
    if torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    else:
        is_plain = type(value) is np.ndarray and not _cells.is_text(value.dtype) and not value.dtype.hasobject
    return -(-value.nbytes // 64) * 64 if is_plain and value.nbytes >= _SMALL else 0


class Staging:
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
        """Of one of the values. It is valid until `release`."""
        if (
            _cells.is_instance(value, "torch", "Tensor")
            and "float4" in str(value.dtype)
            and not _cells.is_sparse(value)
        ):
            # PyTorch copies pairs of float4 only where they are contiguous.
            return self.copy(value.view(sys.modules["torch"].uint8)).view(value.dtype)
        start = self._used
        room = _room(value)
        self._used += room
        if room and isinstance(value, np.ndarray):
            np.copyto(array := np.ndarray(value.shape, value.dtype, self._memory, start), value)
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
