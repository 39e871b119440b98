"""Time every kind of stage under this checkout and under another, by turns, to see whether a change cost anything."""

import argparse
import os
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Watched, epoch_seconds, made_graph, preprocessing, run_recipe
from ingesting import export
from products import RMAT, SQUARE
from sampling import KEYS, TIGHT
from sparse_features import TRAIN, write_words

from outcrop.pipeline.base.sizes import GIB, MIB

Case = tuple[str, Path, dict[str, Any], str, dict[str, Any]]  # its name, folder, stages, the stage to force, resources
OWN_FILES = {"M as gzipped CSV": export, "M with sparse features": write_words}  # written only if the case runs


def cases(folder: Path, data: Path) -> Iterator[Case]:
    """The stages after the forced one run again too, and are timed as well. For `model`, the time is an epoch's."""
    m, s = folder / "M", folder / "S"
    whole, small = made_graph(m, "M", "gcn", 3), made_graph(s, "S", "gat", 4)
    tiles = {name: whole[name] for name in ("graph", "parts", "tiles")}
    yield "M", m, whole, "graph", {}
    for name, keys in KEYS.items():
        yield "M", m, tiles | {name: {"use": "sample", "input": "tiles", **keys}}, name, {}
    yield "M in 64 MiB", m, tiles | {"walk": {"use": "sample", "input": "tiles", **KEYS["walk"]}}, "walk", TIGHT
    for label, roots, resources in (("M", 64, {}), ("M in 64 MiB", 8, TIGHT)):
        yield label, m, tiles | {"bfs": {"use": "bfs", "input": "tiles", "roots": roots}}, "bfs", resources
    yield (
        "M",
        m,
        {"graph": tiles["graph"], "compress": {"use": "compress", "input": "graph", "ratio": 10}},
        "compress",
        {},
    )
    text = {"use": "ingest", "edges": "edges.csv.gz", "nodes": "nodes.csv.gz", "undirected": True}
    yield "M as gzipped CSV", m, {"graph": text}, "graph", {}
    words = tiles | {"graph": tiles["graph"] | {"features": "words.npz"}, "model": TRAIN | {"epochs": 3}}
    yield "M with sparse features", m, words, "model", {}
    del small["scores"]
    yield "S, GAT", s, small, "model", {}
    sage = small["model"] | {"model": whole["model"]["model"] | {"name": "sage"}, "epochs": 8}
    yield "S, GraphSAGE", s, small | {"model": sage}, "model", {}
    yield "RMAT", s, preprocessing() | {"graph": RMAT} | SQUARE, "square", {}
    if data.is_dir():
        yield "com-DBLP in 64 MiB", s, preprocessing(edges=data / "com-dblp/edges.csv.gz") | SQUARE, "square", TIGHT
        files = {key: data / "cora" / f"{key}.csv" for key in ("edges", "nodes")}
        cora = preprocessing(**files, features=data / "cora/features.npz")
        yield "Cora", s, cora | {"model": TRAIN | {"epochs": 200}}, "model", {}


def importable(checkout: Path, folder: Path) -> str:
    """Return a PYTHONPATH under which `outcrop` is that checkout."""
    (folder / "outcrop").mkdir(parents=True)
    for path in (*checkout.glob("api/*.py"), checkout / "pipeline", checkout / "stages"):
        (folder / "outcrop" / path.name).symlink_to(path.resolve())
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout, whose kernels have been compiled")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder with the public graphs")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and stores go meanwhile; 30 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk.absolute()) as name:
        checkouts = {"other": arguments.other, "this": Path(__file__).parents[1]}
        paths = {side: importable(checkout, Path(name, side)) for side, checkout in checkouts.items()}

        def run_as(side: str, folder: Path, stages: dict, resources: dict, *options: str) -> Watched:
            """Each side has its own store, since their formats may differ."""
            os.environ["PYTHONPATH"] = paths[side]
            return run_recipe(
                folder, stages, {"memory": GIB, **resources}, f"--set=store={side}.store", *options, quiet=True
            )

        print("| Figure | The other's seconds | This one's | Ratio of the least | Peak MiB |\n|---|---|---|---|---|")
        for label, folder, stages, forced, resources in cases(Path(name), arguments.data.resolve()):
            if not re.search(arguments.only, f"{label}: {forced}"):
                continue
            if label in OWN_FILES:
                OWN_FILES[label](folder)
            seconds, peaks = defaultdict(lambda: defaultdict(list)), defaultdict(list)
            for side in paths if forced != "graph" else ():  # so that no earlier stage loads a timed run's libraries
                run_as(side, folder, dict(list(stages.items())[: list(stages).index(forced)]), {})
            for turn in range(arguments.rounds):
                for side in list(paths)[:: -1 if turn % 2 else 1]:
                    done = run_as(side, folder, stages, resources, f"--force={forced}")
                    peaks[side].append(done.peak_memory / MIB)
                    for stage in list(stages)[list(stages).index(forced) :]:
                        report = done.answer["stages"][stage]
                        figure = epoch_seconds(report["metrics"]) if stage == "model" else report["seconds"]
                        seconds[stage][side].append(figure)
            peak = ", ".join(f"{statistics.median(peaks[side]):.0f}" for side in paths)
            for stage, found in seconds.items():
                other, this = (", ".join(f"{each:.3g}" for each in found[side]) for side in paths)
                ratio = min(found["this"]) / min(found["other"])
                print(f"| {label}: {stage} | {other} | {this} | {ratio:.2f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
