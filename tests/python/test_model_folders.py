"""Model folders as Transformers, PEFT, Diffusers and Sentence Transformers save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import run
from safetensors import safe_open
from safetensors.numpy import save_file

import ndlake

INDEX = "model.safetensors.index.json"


def index(**shards):
    return json.dumps({"weight_map": shards})


def make(files):
    """A text is a file's content, and a list has the names of its weights."""
    for number, (name, content) in enumerate(files.items()):
        Path("model", name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            Path("model", name).write_text(content)
        else:
            save_file({key: np.full(2, number, "f4") for key in content}, f"model/{name}", {"file": name.split("-")[0]})


def contents(folder):
    def read(file):
        if file.suffix != ".safetensors":
            return file.read_text()
        with safe_open(file, "np") as weights:
            return weights.metadata(), {key: weights.get_tensor(key).tolist() for key in weights.keys()}

    return {str(file.relative_to(folder)): read(file) for file in Path(folder).rglob("*") if file.is_file()}


FOLDERS = {
    "embedding": {"model.safetensors": ["weight"], "config.json": "{}", "2_Dense/model.safetensors": ["weight"]},
    "adapter": {"adapter_model.safetensors": ["lora_A"], "adapter_config.json": "{}"},
    "code": {"model.safetensors": ["w"], "__init__.py": "pass", "top 5%.md": "text"},
    "weights alone": {"consolidated.safetensors": ["w"]},
    "pipeline": {
        "model_index.json": "{}",
        "vae/diffusion_pytorch_model.safetensors": ["w"],
        f"text/encoder/{INDEX}": index(a="model-1.safetensors", b="model-2.safetensors"),
        "text/encoder/model-1.safetensors": ["a"],
        "text/encoder/model-2.safetensors": ["b"],
    },
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_comes_back_whole(kind, path):
    make(FOLDERS[kind])
    run("import", path, "model", "--prefix", "m", "--strict")
    run("export", path, "m", "-o", "back")
    assert contents("back") == contents("model")


def test_one_file_wins_over_the_index_of_an_earlier_save(path):
    make({INDEX: index(w="model-1.safetensors"), "model.safetensors": ["w"]})
    run("import", path, "model", "--strict")
    assert {name: cells.tolist() for name, cells in ndlake.open(path).load().items()} == {"w": [1, 1]}


@pytest.mark.parametrize("name", ["2_Dense/pytorch_model.bin", "optimizer.pt", "model.fp16.safetensors"])
def test_what_is_left_out_is_named(name, path):
    make({"model.safetensors": ["w"], "pytorch_model.bin": "the same weights", name: "others"})
    assert name in run("import", path, "model", "--strict", status=1).stderr
    assert run("import", path, "model").stderr.count("skipped") == 1


def test_the_files_of_a_model_that_is_imported_beside_others_are_named(path):
    make(FOLDERS["adapter"])
    np.save("head.npy", np.ones(2))
    assert "adapter_config.json" in run("import", path, "model", "head.npy", "--strict", status=1).stderr
