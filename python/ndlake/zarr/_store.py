"""The store's interface, over the blocking calls of a `Hierarchy`.

A `Hierarchy` reads a snapshot or a transaction by Zarr's keys. A `Writer` is the hierarchy of a transaction, and can
also set and delete keys.
"""

import asyncio
import functools
import os
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from zarr.abc import store as abc
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from ndlake import _convert
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake.errors import InvalidError, NotFoundError, StorageError
from ndlake.zarr import _xarray
from ndlake.zarr._hierarchy import Hierarchy
from ndlake.zarr._source import Source
from ndlake.zarr._writer import Writer

Result = TypeVar("Result")

#: A transaction cannot be pickled, so its store pickles as the key under which its writer is found in this dict.
_writers: "weakref.WeakValueDictionary[str, Writer]" = weakref.WeakValueDictionary()


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A pool for each process. The event loop's own could deadlock, since the calls wait for codecs that run in it."""
    return ThreadPoolExecutor(16, f"ndlake-zarr-{process}")


async def _run(call: Callable[[], Result]) -> Result:
    """Runs a blocking call without holding up the event loop."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), call)
    except NotFoundError as error:
        # NotFoundError is a KeyError, which Zarr would take for an absent node.
        raise StorageError(str(error)) from error


def _part(data: bytes, wanted: abc.ByteRequest | None) -> bytes:
    match wanted:
        case None:
            return data
        case abc.RangeByteRequest():
            return data[wanted.start : wanted.end]
        case abc.OffsetByteRequest():
            return data[wanted.offset :]
        case abc.SuffixByteRequest():
            return data[max(len(data) - wanted.suffix, 0) :]
    raise TypeError(f"Unexpected byte_range, got {wanted}.")


class Store(abc.Store):
    """A Zarr store in which every tensor is an array, and every array that you write becomes a tensor.

    Pass the store to zarr-python, which calls its methods. The codecs and shards that you name are undone, and the lake
    compresses in its own way. A transaction's store works with threads, but only in its own process. A snapshot's store
    can be pickled.

    Args:
        source: A `Transaction` to read and write, or a `Snapshot` to read. A `Lake` stands for the snapshot of its
            head.
        read_only: Whether to refuse writes to a transaction too.

    Example:
        >>> import zarr
        >>> lake = ndlake.open("lake")
        >>> with lake.commit() as tx:
        ...     array = zarr.create_array(ndlake.zarr.Store(tx), name="counts", data=np.arange(4))
        >>> lake["counts"][...]
        array([0, 1, 2, 3])
        >>> zarr.open_array(ndlake.zarr.Store(lake), path="counts", mode="r")[2:]
        array([2, 3])
    """

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, source: Transaction | Snapshot | Lake, *, read_only: bool = False) -> None:
        super().__init__(read_only=read_only or not isinstance(source, Transaction))
        self._hierarchy: Hierarchy | None
        if isinstance(source, Transaction):
            if (key := source._adapters.get("zarr key")) is None:
                key = uuid.uuid4().hex
                source._adapters["zarr key"] = key
                writer = Writer(source)
                source._adapters["zarr"] = writer
                _writers[key] = writer
            #: What survives pickling and identifies the store: the writer's key in `_writers`, or the snapshot.
            self._key = key
            self._hierarchy = source._adapters["zarr"]
        else:
            snapshot = source.head() if isinstance(source, Lake) else source
            self._key = snapshot
            self._hierarchy = Hierarchy(Source(snapshot))

    @property
    def _is_ndlake_transaction(self) -> bool:
        return not isinstance(self._key, Snapshot)

    def __dask_tokenize__(self) -> object:
        """Gives a transaction's store a new token each time, since it may have changed between any two calls."""
        return uuid.uuid4().hex if self._is_ndlake_transaction else self._identity()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_hierarchy": None}

    @property
    def _keys(self) -> Hierarchy:
        """The hierarchy behind the store, which an unpickled store has to find or make again."""
        if self._hierarchy is None and isinstance(self._key, Snapshot):
            self._hierarchy = Hierarchy(Source(self._key))
        elif self._hierarchy is None:
            self._hierarchy = _writers.get(self._key)
        if self._hierarchy is None:
            raise InvalidError(
                "a transaction's store works in its own process only; ndlake.xarray.write takes any scheduler of Dask's"
            )
        return self._hierarchy

    @property
    def _writer(self) -> Writer:
        self._check_writable()
        if not isinstance(keys := self._keys, Writer):
            raise InvalidError("a snapshot cannot be changed; make the store of a transaction")
        return keys

    def with_read_only(self, read_only: bool = False) -> Self:
        if not read_only and isinstance(self._key, Snapshot):
            raise InvalidError("a snapshot is read-only; open it with mode='r', or make the store of a transaction")
        other = object.__new__(type(self))
        other.__dict__ = {**self.__dict__, "_read_only": read_only, "_is_open": False}
        return other

    def _identity(self) -> object:
        if isinstance(self._key, Snapshot):
            return self._key._handle.location, self._key._number, self._key._time
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        owner = self._keys.source.owner
        at = f"version {owner._number}" if isinstance(owner, Snapshot) else "a transaction"
        return f"<ndlake.zarr.Store of {at} of {owner._handle.location!r}>"

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: abc.ByteRequest | None = None
    ) -> Buffer | None:
        # `prepare` wraps xarray's encoding of times. xarray may be imported after the store is made, but it always gets
        # a key before it encodes anything.
        if self._is_ndlake_transaction:
            _xarray.prepare()
        data = await _run(lambda: self._keys.get(key, consolidates=self.read_only))
        if data is None:
            return None
        return (prototype or default_buffer_prototype()).buffer.from_bytes(_part(data, byte_range))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, abc.ByteRequest | None]]
    ) -> "list[Buffer | None]":
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await _run(lambda: self._keys.get(key, consolidates=False)) is not None

    async def set(self, key: str, value: Buffer) -> None:
        await _run(lambda: self._writer.set(key, value.to_bytes()))

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        await _run(lambda: self._writer.set(key, value.to_bytes(), replaces=False))

    async def delete(self, key: str) -> None:
        await _run(lambda: self._writer.delete(key))

    async def delete_dir(self, prefix: str) -> None:
        await _run(lambda: self._writer.delete_dir(prefix))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = _convert.prefix(prefix)
        keys = await _run(lambda: [*self._keys.keys(folder, is_shallow=True)])
        for name in dict.fromkeys(key.removeprefix(folder).partition("/")[0] for key in keys):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await _run(lambda: [*self._keys.keys(prefix)]):
            yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
