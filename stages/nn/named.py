"""The named models. They are PyG's `GCN`, `GraphSAGE`, `GAT`, `GIN`, `MLP` and `RGCNConv`, under the same state keys.

On node types, the first four are what `to_hetero` makes of them: a convolution for each edge type, and their sum.

Each is only a forward pass. It is written in the steps that tracing finds in a user's model, and is lowered as that is.
So planning one needs neither PyG nor torch, whose memory would otherwise count against every stage before `train`.
"""

from collections import defaultdict
from collections.abc import Sequence

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.edge_sets import edge_sets
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.lowering.flow import EMBEDDING
from outcrop.stages.nn.lowering.relations import Relational
from outcrop.stages.nn.lowering.row_steps import Features, added, dropped, product, rectified
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.nn.named_layers import STREAMS, Layer
from outcrop.stages.runtime.program.derived import Derived
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.workload import Weights

ByType = dict[int, Step]

_AS_PYG_KEYS = str.maketrans(" -:", "___")


def _key(*names: str) -> str:
    """Return what `to_hetero` puts into the keys of a node type's or an edge type's copy of a module."""
    return "__".join(names).translate(_AS_PYG_KEYS) + "." if any(names) else ""


def _check_types(keys: ModelKeys, graph: GraphFacts, domains: Sequence[int]) -> None:
    """Refuse what `to_hetero` cannot build."""
    for number, link in enumerate(graph.links):
        if keys.name == "gcn" and link.source != link.target:
            raise InputError(
                f"gcn needs both ends of an edge to be of one type, and {graph.triple(number)} joins two. "
                "Use sage or gat."
            )
    needed = range(len(graph.types)) if keys.layers > 1 else domains
    if unreached := sorted(set(needed) - {link.target for link in graph.links}):
        sends = any(link.source == unreached[0] for link in graph.links)
        advice = "Give ingest `undirected: true`, which adds each edge type's reverse" if sends else "Leave it out"
        raise InputError(
            f"the node type {graph.types[unreached[0]].name!r} receives no edge, so a layer of {keys.name} gives it "
            f"no rows. {advice}, or use rgcn."
        )


class NamedModel(Model):
    knows_its_weights = True

    def __init__(
        self,
        keys: ModelKeys,
        source: FeatureSource,
        classes: int,
        seed: int,
        training: bool,
        embeddings: bool,
        target: int,
        decoder: Decoder | None,
    ) -> None:
        self._graph = graph = source.graph
        classes = max(1, classes)  # a plan may not know them yet
        super().__init__(keys, source.width, classes, seed, graph, target, decoder)
        if graph.node_types and keys.name not in ("mlp", "rgcn"):
            _check_types(keys, graph, self.domains)
        ends = {end for link in graph.links for end in (link.source, link.target) if keys.name != "mlp"}
        widths = {domain: graph.types[domain].features for domain in sorted({*self.domains, *ends})}
        self._inputs = {domain: Features((), width, on=domain) if width else None for domain, width in widths.items()}
        modes = {mode: [self._forward(mode, embeddings)] for mode in ((True, False) if training else (False,))}
        self._weights = {name: weight for layer in self._layers for name, weight in layer.weights.items()}
        self._lower(modes, source, training, {name: each.shape for name, each in self._weights.items() if each.trained})

    def check(self) -> None:
        if bare := [self._graph.types[domain].name for domain, rows in self._inputs.items() if rows is None]:
            what = f"the node type {bare[0]!r}" if bare[0] else "the graph"
            raise InputError(f"{what} has no features. Give `features` to ingest, or `embedding: 64` to `model`.")

    def _forward(self, training: bool, embeddings: bool) -> dict[str, Step]:
        out = (self.keys.out or self.keys.hidden) if self.decoder else self.classes
        widths, typed = [*[self.keys.hidden] * (self.keys.layers - 1), out], bool(self._graph.node_types)
        self._layers = [Layer(self.keys, index, width, training, typed) for index, width in enumerate(widths)]
        known = max((rows.width for rows in self._inputs.values() if rows), default=1)  # for a plan that lacks some
        x = {
            domain: dropped(
                rows or Features((), known, on=domain), self.keys.input_dropout * training, STREAMS * domain
            )
            for domain, rows in self._inputs.items()
        }
        for layer in self._layers:
            before, x = x, self._convolve(layer, x)
            x = x if layer.last else {domain: self._finish(layer, x[domain], before[domain]) for domain in x}
        # As in PyG, a batch norm's running statistics move even where its rows cannot reach the target.
        norms = {each.key: each for layer in self._layers for each in layer.batch_norms if training and typed}
        return self._ends(x) | ({EMBEDDING: (x if self.decoder else before)[self.target]} if embeddings else {}) | norms

    def _convolve(self, layer: Layer, x: ByType) -> ByType:
        graph, name = self._graph, str(self.keys.name)
        if name == "mlp":
            return {domain: layer.mlp(rows, self._own(domain)) for domain, rows in x.items()}
        if name == "rgcn":
            return self._relate(layer, x)
        terms = defaultdict(list)
        for edges in edge_sets(graph)[: len(graph.links)]:
            if name == "gin" or self.keys.shared_projection:
                self._check_widths({end: x[end] for end in (edges.source, edges.target)})
            prefix = f"convs.{layer.index}.{_key(*graph.triple(edges.number))}"
            terms[edges.target].append(getattr(layer, name)(prefix, x[edges.source], x[edges.target], edges))
        return {domain: added(*each) if each[1:] else each[0] for domain, each in terms.items()}

    def _relate(self, layer: Layer, x: ByType) -> ByType:
        """On node types, this is `RGCNConv` on `to_homogeneous()`, whose relations are the edge types."""
        self._check_widths(x)
        graph = self._graph
        matrices, root, bias = layer.rgcn(x[self.target], max(1, graph.relations))
        terms = {domain: [product(x[domain], Derived.of(root, transposed=True), layer.width, bias)] for domain in x}
        for edges in (each for each in edge_sets(graph) if each.pool < 0):
            mixed = edges.number >= len(graph.edge_types) and graph.relations
            rows, relation = (x[edges.source],), None if mixed else edges.number
            step = Relational(rows, layer.width, matrices, "mean", relation, layer=layer.label, edges=edges)
            terms[edges.target].insert(0, step)
        return {domain: added(*each) if each[1:] else each[0] for domain, each in terms.items()}

    def _check_widths(self, x: ByType) -> None:
        if len({each.width for each in x.values()}) > 1 and not any(each.guessed_width for each in self._graph.types):
            widths = ", ".join(f"{self._graph.types[domain].name} {each.width}" for domain, each in x.items())
            raise InputError(
                f"{self.keys.name} treats the rows of different node types alike, and their widths differ: {widths}. "
                "Make them equal, as `model.embedding` can for types with no features, or use sage."
            )

    def _own(self, domain: int) -> str:
        """Return the part of a key that names a node type. An mlp has none unless it serves two types."""
        return _key(self._graph.types[domain].name) * (self.keys.name != "mlp" or len(self.domains) > 1)

    def _finish(self, layer: Layer, h: Step, x: Step) -> Step:
        h = added(h, x) if self.keys.residual and layer.index else h
        stream = layer.index + 1 + STREAMS * h.domain
        return dropped(rectified(layer.norm(f"norms.{layer.index}.{self._own(h.domain)}", h)), layer.dropout, stream)

    def _first_weights(self) -> Weights:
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
        for name, axis in self._layers[0].inward.items():
            weights[name] = weights[name].movedim(axis, 0)[list(order)].movedim(0, axis)

    def reorder_outputs(self, weights: Weights, order: Sequence[int]) -> None:
        if self.decoder:
            return super().reorder_outputs(weights, order)
        for name, axis in self._layers[-1].outward.items():
            by_head = weights[name].movedim(axis, 0).unflatten(0, (-1, len(order)))  # gat has the outputs for each head
            weights[name] = by_head[:, list(order)].flatten(0, 1).movedim(0, axis)
