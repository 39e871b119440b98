"""The `train` stage: exact full-graph training."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from outcrop.pipeline.parameters import Count, Number, Seed, Source, Whole
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.stage import Estimate, Facts, Finding, Stage
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train.graph import Program
from outcrop.stages.train.keys import ModelKeys
from outcrop.stages.train.models import Model, make_model
from outcrop.stages.train.programs import scoring_program, training_program
from outcrop.stages.train.projection import model_libraries, project

Rate = Annotated[Number, Field(ge=0)]


class Train(Stage):
    version = 2
    takes: ClassVar = {"input": "tiles"}
    gives = frozenset({"model"})

    input: str
    model: ModelKeys
    task: Literal["multiclass"] = "multiclass"
    metric: Literal["accuracy"] = "accuracy"
    epochs: Annotated[Whole, Field(ge=0)] = 100
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Rate = 1e-3
    weight_decay: Rate | None = None  # as in torch: 0.01 for adamw, otherwise none
    patience: Count | None = None
    eval_every: Annotated[Whole, Field(ge=0)] = 1
    seed: Seed = 0
    init: Source | None = None

    def libraries(self, resources: Resources) -> set[str]:
        return model_libraries(resources) | ({"torch_geometric"} if self.model.path else set())

    def programs(self, model: Model, graph: GraphFacts) -> list[list[Program]]:
        """Return the ways to train, the leanest last."""
        programs = model.setup()
        if graph.val:
            programs.append(scoring_program(model, "val", self.epochs // self.eval_every if self.eval_every else 1))
        if graph.test:
            programs.append(scoring_program(model, "test", 1))
        leans = (False, True) if model.may_recompute else (False,)
        return [[training_program(model, self.epochs, lean), *programs] for lean in leans]

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        model = make_model(self.model, graph.features, graph.classes, self.seed, repeated=True)
        return project(model, self.programs(model, graph), graph, buffers, resources, model.facts())

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.train.training import train

        return train

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        from outcrop.stages.train.diagnosing import diagnose

        return diagnose(resources, folder)
