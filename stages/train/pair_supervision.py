"""Learn from pairs of nodes: which are edges, or the labels that edges have."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.pairs import labelled_edges, stored_pairs
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.negatives import Negatives
from outcrop.stages.nn.links.objective import PairObjective
from outcrop.stages.nn.links.pair_scores import AmongCandidates, Area, PoolHits
from outcrop.stages.nn.objectives.link_metrics import AREA_METRICS, cutoff, is_by_source
from outcrop.stages.nn.objectives.metrics import Scorer
from outcrop.stages.nn.objectives.objective import Objective
from outcrop.stages.nn.objectives.targets import class_values, weights_from_counts
from outcrop.stages.nn.retrieval.ends import spill_ends
from outcrop.stages.nn.retrieval.metrics import RankingMetric
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.workload import Weights, Workload
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.scan.pair_sources import ListedPairs, PairSource
from outcrop.stages.runtime.session import Session
from outcrop.stages.train import Train
from outcrop.stages.train.supervision import RowScorer, Supervision


class PairSupervision(Supervision):
    objective: PairObjective
    noun = "edges"

    def __init__(self, stage: Train, context: Context) -> None:
        self._stage, self._context, self._graph = stage, context, context.inputs["input"]
        self.objective = stage.pair_objective(GraphFacts(**self._graph.facts))
        self.labels, self.labelled = self.objective.labels, None
        self._sources: dict[str, PairSource] = {}
        self.objective.check()
        having = " with a label" * bool(self.labels)
        if not self.objective.graph.train:
            raise InputError(f"there are no training edges{having}. Let `split_edges` hold out fewer.")
        if stage.patience and not self.objective.graph.val:
            raise InputError(
                f"`patience` stops by the validation score, and there are no validation edges{having}. Hold some out "
                "with `split_edges`, or remove `patience`."
            )

    def prepare(self, session: Session, model: Model, workload: Workload) -> None:
        session.reserve(self.objective.ranking_bytes)
        self._plan(session, workload, NodeInputs(labelled=False))

    def supply(self, run: Run) -> None:
        super().supply(run)
        run.pairs = self._sources

    def _scorer(self, split: str) -> RowScorer:
        raise NotImplementedError

    def score(self, split: str, weights: Weights) -> float | None:
        scorer = self._scorer(split)
        self._session.run(split, Run(weights, pairs=self._sources), {split: scorer.add})
        return self._score_of(scorer)


class LinkSupervision(PairSupervision):
    def gather(self) -> None:
        objective, tasks, sources = self.objective, self._context.tasks, self._sources
        lists = stored_pairs(tasks, self._graph)
        negatives, listed = Negatives(tasks, self._graph, objective.pairs, lists), 0
        self._negatives: dict[str, int] = {}  # that come before the held-out pairs of each split
        if isinstance(table := self._stage.negatives, int):
            sources["train"] = negatives.drawn(table)
        else:
            from outcrop.stages.io.ids.pair_tables import read_pairs

            ends = objective.decoder.node_types
            given = read_pairs(tasks, self._graph, table, "negatives", ends, objective.pairs.relations)
            sources["train"] = negatives.listed(given, str(table.path), grouped=objective.loss != "bce")
            listed = len(given) * (objective.loss == "bce")
        held_out = [each for each in ("val", "test") if each in lists]
        self._ranked, self._ranking = list(filter(objective.ranks_all, held_out)), None
        if self._ranked:
            self._ranking = RankingMetric.prepare(
                tasks, self._graph, objective.decoder, objective.metric, self._ranked, self._context.ranks
            )
        for split in (each for each in held_out if each not in self._ranked):
            own, each = objective.given_negatives(split), objective.pairs.candidates
            if own and each:
                sources[split] = ListedPairs(split, [self._graph.raw(f"candidates_{split}")], 1 + each)
            elif own or objective.metric in AREA_METRICS:
                pool = self._graph.raw(f"negatives_{split}") if own else negatives.non_edges(split)
                self._negatives[split], sources[split] = len(pool), ListedPairs(split, [pool, lists[split]])
            else:
                sources[split] = negatives.candidates(split, objective.candidates, is_by_source(objective.metric))
            if own:
                self._context.say(f"the {split} pairs are scored against the data set's own negatives")
        shapes = {split: each.shape for split, each in sources.items()}
        self.objective = replace(objective, shapes=shapes, listed_negatives=listed)

    def prepare(self, session: Session, model: Model, workload: Workload) -> None:
        super().prepare(session, model, workload)
        self._programs = {each.name: each for each in workload.choices[-1]}
        self._sizes = self.objective.ranking_memory(model.width, session.hardware).sizes(session.aside)

    def score(self, split: str, weights: Weights) -> float | None:
        if not (self._ranking and split in self._ranked):
            return super().score(split, weights)
        ends = spill_ends(self._session, self._programs[split], Run(weights), self._context.tasks.scratch)
        try:
            return self._ranking.score(split, self._session.device, self._sizes, ends, weights)
        finally:
            for each in ends:
                each.delete()

    def baselines(self) -> dict[str, float]:
        if not (ranking := self._ranking):
            return {}
        return {split: ranking.baseline(split, self._session.device, self._sizes) for split in self._ranked}

    def _scorer(self, split: str) -> RowScorer:
        if (metric := self.objective.metric) in AREA_METRICS:
            return Area(self._negatives[split], metric, self._context.tasks.scratch, self._session.aside.host)
        if split in self._negatives:
            return PoolHits(self._negatives[split], cutoff(metric))
        return AmongCandidates(self._sources[split].shape.group, metric)


class EdgeSupervision(PairSupervision):
    labels: Objective

    def __init__(self, stage: Train, context: Context) -> None:
        super().__init__(stage, context)
        self.labelled = labelled_edges(self._graph)
        numbered = self.labels.task == "regression" and self.labels.graph.labels == "classes"
        self._values = class_values(self.labelled, self.labels) if numbered else None

    def _targets(self, split: str) -> DiskArray:
        return self._graph.raw(f"edge_targets_{split}")

    def examples(self, count: int) -> np.ndarray:
        rows = (targets := self._targets("train")).read(0, min(count, len(targets)))
        return rows if self._values is None else self._values[rows.astype(np.int32)]

    def gather(self) -> None:
        tasks, labels, stage = self._context.tasks, self.labels, self._stage
        survey, size = partial(_survey, self._targets("train"), labels), 256 * labels.outputs
        differ, counts = tasks.run_one("counting labels", survey, fixed=size, useful=size * labels.graph.train)
        if not differ and (stage.epochs or not stage.init):
            raise InputError(
                f"all {labels.graph.train:,} training edge(s) have the same label, so there is nothing to learn. "
                "Check the column in `edges.label`; to predict which pairs are edges, use `task: link`."
            )
        self._balance = weights_from_counts(np.array(counts), labels) if labels.balanced else None
        for split in (each for each in SPLITS if getattr(labels.graph, each)):
            targets = self._targets(split)
            if self._values is not None:
                look_up = partial(_look_up, self._values, targets, tasks.scratch)
                targets = tasks.run_one(f"reading {split} labels", look_up, useful=16 * targets.nbytes)
            self._sources[split] = ListedPairs(split, [self._graph.raw(f"labelled_pairs_{split}")], targets=targets)

    def _scorer(self, split: str) -> RowScorer:
        return Scorer(self.labels, self._context.tasks.scratch, self._session.aside.host)


def _survey(targets: DiskArray, labels: Objective, room: int) -> tuple[bool, list[int]]:
    """Tell whether any two rows differ, and if the classes are to be weighed, count each."""
    first, differ, counts = targets.read(0, 1), False, np.zeros(labels.graph.classes, np.int64)
    for batch in targets.batches(max(1, room // (128 * max(labels.outputs, 1)))):
        differ |= bool((batch != first).any())
        if labels.balanced and labels.graph.labels == "classes":
            counts += np.bincount(batch[:, 0].astype(np.int32), minlength=len(counts))
        elif labels.balanced:
            counts += np.count_nonzero(labels.expand(torch.from_numpy(batch)).numpy(), axis=0)
        elif differ:
            break
    return differ, counts.tolist()


def _look_up(values: np.ndarray, classes: DiskArray, folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, np.float32, room // 4, (1,))
    for batch in classes.batches(room // 32):
        spool.append(values[batch.astype(np.int32)])
    return spool.close()
