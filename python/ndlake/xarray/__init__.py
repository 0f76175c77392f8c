"""Read and write the groups of a lake with xarray.

To read, call `xarray.open_dataset(location, engine="ndlake")` or `xarray.open_datatree`, whose arguments are listed
under `Backend`. To write, call `ndlake.xarray.write`.
"""

from ndlake.xarray._read import Backend
from ndlake.xarray._write import write

__all__ = ["Backend", "write"]
