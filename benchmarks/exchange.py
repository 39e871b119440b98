"""The bytes that ranks exchange in an epoch of GCN, beside the plan's figure and a count that is made without Outcrop.

It then projects ogbn-papers100M on 8 GPUs from those counts.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
import zarr
from harness import made_graph, report, run_recipe, watch

from outcrop.pipeline import open_store
from outcrop.pipeline.base.sizes import GIB, format_bytes
from outcrop.pipeline.memory.devices import Choice, Gpu
from outcrop.pipeline.memory.shares import Seat, share_out
from outcrop.pipeline.plan.rank_memory import RankNeeds
from outcrop.pipeline.stage import Resources
from outcrop.stages.bcsr import Bcsr
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.planner import estimate
from outcrop.stages.train import Train

PAPERS = {"nodes": 111_059_956, "edges": 2 * 1_615_685_872, "features": 128, "classes": 172, "train": 1_207_179}
GPUS, GPU_MEMORY, HOST_MEMORY = 8, 80 * 10**9, 512 * GIB
RATES = {"NVLink of an H100, 450 GB/s each way": 450e9, "100 Gb/s Ethernet for each GPU": 12.5e9}


@dataclass(frozen=True)
class Aggregation:
    name: str
    width: int
    halo: int  # the distinct rows that ranks need of each other, summed over the ranks
    rows: int  # that it reads and that it computes


def count_halos(matrix: sp.csr_array, owners: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> int:
    """`targets` and `sources` mark the rows that an aggregation computes and those that it reads."""
    total = 0
    for rank in range(owners.max() + 1):
        needed = np.zeros(len(owners), bool)
        needed[matrix[np.flatnonzero(targets & (owners == rank))].indices] = True
        total += np.count_nonzero(needed & sources & (owners != rank))
    return int(total)


def aggregations(matrix: sp.csr_array, owners: np.ndarray, train: np.ndarray, widths: list[int]) -> list[Aggregation]:
    """Count the least that an epoch needs, in an undirected graph.

    A layer aggregates at the narrower of its widths, and only rows within reach of a training node. The first layer's
    input never changes, so it is aggregated once and is not counted.
    """
    within, found = train, []
    for layer in range(len(widths) - 1, 1, -1):
        farther, width = within | (matrix @ within.astype(np.float32) > 0), min(widths[layer - 1 : layer + 1])
        for way, ends in (("forward", (within, farther)), ("backward", (farther, within))):
            rows = int(within.sum() + farther.sum())
            found.append(Aggregation(f"layer {layer} {way}", width, count_halos(matrix, owners, *ends), rows))
        within = farther
    return found


def project_papers(model: dict[str, Any], cut: float, expansion: float) -> None:
    """Ask the planner, as if each rank were a partition with this cut and expansion."""
    bands = Bcsr(input="").band_count(PAPERS["nodes"])
    graph = GraphFacts(**PAPERS, symmetric=True, labels="classes", parts=GPUS, bands=bands)
    stage = Train.model_validate({"input": "", "model": model, "epochs": 100}, context={"folder": Path()})
    gpus = [Gpu(index, "H100", GPU_MEMORY, 12) for index in range(GPUS)]
    share = share_out(Resources(memory=HOST_MEMORY, threads=64, trainers=GPUS), [Seat("", gpus)] * GPUS)[0]
    with patch.object(estimate, "choose_device", lambda _: Choice(gpus[0], "supposed")):
        rank, known = RankNeeds.of(share, stage.libraries(share)), estimate.Known(cut=cut, expansion=expansion)
        workload = stage.workload(stage.build(graph), stage.objective(graph))
        own = estimate.estimate_session(workload, graph, rank.limit, share, GPUS, known)
    sent, (least, most) = max(own.sent), own.sent_bounds
    print(f"\nA projection, not a measurement: ogbn-papers100M on {GPUS} GPUs of 80 GB, with the same model\n")
    print("| For each rank | Projected |\n|---|---|")
    print(f"| GPU memory | {format_bytes(own.device_bytes)} |\n| Host memory | {format_bytes(rank.memory(own))} |")
    print(f"| Scratch | {format_bytes(own.scratch_bytes)} |")
    bounds = f"{format_bytes(least // GPUS)} to {format_bytes(most // GPUS)}"
    print(f"| Sent in an epoch | {format_bytes(sent)} ({bounds}, by the share of zeros) |")
    for name, rate in RATES.items():
        print(f"| On the wire: {name} | {sent / rate:.2f} s an epoch |")
    print(
        f"\nIt assumes {format_bytes(HOST_MEMORY)} of `memory` for the machine; that no edge has its reverse already; "
        f"that {cut:.1%} of the edges join two ranks and end at hubs as often as here, which makes halos of "
        f"{expansion - 1:.2f} times the nodes; that the neighbourhoods of training nodes do not overlap, which counts "
        "too many rows; and that all links run at their full rate at once. The planner's schedule:\n"
    )
    print("\n".join(f"    {line}" for line in own.schedule.splitlines()[1:-2]))


def measure(folder: Path, stages: dict[str, Any], resources: dict[str, Any]) -> None:
    ranks = resources["trainers"]
    parts = run_recipe(folder, stages, resources, "tiles", quiet=True).answer["stages"]["parts"]["path"]
    planning = watch("-m", "outcrop.pipeline", "plan", folder / "recipe.yaml", "--force", "model", "--json")
    run = run_recipe(folder, stages, resources, "--force", "model")
    plan, sent = planning.answer["stages"]["model"], run.answer["stages"]["model"]["metrics"]["bytes_exchanged"]

    graph, order = open_store(Path(parts).parents[1])["tiles"], zarr.open_array(f"{parts}/order")[...]
    matrix, owners = sp.csr_array(graph.to_scipy()), np.empty(len(order), np.int16)
    owners[order] = np.repeat(np.arange(ranks), [each["nodes"] for each in plan["ranks"]])
    train, model = np.zeros(len(owners), bool), stages["model"]["model"]
    train[np.load(folder / stages["graph"]["split"]["train"])] = True
    classes = len(np.unique(np.load(folder / stages["graph"]["labels"])))
    counted = aggregations(matrix, owners, train, [0, *[model["hidden"]] * (model["layers"] - 1), classes])
    print("| Aggregation | Distinct halo rows | Width | In float32 |\n|---|---|---|---|")
    for each in counted:
        print(f"| {each.name} | {each.halo:,} | {each.width} | {format_bytes(4 * each.width * each.halo)} |")

    needed, away = sum(4 * each.width * each.halo for each in counted), (ranks - 1) / ranks
    pruned = sum(4 * each.width * each.rows for each in counted) * away
    whole = sum(4 * each.width * 2 * len(owners) for each in counted) * away
    print(
        f"\nSplitting columns, with two all-to-alls for each of those, would move {format_bytes(whole)}, or "
        f"{format_bytes(pruned)} for only the rows within reach of a training node. `plan` counted in "
        f"{planning.seconds:.1f} s and {format_bytes(planning.peak_memory)}."
    )
    everyone = np.ones(len(owners), bool)
    cut = np.count_nonzero(np.repeat(owners, np.diff(matrix.indptr)) != owners[matrix.indices]) / matrix.nnz
    if ranks == GPUS:
        project_papers(model, cut, 1 + count_halos(matrix, owners, everyone, everyone) / len(owners))
    print()
    figure, planned, memory = f"`bytes_exchanged` with {ranks} ranks", plan["bytes_exchanged"], plan["memory_bytes"]
    report(
        [
            (
                figure,
                format_bytes(sent),
                f"within 10% of the plan's {format_bytes(planned)}",
                abs(sent / planned - 1) <= 0.1,
            ),
            (
                figure,
                f"{sent / needed:.2f} times the halo rows",
                f"at most 1.25 times {format_bytes(needed)}",
                sent <= 1.25 * needed,
            ),
            (
                "Peak memory",
                format_bytes(run.peak_memory),
                f"at most the plan's {format_bytes(memory)}",
                run.peak_memory <= memory,
            ),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M")
    parser.add_argument("--ranks", type=int, default=GPUS)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--memory", default="6GiB", help="for all ranks together")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        stages = made_graph(folder := Path(name).absolute(), options.size, "gcn", options.epochs)
        del stages["scores"]
        stages["model"]["eval_every"] = 0
        measure(folder, stages, {"memory": options.memory, "trainers": options.ranks})


if __name__ == "__main__":
    main()
