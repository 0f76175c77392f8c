"""A weather cube: a year of daily appends, with a late day and a correction, and products that follow them.

    python examples/weather.py NEW_LAKE

It needs xarray.
"""

import sys
import tempfile

import numpy as np
import xarray as xr

import ndlake

location, random = sys.argv[1], np.random.default_rng(0)
latitude, longitude = np.arange(90.0, -91, -2), np.arange(0.0, 360, 2)
days = xr.date_range("2025-01-01", "2025-12-31")


def analysis(day: int) -> xr.Dataset:
    """Four made-up maps of the temperature."""
    times = xr.date_range(days[day], periods=4, freq="6h")
    kelvin = 250 + 50 * np.cos(np.radians(latitude))[:, None] + random.normal(size=(4, len(latitude), len(longitude)))
    return xr.Dataset(
        {"t2m": (("time", "latitude", "longitude"), kelvin.astype(np.float32), {"units": "K"})},
        {"time": times, "latitude": latitude, "longitude": longitude},
    )


lake = ndlake.open(location)
for day in range(len(days)):
    if day != 40:  # The feed was down.
        ndlake.xarray.write(analysis(day), lake, "era", append_dim="time", chunks={"time": 4}, message=f"day {day}")
lake.create_tag("first-report")

# The products are materialized views. With refresh=True, each later write brings them up to date in the same version.
lake.sql("""
    CREATE MATERIALIZED VIEW "monthly/t2m" AS
    SELECT date_trunc('month', time) AS time, latitude, longitude, avg(t2m) FROM era GROUP BY ALL
""")
lake.sql("""
    CREATE MATERIALIZED VIEW "stations/t2m" AS
    WITH sites(station, latitude, longitude) AS (VALUES ('Bergen', 60.4, 5.3), ('Quito', -0.2, -78.5))
    SELECT time, station, t2m FROM sample('era', 'sites', 'linear')
""")
lake.pyramid("era", levels=2)

late, corrected = analysis(40), analysis(2)
version = ndlake.xarray.write(late, lake, "era", insert_dim="time", refresh=True, message="the late day")
print(f"putting the late day in its place, with its products, added {version.bytes_added // 1024} KiB")
ndlake.xarray.write(corrected, lake, "era", region="auto", refresh=True, message="correct January 3")

now = xr.open_dataset(location, engine="ndlake", group="era")
then = xr.open_dataset(location, engine="ndlake", group="era", version="first-report")
assert now.sel(time="2025-02-10").identical(late) and now.sel(time="2025-01-03").identical(corrected)
assert then.sizes["time"] == now.sizes["time"] - 4

monthly = xr.open_dataset(location, engine="ndlake", group="monthly")
xr.testing.assert_allclose(monthly.t2m, now.t2m.astype(float).resample(time="MS").mean())
stations = xr.open_dataset(location, engine="ndlake", group="stations")
print(f"Bergen on the late day: {stations.t2m.sel(station='Bergen', time='2025-02-10').mean():.2f} K")

tropics = lake.sql("""
    SELECT extract(quarter FROM time) AS quarter, avg(t2m) AS kelvin FROM dataset('era')
    WHERE latitude BETWEEN -20 AND 20 GROUP BY quarter ORDER BY quarter
""")
for row in tropics.to_pylist():
    print(f"quarter {row['quarter']}: {row['kelvin']:.2f} K in the tropics")


def size(of: ndlake.Lake) -> int:
    return of.usage()["data_bytes"] + of.usage()["metadata_bytes"]


lake.compact()
with tempfile.TemporaryDirectory() as folder:
    at_once = ndlake.open(folder)
    ndlake.xarray.write(now, at_once, "era", chunks={"time": 4})
    for view in lake.sql("SELECT statement FROM ndlake.views")["statement"].to_pylist():
        at_once.sql(view)
    print(
        f"{len(lake.log())} versions take {size(lake) / size(at_once):.3f} times the space of the year written at once"
    )

# Maps are chunked by day. For time series at single places, keep a copy that is chunked the other way.
lake.sql("""CREATE MATERIALIZED VIEW "series/t2m" WITH (chunks = '1460,16,16') AS SELECT * FROM era""")
before = lake.stats()["chunks_read"]
series = lake["series/t2m"][:, 20, 5]
print(f"{len(series)} steps at one place came from {lake.stats()['chunks_read'] - before} chunk")
