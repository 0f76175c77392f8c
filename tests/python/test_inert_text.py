"""Users' text does nothing in a spreadsheet or on a terminal, and survives the way there and back."""

import contextlib
import csv
import json
import os
import pty
import re
import select

import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import run, same
from harness import NDLAKE, PATIENCE, started

import ndlake

CELLS = np.arange(-4.0, 4).reshape(2, 2, 2) + 0.5
FORMULAS = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", '=HYPERLINK("a","b")', "-"]
HARMLESS = ["a=1", "plain", "-5", "-1.5e3", "+7", "two\nlines"]

# Clears the screen, sets a colour with an 8-bit control, and turns the text around in two ways.
ACTIVE = "mark\x1b[2J\x9b31m\u202eup\u2067set"
TURNED = "mark\u202eup\u2067set"
RAW = re.compile("[\x1b\x80-\x9f\u202a-\u202e\u2066-\u2069]")


def rows(file):
    with open(file, newline="") as text:
        return list(csv.reader(text, delimiter="\t" if file.endswith(".tsv") else ","))


def write(path, dims, **storing):
    with ndlake.open(path).commit() as tx:
        tx.write("x", CELLS, dims=dims, **storing)


@pytest.mark.parametrize("file", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("command", [("export",), ("slice", "x")], ids=["export", "slice"])
def test_a_header_of_cells_holds_no_formula(command, file, path):
    for dims in (FORMULAS[:3], [FORMULAS[3], *FORMULAS[6:]], ["=a,b", '+"', "@;"]):
        write(path, dims)
        run(command[0], path, *command[1:], "-o", file)
        header, *cells = rows(file)
        assert header == [*(f"'{dim}" for dim in dims), "value"]
        assert [float(row[-1]) for row in cells] == CELLS.ravel().tolist()


@pytest.mark.parametrize("kind", ["Utf8", "LargeUtf8", "Utf8View", "Dictionary(Int32, Utf8)"])
def test_text_in_a_result_holds_no_formula(kind, path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx["x"] = CELLS
    texts = ", ".join(f"({index}, '{text}')" for index, text in enumerate(FORMULAS + HARMLESS))
    query = (
        f"""SELECT arrow_cast(text, '{kind}') AS "=name" FROM (VALUES {texts}) t(position, text) ORDER BY position"""
    )
    run("sql", path, query, "-o", "out.csv")
    with (
        open("printed.csv", "w") as printed,
        started(NDLAKE, "sql", path, query, "--format", "csv", stdout=printed) as p,
    ):
        assert p.wait(PATIENCE) == 0
    expected = ["'=name", *(f"'{text}" for text in FORMULAS), *HARMLESS]
    assert rows("out.csv") == rows("printed.csv") == [[text] for text in expected]
    assert lake.sql(query)["=name"].to_pylist() == FORMULAS + HARMLESS, "other outputs keep the text as it is"


def test_a_message_and_an_author_hold_no_formula(path):
    ndlake.open(path, author="@me").save({"-x": 1}, message="=2*3")
    run("sql", path, "SELECT author, message, name FROM ndlake.versions, ndlake.tensors", "-o", "out.csv")
    assert rows("out.csv") == [["author", "message", "name"], ["'@me", "'=2*3", "'-x"]]


def test_numbers_stay_numbers(path):
    numbers = [-1.5, -1e-300, -np.inf, -0.0]
    ndlake.open(path).save({"x": np.array([numbers]), "whole": np.array([[-3, -(2**63)]])})
    for name, parse, expected in (("x", float, numbers), ("whole", int, [-3, -(2**63)])):
        run("export", path, name, "-o", "matrix.tsv")
        run("sql", path, f"SELECT value FROM {name} ORDER BY d1", "-o", "column.csv")
        assert [parse(field) for field in rows("matrix.tsv")[0]] == expected
        assert [parse(field) for [field] in rows("column.csv")[1:]] == expected


@pytest.mark.parametrize("file", ["x.csv", "x.tsv", "x.parquet"])
@pytest.mark.parametrize(
    "dims",
    [
        ["=1+1", "@x", "-y"],
        ["#run", "y", "x"],
        ["%run", "y", "x"],
        ["0", "1", "2"],
        ["t", "-1", "1e3"],
        ["value", "y", "x"],
        ["t", "Value", "value"],
        ["a,b", "c;d", "e f"],
        ['"q"', "it's", "y"],
        ["'=1", "'plain", "''@"],
    ],
    ids=" ".join,
)
def test_an_export_reads_back_whatever_its_dimensions_are_called(dims, file, path):
    write(path, dims)
    run("export", path, "-o", file)
    with ndlake.open("copy").commit() as tx:
        tx.import_files(file)
    copy = ndlake.open("copy")["x"]
    assert same(copy[...], CELLS) and list(copy.dims) == dims


@pytest.mark.parametrize("layout", ["ftsf", "csf"])
def test_others_can_read_parquet_with_a_dimension_called_value(layout, path):
    write(path, ["t", "value", "x"], layout=layout)
    run("slice", path, "x", "-o", "x.parquet")
    *axes, values = (column.to_numpy() for column in pq.read_table("x.parquet").columns)
    assert len(values) == CELLS.size and np.array_equal(CELLS[tuple(axes)], values)


@pytest.fixture
def marked(path):
    """A lake with active text wherever users can put some. Names may hold no control characters."""
    lake = ndlake.open(path, author=ACTIVE)
    with lake.commit(ACTIVE) as tx:
        tx.write("x", CELLS, dims=[TURNED, "y", "z"], attrs={ACTIVE: ACTIVE, "units": ACTIVE})
        tx.set_group_attrs("", {"title": ACTIVE})
    lake.create_tag("mark\u202etag")
    lake.create_branch("mark\u202ebranch")
    with lake.commit(ACTIVE) as tx:
        tx["x"].set_attrs({ACTIVE: [ACTIVE]})
        tx["mark\u202ename"] = np.ones(1)
    return path


def on_a_terminal(*arguments):
    """The status, and all that the command shows. A dumb terminal gets no progress bar or colours."""
    ours, theirs = pty.openpty()
    shown, environment = b"", {**os.environ, "TERM": "dumb"}
    with started(NDLAKE, *arguments, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        # Linux reports the end of the output as an error.
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while select.select([screen], [], [], PATIENCE)[0] and (piece := screen.read(4096)):
                shown += piece
        return process.wait(PATIENCE), shown.decode()


QUERIES = [
    "SELECT author, message FROM ndlake.versions",
    "SELECT * FROM ndlake.tensors",
    "SELECT * FROM x",
    "SELECT [message] AS list, named_struct('text', message) AS record FROM ndlake.versions",
    "EXPLAIN SELECT * FROM x",
]


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_no_result_acts_on_a_terminal(form, marked):
    for query in QUERIES:
        status, shown = on_a_terminal("sql", marked, query, "--format", form)
        assert status == 0 and "mark" in shown and not RAW.search(shown), (query, shown)


@pytest.mark.parametrize("flags", [(), ("--json",)], ids=["text", "json"])
def test_no_command_acts_on_a_terminal(flags, marked):
    np.save("a.npy", CELLS)
    for command, *arguments in [
        ("log",),
        ("ls",),
        ("info",),
        ("info", "x"),
        ("diff", 1, 2),
        ("tag",),
        ("branch",),
        ("export", "-o", "all.npz"),
        ("write", "y", "a.npy", "-m", ACTIVE),
        ("merge", "mark\u202ebranch"),
        ("restore", "--version", "mark\u202etag", "-m", ACTIVE),
        ("tag", "mark\u202eother"),
        ("verify",),
    ]:
        status, shown = on_a_terminal(command, marked, *arguments, *flags)
        assert status == 0 and not RAW.search(shown), (command, shown)


def test_no_error_acts_on_a_terminal(marked):
    for query in ("SELECT CAST(message AS INT) FROM ndlake.versions", "SELECT nothing FROM x"):
        status, shown = on_a_terminal("sql", marked, query)
        assert status == 1 and "mark" in shown and not RAW.search(shown), shown


def test_json_escapes_active_text_and_keeps_it(marked):
    def parsed(*arguments):
        text = run(arguments[0], marked, *arguments[1:], "--json").stdout
        assert not RAW.search(text), arguments
        return json.loads(text)

    assert [(version["author"], version["message"]) for version in parsed("log")] == [(ACTIVE, ACTIVE)] * 2
    assert parsed("info", "x")["attributes"] == {ACTIVE: [ACTIVE]}
    assert [tensor["name"] for tensor in parsed("ls")] == ["mark\u202ename", "x"]
    assert parsed("sql", QUERIES[0]) == [{"author": ACTIVE, "message": ACTIVE}] * 2
    assert list(parsed("sql", QUERIES[2])[0]) == [TURNED, "y", "z", "value"]
    assert parsed("sql", QUERIES[3]) == [{"list": [ACTIVE], "record": {"text": ACTIVE}}] * 2
