"""Write down torch's operations as a model calls them.

In inference mode they arrive as they were written, such as `linear`, `dropout` and `softmax`, and not yet taken apart.
"""

import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from outcrop.stages.nn.core.arguments import leaves, mapped
from outcrop.stages.nn.core.peak import Watching
from outcrop.stages.nn.core.refusal import HELPERS, NOWHERE, Origin, model_line
from outcrop.stages.nn.recording.calls import Call, Made, Use, plain_name
from outcrop.stages.nn.recording.probe import model_frames
from outcrop.stages.nn.recording.views import Tracked

TAKEN_APART = {
    *("alpha_dropout", "argwhere", "broadcast_tensors", "broadcast_to", "column_stack", "concat", "concatenate"),
    *("expand_as", "feature_alpha_dropout", "feature_dropout", "hstack", "mT", "matrix_H", "moveaxis", "movedim"),
    *("narrow", "nonzero_numpy", "numpy_T", "row_stack", "swapaxes", "swapdims", "vstack"),
}
SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind", "unsafe_chunk", "unsafe_split"}
ESCAPES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
PLUMBING = "outcrop.", "torch._", "torch.utils", "torch.overrides"
MASKING = {"index", "index_put", "masked_select", "nonzero"}


def _on_the_cpu(arguments: Any) -> Any:
    return mapped(lambda leaf: torch.device("cpu") if isinstance(leaf, torch.device) else leaf, arguments)


class OnTheCpu(Watching):
    """A model may name its GPU, and a probe is on the CPU."""

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return operation(*_on_the_cpu(tuple(arguments)), **_on_the_cpu(keywords or {}))


def named(schema: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of an operation by name."""
    known = schema.arguments if schema else []
    given = {each.name: value for each, value in zip(known, arguments, strict=False)}
    return {each.name: each.default_value for each in known} | given | keywords


class Recorder(Watching):
    """`earlier` has the rows that each mask kept on a smaller probe. `at_each` is told of every call."""

    def __init__(self, earlier: Sequence[int], at_each: Callable[[Origin], object]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.kept: list[int] = []
        self.modules: list[str] = []
        self.in_place = self.paused = False
        self._earlier, self._at_each, self._count = earlier, at_each, 0
        self._tracked: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._from_graph, self._from_weights = set[int](), set[int]()

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def call(self, name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], **traits: Any) -> Call:
        """Return a call that has no results yet."""
        with self.pausing():
            arguments, keywords = mapped(self.use, (tuple(arguments), keywords))
        frames = model_frames()
        helper = next((frame.f_code.co_name for frame, _ in reversed(frames) if frame.f_code.co_name in HELPERS), "")
        self._at_each(origin := Origin(model_line(frames) or NOWHERE.line, tuple(self.modules), helper))
        return Call(name, function, arguments, keywords, (), origin, differentiated=torch.is_grad_enabled(), **traits)

    def add(self, call: Call, results: Sequence[Tensor | Made]) -> tuple[Made, ...]:
        made = tuple(Made(self._count + at, tuple(each.shape), each.dtype) for at, each in enumerate(results))
        self._count += len(made)
        self.calls.append(replace(call, results=made))
        used = {each.number for each in leaves((call.arguments, call.keywords), Use)}
        for derived, sources in ((self._from_graph, ("array", "rand")), (self._from_weights, ("weight", "constant"))):
            if call.name in sources or used & derived:
                derived.update(each.number for each in made)
        if call.name.endswith("_like") or call.name.startswith("new_"):  # a factory takes only its argument's shape
            self._from_weights.difference_update(each.number for each in made)
        return made

    def _emit(self, call: Call, like: Made) -> Made:
        return self.add(call, [like])[0]

    def track(self, call: Call, results: Sequence[Tensor]) -> None:
        for tensor, made in zip(results, self.add(call, results), strict=True):
            self._tracked[tensor] = Tracked(made)

    def rename(self, call: Call, tensor: Tensor) -> None:
        """Make a tensor the result of a call that gives the same."""
        self._tracked[tensor].made = self.add(call, [tensor])[0]

    def use(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf not in self._tracked:
            constant = leaf if leaf.requires_grad else leaf.to("cpu", copy=True)
            self.track(replace(self.call("constant", None, (), {}), arguments=(constant,)), [leaf])
        whole = leaf.layout == torch.strided and leaf.dtype in (torch.int32, torch.int64) and leaf.numel()
        return Use(self._tracked[leaf].read(self._emit), (int(leaf.min()), int(leaf.max())) if whole else None)

    def escape(self, *tensors: Tensor) -> None:
        """A check that raises an error changes no result, so it is left out."""
        callers = (each for each in model_frames() if not each[0].f_globals.get("__name__", "").startswith(PLUMBING))
        for frame, line in islice(callers, 1):
            text, following = (linecache.getline(frame.f_code.co_filename, at).lstrip() for at in (line, line + 1))
            if text.startswith("assert ") or (text.startswith("if ") and following.startswith("raise ")):
                return
        self.add(self.call("escape", None, tensors, {}), [])

    def _force(self, mask: Tensor) -> None:
        """Rows show by their counts. So a mask must keep some, and keep more on the larger probe."""
        if mask.dtype != torch.bool or mask.dim() != 1 or self.use(mask).number not in self._from_graph:
            return
        least = 1 + sum(self._earlier[len(self.kept) :][:1])
        mask[(~mask).nonzero()[: max(0, least - int(mask.sum()))]] = True
        self.kept.append(int(mask.sum()))

    def _split(self, operation: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
        whole, parts = arguments[0], operation(*arguments, **keywords)
        dim = named(operation._schema, arguments, keywords)["dim"]
        with self:
            if parts and parts[0].dim() < whole.dim():
                return [whole.select(dim, at) for at in range(len(parts))]
            ends = [0, *accumulate(each.shape[dim] for each in parts)]
            return [torch.ops.aten.slice(whole, dim, *ends[at : at + 2]) for at in range(len(parts))]

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = _on_the_cpu((tuple(arguments), keywords or {}))
        name = plain_name(operation)
        if self.paused:
            return operation(*arguments, **keywords)
        if name in TAKEN_APART or operation is torch.ops.aten.where.default:
            with self:
                return operation.decompose(*arguments, **keywords)
        if name in SPLITS:
            return self._split(operation, arguments, keywords)
        if name in ESCAPES:
            self.escape(*leaves(arguments, Tensor))
            return operation(*arguments, **keywords)
        if name == "detach" and self.use(arguments[0]).number not in self._from_weights:
            # It changes nothing, and torch's factories call it now and then, which would make recordings differ.
            self._tracked[result := operation(*arguments)] = self._tracked[arguments[0]]
            return result
        for mask in leaves(arguments[name != "nonzero" :][:1], Tensor) if name in MASKING else ():
            self._force(mask)
        return self._record(operation, name, arguments, keywords)

    def _record(self, operation: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        schema, function = operation._schema, operation
        changed = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        outs, reshapes = {each.name for each in changed if each.is_out}, torch.Tag.inplace_view in operation.tags
        if outs or reshapes:
            function = getattr(torch.ops.aten, name)
        inputs = {key: value for key, value in keywords.items() if key not in outs}
        writes, first = bool(changed) and function is operation, next(iter(arguments), None)
        call = self.call(name, function, arguments, inputs, schema=schema, writes=writes)
        result = operation(*arguments, **keywords)
        results = leaves(list(result) if isinstance(result, tuple) else result, Tensor)
        call = replace(call, several=isinstance(result, list | tuple))
        if changed and not reshapes:
            self.in_place |= not self.modules or name == "dropout"
            for tensor, made in zip(results, self.add(call, results), strict=True):
                self._tracked.setdefault(tensor, Tracked(made)).write(made, self._emit)
        elif len(results) == 1 and _is_view(results[0], first):
            if reshapes or results[0] is not first:
                base = self._tracked[first]
                self._tracked[results[0]] = Tracked(self.add(call, results)[0], base, call, base.made.number)
        elif results:
            self.track(call, results)
        return result

    def whole_call(self, call: Call, run: Callable[[], Any]) -> Any:
        """Record something that calls many operations as one."""
        with self.pausing():
            result = run()
            result = mapped(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, result)
        self._at_each(call.origin)
        self.track(replace(call, several=not isinstance(result, Tensor)), leaves(result, Tensor))
        return result


def _is_view(result: Tensor, first: Any) -> bool:
    dense = isinstance(first, Tensor) and first.layout == result.layout == torch.strided
    return dense and result.untyped_storage() is first.untyped_storage()
