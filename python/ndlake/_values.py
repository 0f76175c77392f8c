"""Encodes Python's values as JSON that keeps their types, without pickle.

A value that JSON cannot hold exactly becomes a list that begins with the name of its type. Arrays are stored apart.
"""

import importlib
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ndlake import _cells
from ndlake.errors import InvalidError

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _cells.is_instance(value, "torch", "Tensor") or _cells.is_sparse(value)


def is_dict(value: Any) -> bool:
    """Whether a value is a mapping, other than a DOK array of SciPy, which is also a dict."""
    return isinstance(value, Mapping) and not _cells.is_sparse(value)


def kind_of(mapping: Mapping[Any, Any], where: str) -> Any:
    """Describes the class of a mapping, so that `empty` can make another. A plain dict gives None."""
    if isinstance(mapping, OrderedDict):
        # PyTorch keeps the versions of a model's modules in `_metadata`.
        return ["OrderedDict", encode(getattr(mapping, "_metadata", None), where)]
    if isinstance(mapping, defaultdict) and mapping.default_factory in _FACTORIES.values():
        return ["defaultdict", getattr(mapping.default_factory, "__name__", None)]
    return ["Counter", None] if isinstance(mapping, Counter) else None


def empty(kind: Any) -> dict[Any, Any]:
    """Makes an empty mapping of the class that `kind_of` has described."""
    name, detail = kind or ("dict", None)
    if name == "defaultdict":
        return defaultdict(_FACTORIES.get(str(detail)))
    if name == "Counter":
        return Counter()
    if name == "OrderedDict":
        ordered: OrderedDict[Any, Any] = OrderedDict()
        if detail is not None:
            vars(ordered)["_metadata"] = decode(detail)
        return ordered
    return {}


def encode(value: Any, where: str, keep: Callable[[Any, str], Any] | None = None) -> Any:
    """Encodes a value, whose full name is `where`.

    `keep(array, name)` stores an array that is inside the value, and returns the place where `decode` will find it.
    """
    if keep is not None and is_array(value):
        return ["array", keep(value, where), _cells.is_instance(value, "torch", "Tensor")]
    if isinstance(value, np.generic) and not _cells.is_text(value.dtype) and not value.dtype.names:
        return ["scalar", value.dtype.name, value.tobytes().hex()]
    if value is None or isinstance(value, bool | str) or (isinstance(value, int) and abs(value) < 2**53):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, float):
        return ["float", struct.pack(">d", value).hex()]
    if isinstance(value, complex):
        return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if is_dict(value):
        pairs = [[encode(key, where), encode(item, f"{where}/{key}", keep)] for key, item in value.items()]
        return ["dict", kind_of(value, where), pairs]
    if isinstance(value, deque | list | tuple | set | frozenset):
        items = [encode(item, f"{where}/{index}", keep) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return ["deque", items, value.maxlen]
        if _cells.is_instance(value, "torch", "Size"):
            return ["Size", items, None]
        return [next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)), items]
    for name in ("dtype", "device"):
        if _cells.is_instance(value, "torch", name):
            return [name, str(value).removeprefix("torch.")]
    raise InvalidError(f"{where!r} is of the type {type(value).__name__}, which cannot be saved without pickle")


def kept_arrays(encoded: Any) -> Iterator[Any]:
    """Yields the place that `keep` returned for each array inside an encoded value."""
    match encoded:
        case ["array", place, _]:
            yield place
        case ["dict", _, pairs]:
            for _, item in pairs:
                yield from kept_arrays(item)
        case [_, list(items), *_]:
            for item in items:
                yield from kept_arrays(item)


def decode(encoded: Any, find: Callable[[Any, bool], Any] | None = None) -> Any:
    """Undoes `encode`. `find(place, is_torch)` returns the array that `keep` stored at a place."""
    if not isinstance(encoded, list):
        return encoded
    match encoded:
        case ["array", place, is_torch] if find is not None:
            return find(place, is_torch)
        case ["scalar", dtype, digits]:
            return np.frombuffer(bytes.fromhex(digits), _cells.dtype_named(dtype))[0]
        case ["int", digits]:
            return int(digits, 16)
        case ["float", digits]:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["complex", digits]:
            return complex(*struct.unpack(">dd", bytes.fromhex(digits)))
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["range", *bounds]:
            return range(*bounds)
        case ["dict", kind, pairs]:
            mapping = empty(kind)
            for key, item in pairs:
                mapping[decode(key)] = decode(item, find)
            return mapping
        case ["deque", items, longest]:
            return deque((decode(item, find) for item in items), longest)
        case ["Size", lengths, _]:
            return importlib.import_module("torch").Size(lengths)
        case ["device", name]:
            return importlib.import_module("torch").device(name)
        case ["dtype", name]:
            torch = importlib.import_module("torch")
            dtype = vars(torch).get(name)
            if isinstance(dtype, torch.dtype):
                return dtype
        case [name, items] if name in _SEQUENCES:
            return _SEQUENCES[name](decode(item, find) for item in items)
    raise InvalidError(f"a saved value is of the kind {encoded[:1]}, which this release does not know")
