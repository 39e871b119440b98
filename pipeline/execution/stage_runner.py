"""Run one stage to a stored result, going on from what a stopped run left of it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from outcrop.pipeline.base.errors import BudgetError, ClusterError, StoreError
from outcrop.pipeline.base.progress import WAITING, Progress
from outcrop.pipeline.base.sources import Source, find_sources
from outcrop.pipeline.plan.steps import Plan, Step
from outcrop.pipeline.stage.assignment import Assignment, Work
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.store.locks import claimed, clear
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks.journal import Journal, code_version, package_of
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers

if TYPE_CHECKING:
    from outcrop.pipeline.launch.launcher import Launcher


class Built(NamedTuple):
    result: Result
    peak_buffers: int
    peak_memory: int = 0  # with that of other processes


def _assignment(plan: Plan, step: Step, provenance: Provenance) -> Assignment:
    path, sources = plan.recipe.document.path, [each for _, each in find_sources(plan.recipe.stages[step.name])]
    sources += [Source.model_construct(path=file) for file in step.use.modules.values()]
    files = plan.fingerprints.names(sources, path.absolute().parent)
    origin = {"recipe": path.name, "stage": step.name} | ({"files": files} if files else {})
    return Assignment(
        plan.store, step.key, step.identity, step.forced, origin, plan.fingerprints, provenance, step.stage
    )


@dataclass(frozen=True)
class RankedRunner:
    """This process only supervises. A stage on ranks keeps no journal."""

    plan: Plan
    step: Step
    provenance: Provenance
    launcher: "Launcher"
    progress: Progress

    def build(self, folder: Path) -> Built:
        clear(folder)
        peaks = self.launcher.build(_assignment(self.plan, self.step, self.provenance), folder, self.progress)
        return Built(Result(self.plan.store.folder(self.step.key)), peaks.buffers, peaks.memory)

    def alone(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class StageRunner:
    plan: Plan
    step: Step
    work: Work
    provenance: Provenance
    workers: Workers
    progress: Progress

    def alone(self) -> AbstractContextManager[None]:
        return self.workers.alone()

    def build(self, folder: Path) -> Built:
        """Build in a folder that the caller owns."""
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

    def _resume(self, folder: Path, scratch: Path) -> Built | None:
        journal = self._journal(folder, scratch)
        if count := journal.recover():
            self.progress.say(f"going on from {count:,} finished task(s)")
            try:
                return self._attempt(folder, scratch, journal)
            except (StoreError, BudgetError, OSError) as error:
                self.progress.say(f"starting again, since going on failed ({error})")
        return None

    def _attempt(self, folder: Path, scratch: Path, journal: Journal) -> Built:
        plan, step, progress = self.plan, self.step, self.progress
        assignment = _assignment(plan, step, self.provenance)
        with assignment.draft(folder, journal, partial(progress.say, WAITING)) as draft:
            sources = [source for _, source in find_sources(step.stage)]
            files = assignment.files()
            tasks = Tasks(self.workers.seeing([folder, scratch], sources, files), scratch, progress, journal)
            outcome = assignment.carry_out(self.work, draft, plan.recipe.resources, tasks, progress)
            assignment.check_unchanged()
            return Built(assignment.commit(draft, outcome), tasks.budget.peak)
