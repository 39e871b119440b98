"""From files to predictions on S, M and L: the cost of each stage for an edge, and `plan` against what the run took."""

import argparse
import shutil
import tempfile
import threading
from pathlib import Path

from harness import epoch_seconds, made_graph, report, run_recipe, watch, write_recipe

from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

RESOURCES = {"S": {"memory": 2 * GIB}, "M": {"memory": 2 * GIB, "buffers": 160 * MIB}, "L": {"memory": 2 * GIB}}
MOST_DISK = 40e9


def run_watching_disk(folder: Path, stages: dict, resources: dict):
    """Return the run, and the most that it added to the disk. A spill file has no name, so only the disk can tell."""
    used, done = [shutil.disk_usage(folder).used], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            used.append(shutil.disk_usage(folder).used)

    threading.Thread(target=sample, daemon=True).start()
    try:
        return run_recipe(folder, stages, resources), max(used) - used[0]
    finally:
        done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="SML")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and the stores go meanwhile")
    arguments, rows, costs = parser.parse_args(), [], {}
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
            folder = Path(name)
            stages = made_graph(folder, size, "gcn", epochs=2)
            stages["model"]["model"]["hidden"] = 128
            planned = watch(
                "-m", "outcrop.pipeline", "plan", write_recipe(folder, stages, RESOURCES[size]), "--json"
            ).answer
            ran, disk = run_watching_disk(folder, stages, RESOURCES[size])
        for stage, took in ran.answer["stages"].items():
            sizes = planned["stages"][stage]["memory_bytes"], took["peak_memory_bytes"]
            print("{}, {}: projected memory {} for {}".format(size, stage, *map(format_bytes, sizes)))
        for what, projected, took in (
            ("memory", planned["memory_bytes"], ran.peak_memory),
            ("disk", planned["disk_bytes"], disk),
        ):
            figure = f"{format_bytes(projected)} for {format_bytes(took)}, {projected / took:.2f}"
            rows.append((f"{size}: projected {what}", figure, "1 to 1.2", 1 <= projected / took <= 1.2))
        done = ran.answer["stages"]
        seconds = {name: stage["seconds"] for name, stage in done.items()} | {
            "epoch": epoch_seconds(done["model"]["metrics"])
        }
        costs[size] = seconds, done["graph"]["metrics"]["edges"]
        if size == "L":
            rows.append(("L: peak memory", f"{ran.peak_memory / MIB:.0f}MiB", "2GiB", ran.peak_memory <= 2 * GIB))
            rows.append(("L: store and scratch", f"{disk / 1e9:.1f} GB", "40 GB", disk <= MOST_DISK))
    if {"M", "L"} <= costs.keys():
        (small, few), (large, many) = costs["M"], costs["L"]
        for name in large:
            ratio = large[name] / many / (small[name] / few)
            rows.append(
                (
                    f"{name}: L against M, for an edge",
                    f"{large[name]:.1f} s and {small[name]:.1f} s, {ratio:.2f}",
                    "1.5",
                    ratio <= 1.5,
                )
            )
    report(rows)


if __name__ == "__main__":
    main()
