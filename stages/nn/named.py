"""The named models. They compute what PyG's `GCN`, `GraphSAGE`, `GAT`, `GIN` and `MLP` do, under the same state keys.

Each is only a forward pass. It is written in the steps that tracing finds in a user's model, and is lowered as that is.
So planning one needs neither PyG nor torch, whose memory would otherwise count against every stage before `train`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.lowering.attention import Attended
from outcrop.stages.nn.lowering.flow import EMBEDDING, LOGITS
from outcrop.stages.nn.lowering.neighbours import Greatest, Spread
from outcrop.stages.nn.lowering.norms import BatchNorm, LayerNorm
from outcrop.stages.nn.lowering.row_steps import Features, Pointwise, added, dropped, product, rectified
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.workload import Weights


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    bound: float = 0.0  # drawn uniformly within this of `centre`
    centre: float = 0.0
    trained: bool = True
    whole: bool = False  # a counter


def _glorot(*shape: int) -> Weight:
    return Weight(shape, (6 / (shape[-2] + shape[-1])) ** 0.5)


class Layer:
    """It declares its weights as it uses them."""

    def __init__(self, keys: ModelKeys, index: int, width: int, training: bool) -> None:
        self._keys, self._index, self._width, self._training = keys, index, width, training
        self._conv, self._label, self._last = f"convs.{index}.", str(index + 1), index == keys.layers - 1
        self._dropout = keys.dropout * training
        self.weights: dict[str, Weight] = {}
        self.inward, self.outward = list[str](), list[str]()  # the weights that meet its input, and its output

    def _declare(self, name: str, weight: Weight, inward: bool = False) -> str:
        self.weights[name] = weight
        self.inward += [name] * inward
        self.outward.append(name)
        return name

    def _linear(self, prefix: str, x: Step, bias: bool = True, inward: bool = True) -> Step:
        """Its weights are uniform within 1/√(input width), as in torch."""
        weight = self._declare(f"{prefix}weight", Weight((self._width, x.width), x.width**-0.5), inward)
        shift = self._declare(f"{prefix}bias", Weight((self._width,), x.width**-0.5)) if bias else None
        return product(x, weight, self._width, shift)

    def _norm(self, prefix: str, x: Step) -> Step:
        if not self._keys.norm:
            return x
        prefix, shape = prefix + "module." * (self._keys.norm == "batch"), (x.width,)
        self.weights |= {f"{prefix}weight": Weight(shape, centre=1), f"{prefix}bias": Weight(shape)}
        if self._keys.norm == "layer":
            return LayerNorm((x,), x.width, prefix)
        self.weights[f"{prefix}running_mean"] = Weight(shape, trained=False)
        self.weights[f"{prefix}running_var"] = Weight(shape, centre=1, trained=False)
        self.weights[f"{prefix}num_batches_tracked"] = Weight((), trained=False, whole=True)
        return BatchNorm((x,), x.width, prefix, training=self._training)

    def gcn(self, x: Step) -> Step:
        weight = self._declare(f"{self._conv}lin.weight", _glorot(self._width, x.width), inward=True)
        bias = self._declare(f"{self._conv}bias", Weight((self._width,)))
        return product(Spread((x,), x.width, "gcn", weighted=True, layer=self._label), weight, self._width, bias)

    def sage(self, x: Step) -> Step:
        if self._keys.aggr == "max":
            neighbours: Step = Greatest((x,), x.width, layer=self._label)
        else:
            neighbours = Spread((x,), x.width, self._keys.aggr or "mean", layer=self._label)
        return added(self._linear(f"{self._conv}lin_l.", neighbours), self._linear(f"{self._conv}lin_r.", x, False))

    def gat(self, x: Step) -> Step:
        conv, width, heads = self._conv, self._width, self._keys.heads
        channels = width if self._last else width // heads
        source, target = (self._declare(f"{conv}att_{end}", _glorot(1, heads, channels)) for end in ("src", "dst"))
        bias = self._declare(f"{conv}bias", Weight((width,)))
        weight = self._declare(f"{conv}lin.weight", _glorot(heads * channels, x.width), inward=True)
        masks = self._dropout, -self._index - 1
        attended = Attended((x,), width, heads, channels, weight, source, target, *masks, layer=self._label)
        return Pointwise((attended,), width, bias)

    def gin(self, x: Step) -> Step:
        self.weights[eps := f"{self._conv}eps"] = Weight((1,), trained=False)
        x = self._linear(f"{self._conv}nn.lins.0.", Spread((x,), x.width, "sum", eps=eps, layer=self._label))
        self.outward.clear()
        return self._linear(
            f"{self._conv}nn.lins.1.", rectified(self._norm(f"{self._conv}nn.norms.0.", x)), inward=False
        )

    def mlp(self, x: Step) -> Step:
        return self._linear(f"lins.{self._index}.", x)

    def forward(self, x: Step) -> Step:
        h: Step = getattr(self, str(self._keys.name))(x)
        if self._last:
            return h
        h = added(h, x) if self._keys.residual and self._index else h
        return dropped(rectified(self._norm(f"norms.{self._index}.", h)), self._dropout, self._index + 1)


class NamedModel(Model):
    knows_its_weights = True

    def __init__(
        self, keys: ModelKeys, source: FeatureSource, classes: int, seed: int, training: bool, embeddings: bool
    ) -> None:
        super().__init__(keys, source.width, max(1, classes), seed)  # a plan may not know the classes yet
        modes = {mode: [self._forward(mode, embeddings)] for mode in ((True, False) if training else (False,))}
        self._weights = {name: weight for layer in self._layers for name, weight in layer.weights.items()}
        self._lower(modes, source, training, {name: each.shape for name, each in self._weights.items() if each.trained})

    def _forward(self, training: bool, embeddings: bool) -> dict[str, Step]:
        widths = [*[self.keys.hidden] * (self.keys.layers - 1), self.classes]
        self._layers = [Layer(self.keys, index, width, training) for index, width in enumerate(widths)]
        x = dropped(Features((), self.features), self.keys.input_dropout * training, 0)
        for layer in self._layers:
            embedding, x = x, layer.forward(x)
        return {LOGITS: x} | ({EMBEDDING: embedding} if embeddings else {})

    def initial(self) -> Weights:
        import torch

        generator, weights = torch.Generator().manual_seed(self.seed), {}
        # The order of the draws decides what a seed gives: a layer's norms come last.
        for layer in self._layers:
            for name, weight in sorted(layer.weights.items(), key=lambda each: "norms." in each[0]):
                values = torch.empty(weight.shape, dtype=torch.float32)
                values.uniform_(weight.centre - weight.bound, weight.centre + weight.bound, generator=generator)
                weights[name] = values.long() if weight.whole else values
        return weights

    def reorder_features(self, weights: Weights, order: Sequence[int]) -> None:
        weights |= {name: weights[name][:, order] for name in self._layers[0].inward}

    def reorder_outputs(self, weights: Weights, order: Sequence[int]) -> None:
        for name in self._layers[-1].outward:
            if (weight := weights[name]).dim() == 2:  # it has the outputs' rows once for each head
                weights[name] = weight.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
            else:
                weights[name] = weight[..., order]
