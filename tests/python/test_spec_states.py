"""A reader that follows format-spec/states.md, and uses none of ndlake's code, rebuilds what ndlake saved."""

import hashlib
import io
import json
import math
import re
import struct
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import reader
import scipy.sparse
from conftest import ROOT, same

import ndlake

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Sparse")

BUILTINS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, int, float, str)}


class Sparse(NamedTuple):
    """A sparse array as its note and all its cells."""

    note: dict
    cells: np.ndarray


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def note_in(attributes, name):
    note = attributes.get(f"_ndlake:{name}")
    return note if isinstance(note, dict) else {}


def holds(note, stored):
    if not isinstance(stored, np.ndarray):
        return note.get("of") == zlib.crc32(json.dumps(stored, sort_keys=True).encode())
    covered = stored.tobytes()
    if stored.dtype == object:
        texts = [text.encode() if isinstance(text, str) else text for text in stored.ravel()]
        covered = b"".join(len(text).to_bytes(4, "little") + text for text in texts)
    return note.get("of") == zlib.crc32(covered if stored.size <= 16384 else b"", stored.size % 2**32)


def empty_dict(kind):
    match kind:
        case ["OrderedDict", metadata]:
            ordered = OrderedDict()
            if metadata is not None:
                ordered._metadata = decode(metadata)
            return ordered
        case ["defaultdict", factory]:
            return defaultdict(BUILTINS[factory])
        case ["Counter", None]:
            return Counter()
    return {}


def decode(encoded, array_at=None):
    """Section 2."""
    match encoded:
        case None | bool() | str() | int():
            return encoded
        case ["int", digits]:
            return int(digits, 16)
        case ["float", digits]:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["complex", digits]:
            return complex(*struct.unpack(">dd", bytes.fromhex(digits)))
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["scalar", dtype, digits]:
            return np.frombuffer(bytes.fromhex(digits), dtype_named(dtype))[0]
        case ["range", start, stop, step]:
            return range(start, stop, step)
        case ["list" | "tuple" | "set" | "frozenset" as kind, items]:
            return BUILTINS[kind](decode(item, array_at) for item in items)
        case ["deque", items, maxlen]:
            return deque((decode(item, array_at) for item in items), maxlen)
        case ["dict", kind, pairs]:
            mapping = empty_dict(kind)
            for key, value in pairs:
                mapping[decode(key)] = decode(value, array_at)
            return mapping
        case ["Size", items, None]:
            return torch.Size(items)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["device", name]:
            return torch.device(name)
        case ["array", place, _]:
            return array_at(place)
    raise ValueError(f"unknown encoded value {encoded}")


def escaped(key):
    start = re.sub("[^A-Za-z0-9_.-]", "_", str(key)[:64])
    return f"{start}~{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}"


class States:
    """The newest version of a lake. A group is given by its prefix."""

    def __init__(self, path):
        self.lake = reader.Lake(path)
        self.version = self.lake.refs()["main"]
        self.tensors = self.lake.tensors(self.version)
        catalog = self.lake._row(self.lake.versions[self.version]["catalog"])["catalog"]
        entries = self.lake._entries(catalog, "catalog")
        self.attributes = {entry["name"]: json.loads(entry["attributes"]) for entry in entries}

    def cells(self, name):
        stored = self.lake.read(self.version, name)
        return stored if stored.dtype == object else stored.view(dtype_named(self.tensors[name]["dtype"]))[..., 0]

    def array(self, name):
        """Section 3."""
        cells = self.cells(name)
        note = note_in(self.attributes[name], "sparse")
        libraries = ["sparse"] if any(self.tensors[name]["fill"]) else ["sparse", "scipy.sparse", "torch"]
        is_sparse = note.get("library") in libraries and note["rank"] == cells.ndim and cells.dtype != object
        return Sparse(note, cells) if is_sparse else cells

    def group_note(self, prefix):
        return note_in(self.attributes.get(prefix or "/", {}), "saved")

    def shown_attributes(self, prefix):
        attributes = self.attributes[prefix or "/"]
        for key, stored in attributes.items():
            dtype = attributes.get(f"_dtype:{key}", "string")
            if not key.startswith(("_dtype:", "_ndlake:")) and prefix + key not in self.tensors:
                yield key, stored if dtype == "string" else np.array(stored, object).astype(dtype_named(dtype))

    def attribute_value(self, name, stored, note, unused):
        def part(place):
            unused.remove(name + place)
            return self.array(name + place)

        return decode(note["value"], part) if holds(note, stored) else stored

    def tensor_value(self, name, note):
        cells = self.cells(name)

        def row(place):
            index, rank = place
            return cells.reshape(-1, *cells.shape[cells.ndim - rank :])[index, ...]

        if holds(note, cells):
            return decode(note["value"], row)
        if kind := self.attributes[name].get("python_type"):
            return tuple(cells.tolist()) if kind == "tuple" else cells.tolist()
        return self.array(name)

    def place(self, name, note, text=None):
        """The prefix of the dict that has an item or a group, and its key there."""
        if "key" not in note or not f"/{name}".endswith(f"/{(key := decode(note['key']))}"):
            text = name.rpartition("/")[2] if text is None else text
            key = int(text) if re.fullmatch("0|[1-9][0-9]*", text) else text
        return name.removesuffix(str(key)), key

    def saved_dict(self, root=""):
        """Section 1."""
        below = [name for name in self.attributes if name.startswith(root)]
        unused = [name for name in below if name in self.tensors and "_ndlake:file" not in self.attributes[name]]
        items = []
        for prefix in (name.removeprefix("/") for name in below if name not in self.tensors):
            for text, stored in self.shown_attributes(prefix):
                note = self.group_note(prefix).get("entries", {}).get(text, {})
                value = self.attribute_value(prefix + text, stored, note, unused)
                items.append((note, self.place(prefix + text, note, text), value))
        for name in unused:
            note = note_in(self.attributes[name], "saved")
            items.append((note, self.place(name, note), self.tensor_value(name, note)))
        dicts = {root: empty_dict(self.group_note(root).get("kind"))}

        def dict_at(prefix):
            if prefix not in dicts:
                note = self.group_note(prefix)
                outer, key = self.place(prefix[:-1], note)
                dicts[prefix] = dict_at(outer)[key] = empty_dict(note.get("kind"))
            return dicts[prefix]

        for _, (prefix, key), value in sorted(items, key=lambda item: item[0].get("at", [math.inf])):
            dict_at(prefix)[key] = value
        return dicts[root]

    def checkpoint(self, prefix=""):
        """Section 4. The values by their paths."""
        values = {}
        for name in self.tensors:
            note = note_in(self.attributes[name], "dcp")
            if not note or "python_type" in self.attributes[name]:
                continue
            key, path = ".".join(map(str, note["path"])), note["path"]
            if "exact" in note:
                key, path = json.loads(note["exact"])
            if name not in (f"{prefix}{key}", prefix + escaped(key)):
                continue
            value = self.cells(name)
            if note["is_bytes"] and value.dtype == np.uint8 and value.ndim == 1:
                value = torch.load(io.BytesIO(value.tobytes()), weights_only=True)
            elif value.dtype == ml_dtypes.float4_e2m1fn:
                halves = value.view(np.uint8)
                pairs = halves[..., ::2] | halves[..., 1::2] << 4
                value = pairs.reshape(()) if note.get("is_scalar") else pairs
            values[tuple(path)] = value
        return values


def assert_rebuilt(found, saved):
    """Equal in types, order and bits, with NumPy's arrays for PyTorch's."""
    if isinstance(saved, torch.Tensor):
        is_bfloat = saved.dtype == torch.bfloat16
        saved = saved.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else saved.numpy()
    assert type(found) is type(saved)
    if isinstance(saved, np.ndarray):
        assert same(found, saved)
    elif isinstance(saved, dict):
        assert_rebuilt(list(found.items()), list(saved.items()))
        for detail in ("_metadata", "default_factory"):
            assert getattr(found, detail, None) == getattr(saved, detail, None)
    elif isinstance(saved, list | tuple):
        for pair in zip(found, saved, strict=True):
            assert_rebuilt(*pair)
    else:
        assert repr(found) == repr(saved)


def save_checkpoint(state, path, group=""):
    dcp.save(state, storage_writer=ndlake.torch.Writer(path, group))


STATES = {
    "dicts": {
        "z": {"b": np.arange(3), "a": {"text": "x", "deep": np.eye(2, dtype="f2")}},
        "empty": {},
        "model": torch.nn.BatchNorm1d(2).to(torch.bfloat16).state_dict(),
        "counts": Counter(b=2, a=1),
        "lists": defaultdict(list, a=[1]),
        "ordered": OrderedDict(),
    },
    "sequences": {
        "ints": [[1, 2], [3, 4]],
        "pair": (1.5, 2.5),
        "mixed": [(1, 2.5), (True, 1j)],
        "long": list(range(20000)),
        "empty": [(), []],
        "ragged": [[1], [2, 3]],
        "stacked": [(np.zeros(2), np.ones(2)), (np.full(2, 2.0), np.full(2, 3.0))],
        "stacked_large": [np.zeros(9000, "u1"), np.ones(9000, "u1")],
        "parts": ("é", torch.ones(2), [{"w": np.arange(20), 3: 1e-7}]),
        "typed": [np.array(1), np.array(np.inf)],
        "scalars": [np.float32(1), np.int8(2)],
        "others": [{1}, frozenset({"a"}), deque([1.5], 3), range(1, 9, 2), b"\0", -(2**70), torch.Size([2])],
        "range": range(3),
        "blobs": [b"ab", b"c\0"],
    },
    "keys": {
        1: {0: 1, "0 ": "x", "007": 2, 5: "five"},
        "2": {"3": "text", -1: np.ones(1)},
        "a/b": {"c/d": 1, "e/f": "text", "": "nameless"},
        "a": {"g": 1},
        "odd": {None: 1, True: "yes", 2.5: {b"k": 1}, (1, "x/y"): 2, 2**60: 3},
    },
    "plain": {
        "numbers": {"int": 7, "bool": True, "zero": -0.0, "nan": math.nan, "complex": 1 - 2j, "huge": 2**70},
        "texts": {"bytes": b"a\0", "text": "snow ☃", "nan": "NaN", "list": ["a", "b"]},
        "none": None,
        "torch": {"dtype": torch.float16, "device": torch.device("cpu")},
    },
}


@pytest.mark.parametrize("name, group", [*((name, "run/1") for name in STATES), ("keys", "")])
def test_a_saved_dict_is_rebuilt(path, name, group):
    ndlake.open(path).save(STATES[name], group=group)
    assert_rebuilt(States(path).saved_dict(group and f"{group}/"), STATES[name])


def test_the_example_is_what_is_written(path):
    rows = re.findall(r"^\| `(\S+)` \| `(\{.*\})` \|$", (ROOT / "format-spec/states.md").read_text(), re.M)
    ndlake.open(path).save({"step": 7, "opt": {0: np.zeros(2), "betas": (0.9, 1)}, "mix": ["a", np.ones(20)]})
    assert States(path).attributes == {name: json.loads(text) for name, text in rows}


def test_notes_give_way_to_later_changes(path):
    lake = ndlake.open(path)
    lake.save({"betas": (0.9, 1), "names": ("a", np.ones(1)), -1: np.ones(1)})
    with lake.commit() as tx:
        tx["betas"][0] = 0.5
        tx.set_group_attrs("", {"names": "none", "x/y": 1})
        del tx["names/1"]
        tx.rename("-1", "4")
    expected = {"betas": (0.5, 1.0), "names": "none", 4: np.ones(1), "x/y": 1}
    assert_rebuilt(States(path).saved_dict(), expected)
    assert_rebuilt(lake.load(nested=True), expected)


def test_tied_weights_are_a_tensor_under_each_name(path):
    weight = torch.arange(2048.0)
    state = {"embedding": weight, "head": {"weight": weight}}
    ndlake.open(path).save(state, group="saved")
    save_checkpoint(state, path, "sharded")
    states = States(path)
    assert_rebuilt(states.saved_dict("saved/"), state)
    assert states.tensors["saved/embedding"]["map"] == states.tensors["saved/head/weight"]["map"]
    assert_rebuilt(states.checkpoint("sharded/"), {("embedding",): weight, ("head", "weight"): weight})


def test_sparse_arrays_have_their_notes(path):
    cells = np.diag([1.0, 0.0, 3.0, 4.0])
    blocked = {"layout": "sparse_bsr", "dense_dims": 0, "index": "int64", "block": [2, 1]}
    cases = [
        (scipy.sparse.csr_array(cells), "scipy.sparse", {"format": "csr", "kind": "array"}),
        (
            scipy.sparse.bsr_matrix(cells, blocksize=(2, 2)),
            "scipy.sparse",
            {"format": "bsr", "kind": "matrix", "block": [2, 2]},
        ),
        (torch.tensor(cells).to_sparse(1), "torch", {"layout": "sparse_coo", "dense_dims": 1}),
        (torch.tensor(cells).to_sparse_bsr((2, 1)), "torch", blocked),
    ]
    arrays = [array for array, _, _ in cases]
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.save({"tensors": dict(enumerate(arrays)), "parts": arrays})
        tx.write("dense", cells, layout="csf")
    states = States(path)
    found = states.saved_dict()
    for index, (_, library, fields) in enumerate(cases):
        for array in (found["tensors"][index], found["parts"][index]):
            assert array.note == {"library": library, "rank": 2} | fields
            assert same(array.cells, cells)
    assert note_in(states.attributes["dense"], "sparse") == {"library": "numpy"}
    assert_rebuilt(found["dense"], cells)


def test_a_sparse_array_of_pydata_keeps_its_fill_value(path):
    sparse = pytest.importorskip("sparse")
    ndlake.open(path).save({"x": sparse.DOK((3,), {(1,): 5.0}, fill_value=2.0)})
    found = States(path).saved_dict()["x"]
    assert found.note == {"library": "sparse", "rank": 1, "format": "dok", "axes": []}
    assert found.cells.tolist() == [2.0, 5.0, 2.0]


def test_a_checkpoint_is_rebuilt(path):
    weight = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    pairs = torch.tensor([0x21, 0x43], dtype=torch.uint8)
    odd_keys = ["a/b", "http://x/é", "..", "tab\t'", "k" * 1100, "x~" + "0" * 24]
    state = {
        "model": {"layer.weight": weight, 0: torch.tensor(1)},
        "groups": [{"lr": 0.1, "betas": (0.9, 1)}, {"params": [0, 1]}],
        "float4": {"pairs": pairs.view(torch.float4_e2m1fn_x2), "one": pairs[0].view(torch.float4_e2m1fn_x2)},
        "name": None,
    }
    save_checkpoint(state | dict.fromkeys(odd_keys, weight), path, "run")
    expected = {
        ("model", "layer.weight"): weight,
        ("model", "0"): torch.tensor(1),
        ("groups", 0, "lr"): 0.1,
        ("groups", 0, "betas"): (0.9, 1),
        ("groups", 1, "params"): [0, 1],
        ("float4", "pairs"): pairs,
        ("float4", "one"): pairs[0],
        ("name",): None,
    } | {(key,): weight for key in odd_keys}
    states = States(path)
    found = states.checkpoint("run/")
    assert found.keys() == expected.keys()
    assert_rebuilt({steps: found[steps] for steps in expected}, expected)
    assert [key for key in odd_keys if f"run/{escaped(key)}" not in states.tensors] == ["a/b"]


def test_a_checkpoint_has_only_its_own_tensors(path):
    save_checkpoint(dict.fromkeys(["kept", "gone"], torch.ones(1)), path)
    save_checkpoint(dict.fromkeys(["kept", "renamed", "overwritten"], torch.ones(1)), path)
    save_checkpoint({"inner": torch.ones(1)}, path, "sub")
    with ndlake.open(path).commit() as tx:
        tx.rename("renamed", "elsewhere")
        tx.copy("sub/inner", "copy/inner")
        tx.save({"overwritten": 1, "data": np.ones(1)})
    states = States(path)
    assert list(states.checkpoint()) == [("kept",)]
    assert list(states.checkpoint("sub/")) == list(states.checkpoint("copy/")) == [("inner",)]
