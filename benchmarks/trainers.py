"""An epoch on several ranks of one thread each, beside one such rank. Each round runs all, as the load varies."""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from harness import epoch_seconds, made_graph, report, run_recipe

from outcrop.pipeline.base.sizes import MIB, format_bytes

EFFICIENCY = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--model", default="gcn")
    parser.add_argument("--trainers", type=int, default=2, help="at most the cores")
    parser.add_argument("--memory", type=int, default=1024, help="for each rank, in MiB")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments = parser.parse_args()
    several, memory = arguments.trainers, arguments.memory * MIB
    alone, shared, threaded = (1, 1), (several, several), (1, several)  # ranks and threads
    epochs, peaks, losses = defaultdict(list), Counter(), {}

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), arguments.size, arguments.model, arguments.epochs)
        stages["model"]["eval_every"] = 0
        for split in ("val", "test"):  # scoring them would only lengthen the runs
            del stages["graph"]["split"][split]
        run_recipe(folder, stages, {}, "tiles", quiet=True)
        for kind in [alone, shared, threaded] * arguments.rounds:
            resources = {"trainers": kind[0], "threads": kind[1], "memory": kind[1] * memory}
            run = run_recipe(folder, stages, resources, "model", "--force=model", quiet=True)
            metrics = run.answer["stages"]["model"]["metrics"]
            epochs[kind] += metrics["epoch_seconds"][1:]
            peaks[kind], losses[kind] = max(peaks[kind], run.peak_memory), metrics["loss"]
            moved = (f"{what} {format_bytes(metrics[f'bytes_{what}'])}" for what in ("read", "written", "exchanged"))
            print(f"{kind[0]} rank(s), {kind[1]} thread(s): {epoch_seconds(metrics):.2f} s; {', '.join(moved)}")

    one, ours, floor = (median(epochs[kind]) for kind in (alone, shared, threaded))
    print(f"Floor: one rank of {several} threads, which exchanges nothing: {floor:.2f} s, {one / floor:.2f} times")
    apart = max(abs(first - second) for first, second in zip(losses[alone], losses[shared], strict=True))
    speed, wanted = f"{ours:.2f} s, {one / ours:.2f} times as fast as one rank's {one:.2f} s", EFFICIENCY * several
    peak, limit = peaks[shared], several * memory
    report(
        [
            (f"Epoch on {several} ranks", speed, f"{wanted:.1f} times", one >= wanted * ours),
            ("Peak resident memory, all processes", format_bytes(peak), format_bytes(limit), peak <= limit),
            ("Losses, from one rank's", f"{apart:.1e}", "1e-4", apart <= 1e-4),
        ]
    )


if __name__ == "__main__":
    main()
