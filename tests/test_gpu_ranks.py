"""Several ranks on GPUs give one rank's numbers: by NCCL where each has a card, and by gloo where they share one."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import cuda_on_host
import numpy as np
import pytest
import torch
from graphs import awkward_graph, flat, run_stages, weights_of, whole_pipeline
from links import link_graph, link_stages
from matching import check_matches_pyg, is_statistic, share_the_host
from torch.distributed import HashStore

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory import devices
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.ranks.gloo import Group
from outcrop.stages.kernels.cuda import kernel_source
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.ranks import halo_rows
from outcrop.stages.runtime.ranks.transports import open_transport
from outcrop.stages.runtime.scan import storage
from outcrop.stages.runtime.session import Session

CUDA = {"device": "cuda"}
TRANSPORTS = {True: "exchange by NCCL", False: "exchange by gloo, through the host"}
USER = {"layers": ["gated", "gated"], "hidden": 16, "features": 12, "classes": 5}
MODELS = {
    "packed": {"name": "gcn", "layers": 3, "hidden": 48, "dropout": 0.6},
    "batch norm": {"name": "sage", "hidden": 16, "norm": "batch"},
    "regathered": {"class": "user_models:Net", "args": USER},
    "links": {"name": "gcn", "hidden": 8, "out": 12, "dropout": 0.2},
}
# model, out of core, ranks, cards, and what runs early
CASES = [
    ("packed", True, 2, 2, "kernels"),
    ("packed", True, 2, 1, "transfers"),
    ("batch norm", False, 3, 3, "transfers"),
    ("regathered", True, 2, 2, "transfers"),
    ("links", False, 2, 1, "kernels"),
    ("links", True, 2, 2, "kernels"),
]


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    """Return a function that gives a model's folder and stages, and its losses and weights before and after."""
    folder, known = tmp_path_factory.mktemp("gpu ranks"), {}
    files, linked = awkward_graph(folder, nodes=200, edges=700), link_graph(tmp_path_factory.mktemp("links"))

    def trained(name):
        keys = {"epochs": 2, "eval_every": 0, "optimizer": "sgd", "lr": 0.1}
        stages = whole_pipeline(files.ingest, MODELS[name], 5, 2, **keys)
        stages = link_stages(linked, model=MODELS[name], **keys) if name == "links" else stages
        for epochs in () if name in known else (0, 2):
            some = stages | {"model": stages["model"] | {"epochs": epochs}}
            report = run_stages(folder, some, {"device": "cpu"}, stages=["model"])["model"]
            known.setdefault(name, []).append((report["metrics"]["loss"], weights_of(report)))
        return folder, stages, *known[name]

    return trained


@pytest.mark.parametrize(("name", "spills", "trainers", "cards", "hasty"), CASES)
def test_simulated_ranks_train_as_one(
    tmp_path, on_the_cpu, simulated, together, request, monkeypatch, capfd, name, spills, trainers, cards, hasty
):
    folder, stages, (_, start), (losses, weights) = on_the_cpu(name)
    cuda_on_host.build(kernel_source.source())  # once, for every process
    simulated.cards, simulated.hasty, simulated.eagerness = cards, hasty, 0 if hasty else 0.3
    simulated.mixing = name == "regathered"
    if spills:
        request.getfixturevalue("starved")
        share_the_host(monkeypatch, 16 << 10)
    packed = tmp_path / "packed"
    monkeypatch.setattr(halo_rows, "packed_bytes", lambda *given: packed.touch() or storage.packed_bytes(*given))
    resources = CUDA | {"trainers": trainers, "device_memory": 4 * MIB * trainers // cards}
    report = run_stages(folder, stages, resources, stages=["model"], force=["model"])["model"]
    metrics = report["metrics"]
    np.testing.assert_allclose(metrics["loss"], losses, rtol=0, atol=1e-4)
    ours, theirs, first = (
        flat(each, lambda key: not is_statistic(key)) for each in (weights_of(report), weights, start)
    )
    assert (ours - theirs).norm() <= 5e-4 * (theirs - first).norm()
    torch.testing.assert_close(weights_of(report), weights, rtol=1e-3, atol=1e-4)
    assert 0 < metrics["peak_device_bytes"] <= 4 * MIB and metrics["bytes_exchanged"]
    assert bool(metrics["bytes_copied"]) == spills and (packed.exists() or name != "packed")
    assert TRANSPORTS[cards == trainers] in capfd.readouterr().err


def test_each_rank_pins_only_its_own_tiles_and_features(
    tmp_path, on_the_cpu, simulated, together, starved, monkeypatch
):
    from outcrop.pipeline.memory.gpu_transfers import GpuTransfers  # which the simulation lets load

    def noted(transfers, pool, windows, spills):
        use_host(transfers, pool, windows, spills)
        (tmp_path / f"{os.getpid()}.pinned").write_text(" ".join(str(each.nbytes) for each in windows))

    (folder, stages, _, (losses, weights)), use_host = on_the_cpu("batch norm"), GpuTransfers.use_host
    cuda_on_host.build(kernel_source.source())
    monkeypatch.setattr(GpuTransfers, "use_host", noted)
    resources = CUDA | {"trainers": 3, "device_memory": 12 * MIB}
    report = run_stages(folder, stages, resources, stages=["model"], force=["model"])["model"]
    np.testing.assert_allclose(report["metrics"]["loss"], losses, rtol=0, atol=1e-4)
    torch.testing.assert_close(weights_of(report), weights, rtol=1e-3, atol=1e-4)
    pinned = [list(map(int, each.read_text().split())) for each in tmp_path.glob("*.pinned")]
    assert len(pinned) == 3 and all(len(each) > 1 and 0 < each[-1] < 4 * 200 * 12 for each in pinned), pinned


def check_nccl_alone(folder):
    """A group of one rank has a GPU to itself, so it takes NCCL."""
    resources = Resources(**CUDA)
    with closing(group := Group(HashStore(), 0, 1, "127.0.0.1")), pytest.MonkeyPatch.context() as patch:
        with Pool(budget := Budget(resources, 0)) as pool:
            device, hardware = open_device(pool, budget, resources, devices.choose_device(resources).gpu, folder)
            transport, _ = open_transport(pool, budget, group, device, hardware)
            assert transport.name == "NCCL"
            for how, dtype in (("sum", torch.float32), ("max", torch.float64)):
                transport.reduce(x := device.place(torch.arange(999, dtype=dtype)).mul_(2), how)
                assert torch.equal(x.cpu(), 2 * torch.arange(999, dtype=dtype))
            sent = torch.randint(1, 256, (MIB,), dtype=torch.uint8)
            out, into = device.place(sent), device.allocate(MIB).zero_()
            into.cpu()
            with Threads(1, "exchange", transport.start_thread) as thread:
                for count in (0, 12, MIB - 4):
                    thread.submit(transport.swap, out[4:], [count], into, [count]).result()
                    assert torch.equal(into.cpu()[:count], sent[4 : 4 + count]) and not into.cpu()[count:].any()
        of, before = Session.of, group.collectives
        patch.setattr(Session, "of", lambda *given: (each := of(*given), setattr(each, "ranks", group)) and each)
        check_matches_pyg(folder, awkward_graph(folder), MODELS["batch norm"], CUDA, lr=0.02)
        assert group.collectives > before + 20


def test_nccl_with_one_rank(tmp_path, gpu):
    """NCCL's watchdog ends the process at an error, so a real one gets its own."""
    if gpu:
        check_nccl_alone(tmp_path)
    else:
        code = f"import test_gpu_ranks as tests; tests.check_nccl_alone(tests.Path({str(tmp_path)!r}))"
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=240)


@pytest.mark.parametrize("spills", [False, True], ids=["held", "out of core"])
@pytest.mark.gpu
def test_two_ranks_train_and_predict_as_pyg(tmp_path, capfd, spills):
    """They share the card, unless there are two."""
    files, cards = awkward_graph(tmp_path, nodes=4000, edges=14_000, features=40), min(2, len(devices.visible_gpus()))
    keys = {"name": "sage", "layers": 3, "hidden": 128, "dropout": 0.5}
    limits = {"device_memory": 10 * MIB // cards, "buffers": "6MiB"} if spills else {}
    metrics = check_matches_pyg(tmp_path, files, keys, CUDA | limits | {"trainers": 2}, parts=7, bands=2)
    assert (metrics["trainers"], metrics["device"], metrics["bytes_copied"] > 0) == (2, "cuda:0", spills)
    assert metrics["bytes_exchanged"] and TRANSPORTS[cards == 2] in capfd.readouterr().err
