"""The chunk keys of one tensor.

A *document* is an array's Zarr metadata. A chunk here is what one Zarr key holds, which is a whole shard if the array
has shards. Its grid may differ from that of the tensor's own chunks.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from zarr.core.buffer import Buffer, default_buffer_prototype

from ndlake import _cells
from ndlake.zarr import _documents
from ndlake.zarr._documents import Document
from ndlake.zarr._source import Box, Described, Source

#: The index of a chunk along each axis.
Place = tuple[int, ...]


class Array:
    """A tensor as it is described at one moment, on the grid and with the codecs of its document."""

    def __init__(self, source: Source, name: str, described: Described, document: Document) -> None:
        self.source = source
        self.name = name
        self.described = described
        self.document = document
        # An array like the document's, but with the shape of one chunk.
        sample = _documents.one_chunk(document, {})
        self.chunks = sample.shape
        self.dtype = sample.dtype
        self._encode_key = sample.metadata.encode_chunk_key
        self.is_sharded = sample.shards is not None
        codecs = [codec["name"] for codec in document.get("codecs", ())]
        #: Whether a chunk's bytes are its bare cells in little-endian order, so that no codec has to run.
        self._is_plain = codecs == ["bytes"] and document["codecs"][0].get("configuration", {}).get("endian") != "big"
        self._stored_dtype = _cells.dtype_named(described.dtype)
        self.fill = _cells.view(np.frombuffer(described.fill, np.uint8), self._stored_dtype).reshape(())

    def key(self, place: Place) -> str:
        return self._encode_key(place)

    def place(self, key: str) -> Place | None:
        """The place of the chunk that a key names, or None if it names none."""
        parts = key.removeprefix("c").replace(".", "/").strip("/").split("/") if self.chunks else []
        place = tuple(int(part) for part in parts if part.isdecimal())
        return place if len(place) == len(self.chunks) and self.key(place) == key else None

    def box(self, place: Place) -> Box:
        """The part of the tensor that a chunk covers."""
        ends = zip(place, self.chunks, self.described.shape, strict=True)
        return (*(slice(min(at * length, end), min((at + 1) * length, end)) for at, length, end in ends), ...)

    def inside(self, place: Place) -> Box:
        """The part of a chunk that lies inside the tensor's shape, counted from the chunk's corner."""
        return (*(slice(0, part.stop - part.start) for part in self.box(place)[:-1]), ...)

    def is_fill(self, cells: np.ndarray) -> bool:
        """Whether all cells have exactly the bits of the fill value."""
        if _cells.is_text(cells.dtype):
            return all(text == self.fill.item() for text in cells.ravel().tolist())
        bits = np.ascontiguousarray(cells, self._stored_dtype).reshape(-1).view(f"u{min(cells.itemsize, 8)}")
        fill = np.frombuffer(self.described.fill, bits.dtype)
        # The first cell alone settles most cases.
        return all((rows == fill).all() for rows in (bits[: len(fill)], bits.reshape(-1, len(fill))) if bits.size)

    def read(self, place: Place) -> np.ndarray | None:
        """A whole chunk, padded with fill beyond the tensor's shape. None if it holds only fill."""
        cells = self.source.read(self.name, self.box(place))
        if self.is_fill(cells):
            return None
        if cells.shape == self.chunks:
            return cells
        whole = np.broadcast_to(self.fill, self.chunks).copy()
        whole[self.inside(place)] = cells
        return whole

    def places(self) -> Iterator[Place]:
        """The places of the chunks that hold more than fill."""
        seen: set[Place] = set()
        for origin, extent in self.source.stored_regions(self.name):
            spans = list(zip(origin, extent, self.chunks, strict=True))
            for place in product(*(range(low // length, -(-(low + size) // length)) for low, size, length in spans)):
                # A dense tensor's stored chunk holds more than fill, so a Zarr chunk around all of it need not be read.
                is_all_in = self.described.chunks is not None and all(
                    low // length == (low + size - 1) // length for low, size, length in spans
                )
                if place not in seen and (is_all_in or self.read(place) is not None):
                    seen.add(place)
                    yield place

    def encode(self, cells: np.ndarray) -> bytes:
        values = _documents.from_cells(cells, self.dtype)
        if self._is_plain:
            return values.tobytes()
        keys: dict[str, Buffer] = {}
        _documents.one_chunk(self.document, keys)[...] = values
        return keys[self.key((0,) * len(self.chunks))].to_bytes()

    def decode(self, data: bytes) -> np.ndarray:
        if self._is_plain:
            values = np.frombuffer(data, self.dtype).reshape(self.chunks)
        else:
            keys = {self.key((0,) * len(self.chunks)): default_buffer_prototype().buffer.from_bytes(data)}
            values = np.asarray(_documents.one_chunk(self.document, keys)[...], self.dtype)
        return _documents.as_cells(values, self.described.dtype)
