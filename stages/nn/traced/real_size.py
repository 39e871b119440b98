"""Refuse a model that does something else at the graph's size than on the probes, as `h[:1000]` or `if n > 1000` does.

Its Python runs once more. Torch computes nothing: each function gives what it gave on a probe, with the real sizes.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outcrop.pipeline.base.errors import OutcropError
from outcrop.stages.nn.core.arguments import leaves, mapped
from outcrop.stages.nn.core.refusal import Refusal, model_line, refusal
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.recording.probe import CHECKED, SECOND, Probe, model_frames
from outcrop.stages.nn.recording.recorder import PLUMBING, OnTheCpu
from outcrop.stages.nn.recording.stand_ins import StandIns
from outcrop.stages.nn.tracing.sizes import Sizes

SCALAR_READERS = Tensor.item, Tensor.__int__, Tensor.__index__
ADVICE = (
    "Keep only the path that this graph takes, and treat all rows at once, since they are streamed in blocks anyway. "
    "To single out the first nodes, use `torch.where` with `torch.arange(x.size(0)) < k`."
)


class _Unknown(OutcropError):
    """From here on the two probes differ from each other, so they say nothing of a third size."""


@dataclass(frozen=True)
class _Event:
    function: Any
    numbers: list[float]  # among its arguments
    shape: torch.Size  # of its first argument
    taken: list[int]
    result: Any


def _numbers(arguments: Any) -> list[float]:
    def opened(leaf: Any) -> Any:
        return (leaf.start, leaf.stop) if type(leaf) is slice else tuple(leaf) if type(leaf) is torch.Size else leaf

    return leaves(mapped(opened, arguments), int | float)


def _taken(function: Any, shape: torch.Size, arguments: Any, keywords: Any) -> list[int]:
    """Count a split's parts, or tell whether a slice takes none and all of each axis. Both stop quietly at the end."""
    if function in (torch.split, Tensor.split):
        return [len(function(torch.empty(()).expand(shape), *arguments[1:], **keywords or {}))]
    if function not in (Tensor.__getitem__, Tensor.__setitem__):
        return []
    index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
    slices = tuple(
        each if isinstance(each, slice) or each is ... else slice(None) for each in index if each is not None
    )
    taken = torch.empty(()).expand(shape)[slices[: len(shape) + any(each is ... for each in slices)]].shape
    return [flag for part, whole in zip(taken, shape, strict=True) for flag in (part == 0, part == whole)]


class _Log(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[_Event] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        shape = arguments[0].shape if arguments and isinstance(arguments[0], Tensor) else torch.Size()
        result, taken = function(*arguments, **keywords or {}), _taken(function, shape, arguments, keywords)
        self.events.append(_Event(function, _numbers((arguments, keywords)), shape, taken, result))
        return result


class _Replay(TorchFunctionMode):
    def __init__(self, events: Iterator[tuple[_Event, _Event]], probes: Sequence[Probe], counts: Counts) -> None:
        super().__init__()
        first, second = (each.counts for each in probes)
        self._events, self._counts, self._sizes = events, counts, Sizes(probes[0].graph, first, second)
        self._rows = {
            (one + more, two + more): real + more
            for more in (-1, 1, 0)
            for one, two, real in zip(chain(*first), chain(*second), chain(*counts), strict=True)
        }
        self._growth = sum(counts.edges) // max(1, sum(second.edges))

    def _known(self, one: Any, two: Any) -> Any:
        """Return what a number is on the graph, or None if that depends on the graph's values."""
        if one == two or isinstance(one, bool) or math.isnan(one):
            return two if one == two else None
        if (one, two) in self._rows:
            return self._rows[one, two]
        with suppress(Refusal):
            number = self._sizes.number(one, two)
            if isinstance(one, float):
                return number(self._counts)
            if number.power in (1, 2) and math.isclose(number.scale, round(number.scale)):
                return round(number(self._counts))
        return None

    def _real(self, one: Any, two: Any, is_size: bool = True) -> Any:
        """A mask is taken to keep the same share of the rows."""
        if isinstance(two, torch.Size) and len(one) == len(two):
            return torch.Size(map(self._real, one, two))
        if type(one) is not int or type(two) is not int:
            return two
        known = self._known(one, two)
        return two * max(1, is_size * self._growth) if known is None else known

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        one, two = next(self._events, (None, None))
        if one and two and (one.function != two.function or len(one.numbers) != len(two.numbers)):
            raise _Unknown("")
        if one and two and function == two.function:
            expected, shape = list(map(self._known, one.numbers, two.numbers)), self._real(one.shape, two.shape)
            fixed = None not in expected and one.taken == two.taken and 0 not in shape
            alike = not fixed or _taken(function, shape, arguments, keywords) == two.taken
            if alike and _agree(_numbers((arguments, keywords)), expected):
                result = self._real(one.result, two.result, function not in SCALAR_READERS)
                # PyG's layers take short cuts where there is no edge, which change nothing.
                return max(result, min(two.result, 1)) if function is Tensor.numel and _called_by_pyg() else result
        nodes, edges = map(sum, self._counts)
        cause = f"does something else on a graph of {nodes:,} nodes and {edges:,} edges than on a small one"
        raise refusal(cause, ADVICE, model_line(model_frames()) or None)


def _called_by_pyg() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in model_frames())
    return bool(next((each for each in modules if not each.startswith(PLUMBING)), "").startswith("torch_geometric."))


def _agree(found: Sequence[float], expected: Sequence[float | None]) -> bool:
    pairs = zip(found, expected, strict=False)
    return len(found) == len(expected) and all(b is None or math.isclose(a, b, rel_tol=1e-11) for a, b in pairs)


def check_at_real_size(stand_ins: StandIns, probe: Probe) -> None:
    logs, small = [_Log(), _Log()], [replace(probe, size=each) for each in (SECOND, CHECKED)]
    nodes, edges = Counts.of(probe.graph)
    typed = bool(probe.graph.node_types)  # a model may well ask whether one of several edge types is empty
    counts = Counts(tuple(max(n, 2) for n in nodes), tuple(0 if typed and not n else max(n, 2) for n in edges))
    for each, log in zip(small, logs, strict=True):
        _run(stand_ins, each, each.counts, log)
    with suppress(_Unknown):
        _run(stand_ins, small[1], counts, _Replay(zip(*(log.events for log in logs), strict=False), small, counts))


def _run(stand_ins: StandIns, probe: Probe, told: Counts, mode: TorchFunctionMode) -> None:
    """The tensors are those of a probe, and the model is `told` the size of another graph."""
    arrays, own = probe.copies(), stand_ins.copies(probe.counts.nodes)
    with stand_ins.installed(own, told.nodes), torch.random.fork_rng(devices=[]), OnTheCpu(), mode:
        probe.call(stand_ins.model, arrays, told.nodes)
        torch.empty(0)  # a last call, so that an early return shows too
