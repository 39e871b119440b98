"""A model's weights: drawn as PyG draws them, or read from a state dict."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from outcrop.pipeline.errors import InputError
from outcrop.stages.train.models import Model

Weights = dict[str, Tensor]


def draw_weights(model: Model, seed: int) -> Weights:
    """GCN has Glorot weights and zero biases. SAGE is uniform within 1/√(input width), like torch's Linear."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in model.layers:
        for name in filter(None, (layer.weight, layer.bias, layer.root)):
            if model.keys.name == "gcn":
                bound = 0 if name == layer.bias else (6 / (layer.inward + layer.outward)) ** 0.5
            else:
                bound = layer.inward**-0.5
            weights[name] = torch.empty(model.shapes[name], dtype=torch.float32).uniform_(
                -bound, bound, generator=generator
            )
    return weights


def load_weights(model: Model, path: Path) -> Weights:
    advice = "Save a model's state_dict() with torch.save."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a state dict of plain tensors. {advice}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is not a state dict: it holds more than tensors by name. {advice}")
    for name in {**model.shapes, **state}:
        found, wanted = tuple(state[name].shape) if name in state else None, model.shapes.get(name)
        if found != wanted:
            raise InputError(
                f"{path} has {found or 'nothing'} for {name!r}, where this {model.keys.name} with {model.features} "
                f"features and {model.classes} classes has {wanted or 'nothing'}. Make `model` match the saved one."
            )
        if not state[name].isfinite().all():
            raise InputError(f"{path}: {name!r} holds a NaN or an infinity. Start from other weights.")
    return {name: state[name].detach().to(torch.float32, copy=True).contiguous() for name in model.shapes}
