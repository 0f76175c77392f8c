"""The largest float32 field of each file in Debian's ferret-datasets and libncarg-data, if it has 1 MiB."""

import os
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import netCDF4
import numpy as np
import peers
from measure import report, size
from pcodec import ChunkConfig, standalone

import ndlake

ROOT = Path(__file__).resolve().parents[1]


def debian_files() -> list[Path]:
    """The NetCDF and HDF5 files of both packages."""
    folder = ROOT / "target/debian-files"
    subprocess.run([ROOT / "tests/fetch-debian-files", folder], check=True)
    files = sorted(file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if file.read_bytes()[:4] in (b"CDF\1", b"CDF\2", b"CDF\5", b"\x89HDF")]


def _fields() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each with its markers of missing cells."""
    for file in debian_files():
        with netCDF4.Dataset(file) as dataset:
            dataset.set_auto_maskandscale(False)
            field = max((own for own in dataset.variables.values() if own.dtype == "f4"), key=np.size, default=None)
            if field is not None and field.size >= 2**18:
                markers = [getattr(field, key) for key in ("_FillValue", "missing_value") if key in field.ncattrs()]
                yield file.stem, field[...], np.array(markers, np.float32).ravel()


def real_fields() -> None:
    rows: dict[tuple[str, str], list[dict[str, float]]] = {}
    for name, cells, markers in _fields():
        ours, theirs = peers.Ndlake(f"{os.getcwd()}/{name}-n"), peers.TensorStore(f"{os.getcwd()}/{name}-t")
        ours.lake().save({"x": cells})
        chunks = np.minimum(ours.open().chunks, cells.shape).tolist()
        theirs.write(cells, chunks)
        tolerance, lossy = float(np.ptp(cells[~np.isin(cells, markers)])) / 1000, ndlake.open(f"{name}-l")
        with lossy.commit() as tx:
            tx.write("x", cells, tolerance=tolerance, attrs={"missing_value": markers} if markers.size else {})
        if np.abs(lossy["x"][...].astype(float) - cells).max() > tolerance:
            raise AssertionError(f"{name} is beyond its tolerance")
        sizes = {
            "ndlake": size(ours.path),
            "pcodec": len(standalone.simple_compress(cells.ravel(), ChunkConfig())),
            "TensorStore": size(theirs.path),
            "(within 0.1%)": size(f"{name}-l"),
        }
        stores, times = {"ndlake": ours, "TensorStore": theirs}, dict[str, list[float]]()
        for turn in range(15):
            for who, store in stores.items():
                again = type(store)(f"{store.path}-{turn}")
                works = {"open and read": lambda store=store: store.read(store.open(), ...)}
                for work, run in (works | ({"write": partial(again.write, cells, chunks)} if turn < 3 else {})).items():
                    start = time.perf_counter()
                    found = run()
                    if work == "write":
                        os.sync()
                    times.setdefault(f"{who} {work}", []).append(1000 * (time.perf_counter() - start))
                    if work != "write" and np.asarray(found).tobytes() != cells.tobytes():
                        raise AssertionError(f"{who} got {name} wrong")
        figures = {("size", "% of raw"): {who: 100 * stored / cells.nbytes for who, stored in sizes.items()}}
        for work in ("open and read", "write"):
            figures[work, "ms"] = {who: median(times[f"{who} {work}"]) for who in stores}
        for key, own in figures.items():
            rows.setdefault(key, []).append(own)
            print(f"| {name}: {key[0]}, {key[1]} | {', '.join(f'{who} {value:.3g}' for who, value in own.items())} | |")
    for (work, unit), all_figures in rows.items():
        means = {who: geometric_mean(own[who] for own in all_figures) for who in all_figures[0]}
        report(f"{len(all_figures)} real fields: {work}", unit, means)
