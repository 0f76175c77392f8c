"""The public Rust API is what docs/rust.md names."""

import re

import pytest
from conftest import ROOT
from rust_source import without_comments

CRATES = {
    "ndlake-core": "core",
    "ndlake-dataset": "dataset",
    "ndlake-formats": "formats",
    "ndlake-datafusion": "datafusion-provider",
}


def exported(folder):
    """The names at the root of a crate. What its module `internal` holds is indented, and so not found."""
    source = without_comments(ROOT / folder / "src/lib.rs")
    assert set(re.findall(r"^pub (?!use )(.*?) *[{;(]", source, re.M)) <= {"mod internal"}
    return {name for used in re.findall(r"^pub use ([^;]*;)", source, re.M) for name in re.findall(r"(\w+)[,};]", used)}


def documented(crate):
    section = (ROOT / "docs/rust.md").read_text().split(f"\n## {crate}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\|[^|]*\|(.*)\|$", section, re.M)
    return {name for row in rows for name in re.findall(r"`(\w+)`", row)}


@pytest.mark.parametrize("crate", CRATES)
def test_a_crate_exports_just_what_its_table_names(crate):
    assert exported(CRATES[crate]) == documented(crate)
