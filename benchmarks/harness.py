"""Run a command as a user would, and watch it from outside."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

PYG_BASELINE = Path(__file__).with_name("pyg_baseline.py")
SAMPLES_A_SECOND = 250


@dataclass(frozen=True)
class Watched:
    answer: Any  # its standard output, as JSON
    seconds: float
    peak_memory: int  # resident, over all its processes


def high_water_mark(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10 if "VmHWM:" in status else 0


def watch(*command: str | Path, quiet: bool = False) -> Watched:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        with psutil.Popen(
            [sys.executable, *command], stdout=output, stderr=subprocess.DEVNULL if quiet else None
        ) as root:
            while root.poll() is None:
                try:
                    peak = max(peak, sum(map(high_water_mark, [root, *root.children(recursive=True)])))
                except (psutil.NoSuchProcess, OSError):
                    continue
                time.sleep(0.05)
        if root.returncode:
            sys.exit(f"failed: {' '.join(map(str, command))}")
        output.seek(0)
        return Watched(json.load(output), time.perf_counter() - start, peak)


def lock_seconds(*command: str | Path, within: str) -> float:
    """Run Python under py-spy, and return how long its lock was held by stacks that match `within`, imports aside.

    A frame of a stack reads `function (folder/file.py)`.
    """
    with tempfile.NamedTemporaryFile("r") as stacks:
        options = f"record --gil --nonblocking --nolineno --format raw --rate {SAMPLES_A_SECOND} --output".split()
        spy = [Path(sys.executable).with_name("py-spy"), *options, stacks.name, "--", sys.executable, *command]
        done = subprocess.run(spy, capture_output=True, text=True, check=False)
        counted = [line.rpartition(" ") for line in stacks if re.search(within, line)]
    if not counted:
        sys.exit(f"py-spy saw nothing of {' '.join(map(str, command))}:\n{done.stderr}")
    return sum(int(count) for stack, _, count in counted if "<frozen importlib" not in stack) / SAMPLES_A_SECOND


def write_recipe(folder: Path, stages: dict[str, Any], resources: dict[str, Any]) -> Path:
    recipe = {"version": 1, "resources": {"device": "cpu", **resources}, "stages": stages}
    (folder / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    return folder / "recipe.yaml"


def run_recipe(
    folder: Path, stages: dict[str, Any], resources: dict[str, Any], *options: str, quiet: bool = False
) -> Watched:
    return watch(
        "-m", "outcrop.pipeline", "run", write_recipe(folder, stages, resources), "--json", *options, quiet=quiet
    )


def preprocessing(**ingest: Any) -> dict[str, Any]:
    return {
        "graph": {"use": "ingest", "undirected": True, "self_loops": "drop", **ingest},
        "parts": {"use": "partition", "input": "graph"},
        "tiles": {"use": "bcsr", "input": "parts"},
    }


def write_graph(folder: str | Path, size: str, *options: str) -> None:
    subprocess.run(
        [sys.executable, Path(__file__).with_name("make_graph.py"), folder, "--size", size, *options], check=True
    )


def made_graph(folder: Path, size: str, model: str, epochs: int, *options: str) -> dict[str, Any]:
    """Write a benchmark graph, and return the stages that take it from files to predictions."""
    write_graph(folder, size, *options)
    files = {key: f"{key}.npy" for key in ("edges", "features", "labels")}
    keys = {"name": model, "layers": 3, "hidden": 256, "dropout": 0.5} | ({"heads": 4} if model == "gat" else {})
    return preprocessing(**files, split={key: f"{key}.npy" for key in ("train", "val", "test")}) | {
        "model": {"use": "train", "input": "tiles", "model": keys, "epochs": epochs, "lr": 0.01},
        "scores": {"use": "predict", "input": "tiles", "trained": "model", "to": "predictions.parquet"},
    }


def peer(python: str, script: str, library: str, *arguments: str | Path) -> dict[str, Any]:
    """Run a script that measures a library, in that library's environment. Return nothing if it is not there."""
    command = [python, Path(__file__).with_name(script), *arguments]
    if not shutil.which(python):
        print(f"Skipped: {library}, since there is no {python}")
    elif (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        print(f"Skipped: {library} under {python}: {done.stderr.strip().rpartition(chr(10))[2] or 'it was killed'}")
    else:
        return json.loads(done.stdout.splitlines()[-1])
    return {}


def epoch_seconds(metrics: dict[str, Any]) -> float:
    return float(statistics.median(metrics["epoch_seconds"][1:] or metrics["epoch_seconds"]))


def report(rows: list[tuple[str, str, str, bool]]) -> None:
    """Print each figure beside its target, and exit with 1 if one falls short."""
    print("| Figure | Measured | Target | Met |\n|---|---|---|---|")
    for name, measured, target, met in rows:
        print(f"| {name} | {measured} | {target} | {'yes' if met else 'NO'} |")
    sys.exit(not all(row[3] for row in rows))
