"""Trace a model, trying in turn the ways in which it may meet a probe.

Which of its tensors have a row for each node, which numbers it can take, and which layers can be followed, shows only
by running it. Whatever succeeds has passed the check against the whole model.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat
from typing import get_args

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from outcrop.pipeline.base.errors import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import Refusal
from outcrop.stages.nn.recording.probe import Probe, probes_for
from outcrop.stages.nn.recording.stand_ins import Reach, StandIns, has_lazy_tensors, in_modes, swapped, tensors_of
from outcrop.stages.nn.traced.equivalence import check
from outcrop.stages.nn.traced.real_size import check_at_real_size
from outcrop.stages.nn.traced.trace import Choice, Trace, make_trace


def _stand_ins(model: nn.Module, graph: GraphFacts) -> Iterator[StandIns]:
    """A plan that only guesses the number of nodes takes that of the model's longest tensor."""
    lengths = [len(each) for each in tensors_of(model).values() if not is_lazy(each) and each.dim()]
    nodes, seen = max(lengths, default=0) if graph.guessed else graph.nodes, []
    found = [StandIns(model, nodes, reach) for reach in get_args(Reach)]
    for each in found if found[0].tables or found[0].counts or not graph.guessed else found[::-1]:
        if (each.tables, each.counts) not in seen and (each.tables or each.counts or each.reach == "nothing"):
            seen.append((each.tables, each.counts))
            yield each


def _sized(stand_ins: StandIns, probe: Probe) -> StandIns:
    """Give lazy weights their shapes. Evaluation comes first, as it leaves a lazy batch norm's statistics alone."""
    model = stand_ins.model
    for modes in (in_modes(model, repeat(False)), {}):
        if has_lazy_tensors(model):
            # A lazy layer also draws its bias, which must be the model's own.
            copies = {
                name: each
                for name, each in stand_ins.copies(probe.nodes).items()
                if name in stand_ins.tables or not isinstance(each, nn.Parameter)
            }
            draws = nullcontext() if modes else torch.random.fork_rng(devices=[])
            with stand_ins.installed(copies, probe.nodes), swapped(model, modes), torch.no_grad(), draws:
                probe.call(model, probe.copies())
            stand_ins = replace(stand_ins)
    return stand_ins


def _following(stand_ins: StandIns, probe: Probe, choose: Choice, differentiated: bool) -> Trace:
    """A layer that cannot be followed is run as it is. If that is not exact either, the first reason stands."""
    opaque, reason = frozenset[str](), None
    while True:
        try:
            found = make_trace(stand_ins, probe, opaque, choose)
            break
        except Refusal as error:
            inside = [name for name in error.origin.modules if name not in opaque]
            reason = reason if reason and opaque.intersection(error.origin.modules) else error
            if not inside:
                raise reason from None
            opaque |= {inside[-1]}
    try:
        check(found, differentiated)
    except InputError as error:
        raise reason or error from None
    return found


def _most_telling(errors: list[InputError]) -> InputError:
    """A model that was refused did at least run."""
    return next((each for each in errors if isinstance(each, Refusal)), errors[0])


def _on_any_probe(stand_ins: StandIns, graph: GraphFacts, choose: Choice, differentiated: bool) -> Trace:
    """A milder probe is only for a model that fails on the usual one, since it would hide some differences."""
    errors: list[InputError] = []
    for mild in (False, True):
        for probe in probes_for(stand_ins.model, graph, mild):
            try:
                return _following(_sized(stand_ins, probe), probe, choose, differentiated)
            except InputError as error:
                errors.append(error)
        if isinstance(_most_telling(errors), Refusal):
            break
    raise _most_telling(errors)


def trace(model: nn.Module, graph: GraphFacts, choose: Choice, differentiated: bool) -> Trace:
    """Trace it in the modes that its modules are in. If it is `differentiated`, its gradients are checked too."""
    errors = []
    with torch.inference_mode(False):
        for stand_ins in _stand_ins(model, graph):
            try:
                found = _on_any_probe(stand_ins, graph, choose, differentiated)
            except InputError as error:
                errors.append(error)
                continue
            if not graph.guessed:
                check_at_real_size(found.stand_ins, found.probe)
            return found
    raise _most_telling(errors)
