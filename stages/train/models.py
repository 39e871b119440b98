"""What the trainer asks of a model, named or a user's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.stage import Facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train.graph import Program
from outcrop.stages.train.keys import ModelKeys
from outcrop.stages.train.objective import Task

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.device import Device


@dataclass(frozen=True)
class Forward:
    """A forward pass that was added to a program."""

    embedding: str
    logits: str
    backward: Callable[[str], object]  # adds the backward pass, given the gradient of the logits


class Habit(Enum):
    """What a user's model does beyond plain operations from `x` to logits."""

    WEIGHTS = "reads `edge_weight`"
    PROBABILITIES = "returns probabilities"
    IN_PLACE = "works in place"


class Model:
    shapes: dict[str, tuple[int, ...]]  # of the weights that are trained
    by_column: frozenset[str] = frozenset()  # the weights that meet sparse features
    autograd = False  # torch finds its gradients
    may_recompute = False  # `forward` heeds `lean`
    habits: frozenset[Habit] = frozenset()
    knows_its_weights = False  # it can tell which of them belong to a feature or an output

    def __init__(self, keys: ModelKeys, features: int, classes: int, seed: int) -> None:
        self.keys, self.features, self.classes, self.seed = keys, features, classes, seed

    def facts(self) -> Facts:
        return {"model": self.keys.facts(), "features": self.features, "classes": self.classes, "seed": self.seed}

    def check(self) -> None:
        """Refuse a model that does not fit the task's outputs, which a plan may not know yet."""

    def initial(self) -> dict[str, Tensor]:
        """Return the weights, trained or not, as drawn from the seed."""
        raise NotImplementedError

    def aliases(self) -> dict[str, str]:
        """Map each key of the state dict that repeats a weight to that weight's name."""
        return {}

    def reorder_features(self, weights: dict[str, Tensor], order: Sequence[int]) -> None:
        """Prepare for a graph whose column j is the one that the weights have at `order[j]`.

        A model that `knows_its_weights` changes them. Any other reorders the features as it reads them.
        """
        raise NotImplementedError

    def reorder_outputs(self, weights: dict[str, Tensor], order: Sequence[int]) -> None:
        """Make output j the one that was at `order[j]`, in a model that `knows_its_weights`."""
        raise NotImplementedError

    def bind(self, weights: dict[str, Tensor], training: bool, device: Device) -> None:
        """Prepare to run a program with these weights."""

    def setup(self) -> list[Program]:
        """Return the programs that compute what every run would otherwise compute again."""
        return []

    def forward(self, program: Program, lean: bool = False) -> Forward:
        """With `lean`, backward recomputes what it can in place of storing it."""
        raise NotImplementedError

    def update_statistics(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        """Move the batch norms' running statistics, after a training run."""
        raise NotImplementedError


def make_model(
    keys: ModelKeys,
    features: int,
    classes: int,
    seed: int,
    repeated: bool,
    span: int = 0,
    sparse: bool = False,
    *,
    task: Task = "multiclass",
    weighted: bool = False,
    embeddings: bool = False,
) -> Model:
    """`repeated` says that it runs many times, so that work on the features alone is worth keeping.

    `span` is that of the graph's codes, if it has such, and `sparse` says that its features are, and `weighted`
    that its edges have weights. With `embeddings`, the last layer's input is wanted too.
    """
    if span and (keys.path or keys.aggr == "max"):
        raise InputError(
            f"{keys.path or 'sage with `aggr: max`'} cannot run on a compressed graph, since it would need all the "
            "features decoded. Use gcn, gat, gin, mlp or another `aggr`, or a graph that is not compressed."
        )
    if keys.path:
        if not features:
            raise InputError("the graph has no features. Give `features` to the stage that makes it.")
        if not find_spec("torch_geometric"):
            raise InputError("a model's `class` needs PyG, which is not installed. Run `pip install torch_geometric`.")
        # A layer's large temporaries are mapped afresh each time. torch reads this once, when it loads.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        from outcrop.stages.train.traced.model import TracedModel

        return TracedModel(keys, features, classes, seed, task, weighted, embeddings)
    from outcrop.stages.train.named.model import NamedModel

    return NamedModel(keys, features, classes, seed, repeated, span, sparse and keys.aggr != "max")


def trained_model(facts: Facts, folder: Path, graph: GraphFacts, embeddings: bool = False) -> Model:
    """Rebuild the model of a `train` result, to run on `graph`. A user's module is looked for in `folder`."""
    keys = ModelKeys.model_validate(facts["model"], context={"folder": folder})
    sparse = graph.sparse and not (embeddings and keys.layers == 1)  # the features themselves are handed out, as rows
    sizes = facts["features"], facts["classes"], facts["seed"], False, graph.span, sparse
    return make_model(keys, *sizes, task=facts["task"], weighted=graph.weighted, embeddings=embeddings)
