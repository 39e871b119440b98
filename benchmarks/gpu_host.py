"""What an epoch of GCN on M asks of the host when it trains on a GPU. It needs no GPU: see `free_gpu.py`."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from free_gpu import FreeGpu
from harness import made_graph, report, run_recipe, write_recipe

from outcrop.pipeline import run
from outcrop.pipeline.base.sizes import MIB
from outcrop.stages.train.trainer import Trainer

COUNTED_EPOCH, EPOCHS = 3, 18  # the first epochs still fill caches, and those after the counted one are timed
CASES = {"held": {}, "streamed": {"device_memory": "1GiB"}}
COUNTS = "launches", "copies", "waits", "bytes_copied"
MOST = {
    "held": {"waits": 2, "host_seconds": 0.02},
    "streamed": {"launches": 800, "copies": 300, "bytes_copied": 3494 * MIB, "host_seconds": 0.06},
}


def measure(gpu: FreeGpu, recipe: Path) -> dict[str, float]:
    figures, seconds, step = {}, [], Trainer._step

    def watched_step(trainer: Trainer, state: Any, optimizer: Any) -> None:
        if state.epoch < COUNTED_EPOCH:
            gpu.counts.clear()
            gpu.results.clear()
            step(trainer, state, optimizer)
            figures.update({name: gpu.counts[name] for name in COUNTS})
            return
        with gpu.timing():
            start = time.perf_counter()
            step(trainer, state, optimizer)
            seconds.append(time.perf_counter() - start)

    with patch.object(Trainer, "_step", watched_step), gpu:
        run(recipe, stages=["model"], force=["model"])
    return figures | {"host_seconds": statistics.median(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures, and no targets")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, gpu = parser.parse_args(), FreeGpu()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), "M", "gcn", EPOCHS)
        run_recipe(folder, stages, {}, "tiles", quiet=True)
        gpu.install()
        found = {
            case: measure(gpu, write_recipe(folder, stages, {"device": "cuda"} | caps)) for case, caps in CASES.items()
        }
    if arguments.json:
        print(json.dumps(found))
        return
    rows = []
    for case, figures in found.items():
        for name, value in figures.items():
            most = MOST[case].get(name)
            target = "none" if most is None else f"at most {most:,}"
            rows.append((f"{case}: {name}", f"{round(value, 4):,}", target, most is None or value <= most))
    report(rows)


if __name__ == "__main__":
    main()
