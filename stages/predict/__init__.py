"""The `predict` stage: a trained model's answers, under the user's ids and labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import PrivateAttr, SerializeAsAny, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, Export, Facts, InputError, Resources, Result, recipe_folder, suggest
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.nn import revisions
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.models import estimate_if_it_fits, trained_keys, trained_model
from outcrop.stages.nn.name_matches import match_features
from outcrop.stages.nn.programs import prediction_program
from outcrop.stages.runtime.planner.estimate import estimate_session, session_libraries
from outcrop.stages.runtime.program.program import LISTED, Program

BYTES_PER_NODE = 24  # sorting the rows back into ingest order


class Predict(TableStage):
    version = 2
    revision = 1
    takes: ClassVar = {"input": "tiles", "trained": "model"}
    header = "id,prediction(,logits)?(,probabilities)?(,embedding)?"

    input: str
    """A `bcsr` result: any graph with [the features](#matching-by-name) of the one trained on."""
    trained: str
    """A `train` result."""
    nodes: SerializeAsAny[Literal["all", "train", "val", "test"] | File] = "all"
    """Which nodes to predict: all, a split, or a file of ids. In a typed graph they are of the model's `target`."""
    logits: bool = True
    """Whether to write the model's raw outputs, as the column `logits`."""
    probabilities: bool = False
    """Whether to write the column `probabilities`: the softmax of the logits in `multiclass`, and their sigmoid in
    `binary` and `multilabel`. Not for `regression`."""
    embeddings: bool = False
    """Whether to write the last layer's input."""

    _folder: Path = PrivateAttr()

    @model_validator(mode="after")
    def _remember_folder(self, info: ValidationInfo) -> Self:
        self._folder = recipe_folder(info)
        return self

    @field_validator("nodes", mode="plain")
    @classmethod
    def _split_or_file(cls, value: Any, info: ValidationInfo) -> Any:
        if value in ("all", *SPLITS):
            return value
        file = File.model_validate(value, context=info.context)
        if isinstance(value, str) and value.isalpha() and not file.path.exists():
            raise ValueError(
                f"{value!r} is no split and no file. {suggest(value, ['all', *SPLITS])[:-1]}, or a file of ids"
            )
        return file

    @property
    def folder(self) -> Path:
        return self._folder

    def libraries(self, resources: Resources) -> set[str]:
        return {*session_libraries(resources), "pyarrow"}

    def model(self, facts: Facts, graph: GraphFacts) -> Model:
        return trained_model(facts, self._folder, graph, self.embeddings)

    def program(self, model: Model) -> Program:
        split = LISTED if isinstance(self.nodes, File) else None if self.nodes == "all" else self.nodes
        return prediction_program(model, split, self.embeddings)

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph, trained = GraphFacts(**inputs["input"]), inputs["trained"]
        keys = trained_keys(trained, self._folder) if trained else None
        return estimate_if_it_fits(partial(self._estimate, graph, trained, buffers, resources), keys, graph)

    def _estimate(self, graph: GraphFacts, trained: Facts, buffers: int, resources: Resources) -> Estimate:
        if self.probabilities and trained["task"] == "regression":
            raise InputError(
                f"{self.trained!r} is a regression, whose outputs are no probabilities. Remove `probabilities`."
            )
        model = self.model(trained, graph)
        program = self.program(model)
        estimate = estimate_session(model.workload([program]), graph, buffers, resources)
        graph, most = graph.types[model.target], graph.index_bytes
        rows = (
            graph.original_nodes if self.nodes == "all" or isinstance(self.nodes, File) else getattr(graph, self.nodes)
        )
        sure = 0 if graph.guessed else graph.original_nodes
        finding = (max(most, graph.index_bytes) + 2 * sure) * isinstance(self.nodes, File)
        size = rows * 4 * (sum(map(program.width, program.results)) + model.classes * self.probabilities)
        return replace(
            estimate,
            least_buffers=max(estimate.least_buffers + 8 * sure * bool(graph.members), sure * BYTES_PER_NODE, finding)
            + LEAST_ROOM,
            buffers=min(buffers, max(estimate.buffers + LEAST_ROOM, 2 * size + rows * BYTES_PER_NODE)),
            store_bytes=size + 4 * rows,
            scratch_bytes=size + max(size, estimate.scratch_bytes) + 2 * model.table_bytes,
        )

    def load(self) -> Callable[..., Any]:
        import outcrop.stages.predict.prediction_table
        from outcrop.stages.predict.run_predict import predict

        if isinstance(self.nodes, File):
            import outcrop.stages.io.ids.id_lists  # noqa: F401
        return predict

    def doubt(self, result: Result) -> str | None:
        return revisions.doubt(result, self._examine)

    def _examine(self, inputs: Mapping[str, Result]) -> str | None:
        graph, trained = inputs["input"], inputs["trained"]
        if match_features(trained, graph):
            return "it took the features by position"
        if "class" not in trained.facts["model"]:
            return None
        if self.embeddings:
            return "its embeddings may not be the last layer's input"
        return revisions.doubt_habits(self.model(trained.facts, GraphFacts(**graph.facts)))

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.predict.prediction_table import write_predictions

        write_predictions(result, to)

    @classmethod
    def headline(cls, metrics: Mapping[str, Any]) -> dict[str, float]:
        return {}
