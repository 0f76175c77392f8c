"""`regions`, against Shapely."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from conftest import run
from shapely.affinity import translate

import ndlake

LAT, LON = np.arange(85.0, -90, -10), np.arange(0.0, 360, 10)
T = np.random.default_rng(0).normal(280, 5, (3, 18, 36))
BOXES = shapely.box(LON - 5, LAT[:, None] - 5, LON + 5, LAT[:, None] + 5)
RING = shapely.Point(20, 40).buffer(33).difference(shapely.Point(22, 43).buffer(17))
PACIFIC = shapely.Polygon([(160, -20), (205, -33), (200, 14), (171, 9)], [[(175, -9), (188, -9), (186, 2)]])


@pytest.fixture
def lake(path):
    coordinates = {"time": pd.date_range("2020-01-01", periods=3), "lat": LAT, "lon": LON}
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({"t": (("time", "lat", "lon"), T)}, coordinates), lake, "obs")
    return lake


def expected(polygon):
    return sum(shapely.area(shapely.intersection(BOXES, translate(polygon, turn))) for turn in (-360, 0, 360)) / 100


def shares(lake, table):
    rows = lake.sql("SELECT name, lat, lon, share FROM regions('obs', 'r')", tables={"r": table}).to_pylist()
    found = {row["name"]: np.zeros((18, 36)) for row in rows}
    for row in rows:
        found[row["name"]][list(LAT).index(row["lat"]), list(LON).index(row["lon"])] += row["share"]
    return found


def jumping(polygon):
    return shapely.transform(polygon, lambda points: np.c_[(points[:, 0] + 180) % 360 - 180, points[:, 1]])


def collection(polygons):
    features = [
        {"type": "Feature", "properties": {"NAME": name}, "geometry": shapely.geometry.mapping(polygon)}
        for name, polygon in polygons.items()
    ]
    return {"type": "FeatureCollection", "features": features}


def test_drawn_polygons_with_holes(lake):
    random = np.random.default_rng(0)
    polygons = {}
    for name in range(40):
        angles, radii = np.linspace(0, 2 * np.pi, 12, endpoint=False), random.uniform(8, 35, 12)
        centre = random.uniform([-180, -50], [180, 50])
        star = shapely.Polygon(centre + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)])
        star = star.difference(shapely.Point(centre).buffer(random.uniform(1, 7)))
        polygons[name] = star.reverse() if name % 2 else star
    found = shares(lake, {"name": list(polygons), "geometry": list(polygons.values())})
    for name, polygon in polygons.items():
        np.testing.assert_allclose(found[name], expected(polygon), atol=1e-12)


def test_every_way_to_cross_the_date_line(lake):
    east, west = shapely.box(0, -90, 180, 90), shapely.box(180, -90, 360, 90)
    cut = shapely.union(PACIFIC & east, translate(PACIFIC & west, -360))
    ways = {"beyond": PACIFIC, "below": translate(PACIFIC, -360), "jumping": jumping(PACIFIC), "cut": cut}
    for found in shares(lake, collection(ways)).values():
        np.testing.assert_allclose(found, expected(PACIFIC), atol=1e-12)

    wide = {
        "world": shapely.box(-180, -90, 180, 90),
        "tropics": shapely.box(-170, -23, 170, 23),
        "frame": shapely.Polygon(
            shapely.box(-170, -50, 170, 50).exterior, [shapely.box(-99, 0, 99, 9, ccw=False).exterior]
        ),
        "eurasia": shapely.Polygon([(-10, 0), (175, 1), (175, 40), (-10, 39)]),
    }
    for name, found in shares(lake, collection(wide)).items():
        np.testing.assert_allclose(found, expected(wide[name]), atol=1e-12)


def test_every_way_to_give_polygons(lake):
    features = collection({"ring": RING})
    text = json.dumps(features, indent=1)
    Path("a.geojson").write_text(text)
    Path("b.json").write_text("\n" + text, encoding="utf-8-sig")
    Path("c.json").write_text(text, encoding="utf-16")
    Path("d.geojson.gz").write_bytes(gzip.compress(text.encode()))
    Path("e.geojsonl").write_text(json.dumps(features["features"][0]) + "\r\n")
    pd.DataFrame({"name": ["ring"], "geometry": [RING.wkb]}).to_parquet("f.parquet")
    tables = ["a.geojson", "b.json", "c.json", "d.geojson.gz", "e.geojsonl", "f.parquet", features]
    tables.append(pd.DataFrame({"name": ["none", "ring"], "geometry": [None, RING]}))
    tables.append({"name": ["ring"], "geometry": [shapely.to_geojson(RING)]})
    tables.append({"name": ["ring"], "outline": [shapely.to_wkb(shapely.force_3d(RING), byte_order=0)]})
    for table in tables:
        np.testing.assert_allclose(shares(lake, table)["ring"], expected(RING), atol=1e-12)


def test_an_area_weighted_mean_is_one_query(lake, path):
    Path("lands.geojson").write_text(json.dumps(collection({"ring": RING, "pacific": PACIFIC})))
    query = "SELECT name, time, sum(t * area) / sum(area) AS t FROM regions('obs', 'lands') GROUP BY ALL ORDER BY 1, 2"
    rows = json.loads(run("sql", path, query, "--table", "lands=lands.geojson", "--json").stdout)
    cell_areas = np.sin(np.radians(LAT + 5)) - np.sin(np.radians(LAT - 5))
    weights = [expected(polygon) * cell_areas[:, None] for polygon in (PACIFIC, RING)]
    means = [(T * own).sum(axis=(1, 2)) / own.sum() for own in weights]
    np.testing.assert_allclose([row["t"] for row in rows], np.ravel(means), rtol=1e-12)

    world = {"geometry": [shapely.box(-180, -90, 180, 90)]}
    area = lake.sql("SELECT sum(area) FROM regions('obs', 'w')", tables={"w": world})[0][0].as_py()
    assert area == pytest.approx(510.07e6, rel=1e-3)


def test_a_projected_grid_with_uneven_bounds(path):
    edges = np.array([0.0, 1000, 3000, 7000])
    grid = xr.Dataset(
        {"t": (("y", "x"), np.ones((2, 3))), "x_bounds": (("x", "side"), np.c_[edges[:-1], edges[1:]])},
        {"y": [500.0, 1500], "x": ("x", [900.0, 1100, 6000], {"bounds": "x_bounds"})},
    )
    lake = ndlake.open(path)
    ndlake.xarray.write(grid, lake, "plot")
    field = shapely.Polygon([(200, 100), (6500, 300), (900, 2500)])
    query = "SELECT area FROM regions('plot', 'f', x => 'x', y => 'y') ORDER BY y, x"
    areas = lake.sql(query, tables={"f": {"geometry": [field]}})["area"].to_numpy()
    boxes = shapely.box(edges[:-1], [[0], [1000]], edges[1:], [[1000], [2000]])
    np.testing.assert_allclose(areas, shapely.area(boxes & field).ravel(), rtol=1e-12)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"name": ["a"]}, "column called geometry"),
        ({"geometry": ["POLYGON ((0 0, 1 1, 0 1, 0 0))"]}, "no GeoJSON"),
        ({"geometry": [RING.wkb[:40]]}, "no WKB"),
        ({"geometry": [shapely.Point(1, 2)]}, "needs polygons"),
        ({"geometry": [shapely.box(-100, 0, 100, 40, ccw=False)]}, "either way round"),
        ({"geometry": [RING, shapely.box(4e5, 5e6, 5e5, 6e6)]}, "region 2.*degrees"),
    ],
)
def test_bad_polygons_are_named(lake, table, cause):
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.sql("SELECT * FROM regions('obs', 'r')", tables={"r": table})
