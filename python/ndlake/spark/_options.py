"""The options of a read or a write. They are kept as text, by names in lower case and without underscores."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from pyspark.sql import SparkSession, functions

from ndlake import _lake
from ndlake._handle import CredentialsFunction, allowed
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake.errors import InvalidError

VERSION_OPTIONS = ("version", "versionAsOf", "timestampAsOf")
OF_TABLE_READS = ("branch", *VERSION_OPTIONS, "variables", "slice", "rows", "partitionBytes")
OF_READS = (*OF_TABLE_READS, "allowLinks")
OF_WRITES = (
    *("branch", "message", "idempotencyKey", "index", "allowLinks"),
    *("shape", "chunks", "layout", "dtype", "codec", "tolerance"),
)

#: The memory budget of a read or a write. Each core has a worker, and on Databricks each may have only about 1 GB.
_TASK_BUDGET = 128 << 20

#: The short ids of time zones that Java, and so Spark, takes. Those that are regions too, such as EST, are left out.
_SHORT_ZONES = {
    **{"ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Argentina/Buenos_Aires"},
    **{"ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo", "BST": "Asia/Dhaka"},
    **{"CAT": "Africa/Harare", "CNT": "America/St_Johns", "CST": "America/Chicago", "CTT": "Asia/Shanghai"},
    **{"EAT": "Africa/Addis_Ababa", "ECT": "Europe/Paris", "IET": "America/Indiana/Indianapolis"},
    **{"IST": "Asia/Kolkata", "JST": "Asia/Tokyo", "MIT": "Pacific/Apia", "NET": "Asia/Yerevan"},
    **{"NST": "Pacific/Auckland", "PLT": "Asia/Karachi", "PNT": "America/Phoenix", "PRT": "America/Puerto_Rico"},
    **{"PST": "America/Los_Angeles", "SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh"},
}


def _key(name: str) -> str:
    return name.lower().replace("_", "")


def _text(key: str, value: Any) -> str:
    if key == "allowlinks" and not isinstance(value, str):
        return json.dumps(dict(allowed(value)))
    if key in ("variables", "index") and not isinstance(value, str):
        return json.dumps(list(value))
    if isinstance(value, list | tuple):
        return ",".join(_text("", item) for item in value)
    if isinstance(value, slice):
        return ":".join("" if bound is None else str(bound) for bound in (value.start, value.stop, value.step))
    if key == "dtype":
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    # A `Version` is given by its number.
    return "..." if value is ... else str(getattr(value, "number", value))


def checked(given: Mapping[str, Any], known: Iterable[str]) -> dict[str, str]:
    """Converts options to text, and refuses any that is not `known`."""
    names = {_key(name): name for name in known}
    options = {}
    for name, value in given.items():
        key = _key(name)
        if key not in names:
            alike = [names[key] for key in difflib.get_close_matches(key, names, n=1)]
            advice = f"did you mean {alike[0]}?" if alike else f"there are {', '.join(names.values())}"
            raise InvalidError(f"there is no option {name!r} here; {advice}")
        if value is not None:
            options[key] = _text(key, value)
    return options


def open_lake(
    url: str | os.PathLike[str],
    options: Mapping[str, str],
    storage: Mapping[str, str] | None,
    credentials: CredentialsFunction | None = None,
) -> Lake:
    links = options.get("allowlinks", "")
    prefixes = [links] if links else []
    if links.startswith(("[", "{")):
        try:
            prefixes = json.loads(links)
        except ValueError as error:
            raise InvalidError(f"the option allowLinks is one prefix, or a JSON list of them: {error}") from None
    return _lake.open(
        url,
        branch=options.get("branch", "main"),
        storage_options=storage,
        credentials=credentials,
        memory_budget=_TASK_BUDGET,
        allow_links=prefixes,
    )


def _zone(name: str) -> tzinfo:
    """Parses a time zone: a region, a short id such as `PST`, or an offset such as `+02:00` or `GMT-8`."""
    offset = re.fullmatch(r"(?:UTC?|GMT)?([+-])(\d\d?)(?::?(\d\d))?(?::?(\d\d))?|UTC?|Z", name)
    if offset is None:
        return ZoneInfo(_SHORT_ZONES.get(name, name))
    sign, hours, minutes, seconds = offset.groups()
    distance = timedelta(hours=int(hours or 0), minutes=int(minutes or 0), seconds=int(seconds or 0))
    return timezone(-distance if sign == "-" else distance)


def in_zone(time: str, zone: str) -> datetime:
    """Parses a time, which is in `zone` unless it has its own."""
    try:
        parsed = datetime.fromisoformat(time)
    except ValueError:
        raise InvalidError(f"cannot read the time {time!r}; write it like 2025-01-31 12:00:00") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=_zone(zone))


def in_session(time: str, spark: SparkSession) -> datetime:
    """Has Spark parse a time, so that one without a zone is in the session's zone, as it is for Delta Lake."""
    parsed = functions.unix_micros(functions.try_to_timestamp(functions.lit(time)))
    (micros,) = spark.range(1).select(parsed).collect()[0]
    if micros is None:
        raise InvalidError(f"Spark cannot read the time {time!r}")
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros)


def version_of(options: Mapping[str, str], zone: SparkSession | str) -> str | datetime | None:
    """The version that the options ask for, or None for the head. `zone` is a time zone, or a session that has one."""
    given = [_key(name) for name in VERSION_OPTIONS if _key(name) in options]
    if len(given) > 1:
        raise InvalidError("give only one of the options version, versionAsOf and timestampAsOf")
    if given != ["timestampasof"]:
        return options[given[0]] if given else None
    time = options["timestampasof"]
    return in_zone(time, zone) if isinstance(zone, str) else in_session(time, zone)


def at_version(options: Mapping[str, str], number: int) -> dict[str, str]:
    """The options with this version in place of the one that they ask for."""
    others = {key: value for key, value in options.items() if key not in map(_key, VERSION_OPTIONS)}
    return others | {"version": str(number)}


def snapshot_of(lake: Lake, options: Mapping[str, str], zone: SparkSession | str) -> Snapshot:
    version = version_of(options, zone)
    return lake.head() if version is None else lake.at(version)
