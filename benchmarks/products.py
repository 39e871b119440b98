"""com-DBLP squared beside SciPy, and a product five times the memory; each cut by bounds, and into equal blocks."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from harness import Watched, preprocessing, report, run_recipe, watch, write_recipe
from scipy import sparse

from outcrop.pipeline import open_store, run
from outcrop.pipeline.base.sizes import GIB, MIB, ceil_div, format_bytes

SQUARE = {"square": {"use": "multiply", "factors": ["tiles", "tiles"]}}
RMAT = {"use": "generate", "kind": "rmat", "nodes": 1 << 18, "edges": 1_400_000, "undirected": True}
TRIES = 3


def with_scipy(folder: Path) -> float:
    matrix = open_store(folder / "recipe.store")["tiles"].to_scipy()
    matrix = sparse.csr_array((matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)))
    start = time.perf_counter()
    sparse.save_npz(folder / "square.npz", matrix @ matrix, compressed=False)
    seconds = time.perf_counter() - start
    (folder / "square.npz").unlink()
    return seconds


def loaded_first(recipe: str, rows: str) -> None:
    """Run as `outcrop run --json` does, with the libraries in already. Unless `rows` is 0, every block has so many."""
    import outcrop.pipeline.execution.stage_runner
    import outcrop.stages.multiply.run_multiply  # noqa: F401
    from outcrop.stages.multiply.product_task import Product

    if int(rows):
        Product._cut = lambda self, device, low, high: self.left.cut(low, high, int(rows), 1 << 60)
    print(json.dumps({"stages": run(recipe, force=["square"])}))


def quickest(label: str, runs: Iterable[Watched]) -> dict:
    best = min(runs, key=lambda each: each.answer["stages"]["square"]["seconds"])
    done = best.answer["stages"]["square"] | {
        "peak": best.peak_memory,
        "nodes": best.answer["stages"]["graph"]["metrics"]["nodes"],
    }
    print(f"{done['metrics']['edges']:,} entries in {done['metrics']['blocks']:,} blocks, {label}: ", end="")
    print(f"{done['seconds']:.2f} s, {format_bytes(best.peak_memory)}")
    return done


def both_ways(folder: Path, stages: dict, resources: dict, tries: int) -> dict:
    run_recipe(folder, stages, resources, quiet=True)
    recipe = write_recipe(folder, stages | SQUARE, resources)
    done = quickest("cut by bounds", (watch(__file__, recipe, "0", quiet=True) for _ in range(tries)))
    rows = ceil_div(done["nodes"], done["metrics"]["blocks"])
    quickest(f"{rows:,} rows each", (watch(__file__, recipe, str(rows), quiet=True) for _ in range(tries)))
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with com-dblp")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the stores go meanwhile; 20 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = preprocessing(edges=next((arguments.data.resolve() / "com-dblp").glob("edges.*")))
        warm = both_ways(Path(name), stages, tight := {"buffers": 64 * MIB}, TRIES)["seconds"]
        runs = (run_recipe(Path(name), stages | SQUARE, tight, "--force=square", quiet=True) for _ in range(TRIES))
        cold = quickest("with loading the libraries", runs)["seconds"]
        theirs = min(with_scipy(Path(name)) for _ in range(TRIES))
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        large = both_ways(Path(name), preprocessing() | {"graph": RMAT}, {"memory": GIB}, 1)
    size, peak = 8 * large["metrics"]["edges"], large["peak"]
    report(
        [
            ("com-DBLP squared", f"{warm:.2f} s", f"SciPy's {theirs:.2f} s", warm <= theirs),
            ("That, with our imports and not SciPy's", f"{cold:.2f} s", f"{theirs:.2f} s", cold <= theirs),
            ("RMAT squared", format_bytes(size), "at least 5GiB", size >= 5 * GIB),
            ("Its peak memory", format_bytes(peak), "1GiB", peak <= GIB),
        ]
    )


if __name__ == "__main__":
    loaded_first(*sys.argv[1:]) if sys.argv[1:] and sys.argv[1].endswith(".yaml") else main()
