"""Histories: a setup and a list of operations, drawn from a seed. Any sub-list of a history is a history."""

import random
from dataclasses import MISSING, dataclass, fields, replace

from label_model import DIMS
from label_model_cells import PACKINGS, TIME_UNITS

LENGTH = 25
EPISODES = {"write": 50, "branch": 2, "merge": 7, "begin": 3, "commit": 4, "race": 10, "independent race": 7}
WRITES = {"append": 16, "insert": 10, "upsert": 12, "region": 16, "put": 20, "repack": 6, "rewrite": 5, "drop": 15}
FRONTS = {"xarray": 34, "files": 22, "raw": 26, "command": 15}
ORDERS = {"stored": 2, "reversed": 1, "shuffled": 1}
CHANCES = {"flaw": 0.15, "scalar": 0.2, "transposed": 0.4, "dask": 0.15, "keep_last": 0.25, "sql": 0.1}
# What may be wrong with each kind of write. The flaws of labels are valid in a write that owns the dimension.
FLAWS = {
    "append": ["wrong lat", "wrong packing", "missing variable"],
    "insert": ["wrong lat", "wrong packing", "missing variable", "stored time"],
    "upsert": ["wrong lat", "wrong packing", "missing variable"],
    "region": ["wrong lat", "wrong packing", "wrong time"],
    "put": ["wrong lat", "wrong time"],
    "repack": [],
    "rewrite": ["wrong lat", "wrong time"],
    "drop": ["wrong label"],
}


@dataclass(frozen=True)
class Setup:
    """The first version of the group."""

    group: str
    names: tuple  # the variables
    packings: tuple  # of each variable
    lat_first: tuple  # the variables that are stored on (lat, time)
    chunk: int  # time steps in a chunk
    chunked_time: bool  # whether the time coordinate has such chunks too
    time_units: str | None  # None for datetime64
    lat_packing: str


@dataclass(frozen=True, repr=False)
class Operation:
    """One step of a history. An index counts modulo the length of whatever it points into."""

    kind: str
    front: str = ""
    branch: int = 0  # an index into the branches, oldest first
    source: int = 0  # the branch that a merge takes from
    transaction: str = ""  # "begin" leaves the write in a new open transaction, and "join" in the newest open one
    names: tuple = ()
    dim: str = "time"
    stored: tuple = ()  # indices into the stored labels
    new: tuple = ()  # indices into the free time labels; for an append, the days between steps
    by: str = ""  # how a drop or a region names its steps
    keep_last: int | None = None
    time_order: str = "stored"
    lat_order: str = "stored"
    transposed: bool = False
    scalar: bool = False  # one step, whose time is a scalar coordinate
    with_static: bool = False  # new steps come with the stored variables that lack time
    dask: bool = False
    packing: str = ""  # of the variables that bring their own
    time_units: str = ""  # of a file
    flaw: str = ""
    sql: bool = False  # whether SQL reads the result too
    salt: int = 0  # seeds the shuffles and the places of NaN

    def __repr__(self):
        changed = [field.name for field in fields(self) if field.default not in (MISSING, getattr(self, field.name))]
        arguments = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"Operation({self.kind!r}{arguments})"


class Dice(random.Random):
    """Draws the parts of a history."""

    def weighted(self, weights, without=()):
        options = [option for option in weights if option not in without]
        return self.choices(options, [weights[option] for option in options])[0]

    def chance(self, name):
        return self.random() < CHANCES[name]

    def indices(self, least, most):
        count = self.randint(least, most)
        return tuple(self.randrange(20) for _ in range(count))

    def branch(self):
        return self.choice([0, 0, -1, -2])

    def setup(self):
        names = ("a", *(name for name in "bsm" if self.random() < 0.7))
        return Setup(
            group=self.choice(["", "era"]),
            names=names,
            packings=tuple(self.choice(list(PACKINGS)) for _ in names),
            lat_first=tuple(name for name in "ab" if self.random() < 0.4),
            chunk=self.randint(1, 3),
            chunked_time=self.random() < 0.3,
            time_units=self.choice([None, self.choice(list(TIME_UNITS))]),
            lat_packing=self.choice(["float64", "float64", "int16", "int16 falling"]),
        )

    def front(self, kind, transaction):
        if kind == "drop":
            return "raw" if transaction else self.python_or_command()
        unable = set()
        # `lake.append` commits by itself, and so cannot be a part of a transaction.
        if kind in ("insert", "upsert", "repack", "rewrite") or (kind == "append" and transaction):
            unable.add("raw")
        if kind == "repack":
            unable.add("xarray")
        if transaction:
            unable.add("command")
        return self.weighted(FRONTS, without=unable)

    def python_or_command(self):
        return "command" if self.weighted(FRONTS) == "command" else "raw"

    def steps(self, kind, front):
        """The fields that say which cells a write concerns."""
        names = tuple(self.sample(list(DIMS), self.randint(1, 2)))
        if kind == "append":
            return {"new": tuple(self.choices([1, 2, 3], k=self.randint(1, 3)))}
        if kind == "insert":
            return {"new": self.indices(1, 3)}
        if kind == "upsert":
            return {"names": names, "stored": self.indices(0, 2), "new": self.indices(0, 2)}
        if kind == "region":
            dim = self.choice(["time", "time", "time", "lat"])
            by = self.choice(["", "auto", "auto box"]) if front == "xarray" else ""
            return {"names": names, "dim": dim, "stored": self.indices(1, 3), "by": by}
        if kind == "drop":
            dim = self.choice(["time", "time", "time", "lat"])
            by = self.choice(["labels", "labels", "before", "keep_last", "steps"])
            return {"dim": dim, "stored": self.indices(1, 2), "by": by}
        if kind == "rewrite":
            return {"packing": self.choice(list(PACKINGS))}
        return {"names": names, "packing": self.choice(list(PACKINGS))}

    def form(self, kind, front):
        """The fields that say how labelled data arrives."""
        form = {"lat_order": self.weighted(ORDERS), "transposed": self.chance("transposed")}
        if kind != "append":
            form["time_order"] = self.weighted(ORDERS)
        if kind in ("append", "insert", "upsert", "region"):
            form["scalar"] = self.chance("scalar")
        if kind in ("append", "insert", "upsert"):
            form["with_static"] = self.random() < 0.3
        if kind in ("append", "insert") and self.chance("keep_last"):
            form["keep_last"] = self.randint(2, 6)
        if front == "xarray":
            form["dask"] = self.chance("dask")
        else:
            form["time_units"] = self.choice(list(TIME_UNITS))
        return form

    def flaw(self, kind, front):
        flaws = FLAWS[kind]
        if front == "raw":
            flaws = [flaw for flaw in flaws if flaw in ("missing variable", "wrong label")]
        if front == "xarray":
            flaws = [flaw for flaw in flaws if flaw != "wrong packing"]
        return self.choice(flaws) if flaws and self.chance("flaw") else ""

    def write(self, branch, transaction="", kind=None):
        kind = kind or self.weighted(WRITES)
        front = self.front(kind, transaction)
        details = self.steps(kind, front)
        if front != "raw" and kind != "drop":
            details |= self.form(kind, front)
        if front == "raw" and kind == "put":
            details["transposed"] = self.chance("transposed")
        # A refused write would spoil the transaction around it.
        if not transaction:
            details["flaw"] = self.flaw(kind, front)
        salt = self.randrange(100)
        return Operation(kind, front, branch, transaction=transaction, sql=self.chance("sql"), salt=salt, **details)

    def overwrite(self, name, branch, transaction):
        """A write that creates one variable or overwrites cells of it."""
        write = self.write(branch, transaction, self.choice(["put", "region"]))
        dim = self.choice(DIMS[name]) if write.kind == "region" else write.dim
        return replace(write, names=(name,), dim=dim, flaw="")

    def independent_writes(self, ours, theirs, transaction):
        """A write for each of two sides, which as a rule must not conflict."""
        sides = [(ours, transaction), (theirs, "")]
        turn = self.choice([1, -1])
        first, second = sides[::turn]
        if self.random() < 0.4:
            append = replace(self.write(*first, kind="append"), keep_last=None, with_static=False, flaw="")
            writes = [append, self.overwrite(self.choice("mn"), *second)]
        else:
            one, other = self.sample(list(DIMS), 2)
            writes = [self.overwrite(one, *first), self.overwrite(other, *second)]
        return writes[::turn]

    def any_writes(self, ours, theirs, transaction):
        """One or two writes for each of two sides."""
        writes = [self.write(ours, transaction)]
        if self.random() < 0.3:
            writes.append(self.write(ours, "join" if transaction else ""))
        writes.append(self.write(theirs))
        if self.random() < 0.3:
            writes.append(self.write(theirs))
        return writes

    def merge(self, one, other):
        branch, source = self.sample([one, other], 2)
        return Operation("merge", self.python_or_command(), branch, source, sql=self.chance("sql"))

    def race(self, writes):
        """Two sides that begin at one version and are then joined, by a late commit or by a merge."""
        if self.random() < 0.5:
            branch = self.branch()
            return [*writes(branch, branch, "begin"), Operation("commit", stored=(-1,))]
        # The newest branch is the last but one once it has a child.
        parent, parent_afterwards = self.choice([(0, 0), (-1, -2)])
        fork = Operation("branch", self.python_or_command(), parent)
        return [fork, *writes(-1, parent_afterwards, ""), self.merge(-1, parent_afterwards)]

    def episode(self):
        match self.weighted(EPISODES):
            case "write":
                return [self.write(self.branch())]
            case "branch":
                return [Operation("branch", self.python_or_command(), self.branch())]
            case "merge":
                return [self.merge(-1, self.choice([0, -2]))]
            case "begin":
                return [self.write(self.branch(), "begin")]
            case "commit":
                return [Operation("commit", stored=self.indices(1, 1))]
            case "race":
                return self.race(self.any_writes)
            case "independent race":
                return self.race(self.independent_writes)


def draw(seed):
    """The setup and the operations of a seed."""
    dice = Dice(seed)
    setup = dice.setup()
    operations = []
    while len(operations) < LENGTH:
        operations += dice.episode()
    return setup, operations
