"""xarray's own tests of a back end."""

import pytest
from xarray.tests.backends.base import CFEncodedBase
from xarray.tests.conftest import time_unit, use_dask  # noqa: F401

import ndlake.xarray

EXCLUDED = {
    "test_write_store": "it calls a class inside xarray, and stores nothing",
    "test_encoding_unlimited_dims": "every dimension of a tensor can grow",
    "test_encoding_kwarg_fixed_width_string": "it expects NetCDF's arrays of characters",
    "test_append_with_invalid_dim_raises": "it expects the words of NetCDF's error",
    "test_coordinate_variables_after_iris_roundtrip": "it converts to Iris, and stores nothing",
    "test_roundtrip_example_1_netcdf": "it is marked as needing a module that does not exist",
}


class TestEngine(CFEncodedBase):
    engine, file_format = "ndlake", "NETCDF4"

    def save(self, dataset, path, **options):
        ndlake.xarray.write(dataset, path, **options)


for name, reason in EXCLUDED.items():
    setattr(TestEngine, name, lambda self, reason=reason: pytest.skip(reason))
