"""Save a model's weights as a state dict, and load them. Its tables stay on disk."""

import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outcrop.pipeline.stage import Context, InputError, Result
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.decoder_weights import decoder_draws
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.state_files import (
    Rows,
    StackedRows,
    load_state,
    not_finite,
    save_state,
    saved_rows,
    untouched,
)
from outcrop.stages.nn.name_matches import feature_names, match_features, reads_features
from outcrop.stages.nn.table_rows import DrawnRows, trained_embedding
from outcrop.stages.runtime.program.workload import Weights

WEIGHTS_FILE = "weights.pt"


class Start(NamedTuple):
    """What a model starts from."""

    weights: Weights
    tables: dict[str, Rows]  # in ingest order


def initial_weights(model: Model) -> Start:
    rows = {
        name: DrawnRows(table, model.seed) if table.is_embedding else model.initial_rows(name)
        for name, table in model.tables.items()
    }
    return Start(model.initial(), rows)


def save_weights(model: Model, weights: Weights, tables: Mapping[str, Rows], path: Path) -> None:
    state = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    own = {name: rows for name, rows in tables.items() if not model.tables[name].is_embedding}
    shapes = {name: model.tables[name].shape for name in own} | {key: model.stacked_shape(key) for key in model.stacked}
    own |= {key: StackedRows([tables[name] for name in names]) for key, names in model.stacked.items()}
    state |= {name: torch.from_numpy(untouched(shape)) for name, shape in shapes.items()}
    save_state(state | {alias: state[name] for alias, name in model.aliases().items()}, own, path)


def _read_state(path: Path, left: Sequence[str]) -> dict[str, Tensor]:
    advice = "Save a model's state_dict() with torch.save."
    try:
        state = load_state(path, left)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a state dict of plain tensors. {advice}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is not a state dict: it holds more than tensors by name. {advice}")
    return state


def shares_projections(path: Path, tables: Sequence[str]) -> bool:
    """Tell whether a saved GAT has one matrix for both ends of an edge, as `GAT(-1, ...)` has."""
    return any(name.endswith(".lin.weight") for name in _read_state(path, tables))


def load_weights(model: Model, path: Path, ignored: Collection[str] = ()) -> Start:
    """The file may leave out the decoder, and what `model.embedding` asks for. Those are then drawn from the seed."""
    (like, tables), aliases = initial_weights(model), model.aliases()
    left = [*(name for name in (*tables, *aliases) if aliases.get(name, name) in tables), *model.stacked]
    state = {name: each for name, each in _read_state(path, left).items() if name not in ignored}
    if state.keys().isdisjoint(model.decoder_draws):
        state |= {name: like[name] for name in model.decoder_draws}
    shapes = {name: tuple(each.shape) for name, each in like.items()}
    shapes |= {name: each.shape for name, each in model.tables.items() if name in state or not each.is_embedding}
    shapes |= {key: model.stacked_shape(key) for key in model.stacked.keys() & state}
    shapes |= {alias: shapes[name] for alias, name in aliases.items()}
    for name in {**shapes, **state}:
        found, wanted = tuple(state[name].shape) if name in state else None, shapes.get(name)
        if found != wanted:
            features = "" if model.graph.node_types or not model.features else f"{model.features} features and "
            raise InputError(
                f"{path} has {'nothing' if found is None else found} for {name!r}, where this "
                f"{model.keys.name or model.keys.path} with {features}{model.width} outputs has "
                f"{'nothing' if wanted is None else wanted}. Make `model` match the saved one."
                + " If its sizes are lazy, call it once before you save it."
                * (found is None)
            )
        if name not in left and not state[name].isfinite().all():
            raise not_finite(path, name)
    model.check_state({name: state[name] for name in like}, str(path))
    weights = {name: state[name].detach().to(like[name].dtype, copy=True).contiguous() for name in like}
    for key in model.stacked.keys() & state:
        names = model.stacked[key]
        state |= dict(zip(names, state[key].split([model.tables[name].shape[0] for name in names]), strict=True))
    return Start(weights, tables | {name: saved_rows(path, name, state[name]) for name in tables.keys() & state})


def _other_decoder(model: Model, trained: Result) -> Collection[str]:
    """Name the weights of a result's decoder, if the model has none like it."""
    if not (known := trained.facts.get("decoder")):
        return ()
    theirs, ours = Decoder(**known | {"source": 0, "target": 0}), model.decoder
    return () if ours and replace(ours, source=0, target=0) == theirs else decoder_draws(theirs, 1, 1)


def trained_weights(model: Model, trained: Result, context: Context, goes_on: bool) -> Start:
    """Load the weights of a `train` result, and fit them or the model to the stage's input.

    Features are matched by name, and an embedding's rows by id. Only where training `goes_on` may a node be new.
    Rank 0 alone matches the rows, since `by_position` reads no other rank's.
    """
    graph = context.inputs["input"]
    order, ignored = match_features(trained, graph), _other_decoder(model, trained)
    weights, tables = load_weights(model, trained.file(WEIGHTS_FILE), [*ignored, *model.stacked])
    if ignored:
        context.say(f"{trained.origin['stage']!r} has another decoder, so only its encoder is taken")
    if order:
        model.reorder_features(weights, order)
        context.say("the features come in another order than in training, and are matched by name")
    elif reads_features(trained) and bool(feature_names(trained)) != bool(feature_names(graph)):
        context.say("the features are matched by position, since those of the model or of the graph have no names")
    for name, table in model.tables.items():
        if table.is_embedding and context.ranks.leads:
            tables[name] = trained_embedding(context, trained, table, model.seed if goes_on else None)
    return Start(weights, tables)
