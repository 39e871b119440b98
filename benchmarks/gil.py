"""How long Python's lock is held in an epoch of GCN on M. No number of cores makes an epoch shorter than that."""

import argparse
import tempfile
from pathlib import Path

from harness import lock_seconds, made_graph, report, run_recipe

from outcrop.pipeline.base.sizes import MIB

MOST_SECONDS = 0.2
IN_AN_EPOCH = r"_step \(.*trainer\.py|Crew\._serve"  # or on a thread that serves one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M")
    parser.add_argument("--memory", type=int, nargs="+", default=[1024], help="in MiB")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        stages = made_graph(folder := Path(name), arguments.size, "gcn", epochs=1)
        stages["model"]["eval_every"] = 0
        for seed, memory in enumerate(arguments.memory):
            run_recipe(folder, stages, {"memory": memory * MIB}, "tiles")
            command = "-m", "outcrop.pipeline", "run", folder / "recipe.yaml", "model"
            # A longer run would go on from a shorter one of the same seed.
            short, long = (
                lock_seconds(*command, *(f"--set=stages.model.{each}" for each in keys), within=IN_AN_EPOCH)
                for keys in ([f"seed={2 * seed}"], [f"seed={2 * seed + 1}", f"epochs={1 + arguments.epochs}"])
            )
            held = (long - short) / arguments.epochs
            rows.append(
                (f"Lock held in an epoch, in {memory}MiB", f"{held:.2f} s", f"{MOST_SECONDS} s", held <= MOST_SECONDS)
            )
    report(rows)


if __name__ == "__main__":
    main()
