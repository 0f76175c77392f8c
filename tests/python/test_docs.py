"""The examples in the docs and in examples/ run as printed."""

import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from conftest import ROOT, need, report
from doc_examples import check_page, examples

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
#: The pages whose examples need something, and are run by other tests.
ELSEWHERE = {"tutorial.md", "spark.md", "spark-sql.md", "CHANGELOG.md", "CONTRIBUTING.md"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in ELSEWHERE and examples(page)], ids=lambda page: page.name
)
def test_examples_print_what_the_page_shows(page, path):
    check_page(page)


def test_a_wrong_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    for output in ["", "\n```text\n3\n```\n", "\n```text\n...\n```\n"]:
        page.write_text(f"```python\nprint(1 + 1)\n```\n{output}")
        with pytest.raises(AssertionError):
            check_page(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted((ROOT / "format-spec").glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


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
    quick_start = next(example.code for example in examples(ROOT / "README.md") if example.language == "python")
    subprocess.run(["env/bin/python", "-c", quick_start], check=True)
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
