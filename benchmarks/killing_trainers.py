"""Lose ranks at random moments, and check that the same command then gives the undisturbed run's losses and weights.

    sudo python benchmarks/killing_trainers.py [--kills 20] [--faults rank worker]

Each Dask worker has a network namespace of its own, joined by veth to a bridge in another, where the scheduler and the
command run. Only the store is shared: a worker has its own scratch folder mounted, and does not see the input files.
Nothing listens outside these namespaces, and they are removed at the end. With `--local` there is no cluster, and no
need for root.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from outcrop import open_store, run

FAULTS = ["rank", "worker", "scheduler", "command", "suspend", "link"]
SCHEDULER = "tcp://10.77.0.1:8786"


def until(condition, seconds=300):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.1)
    return found


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Machines(ExitStack):
    """A scheduler, and workers that are started again once they have died."""

    def __init__(self, folder, count):
        super().__init__()
        self.folder, self.processes = folder, {}
        self.hub, *self.workers = (f"outcrop-{os.getpid()}-{number}" for number in range(count + 1))

    def connect(self):
        for name in (self.hub, *self.workers):
            ip(f"netns add {name}")
            self.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {self.hub} link add hub up type bridge")
        ip(f"-n {self.hub} address add 10.77.0.1/24 dev hub")
        for number, name in enumerate(self.workers):
            ip(f"-n {self.hub} link add to{number} up master hub type veth peer name wire netns {name}")
            ip(f"-n {name} address add 10.77.0.{number + 2}/24 dev wire")
            ip(f"-n {name} link set wire up")
        self.callback(self.stop)

    def start(self):
        dask = [sys.executable, "-m", "dask"]
        for number, name in enumerate((self.hub, *self.workers)):
            if name in self.processes and self.processes[name].poll() is None:
                continue
            command = [*dask, "scheduler", "--port", "8786"]
            if number:
                (self.folder / name).mkdir(exist_ok=True)
                (self.folder / "nothing").mkdir(exist_ok=True)
                mounts = f'mount --bind {name} spill && mount --bind nothing files && exec "$@"'
                command = ["sh", "-c", mounts, "sh", *dask, "worker", SCHEDULER, "--no-nanny", "--nthreads", "1"]
                command += ["--memory-limit", "2GiB", "--local-directory", "dask"]
            command = ["ip", "netns", "exec", name, *command, "--host", f"10.77.0.{number + 1}", "--no-dashboard"]
            with (self.folder / f"{name}.log").open("w") as log:
                self.processes[name] = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
            if not number:
                until(lambda: "Scheduler at" in (self.folder / f"{self.hub}.log").read_text())

    def stop(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def worker_of(self, rank):
        return next(name for name in self.workers if self.processes[name].pid == rank.ppid())

    def set_link(self, worker, state):
        ip(f"-n {self.hub} link set to{self.workers.index(worker)} {state}")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def write_recipe(folder, nodes, epochs):
    rng, files = np.random.default_rng(0), folder / "files"
    files.mkdir()
    (folder / "spill").mkdir()
    features = rng.normal(size=(nodes, 16)).astype(np.float32)
    arrays = {
        "edges": rng.integers(0, nodes, (8 * nodes, 2)),
        "features": features,
        "labels": features[:, :4].argmax(1),
    }
    for name, array in arrays.items():
        np.save(files / f"{name}.npy", array)
    model = {"name": "gcn", "layers": 3, "hidden": 32, "dropout": 0.5, "norm": "batch"}
    stages = {
        "graph": {
            "use": "ingest",
            **{name: f"files/{name}.npy" for name in arrays},
            "split": {"train": 0.6, "val": 0.2, "test": 0.2},
        },
        "parts": {"use": "partition", "input": "graph", "parts": 6},
        "tiles": {"use": "bcsr", "input": "parts"},
        "model": {"use": "train", "input": "tiles", "model": model, "epochs": epochs, "lr": 0.003},
    }
    resources = {"checkpoint_seconds": 0, "scratch": "spill", "device": "cpu"}
    (recipe := folder / "recipe.yaml").write_text(
        json.dumps({"store": "store", "resources": resources, "stages": stages})
    )
    return recipe


class Trial:
    def __init__(self, recipe, machines, rng):
        self.recipe, self.store, self.machines, self.rng = recipe, recipe.with_name("store"), machines, rng

    def start(self, count):
        command = [sys.executable, "-m", "outcrop.pipeline", "run", self.recipe, "--set", f"resources.trainers={count}"]
        if self.machines:
            self.machines.start()
            command = ["ip", "netns", "exec", self.machines.hub, *command, "--set", f"resources.cluster={SCHEDULER}"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def ranks(self):
        found = []
        for each in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                found += [each] * ("outcrop.pipeline.launch.rank" in each.cmdline())
        return found

    def saved_epoch(self):
        return max((int(path.name.split("-")[1]) for path in self.store.glob("checkpoints/*/epoch-*.pt")), default=0)

    def litter(self):
        return [*self.store.glob("unfinished/*"), *self.store.parent.glob("*/rank-*")]

    def finish(self, count):
        """Return the metrics and the weights, and remove them from the store."""
        command = self.start(count)
        said = command.communicate()[1]
        assert not command.returncode, said
        result = open_store(self.store)["model"]
        weights = torch.load(result.file("state.pt"))["weights"]  # the last, where weights.pt has the best
        shutil.rmtree(result.path)
        return result.metrics, weights

    def disturb(self, count, fault, epoch):
        """Strike soon after an epoch was saved, or with none while the ranks start. Return a line about it."""
        with ExitStack() as stack:
            command, machines = stack.enter_context(self.start(count)), self.machines
            stack.callback(command.kill)
            until(lambda: len(self.ranks()) == count or command.poll() is not None)
            ranks = self.ranks()
            until(lambda: self.saved_epoch() >= epoch or command.poll() is not None)
            time.sleep(self.rng.uniform(0, 0.1 if epoch else 5))
            assert command.poll() is None, f"it ended before the fault: {command.communicate()[1]}"
            victim = self.rng.choice(ranks)
            if fault == "link":
                machines.set_link(worker := machines.worker_of(victim), "down")
                stack.callback(machines.set_link, worker, "up")
                stack.callback(machines.stop)  # a worker that has lost its scheduler does not join again
            elif fault == "scheduler":
                machines.processes[machines.hub].kill()
                stack.callback(machines.stop)
            else:
                target = {"worker": victim.parent(), "command": command}.get(fault, victim)
                target.send_signal(signal.SIGSTOP if fault == "suspend" else signal.SIGKILL)
            start, said = time.monotonic(), command.communicate(timeout=120)[1]
            if fault in ("command", "scheduler"):  # nobody is left to wait for the ranks
                until(lambda: not any(map(is_alive, ranks)), 60)
            seconds, left = time.monotonic() - start, sum(map(is_alive, ranks))
        errors = [
            line for line in said.splitlines() if not line.startswith(("graph: ", "parts: ", "tiles: ", "model: "))
        ]
        assert fault == "command" or (command.returncode == 1 and len(errors) == 1 and "same command" in errors[0]), (
            said
        )
        outcome = {"seconds": round(seconds, 2), "processes_left": left, "folders_left": len(self.litter())}
        return {"fault": fault, "ranks": count, "after_epoch": self.saved_epoch(), **outcome, "said": errors}


def difference(weights, others):
    """A bias before a batch norm has no gradient but rounding, which Adam scales up. The norm's mean follows it."""
    sizes = {name: float((others[name] - each).abs().max()) for name, each in weights.items()}
    adrift = [name for name in sizes if name in ("convs.0.bias", "convs.1.bias") or name.endswith("running_mean")]
    drift = max(sizes.pop(name) for name in adrift)
    return {"weight_difference": max(sizes.values()), "in": max(sizes, key=sizes.get), "drift_before_norms": drift}


def kill_and_rerun(folder, kills, faults, counts, chain, nodes, epochs, seed, local):
    """Yield a line for each fault, and for each training that has come to its end after up to `chain` of them."""
    recipe, rng = write_recipe(folder, nodes, epochs), random.Random(seed)
    run(recipe, ["tiles"])
    with Machines(folder, max(counts)) as machines:
        if not local:
            machines.connect()
        trial = Trial(recipe, None if local else machines, rng)
        metrics, weights = trial.finish(counts[0])
        for first in range(0, kills, chain):
            moments = sorted(rng.randrange(-epochs // 8, epochs * 3 // 4) for _ in range(min(chain, kills - first)))
            for number, epoch in enumerate(moments, first):
                epoch = max(epoch, trial.saved_epoch() + 1) if epoch > 0 else 0
                yield trial.disturb(rng.choice(counts), faults[number % len(faults)], epoch)
            again, others = trial.finish(rng.choice(counts))
            yield {
                "resumed_from": again["resumed_from"],
                "loss_difference": float(np.abs(np.subtract(again["loss"], metrics["loss"])).max()),
                **difference(weights, others),
                "folders_left": len(trial.litter()),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=["rank", "rank", "worker"], help="taken in turn")
    parser.add_argument("--counts", nargs="+", type=int, default=[2, 3], help="of ranks; each run draws one")
    parser.add_argument("--chain", type=int, default=4, help="the faults that one training suffers before it ends")
    parser.add_argument("--nodes", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--local", action="store_true")
    with tempfile.TemporaryDirectory() as temporary:
        lines = []
        for line in kill_and_rerun(Path(temporary), **vars(parser.parse_args())):
            lines.append(line)
            print(json.dumps(line), flush=True)
    keys = "seconds", "processes_left", "loss_difference", "weight_difference"
    worst = {key: max(line.get(key, 0) for line in lines) for key in keys}
    print("the worst:", json.dumps(worst))
    sys.exit(any(worst[key] > limit for key, limit in zip(keys, (60, 0, 1e-4, 1e-3), strict=True)))
