"""What a rule is given: one recorded operation, with values for its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from outcrop.stages.nn.recording.recorder import named
from outcrop.stages.nn.tracing.applied import Template
from outcrop.stages.nn.tracing.locality import pairs_refusal
from outcrop.stages.nn.tracing.sizes import Sizes
from outcrop.stages.nn.tracing.value import Form, Pieces, Value

Shape = tuple[int, ...]


@dataclass(frozen=True)
class NormCall:
    """A batch norm of the nodes' rows, with weights and running statistics under torch's usual names."""

    source: Value
    prefix: str
    eps: float
    training: bool
    momentum: float | None
    moves: bool = True  # its step moves the running statistics


@dataclass
class Findings:
    """What the rules learn of a model besides its values."""

    sizes: Sizes
    updates: dict[str, Value] = field(default_factory=dict)  # what a run leaves in the buffers that it changes
    batch_norms: dict[Value, NormCall] = field(default_factory=dict)
    moved_again: set[str] = field(default_factory=set)  # the running statistics that several calls move
    counter: Value | None = None  # of batches, that Python has just read for a batch norm with no momentum
    draws: list[Pieces | None] = field(default_factory=list)  # for each operation that draws, what torch would


@dataclass(frozen=True)
class Operation:
    template: Template
    schema: Any
    shapes: tuple[Shape, Shape]  # of its first result, on each probe
    dtype: torch.dtype
    stream: int  # if it draws
    findings: Findings

    @property
    def name(self) -> str:
        return self.template.name

    @property
    def first(self) -> Any:
        return self.template.arguments[0]

    @cached_property
    def _named(self) -> dict[str, Any]:
        return named(self.schema, self.template.arguments, self.template.keywords)

    def __getitem__(self, name: str) -> Any:
        return self._named.get(name)

    def forms(self) -> list[Form]:
        """Return those of the result's pieces, as its shapes show them."""
        first, second = self.shapes
        axes = [at for at, sizes in enumerate(zip(first, second, strict=False)) if sizes[0] != sizes[1]]
        if axes[1:] or len(first) != len(second):
            raise pairs_refusal()
        if not axes:
            return [Form(None, first, self.dtype)]
        count = self.findings.sizes.count((first[axis := axes[0]], second[axis]))
        return [
            Form(each, (*first[:axis], count.times, *first[axis + 1 :]), self.dtype, axis) for each in count.domains
        ]


# It returns the result, or a list of them. With None, the operation is applied as it is.
Rule = Callable[[Operation], Pieces | list[Any] | None]


def is_row_axis(tensor: Pieces, dim: int) -> bool:
    return bool(tensor.domains) and dim % len(tensor.form.shape) == tensor.form.axis
