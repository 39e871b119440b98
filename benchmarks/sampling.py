"""Walks and neighbour sampling on M, beside the in-memory samplers; and what the schedule of pages saves."""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import made_graph, peer, report, run_recipe, write_recipe

from outcrop.pipeline import run
from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

KEYS = {
    "walk": {"algorithm": "walk", "length": 80},
    "node2vec": {"algorithm": "node2vec", "length": 80, "p": 0.5, "q": 2},
    "neighbor": {"algorithm": "neighbor", "fanout": [15, 10]},
}
PEERS = "torch_cluster", "dgl", "pyg_lib"
TIGHT = {"buffers": 64 * MIB}


def in_turn(pages, waiting: np.ndarray) -> list[int]:
    """Round robin, over the pages that anything waits for."""
    chosen = np.roll(np.arange(len(waiting)), -getattr(pages, "turn", 0))
    chosen = chosen[waiting[chosen] > 0][: pages._ahead].tolist()
    pages.turn = chosen[-1] + 1 if chosen else 0
    return chosen


def schedules(folder: Path, stages: dict) -> None:
    from outcrop.stages.runtime.sampler.page_cache import PageCache

    def read(count: int) -> int:
        np.save(folder / "some.npy", np.arange(count))
        stage = {"use": "sample", "input": "tiles", "starts": "some.npy", **KEYS["walk"]}
        recipe = write_recipe(folder, stages | {"some": stage}, TIGHT)
        return run(recipe, ["some"], force=["some"])["some"]["metrics"]["bytes_read"] * 1_000_000 // count

    for label, count in (("all walkers share the queues", 1_000_000), ("1,000 walkers at a time", 1000)):
        fullest = read(count)
        with patch.object(PageCache, "_choose", in_turn):
            print(f"1M walks, {label}: {format_bytes(fullest)} fullest first, {format_bytes(read(count))} in turn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for library in PEERS:
        parser.add_argument(f"--{library}", default=sys.executable, metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), "M", "gcn", 0)
        stages = {key: stages[key] for key in ("graph", "parts", "tiles")}

        def rate(algorithm: str, resources: dict, seed: int = 0) -> float:
            stage = {"use": "sample", "input": "tiles", "seed": seed, **KEYS[algorithm]}
            done = run_recipe(folder, stages | {algorithm: stage}, {"memory": GIB, **resources})
            return done.answer["stages"][algorithm]["metrics"]["steps_per_second"]

        ours = {algorithm: rate(algorithm, {}) for algorithm in KEYS}
        paged = {algorithm: rate(algorithm, TIGHT, seed=1) for algorithm in KEYS}
        walks, dgl, pyg = (peer(getattr(arguments, each), "sampling_peers.py", each, each, folder) for each in PEERS)
        neighbours = dgl | pyg
        schedules(folder, stages)
    for label, rates in (("in memory", ours), ("in 64 MiB", paged), ("peers", walks | neighbours)):
        print(f"{label}: {', '.join(f'{name} {value / 1e6:.1f}M' for name, value in rates.items())}")
    checks = [(name, ours[name], walks.get(name), 5) for name in ("walk", "node2vec")]
    checks += [("neighbor", ours["neighbor"], max(neighbours.values(), default=None), 2)]
    for name, found, theirs, times in [*checks, ("walk in 64 MiB", paged["walk"], walks.get("walk"), 1)]:
        if theirs:
            rows.append((name, f"{found / theirs:.1f} times the peer", f"{times} times", found >= times * theirs))
    report(rows)


if __name__ == "__main__":
    main()
