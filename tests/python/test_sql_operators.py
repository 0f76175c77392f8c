"""The array operators of SQL against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import ndlake

SHAPE = (7, 34, 41)
STORING = {
    "ftsf": {"chunks": (2, 14, 15)},
    "open": {"chunks": (7, 3, 41), "codec": "open"},
    "bsgs": {"layout": "bsgs", "chunks": (3, 14, 14)},
    "csf": {"layout": "csf"},
}


def sample(shape, seed=0, dtype="f8"):
    random = np.random.default_rng(seed)
    return (random.normal(0, 50, shape) * (random.random(shape) < 0.7)).astype(dtype)


@pytest.fixture(params=STORING)
def stored(request, path):
    """A lake, and its tensor `x` with one NaN. The least budget makes the operators work in many boxes."""
    cells, lake = sample(SHAPE), ndlake.open(path, memory_budget=1 << 20)
    cells[3, 4, 5] = np.nan
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, **STORING[request.param])
    lake.refresh()
    return lake, cells


def windowed(cells, widths, reduce):
    padding = [(width // 2, (width - 1) // 2) for width in widths]
    windows = sliding_window_view(np.pad(cells, padding), widths)
    inside = sliding_window_view(np.pad(np.ones(cells.shape, bool), padding), widths)
    return reduce(windows, axis=(3, 4, 5), where=inside)


REDUCTIONS = {
    "sum": np.sum,
    "avg": np.mean,
    "min": lambda cells, **options: np.min(cells, initial=np.inf, **options),
    "max": lambda cells, **options: np.max(cells, initial=-np.inf, **options),
    "count": lambda cells, **options: np.sum(np.ones_like(cells), **options),
}


@pytest.mark.parametrize("widths", [[1, 3, 3], [2, 1, 4], [1, 1, 11], [30, 1, 1]])
def test_moving_windows_are_cut_at_the_edges(stored, widths):
    lake, cells = stored
    for op, reduce in REDUCTIONS.items():
        found = lake.sql_array(f"SELECT * FROM moving('x', '{op}', {widths})")
        assert_allclose(found, windowed(cells, widths, reduce), atol=1e-10, err_msg=op)


def test_missing_cells_are_left_out_of_a_window(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("packed", np.array([2, -9, -9, -9, 6, 8], "i2"), attrs={"_FillValue": -9, "scale_factor": 0.5})
        tx.write("gaps", np.array([1, np.nan, 3]))
    assert lake.sql("SELECT value FROM moving('packed', 'avg', [3])")[0].to_pylist() == [1, 1, None, 3, 3.5, 3.5]
    assert lake.sql_array("SELECT * FROM moving('packed', 'count', [3])").tolist() == [1, 1, 0, 1, 2, 2]
    assert lake.sql_array("SELECT * FROM moving('gaps', 'avg', [3], skip_nan => true)").tolist() == [1, 2, 3]


def test_regrid_keeps_the_short_blocks_at_the_ends(stored):
    lake, cells = stored
    for op, reduce in REDUCTIONS.items():
        block = lambda at: reduce(cells[tuple(slice(i * n, (i + 1) * n) for i, n in zip(at, (2, 3, 4), strict=True))])  # noqa: B023, E731
        expected = np.reshape([block(at) for at in np.ndindex(4, 12, 11)], (4, 12, 11))
        assert_allclose(lake.sql_array(f"SELECT * FROM regrid('x', '{op}', [2, 3, 4])"), expected, atol=1e-10)


@pytest.mark.parametrize(("edge", "mode"), [("zero", "constant"), ("nearest", "nearest"), ("wrap", "wrap")])
def test_a_stencil_is_a_correlation(stored, edge, mode):
    lake, cells = stored
    for weights in ([[0, 1, 0], [1, -4, 1], [0, 1, 0]], [[[0.5, -1]], [[2, 3]], [[0, 1]]]):
        found = lake.sql_array("SELECT * FROM stencil('x', $1, edge => $2)", [weights, edge])
        assert_allclose(found, scipy.ndimage.correlate(cells, np.array(weights, ndmin=3), mode=mode), atol=1e-10)


def test_shift(stored):
    lake, cells = stored
    rolled = np.roll(cells, (1, -3, 20), (0, 1, 2))
    assert_array_equal(lake.sql_array("SELECT * FROM shift('x', [1, -3, 20], edge => 'wrap')"), rolled)
    found = lake.sql("SELECT value FROM shift('x', [0, 0, 2]) WHERE d0 = 6 AND d1 = 9 ORDER BY d2")[0].to_pylist()
    assert found == [None, None, *cells[6, 9, :-2]]


def test_operators_compose_and_take_versions(stored):
    lake, cells = stored
    with ndlake.open(lake.location).commit() as tx:
        tx["x"][0] = 1
    lake.refresh()
    inner = "shift('x', [0, 1, 0], edge => 'wrap', version => 1)"
    expected = windowed(np.roll(cells, 1, 1), (1, 3, 1), np.sum)
    assert_allclose(lake.sql_array(f"SELECT * FROM moving({inner}, 'sum', [1, 3, 1])"), expected, atol=1e-10)
    doubled = f"(SELECT d0, d1, d2, 2 * value FROM {inner})"
    assert_allclose(lake.sql_array(f"SELECT * FROM moving({doubled}, 'sum', [1, 3, 1])"), 2 * expected, atol=1e-10)


def test_an_outer_filter_reads_its_chunks_and_their_halo(path):
    cells = sample((40, 40))
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, chunks=(10, 10))
    for row, chunks in ((15, 1), (19, 2)):
        lake = ndlake.open(path)
        found = lake.sql(f"SELECT value FROM moving('x', 'sum', [3, 3]) WHERE d0 = {row} AND d1 = 15")[0][0].as_py()
        assert (found, lake.stats()["chunks_read"]) == (pytest.approx(cells[row - 1 : row + 2, 14:17].sum()), chunks)


FORMULAS = ["ij,jk->ik", "ij,jk->ki", "ij,kj", "bij,bjk->bik", "ij,j->i", "i,i->", "i,j->ij", "ii->i", "ii", "ibk->ki"]


@pytest.mark.parametrize("layout", ["ftsf", "bsgs", "csf"])
@pytest.mark.parametrize("formula", [*FORMULAS, "ij,jk,kb->ib", "ij,ij->ij"])
def test_einsum(path, formula, layout):
    lengths, inputs = {"b": 3, "i": 130, "j": 90, "k": 5 if layout != "ftsf" else 70}, formula.split("->")[0].split(",")
    for dtype in ("f4", "f8", "i2"):
        arrays = [sample([lengths[letter] for letter in term], seed, dtype) for seed, term in enumerate(inputs)]
        with ndlake.open(path + dtype).commit() as tx:
            for number, cells in enumerate(arrays):
                chunks = None if layout == "csf" and not number else (50,) * cells.ndim
                tx.write(f"t{number}", cells, layout="ftsf" if number else layout, chunks=chunks)
        names = ", ".join(f"'t{number}'" for number in range(len(arrays)))
        rows = ndlake.open(path + dtype, memory_budget=1 << 20).sql(f"SELECT * FROM einsum('{formula}', {names})")
        expected = np.einsum(formula, *(cells.astype("f8") for cells in arrays))
        found, values = np.zeros_like(expected), rows["value"].to_numpy()
        found[tuple(axis.to_numpy() for axis in rows.columns[:-1])] = values if expected.ndim else values[0]
        assert_allclose(found, expected, atol=np.abs(expected).max() * (1e-5 if dtype == "f4" else 1e-12))
        assert "->" not in formula or rows.column_names == [*formula.split("->")[1], "value"]


@pytest.mark.parametrize("metric", ["dot", "cosine", "L2"])
def test_nearest(stored, metric):
    lake, cells = stored
    vector = sample(41, 5)
    scores = {
        "dot": cells @ vector,
        "cosine": cells @ vector / np.linalg.norm(cells, axis=2) / np.linalg.norm(vector),
        "L2": np.linalg.norm(cells - vector, axis=2),
    }[metric].ravel()
    order = np.argsort(scores if metric == "L2" else -scores)[:-1]
    for count in (5, 1000):
        rows = lake.sql("SELECT * FROM nearest('x', $1, $2, metric => $3)", [vector, count, metric])
        assert_array_equal(rows["d0"].to_numpy() * 34 + rows["d1"].to_numpy(), order[:count])
        assert_allclose(rows["score"], scores[order[:count]])


@pytest.mark.parametrize("budget", [None, 16 << 20])
def test_aggregates_with_many_groups(path, budget):
    cells = sample((3, 600, 500), dtype="f4") + np.float32(1e4)
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, chunks=(2, 70, 500))
    lake, part = ndlake.open(path, memory_budget=budget), cells[:, 5:].astype("f8")
    for aggregate, expected in (("stddev(value)", part.std(0, ddof=1)), ("arg_max(d0, value)", part.argmax(0))):
        found = lake.sql_array(f"SELECT d1, d2, {aggregate} FROM x WHERE d1 >= 5 GROUP BY d1, d2")
        assert_allclose(found, expected, atol=1e-9)


def test_empty_axes(path):
    lake = ndlake.open(path)
    lake.save({"e": np.zeros((0, 3)), "f": np.zeros((2, 0)), "v": np.ones((3, 2))})
    calls = ["moving('e', 'sum', [3, 3])", "regrid('e', 'max', [2, 2])", "stencil('e', [1, 2])", "shift('f', [1, 1])"]
    for call in [*calls, "nearest('e', [1, 2, 3], 2)", "einsum('ij,jk', 'e', 'v')"]:
        assert len(lake.sql(f"SELECT * FROM {call}")) == 0
    assert_array_equal(lake.sql_array("SELECT * FROM einsum('ij,jk', 'f', 'e')"), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("moving('x', 'avg', [3])", "each of the 2 axes"),
        ("moving('x', 'median', [3, 3])", "unknown operation"),
        ("regrid('x', 'avg', [0, 1])", "at least 1"),
        ("stencil('x', [[1, 2], [3]])", "one shape"),
        ("shift('x', [1, 1], edge => 'mirror')", "unknown edge"),
        ("einsum('ij,jk', 'x', 'x')", "lengths 3 and 2"),
        ("einsum('...j', 'x')", "a letter for each axis"),
        ("nearest('x', [1, 2], 1)", "2 numbers"),
        ("moving('words', 'sum', [1])", "real numbers"),
    ],
)
def test_wrong_arguments_are_named(path, call, cause):
    lake = ndlake.open(path)
    lake.save({"x": np.ones((2, 3)), "words": np.array(["a", "b"])})
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.sql(f"SELECT * FROM {call}")
