"""What a run learns from and is scored on: here labelled nodes, and in `pair_supervision` pairs of nodes."""

from functools import partial
from typing import Protocol

import numpy as np
import torch

from outcrop.pipeline.stage import Context, Result
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.objective import PairObjective
from outcrop.stages.nn.objectives.metrics import Scorer
from outcrop.stages.nn.objectives.objective import TARGET_BYTES_PER_NODE, Objective
from outcrop.stages.nn.objectives.targets import balanced_weights, class_values, load_merged_nodes, spill_targets
from outcrop.stages.nn.programs import SCORED
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.merged_nodes import MergedNodes
from outcrop.stages.runtime.program.workload import Weights, Workload
from outcrop.stages.runtime.ranks.results import Receiver
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session
from outcrop.stages.train import Train
from outcrop.stages.train.label_checks import check_supervision, training_labels


class RowScorer(Protocol):
    def add(self, rows: np.ndarray, /) -> None: ...
    def score(self) -> float | None: ...


class Supervision:
    """Making one refuses what could not be learned from. Then come `gather` and `prepare`, once each."""

    objective: Objective | PairObjective
    labels: Objective | None  # that of its labels, if it has such
    labelled: Result | None  # and what has their `classes`
    noun: str  # what its splits are made of
    _context: Context
    _session: Session
    _balance: np.ndarray | None = None  # the weights of the classes
    _class_weights: torch.Tensor | None = None

    def examples(self, count: int) -> np.ndarray:
        """Return the targets of some of what a regression trains on."""
        raise NotImplementedError

    def gather(self) -> None:
        """Run the tasks that the programs' sizes depend on."""

    def prepare(self, session: Session, model: Model, workload: Workload) -> None:
        raise NotImplementedError

    def _plan(self, session: Session, workload: Workload, inputs: NodeInputs) -> None:
        session.prepare(workload, inputs)
        self._session = session
        if self._balance is not None:
            self._class_weights = session.device.place(torch.from_numpy(self._balance))

    def supply(self, run: Run) -> None:
        """Give a run of the training program what its loss reads."""
        run.class_weights = self._class_weights

    def score(self, split: str, weights: Weights) -> float | None:
        """Return NaN if an output is not finite, and None if the labels leave the metric undefined."""
        raise NotImplementedError

    def _score_of(self, scorer: RowScorer) -> float | None:
        """Give all ranks the score of rank 0, whose scorer alone was handed the rows."""
        ranks = self._context.ranks
        return ranks.of_leader(scorer.score() if ranks.leads else None)

    def baselines(self) -> dict[str, float]:
        """Return, by split, the score of recommending the most popular nodes, if the metric has such."""
        return {}


class NodeSupervision(Supervision):
    objective: Objective
    labelled: Result
    noun = "nodes"

    def __init__(self, stage: Train, context: Context) -> None:
        whole, self._context = context.inputs["input"], context
        self.objective = self.labels = stage.node_objective(GraphFacts(**whole.facts))
        self.labelled, self._merged = stage.target_nodes(whole), dict[str, MergedNodes]()
        self.objective.check()
        check_supervision(stage, self.labelled)
        if self.objective.task == "multilabel" and self.objective.graph.labels == "classes":
            context.say("no node has more than one label. Several in a cell are joined by ';'")

    def examples(self, count: int) -> np.ndarray:
        labels = next(filter(len, training_labels(self.labelled)))[:count]
        numbered = self.objective.graph.labels == "classes"
        return class_values(self.labelled, self.objective)[labels, None] if numbered else labels

    def prepare(self, session: Session, model: Model, workload: Workload) -> None:
        objective, source, tasks, graph = self.objective, self.labelled, self._context.tasks, self.objective.graph
        given, fixed = NodeInputs(labelled=True), graph.original_nodes * TARGET_BYTES_PER_NODE
        if objective.balanced:
            weigh = partial(balanced_weights, source, objective)
            self._balance = tasks.run_one("weighing classes", weigh, fixed=fixed, useful=0)
        if graph.members:
            session.reserve(objective.merged_bytes)
            load = partial(load_merged_nodes, source, objective, tasks.scratch)
            marks, self._merged = tasks.run_one("ordering labels", load, fixed=fixed, useful=0)
            given = NodeInputs(labelled=False, marks=marks)
        elif not (objective.fused_loss and objective.fused_score):
            given = NodeInputs(labelled=True, targets=spill_targets(tasks, source, objective))
        self._room = objective.scoring_room(self._context.budget.free)
        session.reserve(self._room + objective.ranking_bytes)
        self._plan(session, workload, given)

    def supply(self, run: Run) -> None:
        super().supply(run)
        run.merged = self._merged.get("train")

    def score(self, split: str, weights: Weights) -> float | None:
        objective, room = self.objective, self._room
        if objective.fused_score:
            return float(self._session.run(split, Run(weights)).total) / getattr(objective.graph, split)
        scorer = Scorer(objective, self._context.tasks.scratch, room * 3 // 4 if self._merged else room)
        receive: Receiver = scorer.add
        if own := self._merged.get(split):
            receive = own.receiver(lambda logits, span: scorer.add(np.hstack([logits, own.values[span]])), room // 16)
        self._session.run(split, Run(weights), {SCORED: receive})
        return self._score_of(scorer)
