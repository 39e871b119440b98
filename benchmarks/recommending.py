"""The top 10 of M's nodes for 100,000 sources, beside torch's dense products alone at their best blocking."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import preprocessing, report, run_recipe, write_graph
from make_graph import SIZES

from outcrop.pipeline.base.sizes import GIB, format_bytes
from outcrop.pipeline.memory.resources import Resources

WIDTH = 64
BLOCKS = [(256, 1024), (512, 512), (1024, 1024), (4096, 256), (2048, 4096)]  # sources by candidates


def products(sources: torch.Tensor, nodes: torch.Tensor, block: tuple[int, int], threads: int, apart: bool) -> float:
    """Time every product, and look at none. Threads work on blocks `apart`, or else together inside torch."""

    def multiply(own: torch.Tensor) -> None:
        torch.set_num_threads(1 if apart else threads)
        out = torch.empty(block[0] * block[1])
        for rows, others in product(own.split(block[0]), nodes.split(block[1])):
            torch.mm(rows, others.T, out=out[: len(rows) * len(others)].view(len(rows), -1))

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(multiply, sources.chunk(threads if apart else 1)))
    return time.perf_counter() - start


def dense_seconds(count: int, nodes: int, threads: int) -> float:
    rows = torch.randn(nodes, WIDTH)
    sample = rows[: 4096 * threads], rows[:65536]
    ways = list(product(BLOCKS, (True, False)))
    block, apart = min(ways, key=lambda way: min(products(*sample, way[0], threads, way[1]) for _ in range(2)))
    print(f"The best blocks are {block[0]} by {block[1]}, {'one to a thread' if apart else 'each on all threads'}")
    return products(rows[:count], rows, block, threads, apart)


def dense_seconds_on_gpu(count: int, nodes: int, device: str) -> float:
    rows, out = torch.randn(nodes, WIDTH, device=device), torch.empty(1024, nodes, device=device)
    for wanted in (1024, count):  # the first warms up
        start = time.perf_counter()
        for some in rows[:wanted].split(len(out)):
            torch.mm(some, rows.T, out=out[: len(some)])
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="M")
    parser.add_argument("--sources", type=int, default=100_000)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the store goes meanwhile; 3 GB")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    nodes, on_gpu = SIZES[arguments.size], arguments.device != "cpu"
    resources = {"device": arguments.device, "device_memory" if on_gpu else "memory": GIB}
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        write_graph(folder := Path(name), arguments.size)
        np.save(folder / "sources.npy", np.random.default_rng(0).choice(nodes, arguments.sources, replace=False))
        model = {"name": "gcn", "layers": 2, "hidden": WIDTH}
        stages = preprocessing(edges="edges.npy", features="features.npy") | {
            "held": {"use": "split_edges", "input": "graph"},
            "parts": {"use": "partition", "input": "held"},
            "model": {"use": "train", "input": "tiles", "task": "link", "model": model, "epochs": 3},
        }
        top = {"use": "recommend", "input": "tiles", "trained": "model", "nodes": "sources.npy"}
        np.save(folder / "first.npy", np.arange(10))  # a short run compiles the kernels
        run_recipe(folder, stages | {"top": top | {"nodes": "first.npy"}}, resources, quiet=True)
        done = run_recipe(folder, stages | {"top": top | {"to": "top.parquet"}}, resources, quiet=True)
    metrics = done.answer["stages"]["top"]["metrics"]
    if on_gpu:
        ours, dense = metrics["ranking_seconds"], dense_seconds_on_gpu(arguments.sources, nodes, arguments.device)
        report([("Ranking on the GPU", f"{ours:.2f} s", f"1.3 times the products' {dense:.2f} s", ours <= 1.3 * dense)])
    dense = dense_seconds(arguments.sources, nodes, Resources().thread_count())
    print(f"{metrics['rows']:,} rows. Ranking takes {metrics['ranking_seconds']:.1f} s of the whole command")
    report(
        [
            (
                f"The top 10 of {nodes:,} for {arguments.sources:,} sources, the whole command",
                f"{done.seconds:.1f} s, {done.seconds / dense:.2f} times the products",
                f"1.3 times their {dense:.1f} s",
                done.seconds <= 1.3 * dense,
            ),
            ("Its peak memory", format_bytes(done.peak_memory), "1GiB", done.peak_memory <= GIB),
        ]
    )


if __name__ == "__main__":
    main()
