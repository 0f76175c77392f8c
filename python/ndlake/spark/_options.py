"""The options of a read or a write, whose names are in lower case."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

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
    links = options.get("allowlinks", options.get("allow_links", ""))
    prefixes = [links] if links else []
    if links.startswith(("[", "{")):
        try:
            prefixes = json.loads(links)
        except ValueError as error:
            raise InvalidError(f"the option allowLinks is one prefix, or a JSON list of them: {error}") from None
    return _lake.open(
        options["path"], branch=options.get("branch", "main"), storage_options=storage, allow_links=prefixes
    )


def numbers(text: str | None) -> list[int] | None:
    """Parses an option such as "5,4,3"."""
    return None if text is None else [int(part) for part in text.split(",") if part.strip()]


def _zone(name: str) -> tzinfo:
    """Parses a time zone: a region, or an offset such as `+02:00` or `GMT-8`."""
    offset = re.fullmatch(r"(?:UTC?|GMT)?([+-])(\d\d?)(?::?(\d\d))?|UTC?|Z", name)
    if offset is None:
        return ZoneInfo(name)
    sign, hours, minutes = offset.groups()
    distance = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
    return timezone(-distance if sign == "-" else distance)


def _version(options: Mapping[str, str], zone: str) -> str | datetime | None:
    """The version that the options ask for, or None for the head. A time without a zone is in `zone`."""
    given = [key for key in ("version", "versionasof", "timestampasof") if key in options]
    if len(given) > 1:
        raise InvalidError("give only one of the options version, versionAsOf and timestampAsOf")
    if given == ["timestampasof"]:
        time = datetime.fromisoformat(options["timestampasof"])
        return time if time.tzinfo else time.replace(tzinfo=_zone(zone))
    return options[given[0]] if given else None


def snapshot_of(options: Mapping[str, str], zone: str = "UTC") -> Snapshot:
    lake = open_lake(options)
    version = _version(options, zone)
    return lake.head() if version is None else lake.at(version)
