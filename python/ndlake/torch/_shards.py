"""How the shards of a tensor map to its chunks."""

import math
from collections.abc import Iterator, Sequence

_CHUNK_BYTES, _LEAST_BYTES = 1 << 20, 32 << 10

Box = tuple[range, ...]


def _cut(shape: Sequence[int], itemsize: int, steps: Sequence[int]) -> list[int]:
    """Each length divides that of `steps`, unless that is 0."""
    chunks = [step or max(length, 1) for length, step in zip(shape, steps, strict=True)]
    for axis, step in enumerate(steps):
        wanted = max(_CHUNK_BYTES * chunks[axis] // (itemsize * math.prod(chunks)), 1)
        if wanted < chunks[axis]:
            chunks[axis] = next(n for n in range(min(2 * wanted, step), 0, -1) if step % n == 0) if step else wanted
    return chunks


def chunks_for(shape: Sequence[int], itemsize: int, corners: Sequence[Sequence[int]]) -> list[int]:
    """Chunks that each lie in one shard, unless those would be tiny."""
    aligned = _cut(shape, itemsize, [math.gcd(*starts) for starts in zip(*corners, strict=True)])
    return aligned if math.prod(aligned) * itemsize >= _LEAST_BYTES else _cut(shape, itemsize, [0] * len(shape))


def split(shard: Box, shape: Sequence[int], chunks: Sequence[int]) -> Iterator[tuple[Box, bool]]:
    """Boxes that make up the shard, and whether each has whole chunks, which no other shard shares."""
    rest = list(shard)
    for axis, (own, length, step) in enumerate(zip(shard, shape, chunks, strict=True)):
        start = min(-(-own.start // step) * step, own.stop)
        stop = max(own.stop if own.stop == length else own.stop // step * step, start)
        for edge in (range(own.start, start), range(stop, own.stop)):
            if all(box := (*rest[:axis], edge, *rest[axis + 1 :])):
                yield box, False
        rest[axis] = range(start, stop)
    if all(rest):
        yield tuple(rest), True


def key(box: Box, corner: Sequence[int] | None = None) -> tuple[slice, ...]:
    corner = corner or [0] * len(box)
    return tuple(slice(own.start - low, own.stop - low) for own, low in zip(box, corner, strict=True))
