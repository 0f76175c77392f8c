"""Versioned dense and sparse tensors in a Delta Lake table."""

import importlib
from types import ModuleType

from ndlake._lake import Lake, open
from ndlake._native import __version__
from ndlake._snapshot import Snapshot
from ndlake._sql import sql
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import (
    ConflictError,
    DamagedError,
    Error,
    ExistsError,
    InvalidError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfRangeError,
    StorageError,
)

__all__ = [
    "ConflictError",
    "DamagedError",
    "Error",
    "ExistsError",
    "InvalidError",
    "Lake",
    "NotFoundError",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "Snapshot",
    "StorageError",
    "Tensor",
    "Transaction",
    "Version",
    "WritableTensor",
    "__version__",
    "open",
    "sql",
]


def __getattr__(name: str) -> ModuleType:
    """Import the adapters on first use, since they need optional packages."""
    if name in ("spark", "torch", "xarray", "zarr"):
        return importlib.import_module(f"ndlake.{name}")
    raise AttributeError(f"module 'ndlake' has no attribute {name!r}")
