"""A GPU's figures: training beside PyG and the disk's speed, and the other stages beside the same host's CPU."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness import PYG_BASELINE, epoch_seconds, made_graph, report, run_recipe, watch
from own_models import SIZES

from outcrop.pipeline.base.sizes import GIB, format_bytes

Row = tuple[str, str, str, bool]
CAPS = {
    "S": {"device_memory": GIB // 8},
    "M": {"device_memory": GIB},
    "L": {"device_memory": 4 * GIB, "memory": 8 * GIB},
}
OTHERS = {
    "walks": {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 80},
    "trees": {"use": "bfs", "input": "tiles", "roots": 16},
    "square": {"use": "multiply", "factors": ["tiles", "tiles"]},
}
OWN_MODELS = "gatv2", "transformer"
LEAST_SPEED_UP, MOST_OVER_FLOOR = 2.5, 1.25


@dataclass
class Graph:
    folder: Path
    size: str
    arguments: argparse.Namespace
    _pyg: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Write and preprocess the graph, unless an earlier run has."""
        if not (made := self.folder / "stages.json").exists():
            stages = made_graph(self.folder, self.size, "gcn", self.arguments.epochs)
            run_recipe(self.folder, stages, {}, "tiles", quiet=True)
            made.write_text(json.dumps(stages))
        self._stages = json.loads(made.read_text()) | OTHERS
        self._stages["model"]["epochs"] = self.arguments.epochs
        self._named = self._stages["model"]["model"]

    def run(self, stage: str, **resources: Any) -> dict[str, Any]:
        """Return the stage's metrics, with its `seconds` and the command's peak `memory`."""
        resources = {"device": self.arguments.device} | resources
        done = run_recipe(self.folder, self._stages, resources, stage, f"--force={stage}")
        found = done.answer["stages"][stage]
        return found["metrics"] | {"seconds": found["seconds"], "memory": done.peak_memory}

    def train(self, model: str, **resources: Any) -> dict[str, Any]:
        if model in OWN_MODELS:
            shutil.copy(Path(__file__).with_name("nets.py"), self.folder)
            keys = {"class": "nets:Messages", "args": SIZES | {"kind": model}}
        else:
            keys = self._named | {"name": model} | ({"heads": 4} if model == "gat" else {})
        self._stages["model"]["model"] = keys
        metrics = self.run("model", **resources)
        sizes = ("peak_device_bytes", "bytes_copied", "bytes_read", "bytes_written")
        print(
            f"{model} on {self.size}, {resources or 'held'}: {milliseconds(epoch_seconds(metrics))} an epoch,",
            *(f"{key} {format_bytes(metrics[key])}," for key in sizes),
            f"last loss {metrics['loss'][-1]:.6f}",
        )
        return metrics

    def pyg_seconds(self, model: str) -> float:
        if model not in self._pyg:
            options = f"--device={self.arguments.device}", f"--epochs={self.arguments.epochs}", f"--model={model}"
            self._pyg[model] = watch(PYG_BASELINE, self.folder, *options, quiet=True).answer["epoch_seconds"]
        return self._pyg[model]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f} ms"


def held(graph: Graph, model: str) -> list[Row]:
    ours, theirs = epoch_seconds(graph.train(model)), graph.pyg_seconds(model)
    measured = f"{milliseconds(ours)}, {theirs / ours:.2f} times as fast as PyG's {milliseconds(theirs)}"
    return [(f"{model} on {graph.size}, held", measured, f"{LEAST_SPEED_UP} times", theirs >= LEAST_SPEED_UP * ours)]


def near(name: str, seconds: float, floor: float, what: str) -> Row:
    measured = f"{milliseconds(seconds)}, {seconds / floor:.2f} times {what}"
    return name, measured, f"{MOST_OVER_FLOOR} times", seconds <= MOST_OVER_FLOOR * floor


def capped(graph: Graph) -> list[Row]:
    metrics = graph.train("gcn", **(caps := CAPS[graph.size]))
    peaks = {"device_memory": metrics["peak_device_bytes"], "memory": metrics["memory"]}
    rows = [
        (f"Peak, of `{key}`", format_bytes(peaks[key]), format_bytes(cap), peaks[key] <= cap)
        for key, cap in caps.items()
    ]
    if graph.size == "L":
        return rows
    return [*rows, near("gcn, streamed", epoch_seconds(metrics), graph.pyg_seconds("gcn"), "PyG's on the whole GPU")]


def through_the_disk(graph: Graph) -> list[Row]:
    metrics = graph.train("gcn", **CAPS[graph.size], buffers=CAPS[graph.size]["device_memory"] // 4)
    options = "--json", f"--device={graph.arguments.device}", f"--scratch={graph.folder}"
    speeds = watch("-m", "outcrop.pipeline", "doctor", *options).answer["findings"]
    read, write = speeds["disk read"], speeds["disk write"]
    floor = metrics["bytes_read"] / read + metrics["bytes_written"] / write
    what = f"its bytes over the disk's {read / 1e9:.2f} and {write / 1e9:.2f} GB/s"
    return [near("gcn through the disk", epoch_seconds(metrics), floor, what)]


def beside_the_cpu(graph: Graph, stage: str, metric: str) -> list[Row]:
    """Each side has the better of two runs, since a stage's first compiles its kernels."""
    best = max if metric.endswith("per_second") else min
    ours, cpu = (best(graph.run(stage, **where)[metric] for _ in range(2)) for where in ({}, {"device": "cpu"}))
    name = f"{OTHERS[stage]['use']} on {graph.size}, `{metric}`"
    return [(name, f"{ours:.4g}", f"the CPU's {cpu:.4g}", best(ours, cpu) != cpu)]


def cases(graph: Graph, small: Graph) -> dict[str, Callable[[], list[Row]]]:
    return {
        "capped": partial(capped, graph),
        "gcn": partial(held, graph, "gcn"),
        "sage": partial(held, graph, "sage"),
        "gat": partial(held, small, "gat"),
        **{model: partial(held, small, model) for model in OWN_MODELS},
        "disk": partial(through_the_disk, graph),
        "walks": partial(beside_the_cpu, graph, "walks", "steps_per_second"),
        "trees": partial(beside_the_cpu, graph, "trees", "seconds_per_root"),
        "square": partial(beside_the_cpu, small, "square", "seconds"),
    }


def measured(name: str, case: Callable[[], list[Row]]) -> list[Row]:
    """Print a case's rows at once. One that fails does not stop the others."""
    try:
        rows = case()
    except SystemExit as failure:
        rows = [(name, str(failure), "it runs", False)]
    print(*(": ".join(row[:3]) for row in rows), sep="\n")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        help="capped, gcn, sage, gat, gatv2, transformer, disk, walks, trees or square; all by default",
    )
    parser.add_argument("--size", default="M", choices=CAPS, help="L runs within its caps only")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and the stores go meanwhile")
    parser.add_argument("--keep", type=Path, help="a folder in place of that, whose graphs a later run uses again")
    parser.add_argument("--prepare", action="store_true", help="only write and preprocess the graphs, on the CPU")
    arguments = parser.parse_args()

    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        graph = Graph(Path(name) / arguments.size, arguments.size, arguments)
        if arguments.size == "L":
            known = {"capped": partial(capped, graph)}
        else:
            known = cases(graph, Graph(Path(name) / "S", "S", arguments))
        if unknown := set(arguments.cases) - set(known):
            parser.error(f"{', '.join(sorted(unknown))} is not among the cases: {', '.join(known)}")
        if not arguments.prepare:
            report([row for case in arguments.cases or known for row in measured(case, known[case])])


if __name__ == "__main__":
    main()
