"""Named tasks reach Dask as graphs with edges, overlap within the budget, and resume by name."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import dask.local
import numpy as np
import pytest
from dask.utils import key_split
from graphs import awkward_graph, preprocessing, run_stages, write_recipe
from ingesting import ingest
from typer.testing import CliRunner

from outcrop.pipeline import InputError
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.graph.sort import external_sort


@pytest.fixture
def handed(monkeypatch):
    """List the graphs that Dask is given, each as a mapping from a key to the keys that it waits for."""
    graphs, get = [], dask.local.get_async

    def getting(submit, count, graph, *rest, **options):
        graphs.append({key: dask.core.get_dependencies(graph, key) for key in graph})
        return get(submit, count, graph, *rest, **options)

    monkeypatch.setattr(dask.local, "get_async", getting)
    return graphs


def by_prefix(graph):
    return {key_split(key): set(map(key_split, taken)) for key, taken in graph.items()}


def test_the_graphs_of_preprocessing_have_their_edges(tmp_path, handed, monkeypatch):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 2000)
    keys = awkward_graph(tmp_path, nodes=2000, edges=20_000, features=4).ingest
    run_stages(tmp_path, preprocessing(keys, parts=3, bands=4), {"threads": 2})
    shapes = list(map(by_prefix, handed))
    assert {"writing_features": set(), "writing_ids": set(), "sorting_edges": set()} in shapes
    assert {"counting_rows": set(), "writing_edges": set()} in shapes
    assert {"writing_the_index": set(), "listing_tiles": set(), "sorting_tiles": set()} in shapes
    assert {
        "mapping_features": set(),
        "spilling_features": {"mapping_features"},
        "writing_features": {"mapping_features", "spilling_features"},
        "sorting_tiles": set(),
    } in shapes
    merging = {"merging_tiles": set(), "indexing_tiles": {"merging_tiles"}, "writing_tiles": {"merging_tiles"}}
    taken = {key[1]: [name for _, name in others] for key, others in handed[shapes.index(merging)].items()}
    assert taken["tiles/in/indexing tiles #0 of 4"] == ["tiles/in/merging tiles #0 of 2"]
    assert taken["tiles/in/indexing tiles #3 of 4"] == ["tiles/in/merging tiles #1 of 2"]


def test_equal_names_in_two_stages_have_different_keys(make_tasks, handed):
    for _ in range(2):
        make_tasks("2MiB").run_one("counting rows", abs)
    (first,), (second,) = handed
    assert first != second and first[1] == second[1]


def test_a_later_phase_starts_before_an_unrelated_task_ends(make_tasks):
    tasks, started = make_tasks("8MiB"), threading.Event()
    quick, slow = tasks.add("first", [lambda room: 7, lambda room: started.wait(30)], useful=0)
    later = tasks.add("second", [Delayed(lambda value, room: started.set() or value + 1, quick)], useful=0)
    assert tasks.wait([slow, *later]) == [True, 8]


def test_a_spill_is_freed_while_the_graph_still_runs(tmp_path, make_tasks):
    tasks = make_tasks("8MiB")
    (made,) = tasks.add("making", [partial(spill, tmp_path, np.arange(5))])
    (total,) = tasks.add("adding", [Delayed(lambda rows, room: rows.read().sum(), made)], frees=[made])
    look = Delayed(lambda path, total, room: (path.exists(), total), made.part("path"), total)
    assert tasks.run_one("looking", look) == (False, 10)


def test_the_journal_goes_by_name(tmp_path):
    ran = []

    def task(name, room):
        ran.append(name)
        return name

    def attempt(names, threads):
        journal = Journal(tmp_path, tmp_path, "setting")
        journal.recover()
        tasks, results = Tasks(Workers(Resources(buffers="8MiB"), threads, 0), tmp_path, Progress("test"), journal), {}
        for name in names:
            with tasks.scope(name):
                rooms[name] = rooms.get(name, set()) | {tasks.even_room("working", fixed=ord(name))}
                (results[name],) = tasks.add("working", [partial(task, name)])
        return tasks.run_one("joining " + names, Delayed(lambda parts, room: "".join(parts), list(results.values())))

    rooms = {}
    assert attempt("ab", 2) == "ab"
    assert attempt("cba", 1) == "cba"
    assert sorted(ran) == ["a", "b", "c"]
    assert [len(each) for each in rooms.values()] == [1, 1, 1] and rooms["a"] != rooms["b"]


def test_a_name_is_used_once(make_tasks):
    tasks = make_tasks("2MiB")
    for level in range(2):
        with tasks.scope(f"level {level}"):
            assert tasks.run_one("counting", lambda room, level=level: level) == level
    with tasks.scope("level 1"), pytest.raises(ValueError, match="'level 1/counting' is declared twice"):
        tasks.run("counting", [abs, abs])


@pytest.mark.parametrize("stages", [1, 3])
def test_tasks_of_mixed_needs_stay_within_the_budget(tmp_path, stages):
    """Each stage also holds 2 MiB itself, which its own tasks must leave."""
    workers, lock, held, peaks = Workers(Resources(buffers="10MiB"), 6, 0), threading.Lock(), [0] * stages, []

    def task(stage, fixed, *rest):
        with lock:
            held[stage] += fixed + rest[-1]
            peaks.append((sum(held), held[stage], fixed + rest[-1]))
        threading.Event().wait(0.005)
        with lock:
            held[stage] -= fixed + rest[-1]

    def run(stage):
        rng, declared = np.random.default_rng(stage), []
        tasks = Tasks(workers, tmp_path, Progress("test"), Journal(tmp_path, tmp_path))
        for phase in range(24):
            fixed, taken = int(rng.integers(7)) * MIB, [each for each in declared if rng.random() < 0.05]
            calls = [Delayed(task, stage, fixed, taken)] * int(rng.integers(1, 5))
            declared += tasks.add(f"phase {phase}", calls, fixed=fixed, useful=int(rng.integers(4)) * MIB)
        with tasks.budget.hold(2 * MIB):
            tasks.wait()
        return len(declared), tasks.budget.peak

    with ThreadPoolExecutor(stages) as pool:
        counts, counted = zip(*pool.map(run, range(stages)), strict=True)
    together, of_one_stage, of_one_task = np.array(peaks).T
    assert len(peaks) == sum(counts) and (together > of_one_task).any()
    assert together.max() <= 10 * MIB and of_one_stage.max() <= 8 * MIB and max(counted) <= 10 * MIB


@pytest.mark.parametrize("threads", [1, 2])
def test_bad_features_are_named_before_bad_edges(tmp_path, threads):
    edges = "src,dst,weight\n" + "0,1,0.5\n" * 50 + "1,2,x\n"
    keys = {"edges": {"path": "edges.csv", "weight": "weight"}, "features": "x.npy"}
    with pytest.raises(InputError, match="line 52"):
        ingest(tmp_path, {"edges.csv": edges, "x.npy": np.ones((3, 2))}, {"threads": threads}, **keys)
    with pytest.raises(InputError, match="the feature is empty or NaN"):
        ingest(tmp_path, {"x.npy": np.full((3, 2), np.nan)}, {"threads": threads}, **keys)


@pytest.mark.parametrize("features", [4, 200])
def test_scratch_stays_within_its_projection(tmp_path, monkeypatch, features):
    stages = preprocessing({}, parts=3, bands=2)
    stages["graph"] = {"use": "generate", "nodes": 20_000, "edges": 300_000, "features": features}
    run_stages(tmp_path, stages, stages=["parts"])
    planned = json.loads(CliRunner().invoke(app, ["plan", str(write_recipe(tmp_path, stages)), "--json"]).stdout)
    sizes, add = [], Journal.add

    def adding(*arguments):
        with suppress(FileNotFoundError):
            sizes.append(sum(path.stat().st_size for path in tmp_path.glob("test.store/scratch/*/*")))
        add(*arguments)

    monkeypatch.setattr(Journal, "add", adding)
    run_stages(tmp_path, stages, {"threads": 2})
    projected = planned["stages"]["tiles"]["scratch_bytes"]
    assert projected / 2 < max(sizes) <= projected + (64 << 10)  # spills are whole pages


def test_what_one_stage_sets_aside_is_kept_from_the_stages_beside_it(tmp_path):
    workers, running, peaks = Workers(Resources(memory="100MiB"), 4, 0), [], []
    one, other = (Tasks(workers, tmp_path, Progress("test"), Journal(tmp_path, tmp_path)) for _ in range(2))
    one.budget.set_aside(50 * MIB)

    def task(room):
        running.append(20 * MIB + room)
        peaks.append(sum(running))
        threading.Event().wait(0.05)
        running.pop()

    other.run("holding", [task] * 8, fixed=20 * MIB, useful=0)
    assert max(peaks) <= one.budget.limit < other.budget.limit
