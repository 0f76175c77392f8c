"""The front ends, each of which carries out a planned write: xarray, NetCDF files, raw Python and the command."""

import contextlib

import dask
import harness
from label_model import DIMS
from label_model_cells import PACKINGS, Packing, dates, time_encoding, to_array, to_dataset

import ndlake

JOINS = ("append", "insert", "upsert", "region")


def command(*arguments):
    """Runs the command, and raises what Python would for a conflict or a refusal."""
    result = harness.attempt(*arguments)
    if result.returncode == 0:
        return
    if result.returncode != 1:
        raise RuntimeError(f"exit status {result.returncode}: {result.stderr}")
    # Conflicts and refusals have the same exit status.
    if "error: conflict" in result.stderr:
        raise ndlake.ConflictError(result.stderr)
    raise ndlake.InvalidError(result.stderr)


def tensor_name(setup, name):
    return f"{setup.group}/{name}" if setup.group else name


def coordinate_encodings(setup):
    """How a write of the whole group through xarray stores the coordinates."""
    time = time_encoding(setup.time_units) if setup.time_units else {}
    if setup.chunked_time:
        time["chunks"] = (setup.chunk,)
    return {"time": time, "lat": PACKINGS[setup.lat_packing].encoding()}


def create(lake, setup, group):
    """Writes the first version."""
    encoding = coordinate_encodings(setup)
    for name, packing in zip(setup.names, setup.packings, strict=True):
        encoding[name] = PACKINGS[packing].encoding()
    dataset = to_dataset(group, setup.lat_first)
    ndlake.xarray.write(dataset, lake, setup.group, encoding=encoding, chunks={"time": setup.chunk})


class Write:
    """One write to a branch, or to an open transaction on it, whose group the model holds as `group`."""

    def __init__(self, setup, operation, plan, group, lake, branch, tx, file):
        self.setup = setup
        self.operation = operation
        self.plan = plan
        self.group = group
        self.lake = lake.on(branch)
        self.branch = branch
        self.tx = tx
        self.file = file
        self.before = self.lake.head() if tx is None else tx

    def run(self):
        match self.operation.kind, self.operation.front:
            case "drop", "command":
                self.drop_by_command()
            case "drop", "raw":
                self.drop()
            case "append", "raw":
                self.append_raw()
            case "region", "raw":
                self.assign_steps()
            case "put", "raw":
                self.put_raw()
            case _, "xarray":
                self.write_dataset()
            case _, "files":
                self.import_file()
            case _, "command":
                self.import_by_command()

    def packings(self):
        """The packing that each written variable must have afterwards."""
        if self.plan.data is None:
            return {}
        operation = self.operation
        is_import = operation.front in ("files", "command")
        repacks = operation.kind == "rewrite" or (is_import and operation.kind not in JOINS)
        packings = {}
        for name in self.plan.data.variables:
            if repacks or name not in self.group.variables:
                packings[name] = PACKINGS[operation.packing]
            else:
                packings[name] = Packing.of(self.stored(name))
        return packings

    def stored(self, name):
        return self.before[tensor_name(self.setup, name)]

    def transaction(self):
        return self.lake.commit() if self.tx is None else contextlib.nullcontext(self.tx)

    def dataset(self):
        dataset = to_dataset(self.plan.data, lat_first=DIMS if self.operation.transposed else ())
        return dataset.isel(time=0) if self.plan.scalar else dataset

    def write_dataset(self):
        dataset = self.dataset()
        options = self.xarray_options(dataset)
        if self.operation.dask:
            dataset = dataset.chunk(2)
        target = self.lake if self.tx is None else self.tx
        with dask.config.set(scheduler="synchronous"):
            ndlake.xarray.write(dataset, target, self.setup.group, **options)

    def xarray_options(self, dataset):
        operation = self.operation
        if operation.kind == "region" and operation.by:
            return {"region": "auto"}
        if operation.kind in JOINS:
            return {f"{operation.kind}_dim": operation.dim, "keep_last": operation.keep_last}
        encoding = {name: packing.encoding() for name, packing in self.packings().items()}
        chunks = {"time": self.setup.chunk} if "time" in dataset.dims else None
        if operation.kind == "rewrite":
            return {"encoding": encoding | coordinate_encodings(self.setup), "chunks": chunks}
        new = {name: own for name, own in encoding.items() if name not in self.group.variables}
        return {"mode": "a", "encoding": new, "chunks": chunks if new == encoding else None}

    def save_file(self):
        dataset = self.dataset()
        packings = self.packings()
        if self.operation.flaw == "wrong packing":
            name = next(iter(packings))
            others = [packing for packing in PACKINGS.values() if packing != packings[name]]
            packings[name] = others[self.operation.salt % len(others)]
        encoding = {name: packing.encoding() for name, packing in packings.items()}
        if "lat" in dataset.coords:
            encoding["lat"] = Packing.of(self.stored("lat")).encoding()
        if "time" in dataset.coords:
            encoding["time"] = time_encoding(self.operation.time_units)
        dataset.to_netcdf(self.file, engine="netcdf4", encoding=encoding)

    def import_options(self):
        options = {}
        if self.setup.group:
            options["prefix"] = self.setup.group
        if self.operation.kind in JOINS:
            options[self.operation.kind] = self.operation.dim
        if self.operation.keep_last is not None:
            options["keep_last"] = self.operation.keep_last
        return options

    def import_file(self):
        self.save_file()
        with self.transaction() as tx:
            tx.import_files(self.file, **self.import_options())

    def import_by_command(self):
        self.save_file()
        command("import", self.lake.location, self.file, *self.flags(self.import_options()))

    def flags(self, options):
        flags = [f"--branch={self.branch}"]
        for name, value in options.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            flags.append(f"--{name.replace('_', '-')}={text}")
        return flags

    def selector(self):
        """The argument of a drop, with dates for the model's days."""
        [(by, value)] = self.plan.selector.items()
        if self.operation.dim == "time" and by == "labels":
            return {by: list(dates(value).astype("datetime64[D]"))}
        if self.operation.dim == "time" and by == "before":
            return {by: dates(value).astype("datetime64[D]")}
        return {by: value}

    def drop(self):
        with self.transaction() as tx:
            tx.drop(self.operation.dim, group=self.setup.group, **self.selector())

    def drop_by_command(self):
        command("drop", self.lake.location, self.setup.group or "/", self.operation.dim, *self.flags(self.selector()))

    def stored_cells(self, name):
        """The incoming cells of a variable, in its stored packing and order of axes."""
        tensor = self.stored(name)
        values = to_array(self.plan.data, name, tensor.dims)
        return Packing.of(tensor).pack(values)

    def append_raw(self):
        cells = {tensor_name(self.setup, name): self.stored_cells(name) for name in self.plan.data.variables}
        cells[tensor_name(self.setup, "time")] = dates(self.plan.data.labels["time"])
        self.lake.append(cells, axis="time")

    def assign_steps(self):
        dim = self.operation.dim
        steps = [self.group.labels[dim].index(label) for label in self.plan.data.labels[dim]]
        with self.transaction() as tx:
            for name in self.plan.data.variables:
                tensor = tx[tensor_name(self.setup, name)]
                axis = tensor.dims.index(dim)
                cells = self.stored_cells(name)
                for position, step in enumerate(steps):
                    key = (slice(None),) * axis + (step,)
                    tensor[key] = cells.take(position, axis)

    def put_raw(self):
        with self.transaction() as tx:
            for name in self.plan.data.variables:
                if name in self.group.variables:
                    tx[tensor_name(self.setup, name)][...] = self.stored_cells(name)
                else:
                    self.create_raw(tx, name)

    def create_raw(self, tx, name):
        packing = PACKINGS[self.operation.packing]
        dims = DIMS[name][::-1] if self.operation.transposed else DIMS[name]
        cells = packing.pack(to_array(self.plan.data, name, dims))
        chunks = [self.setup.chunk if dim == "time" else len(self.group.labels[dim]) for dim in dims]
        tx.write(tensor_name(self.setup, name), cells, dims=list(dims), chunks=chunks, attrs=packing.attrs())
