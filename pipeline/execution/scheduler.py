"""Carry out a plan, a generation at a time: a set of independent stages that run side by side."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from outcrop.pipeline.base.errors import StoreError, placed, writing_to
from outcrop.pipeline.base.progress import WAITING, Progress
from outcrop.pipeline.base.sizes import format_bytes, format_figures
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.execution.compile_ahead import Compiler
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import (
    ALL_KERNELS,
    COMPILING_PROCESS,
    PLENTY,
    ShortageError,
    measured_overhead,
    shortfalls,
)
from outcrop.pipeline.plan.downloads import Downloads, due_inputs
from outcrop.pipeline.plan.projection import Projection, project, refusal
from outcrop.pipeline.plan.rank_memory import has_ranks
from outcrop.pipeline.plan.steps import Plan, Step, make_plan
from outcrop.pipeline.recipe.exports import check_targets, export
from outcrop.pipeline.recipe.python_objects import PythonObjects
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.stage.user_imports import keeping_aside
from outcrop.pipeline.store import claims
from outcrop.pipeline.store.locks import clear
from outcrop.pipeline.store.result import Result

if TYPE_CHECKING:
    from outcrop.pipeline.execution.stage_runner import RankedRunner, StageRunner

Taken = tuple[Result, dict[str, Any]]  # a stage's result, and its report


def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    stages: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    force: Collection[str] = (),
) -> dict[str, dict[str, Any]]:
    """Run the named stages of a recipe and what they need; all by default.

    The recipe is a file's path, or a dict. A dict and `overrides` may hold tables, arrays, classes and functions.
    Return, for each stage by name, what `outcrop run --json` prints of it.
    """
    with PythonObjects() as objects:
        loaded = load_recipe(recipe, overrides or {}, objects=objects)
        objects.write(
            loaded.store, [loaded.stages[name] for name in loaded.select([*stages, *force] if stages else [])]
        )
        return carry_out(make_plan(loaded, stages, force))


@keeping_aside()
def carry_out(plan: Plan) -> dict[str, dict[str, Any]]:
    taken: dict[str, Taken] = {}
    with ExitStack() as stack:
        # A projection reads the files. Where all are local, a refusal leaves no store behind.
        if remote := due_inputs(plan) or plan.recipe.remote.keys() & plan.steps.keys():
            check_targets(plan.recipe, plan.steps, plan.store)
            stack.enter_context(_using_store(plan))
        downloads = stack.enter_context(Downloads(plan))
        plan = downloads.fetch()
        with system.importing():
            projection = project(plan)
        if not remote:
            stack.enter_context(_using_store(plan))
        stack.callback((compiler := Compiler(projection.ahead)).stop)
        for generation in projection.generations:
            try:
                taken |= _take_beside(compiler, generation, taken, plan, projection)
            except ShortageError as shortage:
                made = {name: result for name, (result, _) in taken.items()}
                raise refusal(plan, projection.footprint, made, generation, shortage) or shortage from None
            downloads.release(*generation)
    return {name: taken[name][1] for name in plan.steps}


@contextmanager
def _using_store(plan: Plan) -> Iterator[None]:
    with writing_to(plan.store.path):
        plan.store.create()
    with plan.store.in_use():
        plan.fingerprints.save()
        _remove_abandoned(plan)
        yield


def _remove_abandoned(plan: Plan) -> None:
    """Remove what dead runs left, unless this run or another recipe can go on from it."""
    keys = {name: None if step.result or step.forced else step.key for name, step in plan.steps.items()}
    due, stages = due_inputs(plan), ((name, step.stage) for name, step in plan.steps.items())
    for place in ((name, *place) for name, stage in stages for place, source in find_sources(stage) if source.url):
        keys[".".join(place)] = due[place].key if place in due else None
    with suppress(OSError):  # on a full disk, the removal may be what makes room
        claims.claim(plan.store, plan.recipe.document.path, [claims.BEGUN], keys)
    wanted = {*filter(None, keys.values()), *claims.begun(plan.store)}
    plan.store.remove_abandoned(plan.recipe.resources.scratch, wanted)


@contextmanager
def _in_stage(step: Step, plan: Plan) -> Iterator[None]:
    with placed(f"stage {step.name}"), writing_to(plan.store.path):
        yield


def _provenance(step: Step, plan: Plan, taken: dict[str, Taken]) -> Provenance:
    inputs = {key: taken[name][0] for key, name in step.stage.references().items()}
    return Provenance(step.use, plan.recipe.stages[step.name], inputs)


def _find(step: Step, plan: Plan, provenance: Provenance) -> Result | None:
    """Since the plan was made, this run or another may have made the result, or replaced one of its inputs."""
    if opened := plan.recipe.opened.get(step.name):
        return opened
    stored = None if step.forced else plan.store.find(step.key)
    return stored if stored and not provenance.objection(stored) else None


def _take_beside(
    compiler: Compiler, generation: list[str], taken: dict[str, Taken], plan: Plan, projection: Projection
) -> dict[str, Taken]:
    """Take a generation, with the compiling process beside it if the projection has room for that."""
    wanted = sum(projection.estimates[name].buffers for name in generation if name in projection.estimates) or PLENTY
    if projection.needs and shortfalls(plan.recipe.resources, projection.needs, ALL_KERNELS):
        wanted = 0  # some stage could not bear more kernels than are called
    take = partial(_take_generation, [plan.steps[name] for name in generation], taken, plan, wanted)
    if generation[0] in projection.accompanied and compiler.start():
        with suppress(ShortageError):  # the estimate was a guess, and the stage may fit alone
            return take(COMPILING_PROCESS)
    compiler.stop()
    return take(0)


def _take_generation(
    steps: list[Step], taken: dict[str, Taken], plan: Plan, wanted: int, aside: int
) -> dict[str, Taken]:
    """`wanted` is as in `measured_overhead`, or 0 to compile nothing early. Another process takes `aside` bytes."""
    start, reused = time.perf_counter(), dict[str, Taken]()
    for step in steps:
        with _in_stage(step, plan):
            stored = _find(step, plan, _provenance(step, plan, taken))
        if stored:
            reused[step.name] = _take(plan, start, 0, step, stored)
    if not (steps := [step for step in steps if step.name not in reused]):
        return reused
    with ExitStack() as stack:
        with _in_stage(steps[0], plan), system.PeakMemory() as loading:
            progresses = _announce(stack, steps, plan)
            ranked = _prepare_ranks(stack, steps[0], taken, plan, progresses[0])
            runners = [] if ranked else _prepare(stack, steps, taken, plan, progresses, wanted, aside)
        take = partial(_take, plan, start, loading.peak)
        if len(steps) == 1:
            return reused | {steps[0].name: take(steps[0], ranked or runners[0])}
        pool = stack.enter_context(Threads(len(steps), "stage"))
        # As if they ran in order: a failure lets the stages before it finish, and stops the others.
        stack.callback(runners[0].workers.stopping.set)
        futures = {each.step.name: pool.submit(take, each.step, each) for each in runners}
        return reused | {name: future.result() for name, future in futures.items()}


def _announce(stack: ExitStack, steps: list[Step], plan: Plan) -> list[Progress]:
    several = len(steps) > 1
    progresses = [Progress(plan.recipe.title(step.name), bars=not several) for step in steps]
    for step, progress in zip(steps, progresses, strict=True):
        if any(source.url for _, source in find_sources(step.stage)):  # it was to be reused, so it has no copies
            raise StoreError("another run has replaced a result that it was built on. Run again.")
        reason = "its input came out differently" if step.doubted not in ((), (step.name,)) else step.reason
        progress.say(f"running {step.use.name} ({reason}){', beside others' * several}")
        stack.enter_context(step.use.importable())
    return progresses


def _prepare_ranks(
    stack: ExitStack, step: Step, taken: dict[str, Taken], plan: Plan, progress: Progress
) -> RankedRunner | None:
    """A stage that has ranks runs alone, and only they load its work."""
    resources = plan.recipe.resources
    if not has_ranks(step.stage, resources):
        return None
    from outcrop.pipeline.execution.stage_runner import RankedRunner
    from outcrop.pipeline.launch.launcher import Launcher

    launcher = Launcher(resources)
    if resources.has_cluster():
        from outcrop.pipeline.launch.cluster_launcher import ClusterLauncher
        from outcrop.pipeline.tasks.cluster import connected

        launcher = ClusterLauncher(resources, stack.enter_context(connected(resources.cluster)))
    return RankedRunner(plan, step, _provenance(step, plan, taken), launcher, progress)


def _prepare(
    stack: ExitStack,
    steps: list[Step],
    taken: dict[str, Taken],
    plan: Plan,
    progresses: list[Progress],
    wanted: int,
    aside: int,
) -> list[StageRunner]:
    """Load the stages, and then see what that leaves of the budget."""
    resources, several = plan.recipe.resources, len(steps) > 1
    with system.importing():
        # These import numpy, Zarr and Dask, which a run with nothing to do must not wait for.
        from outcrop.pipeline.execution.stage_runner import StageRunner
        from outcrop.pipeline.tasks.workers import Workers

        works = [step.stage.load() for step in steps]
    system.release_freed_memory()
    if steps[0].stage.spreads and resources.has_cluster():
        from outcrop.pipeline.tasks.cluster import Cluster, connected

        client = stack.enter_context(connected(resources.cluster))
        workers: Workers = Cluster(client, [work.__module__ for work in works], resources)
        progresses[0].say(str(workers))
    else:
        threads = resources.thread_count()
        overhead = measured_overhead(threads, resources if wanted else None, wanted)
        workers = Workers(resources, threads, overhead + aside, several)
    stack.enter_context(workers)
    return [
        StageRunner(plan, step, work, _provenance(step, plan, taken), workers, progress)
        for step, work, progress in zip(steps, works, progresses, strict=True)
    ]


def _take(
    plan: Plan, start: float, loading_peak: int, step: Step, source: Result | StageRunner | RankedRunner
) -> Taken:
    """Reuse or build a stage's result, record it in the store, write its `to`, and tell the user."""
    recipe, peak_buffers, peak = plan.recipe, 0, 0
    progress, target = Progress(recipe.title(step.name)), recipe.target(step.name)
    with _in_stage(step, plan), system.PeakMemory() as memory:
        if isinstance(source, Result):
            result, stored = source, True
        else:
            with plan.store.work_on(step.key, partial(progress.say, WAITING), lasting=True) as folder:
                if found := _find(step, plan, source.provenance):
                    clear(folder)
                (result, peak_buffers, peak), stored = (found, 0, 0) if found else source.build(folder), bool(found)
        claims.claim(plan.store, recipe.document.path, recipe.labels, {step.name: result.key})
        plan.store.name(step.name, result)
        with nullcontext() if isinstance(source, Result) or not target else source.alone():
            exported = export(recipe, step.name, result, plan.store, again=not stored)
        if stored:
            step.stage.when_reused(result, progress.title)
    seconds, peak = time.perf_counter() - start, max(peak, loading_peak, memory.peak)
    cost = {"seconds": seconds, "peak_memory_bytes": peak, "peak_buffer_bytes": peak_buffers}
    if not stored:
        with _in_stage(step, plan):
            plan.store.update_index("costs", {result.key: cost | {"memory": recipe.resources.memory_limit()}})
    done = "reused" if stored else f"done in {seconds:.1f}s, peak memory {format_bytes(peak)}"
    figures = format_figures(step.stage.headline(result.metrics) or result.metrics)
    progress.say("; ".join(filter(None, [done, figures])))
    for path in filter(None, [*(result.path / name for name in result.user_files), target]):
        shown = path if isinstance(path, Url) else os.path.relpath(path)
        progress.say(f"{'kept' if stored and path != exported else 'wrote'} {shown}")
    status = "reused" if stored else "ran"
    return result, {"status": status, "path": str(result.path), **cost, "metrics": result.metrics}
