"""The GPU's sampling kernels against the CPU's, on a small graph with a hub, dead ends and weights of zero."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import Finding, Resources, attempt
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.runtime.sampler.sampler_memory import split_needs
from outcrop.stages.sample import Sample
from outcrop.stages.sample.sample_task import SampleTask

NODES = 90
CASES: list[dict[str, Any]] = [
    {"algorithm": "node2vec", "p": 0.5, "q": 2, "length": 9, "weighted": True},
    {"algorithm": "neighbor", "fanout": (40, 2)},
    {"algorithm": "neighbor", "fanout": (70,), "weighted": True},
    {"algorithm": "neighbor", "fanout": (35,), "weighted": True, "replace": True},
]


def _arrays(folder: Path) -> list[DiskArray]:
    """Return the offsets, columns and weights, and then the running sums and totals of the weights."""
    rng = np.random.default_rng(0)
    degrees = np.append(300, rng.integers(12, size=NODES - 1))
    weights = [rng.integers(4, size=degree).astype(np.float32) for degree in degrees]
    columns = [np.sort(rng.integers(NODES, size=degree, dtype=np.int32)) for degree in degrees]
    sums = [row.cumsum(dtype=np.float64) for row in weights]
    totals = np.array([row.sum(dtype=np.float64) for row in weights])
    arrays = np.append(0, degrees.cumsum()), *map(np.concatenate, (columns, weights, sums)), totals
    return [spill(folder, values, MIB) for values in arrays]


def _sampled(stage: Sample, arrays: list[DiskArray], resources: Resources, folder: Path) -> list[Any]:
    graph, settings = Adjacency(arrays[0], arrays[1:2], arrays[2:3]), stage.settings
    needs, on_gpu = split_needs(settings, GraphFacts(NODES, graph.edges, weighted=True), NODES, resources)
    shares = needs.share(needs.useful(1), 1)
    task = SampleTask(settings, graph, Starts(None, NODES, 1), needs, on_gpu, shares, resources, folder)
    if settings.algorithm().kind == "walk":
        (order := ColdArray(folder / "order")).save(np.arange(NODES, dtype=np.int32)[::-1])
        target = RawArray.create(folder / "walks", (NODES, stage.length + 1), np.int32)
        task.walk(arrays[3:], order, target, 0, NODES, MIB)
        return list(target.read().tolist())
    _, (spills,) = task.subgraphs(0, NODES, MIB)
    return [each.read().tolist() for each in spills]


def _compare(algorithm: str, arrays: list[DiskArray], resources: Resources, folder: Path) -> Finding:
    same = all(
        _sampled(stage, arrays, resources, folder) == _sampled(stage, arrays, Resources(device="cpu"), folder)
        for stage in (Sample(input="a small graph", **keys) for keys in CASES if keys["algorithm"] == algorithm)
    )
    return Finding.of_check(f"sample {algorithm}", same)


def compare_with_cpu(resources: Resources, folder: Path) -> Iterator[Finding]:
    arrays = _arrays(folder)
    for algorithm in dict.fromkeys(keys["algorithm"] for keys in CASES):
        yield from attempt(f"sample {algorithm}", _compare, algorithm, arrays, resources, folder)
