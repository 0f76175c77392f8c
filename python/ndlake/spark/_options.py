"""The options of a read or a write, whose names are in lower case."""

from collections.abc import Mapping
from datetime import datetime

from ndlake import _lake
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake.errors import InvalidError

#: The decoded bytes that one task reads.
PARTITION_BYTES = 32 << 20


def open_lake(options: Mapping[str, str]) -> Lake:
    if "path" not in options or "tensor" not in options:
        raise InvalidError('give the lake to load() or save(), and the tensor with .option("tensor", NAME)')
    storage = {key.removeprefix("storage."): value for key, value in options.items() if key.startswith("storage.")}
    return _lake.open(options["path"], branch=options.get("branch", "main"), storage_options=storage)


def numbers(text: str | None) -> list[int] | None:
    return None if text is None else [int(part) for part in text.split(",") if part.strip()]


def _version(options: Mapping[str, str]) -> str | datetime | None:
    given = [key for key in ("version", "versionasof", "timestampasof") if key in options]
    if len(given) > 1:
        raise InvalidError("give only one of the options version, versionAsOf and timestampAsOf")
    if given == ["timestampasof"]:
        return datetime.fromisoformat(options["timestampasof"])
    return options[given[0]] if given else None


def snapshot_of(options: Mapping[str, str]) -> Snapshot:
    lake, version = open_lake(options), _version(options)
    return lake.head() if version is None else lake.at(version)
