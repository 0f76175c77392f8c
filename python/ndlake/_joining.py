"""What the native module needs to join variables to a dataset, and to pack their numbers.

To *join* is to add new variables to a stored group, as appending, inserting or overwriting steps does. To *pack*
numbers is to turn them into stored cells by CF's attributes, such as `scale_factor` and `_FillValue`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ndlake import _cells, _native
from ndlake.errors import InvalidError

if TYPE_CHECKING:
    from ndlake._native import _Storing

#: What becomes of a variable that is stored, and is not joined along a dimension. With "agree" the new one must equal
#: it, with "keep" it stays, with "update" it takes the new cells and gains the new attributes, and with "replace" the
#: new one takes its place.
IfStored = Literal["agree", "keep", "update", "replace"]
#: The start and the stop of a slice, or None for the steps that have the new labels.
Steps = tuple[int | None, int | None] | None


class Variable(NamedTuple):
    """New data for one tensor of a dataset."""

    name: str
    cells: _cells.Data
    storing: "_Storing"
    if_stored: IfStored = "agree"
    #: Whether `cells` has only the dtype and the shape. The join then says where the caller must write them.
    is_deferred: bool = False


class Way(NamedTuple):
    """How new data joins the stored data."""

    #: Pairs of a way and its dimension, such as ("append", "time"). The dimension is None if the way is not asked for.
    named: Sequence[tuple[str, str | None]] = ()
    #: For a write to a region, the steps of each of the region's dimensions. If given, `named` is ignored.
    windows: Sequence[tuple[str, Steps]] | None = None


def pack(numbers: np.ndarray, name: str, stored: np.dtype, attributes: str, rounds: bool) -> np.ndarray:
    """Returns the cells of the dtype `stored` that stand for `numbers` under the JSON `attributes`. NaN is missing.

    Integer cells without a scale take a fraction, rounded, only if `rounds` is true.
    """
    numbers = np.asarray(numbers)
    try:
        cells = _native.pack(_cells.dense(numbers), _cells.name_of(stored), attributes, rounds)
    except InvalidError as error:
        raise InvalidError(f"tensor {name!r}: {error}") from None
    return _cells.view(cells, stored).reshape(numbers.shape)
