"""Writing."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from ndlake import _convert, _dicts, _indexing
from ndlake._convert import Storing
from ndlake._native import Transaction as NativeTransaction
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake.errors import InvalidError


def _broadcast(value: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise InvalidError(f"cannot broadcast shape {value.shape} to the selection's {tuple(shape)}") from None


class WritableTensor:
    """A tensor inside a transaction. Assign to it like to a NumPy array."""

    def __init__(self, native: NativeTransaction, name: str) -> None:
        self._native, self.name = native, name
        self.dtype: np.dtype = _convert.dtype_named(native.basics(name)[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.basics(self.name)[1])

    def _data(self, value: Any) -> _convert.Data:
        if _convert.is_sparse(value) and any(self._native.basics(self.name)[2]):
            raise InvalidError(f"SciPy's sparse arrays are filled with 0, and {self.name!r} is not; use set_cells()")
        return _convert.data(value, self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        terms = _indexing.basic(key)
        if terms is None:
            axes, inner = _indexing.advanced(key, self.shape)
            grids = np.meshgrid(*[np.asarray(axis, np.int64) for axis in axes], indexing="ij", copy=False)
            coords = [grid[inner] for grid in grids]
            values = _broadcast(_convert.cast(value, self.dtype), coords[0].shape)
            self.set_cells(np.stack([axis.ravel() for axis in coords], axis=1), values.ravel(), duplicates="last")
        elif _convert.is_sparse(value):
            self._native.assign(self.name, terms, self._data(value))
        else:
            array = _convert.cast(value, self.dtype)
            # Clearing visits stored chunks only, however vast the selection.
            if array.ndim == 0 and array.tobytes() == self._native.basics(self.name)[2]:
                self._native.assign(self.name, terms, None)
            else:
                self._native.assign(
                    self.name, terms, _convert.dense(_broadcast(array, self._native.selected_shape(self.name, terms)))
                )

    def set_cells(self, coords: Any, values: Any, *, duplicates: str = "error") -> None:
        """Set the cells at `coords` [n, rank] and keep all others. The fill value deletes a cell.

        `duplicates` is the rule for a coordinate that is listed twice: "error", "sum" or "last".
        """
        if isinstance(coords, tuple):
            raise InvalidError("a tuple could list cells or axes; give a list of cells, or np.stack(axes, axis=1)")
        coords = np.asarray(coords)
        if coords.ndim != 2:
            raise InvalidError(f"coordinates must have shape [n, rank], not {coords.shape}")
        values = _broadcast(_convert.exact(values, self.dtype), coords.shape[:1])
        self._native.set_cells(self.name, _convert.listed(list(coords.T), values, None), duplicates)

    def append(self, value: Any, axis: int | str = 0) -> None:
        """Add cells at the end of an axis, given by number or name."""
        dims = self._native.basics(self.name)[3]
        if axis not in (*dims, *range(-len(dims), len(dims))):
            raise InvalidError(f"{self.name!r} has no axis {axis!r}; it has {dims}")
        self._native.append(
            self.name, dims.index(axis) if isinstance(axis, str) else axis % len(dims), self._data(value)
        )

    def resize(self, shape: Sequence[int]) -> None:
        """New cells hold the fill value, and cells that are cut off do not return."""
        self._native.resize(self.name, shape)

    def rechunk(self, **options: Unpack[Storing]) -> None:
        """Store the cells anew with other chunks, another layout or another codec."""
        self._native.rechunk(self.name, _convert.storing(options, self.dtype))

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes."""
        self._native.set_attributes(self.name, _convert.attributes(attrs), False)


class Transaction:
    """Changes that become one version when the `with` block ends, or nothing if it raises."""

    def __init__(self, native: NativeTransaction, message: str, idempotency_key: str | None) -> None:
        self._native, self._message, self._is_open = native, message, False
        #: The version that an earlier commit with the same idempotency key made.
        self.already_committed: int | None = None if idempotency_key is None else native.set_key(idempotency_key)
        #: Set by the commit.
        self.version: Version | None = None
        self._is_open, self._failed_half_way = True, False

    def _end(self) -> None:
        self._is_open = False
        if self._failed_half_way:
            self._native.abort()
            raise InvalidError("the transaction cannot commit, since a save() in it has failed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.abort()
        elif self._is_open:
            self.commit()

    def __del__(self) -> None:
        if self._is_open and not self._native.is_inherited():
            warnings.warn("a transaction was dropped without a commit; use it in a `with` block", stacklevel=2)

    def commit(self) -> Version:
        """Make the changes one durable version, as the end of the `with` block does."""
        self._end()
        self.version = Version._of(json.loads(self._native.commit(self._message)))
        return self.version

    def abort(self) -> None:
        """Drop the changes."""
        self._is_open = False
        self._native.abort()

    def stage(self) -> bytes:
        """Upload everything and commit nothing. Returns a receipt for another transaction to `absorb`."""
        self._end()
        return self._native.stage()

    def absorb(self, receipt: bytes) -> None:
        """Add a worker's staged changes."""
        self._native.absorb(receipt)

    def keys(self) -> list[str]:
        """The names of the tensors with the changes so far, sorted."""
        return self._native.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> WritableTensor:
        return WritableTensor(self._native, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        self._native.remove(name)

    def write(self, name: str, value: Any, **options: Unpack[Storing]) -> None:
        """Create or replace a tensor with a NumPy array, a PyTorch tensor or a SciPy sparse array."""
        try:
            data = _convert.data(value)
        except ValueError as error:
            raise InvalidError(f"tensor {name!r}: {error}") from None
        self._native.write(name, data, _convert.storing(options, np.dtype(_convert.dtype_named(data.dtype))))

    def create(self, name: str, shape: Sequence[int], dtype: Any, **options: Unpack[Storing]) -> WritableTensor:
        """Create or replace a tensor whose cells all hold the fill value."""
        self._native.create(name, np.dtype(dtype).name, shape, _convert.storing(options, np.dtype(dtype)))
        return self[name]

    def save(self, values: Mapping[Any, Any], *, group: str = "", replace: bool = False) -> None:
        """Write a dict of arrays, such as a state dict. With `replace`, the group's other tensors are removed.

        Nested dicts become groups. Text, None and lists of dicts become their group's attributes.
        """
        try:
            self._save(values, _convert.prefix(group), replace)
        except BaseException:
            # Half a checkpoint must not become a version.
            self._failed_half_way = True
            raise

    def _save(self, values: Mapping[Any, Any], root: str, replace: bool) -> None:
        groups = list(_dicts.groups(values, root))
        arrays = {name: value for own in groups for name, value in own.tensors.items()}
        # What a key stood for before goes, if it now stands for another kind of thing.
        settings = {own.prefix + key for own in groups for key in own.settings}
        dicts = {own.prefix[:-1] for own in groups[:-1]}
        if replace or settings or dicts:
            for name in set(self.keys()) - set(arrays):
                if (replace and name.startswith(root)) or name in dicts or _dicts.is_within(name, settings):
                    del self[name]
            for name in self._native.groups():
                if (replace and f"{name}/".startswith(root)) or _dicts.is_within(name, settings):
                    self.set_group_attrs(name, {})
        for name, value in arrays.items():
            self.write(name, value)
            attrs = json.loads(self._native.attributes(name))
            if attrs.pop(_dicts.PLAIN, None) != (kind := _dicts.plain_type(value)):
                self[name].set_attrs(attrs | ({_dicts.PLAIN: kind} if kind else {}))
        for own in groups:
            kept = json.loads(self._native.group_attributes(own.prefix)).items()
            self.set_group_attrs(
                own.prefix, {key: old for key, old in kept if own.prefix + key not in dicts} | own.settings
            )

    def import_files(
        self,
        *files: str | os.PathLike[str],
        prefix: str = "",
        replace: bool = False,
        append: str | None = None,
        stack: str | None = None,
        region: str | None = None,
        coordinates: bool | None = None,
        strict: bool = False,
        **options: Unpack[Storing],
    ) -> None:
        """Write the tensors of some files, as `ndlake import` does. The files give the fill value."""
        if "fill" in options:
            raise InvalidError("an import takes its fill values from the files")
        paths, storing = [os.fspath(file) for file in files], _convert.storing(options, np.dtype(float))
        for text in self._native.import_files(
            paths, (prefix, replace), (append, stack, region), (coordinates, strict), storing
        ):
            warnings.warn(text, stacklevel=2)

    def copy(self, source: str | Tensor, to: str) -> None:
        """Copy a tensor, given by name or from any version, without storing a cell twice."""
        if isinstance(source, Tensor):
            self._native.copy_from(source._native, to)
        else:
            self._native.copy(source, to, False)

    def rename(self, name: str, to: str) -> None:
        """Rename a tensor, replacing any of the new name."""
        self._native.copy(name, to, True)

    def set_group_attrs(self, group: str, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes of a group. The root's name is empty."""
        self._native.set_attributes(group, _convert.attributes(attrs), True)
