"""Playing a history on a lake and on the model, side by side."""

import gc
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from label_model import Footprint, Group, Unmergeable, Version, merge, merge_bases
from label_model_cells import Packing
from label_model_checks import Failure, check_sql, check_xarray
from label_model_fronts import Write, command, create, tensor_name
from label_model_plans import Planner, first_group, pick, unique_values

import ndlake


@dataclass
class OpenTransaction:
    tx: ndlake.Transaction
    branch: str
    base: Version
    group: Group
    footprint: Footprint = Footprint()


class Replay:
    """One run of a history. `log` tells what its operations came to, and `tally` counts their outcomes."""

    def __init__(self, setup):
        self.setup = setup
        self.values = unique_values()
        self.heads = {}
        self.transactions = []
        self.log = []
        self.tally = Counter()

    def run(self, operations):
        """Plays the operations in a new lake, and returns the first `Failure` or None."""
        with tempfile.TemporaryDirectory(prefix="label-model-") as folder, warnings.catch_warnings(action="ignore"):
            self.folder = Path(folder)
            self.lake = ndlake.open(self.folder / "lake")
            try:
                return self.first_failure(operations)
            finally:
                self.release_lake()

    def first_failure(self, operations):
        """The failure is a copy without a traceback, whose frames would keep the lake open."""
        try:
            self.play(operations)
        except Failure as failure:
            return Failure(failure.rule, failure.detail)
        except KeyboardInterrupt:
            raise
        # A panic in Rust is no Exception.
        except BaseException as error:
            return Failure(f"unexpected {type(error).__name__}", f"{error}\n{traceback.format_exc(limit=-3)}")
        return None

    def release_lake(self):
        """A lake writes checkpoints in the background until its last handle goes, so that comes before its folder."""
        while self.transactions:
            self.transactions.pop().tx.abort()
        del self.lake
        gc.collect()

    def play(self, operations):
        group = first_group(self.setup, self.values)
        create(self.lake, self.setup, group)
        self.heads["main"] = Version(self.check("main", group))
        for operation in operations:
            self.tally["operations"] += 1
            self.tally[f"operations through {operation.front or 'raw'}"] += 1
            self.step(operation)
        while self.transactions:
            self.commit_late(self.transactions.pop(0))
        self.log.append("read every branch again")
        for branch, head in self.heads.items():
            self.check(branch, head.group)

    def step(self, operation):
        [branch] = pick(list(self.heads), [operation.branch])
        match operation.kind:
            case "branch":
                self.create_branch(operation, branch)
            case "merge":
                self.merge(operation, branch)
            case "commit":
                self.commit(operation)
            case _ if operation.transaction == "begin":
                self.write_in(self.begin(branch), operation)
            case _ if operation.transaction == "join" and self.transactions:
                self.write_in(self.transactions[-1], operation)
            case _:
                self.write(operation, branch)

    def head(self, branch):
        """The lake's newest snapshot of a branch, which the command may have made."""
        self.lake.refresh()
        return self.lake.at(branch)

    def check(self, branch, expected, sql=False):
        """Compares the head of a branch with the model, and returns the group as it is stored."""
        snapshot = self.head(branch)
        found = check_xarray(snapshot, self.setup.group, expected)
        if sql:
            check_sql(snapshot, self.setup.group, found)
        return found

    def acknowledge(self, branch, expected, footprint, sql=False, other_parents=()):
        self.tally["acknowledged versions"] += 1
        group = self.check(branch, expected, sql)
        self.heads[branch] = Version(group, (self.heads[branch], *other_parents), footprint)

    def attempt(self, branch, action, allowed):
        """Runs an action, and returns its error if that is of the allowed class and has left the head alone."""
        before = self.head(branch).version.number
        try:
            action()
        except allowed as error:
            if self.head(branch).version.number != before:
                raise Failure("the head moved despite an error", error) from error
            return error
        return None

    def prepare(self, operation, group, branch, tx=None):
        """The `Write` that an operation comes to, or None if it has nothing to act on."""
        plan = Planner(operation, group, self.values).plan()
        if plan is None:
            self.tally["skipped: nothing to act on"] += 1
            return None
        place = branch if tx is None else f"a transaction on {branch}"
        self.log.append(f"{operation.kind} through {operation.front} in {place}: {plan}")
        file = self.folder / f"{len(self.log)}.nc"
        return Write(self.setup, operation, plan, group, self.lake, branch, tx, file)

    def write(self, operation, branch):
        write = self.prepare(operation, self.heads[branch].group, branch)
        if write is None:
            return
        packings = write.packings()
        error = self.attempt(branch, write.run, ndlake.InvalidError)
        if write.plan.result is None:
            if error is None:
                raise Failure(f"an invalid {operation.kind} was acknowledged", operation.flaw)
            self.tally[f"refused: {operation.kind}, {operation.flaw}"] += 1
            return
        if error is not None:
            raise Failure(f"a valid {operation.kind} was refused", error) from error
        self.tally[f"written: {operation.kind}"] += 1
        self.acknowledge(branch, write.plan.result, write.plan.footprint, operation.sql)
        self.check_packings(branch, packings)

    def check_packings(self, branch, expected):
        snapshot = self.lake.at(branch)
        for name, packing in expected.items():
            found = Packing.of(snapshot[tensor_name(self.setup, name)])
            if found != packing:
                raise Failure("wrong packing", f"{name} has {found}, and should have {packing}")

    def begin(self, branch):
        self.log.append(f"begin a transaction on {branch}")
        base = self.heads[branch]
        transaction = OpenTransaction(self.lake.on(branch).commit(), branch, base, base.group)
        self.transactions.append(transaction)
        return transaction

    def write_in(self, transaction, operation):
        write = self.prepare(operation, transaction.group, transaction.branch, transaction.tx)
        if write is None:
            return
        error = self.attempt(transaction.branch, write.run, ndlake.InvalidError)
        if error is not None:
            raise Failure(f"a valid {operation.kind} was refused", error) from error
        self.tally[f"written: {operation.kind}"] += 1
        transaction.group = write.plan.result
        transaction.footprint |= write.plan.footprint

    def commit(self, operation):
        if not self.transactions:
            self.tally["skipped: nothing to act on"] += 1
            return
        index = operation.stored[0] % len(self.transactions)
        self.commit_late(self.transactions.pop(index))

    def commit_late(self, transaction):
        branch = transaction.branch
        self.log.append(f"commit a transaction on {branch}")
        error = self.attempt(branch, transaction.tx.commit, ndlake.ConflictError)
        merged = self.judge("commit", error, transaction.base, branch, transaction.group, transaction.footprint)
        if merged is not None:
            self.acknowledge(branch, merged, transaction.footprint)

    def create_branch(self, operation, parent):
        name = f"branch{len(self.heads)}"
        self.log.append(f"create {name} from {parent} through {operation.front}")
        if operation.front == "command":
            command("branch", self.lake.location, name, "--version", parent)
        else:
            self.lake.on(parent).create_branch(name)
        self.heads[name] = self.heads[parent]
        self.check(name, self.heads[name].group)

    def merge(self, operation, branch):
        [source] = pick(list(self.heads), [operation.source])
        ours = self.heads[branch]
        theirs = self.heads[source]
        bases = merge_bases(ours, theirs)
        if source == branch or len(bases) > 1:
            self.tally["skipped: nothing to act on" if source == branch else "skipped: several merge bases"] += 1
            return
        [base] = bases
        self.log.append(f"merge {source} into {branch} through {operation.front}")
        error = self.attempt(branch, lambda: self.run_merge(operation.front, source, branch), ndlake.ConflictError)
        merged = self.judge("merge", error, base, branch, theirs.group, theirs.footprint_since(base))
        if merged is None:
            return
        if base is theirs:
            self.check(branch, merged)
        elif ours in theirs.first_parents():
            self.check(branch, merged)
            self.heads[branch] = theirs
        else:
            self.acknowledge(branch, merged, Footprint(), operation.sql, other_parents=[theirs])

    def run_merge(self, front, source, branch):
        if front == "command":
            command("merge", self.lake.location, source, "--branch", branch)
        else:
            self.lake.on(branch).merge(source)

    def judge(self, kind, conflict, base, branch, theirs, their_footprint):
        """Judges the outcome of a late commit or a merge, and returns the group that it must have made, if any."""
        head = self.heads[branch]
        our_footprint = head.footprint_since(base)
        is_independent = our_footprint.is_independent_of(their_footprint)
        try:
            merged = merge(base.group, head.group, theirs)
        except Unmergeable as reason:
            if conflict is None:
                raise Failure(f"an impossible {kind} was acknowledged", reason) from None
            self.tally[f"conflict: {kind}, {reason}"] += 1
            return None
        if conflict is not None and is_independent:
            raise Failure(f"a {kind} of independent changes conflicts", conflict) from conflict
        if conflict is not None:
            self.tally[f"conflict: {kind}, though possible by label"] += 1
            return None
        if Footprint() in (our_footprint, their_footprint):
            self.tally[f"joined: {kind}, one side unchanged"] += 1
        else:
            self.tally[f"joined: {kind}, {'independent' if is_independent else 'related'} changes"] += 1
        return merged
