"""From files to predictions within a budget, beside in-memory PyG and DGL on the same graph, and beside the floors."""

import argparse
import os
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from harness import PYG_BASELINE, epoch_seconds, made_graph, peer, report, run_recipe, watch

from outcrop.pipeline.base.sizes import MIB, format_bytes
from outcrop.stages.kernels.cpu.dense_products import multiply_dense

SPEED_UP, UNAIDED, OVER_DGL = {"gcn": 8, "sage": 4, "gat": 5}, 3, 2
WIDTHS = 128, 256, 256, 40


def print_floors(folder: Path, model: str, nodes: int, metrics: dict) -> None:
    left, right, out = (np.ones((rows, 256), np.float32) for rows in (1 << 12, 256, 1 << 12))
    best = min(timeit.repeat(lambda: multiply_dense(left, right, out, False), number=1, repeat=50))
    rate = len(os.sched_getaffinity(0)) * 2 * left.size * 256 / best
    # Forward, the weight's gradient and, past the first layer, the input's.
    work = sum(2 * nodes * WIDTHS[each] * WIDTHS[each + 1] * (3 if each else 2) for each in range(3))
    work *= 2 if model == "sage" else 1
    print(
        f"Floor: dense products over all rows, {work / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s: {work / rate:.2f} s"
    )
    options = "doctor", "--json", "--device=cpu", f"--scratch={folder}"
    speeds = watch("-m", "outcrop.pipeline", *options, quiet=True).answer["findings"]
    moves = (metrics["bytes_read"], speeds["disk read"]), (metrics["bytes_written"], speeds["disk write"])
    read, written = (f"{format_bytes(count)} at {speed / 1e9:.2f} GB/s" for count, speed in moves)
    print(f"Floor: reading {read} and writing {written}: {sum(count / speed for count, speed in moves):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--model", default="gcn", choices=list(SPEED_UP))
    parser.add_argument("--inside", help="as for make_graph.py; at 0, locality gives no help")
    parser.add_argument("--train", help="as for make_graph.py; at 0.9, no row is skipped")
    parser.add_argument("--memory", type=int, default=1024, help="in MiB")
    parser.add_argument("--alone", action="store_true", help="leave the peers out, where they would not fit in memory")
    parser.add_argument("--dgl", default=sys.executable, metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments = parser.parse_args()
    harder = [f"--{key}={value}" for key in ("inside", "train") if (value := getattr(arguments, key))]
    model, epochs, memory, peers = arguments.model, arguments.epochs, arguments.memory * MIB, {}
    usual = model == "gcn" and not harder

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), arguments.size, model, epochs, *harder)
        ours, again = (run_recipe(folder, stages, {"memory": memory}) for _ in range(2))
        done, metrics = ours.answer["stages"], ours.answer["stages"]["model"]["metrics"]
        if not arguments.alone:
            pyg = watch(PYG_BASELINE, folder, f"--model={model}", f"--epochs={epochs}", quiet=True)
            peers["PyG"] = pyg.answer["epoch_seconds"], UNAIDED if harder else SPEED_UP[model]
            print(f"PyG: peak memory {format_bytes(pyg.peak_memory)}")
            if usual and (dgl := peer(arguments.dgl, "dgl_peer.py", "DGL", folder, str(epochs))):
                peers["DGL"] = epoch_seconds(dgl), OVER_DGL
        epoch, waiting = epoch_seconds(metrics), metrics["io_wait_seconds"]
        print(f"Outcrop: an epoch takes {epoch:.2f} s, waiting {waiting:.2f} s")
        print_floors(folder, model, done["graph"]["metrics"]["nodes"], metrics)
        if usual:
            halved = run_recipe(folder, stages, {"memory": memory}, "model", "--set=stages.model.precision=bfloat16")
            halved = halved.answer["stages"]["model"]["metrics"]
            read, written = (format_bytes(halved[f"bytes_{each}"]) for each in ("read", "written"))
            print(f"As bfloat16: an epoch takes {epoch_seconds(halved):.2f} s, reads {read} and writes {written}")

    reused = all(stage["status"] == "reused" for stage in again.answer["stages"].values())
    rows = [
        ("Peak resident memory", f"{ours.peak_memory / MIB:.0f}MiB", format_bytes(memory), ours.peak_memory <= memory),
        ("Second run", f"{again.seconds:.2f} s", "all reused, under 2 s", reused and again.seconds < 2),
    ]
    predict = done["scores"]["seconds"]
    if usual:
        rows.append(("predict, in epochs", f"{predict:.2f} s, {predict / epoch:.2f}", "1", predict <= epoch))
    else:
        print(f"predict takes {predict:.2f} s")
    for name, (theirs, wanted) in peers.items():
        measured = f"{epoch:.2f} s, {theirs / epoch:.1f} times faster than {name}'s {theirs:.2f} s"
        rows.append(("Epoch", measured, f"{wanted} times", theirs >= wanted * epoch))
    if usual and peers:
        before, theirs = [done[name]["seconds"] for name in ("graph", "parts", "tiles")], peers["PyG"][0]
        added = f"{' + '.join(f'{seconds:.1f}' for seconds in before)} = {sum(before):.1f} s"
        rows.append(("ingest + partition + bcsr", added, "under one PyG epoch", sum(before) < theirs))
    report(rows)


if __name__ == "__main__":
    main()
