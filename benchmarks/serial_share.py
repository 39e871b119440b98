"""How much of each preprocessing stage more cores cannot shorten.

A stage is cut into the tasks that a machine with many threads gets, and they run one at a time, so any machine will do.
Its serial time is the CPU time outside tasks, plus that along the longest path through each graph of tasks. Of the
threads that a task starts, only the busiest counts there. The time for which Python's lock is held is a second floor.
Waiting for the disk is in neither.
"""

import argparse
import json
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

from harness import lock_seconds, preprocessing, report, watch, write_graph, write_recipe

MEMORY_PER_THREAD = 256 << 20
STAGE, TASKS, HASHING = "stage", "tasks", "hashing the input"
IN_STAGE = r"stage_runner\.py|stage_tasks\.py|base/threads\.py"
MOST_SERIAL = 0.25


def measure(recipe: str, stage: str) -> None:
    """Run one stage. Print its CPU time, and by phase the part of that which is serial."""
    from outcrop.pipeline import run
    from outcrop.pipeline.base.threads import Threads
    from outcrop.pipeline.execution.stage_runner import StageRunner
    from outcrop.pipeline.store.keys import Fingerprints
    from outcrop.pipeline.tasks.workers import Workers

    whole, lengths, serial, by_thread = Counter(), Counter(), Counter(), Counter()
    compute, submit = Workers.compute, Threads.submit

    def timed(function, totals, name=None, clock=time.process_time):
        def call(*arguments):
            start = clock()
            try:
                return function(*arguments)
            finally:
                totals[name or threading.current_thread()] += clock() - start

        return call

    def run_task(name, call, taken):
        by_thread.clear()
        done = timed(timed(call, lengths, name, time.thread_time), whole, TASKS)(taken)
        lengths[name] += max(by_thread.values(), default=0)
        return done

    def one_at_a_time(workers, label, jobs, _, limit, finished):
        calls = {name: job._replace(call=partial(run_task, name, job.call)) for name, job in jobs.items()}
        compute(workers, label, calls, 1, limit, finished)
        paths, longest = {}, partial(max, key=Counter.total, default=Counter())
        for name, job in jobs.items():  # a task is declared after those that it takes
            paths[name] = longest(map(paths.get, job.takes)) + Counter({job.label: lengths[name]})
        serial.update(longest(paths.values()))

    Workers.compute = one_at_a_time
    Threads.submit = lambda pool, call, *given: submit(pool, timed(call, by_thread, clock=time.thread_time), *given)
    StageRunner.build = timed(StageRunner.build, whole, STAGE)
    Fingerprints._hash = timed(Fingerprints._hash, whole, HASHING)
    run(recipe, [stage], force=[stage])
    serial.update({"outside tasks": whole[STAGE] - whole[TASKS], HASHING: whole[HASHING]})
    print(json.dumps({"seconds": whole[STAGE] + whole[HASHING], "serial": serial.most_common()}))


def export(folder: Path) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    edges = np.load(folder / "edges.npy")
    names = pa.array([f"user-{number * 977:08x}" for number in range(edges.max() + 1)])
    pq.write_table(table := pa.table({"src": edges[0], "dst": edges[1]}), folder / "edges.parquet")
    pyarrow.csv.write_csv(table, folder / "edges.csv")
    pyarrow.csv.write_csv(pa.table({"src": names.take(edges[0]), "dst": names.take(edges[1])}), folder / "names.csv")
    values = np.load(folder / "features.npy")
    nodes = {"id": np.arange(len(values)), "label": np.load(folder / "labels.npy")}
    nodes["x"] = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    pq.write_table(pa.table(nodes), folder / "nodes.parquet", row_group_size=1 << 15)
    print(json.dumps([len(values), edges.shape[1]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="words, of which the name of a stage must have one; all by default")
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments, rows = parser.parse_args(), []

    def calling(code: str) -> tuple[str, str]:
        return "-c", f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; from serial_share import *; {code}"

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        write_graph(folder := Path(name), arguments.size)
        nodes, edges = watch(*calling(f"export(Path({name!r}))")).answer
        arrays = {"features": "features.npy", "labels": "labels.npy"}
        table = {"path": "nodes.parquet", "features": "x"}
        drawn = {"use": "generate", "nodes": nodes, "edges": edges, "undirected": True, "features": 128}
        cases = {
            "generate": ("graph", {"graph": drawn}),
            "ingest from Parquet": ("graph", preprocessing(edges="edges.parquet", nodes=table)),
            "ingest from CSV": ("graph", preprocessing(edges="edges.csv", **arrays)),
            "ingest from CSV edges alone": ("graph", preprocessing(edges="edges.csv")),
            "ingest from CSV edges alone, quoted names": ("graph", preprocessing(edges="names.csv")),
            "ingest from npy": ("graph", whole := preprocessing(edges="edges.npy", **arrays)),
            "partition": ("parts", whole),
            "bcsr": ("tiles", whole),
        }
        resources = {"threads": arguments.threads, "memory": max(8, arguments.threads) * MEMORY_PER_THREAD}
        for label, (stage, stages) in cases.items():
            if arguments.stages and not any(word in label for word in arguments.stages):
                continue
            if stage == "graph":
                shutil.rmtree(folder / "recipe.store", ignore_errors=True)
            recipe = str(write_recipe(folder, stages, resources))
            for needed in filter(None, [stages[stage].get("input")]):
                watch("-m", "outcrop.pipeline", "run", recipe, needed, "--json", quiet=True)
            found = watch(*(command := calling(f"measure({recipe!r}, {stage!r})")), quiet=True).answer
            total, serial = found["seconds"], sum(seconds for _, seconds in found["serial"])
            print(f"Floor: {label}: " + ", ".join("{} {:.2f} s".format(*each) for each in found["serial"][:5]))
            floors = {"serial": serial, "with Python's lock": lock_seconds(*command, within=IN_STAGE)}
            for what, seconds in floors.items():
                figure = f"{seconds:.2f} s of {total:.2f} s, {seconds / total:.2f}"
                rows.append((f"{label}: {what}", figure, f"under {MOST_SERIAL}", seconds < MOST_SERIAL * total))
            sys.stdout.flush()
    report(rows)


if __name__ == "__main__":
    main()
