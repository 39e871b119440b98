"""Every wait and event of training is needed, and together they are enough."""

import ast
import faulthandler
import multiprocessing
import resource
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module

import cuda_on_host
import numpy as np
import pytest
import torch
from graphs import ROOT, awkward_graph, preprocessing, run_stages
from matching import check_matches_pyg, check_user_model, share_the_host
from mirrored_rank import exchanges
from simulated_gpu import Queue

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.memory import transfers
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.resources import Resources
from outcrop.stages.kernels.cuda import kernel_source
from outcrop.stages.kernels.device import Record
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.planner import block_sizes, placement, ring_sizes
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.spills import Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Staging

CUDA = {"device": "cuda"}
FOLDERS = "pipeline", "stages/graph", "stages/kernels", "stages/runtime", "stages/nn", "stages/train"
OTHERS = {"device_checks", "outbox", "sampler"}  # modules and folders whose waits are not training's
# For each call that orders work, what has to run early for its absence to show, in the order to try.
HASTY = {
    "wait_all": ["kernels", "transfers"],
    "wait_event": ["kernels"],
    "before_kernels": ["kernels"],
    "_before_kernels": ["kernels"],
    "after": ["transfers"],
    "after_kernels": ["transfers"],
    "queued": ["transfers"],
}
EVERY_ORDER = "transfers", "kernels", "uploads"
RANKS = "outcrop.stages.runtime.ranks"
CONTROLS = {"none": "outcrop.pipeline", "none among ranks": RANKS}  # nothing is removed
REGATHERING = "halo_gradients", "cache", "host_edges", "device_graph", "row_streams"


def ordering_calls():
    for path in sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        module = ".".join(["outcrop", *path.relative_to(ROOT).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())) if OTHERS.isdisjoint(module.split(".")) else ():
            name = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2]
            if name in HASTY or (name == "wait" and module.startswith(RANKS)):  # for a collective of NCCL
                yield pytest.param(module, node.lineno, name, id=f"{path.stem}-{node.lineno}-{name}")


def remove(monkeypatch, module, line, name):
    """Make one call do nothing."""
    device = import_module("outcrop.pipeline.memory.gpu_transfers").GpuTransfers
    owners, method, nothing = {
        "wait_all": ([import_module(module)], "wait_all", None),
        "wait_event": ([Queue], "wait_event", None),
        "wait": ([Queue], "wait_event", None),
        "queued": ([device], "queued", []),
        "after": ([device], "after", nullcontext()),
    }.get(name.removesuffix("_kernels"), ([device, transfers.Transfers], "before_kernels", None))

    def unless_called_there(call):
        def guarded(*arguments):
            frames = (sys._getframe(0).f_back, sys._getframe(1).f_back)  # it may go through a method of the caller
            there = any((frame.f_globals["__name__"], frame.f_lineno) == (module, line) for frame in frames)
            return nothing if there else call(*arguments)

        return guarded

    if name == "queued" and module.endswith("gpu_transfers"):
        monkeypatch.setattr(device, "queued", lambda self: [])
    for owner in owners:
        monkeypatch.setattr(owner, method, unless_called_there(getattr(owner, method)))


def pass_slabs_through_the_arena(folder):
    """No write comes between two slabs, as when a model aggregates one input twice and keeps the first result."""
    resources = Resources(**CUDA)
    with Pool(budget := Budget(resources, 0)) as pool:
        device, _ = open_device(pool, budget, resources, choose_device(resources).gpu, folder)
        everyone = Subset(
            *(device.put(np.empty(0, kind)) for kind in (np.uint64, np.uint32)), np.array([0, 64]), 64, 64
        )
        source = Spilled(everyone, [(0, 16), (16, 32)], SpillSpace(device.transfers, device.allocate(PAGE)))
        rows, x = everyone.rows(0), torch.arange(64 * 32.0).view(64, 32)
        encoded, out = source.encode(device, device.place(x), Staging(device.allocate(2 * PAGE))), device.place(x * 0)
        transfers.wait_all(source.commit(0, encoded))
        for part in source.resident_parts():
            device.decode(Record(part.memory, rows, part.columns), device.list_nodes(rows), out)
        assert torch.equal(out.cpu(), x)


def trainings(folder, gpu, starved, monkeypatch, module):
    """Return runs that go through every tier and schedule, those that concern a module first."""
    files = awkward_graph(folder, nodes=330, edges=18_000, features=20, duplicates="keep")
    run_stages(folder, preprocessing(files.ingest))
    keys, sized = {"name": "gcn", "hidden": 48, "layers": 3}, block_sizes._sized
    monkeypatch.setattr(block_sizes, "_sized", lambda *each: replace(sized(*each), strip=8 * 4096))  # under a block's
    monkeypatch.setattr(ring_sizes, "MOST_SLOTS", 2)  # so that these few blocks reuse them

    def streamed(host, resources=CUDA):
        with monkeypatch.context() as patch:
            share_the_host(patch, host)
            check_matches_pyg(folder, files, keys, resources)

    def regathered():
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "mixing", True)
            share_the_host(patch, 16 << 10)
            (other := folder / "other").mkdir(exist_ok=True)
            check_user_model(other, awkward_graph(other, nodes=1500, edges=1500), CUDA, layers=["gated", "gated"])

    def keeping(chosen):
        """Keep the tiles and some activations, so that a scan may end with no transfer."""

        def lay_out(planner, schedule, kept, constants, room):
            kept = {name for name in schedule.stored if chosen(schedule, name)}
            return starved[1]["lay_out"](planner, schedule, kept, constants, room) if constants == {"tiles"} else None

        with monkeypatch.context() as patch:
            patch.setattr(placement.Planner, "_lay_out", lay_out)
            share_the_host(patch, 1 << 20)
            check_matches_pyg(folder, files, keys, CUDA)

    runs = [  # the quickest first
        lambda: pass_slabs_through_the_arena(folder),
        lambda: streamed(0, {"device": "cpu"}),
        lambda: keeping(lambda schedule, name: name in schedule.sources),
        lambda: streamed(16 << 10),
        lambda: streamed(1 << 20),
    ]
    return [regathered, *runs] if module.endswith(REGATHERING) else [*runs, regathered]


def test_training_is_right_when_transfers_run_early(tmp_path, simulated, starved, monkeypatch):
    """The next test's case `none` has the kernels run early."""
    simulated.eagerness, simulated.hasty = 0, "transfers"
    for train in trainings(tmp_path, simulated, starved, monkeypatch, ""):
        train()


@pytest.mark.parametrize("hasty", [*EVERY_ORDER, None])
def test_an_exchange_is_right_in_any_order(tmp_path, simulated, hasty):
    simulated.eagerness, simulated.hasty = 0 if hasty else 0.3, hasty
    for exchange in exchanges(simulated, tmp_path):
        exchange()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize(
    ("module", "line", "name"),
    [*(pytest.param(module, 0, "wait_event", id=name) for name, module in CONTROLS.items()), *ordering_calls()],
)
def test_training_fails_without_any_one_wait_or_event(tmp_path, simulated, starved, monkeypatch, module, line, name):
    """A kernel that runs too early may follow a wild address, so each run has a process of its own."""
    cuda_on_host.build(kernel_source.source())  # once, for every process
    if module.startswith(RANKS):
        runs, orders = exchanges(simulated, tmp_path), EVERY_ORDER
    else:
        runs, orders = trainings(tmp_path, simulated, starved, monkeypatch, module), HASTY[name]
    simulated.eagerness = 0

    def train():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30,) * 2)  # a size that is read too early could fill the disk
        torch.set_num_threads(1)
        remove(monkeypatch, module, line, name)
        for run in runs:
            for simulated.hasty in orders:
                run()

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join(180)
    status = process.exitcode
    process.kill()
    assert status is not None
    assert (status != 0) == bool(line)
