"""delta-rs and the specification's own reader on the same tables."""

import json
from datetime import timedelta

import deltalake
import harness
import numpy as np
import pyarrow.compute as pc
import pytest
import reader
import samples
from conftest import files, run, stats
from harness import actions, append_entry

import ndlake


def test_numpy_decodes_a_raw_chunk(path):
    cells = samples.noise(np.random.default_rng(0), "f4", (6, 4))
    np.save("a.npy", cells)
    run("write", path, "x", "a.npy", "--codec", "raw", "--chunks", "3,4")
    table = deltalake.DeltaTable(path)
    assert (table.protocol().min_reader_version, table.protocol().min_writer_version) == (1, 2)
    rows = table.to_pyarrow_table().filter(pc.field("kind") == "ftsf").sort_by("slot").to_pylist()
    assert (
        np.concatenate([np.frombuffer(row["chunk"], "<f4").reshape(row["extent"]) for row in rows]).tobytes()
        == cells.tobytes()
    )


def test_the_reference_reader_agrees_before_and_after_compaction(path):
    states, lake = samples.build(path), ndlake.open(path)
    lake.create_tag("second", 2)
    for _ in range(2):
        reference = reader.Lake(path)
        codecs = {row["codec"] for row in reference.rows.values() if "codec" in row}
        assert codecs == {"raw", "shuffle", "tiles", "subtract", "patch", "cells", "changes"}
        assert reference.refs() == {"main": 4, "second": 2}
        for version, arrays in states.items():
            assert [
                name for name, cells in arrays.items() if reference.read(version, name).tobytes() != cells.tobytes()
            ] == []
        samples.check(path, states)
        lake.compact()


def test_delta_rs_may_maintain_the_table(path):
    states, lake = samples.build(path, versions=12), ndlake.open(path)
    large = np.random.default_rng(0).random((16, 2**15), "f4")
    with lake.commit() as tx:
        tx.write("large", large, chunks=(1, 2**15))
    del lake
    table = deltalake.DeltaTable(path)
    table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"}, raise_if_not_exists=False)
    assert table.optimize.compact()["numFilesRemoved"] > 30
    table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False, full=True)
    table.create_checkpoint()
    table.cleanup_metadata()
    assert not any(file.name == f"{0:020}.json" for file in files(path))
    samples.check(path, states)
    lake = ndlake.open(path)
    assert lake.usage()["foreign_files"] > 0
    with lake.commit() as tx:
        tx["large"][0, 0] = large[0, 0] = 5
    run("compact", path)
    counts = stats("slice", path, "large", "7,0")
    assert (
        counts["chunks_read"] == 1
        and counts["bytes_fetched"] - counts["payload_bytes"] < 900_000
        and counts["payload_bytes"] < 2**17
    )
    lake.vacuum(grace=timedelta(0))
    assert np.array_equal(lake["large"][...], large) and lake.usage()["foreign_files"] == 0
    samples.check(path, states)


@pytest.mark.parametrize("condition", ["kind = 'ftsf' AND slot = 1", "kind = 'meta' AND slot = 2"])
def test_rows_that_delta_rs_deleted_are_damage(condition, path):
    lake = ndlake.open(path)
    for value in (1, 2):
        with lake.commit() as tx:
            tx.write("x", np.full(8, value), chunks=(4,))
    assert deltalake.DeltaTable(path).delete(condition)["num_deleted_rows"] > 0
    with pytest.raises(ndlake.DamagedError, match="missing"):
        ndlake.open(path)["x"][...]


@pytest.mark.parametrize("side, call", [("readerFeatures", "keys"), ("writerFeatures", "compact")])
def test_an_unknown_delta_feature_is_named(side, call, path):
    ndlake.open(path).save({"x": 1})
    features = {"readerFeatures": [], "writerFeatures": ["teleport"], side: ["teleport"]}
    harness.append_entry(path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(ndlake.InvalidError, match='Delta feature "teleport"'):
        getattr(ndlake.open(path), call)()


def alter_columns(path, change):
    metadata = actions(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    change({column["name"]: column for column in schema["fields"]}, schema["fields"])
    append_entry(path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


RULES = {
    "invariants": lambda named, _: named["slot"]["metadata"].update({"delta.invariants": "{}"}),
    "owner": lambda _, columns: columns.append({"name": "owner", "type": "string", "nullable": False, "metadata": {}}),
    "commit": lambda named, _: named["commit"]["type"]["fields"][5].update(nullable=False),
}


@pytest.mark.parametrize("word", RULES)
def test_a_rule_that_our_rows_could_break_stops_a_write(word, path):
    ndlake.open(path).save({"x": 1})
    alter_columns(path, RULES[word])
    with pytest.raises(ndlake.InvalidError, match=word):
        ndlake.open(path).save({"x": 2})
    assert ndlake.open(path)["x"][...] == 1


def test_a_comment_that_mentions_a_rule_is_no_rule(path):
    ndlake.open(path).save({"x": 1})
    alter_columns(path, lambda named, _: named["slot"]["metadata"].update(comment='"delta.invariants" is false here'))
    assert ndlake.open(path).save({"x": 2}).number == 2


def test_a_key_column_may_be_not_null(path):
    ndlake.open(path).save({"x": 1})
    alter_columns(path, lambda named, _: named["write_id"].update(nullable=False))
    assert ndlake.open(path).save({"x": 2}).number == 2
