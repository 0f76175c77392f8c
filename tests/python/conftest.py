"""Fixtures for the end-to-end tests, which use the installed package and its command line."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"
sys.path.insert(0, str(ROOT / "format-spec"))

# A shell starts background jobs with Ctrl-C ignored, and the tests of interrupts would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="ndlake-test",
    AWS_SECRET_ACCESS_KEY="ndlake-test-secret",
    AWS_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=os.environ.get("NDLAKE_TEST_S3", "http://127.0.0.1:9"),
)


def need(present, what):
    """A test may go without something on a user's machine, but never under CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def run(*arguments, status=0, **options):
    command = [os.environ.get("NDLAKE_BIN", "ndlake"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stderr
    return result


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def stats(*arguments):
    return json.loads(run(*arguments, "--stats").stderr.splitlines()[-1])


def files(folder):
    return {path: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}


def same(a, b):
    """Equal in dtype, shape and bits."""
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.fixture
def same_examples(monkeypatch):
    """Hypothesis also draws the literals of imported project files, so a seed alone does not decide its examples."""
    from hypothesis.internal.conjecture import providers

    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


@pytest.fixture
def data():
    need(DATA.is_dir(), "the public files in ../shared/data")
    return DATA


@pytest.fixture
def s3():
    need("NDLAKE_TEST_S3" in os.environ, "an S3 server at NDLAKE_TEST_S3")
    return f"s3://ndlake-test/{uuid.uuid4().hex}"


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A lake on disk. The test runs in the folder around it."""
    monkeypatch.chdir(tmp_path)
    return str(tmp_path / "lake")


@pytest.fixture(params=["disk", "s3"])
def location(request, path):
    return path if request.param == "disk" else request.getfixturevalue("s3")
