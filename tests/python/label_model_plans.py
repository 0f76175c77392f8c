"""What a write means for the group that it meets: the data that it brings, and the group that must result."""

import itertools
import random
from dataclasses import dataclass, field, replace

from label_model import DIMS, Footprint, Group, keys

FEWEST_STEPS = {"time": 1, "lat": 2}


@dataclass(frozen=True)
class Plan:
    data: Group | None = None  # the incoming cells, with their labels in the incoming order
    result: Group | None = None  # None if the lake must refuse the write
    footprint: Footprint = Footprint()
    scalar: bool = False  # whether time comes as a scalar coordinate
    selector: dict = field(default_factory=dict)  # the one argument by which a drop names its steps

    def __str__(self):
        if self.data is None:
            return str(self.selector)
        return f"{', '.join(self.data.variables)} at {self.data.labels}"


def unique_values():
    return (count / 2 for count in itertools.count(1))


def pick(options, indices):
    """The options at some indices modulo their number, without repeats."""
    return list(dict.fromkeys(options[index % len(options)] for index in indices))


def first_group(setup, values):
    labels = {"time": [10, 12, 14, 17], "lat": [60.0, 12.5, 0.0, -30.5]}
    variables = {name: {key: next(values) for key in keys(name, labels)} for name in setup.names}
    return Group(labels, variables)


class Planner:
    """Plans one operation on one group. A plan of None means that the operation has nothing to act on."""

    def __init__(self, operation, group, values):
        self.operation = operation
        self.group = group
        self.values = values
        self.random = random.Random(operation.salt)
        self.times = group.labels["time"]

    def plan(self):
        return getattr(self, self.operation.kind)()

    def append(self):
        gaps = self.operation.new[:1] if self.operation.scalar else self.operation.new
        times = [max(self.times) + offset for offset in itertools.accumulate(gaps)]
        return self.add_steps(times, self.times + times)

    def insert(self):
        times = pick(self.free_times(), self.operation.new)
        if self.operation.flaw == "stored time":
            times[0] = self.random.choice(self.times)
            plan = self.add_steps_in_order(times)
            return plan and replace(plan, result=None)
        return self.add_steps_in_order(times)

    def upsert(self):
        times = pick(self.free_times(), self.operation.new) + pick(self.times, self.operation.stored)
        if self.operation.new:
            return self.add_steps_in_order(times)
        if not times or self.times != sorted(self.times):
            return None
        return self.overwrite(self.stored_names("time") or self.group.along("time"), {"time": times})

    def region(self):
        dim = self.operation.dim
        names = self.stored_names(dim)
        if not names:
            names = self.group.along(dim)[:1]
        labels = {dim: self.run_of(dim)}
        if self.operation.by == "auto box":
            other = "lat" if dim == "time" else "time"
            labels[other] = self.run_of(other)
        return self.overwrite(names, labels)

    def run_of(self, dim):
        """Adjacent stored labels, which a region needs."""
        labels = self.group.labels[dim]
        start = self.operation.stored[0] % len(labels)
        return labels[start : start + len(self.operation.stored)]

    def put(self):
        """Creates variables, or gives stored ones new values."""
        return self.write_whole(self.operation.names, keeps_values=False)

    def repack(self):
        """Writes some variables again, with the values that they have."""
        names = [name for name in self.operation.names if name in self.group.variables]
        return self.write_whole(names or ["a"], keeps_values=True)

    def rewrite(self):
        """Writes all variables again, with the values that they have."""
        return self.write_whole(list(self.group.variables), keeps_values=True)

    def drop(self):
        dim = self.operation.dim
        labels = self.group.labels[dim]
        chosen = pick(labels, self.operation.stored)
        if self.operation.flaw == "wrong label":
            return Plan(selector={"labels": [*chosen, self.unknown_label(dim)]})
        match self.operation.by:
            case "labels":
                selector = {"labels": chosen}
                kept = [label for label in labels if label not in chosen]
            case "steps":
                selector = {"steps": [labels.index(label) for label in chosen]}
                kept = [label for label in labels if label not in chosen]
            case "before":
                selector = {"before": min(chosen)}
                kept = [label for label in labels if label >= min(chosen)]
            case "keep_last":
                count = max(len(labels) - len(chosen), 1)
                selector = {"keep_last": count}
                kept = labels[-count:]
        if len(kept) < FEWEST_STEPS[dim]:
            return None
        result = self.group.updated({dim: kept}, {})
        return Plan(result=result, footprint=Footprint(relabels=True), selector=selector)

    def add_steps_in_order(self, times):
        if self.times != sorted(self.times):
            return None
        times = times[:1] if self.operation.scalar else times
        return self.add_steps(self.arranged(times, self.operation.time_order), sorted({*self.times, *times}))

    def add_steps(self, times, all_times):
        """Brings `times`, of which some are new, after which the group has `all_times`."""
        operation = self.operation
        names = self.group.along("time")
        lacks_variable = operation.flaw == "missing variable" and len(names) > 1
        if lacks_variable:
            names.remove(self.random.choice(names))
        static = []
        if operation.with_static and not operation.scalar:
            static = [name for name in self.group.variables if name not in self.group.along("time")]
        labels = {"time": times, "lat": self.incoming_labels("lat", self.group.labels["lat"])}
        data = self.incoming(labels, names + static, kept=static)
        if lacks_variable or self.is_refused(data, ["lat"]):
            return Plan(data, scalar=operation.scalar)
        if operation.keep_last is not None:
            all_times = all_times[-operation.keep_last :]
        result = self.group.updated({"time": all_times}, data.variables)
        only_appends = operation.kind == "append" and operation.keep_last is None
        footprint = Footprint(frozenset(static), appends=only_appends, relabels=not only_appends)
        return Plan(data, result, footprint, operation.scalar)

    def overwrite(self, names, chosen):
        """Overwrites the cells of some variables at the labels that are chosen for some dimensions."""
        operation = self.operation
        labels = self.group.labels | chosen
        scalar = operation.scalar and operation.dim == "time" and not operation.by
        if scalar:
            labels["time"] = labels["time"][:1]
        labels = {dim: self.incoming_labels(dim, own) for dim, own in labels.items()}
        data = self.incoming(labels, names)
        if self.is_refused(data, ["time", "lat"]):
            return Plan(data, scalar=scalar)
        result = self.group.updated({}, data.variables)
        return Plan(data, result, Footprint(frozenset(names)), scalar)

    def write_whole(self, names, keeps_values):
        labels = {dim: self.incoming_labels(dim, own) for dim, own in self.group.labels.items()}
        # A labelled write that replaces all variables of a dimension owns it, and its labels count as given.
        owned = [dim for dim in labels if set(self.group.along(dim)) <= set(names)]
        if self.operation.front == "raw":
            owned = []
        # Later inserts need sorted times.
        if "time" in owned:
            labels["time"] = sorted(labels["time"])
        data = self.incoming(labels, names, kept=names if keeps_values else ())
        if self.is_refused(data, labels.keys() - owned):
            return Plan(data)
        result = self.group.updated({dim: labels[dim] for dim in owned}, data.variables)
        return Plan(data, result, Footprint(frozenset(names), relabels=bool(owned)))

    def is_refused(self, data, dims):
        """Whether data has the wrong packing, or labels that the group lacks along one of `dims`."""
        if self.operation.flaw == "wrong packing":
            return True
        return any(data.along(dim) and set(data.labels[dim]) - set(self.group.labels[dim]) for dim in dims)

    def incoming(self, labels, names, kept=()):
        """Variables with new values, except that those in `kept` repeat the stored ones."""
        variables = {}
        for name in names:
            stored = self.group.variables[name] if name in kept else {}
            variables[name] = {key: stored[key] if key in stored else self.new_value() for key in keys(name, labels)}
        return Group(labels, variables)

    def incoming_labels(self, dim, labels):
        """Labels in the operation's order, of which one is wrong if that is its flaw."""
        order = self.operation.time_order if dim == "time" else self.operation.lat_order
        labels = self.arranged(labels, order)
        if self.operation.flaw == f"wrong {dim}":
            labels[self.random.randrange(len(labels))] = self.unknown_label(dim)
        return labels

    def arranged(self, labels, order):
        if order == "shuffled":
            return self.random.sample(labels, len(labels))
        return labels[::-1] if order == "reversed" else list(labels)

    def new_value(self):
        return None if self.random.random() < 0.1 else next(self.values)

    def stored_names(self, dim):
        """The operation's variables that are stored and have a dimension."""
        return [name for name in self.operation.names if name in self.group.variables and dim in DIMS[name]]

    def free_times(self):
        """The days among and around the stored ones that the group lacks."""
        return [day for day in range(min(self.times) - 2, max(self.times) + 3) if day not in self.times]

    def unknown_label(self, dim):
        if dim == "time":
            return self.random.choice(self.free_times())
        return max(self.group.labels["lat"]) + 0.5
