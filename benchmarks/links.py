"""Link prediction beside PyG on the same splits: scores on public graphs, and an epoch on M."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import epoch_seconds, made_graph, preprocessing, report, run_recipe, watch

from outcrop.pipeline.base.sizes import GIB, MIB, format_bytes

PYG = Path(__file__).with_name("pyg_links.py")
LEAST_FASTER = 4
GCN = {"model": {"name": "gcn", "hidden": 128, "out": 64}, "lr": 0.01, "epochs": 100}
LIGHTGCN = {"model": {"name": "lightgcn", "layers": 2, "hidden": 64}, "lr": 0.01, "epochs": 150, "eval_every": 10}
LIGHTGCN |= {"loss": "bpr", "metric": "recall@20"}
RGCN = {"model": {"name": "rgcn", "layers": 1, "embedding": 64, "hidden": 64, "bases": 4, "dropout": 0.0}}
RGCN |= {"decoder": "distmult", "negatives": 4, "metric": "mrr", "lr": 0.02, "epochs": 300, "eval_every": 50}

Row = tuple[str, str, str, bool]


def held_out(stages: dict[str, Any], **split: Any) -> dict[str, Any]:
    stages["parts"]["input"] = "held"
    return stages | {"held": {"use": "split_edges", "input": "graph", **split}}


def training(keys: dict[str, Any], seed: int = 0) -> dict[str, Any]:
    return {"use": "train", "input": "tiles", "task": "link", "seed": seed, **keys}


def scores(
    folder: Path, name: str, stages: dict[str, Any], keys: dict[str, Any], seeds: int, margin: Callable
) -> list[Row]:
    """`margin` gives, from PyG's mean, how far below it ours may be."""
    runs = {f"seed{seed}": training(keys, seed) for seed in range(seeds)}
    answer = run_recipe(folder, stages | runs, {}, quiet=True).answer["stages"]
    ours = [answer[each]["metrics"]["test"] for each in runs]
    theirs = watch(PYG, keys["model"]["name"], folder / "recipe.store", json.dumps(keys), str(seeds)).answer
    metrics, mean = answer["seed0"]["metrics"], statistics.mean(theirs)
    measured, target = (
        f"{statistics.mean(each):.3f}, from {min(each):.3f} to {max(each):.3f}" for each in (ours, theirs)
    )
    measured += f"; the most popular give {metrics['baseline_test']:.3f}" if "baseline_test" in metrics else ""
    target = f"within {margin(mean):.3f} of PyG's {target}"
    return [(f"{name}: test {metrics['metric']}", measured, target, statistics.mean(ours) >= mean - margin(mean))]


def citations(name: str, folder: Path, args: argparse.Namespace) -> list[Row]:
    files = {"edges": "edges.csv", "nodes": "nodes.csv", "features": "features.npz"}
    stages = held_out(preprocessing(**{key: args.data / name / file for key, file in files.items()}))
    return scores(folder, name, stages, GCN, args.seeds, lambda mean: 0.01)


def movies(folder: Path, args: argparse.Namespace) -> list[Row]:
    ratings = {
        "path": args.data / "movietweetings-100k" / "ratings.csv.gz",
        "src": "user",
        "dst": "movie",
        "weight": None,
    }
    rates = {"src_type": "user", "dst_type": "movie", "edges": ratings}
    stages = held_out(preprocessing(node_types={"user": {}, "movie": {}}, edge_types={"rates": rates}))
    return scores(folder, "movietweetings-100k", stages, LIGHTGCN, args.seeds, lambda mean: 0.05 * mean)


def triples(name: str, folder: Path, args: argparse.Namespace) -> list[Row]:
    edges = {"path": args.data / name / "edges.csv.gz", "relation": "relation", "split": "split"}
    stages = held_out(preprocessing(edges=edges, self_loops="keep"), by="column")
    return scores(folder, name, stages, RGCN, args.seeds, lambda mean: 0.03)


def large(folder: Path, args: argparse.Namespace) -> list[Row]:
    stages = held_out(made_graph(folder, "M", "gcn", 0))
    keys = {"model": stages["model"]["model"] | {"hidden": args.hidden, "out": 64}, "lr": 0.01, "epochs": 4}
    del stages["scores"]
    resources = {"memory": GIB} if args.device == "cpu" else {"device": args.device}
    done = run_recipe(folder, stages | {"model": training(keys | {"eval_every": 0})}, resources)
    theirs = watch(PYG, "epoch_seconds", folder / "recipe.store", json.dumps(keys | {"device": args.device}), "1")
    ours, (peer,) = epoch_seconds(done.answer["stages"]["model"]["metrics"]), theirs.answer
    if args.device != "cpu":
        return [("M: an epoch, held on the GPU", f"{1e3 * ours:.0f} ms", f"PyG's {1e3 * peer:.0f} ms", ours < peer)]
    memory = f"1GiB; PyG takes {format_bytes(theirs.peak_memory)}"
    return [
        ("M: peak memory", f"{done.peak_memory / MIB:.0f} MiB", memory, done.peak_memory <= GIB),
        ("M: an epoch", f"{ours:.1f} s", f"PyG's {peer:.1f} s / {LEAST_FASTER}", ours * LEAST_FASTER <= peer),
    ]


def main() -> None:
    parts = {name: partial(citations, name) for name in ("cora", "citeseer", "pubmed")} | {"movies": movies}
    parts |= {name: partial(triples, name) for name in ("umls", "wn18rr")} | {"M": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(parts)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder with the public graphs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--hidden", type=int, default=256, help="on M")
    parser.add_argument("--device", default="cpu", help="on M")
    args, rows = parser.parse_args(), []
    args.data = args.data.resolve()
    for name in args.names or parts:
        if name != "M" and not args.data.is_dir():
            print(f"Skipped: {name}, since there is no folder {args.data}")
            continue
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            rows += parts[name](Path(folder), args)
    report(rows)


if __name__ == "__main__":
    main()
