"""Follow writes through views, so that a recording has no operation that changes a tensor.

A view that is read after its base has changed is taken again. A write to a view makes a new base.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from outcrop.stages.nn.recording.calls import Call, Made, Use

RESHAPES = {
    *("alias", "clone", "contiguous", "flatten", "lift_fresh", "ravel", "reshape", "reshape_as", "squeeze"),
    *("unflatten", "unsqueeze", "view", "view_as", "_unsafe_view", "resolve_conj", "resolve_neg"),
}

Emit = Callable[[Call, Made], Made]  # records a call that makes another tensor like this one


@dataclass
class Tracked:
    """One tensor object, and what it holds now."""

    made: Made
    base: Tracked | None = None
    view: Call | None = None  # that takes it from its base, which is the first argument
    seen: int = -1  # the base's number when it was taken

    def read(self, emit: Emit) -> int:
        if self.base and self.view and (now := self.base.read(emit)) != self.seen:
            self.made = emit(replace(self.view, arguments=(Use(now), *self.view.arguments[1:])), self.made)
            self.seen = now
        return self.made.number

    def write(self, made: Made, emit: Emit) -> None:
        if self.base and self.view:
            back = _undone(self.view, Use(self.base.read(emit)), Use(made.number))
            self.base.write(emit(back, self.base.made), emit)
            self.seen = self.base.made.number
        self.made = made


def _undone(view: Call, base: Use, new: Use) -> Call:
    """Return the call that makes the base of a view that now holds `new`."""

    def call(name: str, *arguments: Any) -> Call:
        function = getattr(torch.ops.aten, name).default
        return replace(view, name=name, function=function, arguments=arguments, schema=function._schema)

    rest = view.arguments[1:]
    if view.name == "detach":
        return replace(
            view, name="hidden", arguments=(base, new, view.name), keywords={}, schema=None, differentiated=True
        )
    if view.name in RESHAPES:
        return replace(view, name="alias", arguments=(new,), keywords={}, schema=None)
    if view.name in ("slice", "select", "diagonal"):
        return call(f"{view.name}_scatter", base, new, *rest)
    if view.name == "permute":
        return call("permute", new, sorted(range(len(rest[0])), key=lambda at: rest[0][at] % len(rest[0])))
    if view.name in ("t", "transpose"):
        return replace(view, arguments=(new, *rest))
    return replace(view, name="hidden", arguments=(base, new, ""), keywords={}, schema=None)
