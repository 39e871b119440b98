"""Stack hops into PyG's `GCN`, `GraphSAGE`, `GAT` or `GIN`; or products alone into its `MLP`.

A layer is a hop and its bias; for gin, then a norm, ReLU and a second product. Every layer but the last goes on to add
its input (with `residual`, and not the first), and to a norm, ReLU and dropout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from outcrop.stages.nn.core.model import Forward, Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.named.attention import AttentionHop
from outcrop.stages.nn.named.linear import MaxHop, NoHop, SumHop
from outcrop.stages.nn.named.norms import BatchNorm, LayerNorm
from outcrop.stages.nn.named.parts import Back, Scope, Weight, activate
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add, Linear

if TYPE_CHECKING:
    from torch import Tensor


def _glorot(*shape: int) -> Weight:
    return Weight(shape, (6 / (shape[-2] + shape[-1])) ** 0.5)


class Layer:
    def __init__(self, keys: ModelKeys, index: int, inward: int, outward: int, once: bool, compact: bool) -> None:
        self.keys, self.last, self.outward = keys, index == keys.layers - 1, outward
        self.residual = keys.residual and index > 0 and not self.last
        self.weights: dict[str, Weight] = {}
        self.inner_norm = self.second = None
        conv = f"convs.{index}."
        self.hop: SumHop | AttentionHop | NoHop
        self.reach = int(keys.name != "mlp")
        if keys.name == "gcn":
            self.hop = SumHop(inward, outward, "gcn", f"{conv}lin.weight", None, None, once, compact)
            self.bias = f"{conv}bias"
            self.weights = {self.hop.weight: _glorot(outward, inward), self.bias: Weight((outward,))}
        elif keys.name == "gat":
            channels = outward if self.last else outward // keys.heads
            self.hop = AttentionHop(inward, keys.heads, channels, self.last, keys.dropout, conv)
            self.bias = f"{conv}bias"
            self.weights = {f"{conv}att_{side}": _glorot(1, keys.heads, channels) for side in ("src", "dst")}
            self.weights |= {self.bias: Weight((outward,)), f"{conv}lin.weight": _glorot(self.hop.width, inward)}
        elif keys.name == "mlp":
            weight, self.bias = self._linear(f"lins.{index}.", inward)
            self.hop = NoHop(inward, outward, weight)
        elif keys.name == "sage":
            weight, self.bias = self._linear(f"{conv}lin_l.", inward)
            self.weights[root := f"{conv}lin_r.weight"] = self.weights[weight]
            kind = MaxHop if keys.aggr == "max" else SumHop
            self.hop = kind(inward, outward, "sum" if keys.aggr == "sum" else "mean", weight, root, None, once, compact)
        else:
            self.weights[eps := f"{conv}eps"] = Weight((1,), trained=False)
            weight, self.bias = self._linear(f"{conv}nn.lins.0.", inward)
            self.hop = SumHop(inward, outward, "sum", weight, None, eps, once, compact)
            self.second, self.inner_norm = self._linear(f"{conv}nn.lins.1.", outward), self._norm(f"{conv}nn.norms.0.")
        self.norm = None if self.last else self._norm(f"norms.{index}.")

    def _linear(self, prefix: str, inward: int) -> tuple[str, str]:
        """Its weights are uniform within 1/√(input width), as in torch."""
        self.weights[f"{prefix}weight"] = Weight((self.outward, inward), inward**-0.5)
        self.weights[f"{prefix}bias"] = Weight((self.outward,), inward**-0.5)
        return f"{prefix}weight", f"{prefix}bias"

    def _norm(self, prefix: str) -> LayerNorm | None:
        if not self.keys.norm:
            return None
        norm = (
            BatchNorm(self.outward, f"{prefix}module.")
            if self.keys.norm == "batch"
            else LayerNorm(self.outward, prefix)
        )
        self.weights |= norm.weights()
        return norm

    @property
    def batch_norms(self) -> list[BatchNorm]:
        return [norm for norm in (self.inner_norm, self.norm) if isinstance(norm, BatchNorm)]

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        """A batch norm in training needs the hop for every node, and gives every node a gradient."""
        training = scope.program.training
        wide = replace(scope, hops=ALL) if training and self.batch_norms else scope
        total, hop_back = self.hop.forward(wide, source)
        backs: list[Back] = []

        def then(output: str, back: Back) -> str:
            backs.append(back)
            return output

        def finish(
            scope: Scope, name: str, bias: str | None, norm: LayerNorm | None, relu: bool, dropout: float
        ) -> str:
            value = total
            if norm:
                value, bias = then(*activate(wide, value, f"{name}.biased", bias, False)), None
                value = then(*norm.forward(scope, value))
            return then(*activate(scope, value, name, bias, relu, dropout))

        bias, inner = self.bias, scope if self.last else wide
        if self.second:
            hidden, (weight, bias) = finish(inner, "inner", bias, self.inner_norm, True, 0), self.second
            second = Linear((hidden,), scope.name("second"), (weight,))

            def second_back(gradient: str) -> str:
                inner.weight_gradient(weight, gradient, hidden)
                return inner.add(second.backward(gradient, f"d{hidden}"), self.outward)

            total = then(inner.add(second, self.outward), second_back)
        skipped: list[str] = []
        if self.residual:

            def skip_back(gradient: str) -> str:
                skipped.append(gradient)
                return gradient

            total = then(wide.add(Add((total, source), scope.name("skipped")), self.outward), skip_back)
        dropout = 0 if self.last else self.keys.dropout * training
        output = finish(scope, "logits" if self.last else "h", bias, self.norm, not self.last, dropout)

        def back(gradient: str) -> str:
            for each in (*reversed(backs), hop_back):
                gradient = each(gradient)
            return (
                wide.add(Add((gradient, *skipped), scope.name("dboth")), self.outward, self.reach)
                if skipped
                else gradient
            )

        return output, back


class NamedModel(Model):
    knows_its_weights = True

    def __init__(self, keys: ModelKeys, features: FeatureSource, classes: int, seed: int, repeated: bool) -> None:
        super().__init__(keys, features.width, max(1, classes), seed)  # a plan may not know the classes yet
        self._source, sparse = features, features.by_column
        widths = [self.features, *[keys.hidden] * (keys.layers - 1), self.classes]
        # Far wider features cost more to aggregate and store once than their narrow products do every epoch.
        once = repeated and not (keys.input_dropout or sparse) and (widths[0] <= 2 * widths[1] or keys.aggr == "max")
        self.layers = [
            Layer(keys, i, widths[i], widths[i + 1], once and i == 0, features.compact and i == 0)
            for i in range(keys.layers)
        ]
        self._weights = {name: weight for layer in self.layers for name, weight in layer.weights.items()}
        self.shapes = {name: weight.shape for name, weight in self._weights.items() if weight.trained}
        self.may_recompute = keys.name == "gat"
        hop = self.layers[0].hop
        self._first = frozenset(filter(None, [hop.weight, getattr(hop, "root", None)]))  # they meet the features
        if sparse:
            self.by_column = self._first

    def initial(self) -> dict[str, Tensor]:
        import torch

        generator, weights = torch.Generator().manual_seed(self.seed), {}
        for name, weight in self._weights.items():
            values = torch.empty(weight.shape, dtype=torch.float32)
            values.uniform_(weight.centre - weight.bound, weight.centre + weight.bound, generator=generator)
            weights[name] = values.long() if weight.whole else values
        return weights

    def reorder_features(self, weights: dict[str, Tensor], order: Sequence[int]) -> None:
        weights |= {name: weights[name][:, order] for name in self._first}

    def reorder_outputs(self, weights: dict[str, Tensor], order: Sequence[int]) -> None:
        for name in self.layers[-1].second or self.layers[-1].weights:
            if (weight := weights[name]).dim() == 2:  # it has the outputs' rows once for each head
                weights[name] = weight.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
            else:
                weights[name] = weight[..., order]

    def update_statistics(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        for layer in self.layers:
            for norm in layer.batch_norms:
                norm.update(weights, sums)

    def setup(self) -> list[Program]:
        hop = self.layers[0].hop
        if not isinstance(hop, SumHop) or not hop.aggregated_once:
            return []
        program = Program("setup", None)
        hop.across_features(Scope(program, self._source, 1, ALL, False))
        return [program]

    def forward(self, program: Program, recompute: bool = False) -> Forward:
        hops, scopes, dropout = 0, list[Scope](), self.keys.input_dropout * program.training
        for number, layer in reversed(list(enumerate(self.layers, 1))):
            scopes.insert(0, Scope(program, self._source, number, hops, recompute, dropout))
            hops = ALL if program.training and layer.batch_norms else hops + layer.reach
        hop, source = self.layers[0].hop, self._source.stored(program)
        if not (isinstance(hop, SumHop) and hop.aggregated_once):
            source = self._source.rows(program, hops)
        elif hop.root:  # only the layer's own rows are read
            source = self._source.rows(program, scopes[0].hops)
        if dropout or hop.reads_source_in_slabs:
            source = self._source.staged(program, source, hops, dropout)
        embedding, backs = source, list[Back]()
        for layer, scope in zip(self.layers, scopes, strict=True):
            embedding, (source, back) = source, layer.forward(scope, source)
            backs.append(back)

        def backward(gradient: str) -> None:
            for back in reversed(backs):
                gradient = back(gradient)

        return Forward(embedding, source, backward)
