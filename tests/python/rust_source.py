"""Reads enough of Rust's source to tell which files of a crate use which."""

import re
from collections import defaultdict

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
    """The text of a file without its comments, strings and characters."""
    return NOT_CODE.sub(" ", file.read_text())


def without_comments(file):
    return NOT_CODE.sub(lambda piece: " " if piece[0].startswith("/") else piece[0], file.read_text())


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
