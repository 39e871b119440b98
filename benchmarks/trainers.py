"""An epoch on several ranks of one thread each, beside one such rank. Each round runs both, as the load varies."""

import argparse
import tempfile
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
    epochs, peaks, losses = {1: [], several: []}, {1: 0, several: 0}, {}

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), arguments.size, arguments.model, arguments.epochs)
        stages["model"]["eval_every"] = 0
        run_recipe(folder, stages, {}, "tiles", quiet=True)
        for ranks in [1, several] * arguments.rounds:
            resources = {"trainers": ranks, "threads": ranks, "memory": ranks * memory}
            run = run_recipe(folder, stages, resources, "model", "--force=model", quiet=True)
            metrics = run.answer["stages"]["model"]["metrics"]
            epochs[ranks].append(epoch_seconds(metrics))
            peaks[ranks], losses[ranks] = max(peaks[ranks], run.peak_memory), metrics["loss"]
            moved = (f"{what} {format_bytes(metrics[f'bytes_{what}'])}" for what in ("read", "written", "exchanged"))
            waited = metrics["exchange_wait_seconds"]
            print(f"{ranks} rank(s): {epochs[ranks][-1]:.2f} s; {', '.join(moved)}; waited {waited:.2f} s for others")

    one, shared, wanted = median(epochs[1]), median(epochs[several]), EFFICIENCY * several
    apart = max(abs(ours - theirs) for ours, theirs in zip(*losses.values(), strict=True))
    speed = f"{shared:.2f} s, {one / shared:.2f} times as fast as one rank's {one:.2f} s"
    peak, limit = peaks[several], several * memory
    report(
        [
            (f"Epoch on {several} ranks", speed, f"{wanted:.1f} times", one >= wanted * shared),
            ("Peak resident memory, all processes", format_bytes(peak), format_bytes(limit), peak <= limit),
            ("Losses, from one rank's", f"{apart:.1e}", "1e-4", apart <= 1e-4),
        ]
    )


if __name__ == "__main__":
    main()
