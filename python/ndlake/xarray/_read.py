"""Groups as lazy datasets.

An `Origin` records from which lake, group and version some cells were read, so that a write can refuse stale data. An
import or a write leaves hints on how a variable was held. The hidden attribute `_ndlake:xarray` has the dtype of text,
or the encoding of times. `_char_dim` and `_char_length` give NetCDF's axis of characters, and `_enum` an enum's names.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import AbstractDataStore, BackendArray, BackendEntrypoint, StoreBackendEntrypoint
from xarray.core import indexing

from ndlake import _attributes, _cells, _convert, _indexing, _lake
from ndlake._convert import When
from ndlake._handle import AllowLinks
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError, NotFoundError
from ndlake.xarray import _hooks, _unlimited
from ndlake.xarray._lazy import DecodedArray
from ndlake.xarray._origin import ORIGIN, Origin, State, before_origin

Source = str | os.PathLike[str] | Lake | Snapshot

# Data comes into a process by being opened or unpickled, and an origin is made either way.
before_origin.append(_hooks.install)


class _LazyTensor(BackendArray):
    def __init__(self, tensor: Tensor, dtype: np.dtype) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.dtype = dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        cells = self.tensor._read(_indexing.outer(key))
        return cells.astype(object).astype(self.dtype) if _cells.is_text(self.dtype) else cells


class _LazyCharacters(_LazyTensor):
    """Bytes spelled out along a last axis, as the NetCDF file had them."""

    def __init__(self, tensor: Tensor, length: int) -> None:
        self.tensor = tensor
        self.shape = (*tensor.shape, length)
        self.dtype = np.dtype("S1")

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        cells = self.tensor._read(_indexing.outer(key[:-1]))[..., None]
        return cells.astype(f"S{max(self.shape[-1], 1)}").view("S1")[..., : self.shape[-1]][..., key[-1]]


def _text_dtype(tensor: Tensor, written: str | None) -> np.dtype:
    """The dtype in which text is read: the kind that was `written`, wide enough for what has been appended since."""
    dtype = np.dtype(written or object)
    if dtype.kind in "SU":
        width = dtype.itemsize // (4 if dtype.kind == "U" else 1)
        return np.dtype((dtype.type, max(width, tensor._native.longest_text())))
    return tensor.dtype if dtype.kind == "T" else _cells.objects(tensor.dtype)


def _variable(tensor: Tensor, origin: Origin) -> xr.Variable:
    """A tensor as a lazy variable that xarray has yet to decode."""
    short = tensor.name.rpartition("/")[2]
    stored = tensor._native.attributes()
    attrs = _attributes.from_json(stored, revive=True)
    encoding = _attributes.note(stored, "xarray") or {}
    dims = list(tensor._description["dims"] or [f"{short}_{dim}" for dim in tensor.dims])
    chunks = {}
    if tensor.chunks and tensor.size:
        chunks = dict(zip(dims, map(min, tensor.chunks, tensor.shape), strict=True))

    # In NetCDF, `_FillValue` has the dtype of the cells, and xarray's handling of `_Unsigned` relies on that.
    fill = attrs.get("_FillValue")
    if tensor.dtype.kind == "u" and type(fill) is int and 0 <= fill < 256**tensor.dtype.itemsize:
        attrs["_FillValue"] = tensor.dtype.type(fill)

    data = _LazyTensor(tensor, tensor.dtype)
    if _cells.name_of(tensor.dtype) == "bytes" and (length := attrs.pop("_char_length", None)) is not None:
        longest = tensor._native.longest_text()
        data = _LazyTensor(tensor, np.dtype("S1"))
        if (dim := attrs.pop("_char_dim", None)) is not None or longest > 1:
            dims.append(dim if longest <= length else f"string{longest}")
            data = _LazyCharacters(tensor, max(length, longest))
    elif _cells.is_text(tensor.dtype):
        data = _LazyTensor(tensor, _text_dtype(tensor, encoding.pop("text", None)))
    elif tensor.dtype.kind in "iu" and isinstance(attrs.get("_enum"), dict):
        encoding["dtype"] = np.dtype(tensor.dtype, metadata={"enum": attrs.pop("_enum"), "enum_name": f"{short}_type"})
    elif "dtype" in encoding:
        encoding["dtype"] = np.dtype(encoding["dtype"])
    encoding |= {"preferred_chunks": chunks, ORIGIN: origin}
    return xr.Variable(dims, indexing.LazilyIndexedArray(data), attrs, encoding)


class _Group(AbstractDataStore):
    """One group of a snapshot, as the store that xarray decodes. `names` are the full names of its tensors."""

    def __init__(self, snapshot: Snapshot, group: str, names: Iterable[str]) -> None:
        self.snapshot = snapshot
        self.group = group
        self.names = names
        self.origin = Origin(snapshot._handle.location, group, State.of(snapshot))

    def get_variables(self) -> dict[str, xr.Variable]:
        return {name.rpartition("/")[2]: _variable(self.snapshot[name], self.origin) for name in self.names}

    def get_attrs(self) -> dict[str, Any]:
        return _attributes.from_json(self.snapshot._native.group_attributes(self.group), revive=True)

    def get_encoding(self) -> dict[str, Any]:
        return {ORIGIN: self.origin, **_unlimited.encoding(self.snapshot._native.group_attributes(self.group))}

    def decoded(self, **decoding: Any) -> xr.Dataset:
        """The lazy dataset, whose variables give cells that know their origin."""
        dataset = StoreBackendEntrypoint().open_dataset(self, **decoding)
        for variable in dataset.variables.values():
            if not isinstance(variable, xr.IndexVariable):
                variable.data = indexing.LazilyIndexedArray(DecodedArray(variable, self.origin))
        return dataset


def _snapshot(
    source: Source, version: When | None, storage_options: Mapping[str, str] | None, allow_links: AllowLinks
) -> Snapshot:
    if allow_links and isinstance(source, Lake | Snapshot):
        raise InvalidError("an open lake has its allowed links already; give allow_links to ndlake.open")
    if storage_options and isinstance(source, Lake | Snapshot):
        raise InvalidError("an open lake has its storage options already; give storage_options to ndlake.open")
    if isinstance(source, Snapshot):
        if version is not None:
            raise InvalidError("a snapshot has its version already")
        return source
    if isinstance(source, Lake):
        lake = source
    else:
        lake = _lake.open(source, storage_options=storage_options, allow_links=allow_links)
    return lake.head() if version is None else lake.at(version)


def _members(snapshot: Snapshot, top: str) -> dict[str, list[str]]:
    """The tensors directly in each group at or below `top`."""
    members: dict[str, list[str]] = {group: [] for group in snapshot._groups(top)}
    for name in snapshot._native.names(top):
        members[name.rpartition("/")[0]].append(name)
    if top not in members:
        known = snapshot._groups()[:10]
        raise NotFoundError(f"there is no tensor in the group {top!r}; the lake has the groups {known}")
    return {group: names for group, names in members.items() if _convert.prefix(group).startswith(_convert.prefix(top))}


class Backend(BackendEntrypoint):
    """The xarray backend that `engine="ndlake"` selects.

    You do not call this class yourself. `xarray.open_dataset`, `xarray.open_datatree` and `xarray.open_groups` pass
    their arguments on to its methods. The data is read lazily, and stays at the version that it was opened at. xarray's
    own argument `chunks={}` gives Dask one chunk for each chunk of a tensor.
    """

    description = "Open a group of an ndlake lake"
    supports_groups = True

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        """Tell xarray that a `Lake` or a `Snapshot` opens without `engine="ndlake"`.

        Args:
            filename_or_obj: What the caller asked xarray to open.
        """
        return isinstance(filename_or_obj, Lake | Snapshot)

    def open_dataset(  # type: ignore[override]
        self,
        filename_or_obj: Source,
        *,
        group: str | None = "",
        version: When | None = None,
        storage_options: Mapping[str, str] | None = None,
        allow_links: AllowLinks = None,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: bool = True,
        decode_times: Any = True,
        decode_coords: Any = True,
        decode_timedelta: Any = None,
        use_cftime: bool | None = None,
        concat_characters: bool = True,
    ) -> xr.Dataset:
        """Open one group lazily, for `xarray.open_dataset(location, engine="ndlake", ...)`.

        Args:
            filename_or_obj: The location of a lake, a `Lake` or a `Snapshot`.
            group: The group to open. The default is the root.
            version: The version to read, as a number, a `Version`, a tag, a branch or a `datetime`. The default is the
                head. A `Snapshot` has its own version, and refuses this argument.
            storage_options: A dict of settings for the object store, as in `ndlake.open`. Only a location takes it.
            allow_links: The prefixes under which linked files may be read, as in `ndlake.open`. Only a location takes
                it.
            drop_variables: The name of a variable to leave out, or a list of names.
            mask_and_scale: Whether xarray turns missing cells into NaN, and applies `scale_factor` and `add_offset`.
            decode_times: Whether xarray decodes times by their `units`, or the coder that it does so with.
            decode_coords: Whether xarray makes coordinates of the variables that the attribute `coordinates` names.
                "all" includes bounds and grid mappings.
            decode_timedelta: Whether xarray decodes durations, or the coder that it does so with.
            use_cftime: Whether xarray decodes times as `cftime` objects.
            concat_characters: Whether xarray joins a last axis of characters into strings.

        Returns:
            An `xarray.Dataset`.

        Raises:
            NotFoundError: There is no such lake, version or group.
        """
        snapshot = _snapshot(filename_or_obj, version, storage_options, allow_links)
        group = (group or "").strip("/")
        return _Group(snapshot, group, _members(snapshot, group)[group]).decoded(
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            decode_coords=decode_coords,
            decode_timedelta=decode_timedelta,
            use_cftime=use_cftime,
            concat_characters=concat_characters,
            drop_variables=drop_variables,
        )

    def open_groups_as_dict(  # type: ignore[override]
        self,
        filename_or_obj: Source,
        *,
        group: str | None = "",
        version: When | None = None,
        storage_options: Mapping[str, str] | None = None,
        allow_links: AllowLinks = None,
        **decoding: Any,
    ) -> dict[str, xr.Dataset]:
        """Open a group and all groups below it lazily, for `xarray.open_groups(location, engine="ndlake", ...)`.

        Args:
            filename_or_obj: The location of a lake, a `Lake` or a `Snapshot`.
            group: The outermost group to open. The default is the root.
            version: The version to read, as in `open_dataset`.
            storage_options: A dict of settings for the object store, as in `open_dataset`.
            allow_links: The prefixes under which linked files may be read, as in `open_dataset`.
            **decoding: `drop_variables`, `mask_and_scale`, `decode_times`, `decode_coords`, `decode_timedelta`,
                `use_cftime` and `concat_characters`, as in `open_dataset`.

        Returns:
            A dict from each group's path to its `xarray.Dataset`. The path of `group` itself is "/".
        """
        snapshot = _snapshot(filename_or_obj, version, storage_options, allow_links)
        top = (group or "").strip("/")
        return {
            "/" + name.removeprefix(top).strip("/"): _Group(snapshot, name, names).decoded(**decoding)
            for name, names in _members(snapshot, top).items()
        }

    def open_datatree(self, filename_or_obj: Source, **options: Any) -> xr.DataTree:  # type: ignore[override]
        """Open a group and all groups below it lazily, for `xarray.open_datatree(location, engine="ndlake", ...)`.

        Args:
            filename_or_obj: The location of a lake, a `Lake` or a `Snapshot`.
            **options: `group`, `version`, `storage_options`, `allow_links`, `drop_variables`, `mask_and_scale`,
                `decode_times`, `decode_coords`, `decode_timedelta`, `use_cftime` and `concat_characters`, as in
                `open_dataset`.

        Returns:
            An `xarray.DataTree` whose root is `group`.
        """
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))
