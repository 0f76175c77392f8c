"""A series of checkpoints: save each, go back to the best, and thin out the rest.

    python examples/checkpoints.py NEW_LAKE

The model is plain NumPy. A PyTorch state dict is saved in the same way.
"""

import sys
from datetime import timedelta

import numpy as np

import ndlake

random = np.random.default_rng(0)
inputs = random.standard_normal((512, 256), np.float32)
targets = np.sin(inputs[:, :8])
model: dict[str, np.ndarray] = {
    "hidden/weight": random.standard_normal((256, 512), np.float32) / 16,
    "output/weight": np.zeros((512, 8), np.float32),
}


def train(steps: int, rate: float) -> float:
    """Runs gradient descent, and returns the loss."""
    for _ in range(steps):
        hidden = np.tanh(inputs @ model["hidden/weight"])
        error = hidden @ model["output/weight"] - targets
        model["hidden/weight"] -= rate * inputs.T @ (error @ model["output/weight"].T * (1 - hidden**2)) / len(inputs)
        model["output/weight"] -= rate * hidden.T @ error / len(inputs)
    return float((error**2).mean())


lake, losses = ndlake.open(sys.argv[1]), {}
for epoch in range(1, 11):
    # The last epoch goes wrong.
    loss = train(10, 0.05 if epoch < 10 else 3.0)
    version = lake.save({"model": model, "epoch": epoch, "loss": loss}, message=f"epoch {epoch}")
    losses[version.number] = loss
    print(f"version {version.number}: loss {loss:.3g}, {version.bytes_added // 1024} KiB added")

print(lake.sql("SELECT version, value AS loss FROM history('loss') ORDER BY loss LIMIT 3").to_pylist())
lake.create_tag("best", min(losses, key=lambda number: losses[number]))
for change in lake.diff("best"):
    print(f"since the best, {change['name']} moved by up to {change['largest_difference']:.3g}")

lake.restore("best")
model = lake.load("model")
assert lake["epoch"][()] == 9 and np.array_equal(model["output/weight"], lake.at("best")["model/output/weight"][...])

# A variant takes only what it changes, and a follower fetches only that.
variant = lake.save(model | {"output/weight": model["output/weight"] * 2}, group="variant", like="model", wait=False)
print(f"a variant adds {variant.result().bytes_added // 1024} KiB")
held, seen = lake.load("model"), lake.head().version
lake.save({"output/weight": model["output/weight"] / 2}, group="model")
lake.load("model", into=held, since=seen)
assert np.array_equal(held["output/weight"], model["output/weight"] / 2)

print("expired:", lake.expire(keep_last=1)["expired"])
lake.compact()
# No grace period, since nobody else is writing.
lake.vacuum(grace=timedelta(0))
print(f"{lake.usage()['data_bytes'] // 1024} KiB hold the versions", [v.number for v in lake.log() if not v.expired])
