"""Checkpoints and batches, beside PyTorch's files, safetensors and Lance."""

import os
import time
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

import boto3
import datasets
import lance
import network
import numpy as np
import peers
import pyarrow as pa
import safetensors.numpy
import torch
from huggingface_hub import hf_hub_download
from measure import durable, race, report, size

import ndlake


def _model(name: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(hf_hub_download(name, "model.safetensors"))


def checkpoints() -> None:
    base, bert = _model("distilbert/distilbert-base-uncased"), _model("google-bert/bert-base-uncased")
    tuned, lake = _model("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), ndlake.open("tuned")
    lake.save(base, group="base")
    before = size("tuned")
    lake.save(tuned, group="tuned", like="base")
    lake.compact()
    lake.vacuum(grace=timedelta(0))
    raw = sum(own.nbytes for own in tuned.values())
    report("DistilBERT's SST-2 model like its base", "% of raw", {"(added)": 100 * (size("tuned") - before) / raw})

    state, stalls = {name: torch.from_numpy(own) for name, own in base.items()}, dict[str, list[float]]()
    for turn in range(7):
        start = time.perf_counter()
        copy = {name: own.clone() for name, own in state.items()}
        middle = time.perf_counter()
        saving = ndlake.open(f"later-{turn}").save(state, wait=False)
        for name, spent in (("ndlake", time.perf_counter() - middle), ("a copy", middle - start)):
            stalls.setdefault(name, []).append(1000 * spent)
        saving.result()
        del copy
    report("DistilBERT: stall of wait=False", "ms", {name: median(own) for name, own in stalls.items()})
    saves = {
        "ndlake": lambda turn: ndlake.open(f"new-{turn}").save(state),
        "torch.save": lambda turn: torch.save(state, f"{turn}.pt"),
    }
    race("DistilBERT: save", {name: durable(save) for name, save in saves.items()}, rounds=7)

    with network.minio(Path("minio").absolute()) as port, network.proxy(port, latency=0.03) as endpoint:
        client = boto3.client("s3", endpoint_url=endpoint)
        saves = {
            "ndlake": lambda turn: peers.Ndlake(f"b{turn}", endpoint).lake().save(bert),
            "one object": lambda turn: client.put_object(
                Bucket="bench", Key=f"o{turn}", Body=safetensors.numpy.save(bert)
            ),
        }
        race("BERT with 30 ms: save", saves)
        loads = {
            "ndlake": lambda _: peers.Ndlake("b0", endpoint).lake().load(),
            "one object": lambda _: safetensors.numpy.load(client.get_object(Bucket="bench", Key="o0")["Body"].read()),
        }
        race(
            "BERT with 30 ms: load", loads, lambda found, _: all(np.array_equal(found[key], bert[key]) for key in bert)
        )


def batches() -> None:
    images = datasets.photographs(2000)
    rows = pa.table({"image": pa.FixedSizeListArray.from_arrays(images.ravel(), images[0].size), "label": range(2000)})

    def epoch(where: str, lake: ndlake.Lake, url: str, storage: dict[str, str] | None) -> None:
        lake.save({"image": images, "label": np.arange(2000)})
        table = lance.write_dataset(rows, url, storage_options=storage)

        def ours(turn: int) -> list[Any]:
            dataset = ndlake.torch.Dataset(lake, ["image", "label"], 64, seed=turn)
            return [(batch["label"].numpy(), batch["image"][:, -1, -1, -1].numpy().copy()) for batch in dataset]

        def theirs(turn: int) -> list[Any]:
            taken = map(table.take, np.array_split(np.random.default_rng(turn).permutation(2000), range(64, 2000, 64)))
            cells = ((own["label"].to_numpy(), own["image"].combine_chunks().flatten().to_numpy()) for own in taken)
            return [(labels, flat[images[0].size - 1 :: images[0].size].copy()) for labels, flat in cells]

        def is_right(found: list[Any], _: int) -> bool:
            labels, corners = map(np.concatenate, zip(*found, strict=True))
            return sorted(labels) == list(range(2000)) and np.array_equal(corners, images[labels, -1, -1, -1])

        race(f"2,000 photographs {where}: a shuffled epoch", {"ndlake": ours, "Lance": theirs}, is_right, 5)

    epoch("on disk", ndlake.open("lake"), os.path.abspath("lance"), None)
    with network.minio(Path("minio").absolute()) as port, network.proxy(port, latency=0.03) as endpoint:
        storage = {"endpoint": endpoint, "region": "us-east-1", "allow_http": "true", **peers.KEYS}
        epoch("with 30 ms", peers.Ndlake("lake", endpoint).lake(), "s3://bench/lance", storage)
