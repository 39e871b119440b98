"""Keep a runtime session planned for the jobs that a user's loop has asked for. A new kind of job plans it again."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import numpy as np

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import LEAST_ROOM, Budget, measured_overhead
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import Resources, Result
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.loop.jobs import Exchange, Job, PairJob
from outcrop.stages.loop.lockstep import Lockstep
from outcrop.stages.loop.node_sets import MOST_SETS
from outcrop.stages.nn.core.model import lower, may_recompute, setup_programs, workload_of
from outcrop.stages.nn.objectives.targets import spill_targets
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session

BYTES_PER_NODE = 8  # to read the labels and the split

Found = TypeVar("Found")


class Planned(ExitStack):
    """All of its methods are called on one thread."""

    def __init__(
        self,
        graph: Result,
        target: int,
        resources: Resources,
        scratch: Path,
        say: Callable[[str], None],
        lockstep: Lockstep,
    ) -> None:
        super().__init__()
        self._graph, self._facts, self._resources = graph, GraphFacts(**graph.facts), resources
        self._nodes, self._scratch, self._say = node_types(graph)[target], scratch, say
        self.lockstep = lockstep
        self._recent: list[Job] = []
        self._calls = 0  # of `with_tasks`
        self._targets: DiskArray | None = None
        self.names: dict[Job, str] = {}  # of the programs that are planned
        self.exchange, self.peak_buffer_bytes = Exchange(), 0
        self.paused: Generator[None] | None = None  # a run that waits for the gradient of its results

    def interrupt(self) -> None:
        if self.paused:
            self.paused.close()
        self.paused = None

    def give_up(self, error: BaseException) -> None:
        """Forget all jobs. The runtime is told of the error, so that it waits for no other rank."""
        self._recent = []
        self.__exit__(type(error), error, error.__traceback__)

    def ready(self, job: Job) -> Session:
        """Return a session that can run the job now."""
        self.interrupt()
        shapes = job.shapes
        fitting = [
            each
            for each in self._recent
            if all(shapes.get(name, shape) == shape for name, shape in each.shapes.items())
        ]
        self._recent = [*(each for each in fitting if each != job), job][-MOST_SETS:]
        if job not in self.names:
            try:
                self._plan(self._recent)
            except BaseException as error:
                self.give_up(error)
                raise
        return self.session

    def order(self, job: Job) -> np.ndarray:
        """Return the caller's place for each row of a job's results."""
        if job not in self._orders:
            rows = np.concatenate(list(self.session.result_rows(self.names[job])))
            self._orders[job] = rows if job.nodes.rows is None else np.searchsorted(job.nodes.rows, rows)
        return self._orders[job]

    def with_tasks(self, call: Callable[[Tasks], Found]) -> Found:
        """The tasks have the whole budget, so what was planned is given up."""
        self.close()
        self._calls += 1
        threads = self._resources.thread_count()
        with Workers(self._resources, threads, measured_overhead(threads, self._resources)) as workers:
            tasks = Tasks(
                workers, self._scratch, Progress("session", bars=False), Journal(self._scratch, self._scratch)
            )
            with tasks.scope(f"call {self._calls}"):
                return call(tasks)

    def _inputs(self, jobs: list[Job]) -> NodeInputs:
        sets = {job.target: job.nodes.rows for job in jobs if job.target}
        bits, marks = {name: 1 << at for at, name in enumerate(sets)}, np.zeros(self._nodes.facts["nodes"], np.uint8)
        for name, rows in sets.items():
            marks[rows] |= bits[name]
        if (objective := next((job.objective for job in jobs if job.objective), None)) and not self._targets:
            self._targets = self.with_tasks(lambda tasks: spill_targets(tasks, self._nodes, objective))
        self.callback((spilled := spill(self._scratch, marks, LEAST_ROOM)).delete)
        return NodeInputs(False, self._targets if objective else None, spilled, bits=bits)

    def _forget(self) -> None:
        self.interrupt()
        self.names, self._orders = {}, dict[Job, np.ndarray]()
        vars(self).pop("session", None)

    def _plan(self, jobs: list[Job]) -> None:
        self.close()
        self._forget()
        jobs, inputs = sorted(jobs, key=lambda job: not job.differentiated), self._inputs(jobs)
        flows = lower(
            [job.variant.ways[: 1 + job.differentiated] for job in jobs], feature_source(self._facts), repeated=True
        )
        names, setup = {job: f"job {at}" for at, job in enumerate(jobs)}, setup_programs(flows)
        pairs, ways = list(zip(jobs, flows, strict=True)), (False, True)[: 1 + may_recompute(flows)]
        choices = [
            [*setup, *(job.program(names[job], flow, self.exchange, way) for job, flow in pairs)] for way in ways
        ]
        shapes = {name: shape for job in jobs for name, shape in job.shapes.items()}
        constants = {name: tensor for job in jobs for name, tensor in job.variant.constants.items()}
        system.release_freed_memory()
        budget = Budget(self._resources, measured_overhead(self._resources.thread_count(), self._resources))
        self.session = session = self.enter_context(
            Session(self._graph, self._resources, budget, self._scratch, self._say, self.lockstep.ranks)
        )
        self.callback(self._forget)
        results = sum(job.host_bytes for job in jobs)
        paired = any(isinstance(job, PairJob) for job in jobs)
        advice = "Score fewer pairs in a call" if paired else "Ask for fewer nodes, or use `mean_loss`"
        budget.require(results, f" Results take that, with their gradients. {advice}.")
        session.reserve(results + self._nodes.facts["nodes"] * BYTES_PER_NODE)
        session.prepare(workload_of(flows, choices, shapes, constants), inputs)
        for program in setup:
            session.run(program.name, Run({}))
        self.names = names
        self.peak_buffer_bytes = max(self.peak_buffer_bytes, budget.peak)
