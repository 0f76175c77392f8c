"""Sparse arrays of PyTorch, pydata/sparse and SciPy go in, and come back as they were."""

import numpy as np
import pytest
import scipy.sparse

import ndlake

torch = pytest.importorskip("torch")
sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture
def lake(path):
    return ndlake.open(path)


def cells(*shape):
    random = np.random.default_rng(0)
    return (random.integers(1, 9, shape) * (random.random(shape) < 0.3)).astype("f4")


def batched(layout, blocksize=None):
    """Every batch stores all its elements, and in the last they are zeros."""
    dense = torch.from_numpy(cells(2, 2, 4, 6, 2))
    dense[1, 1] = 0
    tensor = (dense + 1).to_sparse(layout=layout, blocksize=blocksize, dense_dim=1)
    tensor.values().sub_(1)
    return tensor


def tensors():
    matrix = torch.from_numpy(cells(4, 6))
    cube = torch.from_numpy(cells(4, 6, 3))
    return {
        "coo": cube.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[2, 0, 2], [1, 1, 1]], [1, 2, 4], (3, 2)),
        "hybrid": cube.to_sparse(1),
        "no sparse axis": torch.sparse_coo_tensor(torch.empty(0, 1, dtype=torch.int64), [[1.0, 0, 2]], (3,)),
        "scalar": torch.tensor(2.0).to_sparse(),
        "empty": torch.zeros(0, 3).to_sparse(),
        "zeros": torch.zeros(2, 3).to_sparse_csr(),
        "bfloat16": matrix.bfloat16().to_sparse(),
        "bool": matrix.bool().to_sparse_csr(),
        "complex": (matrix * 1j).to_sparse().conj(),
        "parameter": torch.nn.Parameter(matrix.to_sparse()),
        "narrow": torch.sparse_csr_tensor(torch.tensor([0, 0, 1]).int(), torch.tensor([2]).int(), [5.0], (2, 3)),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 3)),
        "bsc": matrix.to_sparse_bsc((2, 3)),
        "batched csr": batched(torch.sparse_csr),
        "batched bsc": batched(torch.sparse_bsc, (2, 3)),
    }


def dense(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().resolve_conj().to(torch.complex64).numpy()
    return value if isinstance(value, np.ndarray) else np.asarray(value.todense())


def kind(value):
    if not isinstance(value, torch.Tensor):
        return type(value), value.dtype, getattr(value, "compressed_axes", None), getattr(value, "blocksize", None)
    blocks = value.values().shape[-2 - value.dense_dim() :] if "sparse_bs" in str(value.layout) else None
    index = value.crow_indices().dtype if value.layout == torch.sparse_csr else None
    return value.layout, value.dtype, value.dense_dim(), blocks, index


def check(found, expected):
    assert kind(found) == kind(expected)
    np.testing.assert_array_equal(dense(found), dense(expected), strict=True)


def check_invariants(tensor):
    if tensor.is_sparse:
        parts = (tensor.indices(), tensor.values(), tensor.shape)
        return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=True)
    is_by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (
        (tensor.crow_indices(), tensor.col_indices()) if is_by_rows else (tensor.ccol_indices(), tensor.row_indices())
    )
    torch.sparse_compressed_tensor(*indices, tensor.values(), tensor.shape, layout=tensor.layout, check_invariants=True)


@pytest.mark.parametrize("wait", [True, False])
def test_torch_layouts_come_back(lake, wait):
    state = tensors()
    saving = lake.save(state | {"tied": state["csr"]}, wait=wait)
    state["csr"].values().zero_()
    snapshot = lake.at(saving if wait else saving.result())
    for options in ({}, {"torch": True}, {"nested": True}):
        found = snapshot.load(**options)
        for name, expected in (tensors() | {"tied": tensors()["csr"]}).items():
            check(found[name], expected)
            check_invariants(found[name])
    assert np.array_equal(snapshot["hybrid"][...], cells(4, 6, 3))


def arrays():
    gaps = np.where(cells(4, 6) > 4, np.nan, cells(4, 6))
    return {
        "coo": sparse.COO.from_numpy(cells(4, 6, 3)),
        "gcxs": sparse.GCXS.from_numpy(cells(4, 6, 3), compressed_axes=(1,)),
        "vector": sparse.GCXS.from_numpy(cells(9)),
        "dok": sparse.DOK.from_numpy(cells(4, 6)),
        "empty": sparse.DOK((2, 3), dtype="i2", fill_value=7),
        "gaps": sparse.COO.from_numpy(gaps, fill_value=np.nan),
        "scalar": sparse.COO.from_numpy(np.array(2.0), fill_value=0.0),
    }


@pytest.mark.parametrize("wait", [True, False])
def test_pydata_arrays_come_back_with_their_fill_values(lake, wait):
    state = arrays()
    saving = lake.save(state, wait=wait)
    state["dok"][0, 0] = 99
    state["coo"].data[:] = 99
    snapshot = lake.at(saving if wait else saving.result())
    as_tensors = snapshot.load(torch=True)
    for name, expected in arrays().items():
        for found in (snapshot.load()[name], snapshot.load(nested=True)[name]):
            check(found, expected)
            np.testing.assert_equal(found.fill_value, expected.fill_value)
        np.testing.assert_array_equal(snapshot[name][...], expected.todense())
        np.testing.assert_array_equal(as_tensors[name].to_dense(), expected.todense())
        assert as_tensors[name].is_sparse == (expected.fill_value == 0)


def test_scipy_arrays_come_back(lake):
    layouts = ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")
    names = [f"{layout}_{ending}" for layout in layouts for ending in ("array", "matrix")]
    state = {name: getattr(scipy.sparse, name)(cells(4, 6)) for name in names}
    state["blocks"] = scipy.sparse.bsr_array(cells(4, 6), blocksize=(2, 3))
    lake.save(state)
    for name, found in lake.load(nested=True).items():
        check(found, state[name])
    for found in lake.load().values():
        check(found, cells(4, 6))
    for found in lake.load(torch=True).values():
        check(found, torch.from_numpy(cells(4, 6)).to_sparse())


def test_sparse_arrays_inside_lists(lake):
    parts = [tensors()["csr"], tensors()["csr"], {"x": arrays()["dok"]}, scipy.sparse.dok_array(cells(2, 2))]
    lake.save({"alike": parts[:2], "parts": parts})
    for options in ({}, {"torch": True}):
        found = lake.load(nested=True, **options)
        check(found["alike"][1], parts[1])
        check(found["parts"][2]["x"], parts[2]["x"])
        check(found["parts"][3], parts[3])


def test_vast_arrays_are_never_made_dense(lake):
    eye = scipy.sparse.eye_array(10**5, format="csr")
    lake.save({"scipy": eye, "pydata": sparse.COO.from_scipy_sparse(eye)})
    with lake.commit() as tx:
        tx.create("made", eye.shape, "f8", layout="csf").add(eye)
    for found in lake.load(torch=True).values():
        assert found.shape == eye.shape and torch.equal(found.indices(), torch.arange(10**5).expand(2, -1))
    with lake.commit() as tx:
        del tx["made"]
    assert (lake.load()["scipy"] != eye).nnz == 0


@pytest.mark.parametrize("make", [sparse.COO.from_numpy, lambda array: torch.from_numpy(array).to_sparse_csc()])
@pytest.mark.parametrize("layout", ["ftsf", "csf"])
def test_parts_of_a_tensor_take_sparse_arrays(lake, make, layout):
    part = cells(2, 6)
    with lake.commit() as tx:
        tx.write("x", make(cells(4, 6)), layout=layout)
        tx["x"].append(make(part))
        tx["x"][1:3] = make(part)
        tx["x"][[5, 0]] = make(part)
        tx["x"].add(make(cells(6, 6)))
        tx["x"].set_attrs({"units": "m"})
    expected = np.concatenate([cells(4, 6), part])
    expected[1:3] = expected[[5, 0]] = part
    check(lake.load()["x"], make(expected + cells(6, 6)))
    assert lake["x"].attrs == {"units": "m"}


def test_fill_values_must_agree(lake):
    gaps = arrays()["gaps"]
    lake.save({"zeros": cells(4, 6), "gaps": gaps})
    for change in [
        lambda tx: tx["zeros"].append(gaps),
        lambda tx: tx["zeros"].add(gaps),
        lambda tx: tx["gaps"].append(tensors()["csr"]),
        lambda tx: tx["gaps"].append(arrays()["dok"]),
        lambda tx: tx.write("new", gaps, fill=0),
    ]:
        with pytest.raises(ndlake.InvalidError, match="fill"), lake.commit() as tx:
            change(tx)
    with lake.commit() as tx:
        tx["gaps"].append(gaps)
    np.testing.assert_array_equal(lake["gaps"][...], np.concatenate([gaps.todense()] * 2))


def test_blocks_that_no_longer_fit_give_way(lake):
    with lake.commit() as tx:
        tx["x"] = tensors()["bsr"]
        tx["x"].resize((3, 6))
    check(lake.load()["x"], torch.from_numpy(cells(4, 6)[:3]).to_sparse())


@pytest.mark.parametrize("budget", [None, 4 << 20])
def test_what_went_in_dense_comes_back_dense(path, budget):
    lake = ndlake.open(path, memory_budget=budget)
    eye = np.eye(1024)
    with lake.commit() as tx:
        tx["written"] = tx["saved"] = torch.from_numpy(eye).to_sparse()
        tx["rechunked"] = eye
        tx.write("chosen", eye, layout="auto")
    with lake.commit() as tx:
        tx["written"] = eye
        tx.save({"saved": eye})
        tx["rechunked"].rechunk(layout="csf")
    assert all(lake[name].layout != "ftsf" for name in lake)
    for found in lake.load(torch=True).values():
        check(found, torch.from_numpy(eye))
    for found in lake.load(nested=True).values():
        check(found, eye)
