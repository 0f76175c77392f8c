"""A small reader of the ndlake format that follows README.md and uses none of ndlake's code.

It loads the whole table, so it is for checking the format and not for real work.
"""

import io
import itertools
import json
import math
import struct
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import blake3
import deltalake
import ml_dtypes
import numcodecs
import numpy as np
import pyarrow.parquet
import xxhash
import zstandard

Row = dict[str, Any]

#: The fields of a data row that its checksum covers, in order.
HEADER = "tensor_id slot write_id ordinal checksum origin extent codec chain step settled size".split()
#: Likewise for a metadata row.
RECORD = [*HEADER[:5], "version", "commit", "catalog", "chunk_map", "names"]
LISTS = ["offsets", "fptr", "fids", "ints", "nan_bits", "deleted", "floats", "doubles"]
LIST_NUMBERS = dict(zip(LISTS, [1, 2, 3, 4, 7, 8, 5, 6], strict=True))


READER_FEATURES = {"croppedText", "linkedChunks", "movedChunks", "offsetChunks", "openCells", "tiledChunks"}


def cell_layout(dtype: str) -> tuple[int, int, bool]:
    """The bytes of a word, the words of a cell, and whether they are floats."""
    if dtype.startswith("complex"):
        return int(dtype[7:]) // 16, 2, True
    bits = 8 if dtype == "bool" else 64 if "[" in dtype else int("".join(filter(str.isdigit, dtype.split("_")[0])))
    return max(bits // 8, 1), 1, "float" in dtype


def canonical(value: Any) -> bytes:
    if isinstance(value, bool):
        return bytes([value])
    if isinstance(value, int):
        return (value % 2**64).to_bytes(8, "little")
    if isinstance(value, datetime):
        return canonical((value - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1))
    if isinstance(value, str):
        return canonical(value.encode())
    if isinstance(value, bytes):
        return canonical(len(value)) + value
    if isinstance(value, list):
        return canonical(len(value)) + b"".join(map(canonical, value))
    return (
        b"".join(
            bytes([position]) + canonical(field)
            for position, field in enumerate(value.values(), 1)
            if field not in (None, [])
        )
        + b"\0"
    )


def check(row: Row, fields: list[str], digest: int) -> None:
    covered = {name: digest if name == "checksum" else row.get(name) for name in fields}
    if xxhash.xxh3_64_intdigest(canonical(covered)) != row["checksum"] % 2**64:
        raise ValueError("checksum mismatch")


def check_row(row: Row) -> None:
    if row.get("chunk") is not None:
        digest = xxhash.xxh3_64_intdigest(row["chunk"])
    else:
        parts = b""
        for name in LISTS:
            for items in row.get(name) or [] if name in ("fptr", "fids") else filter(None, [row.get(name)]):
                words = (
                    [-1 if item != item else struct.unpack("<q", struct.pack("<d", item))[0] for item in items]
                    if name in LISTS[6:]
                    else items
                )
                parts += bytes([LIST_NUMBERS[name]]) + canonical(
                    xxhash.xxh3_64_intdigest(np.array(words, "<i8").tobytes())
                )
        digest = xxhash.xxh3_64_intdigest(parts)
    check(row, HEADER, digest)


def check_hash(tensor: Row, entry: Row, cells: bytes) -> None:
    if (
        len(entry["stats"]) > 1
        and blake3.blake3(cells + tensor["fill"] + tensor["dtype"].encode()).digest() != entry["hash"]
    ):
        raise ValueError(f"hash mismatch in {tensor['name']} at {entry['origin']}")


def varint(data: io.BytesIO) -> int:
    byte = data.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * varint(data)


def planes(data: io.BytesIO, count: int, width: int) -> np.ndarray:
    """`count` words of `width` bytes."""
    words = np.zeros((count, width), np.uint8)
    for plane in range(width if count else 0):
        mode = data.read(1)[0]
        if mode == 1:
            content = zstandard.decompress(data.read(int.from_bytes(data.read(4), "little")), count)
        else:
            content = data.read(count if mode == 0 else 1)
        words[:, plane] = np.frombuffer(content, np.uint8)
    return words.view(f"<u{width}").ravel()


def unzigzag(words: np.ndarray) -> np.ndarray:
    return (words >> 1) ^ -(words & 1)


def ordered(words: np.ndarray, is_float: bool) -> np.ndarray:
    top = words >> (8 * words.itemsize - 1)
    return words ^ (-top >> 1) if is_float else words


def running_sums(words: np.ndarray, stride: int) -> np.ndarray:
    return np.pad(words, (0, -len(words) % stride)).reshape(-1, stride).cumsum(0, words.dtype).ravel()[: len(words)]


def decode_tile(data: io.BytesIO, count: int, width: int, is_float: bool) -> np.ndarray:
    strides = [varint(data) for _ in range(varint(data))]
    runs, is_hole, end = io.BytesIO(planes(data, varint(data), 1).tobytes()), np.zeros(count, bool), 0
    while runs.tell() < len(runs.getvalue()):
        start = end + varint(runs)
        end = start + varint(runs)
        is_hole[start:end] = True
    special, solid = np.frombuffer(data.read(width * bool(is_hole.any())), f"<u{width}"), count - is_hole.sum()
    first, words = (
        np.frombuffer(data.read(width * bool(strides and solid)), f"<u{width}"),
        np.zeros(count, f"<u{width}"),
    )
    listed = planes(data, solid, width)
    if len(first):
        listed = np.concatenate([first, unzigzag(listed[1:])])
        summed = solid if strides[-1] == 1 else np.count_nonzero(~is_hole[: strides[-1]])
        listed[:summed] = running_sums(listed[:summed], 1)
    words[~is_hole] = listed
    for stride in reversed(strides[:-1] if strides[-1:] == [1] else strides):
        words[is_hole] = 0
        words = running_sums(words, stride)
    words = ordered(words, is_float and bool(strides))
    words[is_hole] = special
    return words


def decode_tiles(data: io.BytesIO, extent: list[int], count: int, width: int, is_float: bool) -> np.ndarray:
    shape, words = [varint(data) for _ in extent], np.zeros(count, f"<u{width}").reshape(*extent, -1)
    origins = list(itertools.product(*(range(0, length, step) for length, step in zip(extent, shape, strict=True))))
    table, *parts = (io.BytesIO(data.read(size)) for size in np.frombuffer(data.read(4 * len(origins) + 4), "<u4"))
    dictionary = decode_tile(table, varint(table), width, is_float) if table.getvalue() else None
    for origin, part in zip(origins, parts, strict=True):
        tile = words[box(list(origin), shape)]
        found = decode_tile(part, tile.size, width, is_float and dictionary is None)
        tile[...] = (found if dictionary is None else dictionary[found]).reshape(tile.shape)
    return words.ravel()


def decode_dense(row: Row, base: np.ndarray | None, count: int, width: int, is_float: bool) -> np.ndarray:
    data, codec = io.BytesIO(row["chunk"]), row["codec"]
    if codec == "raw":
        return np.frombuffer(row["chunk"], f"<u{width}")
    if codec == "shuffle":
        return planes(data, count, width)
    if codec == "tiles":
        return decode_tiles(data, row["extent"], count, width, is_float)
    if codec == "predict":
        strides = [varint(data) for _ in range(varint(data))]
        words = unzigzag(planes(data, count, width))
        for stride in strides:
            words = running_sums(words, stride)
        return ordered(words, is_float)
    assert base is not None
    if codec == "subtract":
        return ordered(ordered(base, is_float) + unzigzag(planes(data, count, width)), is_float)
    gaps = planes(data, varint(data), 1).astype(np.int64)
    changed = (np.cumsum(gaps + (gaps != 255)) - 1)[gaps != 255]
    are_differences, words = data.read(1)[0], planes(data, len(changed), width)
    base[changed] = ordered(ordered(base[changed], is_float) + unzigzag(words), is_float) if are_differences else words
    return base


def decode_text(row: Row, base: np.ndarray) -> np.ndarray:
    """`base` has the row's extent, and objects of bytes."""
    data, is_patch = io.BytesIO(row["chunk"]), row["codec"] == "patch"
    count = int.from_bytes(data.read(4), "little") if is_patch else base.size

    def numbers() -> np.ndarray:
        return np.frombuffer(data.read(4 * count), np.uint8).reshape(4, count).T.copy().view("<u4").ravel()

    positions = numbers() if is_patch else range(count)
    for position, length in zip(positions, np.diff(numbers(), prepend=0), strict=True):
        base.flat[position] = data.read(length)
    return base


def float_bits(numbers: np.ndarray, dtype: str) -> np.ndarray:
    """The words of floats that the dtype holds exactly."""
    width = cell_layout(dtype)[0]
    return numbers.astype(getattr(ml_dtypes, dtype, f"<f{width}")).view(f"<u{width}")


def listed_words(row: Row, dtype: str) -> np.ndarray:
    width, _, is_float = cell_layout(dtype)
    ints, floats, doubles, nan_bits = (row.get(name) or [] for name in ("ints", "floats", "doubles", "nan_bits"))
    if not is_float:
        return np.array(ints, np.int64).astype(f"<u{width}")
    numbers = np.array(ints or floats or doubles, np.float64)
    if ints and doubles:
        numbers *= doubles[0]
    words = float_bits(np.where(np.isnan(numbers), 1, numbers), dtype)
    words[np.isnan(numbers)] = np.array(nan_bits, np.int64).astype(words.dtype)
    return words


def decode_open(row: Row, base: np.ndarray, dtype: str) -> np.ndarray:
    cells, words = base.reshape(-1, cell_layout(dtype)[1]), listed_words(row, dtype)
    cells[... if row["codec"] == "values" else row["offsets"] or []] = words.reshape(-1, cells.shape[1])
    return base


def decode_sparse(row: Row, tensor: Row) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Coordinates in storage order, with the bytes of their cells."""
    words, per_cell = listed_words(row, tensor["dtype"]), cell_layout(tensor["dtype"])[1]
    if tensor["layout"] == "bsgs":
        strides = [math.prod(tensor["grid"][axis + 1 :]) for axis in range(len(tensor["grid"]))]
        points = [
            tuple(
                low + at // stride % length
                for low, stride, length in zip(row["origin"], strides, tensor["grid"], strict=True)
            )
            for at in row["offsets"] or []
        ]
    else:
        points = [(at,) for at in (row["fids"] or [[]])[0]]
        for pointers, ids in zip(row["fptr"] or [], (row["fids"] or [])[1:], strict=True):
            points = [
                (*path, at) for node, path in enumerate(points) for at in ids[pointers[node] : pointers[node + 1]]
            ]
    return zip(points, map(bytes, words.reshape(-1, per_cell)), strict=True)


def undo_filter(text: str, data: bytes) -> bytes:
    """Of HDF5's filters it has only shuffle and Fletcher-32."""
    match text.split():
        case ["nothing"]:
            return data
        case ["hdf5", "2", width]:
            codec = numcodecs.Shuffle(int(width))
        case ["hdf5", "3", *_]:
            codec = numcodecs.Fletcher32()
        case ["astype", stored, read]:
            codec = numcodecs.AsType(stored, read)
        case ["delta", stored, read]:
            codec = numcodecs.Delta(read, stored)
        case ["fixedscaleoffset", stored, read, scale, offset]:
            codec = numcodecs.FixedScaleOffset(float(offset), float(scale), read, stored)
        case _:
            codec = numcodecs.get_codec({"id": text})
    return memoryview(codec.decode(data)).tobytes()


def decode_link(row: Row, cells: np.ndarray, width: int, folder: Path | None) -> np.ndarray:
    """`cells` has the row's extent, and an axis of bytes. Only files in `folder` are opened."""
    for piece in json.loads(row["chunk"]):
        data = bytes(piece.get("value", []))
        if "file" in piece:
            path, stamp = Path(piece["file"]["url"]).resolve(), piece["file"]["stamp"]
            if folder is None or not path.is_relative_to(folder):
                raise ValueError(f"the link to {path} is not allowed")
            if (path.stat().st_size, path.stat().st_mtime_ns // 1000) != (stamp["size"], stamp["modified"]):
                raise ValueError(f"{path} has changed")
            data = path.read_bytes()[piece["offset"] :][: piece["length"]]
        for text in reversed(piece["filters"]):
            data = undo_filter(text, data)
        origin, extent = piece["region"]["origin"], piece["region"]["extent"]
        shape, strides = (*extent, cells.shape[-1] // width, width), (*piece["strides"], width, 1)
        words = np.ndarray(shape, np.uint8, data, piece["start"], strides)
        cells[box(origin, extent)] = words[..., :: -1 if piece["big_endian"] else 1].reshape(*extent, -1)
    return cells


def unshifted(tensor: Row, key: list[int]) -> list[int]:
    """The coordinates in a tensor of a point that is counted as the keys of its chunk map are."""
    offset = json.loads(tensor["attributes"]).get("_ndlake:offset", [0] * len(key))
    return [at - dropped for at, dropped in zip(key, offset, strict=True)]


def box(origin: list[int], extent: list[int]) -> tuple[slice, ...]:
    return tuple(slice(low, low + length) for low, length in zip(origin, extent, strict=True))


class Lake:
    """A lake in a local folder, whose links may lead into the folder `allow_links`."""

    def __init__(self, path: str, allow_links: str | None = None) -> None:
        self.allowed = None if allow_links is None else Path(allow_links).resolve()
        table = deltalake.DeltaTable(path)
        settings = table.metadata().configuration
        features = set(filter(None, settings.get("ndlake.readerFeatures", "").split(",")))
        if settings.get("ndlake.formatVersion") != "1" or features - READER_FEATURES:
            raise ValueError("not a lake of format version 1")
        rows = [row for file in table.file_uris() for row in pyarrow.parquet.ParquetFile(file).read().to_pylist()]
        for row in rows:
            if row["tensor_id"] == 0:
                check(row, RECORD, 0)
        self.rows = {(row["write_id"], row["ordinal"]): row for row in rows}
        sequence = table.transaction_version("ndlake.sequence")
        (self.head,) = [row["commit"] for row in rows if row.get("commit") and row["commit"]["sequence"] == sequence]
        versions = [row["version"] for row in rows if row.get("version")]
        is_kept = lambda number: not any(span["first"] <= number <= span["last"] for span in self.head["expired"])  # noqa: E731
        self.versions = {version["number"]: version for version in versions if is_kept(version["number"])}

    def _row(self, key: Row) -> Row:
        return self.rows[key["write_id"], key["ordinal"]]

    def _entries(self, node: Row, column: str) -> Iterator[Row]:
        yield from node["entries"]
        for child in node["pages"]:
            yield from self._entries(self._row(child["page"])[column], column)

    def _names(self) -> list[Row]:
        return list(self._entries(self._row(self.head["names"])["names"], "names")) if self.head["names"] else []

    def refs(self) -> dict[str, int]:
        tags = {entry["name"][4:]: entry["version"] for entry in self._names() if entry["name"].startswith("tag/")}
        return {branch["name"]: branch["version"] for branch in self.head["branches"]} | tags

    def tensors(self, version: int) -> dict[str, Row]:
        root = self._row(self.versions[version]["catalog"])["catalog"]
        gone = tuple(self._expired_in(version))
        tensors = (entry for entry in self._entries(root, "catalog") if entry["layout"] != "group")
        return {tensor["name"]: tensor for tensor in tensors if not f"{tensor['name']}/".startswith(gone)}

    def _expired_in(self, version: int) -> Iterator[str]:
        """The tensors and groups that have expired in a version, each with a final slash."""
        for entry in self._names():
            name, _, first = entry["name"].removeprefix("expired/").partition("\n")
            if entry["name"].startswith("expired/") and int(first) <= version <= entry["version"]:
                yield f"{name}/"

    def _chain(self, entry: Row) -> list[Row]:
        own = self._row(entry["row"])
        chain = [*map(self._row, own["chain"]), own]
        for row in chain:
            check_row(row)
        return chain

    def _read_text(self, tensor: Row) -> np.ndarray:
        def filled(shape: list[int]) -> np.ndarray:
            return np.full(shape, np.array(tensor["fill"][4:], object), object)

        cells = filled(tensor["shape"])
        for entry in self._entries(tensor["map"], "chunk_map"):
            chunk = filled([0] * len(entry["extent"]))
            for row in self._chain(entry):
                base = filled(row["extent"])
                shared = box([0] * chunk.ndim, list(map(min, row["extent"], chunk.shape))) or ...
                base[shared] = chunk[shared]
                chunk = decode_text(row, base)
            cells[box(unshifted(tensor, entry["origin"]), entry["extent"]) or ...] = chunk
            hashed = b"".join(len(text).to_bytes(4, "little") + text for text in chunk.flat)
            check_hash(tensor, entry, hashed + np.array(entry["extent"], "<i8").tobytes())
        return cells

    def read(self, version: int, name: str) -> np.ndarray:
        """All cells, as an array of bytes with one more axis than the tensor. Text comes as objects of bytes."""
        tensor = self.tensors(version)[name]
        if tensor["dtype"] in ("string", "bytes"):
            return self._read_text(tensor)
        fill, (width, _, is_float) = np.frombuffer(tensor["fill"], np.uint8), cell_layout(tensor["dtype"])
        cells = np.tile(fill, (*tensor["shape"], 1))
        for entry in self._entries(tensor["map"], "chunk_map"):
            if tensor["layout"] == "ftsf":
                chunk = None
                for row in self._chain(entry):
                    base, extent = np.tile(fill, (*row["extent"], 1)), row["extent"]
                    if chunk is not None:
                        shared = box([0] * len(extent), list(map(min, extent, chunk.shape)))
                        base[shared] = chunk[shared]
                    words = base.view(f"<u{width}").ravel()
                    if row["codec"] == "link":
                        words = decode_link(row, base, width, self.allowed).ravel()
                    elif tensor["codec"] == "open":
                        words = decode_open(row, words, tensor["dtype"])
                    else:
                        words = decode_dense(row, words, words.size, width, is_float)
                    chunk = words.view(np.uint8).reshape(base.shape)
                assert chunk is not None
                cells[box(unshifted(tensor, entry["origin"]), entry["extent"])] = chunk
                hashed = chunk.tobytes() + np.array(entry["extent"], "<i8").tobytes()
            else:
                latest = {point: value for row in self._chain(entry) for point, value in decode_sparse(row, tensor)}
                stored = sorted((point, value) for point, value in latest.items() if value != tensor["fill"])
                levels = np.argsort(tensor["grid"]) if tensor["layout"] == "csf" else range(len(tensor["shape"]))
                for point, value in stored:
                    cells[tuple(unshifted(tensor, [point[level] for level in levels]))] = np.frombuffer(value, np.uint8)
                hashed = np.array([point for point, _ in stored], "<i8").tobytes() + b"".join(
                    value for _, value in stored
                )
            check_hash(tensor, entry, hashed)
        return cells
