"""Arrays, dtypes, attributes and versions in the forms that the native module takes."""

import functools
import json
import math
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import ml_dtypes
import numpy as np

from ndlake._version import Version
from ndlake.errors import InvalidError

if TYPE_CHECKING:
    from ndlake._native import _Storing

#: A version or its number, a tag, a branch or a time.
When = Version | int | str | datetime


class Storing(TypedDict, total=False):
    """How to store a tensor that is written whole. What is left out stays as it was."""

    layout: str
    chunks: Sequence[int] | None
    axis_order: Sequence[int] | None
    dims: Sequence[str] | None
    fill: Any
    codec: str
    attrs: Mapping[str, Any]


class Data(NamedTuple):
    dtype: str
    values: np.ndarray
    big_endian: bool
    coords: list[np.ndarray] | None = None
    shape: Sequence[int] | None = None


@functools.cache
def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def buffer(array: np.ndarray) -> np.ndarray:
    """A view that the buffer protocol can export, whatever the dtype and rank."""
    return array[None].view(f"V{array.itemsize}")


def view(memory: Any, dtype: Any) -> np.ndarray:
    return np.asarray(memory).view(dtype)


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance for a class of an optional package, without importing that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "sparray") or is_instance(value, "scipy.sparse", "spmatrix")


def _has_mask(value: Any) -> bool:
    """NumPy drops the masks of the arrays in a list."""
    if isinstance(value, list | tuple):
        return any(_has_mask(item) for item in value if isinstance(item, list | tuple | np.ndarray))
    return np.ma.is_masked(value)


def as_array(value: Any) -> np.ndarray:
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        name = str(value.dtype).removeprefix("torch.")
        if hasattr(ml_dtypes, name):
            bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
            return value.view(bits).numpy().view(dtype_named(name))
        return value.numpy()
    if _has_mask(value):
        raise InvalidError("a tensor has no mask; fill the masked cells first, with .filled(value)")
    return np.asarray(value)


def to_torch(array: np.ndarray) -> Any:
    import torch

    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def dense(array: np.ndarray) -> Data:
    if array.dtype.kind in "OSUT" or array.dtype.names:
        raise InvalidError(f"unsupported dtype {array.dtype}: tensors hold booleans, numbers and times")
    return Data(array.dtype.name, buffer(array), array.dtype.byteorder == ">")


def listed(coords: Sequence[Any], values: np.ndarray, shape: Sequence[int] | None) -> Data:
    """Cells with one array of coordinates for each axis."""
    axes = [np.asarray(axis) for axis in coords]
    if any(
        axis.shape != values.shape or axis.ndim != 1 or (axis.size and axis.dtype.kind not in "iu") for axis in axes
    ):
        raise InvalidError("give one array of integer coordinates for each axis, each as long as the values")
    return dense(values)._replace(coords=[buffer(axis.astype("<i8", copy=False)) for axis in axes], shape=shape)


def data(value: Any, dtype: np.dtype | None = None) -> Data:
    """An array or a SciPy sparse array, with `dtype` if that is given."""
    if is_sparse(value):
        cells = value.tocoo()
        return listed(cells.coords, exact(cells.data, dtype or cells.dtype), cells.shape)
    return dense(exact(value, dtype) if dtype else as_array(value))


def exact(value: Any, dtype: np.dtype) -> np.ndarray:
    """A cast in which floats may round, but no integer or time changes."""
    array = cast(value, dtype)
    if dtype.kind in "biuMm" and (given := as_array(value)).dtype != dtype:
        if dtype.kind in "Mm":
            given = given.astype(dtype.char + "8") if given.dtype.kind in "OSU" else given
        if not np.array_equal(array, given, equal_nan=given.dtype.kind in "Mm"):
            raise InvalidError(f"{dtype} cannot hold the new {given.dtype} values exactly; convert them first")
    return array


def cast(value: Any, dtype: np.dtype) -> np.ndarray:
    # Python's own numbers go straight to the dtype, so that none is rounded on the way.
    return np.asarray(
        value if isinstance(value, int | float | list | tuple) and not _has_mask(value) else as_array(value), dtype
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain((value.astype(str) if value.dtype.kind in "Mm" else value).tolist())
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise InvalidError(f"the attribute {value} does not fit 64 bits; store it as text")
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InvalidError(f"an attribute of type {type(value).__name__} cannot be stored as JSON")


def attributes(attrs: Mapping[str, Any]) -> str:
    """JSON, with NaN and the infinities as text."""
    return json.dumps(_plain(attrs))


def storing(options: Storing, dtype: np.dtype) -> "_Storing":
    if unknown := set(options) - set(Storing.__annotations__):
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    fill, attrs = options.get("fill"), options.get("attrs")
    return {
        "layout": options.get("layout"),
        "chunks": options.get("chunks"),
        "axis_order": options.get("axis_order"),
        "dims": options.get("dims"),
        "codec": options.get("codec"),
        "fill": None if fill is None else cast(fill, dtype_named(dtype.name)).tobytes(),
        "attributes": None if attrs is None else attributes(attrs),
    }


def when(version: When | None, branch: str) -> tuple[str, str | None]:
    if isinstance(version, datetime):
        return branch, version.isoformat()
    if isinstance(version, Version):
        return str(version.number), None
    return (branch if version is None else str(version)), None


def prefix(group: str) -> str:
    """What the names of a group's tensors begin with."""
    return group.strip("/") + "/" if group.strip("/") else ""
