"""From files to predictions within a budget, beside in-memory PyG on the same graph in the same run."""

import argparse
import tempfile
from pathlib import Path

from harness import epoch_seconds, made_graph, report, run_recipe, watch

from outcrop.pipeline.sizes import MIB, format_bytes

SPEED_UP = {"gcn": 3, "sage": 3, "gat": 5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder with make_graph.py and pyg_baseline.py")
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--model", default="gcn", choices=list(SPEED_UP))
    parser.add_argument("--memory", type=int, default=1024, help="in MiB")
    parser.add_argument("--alone", action="store_true", help="leave PyG out, where it would not fit in memory")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder = Path(name)
        stages = made_graph(arguments.tools, folder, arguments.size, arguments.model, arguments.epochs)
        ours, again = (run_recipe(folder, stages, {"memory": arguments.memory * MIB}) for _ in range(2))
        options = f"--model={arguments.model}", f"--epochs={arguments.epochs}"
        pyg = None if arguments.alone else watch(arguments.tools / "pyg_baseline.py", folder, *options, quiet=True)

    stages = ours.answer["stages"]
    metrics, memory = stages["model"]["metrics"], arguments.memory * MIB
    epoch, before = epoch_seconds(metrics), [stages[name]["seconds"] for name in ("graph", "parts", "tiles")]
    read, written = format_bytes(metrics["bytes_read"]), format_bytes(metrics["bytes_written"])
    print(f"Outcrop: an epoch takes {epoch:.1f} s, and predict {stages['scores']['seconds']:.1f} s")
    print(f"Outcrop: an epoch reads {read}, writes {written} and waits {metrics['io_wait_seconds']:.2f} s for them")
    reused = all(stage["status"] == "reused" for stage in again.answer["stages"].values())
    peak = f"{ours.peak_memory / MIB:.0f}MiB"
    rows = [
        ("Peak resident memory", peak, format_bytes(memory), ours.peak_memory <= memory),
        ("Second run", f"{again.seconds:.2f} s", "all reused, under 2 s", reused and again.seconds < 2),
    ]
    if pyg:
        theirs, wanted = pyg.answer["epoch_seconds"], SPEED_UP[arguments.model]
        print(f"PyG: {theirs:.1f} s an epoch, peak memory {format_bytes(pyg.peak_memory)}")
        added = f"{' + '.join(f'{seconds:.1f}' for seconds in before)} = {sum(before):.1f} s"
        rows += [
            ("Epoch", f"{theirs / epoch:.1f} times PyG's speed", f"{wanted} times", theirs >= wanted * epoch),
            ("ingest + partition + bcsr", added, f"under one PyG epoch, {theirs:.1f} s", sum(before) < theirs),
        ]
    report(rows)


if __name__ == "__main__":
    main()
