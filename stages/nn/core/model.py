"""What the trainer asks of a model, named or a user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from outcrop.pipeline.stage import Facts
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.kernels.device import Device


@dataclass(frozen=True)
class Forward:
    """A forward pass that was added to a program."""

    embedding: str
    logits: str
    backward: Callable[[str], object]  # adds the backward pass, given the gradient of the logits


class Habit(Enum):
    """A feature of a user's model that revision 0 of `train` did not follow. See `nn.revisions`."""

    WEIGHTS = "reads `edge_weight`"
    PROBABILITIES = "returns probabilities"
    IN_PLACE = "works in place"


class Model:
    shapes: dict[str, tuple[int, ...]]  # of the weights that are trained
    by_column: frozenset[str] = frozenset()  # the weights that meet sparse features
    autograd = False  # torch finds its gradients
    may_recompute = False  # `forward` heeds `recompute`
    habits: frozenset[Habit] = frozenset()
    knows_its_weights = False  # it can tell which of them belong to a feature or an output

    def __init__(self, keys: ModelKeys, features: int, classes: int, seed: int) -> None:
        self.keys, self.features, self.classes, self.seed = keys, features, classes, seed

    def facts(self) -> Facts:
        return {"model": self.keys.facts(), "features": self.features, "classes": self.classes, "seed": self.seed}

    def workload(self, *choices: Sequence[Program]) -> Workload:
        return Workload(choices, self.shapes, self.by_column, self.autograd, self.bind)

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

    def forward(self, program: Program, recompute: bool = False) -> Forward:
        """With `recompute`, backward recomputes what it can in place of storing it."""
        raise NotImplementedError

    def update_statistics(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        """Move the batch norms' running statistics, after a training run."""
        raise NotImplementedError
