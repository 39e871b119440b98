"""The `train` stage: exact full-graph training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate, Facts, Finding, Stage
from outcrop.pipeline.stage.report_content import Entry, Section
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.graph.node_types import node_types, target_type
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.kernels.usual import ATTENTION, PAIRS, session_kernels
from outcrop.stages.nn import revisions
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.losses import LinkLossName
from outcrop.stages.nn.links.objective import PairObjective
from outcrop.stages.nn.models import estimate_if_it_fits, make_model
from outcrop.stages.nn.name_matches import match_features, match_labels
from outcrop.stages.nn.objectives.link_metrics import DEFAULT_LINK_METRIC
from outcrop.stages.nn.objectives.objective import DEFAULT_METRICS, Metric, Objective
from outcrop.stages.nn.programs import scoring_program, training_program
from outcrop.stages.runtime.planner.estimate import estimate_session, session_libraries
from outcrop.stages.runtime.program.tables import plan_updates, spool_bytes
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.stored_counts import known_from
from outcrop.stages.train import report
from outcrop.stages.train.train_keys import Trained, TrainKeys

if TYPE_CHECKING:
    from outcrop.stages.nn.objectives.user_loss import UserLoss

STORED_COPIES = 5  # of the weights: those that are kept, and the state to go on from


class Train(TrainKeys, Stage):
    version = 3
    revision = 1
    takes: ClassVar = {"input": "tiles", "init": "model"}
    gives = frozenset({"model"})
    ranked = True
    unkeyed = frozenset({"tensorboard"})

    def references(self) -> dict[str, str]:
        return {"input": self.input} | ({"init": self.init.stage} if isinstance(self.init, Trained) else {})

    def target_nodes(self, graph: Result) -> Result:
        return node_types(graph)[target_type(GraphFacts(**graph.facts), self.node_type)]

    def _on_labels(self, graph: GraphFacts) -> Objective:
        assert self.task != "link"
        if graph.labels == "one-hot":
            graph = replace(graph, labels="classes" if self.task in ("multiclass", "binary") else "lists")
        metric = cast(Metric, self.metric or DEFAULT_METRICS[self.task])
        return Objective(self.task, metric, bool(self.class_weight), graph, self.loss is not None)

    def node_objective(self, graph: GraphFacts) -> Objective:
        return self._on_labels(graph.types[target_type(graph, self.node_type)])

    def pair_objective(self, graph: GraphFacts) -> PairObjective:
        if self.task == "link":
            return PairObjective(
                graph,
                pair_facts(graph),
                self.decoder or "dot",
                self.metric or DEFAULT_LINK_METRIC,
                loss=cast(LinkLossName, self.loss or "bce"),
                negatives=self.negatives if isinstance(self.negatives, int) else 0,
                candidates=self.candidates or 0,
            )
        if not (graph.pairs and graph.pairs.labelled):
            raise InputError(
                "`level: edge` needs edges with labels, of which some are held out. Name the column in ingest's "
                "`edges.label`, and put `split_edges` before `partition`."
            )
        labels = self._on_labels(graph.pairs.labelled)
        return PairObjective(graph, graph.pairs, self.decoder or "mlp", labels.metric, labels)

    def objective(self, graph: GraphFacts) -> Objective | PairObjective:
        return self.pair_objective(graph) if self.scores_pairs else self.node_objective(graph)

    def build(self, graph: GraphFacts) -> Model:
        objective = self.objective(graph)
        build = partial(make_model, self.model, graph, objective.outputs, self.seed, True)
        if isinstance(objective, PairObjective):
            return build(decoder=objective.decoder)
        return build(task=objective.task, own_loss=bool(self.loss), target=target_type(graph, self.node_type))

    def libraries(self, resources: Resources) -> set[str]:
        wanted: dict[str, object] = {"torch_geometric": self.model.path, "tensorboard": self.tensorboard}
        wanted["pyarrow"] = isinstance(self.negatives, PairFile)
        ranking = kernel_libraries("nn/retrieval") if self.scores_pairs else set()
        return session_libraries(resources) | ranking | {name for name in wanted if wanted[name]}

    def kernels(self, resources: Resources) -> list[str]:
        return session_kernels(resources, *ATTENTION * (self.model.name == "gat"), *PAIRS * self.scores_pairs)

    @property
    def _moments(self) -> int:
        return 0 if self.optimizer == "sgd" else 2

    def _keeps_best(self, objective: Objective | PairObjective) -> bool:
        return bool(objective.graph.val and self.eval_every)

    def workload(
        self, model: Model, objective: Objective | PairObjective, user_loss: "UserLoss | None" = None
    ) -> Workload:
        runs = {"val": self.epochs // self.eval_every if self.eval_every else 1, "test": 1}
        if isinstance(objective, PairObjective):
            training, scoring = partial(objective.training_program, model), partial(objective.scoring_program, model)
        else:
            training, scoring = partial(training_program, model, objective), partial(scoring_program, model, objective)
        programs = [*model.setup(), *(scoring(split, runs[split]) for split in runs if getattr(objective.graph, split))]
        ways = (False, True) if model.may_recompute else (False,)
        trainings = [training(self.epochs, recompute, user_loss) for recompute in ways]
        for program in trainings:
            plan_updates(program, self._moments, bool(self.clip_grad_norm), self._keeps_best(objective))
        if self.precision == "bfloat16":
            for program in (*trainings, *programs):
                program.halve()
        workload = model.workload(*([each, *programs] for each in trainings))
        if isinstance(objective, PairObjective):
            return replace(workload, aside=partial(objective.scoring_rooms, model.width))
        return workload

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        return self.estimate_from({}, inputs, buffers, resources)

    def estimate_from(
        self, stored: Mapping[str, Result], inputs: Mapping[str, Facts], buffers: int, resources: Resources
    ) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        estimate = partial(self._estimate, graph, stored.get("input"), buffers, resources)
        return estimate_if_it_fits(estimate, self.model, graph)

    def _estimate(self, graph: GraphFacts, stored: Result | None, buffers: int, resources: Resources) -> Estimate:
        objective, model = self.objective(graph), self.build(graph)
        workload = self.workload(model, objective)
        spool = spool_bytes(model.table_bytes)
        held = spool + objective.ranking_bytes
        if isinstance(objective, Objective):
            held += objective.merged_bytes + objective.scoring_room(buffers)
        known = replace(known_from(stored, graph, not self.scores_pairs), reserved=held * bool(stored))
        estimate = estimate_session(workload, graph, buffers, resources, resources.trainers, known)
        scratch = max(estimate.scratch_bytes, 2 * model.table_bytes) + model.table_bytes  # to reorder them
        reordering = (each.reordering_bytes + LEAST_ROOM for each in model.tables.values() if not graph.guessed)
        saved = (1 + self._moments + self._keeps_best(objective)) * model.table_bytes
        estimate = replace(
            estimate,
            facts=model.facts() | {"task": self.task},
            least_buffers=max([estimate.least_buffers, *reordering]) + spool,
            buffers=min(buffers, estimate.buffers + spool) if spool else estimate.buffers,
            store_bytes=STORED_COPIES * workload.weight_bytes + 2 * saved,  # a checkpoint, and the one before it
            scratch_bytes=scratch,
            leader_scratch=max(0, scratch - estimate.scratch_bytes - model.table_bytes),
        )
        if isinstance(objective, PairObjective) and objective.ranks_any:
            estimate = replace(estimate, scratch_bytes=estimate.scratch_bytes + 4 * model.width * sum(objective.nodes))
        return objective.added_to(estimate, buffers)

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.train.run_train import train

        if self.tensorboard:
            import outcrop.stages.train.tensorboard_log
        if self.scores_pairs:
            import outcrop.stages.train.pair_supervision
        if isinstance(self.negatives, PairFile):
            import outcrop.stages.io.ids.pair_tables  # noqa: F401
        with self.imported_loss():  # so that the budget counts the libraries that it loads
            return train

    def doubt(self, result: Result) -> str | None:
        return revisions.doubt(result, self._examine)

    def _examine(self, inputs: Mapping[str, Result]) -> str | None:
        from outcrop.stages.train.label_checks import check_supervision

        check_supervision(self, self.target_nodes(graph := inputs["input"]))
        if (first := inputs.get("init")) and (match_features(first, graph) or match_labels(first, graph, self.task)):
            return "it took the features or labels of `init` by position"
        return revisions.doubt_habits(self.build(GraphFacts(**graph.facts))) if self.model.path else None

    def when_reused(self, result: Result, title: str) -> None:
        if self.tensorboard:
            from outcrop.stages.train.tensorboard_log import log_finished

            log_finished(self.tensorboard, title, result)

    @classmethod
    def headline(cls, metrics: Mapping[str, Any]) -> dict[str, float]:
        return report.headline(metrics)

    @classmethod
    def sections(cls, entries: Sequence[Entry]) -> Iterable[Section]:
        return report.sections(entries)

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        from outcrop.stages.train.device_checks import diagnose

        return diagnose(resources, folder)
