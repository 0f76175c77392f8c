"""Every write that brings labels agrees with the stored ones, is put in their order, or is refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from conftest import report, run
from xarray.testing import assert_equal, assert_identical

import ndlake

LAT = [10.0, 20.0, 30.0]


def field(name="u", days=(1, 2), start=0.0):
    cells = start + np.arange(3.0 * len(days)).reshape(-1, 3)
    times = np.datetime64("2024-12-31", "ns") + np.array(days) * np.timedelta64(1, "D")
    return xr.Dataset({name: (("time", "lat"), cells)}, {"time": times, "lat": LAT})


def with_bounds(data):
    data = data.assign(lat_bnds=(("lat", "side"), data.lat.values[:, None] + [-5, 5]))
    return data.assign_coords(lat=data.lat.assign_attrs(bounds="lat_bnds"))


def opened(path, group=""):
    return xr.load_dataset(path, engine="ndlake", group=group)


def by_import(data, path, how=None, dim="time", group=""):
    data.to_netcdf("new.nc")
    with ndlake.open(path).commit() as tx:
        tx.import_files("new.nc", prefix=group, **({how: dim} if how else {}))


def by_xarray(data, path, how=None, dim="time", group=""):
    ndlake.xarray.write(data, path, group, **({f"{how}_dim": dim} if how else {"mode": "a"}))


def by_dask(data, path, *arguments, **options):
    by_xarray(data.chunk(), path, *arguments, **options)


every_route = pytest.mark.parametrize("write", [by_import, by_xarray, by_dask])


@every_route
def test_a_new_variable_is_put_in_the_stored_order(write, path):
    write(with_bounds(field()), path)
    falling = with_bounds(field("v", start=50)).isel(lat=[2, 1, 0], time=[1, 0], side=[1, 0])
    write(falling, path)
    assert_identical(opened(path), with_bounds(xr.merge([field(), field("v", start=50)])))


@every_route
@pytest.mark.parametrize(
    "change, named",
    [
        (lambda data: data.assign_coords(lat=data.lat + 1), "lat"),
        (lambda data: data.isel(lat=[0, 1]), "lat"),
        (lambda data: data.isel(lat=[0, 0, 1]), "lat"),
        (lambda data: data.assign_coords(height=10.0), "height"),
        (lambda data: data.assign_coords(area=data.area * 2), "area"),
        (lambda data: data.assign_coords(lat=data.lat.assign_attrs(units="km")), "units"),
    ],
)
def test_other_labels_are_refused_by_name(write, change, named, path):
    def labelled(data):
        return data.assign_coords(height=2.0, area=("lat", [1.0, 2, 3]), lat=data.lat.assign_attrs(units="m"))

    write(labelled(field()), path)
    with pytest.raises(ndlake.InvalidError, match=named):
        write(change(labelled(field("v"))), path)
    assert len(ndlake.open(path).log()) == 1


@every_route
def test_a_write_of_all_variables_brings_its_own_labels(write, path):
    write(field(), path)
    elsewhere = field().assign_coords(lat=[3.0, 2, 1])
    write(elsewhere, path)
    assert_identical(opened(path), elsewhere)


def test_files_may_share_their_labels(path):
    field().to_netcdf("u.nc")
    field("v").sortby("lat", ascending=False).to_netcdf("v.nc")
    run("import", path, "u.nc", "v.nc")
    assert_identical(opened(path), xr.merge([field(), field("v")]))


@pytest.mark.parametrize("flags", [[], ["--at", "0,0"]])
def test_one_tensor_of_a_file_goes_by_the_files_coordinates(flags, path):
    by_import(field(), path)
    field(start=50).isel(lat=[1, 2, 0]).to_netcdf("fix.nc")
    run("write", path, "u", "fix.nc", *flags)
    assert_identical(opened(path), field(start=50))
    field(days=(2, 3)).to_netcdf("late.nc")
    assert '"time"' in run("write", path, "u", "late.nc", *flags, status=1).stderr


def test_one_appended_tensor_brings_its_labels_or_finds_them(path):
    by_import(field(), path)
    field(days=[3], start=6).to_netcdf("late.nc")
    run("write", path, "u", "late.nc", "--append")
    assert_identical(opened(path), field(days=(1, 2, 3)))
    by_import(field("v", days=(1, 2, 3)), path)
    xr.merge([field(name, days=[4], start=9) for name in "uv"]).to_netcdf("both.nc")
    assert '"v" would have' in run("write", path, "u", "both.nc", "--append", status=1).stderr
    run("write", path, "time", "both.nc", "--append")
    assert '"time"' in run("write", path, "u", "late.nc", "--append", status=1).stderr
    for name in "uv":
        run("write", path, name, "both.nc", "--append")
    assert_identical(opened(path), xr.merge([field(name, days=(1, 2, 3, 4)) for name in "uv"]))


def test_one_grid_may_come_in_both_precisions(path):
    exact = field().assign_coords(lat=[0.1, 0.2, 0.3])
    by_import(exact, path)
    by_import(field("v").assign_coords(lat=exact.lat.astype("f4")).isel(lat=[2, 1, 0]), path)
    assert_identical(opened(path), exact.assign(v=exact.u))


def test_a_subgroup_has_the_coordinates_around_it(path):
    tree = xr.DataTree.from_dict({"/": field().drop_vars("u"), "ocean": field().drop_vars(["time", "lat"])})
    ndlake.xarray.write(tree, path)
    assert report("sql", path, "SELECT count(*) AS n FROM dataset('ocean') WHERE lat < 30") == [{"n": 4}]
    by_import(field("v").sortby("lat", ascending=False), path, group="ocean")
    by_xarray(field(days=[2], start=3).isel(lat=[1, 0, 2]), path, "region", group="ocean")
    by_xarray(xr.merge([field(name, days=[3], start=6) for name in "uv"]), path, "append", group="ocean")
    assert ndlake.open(path).keys() == ["lat", "ocean/u", "ocean/v", "time"]
    run("mv", path, "ocean", "ocean-2")
    assert ndlake.open(path).keys() == ["lat", "ocean-2/u", "ocean-2/v", "time"]
    expected = xr.merge([field(name, days=(1, 2, 3)) for name in "uv"])
    assert_equal(xr.open_datatree(path, engine="ndlake")["ocean-2"].to_dataset(), expected)


def test_a_group_that_leaves_its_tree_takes_its_labels_along(path):
    tree = xr.DataTree.from_dict({"/": field().drop_vars("u"), "ocean": field().drop_vars(["time", "lat"])})
    ndlake.xarray.write(tree, path, "model")
    run("mv", path, "model/ocean", "sea")
    assert_identical(opened(path, "sea"), field())


def test_steps_are_added_to_the_subgroups_too_or_not_at_all(path):
    tree = xr.DataTree.from_dict({"/": field(), "ocean": field("v").drop_vars(["time", "lat"])})
    ndlake.xarray.write(tree, path)
    with pytest.raises(ndlake.InvalidError, match="ocean/v"):
        by_xarray(field(days=[3]), path, "append")
    with pytest.raises(ndlake.InvalidError, match='"time"'):
        by_xarray(field(days=(5, 6)), path)


@every_route
def test_an_upsert_overwrites_and_inserts(write, path):
    stored = field(days=(2, 4, 5, 7))
    new = field(days=(7, 1, 2, 9, 6), start=50).isel(lat=[2, 0, 1])
    write(stored, path, "upsert")
    write(new, path, "upsert")
    assert_identical(opened(path), new.combine_first(stored))
    with pytest.raises(ndlake.InvalidError, match="repeated"):
        write(field(days=(3, 3)), path, "upsert")


@every_route
def test_an_upsert_by_text_puts_new_labels_last(write, path):
    def stations(names, start):
        return xr.Dataset({"u": ("name", start + np.arange(len(names)))}, {"name": names})

    write(stations(["Oslo", "Bergen"], 0), path, "upsert", "name")
    write(stations(["Alta", "Oslo"], 10), path, "upsert", "name")
    assert opened(path).u.to_series().to_dict() == {"Oslo": 11, "Bergen": 1, "Alta": 10}


@every_route
@pytest.mark.parametrize("how", ["append", "insert", "upsert"])
def test_a_scalar_coordinate_is_one_step(write, how, path):
    def forecast(day):
        data = field(days=[day], start=10 * day).isel(time=0)
        step = np.timedelta64(6, "h").astype("m8[ns]")
        return data.assign_coords(step=step, valid_time=data.time + step, surface=0.0)

    maps = [forecast(day) for day in (1, 2, 3)]
    for data in maps:
        write(data, path, how)
    expected = xr.concat(maps, "time", data_vars="all", coords="different", compat="equals")
    assert_equal(opened(path), expected)
    write(maps[1] + 1, path, "region")
    assert_equal(opened(path).u, expected.u + xr.DataArray([0, 1, 0], dims="time"))


@every_route
def test_each_run_of_a_forecast_has_its_own_valid_times(write, path):
    def forecast(day):
        start, steps = np.datetime64(f"2025-01-0{day}", "ns"), pd.to_timedelta([0, 6], "h").values
        coords = {"time": start, "step": steps, "valid_time": ("step", start + steps)}
        return xr.Dataset({"u": ("step", [day, day + 0.5])}, coords)

    for day in (2, 1, 3):
        write(forecast(day), path, "upsert")
    runs = [forecast(day) for day in (1, 2, 3)]
    assert_equal(opened(path), xr.concat(runs, "time", data_vars="all", coords="different", compat="equals"))


@pytest.mark.parametrize("how", ["append_dim", "region_dim"])
def test_cells_that_no_worker_can_write_are_not_lost_when_they_are_computed_later(how, path):
    ndlake.xarray.write(field(), path)
    with ndlake.open(path).commit() as tx:
        tx["u"].rechunk(layout="csf")
    new = field(days=[3 if how == "append_dim" else 2], start=50)
    ndlake.xarray.write(new.chunk(), path, compute=False, **{how: "time"}).compute()
    assert_equal(opened(path), new.combine_first(field()))


def test_a_date_drops_one_step_or_is_refused(path):
    times = pd.to_datetime(["2025-01-01T00", "2025-01-01T12", "2025-01-02T12"])
    ndlake.xarray.write(xr.Dataset({"u": ("time", [1, 2, 3])}, {"time": times}), path)
    assert "covers 2" in run("drop", path, "/", "time", "--labels", "2025-01-01", status=1).stderr
    run("drop", path, "/", "time", "--labels", "2025-01-02")
    with ndlake.open(path).commit() as tx:
        tx.drop("time", labels=np.datetime64("2025-01-01"))
    assert opened(path).u.values.tolist() == [2]


def test_a_number_means_one_dimension_of_a_dataset(path):
    field().to_netcdf("a.nc")
    field(days=[3]).to_netcdf("b.nc")
    run("import", path, "a.nc", "b.nc", "--append", "0", "--keep-last", "2")
    assert_identical(opened(path), xr.concat([field(), field(days=[3])], "time").isel(time=[1, 2]))


def test_a_dimension_that_a_variable_has_twice_moves_on_both_axes(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("near", np.arange(9).reshape(3, 3), dims=["x", "x"])
        tx.drop("x", [1])
    assert lake["near"][...].tolist() == [[0, 2], [6, 8]]


def test_copies_and_restores_keep_their_labels(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(field(), lake, "a")
    ndlake.xarray.write(field("v", days=(2, 3)), lake, "b")
    ndlake.xarray.write(field("w"), lake, "c")
    assert '"a/time"' in run("cp", path, "b/v", "a/v", status=1).stderr
    assert '"a/time"' in run("cp", path, "b/time", "a/time", "--force", status=1).stderr
    run("cp", path, "c/w", "a/w")
    ndlake.xarray.write(field("v", days=[4]), lake, "b", append_dim="time", keep_last=2)
    for name in ("b/v", "b/time"):
        with pytest.raises(ndlake.ConflictError, match="b/time"):
            lake.restore(2, name=name)
    lake.restore(2, name="b")
    assert_identical(opened(path, "b"), field("v", days=(2, 3)))


def table_in(path):
    tensor = ndlake.open(path)["table"]
    return pd.DataFrame(tensor[...], tensor.attrs.get("rows"), tensor.attrs["columns"])


TABLE = pd.DataFrame([[1, 2], [3, 4], [5, 6]], ["ant", "bee", "cat"], ["low", "high"])


def test_a_table_is_joined_by_its_header_and_its_first_column(path):
    TABLE.to_csv("a.csv")
    Path("b.csv").write_text(";HIGH;Low\ndog;8;7\n")
    Path("c.csv").write_text(",mid\ndog,4\ncat,3\nbee,2\nant,1\n")
    run("write", path, "table", "a.csv", "--dims", "who,what")
    run("write", path, "table", "b.csv", "--append")
    run("write", path, "table", "c.csv", "--append=what")
    expected = pd.concat([TABLE, pd.DataFrame({"low": [7], "high": [8]}, ["dog"])]).assign(mid=[1, 2, 3, 4])
    assert table_in(path).equals(expected)
    assert report("slice", path, "table", "who=bee:dog,what=high")["values"] == [4, 6, 8]
    run("drop", path, "table", "who", "--labels", "bee")
    run("drop", path, "table", "what", "--steps", "0")
    assert table_in(path).equals(expected.drop(index="bee", columns="low"))


@pytest.mark.parametrize("flags", [["--append"], ["--at", "0,0"], ["--add"]])
def test_a_table_with_other_columns_is_refused(flags, path):
    TABLE.to_csv("a.csv")
    TABLE.rename(columns={"low": "mean"}).to_csv("b.csv")
    run("write", path, "table", "a.csv")
    assert "mean" in run("write", path, "table", "b.csv", *flags, status=1).stderr


def test_the_rows_of_a_table_are_overwritten_and_added_by_their_labels(path):
    TABLE.to_csv("a.csv")
    Path("b.csv").write_text(",high,low\ncat,60,50\nbee,40,30\n")
    Path("c.csv").write_text(",low,high\ndog,7,8\nant,10,20\n")
    run("write", path, "table", "a.csv", "--dims", "who,what")
    run("import", path, "b.csv", "--prefix", "table", "--region", "who")
    run("import", path, "c.csv", "--prefix", "table", "--upsert", "who")
    assert table_in(path).equals(pd.concat([TABLE * 10, pd.DataFrame({"low": [7], "high": [8]}, ["dog"])]))
    assert "repeats" in run("write", path, "table", "c.csv", "--append").stderr


def test_a_part_or_a_replacement_of_a_table_has_only_labels_that_are_its_own(path):
    TABLE.to_csv("a.csv")
    run("write", path, "table", "a.csv")
    run("slice", path, "table", ":0:-1,::-1", "-o", "part.zarr")
    run("import", "other", "part.zarr")
    assert table_in("other").equals(TABLE.iloc[:0:-1, ::-1])
    with ndlake.open(path).commit() as tx:
        tx["table"] = np.zeros((4, 2))
    assert ndlake.open(path)["table"].attrs == {"columns": ["low", "high"]}


def test_stacked_tables_are_put_in_one_order(path):
    TABLE.to_csv("a.csv")
    TABLE.iloc[::-1, ::-1].to_csv("b.csv")
    run("import", path, "a.csv", "b.csv", "--stack", "day", "--prefix", "table")
    assert ndlake.open(path)["table"][...].tolist() == [TABLE.values.tolist()] * 2


def test_a_row_that_is_cut_off_does_not_lend_its_label_to_the_next(path):
    TABLE.to_csv("a.csv")
    run("write", path, "table", "a.csv")
    with ndlake.open(path).commit() as tx:
        tx["table"].resize((2, 2))
        tx["table"].append([[0, 0]])
    assert ndlake.open(path)["table"].attrs["rows"] == ["ant", "bee"]
