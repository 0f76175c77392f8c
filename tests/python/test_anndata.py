"""AnnData's cells and genes are dimensions like any other, beside anndata's own results."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from conftest import run

import ndlake

pytestmark = pytest.mark.filterwarnings("ignore")


def sample(number, kinds):
    random = np.random.default_rng(number)
    count = len(kinds)
    cells = pd.DataFrame({"kind": pd.Categorical(kinds)}, [f"cell{number}-{row}" for row in range(count)])
    genes = pd.DataFrame({"family": pd.Categorical(list("xyyx"))}, pd.Index(list("abcd"), name="symbol"))
    data = anndata.AnnData(scipy.sparse.random(count, 4, 0.6, "csr", "f4", rng=random), cells, genes)
    data.raw = data.copy()
    data = data[:, :3].copy()
    data.layers["dense"] = random.random((count, 3))
    data.obsm["X_pca"] = random.random((count, 3))
    data.obsm["X_umap"] = random.random((count, 2))
    data.obsp["distances"] = scipy.sparse.random(count, count, 0.5, "csr", rng=random)
    return data


def saved(*samples):
    for number, data in enumerate(samples):
        data.write_h5ad(f"{number}.h5ad")
    return [f"{number}.h5ad" for number in range(len(samples))]


def assert_holds(path, data):
    lake = ndlake.open(path)
    matrices = {
        "X": data.X.toarray(),
        "raw/X": data.raw.X.toarray(),
        "layers/dense": data.layers["dense"],
        "obsm/X_pca": data.obsm["X_pca"],
        "obsp/distances": data.obsp["distances"].toarray(),
    }
    for name, matrix in matrices.items():
        np.testing.assert_array_equal(lake[name][...], matrix, name)
    assert lake["obs/kind/categories"][...][lake["obs/kind/codes"][...]].tolist() == data.obs.kind.tolist()
    labels = lake.sql("SELECT obs, var FROM dataset('layers') ORDER BY dense").to_pandas()
    assert list(labels.itertuples(index=False)) == list(data.to_df("dense").stack().sort_values().index)


@pytest.mark.parametrize("dim", ["obs", "0"])
def test_samples_are_appended_by_their_genes_and_categories(dim, path):
    samples = [sample(0, list("BTT")), sample(1, ["NK", "T"]), sample(2, [f"kind{row}" for row in range(130)])]
    run("import", path, *saved(samples[0], samples[1][:, ::-1].copy(), samples[2]), "--append", dim)
    assert_holds(path, anndata.concat(samples, pairwise=True))


def test_what_both_samples_have_beside_their_cells_stays(path):
    samples = [sample(0, list("BT")), sample(1, list("TT"))]
    for number, data in enumerate(samples):
        data.varp["similar"] = scipy.sparse.csr_matrix(np.triu(np.arange(9).reshape(3, 3)))
        data.uns["sample"] = number
    files = saved(samples[0], samples[1][:, ::-1].copy())
    assert "uns/sample" in run("import", path, *files, "--append", "obs").stderr
    assert_holds(path, anndata.concat(samples, pairwise=True))
    samples[1].varp["similar"] *= 2
    assert "varp/similar" in run("import", path, *saved(samples[1]), "--append", "obs", status=1).stderr


def test_other_genes_are_refused(path):
    other = sample(1, list("BT"))
    other.var_names = pd.Index(list("abz"), name="symbol")
    assert "var/symbol" in run("import", path, *saved(sample(0, list("BT")), other), "--append", "obs", status=1).stderr


def test_ordered_categories_keep_their_order(path):
    samples = [sample(number, kinds) for number, kinds in enumerate([list("BC"), list("CD"), list("AB")])]
    for data in samples:
        data.obs["kind"] = data.obs.kind.cat.as_ordered()
    files = saved(*samples)
    run("import", path, *files[:2], "--append", "obs")
    assert "ordered" in run("import", path, files[2], "--append", "obs", status=1).stderr


def test_cells_and_genes_are_dropped_from_every_matrix(path):
    data = sample(0, list("ABABA"))
    run("import", path, *saved(data))
    run("drop", path, "/", "obs", "--labels", "cell0-1,cell0-3")
    run("drop", path, "/", "var", "--steps", "0")
    assert_holds(path, data[[0, 2, 4], 1:].copy())
    assert "out of step" in run("drop", path, "obsm", "obs", "--steps", "0", status=1).stderr
    assert "out of step" in run("drop", path, "obs", "obs", "--steps", "0", status=1).stderr


def test_it_opens_in_xarray_and_exports_to_netcdf(path):
    data = sample(0, list("ABABA"))
    run("import", path, *saved(data))
    run("export", path, "-o", "out.nc")
    for tree in (xr.open_datatree(path, engine="ndlake"), xr.open_datatree("out.nc")):
        np.testing.assert_array_equal(tree["obsm/X_umap"], data.obsm["X_umap"])
        np.testing.assert_array_equal(tree["raw/X"], data.raw.X.toarray())
