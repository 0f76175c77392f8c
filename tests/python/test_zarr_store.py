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
from zarr.core.sync import sync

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


@pytest.mark.parametrize("kind", ["M8", "m8"])
@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_a_time_of_any_unit_is_assigned_as_in_numpy(path, kind, unit):
    lake = ndlake.open(path)
    expected = np.arange(5).astype(f"{kind}[{unit}]")
    with lake.commit() as tx:
        tx.write("time", expected, dims=["time"])
    day = np.array(20_000, f"{kind}[D]")[()]
    with lake.commit() as tx:
        group = zarr.open_group(Store(tx))
        for array in (expected, zarr.open_array(Store(tx), path="time")):
            array[0] = day
            array[1:3] = np.array([day, "NaT"], f"{kind}[us]")
            # Ticks, in the units that the attributes name.
            array[3] = 7
        dict(group.arrays())["time"][4] = expected[4] = day.astype(f"{kind}[h]")
        assert group["time"].attrs["units"].startswith({"D": "days", "s": "seconds", "ns": "nanoseconds"}[unit])
        group["time"].attrs["note"] = "checked"
    np.testing.assert_array_equal(lake["time"][...], expected, strict=True)
    assert lake["time"].attrs == {"note": "checked"}


ASSIGNMENTS = {
    "basic": lambda array, times: array.__setitem__(slice(None), times),
    "scalar": lambda array, times: array.__setitem__(1, times[1]),
    "list": lambda array, times: array.__setitem__(slice(None), [0, times[1]]),
    "listed": lambda array, times: array.__setitem__([1, 0], times),
    "mask": lambda array, times: array.__setitem__(np.array([True, True]), times),
    "xarray": lambda array, times: array.__setitem__(..., xr.DataArray(times)),
    "append": lambda array, times: array.append(times),
}


@pytest.mark.parametrize("assign", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
@pytest.mark.parametrize("route", ["zarr", "tensor"])
@pytest.mark.parametrize(("stored", "given"), [("i8", "M8[D]"), ("f8", "M8[ns]"), ("i4", "m8[s]"), ("M8[s]", "m8[s]")])
def test_a_time_never_becomes_a_count_of_other_units(path, stored, given, route, assign):
    lake, cells = ndlake.open(path), np.array([0, 6]).astype(stored)
    with lake.commit() as tx:
        tx.write("time", cells, dims=["time"], attrs={} if "M" in stored else {"units": "hours since 2020-01-01"})
    with pytest.raises(ndlake.InvalidError, match=r"cannot hold (dates|durations)"), lake.commit() as tx:
        array = zarr.open_array(Store(tx), path="time") if route == "zarr" else tx["time"]
        assign(array, np.array([18266, 18267]).astype(given))
    np.testing.assert_array_equal(lake["time"][...], cells, strict=True)


@pytest.mark.parametrize("stored", ["i8", "M8[D]"])
def test_an_append_of_times_that_do_not_fit_leaves_the_array_as_it_was(path, stored):
    lake, cells = ndlake.open(path), np.arange(3).astype(stored)
    with lake.commit() as tx:
        tx["time"] = cells
        with pytest.raises(ndlake.InvalidError, match="cannot hold"):
            zarr.open_array(Store(tx), path="time").append(np.array(["2020-01-01T05"], "M8[h]"))
    np.testing.assert_array_equal(lake["time"][...], cells, strict=True)


def test_other_stores_cast_times_as_zarr_does():
    array = zarr.create_array({}, shape=(1,), dtype="i8")
    array[0] = np.datetime64("1970-01-03")
    assert array[0] == 2


def forecasts(hours, unit):
    ages = np.array(hours, "m8[h]").astype(f"m8[{unit}]")
    times = np.datetime64("2025-01-01", unit) + ages
    return xr.Dataset({"age": ("time", ages), "issued": ("time", times - ages // 2)}, {"time": times})


@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: data.chunk()], ids=["numpy", "dask"])
@pytest.mark.parametrize(("stored", "given"), [("ns", "us"), ("s", "ns")])
def test_to_zarr_appends_and_overwrites_times(path, stored, given, prepare):
    lake = ndlake.open(path)
    ndlake.xarray.write(forecasts([0, 6], stored), lake)
    expected = forecasts([0, 6, 7, 30], given)
    expected.issued[1] = np.datetime64("NaT", given)
    with lake.commit() as tx:
        options = {"consolidated": False, "safe_chunks": False}
        prepare(expected.isel(time=[2, 3])).to_zarr(Store(tx), append_dim="time", **options)
        prepare(expected.isel(time=[1])).to_zarr(Store(tx), region="auto", **options)
        xr.testing.assert_identical(xr.open_zarr(Store(tx), consolidated=False).load(), expected)
    xr.testing.assert_identical(xr.open_dataset(lake), expected)


def test_to_zarr_appends_to_times_that_zarr_wrote_but_never_rounds(path):
    lake = ndlake.open(path)
    times = np.array(["2025-01-01", "2025-01-02T06:00"], "M8[s]")
    with lake.commit() as tx:
        zarr.create_array(Store(tx), name="time", data=times[:1], dimension_names=["time"])
        xr.Dataset(coords={"time": times[1:]}).to_zarr(Store(tx), append_dim="time", consolidated=False)
        between = xr.Dataset(coords={"time": times[1:] + np.timedelta64(1, "ms")})
        with pytest.raises(ndlake.InvalidError, match="exactly"):
            between.to_zarr(Store(tx), append_dim="time", consolidated=False)
    np.testing.assert_array_equal(lake["time"][...], times, strict=True)


def test_a_chunk_of_fill_is_absent_as_it_is_in_zarr_by_default(path):
    lake = ndlake.open(path)
    cells = np.array([0, 0, 0, 1])
    peer = zarr.storage.MemoryStore()
    with lake.commit() as tx:
        for store in (peer, Store(tx)):
            zarr.create_array(store, name="a", data=cells, chunks=(2,))
    for store in (peer, Store(lake)):
        array = zarr.open_array(store, path="a", mode="r")
        strict = array.with_config({"read_missing_chunks": False})
        assert array[...].tolist() == cells.tolist() and strict[2:].tolist() == [0, 1]
        with pytest.raises(zarr.errors.ChunkNotFoundError):
            strict[:2]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "remove",
    [
        lambda store, _: sync(store.delete_dir("g/a")),
        lambda store, _: sync(store.delete_dir("g/a/c")),
        lambda store, _: sync(store.delete_dir("g/")),
        lambda store, _: sync(store.delete_dir("g/none")),
        lambda store, _: sync(store.clear()),
        lambda store, version: zarr.create_group(store, path="g", overwrite=True, zarr_format=version),
        lambda store, version: zarr.create_array(store, name="g", data=np.ones(1), overwrite=True, zarr_format=version),
    ],
)
def test_a_removal_leaves_what_it_leaves_in_zarr(path, version, remove):
    def contents(store):
        if not sync(store.exists("zarr.json" if version == 3 else ".zgroup")):
            return None
        members = zarr.open_group(store, mode="r").members(max_depth=None)
        return {name: (dict(node.attrs), hasattr(node, "shape") and node[...].tolist()) for name, node in members}

    lake = ndlake.open(path)
    peer = zarr.storage.MemoryStore()
    with lake.commit() as tx:
        for store in (peer, Store(tx)):
            root = zarr.create_group(store, zarr_format=version)
            for name in ("g/a", "g/ab", "g/inner/a", "gh/a", "a"):
                root.create_array(name, data=np.arange(1, 5), chunks=(2,), attributes={"name": name})
    with lake.commit() as tx:
        for store in (peer, Store(tx)):
            remove(store, version)
    assert contents(Store(lake)) == contents(peer)


def test_deleting_a_document_removes_just_that(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        zarr.create_array(Store(tx), name="a", data=np.arange(3), attributes={"k": 1}, zarr_format=2)
        sync(Store(tx).delete("a/.zattrs"))
    assert lake["a"].attrs == {} and lake["a"][...].tolist() == [0, 1, 2]
    other = ndlake.open("other")
    other.save({"g/a": np.ones(2)})
    with other.commit() as tx:
        sync(Store(tx).delete("g/a/zarr.json"))
    assert list(zarr.open_group(Store(other), path="g", mode="r")) == []


def test_an_array_that_overwrites_a_tensor_has_none_of_its_tolerance(path):
    lake = ndlake.open(path)
    cells = np.random.default_rng(0).random(64)
    with lake.commit() as tx:
        tx.write("a", cells * 100, chunks=(32,), tolerance=2.0)
    with lake.commit() as tx:
        zarr.create_array(Store(tx), name="a", data=cells, chunks=(32,), overwrite=True)
    np.testing.assert_array_equal(lake["a"][...], cells)


@pytest.mark.parametrize("shards", [None, (4,)])
def test_a_key_goes_when_its_last_value_is_overwritten_with_the_fill(path, shards):
    with ndlake.open(path).commit() as tx:
        for store in (zarr.storage.MemoryStore(), Store(tx)):
            array = zarr.create_array(store, name="a", shape=(8,), dtype="i4", chunks=(1,), shards=shards)
            array[1] = array[6] = 7
            array[6] = 0
            assert [sync(store.exists(f"a/c/{cell // (shards or [1])[0]}")) for cell in (1, 6)] == [True, False]
