"""Preprocessing goes on from its finished tasks, frees its spills early, and runs side by side within the budget."""

import os
import shutil
import threading
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import awkward_graph, preprocessing, run_stages, write_recipe
from typer.testing import CliRunner
from warehouse import joined_tables, typed_tables

from outcrop.pipeline import InputError
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.memory.direct import DirectFile
from outcrop.pipeline.store import chunks
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.store.verification import verify
from outcrop.pipeline.tasks import stage_tasks
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.json_values import from_json_value
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.graph.sort import external_sort

RESOURCES = {"buffers": "3MiB", "threads": 2}


def contents(reports):
    assert not verify(Store(Path(next(iter(reports.values()))["path"]).parents[1]))[2]
    return {name: (Result(Path(each["path"])).guard.files, each["metrics"]) for name, each in reports.items()}


def litter(folder):
    return [*folder.glob("test.store/unfinished/*"), *folder.glob("test.store/scratch/*")]


@pytest.fixture
def stages(tmp_path, monkeypatch):
    """Several tasks to a phase, and several chunks to an array."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64 << 10)
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 8000)
    keys = awkward_graph(tmp_path, nodes=4000, edges=20_000).ingest
    sp.save_npz(tmp_path / "features.npz", sp.coo_array(np.load(keys["features"])))
    return preprocessing(keys | {"features": "features.npz"}, parts=3, bands=2)


@pytest.fixture
def stopping(monkeypatch):
    """Stop a run when it hears of one more task than `left` says, whose files are then there and unrecorded."""
    state, add = {"left": -1, "recorded": Counter()}, Journal.add

    def adding(journal, name, done):
        if "#" in name:
            state["left"] -= 1
            if state["left"] == -1:
                raise KeyboardInterrupt
            state["recorded"][journal._roots[0], name] += 1
        add(journal, name, done)

    monkeypatch.setattr(Journal, "add", adding)
    return state


def stop_after(finished, stopping, folder, stages, resources=RESOURCES):
    stopping["left"] = finished
    with pytest.raises(KeyboardInterrupt):
        run_stages(folder, stages, resources)
    stopping["left"] = -1


@pytest.mark.parametrize("source", ["ingest", "compress", "tables", "types"])
def test_a_run_that_is_stopped_at_every_task_repeats_none(tmp_path, stages, stopping, capsys, source):
    if source == "compress":
        stages = {
            "graph": {"use": "generate", "nodes": 1500, "edges": 9000},
            "small": {"use": "compress", "input": "graph", "merge": 0.4, "ratio": 7},
        }
    if source in ("tables", "types"):
        stages = {"graph": (joined_tables if source == "tables" else typed_tables)(tmp_path, 300)}
    expected = contents(run_stages(tmp_path, stages, RESOURCES, "whole.store"))
    total = stopping["recorded"].total()
    stopping["recorded"].clear()
    for turn in count():  # every other run has other resources
        stopping["left"] = 1
        with suppress(KeyboardInterrupt):
            reports = run_stages(tmp_path, stages, {"buffers": "4MiB", "threads": 1} if turn % 2 else RESOURCES)
            break
    assert contents(reports) == expected
    assert turn > total * 3 // 4 > 5
    assert set(stopping["recorded"].values()) == {1}
    assert "starting again" not in capsys.readouterr().err
    assert not litter(tmp_path)


def test_a_text_keeps_its_pieces_and_its_notes(tmp_path, stopping, monkeypatch, capsys):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 100)
    rows = ["# a remark" if at % 400 == 200 else f"{at % 50},{at % 31}" for at in range(1200)]
    (tmp_path / "edges.csv").write_text("\n".join(["src,dst", *rows]))
    stages = {"graph": {"use": "ingest", "edges": "edges.csv"}}
    expected = contents(run_stages(tmp_path, stages, {"threads": 1}, "whole.store"))
    for turn in count():
        stopping["left"] = 2
        capsys.readouterr()
        with suppress(KeyboardInterrupt):
            reports = run_stages(tmp_path, stages, {"threads": 2 if turn else 4})
            break
    said = capsys.readouterr().err
    assert contents(reports) == expected
    assert [times for (_, name), times in stopping["recorded"].items() if "counting lines" in name] == [1] * 4
    assert said.count("skipped the comment") == 1 and "line(s) 202, 602, 1002\n" in said and "going on" in said


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 9), flip], ids=["lost", "cut", "flip"])
@pytest.mark.parametrize("what", ["scratch/*/[0-9a-f]*", "unfinished/*/result/*/c/0/0", "unfinished/*/journal"])
def test_damage_to_unfinished_work_costs_only_time(tmp_path, stages, stopping, what, damage):
    stages = {"graph": stages["graph"]}
    expected = contents(run_stages(tmp_path, stages, RESOURCES, "whole.store"))
    stop_after(stopping["recorded"].total() - 2, stopping, tmp_path, stages)
    found = [path for path in tmp_path.glob(f"test.store/{what}") if path.stat().st_size]
    assert found
    for path in found:
        damage(path)
    assert contents(run_stages(tmp_path, stages, RESOURCES)) == expected
    assert not litter(tmp_path)


def test_what_starts_a_stage_again(tmp_path, stages, stopping, capsys):
    stages = {"graph": stages["graph"]}

    def goes_on(change=lambda: None, **options):
        shutil.rmtree(tmp_path / "test.store", ignore_errors=True)
        stop_after(3, stopping, tmp_path, stages)
        change()
        run_stages(tmp_path, stages, RESOURCES, **options)
        assert not litter(tmp_path)
        return "going on from 3 finished task(s)" in capsys.readouterr().err

    assert goes_on()
    assert not goes_on(force=["graph"])
    assert not goes_on((tmp_path / "edges.csv").touch)
    assert not goes_on(overrides={"stages.graph.undirected": True})


@pytest.mark.parametrize(
    "value",
    [["record", "subprocess", "Popen", {}], ["record", "outcrop.pipeline", "run", {}], ["path", 0, ["..", "x"]]],
)
def test_a_journal_names_no_other_code_or_file(tmp_path, value):
    with pytest.raises(ValueError, match="no task returns"):
        from_json_value(value, [tmp_path])


@pytest.mark.parametrize("undirected", [False, True])
def test_spills_are_freed_once_dead(tmp_path, stages, monkeypatch, undirected):
    """When a phase starts, what will not be read again is at most the table of ids."""
    stages["graph"]["undirected"] = undirected
    present, last_use, compute, open_file = [], {}, Workers.compute, DirectFile.__init__

    def computing(*arguments):
        present.append({path: path.stat().st_size for path in tmp_path.glob("test.store/scratch/*/*")})
        compute(*arguments)

    def opening(file, path, *flags):
        last_use[path] = len(present) - 1
        open_file(file, path, *flags)

    monkeypatch.setattr(Workers, "compute", computing)
    monkeypatch.setattr(DirectFile, "__init__", opening)
    run_stages(tmp_path, stages, RESOURCES)
    dead = [sum(size for path, size in each.items() if last_use.get(path, 0) < at) for at, each in enumerate(present)]
    assert max(dead) <= 24 * 4000 < max(sum(each.values()) for each in present) / 4


def two_graphs(**second):
    graphs = {name: {"use": "generate", "nodes": 3000, "edges": 9000, "seed": seed} for seed, name in enumerate("ab")}
    graphs["b"] |= second
    return graphs | {f"{name} parts": {"use": "partition", "input": name, "parts": 2} for name in "ab"}


@pytest.mark.parametrize(("buffers", "overlap"), [("64MiB", True), ("2MiB", False)])
def test_independent_stages_overlap_as_far_as_the_budget_allows(tmp_path, monkeypatch, buffers, overlap):
    stages, resources = two_graphs(), {"buffers": buffers, "threads": 2}
    expected = {}
    for name in "ab":
        expected |= contents(run_stages(tmp_path, stages, resources, "apart.store", stages=[f"{name} parts"]))
    both, call, met = threading.Barrier(2, timeout=20 if overlap else 0.5), stage_tasks._call, []

    def meeting(task, *rest):
        if getattr(task.function, "func", task.function).__name__ == "_write_nodes":
            try:
                both.wait()
                met.append(task)
            except threading.BrokenBarrierError:
                pass
        return call(task, *rest)

    monkeypatch.setattr(stage_tasks, "_call", meeting)
    planned = CliRunner().invoke(app, ["plan", str(write_recipe(tmp_path, stages, resources))]).stdout
    assert "side by side with b\n" in planned and "side by side with a parts\n" in planned
    assert contents(run_stages(tmp_path, stages, resources)) == expected
    assert len(met) == 2 * overlap


def test_stages_side_by_side_build_a_shared_piece_once(tmp_path, small):
    graphs = {
        name: {"use": "ingest", **small.ingest, "split": {"train": share}}
        for name, share in zip("ab", (0.5, 1), strict=True)
    }
    a, b = (Path(each["path"]) for each in run_stages(tmp_path, graphs).values())
    assert all((a / name).samefile(b / name) for name in ("edge_sources/c/0", "features/c/0/0"))


def test_a_failure_lets_earlier_stages_finish_and_stops_later_ones(tmp_path, monkeypatch):
    (tmp_path / "edges.csv").write_text("1,2\n3,\n")
    stages = {"a": two_graphs()["a"], "bad": {"use": "ingest", "edges": "edges.csv"}, "b": two_graphs()["b"]}
    compute = Workers.compute

    def slow(workers, label, jobs, *rest):
        task = next(iter(jobs.values())).call.args[0].function
        if label == "drawing nodes" and task.args[0].seed:
            assert workers.stopping.wait(30)
        compute(workers, label, jobs, *rest)

    monkeypatch.setattr(Workers, "compute", slow)
    with pytest.raises(InputError, match=r"stage bad: .*line 2"):
        run_stages(tmp_path, stages)
    assert Store(tmp_path / "test.store").names() == ["a"]
