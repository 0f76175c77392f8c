"""Tensors stored like others, tied weights, and followers."""

import json
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from conftest import files, run, same

import ndlake


def model(seed=0):
    random = np.random.default_rng(seed)
    return {
        name: random.normal(0, 0.02, shape).astype("f4") for name, shape in {"a": (700, 500), "b": (90_000,)}.items()
    }


def tuned(base, seed):
    random = np.random.default_rng(seed)
    return {name: np.where(random.random(own.shape) < 0.01, own + np.float32(1e-3), own) for name, own in base.items()}


def size(lake):
    lake.compact()
    lake.vacuum(grace=0)
    return lake.usage()["data_bytes"]


def test_fine_tunes_keep_their_saving_through_maintenance(path):
    lake, base = ndlake.open(path), model()
    lake.save(base, group="base")
    alone, tunes = lake.usage()["data_bytes"], {f"tune{seed}": tuned(base, seed) for seed in range(4)}
    for group, state in tunes.items():
        lake.save(state, group=group, like="base")
    written, foreseen = lake.usage()["data_bytes"], lake.compact(dry_run=True)["bytes_added"]
    assert foreseen == pytest.approx(size(lake), rel=0.02)
    assert written < 1.1 * alone and size(lake) <= 1.02 * written and lake.compact()["chunks_recoded"] == 0
    changed = {change["name"]: change["cells_changed"] for change in lake.diff("base", "tune1")}
    assert changed == {f"tune1/{name}": (tunes["tune1"][name] != own).sum() for name, own in base.items()}
    with lake.commit() as tx:
        del tx["base/a"], tx["base/b"]
    lake.expire(keep_last=1)
    assert size(lake) < 1.15 * alone and lake.verify()["damage"] == []
    reader = ndlake.open(path)
    assert all(same(reader[f"{group}/{name}"][...], own) for group in tunes for name, own in tunes[group].items())
    assert reader.stats()["max_chain"] == 1


@pytest.mark.parametrize(("like", "group"), [("first", "m"), (1, "m"), ("1:m", "other")])
def test_like_takes_a_version(path, like, group):
    lake = ndlake.open(path)
    lake.save(model(), group="m")
    lake.create_tag("first")
    lake.save(model(1), group="m")
    assert lake.save(state := tuned(model(), 0) | {"new": np.ones(3)}, group=group, like=like).bytes_added < 60_000
    assert all(same(own, state[name]) for name, own in lake.load(group).items())
    with pytest.raises(ndlake.NotFoundError, match="nowhere"):
        lake.save(state, like="nowhere")


def test_nothing_but_the_cells_is_taken_from_a_namesake(path):
    lake, cells = ndlake.open(path), model()["a"]
    with lake.commit() as tx:
        tx.write("base/a", cells, tolerance=0.01, attrs={"scale_factor": 2})
    np.savez("in.npz", a=cells)
    run("import", path, "in.npz", "--prefix", "exact", "--like", "base")
    lake.refresh()
    assert same(lake["exact/a"][...], cells) and (lake["exact/a"].attrs, lake["exact/a"].tolerance) == ({}, None)


@pytest.mark.parametrize("shards", [["model"] * 2, ["model-1-of-2", "model-2-of-2"]])
def test_a_model_folder_comes_back_whole(path, shards):
    Path("in/pooling").mkdir(parents=True)
    places = {name: f"{shard}.safetensors" for name, shard in zip(model(), shards, strict=True)}
    for file in places.values():
        own = {name: cells for name, cells in model().items() if places[name] == file}
        safetensors.numpy.save_file(own, f"in/{file}", {"format": "pt"})
    texts = {"config.json": '{"a":  1}', "vocab.txt": "ü\r\n", "pooling/config.json": "{}", "added.txt": ""}
    index = {"model.safetensors.index.json": json.dumps({"weight_map": places})} if shards[0] != "model" else {}
    for name, text in (texts | index).items():
        Path("in", name).write_bytes(text.encode())
    run("import", path, "in", "--prefix", "m")
    run("export", path, "m", "-o", "out")
    contents = [{str(file.relative_to(own)): file.read_bytes() for file in files(own)} for own in ("in", "out")]
    assert contents[0] == contents[1] and list(ndlake.open(path).load("m")) == ["a", "b"]
    ndlake.open(path).save({"head": np.ones(2)}, group="m")
    run("export", path, "m", "-o", "more")
    run("import", "again", "more")
    assert list(ndlake.open("again").load()) == ["a", "b", "head"]


@pytest.mark.parametrize("wait", [True, False])
def test_tied_weights_are_stored_once(path, wait):
    lake = ndlake.open(path)
    for cells in (model()["a"], model(1)["a"]):
        saved = lake.save({"embedding": cells, "head": cells[...]}, wait=wait)
        assert (saved if wait else saved.result()).bytes_added < cells.nbytes and same(lake["head"][...], cells)


@pytest.mark.parametrize("own", ["embedding", "head"])
def test_tied_weights_keep_their_own_codecs(path, own):
    lake = ndlake.open(path)
    state = dict.fromkeys(["embedding", "head"], model()["b"])
    with lake.commit() as tx:
        for name, cells in state.items():
            tx.write(name, cells, codec="raw" if name == own else "auto", chunks=cells.shape)
    lake.save(state)
    assert [name for name in lake if lake[name].codec == "raw"] == [own]


def test_a_follower_fetches_only_deltas(location):
    master, random, trainer = model(), np.random.default_rng(1), ndlake.open(location)

    def step():
        for own in master.values():
            own += 1e-6 * np.sign(random.normal(size=own.shape))
        return trainer.save({name: own.astype(ml_dtypes.bfloat16) for name, own in master.items()}, group="m")

    version, follower = step(), ndlake.open(location)
    held = follower.load("m")
    held["a"] = np.asfortranarray(held["a"])
    for _ in range(4):
        step()
        newer, before = follower.wait_for(version), follower.stats()["bytes_fetched"]
        follower.load("m", into=held, since=version)
        assert follower.stats()["bytes_fetched"] - before < 0.05 * sum(own.nbytes for own in held.values())
        assert all(same(own, master[name].astype(own.dtype)) for name, own in held.items())
        version = newer
    held["b"][5] = 7
    step()
    trainer.compact()
    follower.refresh()
    follower.load("m", into=held, since=1)
    assert all(same(own, master[name].astype(own.dtype)) for name, own in held.items())


def test_a_handle_does_not_download_what_it_has_saved(s3):
    lake, state = ndlake.open(s3), model()
    for step in range(4):
        assert lake.save(state := tuned(state, step)).bytes_added < 60_000 or step == 0
        lake.save({"loss": step})
    assert lake.stats()["payload_bytes"] < 100
    assert all(same(own, ndlake.open(s3)[name][...]) for name, own in state.items())


def test_loading_into_a_model(path):
    torch, lake = pytest.importorskip("torch"), ndlake.open(path)
    first, second = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    first(torch.randn(5, 3, generator=torch.Generator().manual_seed(0)))
    lake.save({"model": first.state_dict()})
    lake.load(into={"model": second.state_dict()})
    assert all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))
    with pytest.raises(ndlake.InvalidError, match="cannot be loaded into"):
        lake.load("model", into={"bias": torch.zeros(4)})


def test_waiting_for_a_version(path):
    lake = ndlake.open(path)
    with pytest.raises(TimeoutError):
        lake.wait_for(timeout=0)
    threading.Timer(0.1, ndlake.open(path).save, [{"x": 1}]).start()
    assert lake.wait_for(interval=0.01, timeout=120).number == 1


def test_scattered_rows_of_an_embedding_table_cost_those_rows(path):
    lake, random = ndlake.open(path), np.random.default_rng(0)
    lake.save({"table": (cells := random.standard_normal((8000, 256), "f4"))})
    rows = random.choice(8000, 100, replace=False)
    with lake.commit() as tx:
        tx["table"][rows] = cells[rows] = random.standard_normal((100, 256), "f4")
    assert tx.version.bytes_added < 1.1 * cells[rows].nbytes and np.array_equal(lake["table"], cells)
