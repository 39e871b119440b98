"""Trace a model, trying in turn the ways in which it may meet a probe.

Which of its tensors have a row for each node, which numbers it can take, and which layers can be followed, shows only
by running it. Whatever succeeds has passed the check against the whole model.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice, product, repeat
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Aggregation

from outcrop.pipeline.base.errors import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import Refusal, refusal
from outcrop.stages.nn.recording.probe import Probe, probes_for
from outcrop.stages.nn.recording.record import layer_name
from outcrop.stages.nn.recording.stand_ins import Reach, StandIns, has_lazy_tensors, in_modes, swapped, tensors_of
from outcrop.stages.nn.traced.equivalence import check
from outcrop.stages.nn.traced.real_size import check_at_real_size
from outcrop.stages.nn.traced.trace import Choice, Trace, make_trace

MOST_PICKS = 24


def _guessed_nodes(model: nn.Module, graph: GraphFacts) -> tuple[int, ...]:
    """Where a plan only guesses a type's nodes, take the length of the longest tensor that has the type in its name."""
    lengths = {name: len(each) for name, each in tensors_of(model).items() if not is_lazy(each) and each.dim()}
    return tuple(
        max((size for name, size in lengths.items() if each.name.lower() in name.lower()), default=0)
        if each.guessed
        else each.nodes
        for each in graph.types
    )


def _picks(choices: list[list[int]]) -> list[tuple[int, ...]]:
    """List ways to give each tensor one of the types that have its size. Most models have one table for a type."""
    ways = list(islice(product(*choices), MOST_PICKS**2))
    return sorted(ways, key=lambda way: -len(set(way)))[:MOST_PICKS]


def _stand_ins(model: nn.Module, graph: GraphFacts) -> Iterator[StandIns]:
    nodes, names, seen = _guessed_nodes(model, graph), tuple(each.name for each in graph.types), []
    found = [StandIns(model, nodes, names, reach) for reach in get_args(Reach)]
    for reaching in found if any(found[0].found) or not graph.guessed else found[::-1]:
        for picks in _picks(list(reaching.unsure.values())):
            each = replace(reaching, picks=picks)
            if each.found not in seen and (any(each.found) or each.reach == "nothing"):
                seen.append(each.found)
                yield each


@contextmanager
def _on_the_cpu(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Bring tensors to where a probe is, in place as `Module.to` does, and afterwards put them back."""
    homes = [(each, each.device) for each in tensors]
    try:
        for each, _ in homes:
            each.data = each.data.cpu()
        yield
    finally:
        for each, home in homes:
            each.data = each.data.to(home)


def _sized(stand_ins: StandIns, probe: Probe) -> StandIns:
    """Give lazy weights their shapes. Evaluation comes first, as it leaves a lazy batch norm's statistics alone."""
    model = stand_ins.model
    for modes in (in_modes(model, repeat(False)), {}):
        if has_lazy_tensors(model):
            # A lazy layer also draws its bias, which must be the model's own.
            copies = {
                name: each
                for name, each in stand_ins.copies(probe.counts.nodes).items()
                if name in stand_ins.tables or not isinstance(each, nn.Parameter)
            }
            draws = nullcontext() if modes else torch.random.fork_rng(devices=[])
            with (
                _on_the_cpu(each for name, each in stand_ins.tensors.items() if name not in copies),
                stand_ins.installed(copies, probe.counts.nodes, original=True),
                swapped(model, modes),
                torch.no_grad(),
                draws,
            ):
                probe.call(model, probe.copies())
            stand_ins = replace(stand_ins)
    return stand_ins


def _alike(model: nn.Module, name: str) -> set[str]:
    """Name a layer, or an aggregation and all that are like it, as there is one for each edge type."""
    found = {layer_name(*each): repr(each[1]) for each in model.named_modules() if isinstance(each[1], Aggregation)}
    return {name, *(each for each in found if found[each] == found.get(name))}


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
            opaque |= _alike(stand_ins.model, inside[-1])
    try:
        return check(found, differentiated)
    except InputError as error:
        raise reason or error from None


def _most_telling(errors: list[InputError]) -> InputError:
    """A model that was refused did at least run."""
    return next((each for each in errors if isinstance(each, Refusal)), errors[0])


def _on_any_probe(
    stand_ins: StandIns, graph: GraphFacts, choose: Choice, differentiated: bool, hollow: bool = False
) -> Trace:
    """A milder probe is only for a model that fails on the usual one, since it would hide some differences."""
    errors: list[InputError] = []
    for mild in (False, True):
        for probe in probes_for(stand_ins.model, graph, mild, hollow):
            try:
                return _following(_sized(stand_ins, probe), probe, choose, differentiated)
            except InputError as error:
                errors.append(error)
        if isinstance(_most_telling(errors), Refusal):
            break
    raise _most_telling(errors)


def _at_real_size(found: Trace, choose: Choice, differentiated: bool) -> Trace:
    """A model that skips an empty edge type is traced again, with that type empty on the probes too."""
    graph = found.probe.graph
    try:
        check_at_real_size(found.stand_ins, found.probe)
    except Refusal:
        if all(link.edges for link in graph.edge_types):
            raise
        found = _on_any_probe(found.stand_ins, graph, choose, differentiated, hollow=True)
        check_at_real_size(found.stand_ins, found.probe)
    for norm in found.findings.batch_norms.values():
        if norm.training and (kind := graph.types[norm.source.domain.target]).name and kind.nodes == 1:
            cause = f"is trained on the type {kind.name!r}, which has one node; that fails in PyG too"
            raise refusal(cause, "Use a layer norm.", f"batch norm {norm.prefix.rstrip('.')}")
    return found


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
            return found if graph.guessed else _at_real_size(found, choose, differentiated)
    raise _most_telling(errors)
