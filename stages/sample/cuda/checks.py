"""The GPU's sampling kernels against the CPU's, on a small graph with a hub, dead ends and weights of zero."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Finding, attempt
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.sample import Sample
from outcrop.stages.sample.needs import split_needs
from outcrop.stages.sample.subgraphs import Subgraphs
from outcrop.stages.sample.walking import Walk

NODES = 90
CASES: list[dict[str, Any]] = [
    {"algorithm": "node2vec", "p": 0.5, "q": 2, "length": 9, "weighted": True},
    {"algorithm": "neighbor", "fanout": (40, 2)},
    {"algorithm": "neighbor", "fanout": (70,), "weighted": True},
    {"algorithm": "neighbor", "fanout": (35,), "weighted": True, "replace": True},
]


def _arrays(folder: Path) -> dict[str, DiskArray]:
    rng = np.random.default_rng(0)
    degrees = np.append(300, rng.integers(12, size=NODES - 1))
    weights = [rng.integers(4, size=degree).astype(np.float32) for degree in degrees]
    arrays = {
        "out_offsets": np.append(0, degrees.cumsum()),
        "out_targets": np.concatenate(
            [np.sort(rng.integers(NODES, size=degree, dtype=np.int32)) for degree in degrees]
        ),
        "out_weights": np.concatenate(weights),
        "sums": np.concatenate([row.cumsum(dtype=np.float64) for row in weights]),
        "totals": np.array([row.sum(dtype=np.float64) for row in weights]),
    }
    return {name: spill(folder, values, MIB) for name, values in arrays.items()}


def _sampled(stage: Sample, arrays: dict[str, DiskArray], resources: Resources, folder: Path) -> list[Any]:
    facts, starts = GraphFacts(NODES, len(arrays["sums"]), weighted=True), Starts(None, NODES, 1)
    needs, on_gpu = split_needs(stage, facts, NODES, resources)
    shares = needs.share(needs.useful(1), 1)
    if stage.find_algorithm().kind == "walk":
        (order := ColdArray(folder / "order")).save(np.arange(NODES, dtype=np.int32)[::-1])
        target = RawArray.create(folder / "walks", (NODES, stage.length + 1), np.int32)
        Walk(stage, arrays, order, starts, target, shares, folder, on_gpu).run(0, NODES, MIB)
        return list(target.read().tolist())
    graph = Adjacency(arrays["out_offsets"], [arrays["out_targets"]], [arrays["out_weights"]] * stage.weighted)
    _, (spills,) = Subgraphs(stage, graph, starts, needs, shares, folder, on_gpu).run(0, NODES, MIB)
    return [each.read().tolist() for each in spills]


def _compare(algorithm: str, arrays: dict[str, DiskArray], resources: Resources, folder: Path) -> Finding:
    same = all(
        _sampled(stage, arrays, resources, folder) == _sampled(stage, arrays, Resources(device="cpu"), folder)
        for stage in (Sample(input="a small graph", **keys) for keys in CASES if keys["algorithm"] == algorithm)
    )
    return Finding.of_check(f"sample {algorithm}", same)


def compare_with_cpu(resources: Resources, folder: Path) -> Iterator[Finding]:
    arrays = _arrays(folder)
    for algorithm in dict.fromkeys(keys["algorithm"] for keys in CASES):
        yield from attempt(f"sample {algorithm}", _compare, algorithm, arrays, resources, folder)
