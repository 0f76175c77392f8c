"""A weather cube: append each day, back-fill a gap, and compare with what was known before.

    python examples/weather.py NEW_LAKE

It needs xarray.
"""

import sys

import numpy as np
import xarray as xr

import ndlake

location, random = sys.argv[1], np.random.default_rng(0)
latitude, longitude = np.arange(90.0, -91, -2), np.arange(0.0, 360, 2)


def analysis(day: int) -> xr.Dataset:
    """Four made-up maps of the temperature."""
    times = xr.date_range(f"2025-01-{day:02}", periods=4, freq="6h")
    kelvin = 250 + 50 * np.cos(np.radians(latitude))[:, None] + random.normal(size=(4, len(latitude), len(longitude)))
    return xr.Dataset(
        {"t2m": (("time", "latitude", "longitude"), kelvin.astype(np.float32), {"units": "K"})},
        {"time": times, "latitude": latitude, "longitude": longitude},
    )


lake = ndlake.open(location)
for day in range(1, 8):
    dataset = analysis(day)
    if day == 3:
        dataset["t2m"][...] = np.nan  # The feed was down.
    ndlake.xarray.write(dataset, lake, "era", append_dim="time", chunks={"time": 4}, message=f"day {day}")
lake.create_tag("first-report")

late = analysis(3)
version = ndlake.xarray.write(late, lake, "era", region_dim="time", message="back-fill day 3")
print(f"the back-fill added {version.bytes_added // 1024} KiB")

now = xr.open_dataset(location, engine="ndlake", group="era")
then = xr.open_dataset(location, engine="ndlake", group="era", version="first-report")
assert now.sel(time="2025-01-03").identical(late) and then["t2m"].sel(time="2025-01-03").isnull().all()

tropics = lake.sql("""
    SELECT CAST(time AS DATE) AS day, avg(t2m) AS kelvin FROM dataset('era')
    WHERE latitude BETWEEN -20 AND 20 GROUP BY day ORDER BY day
""")
for row in tropics.to_pylist():
    print(f"{row['day']}: {row['kelvin']:.2f} K in the tropics")

# Maps are chunked by day. For time series at single places, chunk the other way.
with lake.commit("for time series") as tx:
    tx["era/t2m"].rechunk(chunks=(365, 16, 16))
before = lake.stats()["chunks_read"]
series = lake["era/t2m"][:, 20, 5]
print(f"{len(series)} steps at one place came from {lake.stats()['chunks_read'] - before} chunk")
