"""The tutorial runs as printed, on the public file that it tells the reader to download."""

import os
import shutil
from pathlib import Path

from conftest import ROOT, need
from doc_examples import check_page

TUTORIAL = ROOT / "docs" / "tutorial.md"
IN_PACKAGE = "usr/share/ncarg/data/nug/tas_rectilinear_grid_2D.nc"


def test_the_tutorial_prints_what_it_shows(path):
    assert f"{IN_PACKAGE} tas.nc" in TUTORIAL.read_text()
    file = Path(os.environ.get("NDLAKE_TEST_DEBIAN", os.devnull)) / IN_PACKAGE
    need(file.is_file(), "the unpacked packages at NDLAKE_TEST_DEBIAN")
    shutil.copyfile(file, "tas.nc")
    check_page(TUTORIAL)
