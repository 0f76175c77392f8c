"""The examples in the docs and in examples/ run as printed."""

import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from conftest import ROOT, need, report, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|sql|python)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, path):
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "sql":
            assert (
                run("sql", path, input=code).stdout.count("+\n+")
                == len(re.findall(r"^(?!CREATE|DROP).*;$", code, re.M)) - 1
            )
        else:
            subprocess.run(["bash", "-euc", code], check=True)
    assert os.path.isdir(path)


def test_every_function_has_an_example():
    examples = "".join(code for language, code in blocks(ROOT / "docs/sql.md") if language == "sql")
    functions = re.findall(
        r'"(\w+)"', re.search(r"NAMES[^=]*=[^;]*", (ROOT / "datafusion-provider/src/functions/call.rs").read_text())[0]
    )
    assert len(functions) > 5 and [name for name in [*functions, "attribute"] if f"{name}(" not in examples] == []


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda example: example.name)
def test_the_example_programs_run(example, path):
    said = subprocess.check_output([sys.executable, example, path], text=True)
    assert example.stem != "weather" or float(re.search(r"take (\S+) times the space", said)[1]) <= 1.15
    assert report("verify", path)["versions"] > 1


def test_the_wheel_runs_the_quick_start_in_a_new_environment(path):
    need("NDLAKE_WHEEL" in os.environ, "a built wheel at NDLAKE_WHEEL, with those of its dependencies beside it")
    wheel = os.environ["NDLAKE_WHEEL"]
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    offline = ["--isolated", "--no-index", "--find-links", os.path.dirname(os.path.abspath(wheel))]
    subprocess.run(["env/bin/pip", "install", "-q", *offline, wheel], check=True)
    subprocess.run(["env/bin/python", "-c", blocks(ROOT / "README.md")[0][1]], check=True)
    assert "temps" in subprocess.check_output(["env/bin/ndlake", "ls", "lake"], text=True)


def test_the_source_package_loses_no_script(tmp_path, monkeypatch):
    monkeypatch.setenv("CARGO_NET_OFFLINE", "true")
    need(shutil.which("maturin") and shutil.which("cargo"), "maturin and cargo")
    need(subprocess.run(["cargo", "fetch", "--locked"], cwd=ROOT).returncode == 0, "the crates of `cargo fetch`")
    subprocess.run(["maturin", "sdist", "--out", tmp_path], cwd=ROOT, check=True)
    (package,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(package) as archive:
        modes = {member.name.partition("/")[2]: member.mode for member in archive if member.isfile()}
    assert "Cargo.lock" in modes
    assert [name for name, mode in modes.items() if os.access(ROOT / name, os.X_OK) and not mode & 0o100] == []
