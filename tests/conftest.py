import gc
import os
from dataclasses import replace

import fast_start  # noqa: F401
import pytest
from graphs import awkward_graph
from hypothesis import HealthCheck, Phase, settings
from looping import hub_graph
from simulated_gpu import SimulatedGpu
from together import together  # noqa: F401

from outcrop import from_pyg
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.kernels import hardware
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.planner import placement
from outcrop.stages.runtime.scan import spills

REAL = pytest.param("real", marks=pytest.mark.gpu)

settings.register_profile(
    "quick",
    derandomize=True,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. Commands in processes of their own still sync."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture
def small(tmp_path):
    return awkward_graph(tmp_path)


@pytest.fixture(scope="session")
def hubs(tmp_path_factory):
    """A stored graph, and the same for PyG."""
    return from_pyg(data := hub_graph(), tmp_path_factory.mktemp("hubs") / "store", parts=3), data


@pytest.fixture
def make_tasks(tmp_path):
    def make(buffers, threads=2):
        workers = Workers(Resources(buffers=buffers), threads, 0)
        return Tasks(workers, tmp_path, Progress("test"), Journal(tmp_path, tmp_path))

    return make


def pytest_collection_finish():
    """Collecting garbage would otherwise go through all of torch's and numba's objects, again and again."""
    gc.freeze()
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The same goes for what a test leaves for good, such as the libraries that it was the first to load."""
    result = yield
    gc.collect()
    gc.freeze()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (choice := choose_device(Resources())).gpu:
        pytest.skip(choice.reason)


@pytest.fixture
def simulated(monkeypatch):
    with SimulatedGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=["simulated", REAL])
def gpu(request):
    """Make `device: cuda` work. Returns the simulation, or None on a real GPU."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else None


@pytest.fixture(params=["cpu", "simulated", REAL])
def device(request, tmp_path):
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    resources = Resources(device="cpu" if request.param == "cpu" else "cuda")
    with Pool(budget := Budget(resources, 0)) as pool:
        yield open_device(pool, budget, resources, choose_device(resources).gpu, tmp_path)[0]


@pytest.fixture
def starved(monkeypatch):
    """Keep nothing and shrink the arena, so that small graphs take slabs, bands and overflows. Yields what was seen."""
    seen, settings = set(), {"arena": 0}
    lay_out, resident_parts = placement.Planner._lay_out, spills.Spilled.resident_parts
    settings["lay_out"], settings["fits"] = lay_out, spills.Spilled.fits

    def small_arena(planner, schedule, kept, constants, room):
        room = planner.blocking.least_arena + settings["arena"]
        return None if kept or constants else lay_out(planner, schedule, kept, constants, room)

    def watched(spilled):
        parts = 0
        for parts, part in enumerate(resident_parts(spilled), 1):  # noqa: B007
            yield part
        seen.add((spilled.packed, len(spilled.slabs) > 1, parts > len(spilled.slabs)))

    monkeypatch.setattr(placement.Planner, "_lay_out", small_arena)
    monkeypatch.setattr(spills.Spilled, "resident_parts", watched)
    monkeypatch.setattr("outcrop.pipeline.memory.transfers.LEAST_COPY_BEHIND", 0)
    monkeypatch.setattr(spills.Spilled, "fits", spills.Spilled.in_memory)  # so fused kernels go through the cache
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(hardware, name, replace(getattr(hardware, name), most_rows=64, most_chunk=1 << 17))
    return seen, settings
