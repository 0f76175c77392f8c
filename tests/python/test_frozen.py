"""Lakes that a release wrote. Every later release must read them whole, and write on top of them."""

import json
import shutil
from datetime import timedelta

import numpy as np
import pytest
import reader
import samples
from conftest import ROOT
from freeze import digest

import ndlake

V1 = ROOT / "tests/frozen/v1"


@pytest.fixture
def expected(path):
    """Copies the lake, and gives each kept version's digests by name."""
    shutil.copytree(V1 / "lake", path)
    versions, now = {}, {}
    for number, changes in json.loads((V1 / "digests.json").read_text()).items():
        now = versions[int(number)] = {name: text for name, text in (now | changes).items() if text}
    return versions


def check(path, expected):
    lake = ndlake.open(path)
    for number, digests in expected.items():
        assert {name: digest(cells) for name, cells in lake.at(number).load().items()} == digests
    assert lake.verify()["damage"] == []


def test_version_1_reads(expected, path):
    check(path, expected)
    lake = ndlake.open(path)
    assert (lake.branches(), lake.tags(), lake.at(8).version.parents) == (
        {"main": 16, "side": 9},
        {"fourth": 4},
        (7, 6),
    )
    assert (lake["odd/cube"].attrs, lake["odd/growing"].dims) == ({"units": "µm"}, ("t", "x"))
    assert lake.head().group_attrs("odd") == {"title": "oddities"}
    assert lake.at(lake.at(7).version.time).version.message == "reshuffle"
    assert lake.sql('SELECT sum(value) FROM "odd/paged"')[0][0].as_py() == sum(range(2100))
    with pytest.raises(ndlake.NotFoundError, match="expired"):
        lake.at(1)


def test_version_1_has_everything_and_follows_the_specification(expected, path):
    reference = reader.Lake(path)
    rows = [row for row in reference.rows.values() if row.get("codec")]
    assert {row["codec"] for row in rows} == {"raw", "shuffle", "predict", "subtract", "patch", "cells", "changes"}
    assert {row["settled"] for row in rows if len(row["chain"]) > 1} == {True, False}
    kinds = {(tensor["layout"], tensor["dtype"]) for tensor in reference.tensors(2).values()}
    assert kinds >= {(layout, dtype.name) for layout in samples.LAYOUTS for dtype in samples.DTYPES}
    dtypes = {dtype.name: dtype for dtype in samples.DTYPES}
    for number in (2, 9, 16):
        for name, tensor in reference.tensors(number).items():
            assert digest(reference.read(number, name).view(dtypes[tensor["dtype"]])[..., 0]) == expected[number][name]


def test_version_1_takes_new_versions_and_maintenance(expected, path):
    lake = ndlake.open(path)
    arrays = lake.load()
    with lake.commit(idempotency_key="oddities") as tx:
        assert tx.already_committed == 5
    with lake.commit() as tx:
        for name, cells in arrays.items():
            if cells.ndim > 1 and cells.size and name != "ftsf/float64":
                tx[name][1] = cells[1] = np.roll(cells[0], 1)
    expected[17] = {name: digest(cells) for name, cells in arrays.items()}
    expected[lake.merge("side").number] = expected[17] | {"ftsf/float64": expected[9]["ftsf/float64"]}
    check(path, expected)
    for number in lake.expire(keep_last=9)["expired"]:
        del expected[number]
    lake.compact()
    assert lake.vacuum(grace=timedelta(0))["files_deleted"] > 0 and len(expected) > 9
    check(path, expected)
