"""Lakes that a release wrote. Every later release must read them whole, and write on top of them."""

import json
import re
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import reader
import samples
from conftest import ROOT
from freeze import ARCHIVE, digest, stamp

import ndlake


def thaw(name, path):
    """Copies a lake, and gives each kept version's digests by name."""
    folder = ROOT / "tests/frozen" / name
    shutil.copytree(folder / "lake", path)
    versions, now = {}, {}
    for number, changes in json.loads((folder / "digests.json").read_text()).items():
        now = versions[int(number)] = {name: text for name, text in (now | changes).items() if text}
    return versions


@pytest.fixture
def expected(path):
    return thaw("v1", path)


@pytest.fixture
def with_features(path):
    versions = thaw("v1-features", path)
    stamp(shutil.copytree(ROOT / "tests/frozen/v1-features/archive", Path("archive")))
    ndlake.open(path).relink(ARCHIVE, "archive")
    return versions


def check(path, expected):
    lake = ndlake.open(path, allow_links=["archive"])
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


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_version_1_takes_new_versions_and_maintenance(is_upgraded, expected, path):
    lake = ndlake.open(path)
    if is_upgraded:
        assert "linkedChunks" in lake.upgrade()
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
    assert is_upgraded or lake.features()["used"] == []


def test_the_lake_with_features_has_those_of_its_release_and_follows_the_specification(with_features, path):
    check(path, with_features)
    listed = re.findall(r"^\| `(\w+)` \| (?:reader|writer) ", (ROOT / "format-spec/README.md").read_text(), re.M)
    lake, reference = ndlake.open(path), reader.Lake(path, "archive")
    features = lake.features()
    assert features["used"] == features["allowed"] and len(features["used"]) == 7 and lake["within"].tolerance == 0.25
    assert sorted(features["used"] + features["available"]) == sorted(listed)
    assert {row.get("codec") for row in reference.rows.values()} >= {
        "tiles",
        "values",
        "updates",
        "link",
        "patch",
        "raw",
    }
    for number, digests in with_features.items():
        for name in digests:
            cells, tensor = reference.read(number, name), lake.at(number)[name]
            assert digest(cells if cells.dtype == object else cells.view(tensor.dtype)[..., 0]) == digests[name]


def test_the_lake_with_features_takes_new_versions_and_maintenance(with_features, path):
    lake = ndlake.open(path, allow_links=["archive"])
    arrays = lake.load()
    with lake.commit() as tx:
        for name, cells in arrays.items():
            tx[name][1:2] = cells[1:2] = cells[:1]
    with_features[tx.version.number] = {name: digest(cells) for name, cells in arrays.items()}
    for number in lake.expire(keep_last=6)["expired"]:
        del with_features[number]
    lake.compact(materialize=True)
    lake.vacuum(grace=timedelta(0))
    shutil.rmtree("archive")
    check(path, with_features)
