"""Tensors and groups as DataFrames of PySpark."""

from ndlake.spark._compact import compact
from ndlake.spark._frames import by_chunk, read, register, write

__all__ = ["by_chunk", "compact", "read", "register", "write"]
