"""Record one call of a model, with what torch's operations do not show: its layers, and Python's own doings."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointFunction
from torch_geometric.nn import Aggregation, MessagePassing

from outcrop.stages.nn.core.refusal import Origin, refusal
from outcrop.stages.nn.recording.calls import Layer, Recording
from outcrop.stages.nn.recording.equivalents import RELATIONAL
from outcrop.stages.nn.recording.probe import Probe
from outcrop.stages.nn.recording.recorder import Recorder
from outcrop.stages.nn.recording.stand_ins import StandIns, tensors_of

READERS = Tensor.numpy, Tensor.tolist, Tensor.__array__
_one_at_a_time = threading.Lock()  # since `Function.apply` is replaced for the whole process


class _Methods(TorchFunctionMode):
    """Sees the methods of a tensor that call no operation."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        recorder, data = self._recorder, vars(torch._C.TensorBase)["data"]
        if not recorder.paused and function == data.__get__:
            return arguments[0].detach()
        if not recorder.paused and function == data.__set__:
            origin = recorder.call("hidden", None, (), {}).origin
            raise refusal("assigns to a tensor's `.data`", "Assign the new tensor to a name instead.", origin)
        if not recorder.paused and function in READERS:
            recorder.escape(arguments[0])
            with recorder.pausing():
                return function(*arguments, **(keywords or {}))
        return function(*arguments, **(keywords or {}))


@contextmanager
def _whole_functions(recorder: Recorder) -> Iterator[None]:
    """Record a user's autograd function as one call, so that its own backward is used."""
    original, thread = vars(torch.autograd.Function)["apply"].__func__, threading.get_ident()

    def apply(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        if recorder.paused or threading.get_ident() != thread:
            return original(kind, *arguments, **keywords)
        if kind is CheckpointFunction:  # every backward recomputes anyway
            return arguments[0](*arguments[2:])
        call = recorder.call(kind.__name__, original.__get__(kind), arguments, keywords)
        return recorder.whole_call(call, partial(original, kind, *arguments, **keywords))

    with _one_at_a_time, patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        yield


def _run_layer(
    recorder: Recorder, layer: Layer, opaque: bool, forward: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    if recorder.paused:
        return forward(*given, **named)
    recorder.modules.append(layer.name)
    try:
        arguments = dict(inspect.signature(forward).bind(*given, **named).arguments)
        if opaque:
            call = recorder.call("opaque", layer, (tensors_of(layer.module),), arguments)
            return recorder.whole_call(call, partial(forward, *given, **named))
        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor | tuple | bool)}
        call = recorder.call("layer", layer, (tensors_of(layer.module), len(recorder.calls)), tensors)
        if isinstance(result := forward(*given, **named), Tensor) and isinstance(layer.module, MessagePassing):
            with recorder.pausing():
                recorder.rename(replace(call, arguments=(recorder.use(result), *call.arguments)), result)
        return result
    finally:
        recorder.modules.pop()


def layer_name(path: str, module: nn.Module) -> str:
    return f"{path or 'model'} ({type(module).__name__})"


def _watch_layers(recorder: Recorder, model: nn.Module, opaque: Set[str]) -> None:
    for path, module in model.named_modules():
        if isinstance(module, MessagePassing | Aggregation):
            name = layer_name(path, module)
            layer = Layer(name, tuple(each.training for each in module.modules()), module)
            watched = partial(_run_layer, recorder, layer, name in opaque or type(module) in RELATIONAL, module.forward)
            vars(module)["forward"] = update_wrapper(watched, module.forward)


def _python_draws() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _refuse_draws(before: object, origin: Origin) -> None:
    if _python_draws() != before:
        cause = "comes after a draw from Python's or NumPy's random numbers"
        raise refusal(cause, "Draw with `torch.rand`, and multiply by the result.", origin)


def _record(stand_ins: StandIns, probe: Probe, opaque: Set[str], recorder: Recorder) -> Recording:
    nodes, model = probe.counts.nodes, stand_ins.model
    own = stand_ins.copies(nodes)
    with stand_ins.installed(own, nodes), torch.random.fork_rng(devices=[]), _whole_functions(recorder):
        torch.default_generator.manual_seed(probe.seed)
        _watch_layers(recorder, model, opaque)
        arrays, attributes = probe.copies(), tensors_of(model)
        with torch.inference_mode(), torch.enable_grad():
            for key, tensor in arrays.items():
                recorder.track(recorder.call("array", None, key, {}), [tensor])
            for name in (name for name in own if name in stand_ins.registered or name in stand_ins.tables):
                recorder.track(recorder.call("weight", None, (name, own[name].requires_grad), {}), [own[name]])
            before = {name: recorder.use(tensor).number for name, tensor in own.items()}
            with _Methods(recorder), recorder:
                output = probe.call(model, arrays)
            output = tree_map(recorder.use, output)
            written = {name: use for name, each in own.items() if (use := recorder.use(each)).number != before[name]}
            new = {name: each for name, each in tensors_of(model).items() if each is not attributes.get(name)}
            assigned = {name: recorder.use(each) for name, each in new.items() if each.numel() == 1}
    return Recording(probe.counts, recorder.calls, output, written, assigned, recorder.kept, recorder.in_place)


def record(stand_ins: StandIns, probe: Probe, opaque: Set[str], earlier: Sequence[int] = ()) -> Recording:
    """The layers that `opaque` names are recorded as one call each, as are those that loop over relations."""
    draws = _python_draws()
    found = _record(stand_ins, probe, opaque, Recorder(earlier, lambda origin: None))
    if (now := _python_draws()) != draws:  # find where; another thread may have drawn instead
        return _record(stand_ins, probe, opaque, Recorder(earlier, partial(_refuse_draws, now)))
    return found
