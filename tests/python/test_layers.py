"""Dependencies point one way: no file, folder or Python module is in an import cycle.

`python tests/python/test_layers.py [ROOT]` prints the cycles of a checkout.
"""

import ast
import graphlib
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.S)
PIECE = re.compile(
    r"""(?P<test>\#\[cfg\(test\)\]\s*(?:\#\[[^]]*\]\s*)*)? (?P<pub>\bpub\s*(?:\([^)]*\)\s*)?)?
        (?: \bmod\s+(?P<module>\w+)\s*[;{] | \buse\s+(?P<tree>[^;<]+); )
    | (?P<exported>\#\[macro_export\]\s*(?:\#\[[^]]*\]\s*)*)?
        \b(?:struct|enum|trait|type|(?:const\s+)?fn|const|(?<!')static|macro_rules!)\s+(?P<item>\w+)
    | (?<![\w.])(?P<path>\w+(?:::\w+)*) | [{}]""",
    re.X,
)


def code(file):
    return NOT_CODE.sub(" ", file.read_text())


def leaves(tree):
    """The paths of a `use` tree, each with the name that it binds."""
    prefixes, path = [()], ()
    for word, alias in re.findall(r"(\w+|[{},*])(?:\s+as\s+(\w+))?", tree + ","):
        if word == "{":
            prefixes.append(prefixes[-1] + path)
        elif word not in ",}":
            path += (word,)
            name = alias
            continue
        elif path:
            whole = prefixes[-1] + (() if path == ("self",) else path)
            yield name or whole[-1], whole
        if word == "}":
            prefixes.pop()
        path = ()


class Crate:
    """The names that each module defines, imports and mentions. A module is the tuple of its path."""

    def __init__(self, source):
        self.source, self.files, self.mentions = source, {}, []
        self.items, self.imports, self.globs = set(), {}, defaultdict(list)
        self.read((), source / ("lib.rs" if (source / "lib.rs").exists() else "main.rs"))

    def read(self, module, file):
        self.files[module], scopes = file, [module]  # One for each open brace; None in tests.
        for piece in PIECE.finditer(code(file)):
            scope = None if piece["test"] else scopes[-1]
            inner = (*scope, piece["module"]) if piece["module"] and scope is not None else scope
            if piece[0].endswith("{"):
                scopes.append(inner)
                self.files.setdefault(inner, file)
            elif piece[0] == "}":
                scopes.pop()
            elif scope is None:
                continue
            elif piece["module"]:
                stem = self.source.joinpath(*inner)
                self.read(inner, stem / "mod.rs" if (stem / "mod.rs").exists() else stem.with_suffix(".rs"))
            elif piece["tree"]:
                for name, path in leaves(piece["tree"]):
                    if name == "*":
                        self.globs[scope].append(path[:-1])
                    elif path != (name,):
                        self.imports[scope, name] = path
                    # To pass a name on is not to depend on it.
                    if not piece["pub"]:
                        self.mentions.append((scope, path))
            elif piece["item"]:
                self.items.add((scope, piece["item"]))
                if piece["exported"] and scope:
                    self.imports[(), piece["item"]] = (*scope, piece["item"])
            elif piece["path"]:
                self.mentions.append((scope, tuple(piece["path"].split("::"))))

    def home(self, module, path, seen=()):
        """The module that defines the item at `path`, if this crate does."""
        if not path or (module, path[0]) in seen:
            return None
        name, rest = path[0], path[1:]
        inner = {"crate": (), "self": module, "super": module[:-1]}.get(name, (*module, name))
        if inner in self.files and rest:
            return self.home(inner, rest, seen)
        seen = (*seen, (module, name))
        if (module, name) in self.imports:
            return self.home(module, self.imports[module, name] + rest, seen)
        if (module, name) in self.items:
            return module
        homes = (self.home(module, glob + path, seen) for glob in self.globs[module])
        return next((home for home in homes if home is not None), None)

    def graphs(self):
        """What each file uses, and what each file or folder uses among those beside it."""
        files, siblings = defaultdict(set), defaultdict(set)
        for module, path in set(self.mentions):
            if (home := self.home(module, path)) is None or self.files[home] == self.files[module]:
                continue
            user, used = (self.files[end].relative_to(self.source) for end in (module, home))
            files[user.as_posix()].add(used.as_posix())
            depth = 1 + [a == b for a, b in zip(user.parts, used.parts, strict=False)].index(False)
            siblings["/".join(user.parts[:depth])].add("/".join(used.parts[:depth]))
        return files, siblings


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


def sources(root):
    members = tomllib.loads((root / "Cargo.toml").read_text())["workspace"]["members"]
    return [root / member / "src" for member in members]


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


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else ROOT
    found = [f"{source.parent.name}: {cycle}" for source in sources(root) for cycle in rust_cycles(source)]
    sys.exit("\n".join(found + python_cycles(root / "python/ndlake")) or None)
