"""What people see: summaries for terminals and notebooks, and progress."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from itertools import zip_longest

#: The most tensors or attributes that a summary lists.
ROWS = 20
#: The seconds between two reports of progress.
_INTERVAL = 0.25

#: A title, and the rows of a table.
Summary = tuple[str, Sequence[Sequence[str]]]


def text(title: str, rows: Sequence[Sequence[str]]) -> str:
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"<{title}>", *lines])


def html(title: str, rows: Sequence[Sequence[str]]) -> str:
    table = ""
    for row in rows:
        cells = "".join(f'<td style="text-align: left">{escape(cell)}</td>' for cell in row)
        table += f"<tr>{cells}</tr>"
    return f"<div><b>{escape(title)}</b><table>{table}</table></div>"


def _show(done: dict[str, int]) -> None:
    cells, read, written = (done[key] / 2**20 for key in ("bytes_processed", "bytes_fetched", "bytes_written"))
    print(
        f"\r{cells:,.0f} MiB of cells, {read:,.0f} MiB fetched, {written:,.0f} MiB written",
        end="",
        file=sys.stderr,
        flush=True,
    )


@contextmanager
def progress(stats: Callable[[], dict[str, int]], report: Callable[[dict[str, int]], object] | None) -> Iterator[None]:
    """Reports how far `stats` have grown, at intervals during the block and once at its end."""
    before = stats()
    ended = threading.Event()

    def tell() -> None:
        # `max_chain` is a maximum, so its growth would mean nothing.
        totals = {key: count for key, count in stats().items() if key != "max_chain"}
        (report or _show)({key: count - before[key] for key, count in totals.items()})

    def watch() -> None:
        while not ended.wait(_INTERVAL):
            tell()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        tell()
        if report is None:
            print(file=sys.stderr)
