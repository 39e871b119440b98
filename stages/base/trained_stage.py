"""Stages that run a trained model on a graph, for some of its nodes. `nn/trained.py` loads it for their runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import PrivateAttr, SerializeAsAny, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.stage import Estimate, Facts, InputError, Resources, Result, recipe_folder, suggest
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.nn.models import estimate_if_it_fits, trained_keys
from outcrop.stages.runtime.planner.estimate import Known, session_libraries
from outcrop.stages.runtime.stored_counts import known_from

Nodes = SerializeAsAny[Literal["all", "train", "val", "test"] | File]


def split_or_file(value: Any, info: ValidationInfo, splits: Sequence[str], form: type[File], what: str) -> str | File:
    """Read a key that names a split or a file. `what` says what such a file is."""
    if isinstance(value, str) and value in splits:
        return value
    file = form.model_validate(value, context=info.context)
    if isinstance(value, str) and value.isalpha() and not file.path.exists():
        raise ValueError(f"{value!r} is no split and no file. {suggest(value, splits)[:-1]}, or {what}")
    return file


class TrainedStage(TableStage):
    """A subclass declares these keys again, to describe them."""

    takes: ClassVar = {"input": "tiles", "trained": "model"}

    input: str
    trained: str
    nodes: Nodes = "all"

    _folder: Path = PrivateAttr()

    @model_validator(mode="after")
    def _remember_folder(self, info: ValidationInfo) -> Self:
        self._folder = recipe_folder(info)
        return self

    @field_validator("nodes", mode="plain")
    @classmethod
    def _split_or_file(cls, value: Any, info: ValidationInfo) -> Any:
        return split_or_file(value, info, ["all", *SPLITS], File, "a file of ids")

    @property
    def folder(self) -> Path:
        """Return where a user's module is looked for."""
        return self._folder

    @property
    def split(self) -> str | None:
        """Return the split that `nodes` names, if it does."""
        return self.nodes if isinstance(self.nodes, str) and self.nodes != "all" else None

    def libraries(self, resources: Resources) -> set[str]:
        return {*session_libraries(resources), "pyarrow"}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        return self.estimate_from({}, inputs, buffers, resources)

    def estimate_from(
        self, stored: Mapping[str, Result], inputs: Mapping[str, Facts], buffers: int, resources: Resources
    ) -> Estimate:
        graph, trained = GraphFacts(**inputs["input"]), inputs["trained"]
        keys = trained_keys(trained, self.folder) if trained else None
        estimate = partial(self._estimate, graph, trained, buffers, resources, known_from(stored.get("input"), graph))
        return estimate_if_it_fits(estimate, keys, graph)

    def _estimate(
        self, graph: GraphFacts, trained: Facts, buffers: int, resources: Resources, known: Known
    ) -> Estimate:
        raise NotImplementedError

    def check_split(self, nodes: Result) -> None:
        if self.split and not nodes.has("split"):
            raise InputError(f"{self.input!r} has no split, so no {self.split} nodes. Remove `nodes`, or give a split.")

    def most_nodes(self, nodes: GraphFacts) -> int:
        """Return how many of one type's nodes the key `nodes` may stand for."""
        return int(getattr(nodes, self.split)) if self.split else nodes.original_nodes

    def finding_bytes(self, graph: GraphFacts, nodes: GraphFacts) -> int:
        """Return the least that it takes to find the ids of a file among one type's nodes."""
        sure = 0 if nodes.guessed else nodes.original_nodes
        return (max(graph.index_bytes, nodes.index_bytes) + 2 * sure) * isinstance(self.nodes, File)
