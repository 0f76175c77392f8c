"""`load(into=...)` with targets that share their memory."""

import numpy as np
import pytest
from conftest import same

import ndlake

torch = pytest.importorskip("torch")


def train(weights, random):
    weights += np.where(random.random(weights.shape) < 0.01, np.float32(1e-3), 0)


def test_a_follower_of_tied_weights_holds_the_trainers_bits(location):
    random = np.random.default_rng(0)
    weights = random.standard_normal((520, 512), "f4")
    trainer = ndlake.open(location)
    follower = ndlake.open(location)
    tied = torch.zeros(weights.shape)
    held = {"embedding": tied, "head": tied.detach(), "array": tied.numpy()}
    version = None
    for _ in range(30):
        train(weights, random)
        newer = trainer.save(dict.fromkeys(held, weights))
        follower.refresh()
        follower.load(into=held, since=version)
        version = newer
        assert same(tied.numpy(), weights)
    assert follower.stats()["bytes_fetched"] < 10 * weights.nbytes


def views(whole):
    return {"whole": whole, "top": whole[:400], "bottom": whole[300:], "turned": whole.T, "columns": whole[:, ::3]}


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_follower_of_overlapping_views(location, wrap):
    random = np.random.default_rng(0)
    weights = random.standard_normal((600, 512), "f4")
    lake = ndlake.open(location)
    memory = np.zeros_like(weights)
    version = None
    for _ in range(4):
        train(weights, random)
        newer = lake.save(views(weights) | {"reversed": weights[::-1]})
        lake.load(into=views(wrap(memory)) | {"reversed": memory[::-1]}, since=version)
        version = newer
        assert same(memory, weights)


@pytest.mark.parametrize(
    "share",
    [lambda a: (a, a), lambda a: (a.T, a.T), lambda a: (a, a.T), lambda a: (a, torch.from_numpy(a))],
    ids=["identical", "through a copy", "turned", "two libraries"],
)
def test_different_cells_for_one_memory_are_refused(path, share):
    lake = ndlake.open(path)
    lake.save({"a": np.zeros((2, 2)), "b": np.array([[0, -0.0], [0, 0]])})
    with pytest.raises(ndlake.InvalidError, match="'[ab]' shares memory with that for '[ab]'"):
        lake.load(into=dict(zip("ab", share(np.ones((2, 2))), strict=True)))


def test_views_that_only_interleave_take_different_cells(path):
    lake = ndlake.open(path)
    lake.save({"even": np.zeros(3), "odd": np.ones(3), "rest": np.full(2, 2.0)})
    memory = np.full(8, 9.0)
    lake.load(into={"even": memory[:6:2], "odd": memory[1:6:2], "rest": memory[6:]})
    assert memory.tolist() == [0, 1, 0, 1, 0, 1, 2, 2]


def test_targets_that_go_through_a_copy(location):
    lake = ndlake.open(location)
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3) * 17
    lake.save({"pairs": pairs.view(torch.float4_e2m1fn_x2), "frozen": torch.eye(2, 3), "conjugate": torch.tensor([1j])})
    with torch.inference_mode():
        frozen = torch.zeros(3, 2).T
    held = {
        "pairs": torch.zeros_like(pairs).view(torch.float4_e2m1fn_x2),
        "frozen": frozen,
        "conjugate": torch.tensor([0j]).conj(),
    }
    lake.load(into=held, torch=True)
    assert torch.equal(held["pairs"].view(torch.uint8), pairs) and torch.equal(frozen, torch.eye(2, 3))
    assert held["conjugate"].item() == 1j


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (lambda: torch.zeros(1).expand(3), {}, "share their memory"),
        (lambda: torch.zeros(3, device="meta"), {}, "no memory"),
        (lambda: torch.zeros(3).to_sparse(), {}, "is sparse"),
        (lambda: np.zeros(3, "f4"), {"torch": True}, "cannot become a tensor"),
        (lambda: torch.zeros(3), {"nested": True}, "nested"),
    ],
)
def test_what_cannot_be_filled_as_asked_is_refused(path, target, options, cause):
    lake = ndlake.open(path)
    lake.save({"first": torch.ones(1), "w": torch.arange(3.0)})
    first = torch.zeros(1)
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.load(into={"first": first, "w": target()}, **options)
    assert first == 0


def test_a_follower_catches_up_from_a_version_that_has_expired(path):
    lake = ndlake.open(path)
    held = {"w": np.zeros(5)}
    version = lake.save(held)
    lake.save({"w": np.arange(5.0)})
    lake.expire(keep_last=1)
    lake.load(into=held, since=version)
    assert held["w"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ndlake.NotFoundError):
        lake.load(into=held, since=9)
