"""One convolution of a named model, for one edge type, under PyG's state keys."""

from dataclasses import dataclass

from outcrop.stages.graph.edge_sets import EdgeSet
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.lowering.attention import Attended
from outcrop.stages.nn.lowering.neighbours import Greatest, Spread
from outcrop.stages.nn.lowering.norms import BatchNorm, LayerNorm
from outcrop.stages.nn.lowering.relations import Bases, Matrices, Stacked
from outcrop.stages.nn.lowering.row_steps import Magnified, Pointwise, added, product, rectified
from outcrop.stages.nn.lowering.step import Step

STREAMS = 256  # of dropout masks, for each node type and each edge type: more than there can be layers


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
    """It declares its weights as it uses them.

    A convolution takes the prefix of its keys, the rows of its edges' sources, those of their targets, and the edges.
    """

    def __init__(self, keys: ModelKeys, index: int, width: int, training: bool, typed: bool) -> None:
        self._keys, self.index, self.width, self._training, self._typed = keys, index, width, training, typed
        self.label, self.last, self.dropout = str(index + 1), index == keys.layers - 1, keys.dropout * training
        self.weights: dict[str, Weight] = {}
        self.inward: dict[str, int] = {}  # the weights that meet its input, and their axis
        self.outward: dict[str, int] = {}  # those that meet its output, and their axis
        self.batch_norms: list[Step] = []

    def _declare(self, name: str, weight: Weight, inward: bool = False, axes: tuple[int, int] = (1, 0)) -> str:
        self.weights[name], self.outward[name] = weight, axes[1]
        self.inward |= {name: axes[0]} if inward else {}
        return name

    def _linear(self, prefix: str, x: Step, bias: bool = True, inward: bool = True) -> Step:
        """Its weights are uniform within 1/√(input width), as in torch."""
        weight = self._declare(f"{prefix}weight", Weight((self.width, x.width), x.width**-0.5), inward)
        shift = self._declare(f"{prefix}bias", Weight((self.width,), x.width**-0.5)) if bias else None
        return product(x, weight, self.width, shift)

    def norm(self, prefix: str, x: Step) -> Step:
        if not self._keys.norm:
            return x
        prefix, shape = prefix + "module." * (self._keys.norm == "batch"), (x.width,)
        self.weights |= {f"{prefix}weight": Weight(shape, centre=1), f"{prefix}bias": Weight(shape)}
        if self._keys.norm == "layer":
            return LayerNorm((x,), x.width, prefix)
        self.weights[f"{prefix}running_mean"] = Weight(shape, trained=False)
        self.weights[f"{prefix}running_var"] = Weight(shape, centre=1, trained=False)
        self.weights[f"{prefix}num_batches_tracked"] = Weight((), trained=False, whole=True)
        self.batch_norms.append(BatchNorm((x,), x.width, prefix, training=self._training))
        return self.batch_norms[-1]

    def gcn(self, conv: str, x: Step, own: Step, edges: EdgeSet) -> Step:
        weight = self._declare(f"{conv}lin.weight", _glorot(self.width, x.width), True)
        bias = self._declare(f"{conv}bias", Weight((self.width,)))
        spread = Spread((x,), x.width, "gcn", weighted=True, layer=self.label, edges=edges)
        return product(spread, weight, self.width, bias)

    def sage(self, conv: str, x: Step, own: Step, edges: EdgeSet) -> Step:
        if self._keys.aggr == "max":
            neighbours: Step = Greatest((x,), x.width, layer=self.label, edges=edges)
        else:
            neighbours = Spread((x,), x.width, self._keys.aggr or "mean", layer=self.label, edges=edges)
        return added(self._linear(f"{conv}lin_l.", neighbours), self._linear(f"{conv}lin_r.", own, False))

    def gat(self, conv: str, x: Step, own: Step, edges: EdgeSet) -> Step:
        """Between node types, each end is projected apart, and no loops are added."""
        width, heads, inputs = self.width, self._keys.heads, [x]
        channels = width if self.last else width // heads
        vectors = [
            self._declare(f"{conv}att_{end}", _glorot(1, heads, channels), axes=(0, 2)) for end in ("src", "dst")
        ]
        bias = self._declare(f"{conv}bias", Weight((width,)))
        ends = ("lin_src", "lin_dst") if self._typed and not self._keys.shared_projection else ("lin", "lin")
        weight = self._declare(f"{conv}{ends[0]}.weight", _glorot(heads * channels, x.width), True)
        if self._typed:
            own_weight = self._declare(f"{conv}{ends[1]}.weight", _glorot(heads * channels, own.width), True)
            inputs.append(product(own, own_weight, heads * channels))
        shape, masks = (width, heads, channels), (self.dropout, -self.index - 1 - STREAMS * edges.number)
        attended = Attended(
            tuple(inputs),
            *shape,
            weight,
            vectors[0],
            vectors[1],
            *masks,
            not self._typed,
            layer=self.label,
            edges=edges,
        )
        return Pointwise((attended,), width, bias)

    def gin(self, conv: str, x: Step, own: Step, edges: EdgeSet) -> Step:
        self.weights[eps := f"{conv}eps"] = Weight((1,), trained=False)
        total: Step = Spread((x,), x.width, "sum", eps=eps if own is x else None, layer=self.label, edges=edges)
        total = total if own is x else added(total, Magnified((own,), x.width, eps))
        hidden = rectified(self.norm(f"{conv}nn.norms.0.", self._linear(f"{conv}nn.lins.0.", total)))
        for name in ("weight", "bias"):
            del self.outward[f"{conv}nn.lins.0.{name}"]
        return self._linear(f"{conv}nn.lins.1.", hidden, inward=False)

    def mlp(self, x: Step, own: str) -> Step:
        return self._linear(f"lins.{self.index}.{own}", x)

    def rgcn(self, x: Step, relations: int) -> tuple[Matrices, str, str]:
        """Return the relations' matrices, the root's weight and the bias, which all node types share."""
        conv, bases = f"convs.{self.index}.", self._keys.bases
        weight = self._declare(f"{conv}weight", _glorot(bases or relations, x.width, self.width), True, (1, 2))
        if bases:
            self.weights[f"{conv}comp"] = _glorot(relations, bases)
        root = self._declare(f"{conv}root", _glorot(x.width, self.width), True, (0, 1))
        bias = self._declare(f"{conv}bias", Weight((self.width,)))
        return Bases(weight, f"{conv}comp") if bases else Stacked(weight), root, bias
