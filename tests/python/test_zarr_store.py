"""Programs that speak Zarr, on a lake."""

import pickle

import anndata
import ml_dtypes
import numcodecs
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from test_xarray import cube

import ndlake
from ndlake.zarr import Store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::zarr.errors.UnstableSpecificationWarning")

CODINGS = [
    {},
    {"shards": (40, 40), "compressors": zarr.codecs.BloscCodec()},
    {
        "filters": [zarr.codecs.TransposeCodec(order=(1, 0))],
        "serializer": zarr.codecs.BytesCodec(endian="big"),
        "compressors": None,
    },
    {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib(), "filters": [numcodecs.Delta("<i8")]},
]


@pytest.mark.parametrize("coding", CODINGS, ids=["default", "sharded", "transposed", "format 2"])
@pytest.mark.parametrize("name", ["g/a", None])
def test_an_array_is_a_tensor_whatever_its_codecs(path, coding, name):
    lake, cells = ndlake.open(path), np.random.default_rng(0).integers(1 << 40, size=(90, 70))
    for _ in range(2):
        cells[3, 4] += 1
        with lake.commit() as tx:
            array = zarr.create_array(
                Store(tx), name=name, shape=cells.shape, chunks=(20, 20), dtype="i8", overwrite=True, **coding
            )
            array[...] = cells
            np.testing.assert_array_equal(array[5:60, ::3], cells[5:60, ::3])
    with lake.commit() as tx:
        zarr.open_array(Store(tx), path=name).append(cells[:5])
    tensor, cells = lake[name or "array"], np.concatenate([cells, cells[:5]])
    assert tensor.chunks == (20, 20) and lake.at(2)[tensor.name].usage()["max_chain"] == 1
    assert lake.sql(f'SELECT sum(value) FROM "{tensor.name}"')[0][0].as_py() == cells.sum()
    np.testing.assert_array_equal(
        zarr.open_array(pickle.loads(pickle.dumps(Store(lake.head()))), path=name, mode="r")[...], cells
    )


def test_any_json_is_an_attribute(path):
    lake, attrs = (
        ndlake.open(path),
        {"half\ud900": 1, "vast": 10**30, "deep": {"a": [np.inf]}, "_ndlake:zarr": [], "plain": 2},
    )
    with lake.commit() as tx:
        zarr.create_group(Store(tx), attributes=attrs).create_array("a", data=np.ones(1), attributes=attrs)
    group = zarr.open_group(Store(lake), mode="r")
    assert dict(group.attrs) == dict(group["a"].attrs) == attrs and lake["a"].attrs["plain"] == 2


def test_any_tensor_is_an_array(path):
    lake, sparse = ndlake.open(path), scipy.sparse.coo_array(([1.5, 2.5], ([0, 10**6], [3, 4])), (10**7, 10**5))
    plain = {
        "text": np.array(["a", "ü"], "T"),
        "scalar": np.array(3j),
        "times": np.array([1, "NaT"], "m8[h]"),
        "none": np.ones((0, 2)),
    }
    with lake.commit() as tx:
        tx.save(plain | {"brain": np.array([1.5], ml_dtypes.bfloat16), "raw": np.array([b"\0"], object)})
        tx.write("g/csf", sparse, layout="csf", attrs={"scale": np.float32(0.5)})
    group = zarr.open_group(Store(lake), mode="r")
    for name, cells in plain.items():
        np.testing.assert_array_equal(group[name][...], cells, strict=cells.ndim > 0)
    assert group["brain"][0] == 1.5 and group["raw"][:].tolist() == [b"\0"] and group["g/csf"].attrs["scale"] == 0.5
    assert group["g/csf"][10**6, 3:6].tolist() == [0, 2.5, 0]
    with pytest.raises(ValueError, match="read-only"):
        group["brain"][0] = 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_to_zarr_works_unchanged(path, version):
    lake, first = (
        ndlake.open(path),
        cube()
        .where(lambda data: data.t > 0.1)
        .assign(flag=lambda data: data.t > 0.5, u=lambda data: data.t.astype("f4")),
    )
    calls = [
        (first.chunk(time=2), {"zarr_format": version}),
        (first.assign_coords(time=first.time + np.timedelta64(6, "D")), {"append_dim": "time"}),
        (cube([3, 4], 1), {"region": "auto"}),
    ]
    for data, options in calls:
        data.to_zarr("peer.zarr", group="era", **options)
        with lake.commit() as tx:
            data.to_zarr(Store(tx), group="era", **options)
        expected = xr.open_zarr("peer.zarr", group="era")
        xr.testing.assert_identical(xr.open_zarr(Store(lake.head()), group="era"), expected)
        xr.testing.assert_identical(xr.open_dataset(path, engine="ndlake", group="era"), expected)
    assert lake.sql("SELECT count(t) FROM dataset('era')")[0][0].as_py() == expected.t.count()


def test_what_write_has_stored_opens_and_grows_through_zarr(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(cube(), lake)
    with lake.commit() as tx:
        cube([6], 1).to_zarr(Store(tx), append_dim="time")
    expected = xr.concat([cube(), cube([6], 1)], "time")
    xr.testing.assert_equal(xr.open_zarr(Store(lake)), expected)
    xr.testing.assert_equal(xr.open_dataset(lake), expected)


def test_anndata_round_trips(path):
    counts = scipy.sparse.random_array((50, 30), density=0.1, format="csr", dtype="f4", rng=0)
    cells = pd.DataFrame({"kind": pd.Categorical(["T", "B", None, "T", "NK"] * 10)}, [f"cell{n}" for n in range(50)])
    ranks = np.rec.array([("g1", 0.5), ("g22", 0.0)], [("name", "U4"), ("score", "f4")])
    data, lake = (
        anndata.AnnData(counts, cells, obsm={"pca": np.ones((50, 2))}, uns={"note": "hi", "n": 3, "ranks": ranks}),
        ndlake.open(path),
    )
    with lake.commit() as tx:
        data.write_zarr(Store(tx))
    found = anndata.read_zarr(Store(lake.head()))
    pd.testing.assert_frame_equal(found.obs, data.obs)
    assert (found.X != counts).nnz == 0 and found.uns["note"] == "hi" and found.uns["ranks"].tolist() == ranks.tolist()
    assert lake.sql('SELECT sum(value) FROM "X/data"')[0][0].as_py() == pytest.approx(counts.sum())
