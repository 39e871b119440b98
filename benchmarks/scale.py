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


def plan(folder: Path, stages: dict, resources: dict, *names: str) -> dict:
    return watch("-m", "outcrop.pipeline", "plan", write_recipe(folder, stages, resources), *names, "--json").answer


def run_watching_disk(folder: Path, stages: dict, resources: dict, *names: str):
    """Return the run, and the most that it added to the disk. A spill file has no name, so only the disk can tell."""
    used, done = [shutil.disk_usage(folder).used], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            used.append(shutil.disk_usage(folder).used)

    threading.Thread(target=sample, daemon=True).start()
    try:
        return run_recipe(folder, stages, resources, *names), max(used) - used[0]
    finally:
        done.set()


def projection_rows(size: str, planned: dict, memory: int, disk: int) -> list:
    rows = []
    for what, projected, took in (("memory", planned["memory_bytes"], memory), ("disk", planned["disk_bytes"], disk)):
        figure = f"{format_bytes(projected)} for {format_bytes(took)}, {projected / took:.2f}"
        rows.append((f"{size}: projected {what}", figure, "1 to 1.2", 1 <= projected / took <= 1.2))
    return rows


def cost_rows(sizes: str, large: tuple[dict, int], small: tuple[dict, int]) -> list:
    """Each graph has its seconds by stage, and its edges."""
    rows = []
    for name, seconds in large[0].items():
        ratio = seconds / large[1] / (small[0][name] / small[1])
        figure = f"{seconds:.1f} s and {small[0][name]:.1f} s, {ratio:.2f}"
        rows.append((f"{name}: {sizes}, for an edge", figure, "1.5", ratio <= 1.5))
    return rows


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
            planned = plan(folder, stages, RESOURCES[size])
            ran, disk = run_watching_disk(folder, stages, RESOURCES[size])
        for stage, took in ran.answer["stages"].items():
            sizes = planned["stages"][stage]["memory_bytes"], took["peak_memory_bytes"]
            print("{}, {}: projected memory {} for {}".format(size, stage, *map(format_bytes, sizes)))
        rows += projection_rows(size, planned, ran.peak_memory, disk)
        done = ran.answer["stages"]
        seconds = {name: stage["seconds"] for name, stage in done.items()} | {
            "epoch": epoch_seconds(done["model"]["metrics"])
        }
        costs[size] = seconds, done["graph"]["metrics"]["edges"]
        if size == "L":
            rows.append(("L: peak memory", f"{ran.peak_memory / MIB:.0f}MiB", "2GiB", ran.peak_memory <= 2 * GIB))
            predict, epoch = seconds["scores"], seconds["epoch"]
            rows.append(("L: predict, in epochs", f"{predict:.1f} s, {predict / epoch:.2f}", "1", predict <= epoch))
            rows.append(("L: store and scratch", f"{disk / 1e9:.1f} GB", "40 GB", disk <= MOST_DISK))
    if {"M", "L"} <= costs.keys():
        rows += cost_rows("L against M", costs["L"], costs["M"])
    report(rows)


if __name__ == "__main__":
    main()
