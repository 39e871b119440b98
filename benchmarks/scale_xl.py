"""XL, with over 2^31 edges, through every stage within 4 GiB, beside a graph of its shape and a tenth of its size.

The tenth runs twice: with a tenth of the buffers, where it streams as XL does, and with all of XL's memory, which holds
its edges. XL needs about 50 GB of disk, and its checks 12 GB of memory. Run `make kernels` first.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from harness import epoch_seconds, report
from scale import cost_rows, plan, projection_rows, run_watching_disk
from xl_checks import check

from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

NODES, DRAWS, LEAST_EDGES = 20_000_000, 1_180_000_000, 2_200_000_000
MEMORY, BUFFERS = 4 * GIB, 3500 * MIB  # the latter is about what the former leaves


def stages_at(scale: float) -> dict:
    graph = {"nodes": round(scale * NODES), "edges": round(scale * DRAWS), "undirected": True, "features": 8}
    return {
        "graph": {"use": "generate", **graph},
        "parts": {"use": "partition", "input": "graph"},
        "tiles": {"use": "bcsr", "input": "parts"},
        "model": {"use": "train", "input": "tiles", "model": {"name": "gcn", "layers": 2, "hidden": 16}, "epochs": 2},
        "search": {"use": "bfs", "input": "tiles"},
        "walks": {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 20},
        "scores": {"use": "predict", "input": "tiles", "trained": "model", "embeddings": True},
    }


def disk_taken(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.glob("*.store/results/**/*"))


def measure(size: str, folder: Path, scale: float, resources: dict) -> dict:
    """Run each stage by a command of its own, so that none shares the cores. Go on from the figures in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    stages, file = stages_at(scale), folder / "figures.json"
    figures = json.loads(file.read_text()) if file.exists() else {"plan": plan(folder, stages, resources), "stages": {}}
    for name in [name for name in stages if name not in figures["stages"]]:
        before, planned = disk_taken(folder), figures["plan"]["stages"][name]
        ran, disk = run_watching_disk(folder, stages, resources, name, "--force", name)  # whole, even if it was cut off
        took = figures["stages"][name] = ran.answer["stages"][name] | {"memory": ran.peak_memory, "disk": before + disk}
        file.write_text(json.dumps(figures))
        memory, projected, disk = map(format_bytes, (took["memory"], planned["memory_bytes"], took["disk"]))
        each = 1e9 * took["seconds"] / figures["stages"]["graph"]["metrics"]["edges"]
        spent = f"{took['seconds']:.1f} s, {each:.1f} ns an edge"
        print(f"{size}, {name}: {spent}, memory {memory} of {projected}, disk {disk}", flush=True)
    if "checks" not in figures:
        figures["checks"] = check(next(folder.glob("*.store")), stages["graph"])
        file.write_text(json.dumps(figures))
        print(*(f"{size}, {name}: {figure}" for name, figure, _ in figures["checks"]), sep="\n", flush=True)
    return figures


def costs(figures: dict) -> tuple[dict, int]:
    done = figures["stages"]
    seconds = {name: stage["seconds"] for name, stage in done.items()}
    return seconds | {"epoch": epoch_seconds(done["model"]["metrics"])}, done["graph"]["metrics"]["edges"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of both graphs, and of their `buffers`")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the stores go meanwhile")
    parser.add_argument("--keep", type=Path, help="a folder to use and keep instead. A later run goes on from it")
    arguments, rows, found = parser.parse_args(), [], {}
    with tempfile.TemporaryDirectory(dir=arguments.disk) as temporary:
        scale = arguments.scale
        for size, part, share in (("tenth", 0.1, scale / 10), ("ample tenth", 0.1, scale), ("XL", 1, scale)):
            folder = (arguments.keep or Path(temporary)) / f"{size.replace(' ', '-')}-{scale:g}"
            resources = {"memory": MEMORY} | ({"buffers": int(share * BUFFERS)} if share != 1 else {})
            found[size] = measure(size, folder, part * scale, resources)
            rows += [(f"{size}: {name}", figure, "no difference", met) for name, figure, met in found[size]["checks"]]
            for store in folder.glob("*.store") if size != "XL" else ():
                shutil.rmtree(store)
    figures, least = found.pop("XL"), round(scale * LEAST_EDGES)
    large, planned, done = costs(figures), figures["plan"], figures["stages"]
    memory, disk = (max(each[key] for each in done.values()) for key in ("memory", "disk"))
    over = [name for name, took in done.items() if took["memory"] > planned["stages"][name]["memory_bytes"]]
    rows.append(("XL: stored edges", f"{large[1]:,}", f"{least:,}", large[1] >= least))
    rows.append(("XL: peak memory", f"{memory / MIB:.0f}MiB", format_bytes(MEMORY), memory <= MEMORY))
    rows += projection_rows("XL", planned, memory, disk)
    rows.append(("XL: stages over their projected memory", ", ".join(over) or "none", "none", not over))
    for size, small in found.items():
        rows += cost_rows(f"XL against its {size}", large, costs(small))
    report(rows)


if __name__ == "__main__":
    main()
