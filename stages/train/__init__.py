"""The `train` stage: exact full-graph training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, PrivateAttr, SerializeAsAny, TypeAdapter, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import Count, Location, Number, Parameters, Seed, Whole, recipe_folder
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate, Facts, Finding, Stage
from outcrop.pipeline.stage.report_content import Entry, Section
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.pipeline.stage.user_modules import module_files
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.graph.node_types import node_types, target_type
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.nn import revisions
from outcrop.stages.nn.core.decoder import DecoderName
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.links.losses import LinkLossName
from outcrop.stages.nn.links.objective import PairObjective
from outcrop.stages.nn.models import estimate_if_it_fits, make_model
from outcrop.stages.nn.name_matches import match_features, match_labels
from outcrop.stages.nn.objectives.link_metrics import DEFAULT_LINK_METRIC
from outcrop.stages.nn.objectives.objective import DEFAULT_METRICS, Metric, Objective, Task
from outcrop.stages.nn.programs import scoring_program, training_program
from outcrop.stages.runtime.planner.estimate import estimate_session, session_libraries
from outcrop.stages.runtime.program.tables import plan_updates, spool_bytes
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.train import report, task_checks
from outcrop.stages.train.lr_schedule import LrSchedule

if TYPE_CHECKING:
    from outcrop.stages.nn.objectives.user_loss import LossFunction, UserLoss

STORED_COPIES = 5  # of the weights: those that are kept, and the state to go on from
MOST_DRAWN = 100_000  # for one pair

Rate = Annotated[Number, Field(ge=0)]


class Trained(Parameters):
    """The weights of another `train` stage."""

    stage: str


class Train(Stage):
    version = 3
    revision = 1
    takes: ClassVar = {"input": "tiles", "init": "model"}
    gives = frozenset({"model"})
    unkeyed = frozenset({"tensorboard"})

    input: str
    """A `bcsr` result."""
    model: ModelKeys
    node_type: str | None = Field(None, alias="target")
    """In a [typed graph](typed-graphs.md), the node type to learn and predict. By default, the only one with labels."""
    task: Literal[Task, "link"] = "multiclass"
    """See [Tasks](#tasks). `link` predicts [which pairs are edges](links.md)."""
    level: Literal["node", "edge"] = "node"
    """With `edge`, the task is on [the labels of edges](links.md#labels-on-edges)."""
    metric: str | None = None
    """What to score the model by: one of [the task's](#tasks), or [of links](links.md#metrics). Each has a default."""
    loss: str | None = None
    """[Your own loss](#your-own-loss), as `module:function`, in place of the task's. For links: `bce` (the default),
    `bpr` or `softmax`."""
    decoder: DecoderName | None = None
    """What [scores a pair](links.md#decoders) from its nodes' rows. By default `dot` for links, `mlp` for labels."""
    negatives: SerializeAsAny[int | PairFile] = 1
    """For links: how many to draw for each training pair in each epoch, or a table of fixed ones."""
    candidates: Annotated[Count, Field(le=MOST_DRAWN)] | None = None
    """For links: rank each held-out pair among so many drawn nodes, in place of all."""
    class_weight: Literal["balanced"] | None = None
    """Weighs the loss by scikit-learn's weights for the training nodes; in `multilabel`, each label's own."""
    epochs: Annotated[Whole, Field(ge=0)] = 100
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Rate = 1e-3
    weight_decay: Rate | None = None
    """By default as in torch: 0.01 for `adamw`, and otherwise none."""
    lr_schedule: LrSchedule = LrSchedule()
    clip_grad_norm: Annotated[Number, Field(gt=0)] | None = None
    """The most that the gradient's norm may be, as in torch's `clip_grad_norm_`."""
    patience: Count | None = None
    """Stop after this many evaluations with no better score. It needs validation nodes."""
    eval_every: Annotated[Whole, Field(ge=0)] = 1
    """The epochs between evaluations; the last epoch is always evaluated. The weights that first reach the best
    validation score are kept. With 0, or no validation nodes, the last weights are kept."""
    seed: Seed = 0
    """The seed for the first weights and for dropout."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """How activations are [stored and moved](memory.md#half-precision). Sums and weights are float32."""
    init: SerializeAsAny[Source | Trained | None] = None
    """A state dict saved by `torch.save`, to start from; or `{stage: NAME}`, for the weights of another `train`
    stage, whose features and labels are [matched by name](#matching-by-name)."""
    tensorboard: Location | None = None
    """A folder in which each run [logs its curves](experiments.md#tensorboard). It is no part of the key."""

    _folder: Path = PrivateAttr()
    _loss_files: dict[str, Path] = PrivateAttr(default={})

    @field_validator("tensorboard")
    @classmethod
    def _can_log(cls, folder: Path | None) -> Path | None:
        if folder and not find_spec("tensorboard"):
            raise ValueError("TensorBoard is not installed. Run `pip install tensorboard`")
        return folder

    @field_validator("init", mode="plain")
    @classmethod
    def _file_or_stage(cls, value: Any, info: ValidationInfo) -> Any:
        form = Trained if isinstance(value, dict) and "stage" in value else Source
        return None if value is None else form.model_validate(value, context=info.context)

    @field_validator("metric")
    @classmethod
    def _is_a_metric(cls, name: str | None) -> str | None:
        if name is not None:
            task_checks.check_metric(name)
        return name

    @field_validator("negatives", mode="plain")
    @classmethod
    def _count_or_table(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float) or (isinstance(value, str) and value.isdigit()):
            return TypeAdapter(Annotated[Count, Field(le=MOST_DRAWN)]).validate_python(value)
        return PairFile.model_validate(value, context=info.context)

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        task_checks.check_task(self)
        return self

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.patience and not self.eval_every:
            raise ValueError("`patience` counts evaluations, and `eval_every: 0` makes none. Remove one of them")
        return self

    @model_validator(mode="after")
    def _find_loss(self, info: ValidationInfo) -> Self:
        self._folder = recipe_folder(info)
        if self.own_loss is None:
            return self
        if self.class_weight:
            raise ValueError("`class_weight` weighs only the task's own loss. Remove it, and weigh the rows in `loss`")
        if ":" not in self.own_loss:
            raise ValueError(
                f'`loss` is {self.loss!r}. Name a function as "module:function", such as "losses:focal" for losses.py, '
                "or remove it for the task's own loss"
            )
        self._loss_files = module_files(self.own_loss, self._folder)
        return self

    @property
    def scores_pairs(self) -> bool:
        return self.task == "link" or self.level == "edge"

    @property
    def own_loss(self) -> str | None:
        return None if self.task == "link" else self.loss

    def implied_sources(self) -> Iterator[tuple[str, Source]]:
        for module, file in self._loss_files.items():
            yield f"module {module}", Source.model_construct(path=file)

    @contextmanager
    def imported_loss(self) -> Iterator["LossFunction | None"]:
        """Yield the function that `loss` names. Meanwhile, an `import` inside it finds the user's modules."""
        if self.own_loss is None:
            yield None
            return
        with beside(self._folder, self._loss_files):
            try:
                function = import_named(self.own_loss, self._loss_files)
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"importing {self.loss} failed ({type(error).__name__}: {error}). Check `loss`, and that the "
                    "module imports by itself."
                ) from error
            yield function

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
            drawn, loss = (
                self.negatives if isinstance(self.negatives, int) else 0,
                cast(LinkLossName, self.loss or "bce"),
            )
            named = self.decoder or "dot", self.metric or DEFAULT_LINK_METRIC
            return PairObjective(graph, pair_facts(graph), *named, None, loss, drawn, self.candidates or 0)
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
        ranking = kernel_libraries("nn/retrieval") if self.task == "link" else set()
        return session_libraries(resources) | ranking | {name for name in wanted if wanted[name]}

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
        trainings = [
            training(self.epochs, recompute, user_loss) for recompute in (False, True)[: 1 + model.may_recompute]
        ]
        for program in trainings:
            plan_updates(program, self._moments, bool(self.clip_grad_norm), self._keeps_best(objective))
        if self.precision == "bfloat16":
            for program in (*trainings, *programs):
                program.halve()
        workload = model.workload(*([each, *programs] for each in trainings))
        pairs = isinstance(objective, PairObjective) and objective
        return replace(workload, aside=partial(pairs.scoring_rooms, model.width)) if pairs else workload

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        return estimate_if_it_fits(partial(self._estimate, graph, buffers, resources), self.model, graph)

    def _estimate(self, graph: GraphFacts, buffers: int, resources: Resources) -> Estimate:
        objective, model = self.objective(graph), self.build(graph)
        workload = self.workload(model, objective)
        estimate = estimate_session(workload, graph, buffers, resources)
        spool = spool_bytes(model.table_bytes)
        reordering = (each.reordering_bytes + LEAST_ROOM for each in model.tables.values() if not graph.guessed)
        saved = (1 + self._moments + self._keeps_best(objective)) * model.table_bytes
        estimate = replace(
            estimate,
            facts=model.facts() | {"task": self.task},
            least_buffers=max([estimate.least_buffers, *reordering]) + spool,
            buffers=min(buffers, estimate.buffers + spool) if spool else estimate.buffers,
            store_bytes=STORED_COPIES * workload.weight_bytes + 2 * saved,  # a checkpoint, and the one before it
            scratch_bytes=max(estimate.scratch_bytes, 2 * model.table_bytes) + model.table_bytes,  # to reorder them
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
