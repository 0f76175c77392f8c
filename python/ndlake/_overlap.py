"""Finds which of the caller's arrays and tensors share memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class View(NamedTuple):
    """Where an array's cells lie, and how they are read. Equal views always hold the same cells."""

    device: str
    address: int
    shape: tuple[int, ...]
    #: In bytes.
    strides: tuple[int, ...]
    itemsize: int
    dtype: str
    #: Whether PyTorch conjugates or negates the cells as it reads them.
    is_conjugated: bool = False
    is_negated: bool = False

    @classmethod
    def of(cls, array: Any) -> "View":
        dtype = str(array.dtype).removeprefix("torch.")
        if isinstance(array, np.ndarray):
            return cls("cpu", array.ctypes.data, array.shape, array.strides, array.itemsize, dtype)
        itemsize = array.element_size()
        strides = tuple(stride * itemsize for stride in array.stride())
        device = str(array.device)
        shape = tuple(array.shape)
        return cls(device, array.data_ptr(), shape, strides, itemsize, dtype, array.is_conj(), array.is_neg())

    def span(self) -> range:
        """Returns the addresses from the view's lowest byte to its highest."""
        if 0 in self.shape:
            return range(0)
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return range(low, low + sum(map(abs, reaches)) + self.itemsize)

    def may_repeat_cells(self) -> bool:
        """Whether two of the view's own cells may be the same memory, as in a broadcast array."""
        covered = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < covered:
                return 0 not in self.shape
            covered += (length - 1) * stride
        return False


def clusters(views: Sequence[View]) -> list[list[int]]:
    """Returns the views' indices, in groups that share no memory with each other."""
    spans = [view.span() for view in views]
    found: list[list[int]] = []
    device = None
    end = 0
    for index in sorted(range(len(views)), key=lambda index: (views[index].device, spans[index].start)):
        if views[index].device != device or spans[index].start >= end:
            found.append([])
            device = views[index].device
            end = 0
        found[-1].append(index)
        end = max(end, spans[index].stop)
    return sorted(map(sorted, found))
