"""The command line, on disk and on S3."""

import json
import os
import pty
import select
import subprocess

import deltalake
import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import files, report, run, stats

import ndlake


def values(*arguments):
    return report("slice", *arguments)["values"]


def test_the_main_job(location):
    cells = np.arange(24, dtype="f4").reshape(2, 3, 4)
    np.save("a.npy", cells)
    np.save("patch.npy", np.full((1, 1, 2), -1, "f4"))
    run("write", location, "t", "a.npy", "--dims", "t,y,x", "--chunks", "1,3,2", "--attr", "units=K", "-m", "first")
    run("write", location, "t", "a.npy", "--append")
    run("write", location, "t", "patch.npy", "--at", "3,2,2", "--attr", "level=2")
    run("resize", location, "t", "4,3,5")
    log = report("log", location)
    assert [version["number"] for version in log] == [4, 3, 2, 1] and log[-1]["message"] == "first"
    assert values(location, "t", "-1,-1") == [20, 21, -1, -1, 0]
    assert (
        values(location, "t", "-1,-1", "--version", 2)
        == values(location, "t", "-1,-1", "--as-of", log[2]["time"])
        == [20, 21, 22, 23]
    )
    assert run("slice", location, "t", "0,:2,::2").stdout == "[[0.0 2.0 0.0]\n [4.0 6.0 0.0]]\n"
    assert report("info", location, "t")["attributes"] == {"units": "K", "level": 2}
    assert report("diff", location, 2, 3)[0]["cells_changed"] == 2
    assert report("sql", location, "SELECT sum(value) AS s FROM t VERSION AS OF 1 WHERE x = 0") == [{"s": 60}]
    counts = stats("slice", location, "t", "0,0,0")
    assert (
        (counts["chunks_read"], counts["chunks_total"], counts["max_chain"]) == (1, 8, 0)
        and counts["requests"]
        and counts["bytes_fetched"]
    )

    run("tag", location, "v1", "--version", 1)
    run("branch", location, "side")
    run("cp", location, "t", "g/old", "--version", "v1", "--branch", "side")
    run("mv", location, "t", "u")
    run("merge", location, "side")
    assert [tensor["name"] for tensor in report("ls", location)] == ["g/old", "u"]
    run("rechunk", location, "u", "--for", ":,0,0", "--chunk-size", "16")
    assert report("info", location, "u")["chunks"] == [4, 1, 1]
    run("write", location, "means", "--sql", 'SELECT y, avg(value) FROM "g/old" GROUP BY y', "--layout", "ftsf")
    assert values(location, "means") == cells.mean((0, 2)).tolist()
    run("rm", location, "g")
    run("restore", location, "--version", "v1")
    assert report("compact", location)["files_removed"] > 0 and report("expire", location, "--keep-last", 1)["expired"]
    assert (
        report("vacuum", location, "--grace", "0")["files_deleted"] > 0 and report("verify", location)["damage"] == []
    )
    assert values(location, "t") == cells.tolist()
    assert "expired" in run("slice", location, "t", "--version", 2, status=1).stderr


def test_sparse_cells_change_and_convert(location):
    with open("a.tns", "w") as file:
        file.write("1 1 5\n2 3 6\n2 3 1\n")
    with open("b.tns", "w") as file:
        file.write("1 1 0\n4 4 9\n")
    assert "more than once" in run("write", location, "s", "a.tns", "--duplicates", "error", status=1).stderr
    run("write", location, "s", "a.tns", "--shape", "5,4")
    run("write", location, "s", "b.tns", "--update")
    run("write", location, "s", "a.tns", "--append", "--shape", "3,4", "--duplicates", "last")
    expected = {"shape": [8, 4], "dtype": "float64", "cells": [[[1, 2], 7], [[3, 3], 9], [[5, 0], 5], [[6, 2], 1]]}
    assert report("slice", location, "s") == expected and "chosen as" in run("info", location, "s").stdout
    run("rechunk", location, "s", "--layout", "ftsf")
    assert values(location, "s", 3) == [0, 0, 0, 9]
    run("rechunk", location, "s", "--layout", "bsgs")
    run("resize", location, "s", f"{2**35},{2**36}")
    assert "sparse cells" in run("slice", location, "s", "-o", "vast.npy", status=1).stderr and not os.path.exists(
        "vast.npy"
    )


def test_bad_input_names_the_cause_and_changes_nothing(path):
    np.save("a.npy", np.ones((4, 4)))
    np.save("ints.npy", np.ones((1, 1), "i2"))
    with open("a.npy", "rb") as whole, open("cut.npy", "wb") as cut:
        cut.write(whole.read()[:-8])
    run("write", path, "t", "a.npy")
    before = files(path)
    for arguments, cause in [
        (("write", path, "t", "cut.npy"), "truncated"),
        (("write", path, "t", "missing.npy"), "not found"),
        (("write", path, "t", "ints.npy", "--at", "0,0"), "int16"),
        (("write", path, "t", "a.npy", "--at", "0"), "rank"),
        (("write", path, "t", "a.npy", "--at", "1,0"), "out of range"),
        (("write", path, "t", "a.npy", "--branch", "nope"), 'no branch "nope"'),
        (("write", ".", "t", "a.npy"), "not a lake"),
        (("slice", path, "t", "4"), "out of range"),
        (("slice", path, "t", "a:b"), "cannot read"),
        (("slice", path, "nope"), 'no tensor "nope"'),
        (("slice", path, "t", "--version", 2), "no version 2"),
        (("slice", path, "t", "--as-of", "2001-01-01"), "before the first version"),
        (("sql", path, "SELECT * FROM t VERSION AS OF 9"), "no version 9"),
        (("sql", path, "SELECT * FROM nope"), "not found"),
        (("ls", "nowhere"), "not a lake"),
    ]:
        result = run(*arguments, status=1)
        assert cause in result.stderr and not result.stdout, arguments
    run("write", path, status=2)
    run("expire", path, status=2)
    assert files(path) == before


def test_users_text_stays_text(path):
    lake = ndlake.open(path)
    lake.save({'it\'s "odd"; --': np.ones(1)}, message="\x1b[2Jboo")
    assert "\x1b" not in run("log", path).stdout + run("sql", path, "SELECT message FROM ndlake.versions").stdout
    script = 'SELECT value FROM "it\'s ""odd""; --"; SELECT \';\' AS b'
    assert run("sql", path, "--format", "csv", input=script).stdout == "value\n1.0\nb\n;\n"


def test_results_export(path):
    ndlake.open(path).save({"x": np.array([1, 2**64 - 1], "u8"), "y": np.array([np.nan, 1])})
    query = "SELECT * FROM x ORDER BY d0"
    for output in (["r.parquet"], ["r.json"], ["r.csv"], ["cells", "--format", "delta"]):
        run("sql", path, query, "-o", *output)
    expected = [{"d0": 0, "value": 1}, {"d0": 1, "value": 2**64 - 1}]
    with open("r.json") as as_json, open("r.csv") as as_csv:
        assert (
            json.load(as_json)
            == pq.read_table("r.parquet").to_pylist()
            == deltalake.DeltaTable("cells").to_pyarrow_table().to_pylist()
            == expected
        )
        assert as_csv.read() == f"d0,value\n0,1\n1,{2**64 - 1}\n"
    assert report("sql", path, "SELECT value FROM y ORDER BY d0") == [{"value": "NaN"}, {"value": 1}]
    assert report("sql", path, "SELECT value FROM y WHERE d0 < 0") == []


def test_the_prompt_completes_and_remembers(path, tmp_path):
    ndlake.open(path).save({"era/wind": np.array([41.5])})
    ours, theirs = pty.openpty()
    command = [os.environ.get("NDLAKE_BIN", "ndlake"), "sql", path]
    prompt = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env={**os.environ, "HOME": str(tmp_path), "TERM": "xterm"}
    )

    def wait_for(*texts):
        seen = b""
        for text in texts:
            while text not in seen:
                assert select.select([ours], [], [], 60)[0], seen
                seen += os.read(ours, 4096)
            seen = seen.split(text, 1)[1]

    wait_for(b"ndlake> ")
    os.write(ours, b"SELECT value + 1 FROM era/w\t;\r")
    wait_for(b"42.5", b"ndlake> ")
    os.write(ours, b"\x04")
    assert prompt.wait(60) == 0 and '"era/wind"' in (tmp_path / ".ndlake_history").read_text()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions(shell):
    assert "rechunk" in run("completions", shell).stdout


def test_the_demo(path):
    assert "read 1 of 8 chunks" in run("demo", path).stdout and report("verify", path)["versions"] == 20
