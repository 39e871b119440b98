"""Which kernels a first run compiles, when, and in which process."""

import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
from llvmlite.binding import FunctionPassManager, ModulePassManager, ffi

from outcrop.pipeline.base.compile_cache import uncompiled
from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.execution import compile_ahead, scheduler
from outcrop.pipeline.memory import budget, system
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.plan.projection import project
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.stages.graph.jit import decorators, libraries
from outcrop.stages.kernels import usual

DEMO = Path(__file__).parents[1] / "recipes" / "demo.yaml"
SOURCE = """
from numba import int64
from outcrop.stages.graph.jit.decorators import kernel
STEP = 1
@kernel(int64)
def inner(x):
    return x + STEP
@kernel(
    int64,
)
def outer(x):
    return 2 * inner(x)
@kernel(int64)
def unused(x):
    return x
"""


@pytest.fixture(params=["beside the source", "named"])
def load(request, tmp_path, monkeypatch):
    """Return what imports a module of kernels afresh. Those of other modules are put aside meanwhile."""
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "few_kernels.py").write_text(SOURCE)
    named = str(tmp_path / "cache") * (request.param == "named")
    monkeypatch.setenv("NUMBA_CACHE_DIR", named)
    monkeypatch.setattr(numba.config, "CACHE_DIR", named)
    monkeypatch.syspath_prepend(tmp_path / "own")
    monkeypatch.setattr(libraries, "STAGES", tmp_path)
    monkeypatch.setattr(libraries, "_compiled", set())

    def again():
        uncompiled.clear()
        sys.modules.pop("few_kernels", None)
        return importlib.import_module("few_kernels")

    others = uncompiled.copy()
    yield again
    uncompiled.clear()
    uncompiled.update(others)


def names(kernels):
    return [each.rpartition(":")[2] for each in kernels]


def test_only_what_is_called_is_compiled_and_planning_knows_which(load):
    module = load()
    assert names(uncompiled.values()) == names(libraries.missing_kernels("own")) == ["inner", "outer", "unused"]
    module.STEP = 5
    assert module.outer(20) == 42
    with pytest.raises(TypeError, match="No matching definition"):
        module.outer((1, 2))
    assert load().outer(20) == 42
    assert names(uncompiled.values()) == names(libraries.missing_kernels("own")) == ["unused"]

    ample, tight = Resources(memory=system.resident() + 2 * GIB), Resources(memory=system.resident() + 200 * MIB)
    reserved = budget.measured_overhead(1, ample)
    assert uncompiled and "compiler" in libraries.kernel_libraries("own")
    assert budget.measured_overhead(1, tight) < reserved - budget.LIBRARY_BYTES["compiler"] // 2
    assert not uncompiled and "compiler" not in libraries.kernel_libraries("own")


@pytest.mark.parametrize("load", ["named"], indirect=True)
def test_a_compiler_that_is_killed_leaves_no_outdated_code(load, tmp_path, monkeypatch):
    assert load().inner(1) == 2
    os.utime(next(tmp_path.glob("cache/*/*.nbc")), (0, 0))
    (tmp_path / "own" / "few_kernels.py").write_text(SOURCE.replace("STEP = 1", "STEP = 10"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(numba.core.caching.IndexDataCacheFile, "_save_data", lambda *_: sys.exit())
        load().inner(1)
    assert load().inner(1) == 11


@pytest.mark.parametrize("load", ["named"], indirect=True)
def test_a_second_process_compiles_what_it_is_given(load):
    module, compiler = load(), compile_ahead.Compiler(["few_kernels:outer"])
    assert compiler.start()
    with system.PeakMemory() as memory:
        system.companions[0].wait(120)
    assert system.resident() + 50 * MIB < memory.peak < system.resident() + budget.COMPILING_PROCESS
    assert not compiler.start() and not system.companions
    assert module.outer(20) == 42 and names(uncompiled.values()) == ["inner", "unused"]  # `outer` came from the cache


@pytest.mark.parametrize("load", ["named"], indirect=True)
def test_it_stops_before_it_outgrows_its_share(load, monkeypatch):
    load()
    sizes = iter([0, budget.COMPILING_PROCESS - compile_ahead.ONE_KERNEL + 1])
    monkeypatch.setattr(compile_ahead, "system", SimpleNamespace(importing=system.importing, resident=sizes.__next__))
    monkeypatch.setattr(compile_ahead, "UNCOUNTED", ())
    compile_ahead.main(["few_kernels:inner", "few_kernels:unused"])
    assert names(uncompiled.values()) == ["outer", "unused"]


@pytest.mark.parametrize("load", ["named"], indirect=True)
def test_compiling_frees_its_passes_and_is_not_counted_twice(load, monkeypatch):
    monkeypatch.setattr(budget, "compiled", [])
    monkeypatch.setattr(decorators, "compiled", budget.compiled)
    monkeypatch.setattr(system, "resident", lambda: 0)
    module, before = load(), budget.measured_overhead(1)
    assert module.outer(20) == 42
    assert budget.measured_overhead(1) == before - 2 * budget.SPENT_PER_KERNEL
    assert ffi.ObjectRef._dispose not in (FunctionPassManager._dispose, ModulePassManager._dispose)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Planning finds no kernel compiled."""
    monkeypatch.setattr(libraries, "_cache_of", lambda _: tmp_path)
    monkeypatch.setattr(libraries, "_compiled", set())

    def plan(spare, *stages):
        resources = {"memory": system.resident() + spare, "buffers": "16MiB", "threads": 2, "device": "cpu"}
        overrides = {"resources": resources, "stages.graph.nodes": 1000, "stages.graph.edges": 1000}
        return make_plan(load_recipe(shutil.copy(DEMO, tmp_path), overrides), stages, ())

    return plan


def test_that_process_is_planned_only_where_there_is_room(cold):
    assert not project(cold(400 * MIB)).accompanied
    roomy = project(plan := cold(800 * MIB))
    assert roomy.accompanied == {"graph", "parts", "tiles", "model"}
    assert roomy.memory("graph") > system.resident() + budget.COMPILING_PROCESS
    assert roomy.peak_memory < plan.recipe.resources.memory


def test_what_is_compiled_ahead_exists_and_imports_no_large_library(cold):
    ahead = usual.session_kernels(Resources(device="cpu"), *usual.ATTENTION, *usual.PAIRS)
    assert set(names(ahead)) == {*usual.USUAL, *usual.ATTENTION, *usual.PAIRS}
    for folder in ("generate", "split_edges", "partition", "bcsr", "compress"):
        ahead += libraries.missing_kernels(folder)
    modules = {f"{each.partition(':')[0]}:" for each in ahead}
    subprocess.run([sys.executable, "-m", compile_ahead.__name__, *modules], check=True)


def test_a_recipe_near_its_least_memory_compiles_only_what_it_calls(cold, monkeypatch):
    asked, plan = [], cold(800 * MIB)
    monkeypatch.setattr(scheduler, "_take_generation", lambda *arguments: asked.append(arguments[-2]))
    projection = replace(project(plan), accompanied=frozenset())
    for spare in (2 * budget.ALL_KERNELS, budget.ALL_KERNELS // 2):
        needs = [budget.Need("scores", int(plan.recipe.resources.memory * budget.USABLE_SHARE) - spare, 0)]
        scheduler._take_beside(compile_ahead.Compiler([]), ["graph"], {}, plan, replace(projection, needs=needs))
    assert asked == [projection.estimates["graph"].buffers, 0]


def test_a_stage_that_needs_that_memory_after_all_gets_it(cold, monkeypatch):
    events, prepare = [], scheduler._prepare

    def short(*arguments):
        events.append(aside := arguments[-1])
        if aside:
            raise budget.ShortageError
        return prepare(*arguments)

    monkeypatch.setattr(scheduler, "_prepare", short)
    monkeypatch.setattr(compile_ahead.Compiler, "start", lambda _: True)
    monkeypatch.setattr(compile_ahead.Compiler, "stop", lambda _: events.append("stop"))
    plan = cold(800 * MIB, "graph")
    assert scheduler.carry_out(plan)["graph"]["status"] == "ran"
    assert events[:3] == [budget.COMPILING_PROCESS, "stop", 0]
