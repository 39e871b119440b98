"""The keys of `train`, and the loss that they may name."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, SerializeAsAny, TypeAdapter, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import Count, Location, Number, Parameters, Seed, Whole, recipe_folder
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.pipeline.stage.user_modules import module_files
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.nn.core.decoder import DecoderName
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.train import task_checks
from outcrop.stages.train.lr_schedule import LrSchedule

if TYPE_CHECKING:
    from outcrop.stages.nn.objectives.user_loss import LossFunction

MOST_DRAWN = 100_000  # for one pair

Rate = Annotated[Number, Field(ge=0)]
Drawn = Annotated[Count, Field(le=MOST_DRAWN)]


class Trained(Parameters):
    """The weights of another `train` stage."""

    stage: str


class TrainKeys(Parameters):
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
    candidates: Drawn | None = None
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
            return TypeAdapter(Drawn).validate_python(value)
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
