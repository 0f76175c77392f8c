"""Files that other projects published, against what their own readers make of them."""

import hashlib
import json
import os
from itertools import groupby

import h5py
import numpy as np
import pytest
import xarray as xr
from conftest import DATA, files, need, run, stats

import ndlake

LINES = (
    [json.loads(line) for line in (DATA / "expected.jsonl").read_text().splitlines()]
    if DATA.is_dir()
    else [{"file": ""}]
)
FILES = {file: list(lines) for file, lines in groupby(LINES, lambda line: line["file"])}


def sha256(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def text_of(file, name):
    """As the format's own library reads it."""
    if file.suffix == ".h5":
        with h5py.File(file) as opened:
            return opened[name][...].tolist()
    with xr.open_dataset(file, decode_cf=False) as opened:
        cells = opened[name].values
        return (cells.view(f"S{cells.shape[-1]}")[..., 0] if cells.ndim > 1 else cells).tolist()


@pytest.mark.parametrize("file", FILES)
def test_expected_values(file, data, path):
    lines = FILES[file]
    if file.endswith(("structured.npy", "unicode/ok.npy")):
        run("import", path, data / file)
        cells, found = np.load(data / file), ndlake.open(path).load()
        expected = [cells[name] for name in cells.dtype.names] if cells.dtype.names else [cells]
        assert [each.tolist() for each in found.values()] == [each.tolist() for each in expected]
        return
    if not any("shape" in line for line in lines):
        error = run("import", path, data / file, status=1).stderr
        assert any(cause in error for cause in ("unsupported dtype", "pickled", "3-dimensional", "Unicode lacks"))
        assert not os.path.exists(path)
        return
    for layout in ["bsgs", "csf"] if "nnz" in lines[0] else ["auto"]:
        warnings = run("import", path, data / file, "--layout", layout).stderr
        lake = ndlake.open(path)
        for line in lines:
            if "unsupported_dtype" in line:
                assert lake[line["tensor"]][...].tolist() == text_of(data / file, line["tensor"])
                continue
            if (line["tensor"] or "").startswith("matrix/"):
                matrix = lake["matrix"].sparse().tocsc()
                part = np.array(getattr(matrix, line["tensor"].removeprefix("matrix/")), line["dtype"])
                with h5py.File(data / file) as opened:
                    columns = (opened[f"matrix/{name}"][...] for name in ("data", "indices", "indptr"))
                    assert (type(matrix)(tuple(columns), matrix.shape) != matrix).nnz == 0
                assert list(part.shape) == line["shape"]
                continue
            tensor = lake[line["tensor"] or lake.keys()[0]]
            assert (list(tensor.shape), tensor.dtype.name) == (line["shape"], line["dtype"])
            assert list(tensor.dims) == line.get("dims", list(tensor.dims))
            if "nnz" in line:
                coords, values = tensor.cells()
                order = np.lexsort(coords.T[::-1])
                assert (tensor.layout, len(values)) == (layout, line["nnz"])
                assert (sha256(coords[order]), sha256(values[order])) == (line["coords_sha256"], line["values_sha256"])
                assert bool(line["duplicates"]) == ("repeated a coordinate" in warnings)
            else:
                assert sha256(tensor[...]) == line["sha256"]
        # The four vectors of a 10x matrix are one tensor.
        assert len(lake.keys()) == len(lines) - 3 * ("matrix" in lake and len(lines) > 1)


def test_a_knowledge_graph_is_no_larger_than_parquet_and_slices_on_any_axis(data, path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    triples = np.loadtxt(data / "tns/kg/FB15k-237.tns", np.int64)[:, :3] - 1
    triples = triples[np.lexsort(triples.T[::-1])]
    table = pa.table({"h": triples[:, 0], "r": triples[:, 1], "t": triples[:, 2], "value": np.ones(len(triples))})
    pq.write_table(table, "plain.parquet", compression="zstd")
    pq.write_table(
        table,
        "delta.parquet",
        compression="zstd",
        use_dictionary=["value"],
        column_encoding=dict.fromkeys("hrt", "DELTA_BINARY_PACKED"),
    )
    run("write", path, "kg", data / "tns/kg/FB15k-237.tns")
    assert sum(files(path).values()) <= min(os.path.getsize(name) for name in ("plain.parquet", "delta.parquet"))
    for axis, index in enumerate(triples[1000]):
        coords, _ = ndlake.open(path)["kg"].cells((slice(None),) * axis + (index,))
        assert sorted(coords.tolist()) == np.delete(triples[triples[:, axis] == index], axis, 1).tolist()


@pytest.mark.filterwarnings("ignore:.*non-conforming")
def test_a_mean_through_dataset_equals_xarray(data, path):
    run("import", path, data / "netcdf/xarray/eraint_uvz.nc", "--prefix", "era")
    expected = (
        xr.open_dataset(data / "netcdf/xarray/eraint_uvz.nc").u.sel(level=500, latitude=slice(60, 30)).mean().item()
    )
    found = ndlake.open(path).sql("SELECT avg(u) FROM dataset('era') WHERE level = 500 AND latitude BETWEEN 30 AND 60")
    assert found[0][0].as_py() == pytest.approx(expected, rel=1e-12)


def test_a_model_and_its_fine_tune(path):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    need(os.environ.get("CI") or os.environ.get("NDLAKE_TEST_MODELS"), "NDLAKE_TEST_MODELS=1, to download 540 MB")
    names = ["distilbert/distilbert-base-uncased", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    models, stored = [hf_hub_download(name, "model.safetensors") for name in names], 0
    for model, share in zip(models, (0.85, 0.60), strict=True):
        run("import", path, model, "--replace")
        assert sum(files(path).values()) - stored <= share * os.path.getsize(model)
        stored = sum(files(path).values())
    for version, model in enumerate(models, 1):
        run("export", path, "-o", "out.safetensors", "--version", version)
        found, expected = load_file("out.safetensors"), load_file(model)
        assert found.keys() == expected.keys() and all(
            found[name].tobytes() == expected[name].tobytes() for name in found
        )
    name = "distilbert.embeddings.word_embeddings.weight"
    assert stats("slice", path, name, "7000", "--version", 1)["chunks_read"] == 1
    assert stats("sql", path, f'SELECT * FROM "{name}" VERSION AS OF 1 WHERE d0 = 7000')["chunks_read"] == 1
