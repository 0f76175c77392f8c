"""How the shards of a tensor, which are the parts that the ranks hold, map to its chunks."""

import math
from collections.abc import Iterator, Sequence

#: The size of a chunk that is aimed at, and the least for which chunks are aligned with the shards.
_CHUNK_BYTES = 1 << 20
_LEAST_BYTES = 32 << 10

#: A part of a tensor, as its indices along each axis.
Box = tuple[range, ...]


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(min(at_most, number), 0, -1) if number % divisor == 0)


def _cut(shape: Sequence[int], itemsize: int, steps: Sequence[int]) -> list[int]:
    """A chunk shape of about `_CHUNK_BYTES`. Each length divides its axis's entry in `steps`, unless that is 0."""
    chunks = [step or max(length, 1) for length, step in zip(shape, steps, strict=True)]
    for axis, step in enumerate(steps):
        wanted = max(_CHUNK_BYTES * chunks[axis] // (itemsize * math.prod(chunks)), 1)
        if wanted < chunks[axis]:
            chunks[axis] = _largest_divisor(step, at_most=2 * wanted) if step else wanted
    return chunks


def chunks_for(shape: Sequence[int], itemsize: int, corners: Sequence[Sequence[int]]) -> list[int]:
    """A chunk shape with which each chunk lies in one shard, unless that is tiny. Shards begin at `corners`."""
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
    """The slices that select a box from an array whose first cell is at `corner` of the tensor."""
    corner = corner or [0] * len(box)
    return tuple(slice(own.start - low, own.stop - low) for own, low in zip(box, corner, strict=True))
