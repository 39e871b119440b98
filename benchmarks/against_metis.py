"""`partition` beside METIS on the same graphs in the same run: halos and balance, and on the made graph the time."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pymetis
import scipy.sparse as sp
from harness import preprocessing, report, run_recipe, write_graph

from outcrop.pipeline import open_store
from outcrop.pipeline.base.sizes import MIB, format_bytes

PUBLIC = ["pubmed", "amazon-computers", "com-dblp"]
PARTS = 32


def metis(matrix: sp.csr_array) -> tuple[float, float, float]:
    """Return METIS's expansion and edge balance, and its seconds with the graph already in memory."""
    adjacency = pymetis.CSRAdjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64))
    start = time.perf_counter()
    part_of = np.array(pymetis.part_graph(PARTS, adjacency)[1])
    seconds = time.perf_counter() - start
    held = np.zeros((len(part_of), PARTS), bool)
    held[np.arange(len(part_of)), part_of] = True
    held[matrix.indices, np.repeat(part_of, np.diff(matrix.indptr))] = True
    return held.sum() / len(part_of), np.bincount(part_of, np.diff(matrix.indptr)).max() * PARTS / matrix.nnz, seconds


def compare(name: str, edges: Path, folder: Path, memory: int, timed: bool) -> list[tuple[str, str, str, bool]]:
    stages = preprocessing(edges=edges.resolve())
    stages = {"graph": stages["graph"], "parts": stages["parts"] | {"parts": PARTS}}
    run_recipe(folder, stages, {"memory": memory}, "graph", quiet=True)
    watched = run_recipe(folder, stages, {"memory": memory}, quiet=True)
    ours = watched.answer["stages"]["parts"]
    expansion, balance, seconds = ours["metrics"]["expansion"], ours["metrics"]["balance"], ours["seconds"]
    theirs, their_edges, their_seconds = metis(
        sp.csr_array(open_store(next(folder.glob("*.store")))["graph"].to_scipy())
    )
    print(f"{name}: Outcrop takes {seconds:.2f} s, and METIS {their_seconds:.2f} s")
    edges_held = ours["metrics"]["edge_balance"]
    ratio, share, peak = expansion / theirs, seconds / their_seconds, watched.peak_memory
    rows = [
        (f"{name}: expansion", f"{expansion:.2f}, {ratio:.2f} times METIS's {theirs:.2f}", "1.10 times", ratio <= 1.1),
        (f"{name}: balance", f"{balance:.3f}", "1.1", balance <= 1.1),
        (f"{name}: edge balance", f"{edges_held:.2f}, and METIS's {their_edges:.2f}", "1.3", edges_held <= 1.3),
    ]
    costs = [
        (f"{name}: time", f"{seconds:.1f} s, {share:.2f} of METIS's {their_seconds:.1f} s", "a third", share <= 1 / 3),
        (f"{name}: peak resident memory", format_bytes(peak), format_bytes(memory), peak <= memory),
    ]
    return rows + costs if timed else rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public graphs")
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--memory", type=int, default=1024, help="in MiB")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the stores go meanwhile")
    arguments = parser.parse_args()

    rows, memory = [], arguments.memory * MIB
    for graph in PUBLIC:
        if not (edges := next((arguments.data / graph).glob("edges.csv*"), None)):
            sys.exit(f"{arguments.data / graph} has no edges.csv. Name the folder that holds {', '.join(PUBLIC)}.")
        with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
            rows += compare(graph, edges, Path(name), memory, timed=False)
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        write_graph(name, arguments.size)
        rows += compare(arguments.size, Path(name) / "edges.npy", Path(name), memory, timed=True)
    report(rows)


if __name__ == "__main__":
    main()
