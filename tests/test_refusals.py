"""The figure that a refusal names is enough for the whole recipe, and long ids stay within the budget."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from graphs import preprocessing, run_stages, whole_pipeline, write_recipe

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory import budget, system
from outcrop.pipeline.plan.projection import project
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.pipeline.stage.protocol import Export
from outcrop.stages.io.export import table_writer
from outcrop.stages.io.formats.parquet import ParquetTable
from outcrop.stages.train import Train

NODES, LENGTH = 4000, 2000
TABLE = {"edges": "edges.csv", "nodes": "nodes.csv", "features": {"random": 2}, "split": {"train": 0.5}}
TINY = {"buffers": "64KiB"}


@pytest.fixture(scope="module")
def ids():
    return pa.array([f"n{row}".ljust(LENGTH, "x") for row in range(NODES)])


@pytest.fixture
def folder(tmp_path, ids):
    pyarrow.csv.write_csv(pa.table({"id": ids, "label": np.arange(NODES) % 3}), tmp_path / "nodes.csv")
    pyarrow.csv.write_csv(pa.table({"src": ids, "dst": ids[::-1]}), tmp_path / "edges.csv")
    pyarrow.csv.write_csv(pa.table({"id": ids[:9]}), tmp_path / "some.csv")
    return tmp_path


def named(folder, stages, resources):
    with pytest.raises(InputError, match="minimum of") as refusal:
        run_stages(folder, stages, resources)
    return {key: int(size) * MIB for size, key in re.findall(r"of (\d+)MiB of `resources.(\w+)`", str(refusal.value))}


@pytest.mark.parametrize("ingest", [TABLE, {"edges": "edges.csv"}], ids=["listed", "among the edges"])
@pytest.mark.parametrize("first", ["64KiB", "3MiB"], ids=["by the plan", "by the stage"])
def test_the_figure_counts_ids_that_no_header_tells(folder, ingest, first):
    stages = preprocessing(ingest)
    least = named(folder, stages, {"buffers": first})
    assert NODES * LENGTH < least["buffers"] < 3 * NODES * LENGTH
    assert run_stages(folder, stages, least)["graph"]["metrics"]["nodes"] == NODES


def test_the_figure_counts_the_ids_of_a_stored_graph(folder, ids):
    run_stages(folder, preprocessing(TABLE), None, "other.store")
    readers = [
        {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 1, "starts": "some.csv"},
        {"use": "bfs", "input": "tiles", "roots": [ids[0].as_py()]},
    ]
    for reader in readers:
        stages = {"tiles": {"use": "open", "store": "other.store", "name": "tiles"}, "last": reader}
        assert run_stages(folder, stages, named(folder, stages, TINY))["last"]["status"] == "ran"


def test_the_figure_counts_nodes_and_classes_for_later_stages(tmp_path):
    """The edges' file is small for so many nodes, and there are more classes than usual."""
    rows = np.arange(20_000)
    pyarrow.csv.write_csv(pa.table({"id": rows, "label": rows % 1500}), tmp_path / "nodes.csv")
    (tmp_path / "edges.csv").write_text("src,dst\n0,1\n1,2\n")
    stages = whole_pipeline(TABLE | {"split": {"train": 0.002}}, {"name": "gcn", "hidden": 4}, epochs=1)
    stages["scores"]["nodes"] = "train"
    assert run_stages(tmp_path, stages, named(tmp_path, stages, TINY))["scores"]["status"] == "ran"


def projected(folder, stages, resources=None):
    return project(make_plan(load_recipe(write_recipe(folder, stages, resources), {})))


@pytest.fixture
def fresh_process(monkeypatch):
    """Plan as the command does, before any large library is loaded. Returns those that count as loaded."""
    loaded = set()
    monkeypatch.setattr(budget.Footprint, "now", lambda: budget.Footprint(50 * MIB, set(loaded)))
    return loaded


def test_the_figure_allows_for_the_threads_that_it_brings(tmp_path, small, fresh_process, monkeypatch):
    monkeypatch.setattr(system, "allowed_cores", lambda: 64)
    stages = whole_pipeline(small.ingest, {"name": "gcn", "hidden": 1024, "layers": 4})
    least = named(tmp_path, stages, {"memory": "100MiB"})
    spare = least["memory"] * budget.USABLE_SHARE - max(
        need.memory for need in projected(tmp_path, stages, least).needs
    )
    assert spare == pytest.approx(budget.MARGIN + budget.LEFT_BEHIND, abs=2 * MIB)


def test_a_cuda_build_of_torch_is_projected(tmp_path, small, fresh_process, monkeypatch):
    memory = {}
    for version in (None, 13):
        monkeypatch.setattr(budget, "torch_cuda", lambda version=version: version)
        memory[version] = list(map(projected(tmp_path, whole_pipeline(small.ingest)).memory, ("tiles", "model")))
    assert np.subtract(memory[13], memory[None]).tolist() == [0, 320 * MIB]


@pytest.mark.parametrize("resources", [{}, {"buffers": "2MiB"}])
def test_what_training_leaves_resident_is_projected_for_later_stages(tmp_path, small, fresh_process, resources):
    found = replace(projected(tmp_path, whole_pipeline(small.ingest), resources), accompanied=frozenset())
    beyond = {name: found.memory(name) - found.overheads[name] - each.buffers for name, each in found.estimates.items()}
    assert beyond == {"graph": 0, "parts": 0, "tiles": 0, "model": 0, "scores": budget.LEFT_BEHIND}


def test_what_planning_loads_counts_for_every_stage(tmp_path, small, fresh_process, monkeypatch):
    """A user's model is examined by torch before the first stage runs."""
    before, estimate = projected(tmp_path, whole_pipeline(small.ingest)), Train.estimate
    monkeypatch.setattr(Train, "estimate", lambda *given: fresh_process.add("torch") or estimate(*given))
    after = projected(tmp_path, whole_pipeline(small.ingest))
    assert after.overheads["graph"] - before.overheads["graph"] >= budget.LIBRARY_BYTES["torch"]
    assert after.overheads["model"] == before.overheads["model"]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_long_ids_are_written_in_less_than_their_size(folder, ids, suffix, monkeypatch):
    """The walks name each id twice. Arrow's allocations are not traced, so its batches are watched."""
    walks = {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 1}
    run_stages(folder, preprocessing(TABLE) | {"walks": walks})
    stage, result = load_recipe(folder / "recipe.yaml", {}).stages["walks"], open_store(folder / "test.store")["walks"]
    sizes, name = [], table_writer._named
    monkeypatch.setattr(table_writer, "_named", lambda *given: sizes.append((batch := name(*given)).nbytes) or batch)
    tracemalloc.start()
    try:
        stage.export(result, Export(folder / f"out{suffix}", folder, 0))
        assert tracemalloc.get_traced_memory()[1] < ids.nbytes
    finally:
        tracemalloc.stop()
    assert max(sizes) < 3 * MIB < 2 * ids.nbytes < sum(sizes) * 1.01


@pytest.mark.parametrize("repeats", [False, True])
def test_a_batch_of_parquet_fits_its_room_with_long_text(tmp_path, ids, repeats):
    cells = ids.take(np.arange(NODES) % 5) if repeats else pa.concat_arrays([pa.array(["a"] * 500), ids])
    pq.write_table(pa.table({"id": cells}), tmp_path / "ids.parquet")
    batches = [batch for _, (batch,) in ParquetTable(tmp_path / "ids.parquet").read([0], MIB)]
    assert max(batch.nbytes for batch in batches) < MIB // 3
    assert pa.concat_arrays(batches).equals(cells)
