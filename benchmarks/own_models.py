"""Models written from PyG's layers: beside the named ones, in a loop of one's own, and beside in-memory PyG."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import PYG_BASELINE, epoch_seconds, made_graph, report, run_recipe, watch

from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

SIZES = {"features": 128, "classes": 40}
EDGE_FEATURES, MOST_SLOWER = 16, 1.15

Row = tuple[str, str, str, bool]
Timed = tuple[float, int]  # an epoch's seconds, and the peak memory


class Bench:
    def __init__(self, folder: Path, size: str, epochs: int, rounds: int, nodes: int | None) -> None:
        self.folder, self.epochs, self.rounds = folder, epochs, rounds
        self.stages = made_graph(folder, size, "gcn", epochs, *([f"--nodes={nodes}"] if nodes else []))
        del self.stages["scores"]
        shutil.copy(Path(__file__).with_name("nets.py"), folder)
        run_recipe(folder, self.stages, {}, "tiles", quiet=True)

    def recipe(self, model: dict[str, Any], memory: int = GIB) -> Timed:
        stages = self.stages | {"model": self.stages["model"] | {"model": model, "eval_every": 0}}
        done = run_recipe(self.folder, stages, {"memory": memory}, "--force", "model", quiet=True)
        return epoch_seconds(done.answer["stages"]["model"]["metrics"]), done.peak_memory

    def named(self, kind: str) -> Timed:
        return self.recipe(self.stages["model"]["model"] | {"name": kind} | ({"heads": 4} if kind == "gat" else {}))

    def own(self, net: str, memory: int = GIB, **args: Any) -> Timed:
        return self.recipe({"class": f"nets:{net}", "args": SIZES | args}, memory)

    def by_hand(self, kind: str) -> Timed:
        return self.recipe({"class": "nets:Stack", "args": SIZES | {"kind": kind}})

    def loop(self) -> Timed:
        script, store = Path(__file__).with_name("own_loop.py"), next(self.folder.glob("*.store"))
        done = watch(script, store, str(GIB), str(self.epochs), quiet=True)
        return epoch_seconds(done.answer), done.peak_memory

    def pyg(self, model: str) -> Timed:
        done = watch(PYG_BASELINE, self.folder, f"--model={model}", f"--epochs={self.epochs}", quiet=True)
        return done.answer["epoch_seconds"], done.peak_memory

    def by_turns(self, *runs: Callable[[], Timed]) -> list[Timed]:
        """Return each one's median epoch and greatest peak."""
        rounds = [[run() for run in runs] for _ in range(self.rounds)]
        return [(statistics.median(t for t, _ in each), max(m for _, m in each)) for each in zip(*rounds, strict=True)]


def beside(name: str, ours: Timed, peer: str, theirs: Timed, most: float, memory: int = GIB) -> Iterator[Row]:
    """`most` is the greatest ratio of our time to the peer's."""
    ratio = f"{ours[0] / theirs[0]:.2f} times" if most >= 1 else f"{theirs[0] / ours[0]:.1f} times faster than"
    target = f"at most {most} times" if most >= 1 else f"{1 / most:.0f} times faster"
    measured = f"{ours[0]:.2f} s, {ratio} {peer}'s {theirs[0]:.2f} s in {format_bytes(theirs[1])}"
    yield f"{name}: epoch", measured, target, ours[0] <= most * theirs[0]
    yield f"{name}: peak memory", f"{ours[1] / MIB:.0f}MiB", format_bytes(memory), ours[1] <= memory


def gcn(bench: Bench) -> Iterator[Row]:
    named, by_hand, loop = bench.by_turns(partial(bench.named, "gcn"), partial(bench.by_hand, "gcn"), bench.loop)
    yield from beside("gcn by hand", by_hand, "the named model", named, MOST_SLOWER)
    yield from beside("gcn in a loop", loop, "its recipe", by_hand, MOST_SLOWER)


def other(kind: str, bench: Bench) -> Iterator[Row]:
    named, by_hand = bench.by_turns(partial(bench.named, kind), partial(bench.by_hand, kind))
    yield from beside(f"{kind} by hand on S", by_hand, "the named model", named, MOST_SLOWER)


def appnp(bench: Bench) -> Iterator[Row]:
    ours, theirs = bench.by_turns(partial(bench.own, "Appnp", 5 * GIB // 4), partial(bench.pyg, "appnp"))
    yield from beside("APPNP", ours, "PyG", theirs, 1 / 3, 5 * GIB // 4)


def gine(bench: Bench) -> Iterator[Row]:
    count = np.load(bench.folder / "edges.npy", "r").shape[1]
    np.save(bench.folder / "edge_attr.npy", np.random.default_rng(0).standard_normal((count, EDGE_FEATURES), "f4"))
    bench.stages["graph"]["edge_features"] = "edge_attr.npy"
    ours, theirs = bench.by_turns(partial(bench.own, "Gine", edge_features=EDGE_FEATURES), partial(bench.pyg, "gine"))
    yield from beside("GINE", ours, "PyG", theirs, 1)


def messages(name: str, kind: str, times: float, bench: Bench) -> Iterator[Row]:
    ours, theirs = bench.by_turns(partial(bench.own, "Messages", kind=kind), partial(bench.pyg, kind))
    yield from beside(name, ours, "PyG", theirs, 1 / times)


CASES = {
    "M": {"gcn": gcn, "appnp": appnp},
    "S": {
        "small-gcn": partial(other, "gcn"),
        "sage": partial(other, "sage"),
        "gat": partial(other, "gat"),
        "gine": gine,
        "gatv2": partial(messages, "GATv2Conv", "gatv2", 6),
        "transformer": partial(messages, "TransformerConv", "transformer", 6),
        "difference": partial(messages, "tanh(x_j - x_i)", "difference", 2),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(name for cases in CASES.values() for name in cases)
    parser.add_argument("names", nargs="*", help=f"some of {names}; by default all")
    parser.add_argument("--nodes", type=int, help="in place of each graph's own, for a quick trial")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, rows = parser.parse_args(), list[Row]()
    for size, cases in CASES.items():
        if wanted := [case for name, case in cases.items() if name in (arguments.names or cases)]:
            with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
                bench = Bench(Path(name), size, arguments.epochs, arguments.rounds, arguments.nodes)
                rows += [row for case in wanted for row in case(bench)]
    report(rows)


if __name__ == "__main__":
    main()
