"""The calls of a `Lake` for products that follow their sources, and for functions in SQL."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ndlake import _native as native
from ndlake._handle import Handle
from ndlake._version import Version


class Derived:
    """The part of `Lake` that computes tensors from others."""

    _handle: Handle
    _branch: str

    def _writer(self) -> native.Lake:
        raise NotImplementedError

    def refresh_views(self, name: str | None = None) -> dict[str, Any]:
        """Bring the stale materialized views of the branch up to date, as one version.

        Only the cells that a change can reach are computed. If one view fails, the others are still refreshed, and
        then its error is raised.

        Args:
            name: A view, or a group of views. The views that they read are refreshed too. The default is all.

        Returns:
            A report, as a dict:
            - `version`: The new `Version`, or None if no view was stale.
            - `views`: A dict for each view that was refreshed, with its `name`, the number of `cells` that were
              computed, and whether the refresh was `incremental`.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"x": np.array([1, 2])})
            >>> created = lake.sql("CREATE MATERIALIZED VIEW twice AS SELECT d0, 2 * value FROM x")
            >>> third = lake.append({"x": np.array([3])})
            >>> [view["name"] for view in lake.refresh_views()["views"]]
            ['twice']
            >>> lake["twice"][...]
            array([2, 4, 6])
        """
        report = json.loads(self._writer().refresh_views(self._branch, name))
        return report | {"version": report["version"] and Version._of(report["version"])}

    def pyramid(
        self,
        name: str,
        *,
        to: str | None = None,
        levels: int | None = None,
        dims: Sequence[str] | None = None,
        message: str = "",
    ) -> Version:
        """Keep overviews of a tensor or a group at halved resolutions, as materialized views.

        Level 0 shares the chunks of the source, and level n has the means of blocks that are 2**n steps wide. Their
        group gets the `multiscales` metadata that Zarr viewers read. An earlier pyramid in that group is replaced.

        Args:
            name: The tensor or the group.
            to: The group that gets the levels. The default is "pyramids/NAME".
            levels: How many overviews to make. By default the last is at most 256 steps wide.
            dims: The dimensions to halve. The default is latitude and longitude, or else the last two that are longer
                than 4.
            message: The commit message. The default is "pyramid of NAME".

        Returns:
            The new `Version`.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"picture": np.ones((600, 800), "uint8")})
            >>> second = lake.pyramid("picture")
            >>> [lake[f"pyramids/picture/{level}"].shape for level in range(3)]
            [(600, 800), (300, 400), (150, 200)]
        """
        layout = (to, levels, [dims] if isinstance(dims, str) else dims)
        return Version._from_json(self._writer().pyramid(self._branch, name, layout, message or f"pyramid of {name}"))

    def register_function(self, name: str, function: Callable[..., Any], *, returns: Any = None) -> None:
        """Let SQL call a Python function that works on whole NumPy arrays.

        The function gets a 1-D array for each argument, a block of rows at a time, and returns an array of the same
        length. A row's value must depend on that row alone. It runs inside the scan, on several threads.

        A NULL among floats arrives as NaN, and a NaN that is returned for such a row is NULL again. A row with a NULL
        of another type is not passed, and gives NULL. So does a masked value in the result.

        The function lasts as long as this handle, and its snapshots and transactions have it too. It is not stored or
        pickled, so a view that is stored in the lake cannot call it.

        Args:
            name: The name in SQL. It replaces an earlier function of yours, and cannot be that of one of SQL's own.
            function: The function.
            returns: The NumPy dtype of the result, or `str`. By default the function is called on ones to learn it.

        Example:
            >>> lake = ndlake.open("lake")
            >>> version = lake.save({"x": np.array([-1.0, 0.5, 3.0])})
            >>> lake.register_function("clipped", lambda x, top: np.clip(x, 0, top))
            >>> lake.sql_array("SELECT d0, clipped(value, 2) FROM x")
            array([0. , 0.5, 2. ])
        """
        from ndlake._functions import Function

        added = Function(name, function, returns)
        native.check_function(name, added)
        self._handle.functions = {**self._handle.functions, name.lower(): added}
