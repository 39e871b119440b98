"""The values that are one of torch's operations on others: row by row, on small tensors alone, or summed over rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from outcrop.stages.nn.core.arguments import mapped
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.tracing.sizes import Count, Number
from outcrop.stages.nn.tracing.sources import Constant, Ends, Filled, Positions
from outcrop.stages.nn.tracing.value import Domain, Form, Rows, Value


class Slot(NamedTuple):
    """Among arguments, the place of an input."""

    number: int


@dataclass(frozen=True)
class Template:
    """A call whose tensors and sizes are left open."""

    name: str  # of torch's operation, without the underscore that says it works in place
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    writes: bool = False  # to its first argument, of which it is given a copy
    pick: int | None = None  # of its results, if it has several

    def __call__(self, tensors: Sequence[Tensor], rows: int, counts: Counts) -> Tensor:
        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return tensors[leaf.number]
            if isinstance(leaf, Count):
                return leaf.times * rows
            return leaf(counts) if isinstance(leaf, Number) else leaf

        arguments = list(mapped(filled, self.arguments))
        arguments[:1] = [each.clone() if self.writes else each for each in arguments[:1]]
        result = self.function(*arguments, **mapped(filled, self.keywords))
        found: Tensor = result if self.pick is None else result[self.pick]
        return found


@dataclass(frozen=True, eq=False, repr=False)
class Applied(Value):
    """If it is small and `over` a domain, it is the sum of what the template gives for any division of those rows."""

    template: Template
    over: Domain | None
    is_pointwise: bool = field(compare=False)
    measured: int = field(compare=False)  # its `row_bytes`

    @property
    def name(self) -> str:
        return self.template.name

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Return the positional arguments, with values for the tensors."""
        found: tuple[Any, ...] = mapped(
            lambda leaf: self.inputs[leaf.number] if isinstance(leaf, Slot) else leaf, self.template.arguments
        )
        return found

    @property
    def is_total(self) -> bool:
        return bool(self.over and not self.form.domain)

    @property
    def row_bytes(self) -> int:
        return self.measured

    def compute(self, rows: Rows) -> Tensor:
        count = rows.count(self.over)
        result = self.template([rows[each] for each in self.inputs], count, rows.counts)
        shape = self.form.sized(count)
        return result if result.shape == shape else result.reshape(shape)


def is_applied(value: object, *names: str) -> bool:
    return isinstance(value, Applied) and value.name in names and not value.is_total


@dataclass(frozen=True, eq=False, repr=False)
class Top(Value):
    """The maximum over all nodes, and over the input's other `dims`. It passes no gradient."""

    dims: tuple[int, ...]

    def _learns(self) -> bool:
        return False

    def compute(self, rows: Rows) -> Tensor:
        return rows[self.inputs[0]].detach().amax(self.dims).reshape(self.form.shape)


def is_total(value: Value) -> bool:
    return isinstance(value, Top) or (isinstance(value, Applied) and value.is_total)


@dataclass(frozen=True, eq=False, repr=False)
class Reshaped(Value):
    def compute(self, rows: Rows) -> Tensor:
        return rows[self.inputs[0]].reshape(self.form.sized(rows.count(self.form.domain)))

    @property
    def row_bytes(self) -> int:
        return 0 if isinstance(self.inputs[0], Ends | Filled) else self.form.width * self.form.dtype.itemsize


def reshaped(value: Value, shape: Sequence[int], axis: int = 0) -> Value:
    """The entries before the axis must stay as many."""
    form = Form(value.form.domain, tuple(shape), value.form.dtype, axis)
    value = value.inputs[0] if isinstance(value, Reshaped) else value
    if form == value.form:
        return value
    if isinstance(value, Constant):
        return Constant.of(value.tensor.reshape(form.shape))
    if isinstance(value, Filled | Positions):
        return replace(value, form=form)
    if isinstance(value, Ends) and (not value.sides[1:] or form.shape[axis] == value.form.shape[value.form.axis]):
        return value.on(form)
    return Reshaped((value,), form)


def unreshaped(value: Value) -> Value:
    """Return the value that has the same rows under another shape, or itself."""
    return value.inputs[0] if isinstance(value, Reshaped) and value.form.is_plain else value


@dataclass(frozen=True, eq=False, repr=False)
class Detached(Value):
    def _learns(self) -> bool:
        return False

    @property
    def row_bytes(self) -> int:
        return 0

    def compute(self, rows: Rows) -> Tensor:
        return rows[self.inputs[0]].detach()


def detached(value: Value) -> Value:
    return Detached((value,), value.form) if value.learns else value
