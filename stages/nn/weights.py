"""Save a model's weights as a state dict, and load them."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.name_matches import feature_names, match_features
from outcrop.stages.runtime.program.workload import Weights

WEIGHTS_FILE = "weights.pt"


def save_tensors(value: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch's own complaint hides the system's, such as a full disk
        raise error.__context__ or error from None


def save_weights(model: Model, weights: Weights, path: Path) -> None:
    state = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    save_tensors(state | {alias: state[name] for alias, name in model.aliases().items()}, path)


def load_weights(model: Model, path: Path) -> Weights:
    advice = "Save a model's state_dict() with torch.save."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a state dict of plain tensors. {advice}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is not a state dict: it holds more than tensors by name. {advice}")
    like = model.initial()
    shapes = {name: tuple(like[model.aliases().get(name, name)].shape) for name in [*like, *model.aliases()]}
    for name in {**shapes, **state}:
        found, wanted = tuple(state[name].shape) if name in state else None, shapes.get(name)
        if found != wanted:
            raise InputError(
                f"{path} has {'nothing' if found is None else found} for {name!r}, where this "
                f"{model.keys.name or model.keys.path} with {model.features} features and {model.classes} outputs has "
                f"{'nothing' if wanted is None else wanted}. Make `model` match the saved one."
            )
        if not state[name].isfinite().all():
            raise InputError(f"{path}: {name!r} holds a NaN or an infinity. Start from other weights.")
    model.check_state(state, str(path))
    return {name: state[name].detach().to(like[name].dtype, copy=True).contiguous() for name in like}


def trained_weights(model: Model, trained: Result, graph: Result, say: Callable[[str], None]) -> Weights:
    """Load the weights of a `train` result, and fit them or the model to the order of the graph's features."""
    order, weights = match_features(trained, graph), load_weights(model, trained.file(WEIGHTS_FILE))
    if order:
        model.reorder_features(weights, order)
        say("the features come in another order than in training, and are matched by name")
    elif bool(feature_names(trained)) != bool(feature_names(graph)):
        say("the features are matched by position, since those of the model or of the graph have no names")
    return weights
