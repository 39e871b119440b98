"""com-DBLP squared beside SciPy, and a product five times the memory; each cut by bounds, and into equal blocks."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import preprocessing, report, run_recipe, watch, write_recipe
from scipy import sparse

from outcrop.pipeline import open_store, run
from outcrop.pipeline.sizes import GIB, MIB, ceil_div, format_bytes, ranges

SQUARE = {"square": {"use": "multiply", "factors": ["tiles", "tiles"]}}
RMAT = {"use": "generate", "kind": "rmat", "nodes": 1 << 18, "edges": 1_200_000, "undirected": True}
TRIES = 3


def with_scipy(folder: Path) -> float:
    matrix = open_store(folder / "recipe.store")["tiles"].to_scipy()
    matrix = sparse.csr_array((matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)))
    start = time.perf_counter()
    sparse.save_npz(folder / "square.npz", matrix @ matrix, compressed=False)
    seconds = time.perf_counter() - start
    (folder / "square.npz").unlink()
    return seconds


def in_equal_blocks(recipe: str, rows: str) -> None:
    """Run as `outcrop run --json` does, with as many rows to every block."""
    from outcrop.stages.multiply.blocks import Product, Span

    Product._cut = lambda self, device, low, high: (Span(*span, False) for span in ranges(low, high, int(rows)))
    print(json.dumps({"stages": run(recipe, force=["square"])}))


def squared(folder: Path, stages: dict, resources: dict, tries: int) -> tuple[dict, int]:
    """Print both ways of cutting. Return the stage's report and the peak memory, of the quickest run by bounds."""
    run_recipe(folder, stages, resources, quiet=True)
    runs = [run_recipe(folder, stages | SQUARE, resources, "--force=square", quiet=True) for _ in range(tries)]
    best = min(runs, key=lambda each: each.answer["stages"]["square"]["seconds"])
    found, nodes = best.answer["stages"]["square"], best.answer["stages"]["graph"]["metrics"]["nodes"]
    rows = ceil_div(nodes, found["metrics"]["blocks"])
    equal = watch(__file__, write_recipe(folder, stages | SQUARE, resources), str(rows), quiet=True)
    for label, each in (("cut by bounds", best), (f"{rows:,} rows each", equal)):
        done = each.answer["stages"]["square"]
        print(f"{done['metrics']['edges']:,} entries in {done['metrics']['blocks']:,} blocks, {label}: ", end="")
        print(f"{done['seconds']:.2f} s, {format_bytes(each.peak_memory)}")
    return found, best.peak_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with com-dblp")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the stores go meanwhile; 20 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = preprocessing(edges=next((arguments.data.resolve() / "com-dblp").glob("edges.*")))
        ours = squared(Path(name), stages, {"buffers": 64 * MIB}, TRIES)[0]["seconds"]
        theirs = min(with_scipy(Path(name)) for _ in range(TRIES))
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        large, peak = squared(Path(name), preprocessing() | {"graph": RMAT}, {"memory": GIB}, 1)
    size = 8 * large["metrics"]["edges"]
    report(
        [
            ("com-DBLP squared", f"{ours:.2f} s", f"SciPy's {theirs:.2f} s", ours <= theirs),
            ("RMAT squared", format_bytes(size), "at least 5GiB", size >= 5 * GIB),
            ("Its peak memory", format_bytes(peak), "1GiB", peak <= GIB),
        ]
    )


if __name__ == "__main__":
    in_equal_blocks(*sys.argv[1:]) if sys.argv[1:] and sys.argv[1].endswith(".yaml") else main()
