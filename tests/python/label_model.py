"""The model: a group as a map from labels to decoded values, its three-way merge, and the graph of its versions."""

import itertools
from dataclasses import dataclass

# A variable's name decides its dimensions. The order of its axes is up to the lake.
DIMS = {
    "a": ("time", "lat"),
    "b": ("time", "lat"),
    "c": ("time", "lat"),
    "d": ("time", "lat"),
    "s": ("time",),
    "t": ("time",),
    "m": ("lat",),
    "n": ("lat",),
}
ABSENT = "absent"


class Unmergeable(Exception):
    """No group holds the changes of both sides."""


def keys(name, labels):
    """The (time, lat) of each cell of a variable, with None for a dimension that it lacks."""
    times = labels["time"] if "time" in DIMS[name] else [None]
    lats = labels["lat"] if "lat" in DIMS[name] else [None]
    return list(itertools.product(times, lats))


@dataclass(frozen=True)
class Group:
    """Labels as {dimension: [label]}, and variables as {name: {(time, lat): value}}.

    A time is a number of days. NaN is held as None, which equals itself.
    """

    labels: dict
    variables: dict

    def along(self, dim):
        """The names of the variables that have a dimension."""
        return sorted(name for name in self.variables if dim in DIMS[name])

    def updated(self, labels, written):
        """The group with new labels for some dimensions, and with the written cells over its own."""
        labels = self.labels | labels
        variables = {}
        for name in self.variables | written:
            cells = self.variables.get(name, {}) | written.get(name, {})
            variables[name] = {key: cells[key] for key in keys(name, labels)}
        return Group(labels, variables)


def merge_value(base, ours, theirs):
    if ours == base:
        return theirs
    if theirs in (base, ours):
        return ours
    if ABSENT in (ours, theirs):
        raise Unmergeable("a write to a dropped label")
    raise Unmergeable("two values for one label")


def merge_labels(base, ours, theirs):
    """The labels of a dimension. They are a set if both sides changed them, since their order is then unknown."""
    if ours == base:
        return theirs
    if theirs in (base, ours):
        return ours
    dropped = set(base) - (set(ours) & set(theirs))
    return {*ours, *theirs} - dropped


def merge_cells(base, ours, theirs):
    cells = {}
    for key in base | ours | theirs:
        value = merge_value(base.get(key, ABSENT), ours.get(key, ABSENT), theirs.get(key, ABSENT))
        if value != ABSENT:
            cells[key] = value
    return cells


def merge(base, ours, theirs):
    """The three-way merge of groups by label."""
    sides = (base, ours, theirs)
    labels = {dim: merge_labels(*(side.labels[dim] for side in sides)) for dim in base.labels}
    variables = {}
    for name in ours.variables | theirs.variables:
        cells = merge_cells(*(side.variables.get(name, {}) for side in sides))
        wanted = set(keys(name, labels))
        if cells.keys() - wanted:
            raise Unmergeable("a write to a dropped label")
        if wanted - cells.keys():
            raise Unmergeable("a variable lacks a label")
        variables[name] = cells
    return Group(labels, variables)


@dataclass(frozen=True)
class Footprint:
    """What some writes did: the variables that they created or overwrote, and how they changed labels."""

    names: frozenset = frozenset()
    appends: bool = False
    relabels: bool = False

    def __or__(self, other):
        return Footprint(self.names | other.names, self.appends or other.appends, self.relabels or other.relabels)

    def uses_time(self):
        return self.appends or any("time" in DIMS[name] for name in self.names)

    def is_independent_of(self, other):
        """Whether the lake must join the two without a conflict."""
        if Footprint() in (self, other):
            return True
        if self.relabels or other.relabels or self.names & other.names:
            return False
        if self.appends or other.appends:
            return not (self.uses_time() and other.uses_time())
        return True


@dataclass(frozen=True, eq=False)
class Version:
    group: Group
    parents: tuple = ()
    footprint: Footprint = Footprint()

    def ancestors(self):
        """This version and all that it descends from."""
        found = set()
        waiting = [self]
        while waiting:
            version = waiting.pop()
            if version not in found:
                found.add(version)
                waiting.extend(version.parents)
        return found

    def first_parents(self):
        """The versions from which a merge of this one is a fast-forward."""
        line = [self]
        while line[-1].parents:
            line.append(line[-1].parents[0])
        return line

    def footprint_since(self, base):
        footprint = Footprint()
        for version in self.ancestors() - base.ancestors():
            footprint |= version.footprint
        return footprint


def merge_bases(ours, theirs):
    """The common ancestors that have no other one among their descendants."""
    common = ours.ancestors() & theirs.ancestors()
    return common - {parent for version in common for parent in version.parents}
