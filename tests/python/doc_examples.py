"""Runs the examples of a page of the docs in the current folder, and checks what they print.

A block of `sh`, `python` or `sql` is an example, and SQL runs on the lake in the folder `lake`. If a `text` block comes
right after it, that is its output, in which `...` stands for any text. Any other example must print nothing.
A shell's output includes its standard error. Blocks of other kinds, such as `console`, are not run.
"""

import contextlib
import doctest
import io
import re
import subprocess
from typing import NamedTuple

EXAMPLE = re.compile(r"^```(sh|sql|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)


class Example(NamedTuple):
    language: str
    code: str
    output: str
    line: int


def examples(page):
    text = page.read_text()
    return [
        Example(found[1], found[2], found[3] or "", text.count("\n", 0, found.start()) + 1)
        for found in EXAMPLE.finditer(text)
    ]


def output_of(example, names):
    if example.language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example.code, names)
        return printed.getvalue()
    is_sql = example.language == "sql"
    command = ["ndlake", "sql", "lake"] if is_sql else ["bash", "-euc", example.code]
    done = subprocess.run(
        command, input=example.code if is_sql else "", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, f"the example at line {example.line} failed:\n{done.stdout}"
    return done.stdout


def matches(shown, printed):
    """The width of a table's columns may depend on what `...` leaves out, so runs of spaces and dashes count as one."""
    shown, printed = (re.sub("-{3,}", "---", text).strip() for text in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def check_page(page, **names):
    """`names` are the variables that the page's Python takes as given."""
    wrong = []
    for example in examples(page):
        assert example.output.strip() != "...", f"the output at line {example.line} of {page.name} says nothing"
        printed = output_of(example, names)
        if not matches(example.output, printed):
            wrong.append(f"The example at line {example.line} of {page.name} prints:\n{printed}")
    assert not wrong, "\n".join(wrong)
