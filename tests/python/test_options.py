"""An argument that a transaction or a tensor cannot honour is refused."""

import numpy as np
import pytest

import ndlake


@pytest.fixture
def lake(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("g/x", np.arange(4), dims=["t"])
    return lake


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tx: tx.import_files(prefix="g", replace=True), "at least one file"),
        (lambda tx: tx.drop("t", [True, False], group="g"), "does not fit the 4 steps"),
        (lambda tx: tx.drop("t", np.ones((2, 2), bool), group="g/x"), "does not fit the steps"),
        (lambda tx: tx.create("y", (2,), "i4", fill=0.5), "fill value 0.5"),
        (lambda tx: tx.write("y", np.arange(2), fill=np.float32(0.5)), "fill value 0.5"),
        (lambda tx: tx["g/x"].__array__(copy=False), "always a copy"),
    ],
)
def test_a_transaction_refuses(lake, call, cause):
    with pytest.raises(ndlake.InvalidError, match=cause), lake.commit() as tx:
        call(tx)


def test_a_mask_drops_its_steps(lake):
    with lake.commit() as tx:
        tx.drop("t", (True, False, False, True))
    assert lake["g/x"][...].tolist() == [1, 2]


def test_a_receipt_takes_no_idempotency_key(lake):
    with pytest.raises(ndlake.InvalidError, match="idempotency key"), lake.commit(idempotency_key="job") as tx:
        tx.stage()
