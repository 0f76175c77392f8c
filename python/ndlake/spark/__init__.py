"""Read and write tensors and groups as DataFrames of PySpark 3.5 or later.

Install ndlake and pandas on the driver and on the executors.
"""

from ndlake.spark._compact import compact
from ndlake.spark._frames import by_chunk, read, register, write

__all__ = ["by_chunk", "compact", "read", "register", "write"]
