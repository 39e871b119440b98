"""A GPU's figures: training beside PyG and the disk's speed, and the other stages beside the same host's CPU."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import PYG_BASELINE, epoch_seconds, made_graph, report, run_recipe, watch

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
LEAST_SPEED_UP, MOST_OVER_FLOOR = 2.5, 1.25


@dataclass
class Graph:
    folder: Path
    size: str
    arguments: argparse.Namespace

    def __post_init__(self) -> None:
        self._stages = made_graph(self.folder, self.size, "gcn", self.arguments.epochs) | OTHERS

    def run(self, stage: str, **resources: Any) -> dict[str, Any]:
        """Return the stage's metrics, with its `seconds` and the command's peak `memory`."""
        resources = {"device": self.arguments.device} | resources
        done = run_recipe(self.folder, self._stages, resources, stage, f"--force={stage}")
        found = done.answer["stages"][stage]
        return found["metrics"] | {"seconds": found["seconds"], "memory": done.peak_memory}

    def train(self, model: str, **resources: Any) -> dict[str, Any]:
        keys = self._stages["model"]["model"]
        keys.pop("heads", None)
        keys |= {"name": model} | ({"heads": 4} if model == "gat" else {})
        return self.run("model", **resources)

    def pyg_seconds(self, model: str) -> float:
        options = f"--device={self.arguments.device}", f"--epochs={self.arguments.epochs}", f"--model={model}"
        done = watch(PYG_BASELINE, self.folder, *options, quiet=True)
        return done.answer["epoch_seconds"]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f} ms"


def held(graph: Graph, model: str, theirs: float) -> Row:
    ours = epoch_seconds(graph.train(model))
    measured = f"{milliseconds(ours)}, {theirs / ours:.2f} times PyG's speed"
    return f"{model} on {graph.size}, held", measured, f"{LEAST_SPEED_UP} times", theirs >= LEAST_SPEED_UP * ours


def near(name: str, seconds: float, floor: float, what: str) -> Row:
    measured = f"{milliseconds(seconds)}, {seconds / floor:.2f} times {what}"
    return name, measured, f"{MOST_OVER_FLOOR} times", seconds <= MOST_OVER_FLOOR * floor


def capped(graph: Graph) -> tuple[float, list[Row]]:
    """Return the epoch within the graph's caps, and the peaks beside them."""
    metrics = graph.train("gcn", **(caps := CAPS[graph.size]))
    print(f"Capped: {milliseconds(epoch_seconds(metrics))} an epoch, {format_bytes(metrics['bytes_copied'])} copied")
    peaks = {"device_memory": metrics["peak_device_bytes"], "memory": metrics["memory"]}
    rows = [
        (f"Peak, of `{key}`", format_bytes(peaks[key]), format_bytes(cap), peaks[key] <= cap)
        for key, cap in caps.items()
    ]
    return epoch_seconds(metrics), rows


def through_the_disk(graph: Graph) -> Row:
    metrics = graph.train("gcn", **CAPS[graph.size], buffers=CAPS[graph.size]["device_memory"] // 4)
    options = "--json", f"--device={graph.arguments.device}", f"--scratch={graph.folder}"
    speeds = watch("-m", "outcrop.pipeline", "doctor", *options).answer["findings"]
    floor = metrics["bytes_read"] / speeds["disk read"] + metrics["bytes_written"] / speeds["disk write"]
    return near("gcn through the disk", epoch_seconds(metrics), floor, "its bytes over the disk's speed")


def beside_the_cpu(graph: Graph, stage: str, metric: str) -> Row:
    """Each side has the better of two runs, since a stage's first compiles its kernels."""
    best = max if metric.endswith("per_second") else min
    ours, cpu = (best(graph.run(stage, **where)[metric] for _ in range(2)) for where in ({}, {"device": "cpu"}))
    name = f"{OTHERS[stage]['use']} on {graph.size}, `{metric}`"
    return name, f"{ours:.4g}", f"the CPU's {cpu:.4g}", best(ours, cpu) != cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M", choices=CAPS, help="L runs within its caps only")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and the stores go meanwhile")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        graph = Graph(Path(name) / "main", arguments.size, arguments)
        streamed, rows = capped(graph)
        if arguments.size != "L":
            small, pyg = Graph(Path(name) / "small", "S", arguments), graph.pyg_seconds("gcn")
            rows += [near("gcn, streamed", streamed, pyg, "PyG's on the whole GPU"), through_the_disk(graph)]
            rows += [held(graph, "gcn", pyg), held(graph, "sage", graph.pyg_seconds("sage"))]
            rows += [held(small, "gat", small.pyg_seconds("gat"))]
            rows += [beside_the_cpu(graph, "walks", "steps_per_second")]
            rows += [beside_the_cpu(graph, "trees", "seconds_per_root"), beside_the_cpu(small, "square", "seconds")]
    report(rows)


if __name__ == "__main__":
    main()
