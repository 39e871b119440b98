"""Ingest a benchmark graph as a warehouse would export it, beside pandas and SciPy building the same CSR in memory."""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse as sp
from harness import preprocessing, report, run_recipe, watch, write_graph

from outcrop.pipeline.base.sizes import GIB, MIB

RESOURCES = {"memory": GIB}


def export(folder: Path) -> None:
    """Write the arrays as tables, with the ids as they are and as text."""
    edges, labels, features = (np.load(folder / f"{name}.npy") for name in ("edges", "labels", "features"))
    rng = np.random.default_rng(0)
    splits = {name: rng.choice(["train", "val", "test"], len(labels)) for name in ("split", "other_split")}
    names = pa.array([f"user-{number:08x}" for number in rng.permutation(len(labels)) * 977])
    vectors = pa.FixedSizeListArray.from_arrays(features.reshape(-1), features.shape[1])
    for kind, ids in (("integer", pa.array(np.arange(len(labels)))), ("text", names)):
        table = pa.table({"src": ids.take(edges[0]), "dst": ids.take(edges[1])})
        nodes = pa.table({"id": ids, "label": labels, "other_label": labels % 7, **splits})
        pq.write_table(table, folder / f"{kind}-edges.parquet")
        pq.write_table(nodes.append_column("x", vectors), folder / f"{kind}-nodes.parquet")
    for name, content in (("edges", table), ("nodes", nodes)):
        with pa.output_stream(folder / f"{name}.csv.gz") as stream:
            pyarrow.csv.write_csv(content, stream)


def peer(path: str, undirected: bool) -> None:
    """Integer ids are taken as row numbers, which spares the peer finding the nodes."""
    start = time.perf_counter()
    frame = pd.read_parquet(path)
    ends = frame["src"], frame["dst"]
    if frame["src"].dtype.kind != "i":
        ends = np.split(pd.factorize(pd.concat(ends), sort=True)[0], 2)
    src, dst = map(np.asarray, ends)
    matrix = sp.csr_array((np.ones(len(src), np.float32), (src, dst)), shape=(max(src.max(), dst.max()) + 1,) * 2)
    matrix = matrix + matrix.T if undirected else matrix
    print(json.dumps({"seconds": time.perf_counter() - start, "edges": matrix.nnz}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, rows = parser.parse_args(), []

    def call(code: str):
        return watch("-c", f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; from ingesting import *; {code}")

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder = Path(name)
        write_graph(folder, arguments.size)
        call(f"export(Path({name!r})); print(0)")

        def run(*stages: str, afresh: bool = True, **keys):
            if afresh:
                shutil.rmtree(folder / "recipe.store", ignore_errors=True)
            return run_recipe(folder, preprocessing(**keys), RESOURCES, *stages, quiet=True)

        tables = {
            "gzipped CSV": {"edges": "edges.csv.gz", "nodes": {"path": "nodes.csv.gz"}, "features": "features.npy"},
            "Parquet": {"edges": "integer-edges.parquet", "nodes": {"path": "integer-nodes.parquet", "features": "x"}},
        }
        run(**tables["Parquet"])  # compiles the kernels
        for label, keys in tables.items():
            first = run(**keys)
            figure = f"{first.peak_memory / MIB:.0f}MiB; ingest {first.answer['stages']['graph']['seconds']:.1f} s"
            rows.append((f"{label}: peak memory of preprocessing", figure, "1GiB", first.peak_memory <= GIB))
            for key in ("split", "label"):
                again = run(afresh=False, **keys | {"nodes": keys["nodes"] | {key: f"other_{key}"}}).seconds
                figure = f"{again:.2f} s of {first.seconds:.1f} s, {again / first.seconds:.2f}"
                rows.append((f"{label}: a new {key} column", figure, "under 0.2", again < first.seconds / 5))
        alone = run("graph", edges="edges.csv.gz")
        figure = f"{alone.peak_memory / MIB:.0f}MiB; {alone.answer['stages']['graph']['seconds']:.1f} s"
        rows.append(("gzipped CSV: the edges alone", figure, "1GiB", alone.peak_memory <= GIB))
        for kind in ("integer", "text"):
            for undirected in (False, True):
                path = folder / f"{kind}-edges.parquet"
                ours = run("graph", edges=path, undirected=undirected, self_loops="keep").answer["stages"]["graph"]
                theirs = call(f"peer({str(path)!r}, {undirected})").answer
                assert ours["metrics"]["edges"] == theirs["edges"]
                ratio = ours["seconds"] / theirs["seconds"]
                figure = f"{ours['seconds']:.2f} s against {theirs['seconds']:.2f} s, {ratio:.2f}"
                label = f"Parquet edges, {kind} ids, {'undirected' if undirected else 'directed'}"
                rows.append((label, figure, "at most 2", ratio <= 2))
    report(rows)


if __name__ == "__main__":
    main()
