"""Preprocess a benchmark graph on a scheduler and two workers of 1 GiB, beside the embedded run."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import distributed
import psutil
from harness import high_water_mark, made_graph, report, run_recipe

from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.store.result import Result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the stores go meanwhile")
    arguments = parser.parse_args()
    workers = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "memory_limit": GIB,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder = Path(name)
        stages = made_graph(folder, arguments.size, "gcn", epochs=1)
        runs = [run_recipe(folder, stages, {"memory": GIB}, "tiles", "--set=store=embedded.store")]
        with distributed.LocalCluster(**workers) as cluster, distributed.Client(cluster) as client:
            with distributed.get_task_stream(client) as stream:
                runs.append(run_recipe(folder, stages, {"cluster": cluster.scheduler_address}, "tiles"))
            peaks = {
                worker: high_water_mark(psutil.Process(pid))
                for worker, pid in client.run(lambda: psutil.Process().pid).items()
            }
        embedded, spread = (
            [Result(Path(each["path"])).guard.files for each in run.answer["stages"].values()] for run in runs
        )
    busy = Counter()
    for task in stream.data:
        busy[task["worker"]] += sum(span["stop"] - span["start"] for span in task["startstops"])
    print(f"embedded {runs[0].seconds:.1f} s; on the cluster {runs[1].seconds:.1f} s")
    print(f"the client's peak memory is {runs[1].peak_memory / MIB:.0f}MiB")
    rows = [("Files", "the same" if embedded == spread else "differ", "the same", embedded == spread)]
    for number, (worker, peak) in enumerate(peaks.items(), 1):
        share = busy[worker] / busy.total()
        rows.append((f"Worker {number}: share of the work", f"{share:.2f}", "at least 0.3", share >= 0.3))
        rows.append((f"Worker {number}: peak memory", f"{peak / MIB:.0f}MiB", "1GiB", peak <= GIB))
    report(rows)


if __name__ == "__main__":
    main()
