"""Dependencies point one way: in the order of the table in docs/architecture.md, and never in a cycle.

`python tests/python/test_layers.py [ROOT]` prints what breaks that in a checkout.
"""

import ast
import graphlib
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path, PurePosixPath

import pytest
from rust_source import Crate, code, without_comments

ROOT = Path(__file__).resolve().parents[2]
CF_ATTRIBUTE = re.compile(r"\b(?:scale_factor|add_offset|_FillValue|missing_value|_Unsigned|valid_range|calendar)\b")


def cycles(graph):
    """Cycles as text, until the graph has none left: each one found loses an edge."""
    graph = {node: sorted(graph[node]) for node in sorted(graph)}
    while True:
        try:
            return graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][:0:-1]
            graph[cycle[-1]].remove(cycle[0])
            first = cycle.index(min(cycle))
            yield " -> ".join(cycle[first:] + cycle[: first + 1])


def rust_cycles(source):
    return sorted({cycle for graph in Crate(source).graphs() for cycle in cycles(graph)})


def python_cycles(package):
    """Imports inside functions and under TYPE_CHECKING count too."""
    files = {(package.name, *file.relative_to(package).with_suffix("").parts): file for file in package.rglob("*.py*")}
    modules = {".".join(parts).removesuffix(".__init__") for parts in files}
    graph = defaultdict(set)
    for parts, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())) if file.suffix == ".py" else ():
            used = graph[".".join(parts).removesuffix(".__init__")]
            if isinstance(node, ast.Import):
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = ".".join([*parts[: -node.level], *filter(None, [node.module])])
                used.update(name if (name := f"{base}.{alias.name}") in modules else base for alias in node.names)
    return list(cycles(graph))


def manifest(folder):
    return tomllib.loads((folder / "Cargo.toml").read_text())


def members(root):
    return manifest(root)["workspace"]["members"]


def sources(root):
    return [root / member / "src" for member in members(root)]


def documented_rows(root):
    """The row number of each folder in the table. A bare name lies beside the folder before it in its row."""
    table = re.search(r"^\| folder \| job \|\n.*\n((?:\|.*\n)+)", (root / "docs/architecture.md").read_text(), re.M)
    rows = {}
    for number, line in enumerate(table[1].splitlines()):
        parent = PurePosixPath()
        for name in re.findall(r"`([^`]+)`", line.split("|")[1]):
            folder = PurePosixPath(name) if "/" in name else parent / name
            rows[str(folder)] = number
            parent = folder.parent
    return rows


def rows_of(member, rows):
    """A crate has its own row, if any, and those of its folders."""
    return [number for folder, number in rows.items() if PurePosixPath(folder).is_relative_to(member)]


def listed_folder(file, rows):
    """The innermost folder of the table that holds a file, or None. `x.rs` is a part of the folder `x`."""
    module = PurePosixPath(file).with_suffix("")
    return next((str(folder) for folder in (module, *module.parents) if str(folder) in rows), None)


def table_gaps(root, rows):
    """A crate without a row of its own must have one for each of its folders."""
    yield from (f"{folder} is in the table, but does not exist" for folder in rows if not (root / folder).is_dir())
    for member in members(root):
        if not rows_of(member, rows):
            yield f"{member} is not in the table"
        elif member not in rows:
            folders = [f"{member}/src/{path.name}" for path in (root / member / "src").iterdir() if path.is_dir()]
            yield from (f"{folder} is not in the table" for folder in folders if folder not in rows)


def crates_out_of_order(root, rows):
    """Dev-dependencies do not count."""
    shared = manifest(root)["workspace"].get("dependencies", {})
    manifests = {member: manifest(root / member) for member in members(root) if rows_of(member, rows)}
    by_package = {own["package"]["name"]: member for member, own in manifests.items()}
    for member, own in manifests.items():
        for section in (own, *own.get("target", {}).values()):
            for name, details in section.get("dependencies", {}).items():
                if isinstance(details, dict) and details.get("workspace"):
                    details = shared[name]
                used = by_package.get(details.get("package", name) if isinstance(details, dict) else name)
                if used and max(rows_of(used, rows)) >= min(rows_of(member, rows)):
                    yield f"{member} depends on {used}, which is not above it"


def folders_out_of_order(root, member, rows):
    """A file that is in no row, such as `core/src/handle.rs`, passes on what it uses to those that use it."""
    files, _ = Crate(root / member / "src").graphs()
    folders = {file: listed_folder(f"{member}/src/{file}", rows) for file in {*files}.union(*files.values())}
    for user in filter(folders.get, list(files)):
        trails = [[user]]
        seen = {user}
        for trail in trails:
            for used in sorted(files[trail[-1]] - seen):
                seen.add(used)
                if folders[used] is None:
                    trails.append([*trail, used])
                elif rows[folders[used]] > rows[folders[user]]:
                    yield f"{folders[user]} uses {folders[used]}, which is below it: {' -> '.join([*trail, used])}"


def order_breaks(root):
    rows = documented_rows(root)
    found = [*table_gaps(root, rows), *crates_out_of_order(root, rows)]
    for member in members(root):
        if any(folder.startswith(f"{member}/") for folder in rows):
            found += folders_out_of_order(root, member, rows)
    return sorted(found)


def made_up(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("source", sources(ROOT), ids=lambda source: source.parent.name)
def test_no_file_or_folder_of_a_crate_is_in_a_cycle(source):
    found = rust_cycles(source)
    assert not found, "\n".join(["each of these uses the next:", *found])


def test_no_python_module_is_in_a_cycle():
    found = python_cycles(ROOT / "python/ndlake")
    assert not found, "\n".join(["each of these imports the next:", *found])


def test_crates_and_folders_keep_the_documented_order():
    found = order_breaks(ROOT)
    assert not found, "\n".join(["the code and the table in docs/architecture.md disagree:", *found])


@pytest.mark.parametrize("crate", ["array", "core"])
def test_the_crates_below_dataset_name_no_cf_attribute(crate):
    files = sorted((ROOT / crate / "src").rglob("*.rs"))
    named = {str(file.relative_to(ROOT)): CF_ATTRIBUTE.findall(without_comments(file)) for file in files}
    assert {file: names for file, names in named.items() if names} == {}


def test_no_crate_hides_a_public_item():
    files = [file for source in sources(ROOT) for file in source.rglob("*.rs")]
    assert [str(file.relative_to(ROOT)) for file in files if "doc(hidden)" in code(file)] == []


@pytest.mark.parametrize(
    "file, text, cycle",
    [
        ("low/b.rs", "use super::a::A;", "low/a.rs -> low/b.rs -> low/a.rs"),
        ("low/b.rs", 'fn f() { crate::low::a::A::new(\'"\', "") }', "low/a.rs -> low/b.rs -> low/a.rs"),
        ("low/b.rs", "use crate::{low::{self}, Renamed};", "low/a.rs -> low/b.rs -> low/a.rs"),
        ("low/b.rs", "mod inner { use super::super::*; fn f(_: A) {} }", "low/a.rs -> low/b.rs -> low/a.rs"),
        ("low/b.rs", "fn f() { crate::shout!() }", "low/a.rs -> low/b.rs -> low/a.rs"),
        ("low/b.rs", "use crate::high::d::D;", "high -> low -> high"),
        ("low/b.rs", '// crate::Renamed\nconst S: &str = r#"" crate::Renamed"#;', None),
        ("low/b.rs", "#[cfg(test)]\nmod tests { fn f() {} use crate::Renamed; }", None),
        ("low/a.rs", "use super::LIMIT;", None),
    ],
)
def test_cycles_are_found_in_a_made_up_crate(file, text, cycle, tmp_path):
    files = {
        "lib.rs": "mod high; mod low; pub use low::A as Renamed; #[cfg(test)] mod absent;",
        "low/mod.rs": "pub mod a; mod b; pub use a::*; const LIMIT: u8 = 1;",
        "low/a.rs": "pub struct A(super::b::B); #[macro_export] macro_rules! shout { () => {} }",
        "low/b.rs": "pub struct B;",
        "high/mod.rs": "mod c; pub mod d;",
        "high/c.rs": "use crate::low::A;",
        "high/d.rs": "pub struct D;",
    }
    assert rust_cycles(made_up(tmp_path, files | {file: files[file] + text})) == ([cycle] if cycle else [])


def test_cycles_are_found_in_a_made_up_package(tmp_path):
    files = {"__init__.py": "from p.a import A", "a.py": "from p import b", "b.py": "def f():\n from .a import A"}
    assert python_cycles(made_up(tmp_path / "p", files)) == ["p.a -> p.b -> p.a"]


MADE_UP_WORKSPACE = {
    "docs/architecture.md": """
| folder | job |
|---|---|
| `base/src/low`, `beside` | what `top` needs |
| `base/src/high` | |
| `top/src/inner` | |
| `top` | |
| `left`, `right` | |
""",
    "Cargo.toml": """
[workspace]
members = ["base", "top", "left", "right"]
[workspace.dependencies]
x-base = { path = "base" }
alias = { path = "top", package = "x-top" }
""",
    "base/Cargo.toml": '[package]\nname = "x-base"\n[dependencies]\nserde = "1"\n',
    "base/src/lib.rs": "mod low; mod beside; mod high; mod loose; pub use high::High;",
    "base/src/low/mod.rs": "pub struct Low(crate::beside::Beside);",
    "base/src/beside/mod.rs": "pub struct Beside;",
    "base/src/high/mod.rs": "pub struct High(crate::low::Low);",
    "base/src/loose.rs": "pub struct Loose(crate::High);",
    "top/Cargo.toml": '[package]\nname = "x-top"\n[dependencies]\nx-base.workspace = true\n',
    "top/src/lib.rs": "mod inner; mod rest;",
    "top/src/inner/mod.rs": "pub struct Inner;",
    "top/src/rest/mod.rs": "pub struct Rest(crate::inner::Inner);",
    "left/Cargo.toml": '[package]\nname = "x-left"\n[dependencies]\nalias.workspace = true\n',
    "right/Cargo.toml": '[package]\nname = "x-right"\n',
}


@pytest.mark.parametrize(
    "file, text, complaint",
    [
        ("base/Cargo.toml", "alias.workspace = true", "base depends on top, which is not above it"),
        ("base/Cargo.toml", "[target.'cfg(unix)'.dependencies]\nx-top.path = '../top'", "base depends on top"),
        ("left/Cargo.toml", "x-right.path = '../right'", "left depends on right, which is not above it"),
        ("base/Cargo.toml", "[dev-dependencies]\nalias.workspace = true", None),
        ("base/src/beside/mod.rs", "use crate::High;", "base/src/beside uses base/src/high, which is below it"),
        ("base/src/low/mod.rs", "use crate::loose::Loose;", "low/mod.rs -> loose.rs -> high/mod.rs"),
        ("base/src/low/mod.rs", "#[cfg(test)] mod tests { use crate::High; }", None),
        ("top/src/inner/mod.rs", "use crate::rest::Rest;", "top/src/inner uses top, which is below it"),
        ("base/src/new/mod.rs", "", "base/src/new is not in the table"),
        ("docs/architecture.md", "| `gone` | |\n", "gone is in the table, but does not exist"),
    ],
)
def test_breaks_of_the_order_are_found_in_a_made_up_workspace(file, text, complaint, tmp_path):
    files = MADE_UP_WORKSPACE | {file: MADE_UP_WORKSPACE.get(file, "") + text}
    found = order_breaks(made_up(tmp_path, files))
    assert [complaint in line for line in found] == ([True] if complaint else []), found


def test_a_crate_that_the_table_lacks_is_found(tmp_path):
    table = MADE_UP_WORKSPACE["docs/architecture.md"].replace(", `right`", "")
    root = made_up(tmp_path, MADE_UP_WORKSPACE | {"docs/architecture.md": table})
    assert order_breaks(root) == ["right is not in the table"]


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else ROOT
    found = [f"{source.parent.name}: {cycle}" for source in sources(root) for cycle in rust_cycles(source)]
    sys.exit("\n".join(found + python_cycles(root / "python/ndlake") + order_breaks(root)) or None)
