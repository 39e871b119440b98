"""What a GPU's plans cost, and how little an epoch asks of the host."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from graphs import awkward_graph
from matching import check_matches_pyg, share_the_host

from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.memory.devices import Gpu
from outcrop.pipeline.memory.resources import Resources
from outcrop.stages.graph.facts import EdgeType, GraphFacts
from outcrop.stages.kernels import hardware
from outcrop.stages.kernels.cuda.launcher import Launcher
from outcrop.stages.kernels.cuda.row_lists import RowLists
from outcrop.stages.runtime.planner import placement, search
from outcrop.stages.runtime.planner.traffic import Cost
from outcrop.stages.runtime.program.program import Activation
from outcrop.stages.runtime.program.scans import compile_program
from outcrop.stages.runtime.scan import passes
from outcrop.stages.train import Train
from outcrop.stages.train.trainer import Trainer

CUDA = {"device": "cuda"}
LABELS = {"classes": 40, "labels": "classes", "train": 80_000, "val": 20_000, "test": 900_000}
GRAPH = GraphFacts(1_000_000, 29_000_000, symmetric=True, features=128, parts=62, bands=1, **LABELS)


def planner_for(name, device_memory, host):
    stage = Train(input="tiles", model={"name": name, "layers": 3, "hidden": 256, "dropout": 0.5}, epochs=10)
    workload = stage.workload(stage.build(GRAPH), stage.objective(GRAPH))
    machine = hardware.Hardware(Resources(device_memory=device_memory), host, Gpu(0, "", 80 * GIB, 13), 80 * GIB)
    return search.choose_planner(workload, GRAPH, replace(machine, model_bytes=workload.model_bytes(machine)))


@pytest.mark.parametrize(
    ("name", "host", "least", "steps"),
    [("gcn", 20 * GIB, 200 * MIB, 24), ("sage", 256 * MIB, 200 * MIB, 12), ("gat", 20 * GIB, 8 * GIB, 8)],
)
def test_more_device_memory_never_gives_a_slower_plan(name, host, least, steps):
    budgets = [int(least * (32 * GIB / least) ** (step / steps)) for step in range(steps)]
    seconds = [planner_for(name, budget, host).rank()[1] for budget in budgets]
    assert seconds == sorted(seconds, reverse=True)
    assert seconds[-1] < seconds[0]


def test_many_edge_types_do_not_multiply_the_search(monkeypatch):
    types = replace(GRAPH, name="item", nodes=500_000), GraphFacts(500_000, 0, name="user", parts=62, bands=1)
    links = [EdgeType(number % 2, f"r{number}", number // 2 % 2, 500_000) for number in range(40)]
    graph = GraphFacts(1_000_000, 20_000_000, relations=40, node_types=types, edge_types=links, parts=62, bands=1)
    stage = Train(input="tiles", model={"name": "sage", "embedding": 64})
    programs = list(map(compile_program, stage.workload(stage.build(graph), stage.objective(graph)).choices[-1]))
    machine, scans = hardware.Hardware(Resources(), 256 * MIB, None, 0), []
    planner = next(search._planners(programs, graph, machine))

    def counted(_, compiled, *rest):
        scans.append(len(compiled.scans))
        return placement.Layout({}, 0, 0, [Cost()], 0)

    monkeypatch.setattr(placement.Planner, "_lay_out", counted)
    monkeypatch.setattr(placement.Planner, "everything", lambda _: None)
    planner.place()
    assert placement.MOST_PROJECTED / 10 < sum(scans) < 2 * placement.MOST_PROJECTED


def test_rows_are_packed_only_where_that_pays():
    large = planner_for("gcn", GIB, 20 * GIB).blocking
    small, sparse = replace(large, rows=256), Activation(256, 0, density=0.25)
    assert large.packs(sparse, 0.25, overflows=False)
    assert not large.packs(sparse, 0.9, overflows=True)
    assert not small.packs(sparse, 0.25, overflows=False)
    assert small.packs(sparse, 0.25, overflows=True), "it saves passes too"
    assert replace(planner_for("gcn", GIB, 256 * MIB).blocking, rows=256).packs(sparse, 0.25, False), "disks are slower"


def test_row_lists_are_kept_while_there_is_room():
    lists, made = RowLists(), Counter()
    lists.room = 2048
    for key in [0, 1, 2] * 2:
        found = lists.get(key, lambda key=key: made.update([key]) or torch.full((100,), key, dtype=torch.int64))
        assert (int(found[0]), lists.keeps(found)) == (key, key < 2)
    assert made == {0: 1, 1: 1, 2: 2}


@pytest.fixture
def last_epoch(simulated, monkeypatch):
    """Count the launches of each kernel in the last epoch, and the times that the host waited."""
    seen, counts, launch, step = Counter(), Counter(), Launcher.launch, Trainer._step

    def counted_step(*arguments):
        seen.clear()
        waits = simulated.seen["host waits"]
        step(*arguments)
        counts.clear()
        counts.update(seen, waits=simulated.seen["host waits"] - waits)

    monkeypatch.setattr(
        Launcher, "launch", lambda self, name, *rest, **more: seen.update([name]) or launch(self, name, *rest, **more)
    )
    monkeypatch.setattr(Trainer, "_step", counted_step)
    return counts


@pytest.mark.parametrize("keys", [{"name": "gcn"}, {"name": "gat", "heads": 2, "norm": "batch"}], ids=["gcn", "gat"])
def test_a_held_epoch_waits_only_for_its_loss_and_lists_no_row_again(tmp_path, last_epoch, monkeypatch, small, keys):
    monkeypatch.setattr(hardware, "GPU", replace(hardware.GPU, most_rows=64))
    check_matches_pyg(tmp_path, small, {"hidden": 8, **keys}, CUDA, lr=0.02)
    assert last_epoch["activate"] > 2
    assert (last_epoch["waits"], last_epoch["list_nodes"], last_epoch["find_spans"]) == (1, 0, 0)


@pytest.mark.parametrize("hasty", ["kernels", "transfers"])
def test_groups_of_blocks_are_aggregated_at_once(tmp_path, simulated, monkeypatch, hasty):
    """Some blocks have no training node, and so groups begin with empty ones."""
    files, late, blockings = awkward_graph(tmp_path, nodes=700, edges=2000, train=0.02), set(), search.blockings
    monkeypatch.setattr(search, "blockings", lambda *each: (b for b in blockings(*each) if b.rows < 32 and b.group > 1))
    monkeypatch.setattr(placement.Planner, "_keepable", lambda *_: [[]])
    monkeypatch.setattr(placement.Planner, "everything", lambda _: None)
    share_the_host(monkeypatch, MIB)

    def begins_at(group, index, call=passes.Group.begins_at):
        late.add(call(group, index) and index > group.first(index))
        return call(group, index)

    monkeypatch.setattr(passes.Group, "begins_at", begins_at)
    simulated.eagerness, simulated.hasty = 0, hasty
    check_matches_pyg(tmp_path, files, {"name": "sage", "hidden": 16, "dropout": 0.3}, CUDA, parts=5, bands=2)
    assert late == {False, True}
