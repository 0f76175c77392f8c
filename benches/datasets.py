"""The seeded inputs of the benchmarks."""

from collections.abc import Iterator

import numpy as np

TRIPS_SHAPE = (183, 24, 1140, 1717)


def field(steps: int) -> np.ndarray:
    """280 + 10 sin(x/97 + t/20) cos(y/131 - t/33) + 0.1 N(0,1), as float32 [steps, 1024, 1024]."""
    random, axis = np.random.default_rng(0), np.arange(1024)
    cells = np.empty((steps, 1024, 1024), np.float32)
    for t in range(steps):
        wave = np.outer(np.cos(axis / 131 - t / 33), np.sin(axis / 97 + t / 20))
        cells[t] = 280 + 10 * wave + 0.1 * random.standard_normal((1024, 1024), np.float32)
    return cells


def drift(cells: np.ndarray, versions: int) -> Iterator[np.ndarray]:
    """Adds N(0,1) to a random 1% of `cells`, in place, again and again."""
    random = np.random.default_rng(1)
    for _ in range(versions):
        cells.reshape(-1)[random.choice(cells.size, cells.size // 100, replace=False)] += random.standard_normal(
            cells.size // 100, np.float32
        )
        yield cells


def weights() -> np.ndarray:
    """All of DistilBERT's weights, as one float32 vector."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    model = load_file(hf_hub_download("distilbert/distilbert-base-uncased", "model.safetensors"))
    return np.concatenate([array.ravel() for array in model.values()])


def photographs(count: int) -> np.ndarray:
    """Random 224x224 crops of the losslessly stored colour photographs that scikit-image ships."""
    from skimage import data

    random = np.random.default_rng(2)
    sources = [
        data.astronaut(),
        data.chelsea(),
        data.coffee(),
        data.immunohistochemistry(),
        data.stereo_motorcycle()[0],
    ]
    crops = np.empty((count, 224, 224, 3), np.uint8)
    for index in range(count):
        source = sources[index % len(sources)]
        top, left = (random.integers(length - 223) for length in source.shape[:2])
        crops[index] = source[top : top + 224, left : left + 224]
    return crops


def trips() -> tuple[np.ndarray, np.ndarray]:
    """Like the Uber pickups: 3.3 million small counts by day, hour and place, around 48 hot spots. Sorted."""
    random, count, spots = np.random.default_rng(7), 3_650_000, 48
    centres, widths = (
        random.normal([570, 860], [45, 40], (spots, 2)),
        np.exp(random.uniform(np.log(2), np.log(40), spots)),
    )
    spot = random.choice(spots, count, p=random.dirichlet(np.ones(spots) / 2))
    places = np.clip(
        np.rint(centres[spot] + random.normal(size=(count, 2)) * widths[spot, None]), 0, [1139, 1716]
    ).astype(int)
    rush = 1.2 + np.sin((np.arange(24) - 11) / 24 * 2 * np.pi)
    times = (random.integers(0, 183, count), random.choice(24, count, p=rush / rush.sum()))
    cells, counts = np.unique(np.ravel_multi_index((*times, *places.T), TRIPS_SHAPE), return_counts=True)
    return np.stack(np.unravel_index(cells, TRIPS_SHAPE), 1), counts.astype(np.float64)
