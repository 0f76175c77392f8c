"""Every Python call and command-line flag of a release keeps working. Later releases may only add to them."""

import functools
import importlib.util
import inspect
import re
import typing
from datetime import timedelta

import numpy as np
import pytest
from conftest import ROOT, need, run

import ndlake

LINES = (ROOT / "tests/frozen/v1-interface.txt").read_text().splitlines()
NAMES = [line for line in LINES if line.startswith("ndlake.")]
PROGRAM, *COMMANDS = [line.split()[2:] for line in LINES if line.startswith("$ ")]
GLOBAL_FLAGS = [flag for flag in PROGRAM if flag != "-V,--version"]


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """An object of each class, since some attributes exist only on objects."""
    lake = ndlake.open(tmp_path_factory.mktemp("released") / "lake")
    with lake.commit() as tx:
        tx.create("a", (2,), np.float32)
    with lake.commit() as tx:
        objects = [lake, lake.head(), lake.head().version, lake["a"], tx, tx["a"], ndlake.xarray.Backend()]
        yield {type(each): each for each in objects}


def check_parameters(function, text):
    scope = {"timedelta": timedelta}
    exec(f"def released{text}: pass", scope)
    released, now = inspect.signature(scope["released"]).parameters, inspect.signature(function).parameters
    for position, (name, old) in enumerate(released.items()):
        assert name in now
        new = now[name]
        assert new.kind == old.kind, name
        assert old.default is old.empty or repr(new.default) == repr(old.default), name
        if old.kind == old.VAR_KEYWORD:
            (options,) = typing.get_args(new.annotation)
            assert set(old.annotation.split()) <= {*options.__annotations__, *now}
        elif old.kind != old.KEYWORD_ONLY:
            assert list(now).index(name) == position, name
    for name, new in now.items():
        is_optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert name in released or is_optional, f"{name} is new and required"


@pytest.mark.parametrize("line", NAMES, ids=lambda line: re.match(r"[\w.]+", line)[0])
def test_python_name(line, instances):
    name, parameters, bases = re.fullmatch(r"ndlake\.([\w.]+)(\(.*\))?(?: < (.*))?", line).groups("")
    need(not name.startswith("spark.") or importlib.util.find_spec("pyspark"), "pyspark")
    *owners, last = name.split(".")
    owner = functools.reduce(getattr, owners, ndlake)
    found = getattr(instances.get(owner, owner), last)
    if parameters:
        check_parameters(found, parameters)
    if bases:
        assert set(bases.split()) <= {base.__name__ for base in found.__mro__}


def offered(*command):
    """The positionals and the flags in a command's help, written as in the frozen file."""
    text, flags = run(*command, "--help").stdout, set()
    for short, long, value in re.findall(r"^  (?:(-\w), |    )(--[\w-]+)( <|\[=)?", text, re.MULTILINE):
        flag = long + {"": "", " <": "=", "[=": "[=]"}[value]
        flags |= {flag, f"{short},{flag}"}
    return re.findall(r"^  ([<\[][A-Z_]+[>\]](?:\.\.\.)?)", text, re.MULTILINE), flags


def test_program_flags():
    assert set(PROGRAM) <= offered()[1]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_command(words):
    command, *arguments = words
    positionals, flags = offered(command)
    released = [word for word in arguments if not word.startswith("-")]
    assert {*arguments, *GLOBAL_FLAGS} - {*released} <= flags
    assert len(positionals) >= len(released)
    for old, new in zip(released, positionals, strict=False):
        optional = old.replace("<", "[").replace(">", "]")
        assert new in (old, optional, f"{old}...", f"{optional}...")
    assert all(new.startswith("[") for new in positionals[len(released) :]), "a new positional is required"
