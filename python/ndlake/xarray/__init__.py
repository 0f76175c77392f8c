"""xarray: `open_dataset(url, engine="ndlake")` and `open_datatree`, and writing what those give."""

from ndlake.xarray._read import Backend
from ndlake.xarray._write import write

__all__ = ["Backend", "write"]
