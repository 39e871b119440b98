"""Plan a chain of factors from their facts alone: check them, find the cheapest order, and estimate the product."""

from collections.abc import Mapping
from dataclasses import replace

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Estimate, Facts, InputError, Resources
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import refuse_types
from outcrop.stages.multiply import Multiply, product_memory

Tree = int | tuple["Tree", "Tree"]  # a factor's place in the chain, or a product
WRITING = 4  # what an entry of a product costs, in multiplications
MOST_GROWTH = 16  # a plan assumes at most this many times the factors' edges. The run measures before it begins


def leaves(tree: Tree) -> list[int]:
    return [tree] if isinstance(tree, int) else leaves(tree[0]) + leaves(tree[1])


class Chain:
    def __init__(self, stage: Multiply, inputs: Mapping[str, Facts]) -> None:
        self.stage, self.names = stage, stage.references()
        self.facts = {key: GraphFacts(**each) for key, each in inputs.items()}
        for each in self.facts.values():
            refuse_types(each, "multiply")
        self.graphs = [self.facts[key] for key in stage.graph_keys]
        # The result has this one's nodes, in its order, with its labels and splits.
        described = [key for key, each in self.facts.items() if each.features or each.labels != "none"]
        self.base = list(self.facts)[-1] if stage.propagates or not described else described[-1]
        self.nodes = self.facts[self.base].nodes
        for key, each in self.facts.items():
            if each.members or each.span:
                raise InputError(
                    f"{self.names[key]!r} is compressed, so its product would not be exact. Name the full graph."
                )
            rough = any(facts.guessed or facts.index_bytes for facts in (each, self.facts[self.base]))
            if each.nodes != self.nodes and not rough:
                raise self.other_nodes(key, f"it has {each.nodes:,}, and the other {self.nodes:,}")
        if stage.propagates and not self.facts[self.base].features:
            raise InputError(f"{self.names[self.base]!r} has no features. Give `features` to the stage that makes it.")
        if stage.propagates and (pairs := self.facts[self.base].pairs):
            for key in (key for key, each in self.facts.items() if each.pairs != pairs):
                raise InputError(
                    f"{self.names[self.base]!r} has held-out edges, which the features would learn of along "
                    f"{self.names[key]!r}. Take the factors and the features from the same `split_edges`."
                )

    @property
    def aligning_bytes(self) -> int:
        """Return what matching the ids of different graphs takes."""
        return self.facts[self.base].index_bytes * (len(set(self.names.values())) > 1)

    def other_nodes(self, key: str, how: str) -> InputError:
        return InputError(
            f"{self.names[key]!r} has other nodes than {self.names[self.base]!r}: {how}. "
            "Ingest both with the same `nodes`."
        )

    def order(self) -> tuple[Tree, float]:
        """Return the cheapest order, and the product's entries, supposing that edges fall at random."""
        loops = self.nodes * (self.stage.normalize == "gcn")
        known: dict[tuple[int, int], tuple[float, float, Tree]] = {  # by range: cost, entries and order
            (index, index + 1): (0, graph.edges + loops, index) for index, graph in enumerate(self.graphs)
        }
        for length in range(2, len(self.graphs) + 1):
            for low in range(len(self.graphs) - length + 1):
                options = []
                for cut in range(low + 1, low + length):
                    left, right = known[low, cut], known[cut, low + length]
                    entries = min(work := left[1] * right[1] / self.nodes, self.nodes**2)
                    options.append((left[0] + right[0] + work + WRITING * entries, entries, (left[2], right[2])))
                known[low, low + length] = min(options, key=lambda option: option[0])
        _, entries, tree = known[0, len(self.graphs)]
        return tree, entries

    def spelt(self, tree: Tree) -> str:
        if isinstance(tree, int):
            return self.stage.factors[tree]
        return " × ".join(self.spelt(side) if isinstance(side, int) else f"({self.spelt(side)})" for side in tree)

    def product_facts(self, edges: int, same: bool) -> GraphFacts:
        """`same` says that all factors are one graph. In a power past the second, rounding breaks the symmetry."""
        symmetric_power = same and self.graphs[0].symmetric and len(self.graphs) <= 2
        symmetric = symmetric_power and self.stage.normalize != "mean" and not self.stage.prunes
        # A product's edges are new ones.
        base = replace(self.facts[self.base], edge_features=0, relations=0, inverses=False, pairs=None, rows=())
        return replace(base, edges=edges, weighted=True, symmetric=symmetric, parts=1, bands=1)

    def project(self, buffers: int, resources: Resources) -> Estimate:
        (tree, entries), right = self.order(), self.graphs[-1]
        edges = min(
            entries,
            MOST_GROWTH * sum(graph.edges for graph in self.graphs),
            self.nodes * (self.stage.top_k or self.nodes),
        )
        shares = product_memory.share(
            buffers - LEAST_ROOM, resources.thread_count(), self.nodes, right.edges, 8, resources.names_gpu
        )
        gpu = resources.names_gpu and not resources.cluster and choose_device(resources).gpu
        return Estimate(
            self.product_facts(int(edges), len(set(self.stage.factors)) == 1).with_(),
            schedule=f"{self.spelt(tree)} on {'a GPU' if resources.names_gpu else 'the CPU'}; the size is a guess",
            least_buffers=max(product_memory.least_bytes(self.facts[self.base].sure_nodes), self.aligning_bytes)
            + LEAST_ROOM,
            buffers=min(buffers, shares.size + 64 * MIB),
            store_bytes=(size := 8 * (int(edges) + self.nodes)),
            scratch_bytes=size,
            device_bytes=min(gpu.memory, resources.device_memory or gpu.memory) if gpu else 0,
            rough=True,
        )
