"""Carry out a plan, one stage at a time."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError, OutcropError, writing_to
from outcrop.pipeline.exporting import export
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget, measured_overhead
from outcrop.pipeline.planning import Plan, Step, make_plan
from outcrop.pipeline.progress import Progress
from outcrop.pipeline.recipe import load_recipe
from outcrop.pipeline.sizes import format_bytes
from outcrop.pipeline.sources import find_sources
from outcrop.pipeline.stage import Outcome
from outcrop.pipeline.store.locks import sweep
from outcrop.pipeline.store.result import Result

WAITING = "waiting for another run, which is doing the same work"


def run(
    recipe: str | os.PathLike[str],
    stages: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    force: Collection[str] = (),
) -> dict[str, dict[str, Any]]:
    """Run the named stages of a recipe and what they need; all by default.

    Return, for each stage by name, what `outcrop run --json` prints of it.
    """
    plan = make_plan(load_recipe(Path(recipe), overrides or {}), stages, force)
    with system.importing():
        plan.project()
    with writing_to(plan.store.path):
        plan.store.create()
    results: dict[str, Result] = {}
    reports = {}
    with plan.store.in_use():
        plan.fingerprints.save()
        for parent in filter(
            None, [plan.store.path / "unfinished", plan.store.path / "scratch", plan.recipe.resources.scratch]
        ):
            sweep(parent)
        for name, step in plan.steps.items():
            inputs = {key: results[other] for key, other in step.stage.references().items()}
            try:
                with writing_to(plan.store.path):
                    results[name], reports[name] = _take(step, inputs, plan)
            except OutcropError as error:
                raise type(error)(f"stage {name}: {error}") from error
    return reports


def _take(step: Step, inputs: dict[str, Result], plan: Plan) -> tuple[Result, dict[str, Any]]:
    progress, start = Progress(step.name), time.perf_counter()

    def find() -> Result | None:
        """An earlier stage of this run, or another run, may have made the result since it was planned."""
        return plan.recipe.opened.get(step.name) or (None if step.forced else plan.store.find(step.key))

    with system.PeakMemory() as memory, ExitStack() as stack:
        if not (stored := find()):
            folder = stack.enter_context(plan.store.work_on(step.key, partial(progress.say, WAITING)))
            stored = find()
        if stored:
            result, peak_buffers = stored, 0
        else:
            progress.say(f"running {step.use.name} ({step.reason})")
            with step.use.importable():
                result, peak_buffers = _run_stage(step, inputs, plan, folder, progress)
        plan.store.name(step.name, result)
        exported = export(step.stage, result, plan.store, again=stored is None)
    seconds = time.perf_counter() - start
    done = "reused" if stored else f"done in {seconds:.1f}s, peak memory {format_bytes(memory.peak)}"
    progress.say("; ".join(filter(None, [done, _headline(result.metrics)])))
    for path in filter(None, [*(result.path / name for name in result.user_files), step.stage.target()]):
        progress.say(f"{'kept' if stored and path != exported else 'wrote'} {os.path.relpath(path)}")
    return result, {
        "status": "reused" if stored else "ran",
        "path": str(result.path),
        "seconds": seconds,
        "peak_memory_bytes": memory.peak,
        "peak_buffer_bytes": peak_buffers,
        "metrics": result.metrics,
    }


def _run_stage(
    step: Step, inputs: dict[str, Result], plan: Plan, folder: Path, progress: Progress
) -> tuple[Result, int]:
    with system.importing():
        # These import numpy, Zarr and Dask, which a run with nothing to do must not wait for.
        from outcrop.pipeline.store.draft import Draft
        from outcrop.pipeline.tasks import Tasks

        work = step.stage.load()
    resources = plan.recipe.resources
    system.release_freed_memory()
    with (
        plan.store.new_scratch(resources.scratch) as scratch,
        Draft(plan.store, folder, step.identity, step.forced, partial(progress.say, WAITING)) as draft,
    ):
        if step.stage.spreads and resources.has_cluster():
            from outcrop.pipeline.cluster import ClusterTasks, connected

            client = draft.enter_context(connected(resources.cluster))
            seen = [draft.path, scratch, *(each.path for each in inputs.values())]
            seen += [source.files()[0] for _, source in find_sources(step.stage)]
            tasks: Tasks = ClusterTasks.start(client, work, seen, resources, scratch, progress)
        else:
            threads = resources.thread_count()
            tasks = Tasks(Budget(resources, measured_overhead(threads)), threads, scratch, progress)
        budget = tasks.budget
        outcome = work(step.stage, Context(inputs, draft, resources, budget, tasks, progress, plan.fingerprints))
        if not isinstance(outcome, Outcome):
            raise InputError(f"{step.use.name} returned a {type(outcome).__name__}. Return an Outcome from `run`.")
        plan.fingerprints.check_unchanged(step.stage)
        origin = {"recipe": plan.recipe.document.path.name, "stage": step.name}
        return draft.commit(sorted(step.stage.gives), origin, outcome), budget.peak


def _headline(metrics: dict[str, Any]) -> str:
    """Word the metrics that are single numbers, other than counts of no bytes."""
    words = []
    for name, value in metrics.items():
        if isinstance(value, int | float) and (value or "bytes" not in name):
            plain = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
            words.append(f"{name} {format_bytes(value) if 'bytes' in name else plain}")
    return ", ".join(words)
