"""Comparing a version of the lake with the model, through xarray and through SQL."""

import xarray as xr
from label_model import ABSENT, DIMS
from label_model_cells import from_dataset, keys_in_order, variables_from_table


class Failure(Exception):
    """The lake broke a rule. Shrinking keeps to failures of the same `rule`."""

    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule
        self.detail = str(detail)


def check_labels(dim, found, expected):
    """The model's labels are a set where it does not know their order."""
    if sorted(found) != sorted(expected):
        raise Failure("wrong labels", f"{dim} is {found}, and in the model {expected}")
    if isinstance(expected, list) and found != expected:
        raise Failure("wrong order", f"{dim} is {found}, and in the model {expected}")


def check_variables(reader, found, expected):
    if found.keys() != expected.keys():
        raise Failure(f"wrong variables in {reader}", f"{sorted(found)}, and in the model {sorted(expected)}")
    for name, cells in expected.items():
        for key in cells | found[name]:
            value = found[name].get(key, ABSENT)
            wanted = cells.get(key, ABSENT)
            if value != wanted:
                raise Failure(f"wrong value in {reader}", f"{name}{key} is {value}, and in the model {wanted}")


def check_xarray(snapshot, path, expected):
    """Checks the group at `path`, and returns it with its labels in the stored order."""
    try:
        with xr.open_dataset(snapshot, engine="ndlake", group=path) as dataset:
            found = from_dataset(dataset)
    except Exception as error:
        raise Failure("the group does not open", repr(error)) from error
    for dim, labels in expected.labels.items():
        check_labels(dim, found.labels[dim], labels)
    check_variables("xarray", found.variables, expected.variables)
    return found


def check_sql(snapshot, path, expected):
    # The largest variable gives the rows, and with a single step that may be one without time.
    if len(expected.labels["time"]) < 2:
        return
    table = snapshot.sql(f"SELECT * FROM dataset('{path}')")
    rows = list(keys_in_order(("time", "lat"), expected.labels))
    if table.num_rows != len(rows):
        raise Failure("wrong rows in SQL", f"{table.num_rows}, and in the model {len(rows)}")
    repeated = {}
    for name, cells in expected.variables.items():
        repeated[name] = {row: cells[key_of_row(name, *row)] for row in rows}
    check_variables("SQL", variables_from_table(table), repeated)


def key_of_row(name, time, lat):
    return (time if "time" in DIMS[name] else None, lat if "lat" in DIMS[name] else None)
