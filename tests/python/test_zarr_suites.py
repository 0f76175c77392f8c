"""zarr-python's own tests of a store. None is excluded, but those of the optional blocking calls skip themselves."""

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test
from zarr.core.buffer import cpu
from zarr.testing.stateful import ZarrHierarchyStateMachine
from zarr.testing.store import StoreTests

import ndlake
import ndlake.zarr

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


class TestStore(StoreTests):
    store_cls, buffer_cls = ndlake.zarr.Store, cpu.Buffer

    @pytest.fixture
    def store_kwargs(self, tmp_path):
        with ndlake.open(tmp_path).commit() as tx:
            yield {"source": tx}

    async def set(self, store, key, value):
        store._keys.set(key, value.to_bytes())

    async def get(self, store, key):
        return self.buffer_cls.from_bytes(store._keys.get(key, False))

    def test_store_repr(self, store, tmp_path):
        assert repr(store) == f"<ndlake.zarr.Store of a transaction of {str(tmp_path)!r}>"

    def test_store_supports_writes(self, store):
        assert store.supports_writes

    def test_store_supports_listing(self, store):
        assert store.supports_listing


def test_the_hierarchy_state_machine(tmp_path_factory, same_examples):
    @seed(1)
    class Machine(ZarrHierarchyStateMachine):
        def __init__(self):
            self.lake = ndlake.open(tmp_path_factory.mktemp("lake"))
            self.tx = self.lake.commit()
            super().__init__(ndlake.zarr.Store(self.tx))

        def teardown(self):
            self.tx.commit()
            assert not self.lake.verify()["damage"]

    quick = settings(
        max_examples=40, stateful_step_count=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Machine, settings=quick)
