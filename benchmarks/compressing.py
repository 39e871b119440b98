"""What `compress` costs in accuracy on the public graphs, and what it gains in speed on M."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from harness import epoch_seconds, made_graph, preprocessing, report, run_recipe
from scipy import sparse
from sklearn.decomposition import PCA

from outcrop.pipeline.base.sizes import GIB, MIB

GRAPHS = ["cora", "citeseer", "pubmed", "amazon-photo", "amazon-computers", "amazon-photo 128", "amazon-computers 128"]
TRAIN = {"use": "train", "model": {"name": "gcn", "dropout": 0.5}, "lr": 0.01, "weight_decay": 5e-4, "epochs": 200}
CHECKED = {"ratio 10": {"ratio": 10}, "merge 0.25": {"merge": 0.25}}
CHARTED = {"merged": [20, 40, 80], "merged 128": [5, 20, 40], "quantised": [7, 13, 20], "quantised 128": [2, 3, 4]}

Row = tuple[str, str, str, bool]


def compressed(keys: dict) -> dict:
    return {
        "small": {"use": "compress", "input": "graph", **keys},
        "small parts": {"use": "partition", "input": "small"},
        "small tiles": {"use": "bcsr", "input": "small parts"},
    }


def public_graph(data: Path, name: str, folder: Path) -> dict:
    source, _, columns = name.partition(" ")
    features = data / source / "features.npz"
    if columns:
        reduced = PCA(int(columns), random_state=0).fit_transform(sparse.load_npz(features).toarray())
        np.save(features := folder / "reduced.npy", reduced.astype(np.float32))
    return preprocessing(edges=data / source / "edges.csv", nodes=data / source / "nodes.csv", features=features)


def accuracy(folder: Path, stages: dict, keys: dict | None, seeds: int) -> tuple[float, dict]:
    """Return the mean test accuracy, and the metrics of `compress`."""
    stages, tiles = (stages, "tiles") if keys is None else (stages | compressed(keys), "small tiles")
    stages = stages | {f"seed{seed}": {**TRAIN, "input": tiles, "seed": seed} for seed in range(seeds)}
    answer = run_recipe(folder, stages, {}, quiet=True).answer["stages"]
    scores = [100 * answer[f"seed{seed}"]["metrics"]["test"] for seed in range(seeds)]
    return statistics.mean(scores), answer.get("small", {}).get("metrics", {})


def on_public_graph(data: Path, name: str, folder: Path, seeds: int, curves: dict | None) -> list[Row]:
    stages, narrow, rows = public_graph(data, name, folder), name.endswith(" 128"), []
    exact = accuracy(folder, stages, None, seeds)[0]
    for label, keys in CHECKED.items():
        score, metrics = accuracy(folder, stages, keys, seeds)
        allowed = 2.5 if "merge" in keys else 1.5 if narrow else 1
        figure = f"{exact:.1f} to {score:.1f} at ratio {metrics['ratio']:.1f}, edge_ratio {metrics['edge_ratio']:.1f}"
        met = exact - score <= allowed and metrics["ratio"] >= 10 and ("ratio" in keys or metrics["edge_ratio"] >= 2.5)
        rows.append((f"{name}, {label}", figure, f"{allowed} points lost", met))
    for kind, keys in (("merged", {}), ("quantised", {"merge": 1})) if curves is not None else ():
        points = curves.setdefault(name, {}).setdefault(kind, [(1, exact)])
        for ratio in sorted(CHARTED[kind + " 128" * narrow] + [10] * (not keys)):
            try:
                score, metrics = accuracy(folder, stages, {"ratio": ratio, **keys}, seeds)
            except SystemExit:  # refused, as out of reach
                break
            points.append((metrics["ratio"], score))
    return rows


def draw(curves: dict, path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 4, figsize=(12, 5.5), layout="constrained")
    for panel, (name, lines) in zip(panels.flat, curves.items(), strict=False):
        for (kind, points), marker in zip(lines.items(), "os", strict=True):
            panel.plot(*zip(*points, strict=True), marker=marker, label="default" if kind == "merged" else "merge: 1")
        panel.set(title=name, xscale="log", xlabel="ratio", ylabel="test accuracy, %")
        panel.set_xticks([1, 3, 10, 30, 100], ["exact", "3", "10", "30", "100"])
        panel.set_ylim(min(panel.get_ylim()[0], points[0][1] - 5), points[0][1] + 2.5)
    panels.flat[-1].axis("off")
    panels.flat[-1].legend(*panels.flat[0].get_legend_handles_labels(), loc="center")
    figure.savefig(path, dpi=80)


def on_m(folder: Path, epochs: int) -> list[Row]:
    stages, resources = made_graph(folder, "M", "gcn", epochs), {"memory": GIB}
    del stages["scores"]
    stages |= compressed({"ratio": 10}) | {"on codes": stages["model"] | {"input": "small tiles"}}
    stages["then exact"] = stages["model"] | {"init": {"stage": "on codes"}, "epochs": 0}
    run_recipe(folder, stages, resources, "small")  # which compiles the kernels
    run = run_recipe(folder, stages, resources, "--force=small")
    done = run.answer["stages"]
    small, exact, quick, full = (done[name]["metrics"] for name in ("small", "model", "on codes", "then exact"))
    seconds, slow, fast = done["small"]["seconds"], epoch_seconds(exact), epoch_seconds(quick)
    print(f"M: {small}; the weights trained on it score {100 * full['test']:.1f} on the full graph")
    return [
        ("M: ratio", f"{small['ratio']:.2f}", "10", small["ratio"] >= 10),
        (
            "M: peak memory",
            f"{done['small']['peak_memory_bytes'] / MIB:.0f}MiB, of the run {run.peak_memory / MIB:.0f}MiB",
            "1GiB",
            run.peak_memory <= GIB,
        ),
        ("M: compress", f"{seconds:.1f} s, {seconds / slow:.1f} exact epochs", "10", seconds < 10 * slow),
        ("M: epoch", f"{fast:.2f} s for {slow:.2f} s, {slow / fast:.1f} times", "3 times", slow >= 3 * fast),
        (
            "M: accuracy",
            f"{100 * exact['test']:.1f} to {100 * quick['test']:.1f}",
            "3 points lost",
            exact["test"] - quick["test"] <= 0.03,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="has a folder for each public graph")
    parser.add_argument("--no-m", action="store_true", help="leave the graph M out")
    parser.add_argument("--chart", type=Path, help="also try other ratios, and draw them here")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and the stores go meanwhile")
    arguments, rows = parser.parse_args(), []
    curves = {} if arguments.chart else None
    for name in GRAPHS if arguments.data else ():
        with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
            rows += on_public_graph(arguments.data.resolve(), name, Path(folder), arguments.seeds, curves)
    if curves:
        print(curves)
        draw(curves, arguments.chart)
    if not arguments.no_m:
        with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
            rows += on_m(Path(folder), epochs=30)
    report(rows)


if __name__ == "__main__":
    main()
