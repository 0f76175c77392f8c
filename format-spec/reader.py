"""A small reader of the ndlake format that follows README.md and uses none of ndlake's code.

It loads the whole table, so it is for checking the format and not for real work.
"""

import io
import math
import struct
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import blake3
import deltalake
import ml_dtypes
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


READER_FEATURES = {"movedChunks"}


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
    if blake3.blake3(cells + tensor["fill"] + tensor["dtype"].encode()).digest() != entry["hash"]:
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


def decode_dense(row: Row, base: np.ndarray | None, count: int, width: int, is_float: bool) -> np.ndarray:
    data, codec = io.BytesIO(row["chunk"]), row["codec"]
    if codec == "raw":
        return np.frombuffer(row["chunk"], f"<u{width}")
    if codec == "shuffle":
        return planes(data, count, width)
    if codec == "predict":
        strides = [varint(data) for _ in range(varint(data))]
        words = unzigzag(planes(data, count, width))
        for stride in strides:
            words = np.pad(words, (0, -count % stride)).reshape(-1, stride).cumsum(0, dtype=words.dtype).ravel()[:count]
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


def decode_sparse(row: Row, tensor: Row) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Coordinates in storage order, with the bytes of their cells."""
    width, per_cell, is_float = cell_layout(tensor["dtype"])
    if is_float:
        numbers = np.array(row["ints"] or row["floats"] or row["doubles"] or [], np.float64)
        words = float_bits(np.where(np.isnan(numbers), 0, numbers), tensor["dtype"])
        words[np.isnan(numbers)] = np.array(row["nan_bits"] or [], np.int64).astype(words.dtype)
    else:
        words = np.array(row["ints"] or [], np.int64).astype(f"<u{width}")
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


def box(origin: list[int], extent: list[int]) -> tuple[slice, ...]:
    return tuple(slice(low, low + length) for low, length in zip(origin, extent, strict=True))


class Lake:
    """A lake in a local folder."""

    def __init__(self, path: str) -> None:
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

    def refs(self) -> dict[str, int]:
        names = self._entries(self._row(self.head["names"])["names"], "names") if self.head["names"] else []
        tags = {entry["name"][4:]: entry["version"] for entry in names if entry["name"].startswith("tag/")}
        return {branch["name"]: branch["version"] for branch in self.head["branches"]} | tags

    def tensors(self, version: int) -> dict[str, Row]:
        root = self._row(self.versions[version]["catalog"])["catalog"]
        return {entry["name"]: entry for entry in self._entries(root, "catalog") if entry["layout"] != "group"}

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
                base[box([0] * chunk.ndim, list(chunk.shape)) or ...] = chunk
                chunk = decode_text(row, base)
            cells[box(entry["origin"], entry["extent"]) or ...] = chunk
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
                    words = decode_dense(row, base.view(f"<u{width}").ravel(), base.size // width, width, is_float)
                    chunk = words.view(np.uint8).reshape(base.shape)
                assert chunk is not None
                cells[box(entry["origin"], entry["extent"])] = chunk
                hashed = chunk.tobytes() + np.array(entry["extent"], "<i8").tobytes()
            else:
                latest = {point: value for row in self._chain(entry) for point, value in decode_sparse(row, tensor)}
                stored = sorted((point, value) for point, value in latest.items() if value != tensor["fill"])
                levels = np.argsort(tensor["grid"]) if tensor["layout"] == "csf" else range(len(tensor["shape"]))
                for point, value in stored:
                    cells[tuple(point[level] for level in levels)] = np.frombuffer(value, np.uint8)
                hashed = np.array([point for point, _ in stored], "<i8").tobytes() + b"".join(
                    value for _, value in stored
                )
            check_hash(tensor, entry, hashed)
        return cells
