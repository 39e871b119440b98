"""Typed graphs and embeddings: R-GCN on AIFB, GraphSAGE on ogbn-mag's shape, rare edge types, and a large table."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import epoch_seconds, made_graph, preprocessing, report, run_recipe, watch
from make_typed_graph import EDGES, FEATURES, NODES, write_typed_graph
from pyg_typed import RGCN

from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

PYG = Path(__file__).with_name("pyg_typed.py")
LEAST_FASTER = 3
LABELLED = {
    "features": "features.npy",
    "labels": "labels.npy",
    "split": {key: f"{key}.npy" for key in ("train", "val", "test")},
}

Row = tuple[str, str, str, bool]


def training(model: dict[str, Any], **keys: Any) -> dict[str, Any]:
    return {"use": "train", "input": "tiles", "model": model, "lr": 0.01, "epochs": 4, "eval_every": 0} | keys


def aifb(folder: Path, args: argparse.Namespace) -> list[Row]:
    if not (graph := args.data.resolve() / "aifb").is_dir():
        print(f"Skipped: there is no folder {graph}")
        return []
    edges, nodes = (
        {"path": graph / "edges.csv.gz", "relation": "relation"},
        {"path": graph / "nodes.csv", "features": []},
    )
    model = {"name": "rgcn"} | {key: RGCN[key] for key in ("embedding", "hidden", "bases")}
    keys = {key: RGCN[key] for key in ("lr", "weight_decay", "epochs")}
    seeds = {f"seed{seed}": training(model, seed=seed, **keys) for seed in range(5)}
    answer = run_recipe(folder, preprocessing(edges=edges, nodes=nodes) | seeds, {}, quiet=True).answer["stages"]
    ours, theirs = [answer[name]["metrics"]["test"] for name in seeds], watch(PYG, "aifb", graph).answer
    mean, low, high = statistics.mean(ours), min(theirs["test"]), max(theirs["test"])
    measured = f"{mean:.3f}, from {min(ours):.3f} to {max(ours):.3f}"
    spread = f"PyG's {statistics.mean(theirs['test']):.3f}, from {low:.3f} to {high:.3f}"
    seconds = epoch_seconds(answer["seed4"]["metrics"]), theirs["epoch_seconds"]
    return [
        ("AIFB: test accuracy", measured, spread, mean >= low),
        ("AIFB: an epoch", f"{seconds[0]:.3f} s", f"PyG's {seconds[1]:.3f} s", seconds[0] < seconds[1]),
    ]


def mag_stages(hidden: int) -> dict[str, Any]:
    nodes = {name: LABELLED if name == "paper" else {"nodes": f"{name}.npy"} for name in NODES}
    edges = {name: {"src_type": source, "dst_type": target, "edges": f"{name}.npy"} for source, name, target in EDGES}
    return preprocessing(node_types=nodes, edge_types=edges, self_loops="keep") | {
        "model": training({"name": "sage", "hidden": hidden, "embedding": FEATURES}),
        "scores": {
            "use": "predict",
            "input": "tiles",
            "trained": "model",
            "logits": False,
            "to": "predictions.parquet",
        },
    }


def mag(folder: Path, args: argparse.Namespace) -> list[Row]:
    write_typed_graph(folder, args.scale)
    ours = run_recipe(folder, mag_stages(args.hidden), {"memory": 2 * GIB})
    theirs = watch(PYG, "mag", folder, "--hidden", str(args.hidden))
    seconds, peer = epoch_seconds(ours.answer["stages"]["model"]["metrics"]), theirs.answer["epoch_seconds"]
    memory = f"2GiB; PyG takes {format_bytes(theirs.peak_memory)}"
    return [
        ("mag: peak memory", f"{ours.peak_memory / MIB:.0f} MiB", memory, ours.peak_memory <= 2 * GIB),
        ("mag: an epoch", f"{seconds:.1f} s", f"PyG's {peer:.1f} s / {LEAST_FASTER}", seconds * LEAST_FASTER <= peer),
    ]


def rare(folder: Path, args: argparse.Namespace) -> list[Row]:
    """The same 60,000 further edges on graph S, as 5 edge types and as 300."""
    made_graph(folder, "S", "sage", 0)
    further, seconds = np.random.default_rng(0).integers(100_000, size=(2, 60_000)), []
    for count in (5, 300):
        files = {"main": "edges.npy"} | {f"r{number}": f"r{number}of{count}.npy" for number in range(count)}
        for name, edges in zip(list(files.values())[1:], np.split(further, count, 1), strict=True):
            np.save(folder / name, edges)
        edges = {name: {"src_type": "node", "dst_type": "node", "edges": file} for name, file in files.items()}
        stages = preprocessing(node_types={"node": LABELLED}, edge_types=edges)
        done = run_recipe(folder, stages | {"model": training({"name": "sage"}, epochs=8)}, {"memory": GIB}, quiet=True)
        seconds.append(epoch_seconds(done.answer["stages"]["model"]["metrics"]))
    each, one_pass = 1000 * (seconds[1] - seconds[0]) / 295, 1000 * seconds[0] / 6  # an epoch has six aggregations
    measured = f"{each:.1f} ms; epochs take {seconds[0]:.2f} and {seconds[1]:.2f} s"
    return [
        ("A further rare edge type", measured, f"a tenth of a pass, which is {one_pass:.0f} ms", each <= one_pass / 10)
    ]


def table(folder: Path, args: argparse.Namespace) -> list[Row]:
    stages = made_graph(folder, "M", "gcn", 4)
    del stages["graph"]["features"]
    stages["model"]["model"]["embedding"] = 256
    done = run_recipe(folder, stages, {"memory": GIB})
    metrics = done.answer["stages"]["model"]["metrics"]
    measured = f"{done.peak_memory / MIB:.0f} MiB, with epochs of {epoch_seconds(metrics):.1f} s"
    return [("M with a table of 256: peak memory", measured, "1GiB", done.peak_memory <= GIB)]


def main() -> None:
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        {each.__name__: each for each in (aifb, mag, rare, table)},
    )
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(parts)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder with the public graphs")
    parser.add_argument("--scale", type=float, default=1, help="the share of ogbn-mag's size")
    parser.add_argument("--hidden", type=int, default=128)
    args, rows = parser.parse_args(), []
    for name in args.names or parts:
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            rows += parts[name](Path(folder), args)
    report(rows)


if __name__ == "__main__":
    main()
