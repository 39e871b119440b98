"""Never over the budget: by the stages' own count, by traced allocations, and by resident memory."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import (
    ROOT,
    TINY,
    awkward_graph,
    preprocessing,
    public_graph,
    run_stages,
    whole_pipeline,
    with_sparse_features,
    write_recipe,
)
from ingesting import write_files
from warehouse import joined_tables

from outcrop.pipeline import InputError
from outcrop.pipeline.execution.stage_runner import StageRunner
from outcrop.pipeline.memory.pool import Pool

# Python objects, a chunk being checksummed or compressed, and this test's model: none grows with the graph.
NOT_GRAPH_DATA = 1 << 20


@pytest.fixture
def traced(monkeypatch):
    """Record each stage's peak of NumPy, numba and Python allocations, plus what it mapped."""
    peaks, mapped = {}, []
    build, allocate = StageRunner.build, Pool.allocate

    def counted(pool, count):
        mapped.append(count)
        if len(mapped) == 1:
            pool.callback(lambda: peaks.update(pool=tracemalloc.get_traced_memory()[1] + sum(mapped)))
        return allocate(pool, count)

    def measured(runner, folder):
        mapped.clear()
        tracemalloc.start()
        try:
            return build(runner, folder)
        finally:
            peak = max(tracemalloc.get_traced_memory()[1], peaks.pop("pool", 0))
            # Now and then a path's name makes Python copy its table of all interned strings.
            interned = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*pathlib*")]).traces
            peaks[runner.step.name] = peak - sum(trace.size for trace in interned if trace.size > NOT_GRAPH_DATA)
            tracemalloc.stop()

    monkeypatch.setattr(Pool, "allocate", counted)
    monkeypatch.setattr("outcrop.pipeline.plan.projection.MOST_SIDE_BY_SIDE", 1)
    monkeypatch.setattr(StageRunner, "build", measured)
    return peaks


@pytest.mark.parametrize("source", ["files", "arrays", "generated", "compressed", "sparse", "tables"])
def test_stages_allocate_no_more_than_they_count(tmp_path, traced, source):
    model = {"name": "gcn", "hidden": 48, "dropout": 0.5}
    stages = whole_pipeline(awkward_graph(tmp_path).ingest, model, parts=5, epochs=1, eval_every=0)
    if source == "arrays":
        stages["walks"] = {
            "use": "sample",
            "input": "tiles",
            "algorithm": "node2vec",
            "q": 2,
            "length": 20,
            "repeats": 3,
        }
        stages["near"] = {"use": "sample", "input": "tiles", "algorithm": "neighbor", "fanout": [4, 4]}
    if source == "compressed":
        stages["small"], stages["parts"]["input"] = {"use": "compress", "input": "graph", "ratio": 5}, "small"
    if source == "sparse":
        stages["graph"] = {"use": "ingest", **with_sparse_features(awkward_graph(tmp_path), tmp_path, 40).ingest}
        stages["square"] = {"use": "multiply", "factors": ["tiles"] * 2, "normalize": "gcn", "top_k": 9}
        stages["smooth"] = {"use": "multiply", "factors": ["tiles", "tiles.features"]}
        stages["trees"] = {"use": "bfs", "input": "tiles", "roots": 3}
    if source == "tables":
        stages = {"graph": joined_tables(tmp_path, 300)}
    run_stages(tmp_path, stages)  # so that lazy imports are behind us
    if source == "files":
        awkward_graph(tmp_path, nodes=100_000, edges=400_000, features=24)
    elif source == "sparse":
        rng = np.random.default_rng(0)
        write_files(
            tmp_path, {"edges.npy": rng.integers(150_000, size=(2, 1_200_000)), "labels.npy": np.arange(150_000) % 3}
        )
        sp.save_npz(tmp_path / "x.npz", sp.random_array((150_000, 40), density=0.2, format="csr", rng=rng), False)
        stages["graph"] = {"use": "ingest", "edges": "edges.npy", "labels": "labels.npy", "features": "x.npz"}
        stages["graph"]["split"] = {"train": 0.2}
    elif source == "tables":
        joined_tables(tmp_path, 120_000)
    elif source == "arrays":
        rng = np.random.default_rng(0)
        write_files(
            tmp_path,
            {"edges.npy": rng.integers(60_000, size=(2, 2_500_000)), "labels.npy": rng.random((60_000, 24)) < 0.1},
        )
        stages["graph"] = {"use": "ingest", "edges": "edges.npy", "labels": "labels.npy", "features": {"random": 24}}
        stages["graph"]["split"] = {"train": 0.2, "test": 0.2}
        stages["model"] |= {"task": "multilabel", "metric": "roc_auc", "class_weight": "balanced"}
    else:
        stages["graph"] = {"use": "generate", "nodes": 150_000, "edges": 600_000, "undirected": True}
    for name, report in run_stages(tmp_path, stages, {"buffers": "16MiB"}).items():
        assert 0 < report["peak_buffer_bytes"] <= 16 << 20
        assert traced[name] <= report["peak_buffer_bytes"] + NOT_GRAPH_DATA, name


def test_a_typed_ingest_allocates_no_more_than_it_counts(tmp_path, traced):
    def stages(count):
        rng = np.random.default_rng(0)
        for name, ids in (("few", rng.integers(9, size=(2, 3))), ("many", rng.integers(count, size=(2, 8 * count)))):
            np.save(tmp_path / f"{name}.npy", 7 * ids)
        np.save(tmp_path / "x.npy", np.ones((3, 2)))
        between = {"src_type": "a", "dst_type": "b", "undirected": True}
        links = {
            "few": between | {"edges": "few.npy", "edge_features": "x.npy"},
            "many": between | {"edges": "many.npy"},
        }
        keys = {"use": "ingest", "node_types": {"a": {}, "b": {}}}
        return {"mixed": keys | {"edge_types": links}, "plain": keys | {"edge_types": {"many": links["many"]}}}

    run_stages(tmp_path, stages(9))  # so that lazy imports are behind us
    least = least_named(tmp_path, large := stages(40_000), {"buffers": "64KiB"})
    for name, report in run_stages(tmp_path, large, {"buffers": least}).items():
        assert traced[name] <= report["peak_buffer_bytes"] + NOT_GRAPH_DATA, name


@pytest.mark.parametrize("name", ["pubmed", "amazon-computers"])
def test_the_larger_public_graphs_train_in_4_mib_and_spill(tmp_path, name):
    stages = whole_pipeline(public_graph(name, True).ingest, {"name": "gcn", "layers": 3, "hidden": 128}, epochs=1)
    reports = run_stages(tmp_path, stages, TINY)
    assert all(0 < report["peak_buffer_bytes"] <= 4 << 20 for report in reports.values())
    assert reports["model"]["metrics"]["bytes_written"] > 1 << 20


def least_named(folder, stages, resources):
    with pytest.raises(InputError, match="minimum of") as refusal:
        run_stages(folder, stages, resources)
    return re.search(r"minimum of (\d+MiB)", str(refusal.value))[1]


def test_the_least_buffers_named_are_enough(tmp_path):
    stages = whole_pipeline(
        awkward_graph(tmp_path, nodes=40_000, features=4).ingest, {"name": "gcn", "hidden": 8}, epochs=1
    )
    least = least_named(tmp_path, stages, {"buffers": "64KiB"})
    assert not (tmp_path / "test.store").exists()
    assert run_stages(tmp_path, stages, {"buffers": least})["scores"]["status"] == "ran"


def test_the_least_buffers_named_for_ids_yet_to_be_found_are_enough(tmp_path):
    np.save(tmp_path / "edges.npy", np.random.default_rng(0).integers(2**60, size=(2, 200_000)))
    stages = {"graph": preprocessing({"edges": "edges.npy"})["graph"]}
    least = least_named(tmp_path, stages, TINY)
    assert run_stages(tmp_path, stages, {"buffers": least})["graph"]["metrics"]["nodes"] == 400_000


@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        ({"name": "sage", "hidden": 96, "dropout": 0.5}, 400_000),
        ({"class": "user_models:Plain", "args": {"widths": [96, 96, 8]}}, 40_000),
    ],
    ids=["sage", "user"],
)
def test_resident_memory_stays_within_the_least_memory_named(tmp_path, model, nodes):
    """In memory, either would take far more than what that leaves for buffers."""
    shutil.copy(ROOT / "tests" / "user_models.py", tmp_path)
    stages = whole_pipeline({}, model, epochs=1, eval_every=0)
    stages["graph"] = {"use": "generate", "nodes": nodes, "edges": nodes * 5 // 2, "features": 96, "undirected": True}
    recipe = write_recipe(tmp_path, stages)
    # A child of this large process would inherit its high-water mark, so a small parent stands between.
    parent = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(r.RUSAGE_CHILDREN)[2])"

    def outcrop(memory):
        command = [
            sys.executable,
            "-m",
            "outcrop.pipeline",
            "run",
            recipe,
            "--json",
            f"--set=resources.memory={memory}",
        ]
        answer, peak = subprocess.check_output([sys.executable, "-c", parent, *command], text=True).splitlines()
        return json.loads(answer), int(peak) << 10

    least = int(re.search(r"minimum of (\d+)MiB of `resources.memory`", outcrop("300MiB")[0]["error"])[1]) << 20
    answer, peak = outcrop(least)
    assert "error" not in answer, answer
    assert "class" in model or answer["stages"]["model"]["metrics"]["bytes_written"] > 0
    assert max(report["peak_memory_bytes"] for report in answer["stages"].values()) <= peak * 1.02
    assert peak <= least
