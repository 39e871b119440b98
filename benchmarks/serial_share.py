"""How much of each preprocessing stage more cores cannot shorten.

A stage is cut into the tasks that a machine with many threads gets, and they run one at a time, so any machine will do.
Its serial time is the CPU time outside tasks, plus that along the longest path through each graph of tasks. The time
for which Python's lock is held is a second floor. Waiting for the disk is in neither.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from harness import lock_seconds, preprocessing, report, watch, write_graph, write_recipe

MEMORY_PER_THREAD = 256 << 20
OUTSIDE, HASHING = "outside tasks", "hashing the input"
IN_STAGE = r"stage_runner\.py|stage_tasks\.py|base/threads\.py"
MOST_SERIAL = 0.25


def measure(recipe: str, stage: str) -> None:
    """Run one stage. Print its CPU time, and by phase the part of that which is serial."""
    from outcrop.pipeline import run
    from outcrop.pipeline.execution.stage_runner import StageRunner
    from outcrop.pipeline.store.keys import Fingerprints
    from outcrop.pipeline.tasks.workers import Workers

    spent, serial, compute = Counter(), Counter(), Workers.compute

    def timed(name, function):
        def call(*arguments):
            start = time.process_time()
            try:
                return function(*arguments)
            finally:
                spent[name] += time.process_time() - start

        return call

    def one_at_a_time(workers, label, jobs, _, limit, finished):
        calls = {name: job._replace(call=timed(name, job.call)) for name, job in jobs.items()}
        compute(workers, label, calls, 1, limit, finished)
        paths, longest = {}, partial(max, key=Counter.total, default=Counter())
        for name, job in jobs.items():  # a task is declared after those that it takes
            paths[name] = longest(map(paths.get, job.takes)) + Counter({job.label: spent[name]})
            spent[OUTSIDE] -= spent[name]
        serial.update(longest(paths.values()))

    Workers.compute = one_at_a_time
    StageRunner.build, Fingerprints.contents = timed(OUTSIDE, StageRunner.build), timed(HASHING, Fingerprints.contents)
    run(recipe, [stage], force=[stage])
    serial.update({OUTSIDE: spent[OUTSIDE], HASHING: spent[HASHING]})
    print(json.dumps({"seconds": spent.total(), "serial": serial.most_common()}))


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
    print(json.dumps([len(names), edges.shape[1]]))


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
        drawn = {"use": "generate", "nodes": nodes, "edges": edges, "undirected": True, "features": 128}
        cases = {
            "generate": ("graph", {"graph": drawn}),
            "ingest from Parquet": ("graph", preprocessing(edges="edges.parquet", **arrays)),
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
                if seconds is not None:
                    figure = f"{seconds:.2f} s of {total:.2f} s, {seconds / total:.2f}"
                    rows.append((f"{label}: {what}", figure, f"under {MOST_SERIAL}", seconds < MOST_SERIAL * total))
            sys.stdout.flush()
    report(rows)


if __name__ == "__main__":
    main()
