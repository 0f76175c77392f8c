"""Reads whole tensors for `load`, dense or sparse as they were written.

A tensor's *form* is a note, a hidden attribute, that names the `library` of the array that the tensor was written from.
The form `_sparse.DENSE` marks a dense array in a sparse layout. A tensor may have no form.
"""

import json
from typing import Any

import numpy as np

from ndlake import _attributes, _cells, _sparse
from ndlake._sparse import CellList
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError

Cells = np.ndarray | CellList

_LIBRARIES = ("numpy", "scipy.sparse", "sparse", "torch")


def is_file(tensor: Tensor) -> bool:
    """Whether a tensor holds a file that came with a model, such as the model's configuration."""
    return "_ndlake:file" in json.loads(tensor._native.attributes())


def _form(tensor: Tensor) -> _sparse.Form | None:
    """Returns the note on what kind of array the tensor was written from, if that note can still be used."""
    form = _attributes.note(tensor._native.attributes(), _sparse.NOTE)
    if form is None or form.get("library") not in _LIBRARIES or _cells.is_text(tensor.dtype):
        return None
    # A writer that knows nothing of the note may have replaced the tensor.
    return form if form.get("rank", tensor.ndim) == tensor.ndim else None


def read(tensor: Tensor, *, torch: bool, nested: bool) -> Cells:
    """Reads a tensor as a dense array or as a list of cells, whichever `load` needs for these options."""

    def listed(form: _sparse.Form) -> CellList:
        coords, values = tensor.cells()
        return CellList(coords.T, values, tensor.shape, tensor.fill, form)

    form = _form(tensor)
    if form is not None and form != _sparse.DENSE:
        # A plain `load` gives SciPy's arrays back dense.
        if torch or nested or form["library"] != "scipy.sparse":
            return listed(form)
    try:
        return tensor[...]
    except InvalidError:
        # A dense read of a sparse layout is refused beyond the memory budget.
        if tensor.layout == "ftsf" or _cells.is_text(tensor.dtype):
            raise
        if form == _sparse.DENSE:
            return _sparse.build(listed(form), torch=False)
        if (form is None and not torch) or any(tensor._native.fill()):
            raise
    return listed(form or {"library": "torch"})


def array(cells: Cells, *, torch: bool) -> Any:
    """Converts the result of `read` to the array or the PyTorch tensor that the caller gets."""
    if isinstance(cells, CellList):
        return _sparse.build(cells, torch=torch)
    return _cells.to_torch(cells) if torch else cells
