"""Kill a run with SIGKILL at seeded moments in every stage, and check that the same command then completes it."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from graphs import awkward_graph, whole_pipeline, write_recipe

from outcrop.pipeline import run
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.store.verification import verify


def signal_during(recipe, line_start, seconds, number):
    """Send a signal some seconds after a line of progress. Return the exit status and the rest of the progress."""
    command = [sys.executable, "-m", "outcrop.pipeline", "run", recipe]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith(line_start) for line in process.stderr), f"it never said {line_start!r}"
        time.sleep(seconds)
        process.send_signal(number)
        return process.communicate()[1], process.returncode


def stage_seconds(recipe):
    """Time the stages in a new process, where each loads its libraries, as in those that are killed."""
    command, times = [sys.executable, "-m", "outcrop.pipeline", "run", recipe], {}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            times.setdefault(line.split(":")[0], []).append(time.monotonic())
    assert not process.returncode
    return {name: said[-1] - said[0] for name, said in times.items()}


def kill_and_rerun(folder, kills, seed, nodes, epochs, embedding=0):
    """Yield each moment's stage, and the epochs that its rerun took from a checkpoint."""
    files = awkward_graph(folder, nodes=nodes, edges=8 * nodes)
    model = {"name": "gcn", "layers": 3, "dropout": 0.5, "norm": "batch"}
    if embedding:
        model["embedding"] = embedding
        del files.ingest["features"]
    stages = whole_pipeline(files.ingest, model, parts=4, epochs=epochs, lr=0.01)
    recipe = write_recipe(folder, stages, {"buffers": "8MiB", "checkpoint_seconds": 0.1, "scratch": "spill"})
    seconds, rng = stage_seconds(recipe), random.Random(seed)
    losses, table = run(recipe)["model"]["metrics"]["loss"], pq.read_table(folder / "predictions.parquet")
    expected = set(folder.iterdir())
    order = ["model", *rng.sample([name for name in stages if name != "model"], len(stages) - 1)][
        : 1 if embedding else None
    ]
    for stage in (order[kill % len(order)] for kill in range(kills)):
        shutil.rmtree(folder / "test.store")
        (folder / "predictions.parquet").unlink()
        signal_during(recipe, f"{stage}: running", rng.uniform(0, seconds[stage]), 9)
        metrics, again = run(recipe)["model"]["metrics"], pq.read_table(folder / "predictions.parquet")
        np.testing.assert_allclose(metrics["loss"], losses, rtol=0, atol=1e-6)
        np.testing.assert_allclose(again["logits"].to_pylist(), table["logits"].to_pylist(), rtol=0, atol=1e-5)
        assert again.drop_columns("logits") == table.drop_columns("logits")
        assert not verify(Store.existing(folder / "test.store"))[2]
        assert set(folder.iterdir()) == expected
        assert not [*folder.glob("spill/*"), *folder.glob("test.store/unfinished/*")]
        yield stage, metrics["resumed_from"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 50), ("seed", 0), ("nodes", 20_000), ("epochs", 12), ("embedding", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory(dir=".") as name:
        outcomes = list(kill_and_rerun(Path(name).absolute(), **vars(parser.parse_args())))
    print(f"{len(outcomes)} reruns matched the undisturbed run; {sum(bool(n) for _, n in outcomes)} used a checkpoint")
