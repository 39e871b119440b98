"""Run one stage to a stored result, going on from what a stopped run left of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import BudgetError, ClusterError, InputError, StoreError
from outcrop.pipeline.base.files import checksum
from outcrop.pipeline.base.progress import WAITING, Progress
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.plan.steps import Plan, Step
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.draft import Draft
from outcrop.pipeline.stage.protocol import Outcome
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.store.keys import stamp
from outcrop.pipeline.store.locks import claimed, clear
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks.journal import Journal, code_version, package_of
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers


@dataclass(frozen=True)
class StageRunner:
    plan: Plan
    step: Step
    work: Callable[[Any, Context], Outcome]
    provenance: Provenance
    workers: Workers
    progress: Progress

    def build(self, folder: Path) -> tuple[Result, int]:
        """Build in a folder that the caller owns. Return the result, and the most buffers that were held."""
        plan, step, stopped = self.plan, self.step, False
        resumable = step.stage.spreads and not step.forced
        with claimed(plan.store.scratch_for(step.key, plan.recipe.resources.scratch), lasting=True) as scratch:
            try:
                if resumable and (resumed := self._resume(folder, scratch)):
                    return resumed
                clear(folder, scratch)
                return self._attempt(folder, scratch, self._journal(folder, scratch))
            except (KeyboardInterrupt, ClusterError):
                stopped = resumable
                raise
            finally:
                if not stopped:
                    clear(folder, scratch)

    def _journal(self, folder: Path, scratch: Path) -> Journal:
        if not self.step.stage.spreads:
            return Journal(folder, scratch)
        stamps = list(self.plan.fingerprints.files(self.step.stage).values())
        code = code_version(package_of(self.work.__module__))
        return Journal(folder, scratch, [code, str(scratch), stamps, self.provenance.record()])

    def _resume(self, folder: Path, scratch: Path) -> tuple[Result, int] | None:
        journal = self._journal(folder, scratch)
        if count := journal.recover():
            self.progress.say(f"going on from {count:,} finished task(s)")
            try:
                return self._attempt(folder, scratch, journal)
            except (StoreError, BudgetError, OSError) as error:
                self.progress.say(f"starting again, since going on failed ({error})")
        return None

    def _attempt(self, folder: Path, scratch: Path, journal: Journal) -> tuple[Result, int]:
        plan, step, progress, inputs = self.plan, self.step, self.progress, self.provenance.inputs
        waiting = partial(progress.say, WAITING)
        with Draft(plan.store, folder, step.identity, self.provenance, step.forced, journal, waiting) as draft:
            sources = [source for _, source in find_sources(step.stage)]
            manifests = (each.path / "zarr.json" for each in inputs.values())
            files = plan.fingerprints.files(step.stage) | {path: (stamp(path), checksum(path)) for path in manifests}
            tasks = Tasks(self.workers.seeing([folder, scratch], sources, files), scratch, progress, journal)
            context = Context(inputs, draft, plan.recipe.resources, tasks.budget, tasks, progress, plan.fingerprints)
            outcome = self.work(step.stage, context)
            tasks.wait()
            if not isinstance(outcome, Outcome):
                raise InputError(f"{step.use.name} returned a {type(outcome).__name__}. Return an Outcome from `run`.")
            plan.fingerprints.check_unchanged(step.stage)
            origin = {"recipe": plan.recipe.document.path.name, "stage": step.name}
            return draft.commit(sorted(step.stage.gives), origin, outcome), tasks.budget.peak
