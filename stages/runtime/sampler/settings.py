"""What a sampler is asked to draw. The `sample` stage and the mini-batch loader each fill this in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from outcrop.pipeline.stage import InputError, Whole
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN, Algorithm, Keys, View
from outcrop.stages.runtime.sampler.stack import Links, Sheet, Stack

Fanouts = Annotated[tuple[Annotated[Whole, Field(ge=-1, le=1 << 30)], ...], Field(min_length=1, max_length=255)]
TYPED = "metapath", "neighbor", "snowball"  # the algorithms that know types


def check_fanouts(value: Any) -> Fanouts | dict[str, Fanouts]:
    """Take one list of fan-outs, or a list for each of some edge types. A triple names one as it does in PyG."""
    if not isinstance(value, Mapping):
        return TypeAdapter(Fanouts).validate_python(value)
    found = TypeAdapter(dict[str, Fanouts]).validate_python({link_name(key): each for key, each in value.items()})
    if len(set(map(len, found.values()))) != 1:
        raise ValueError("expected some edge types, each with a list of the same length. Write 0 for a hop to skip")
    return found


def link_name(given: Any) -> str:
    return "__".join(map(str, given)) if isinstance(given, tuple | list) else str(given)


@dataclass(frozen=True)
class Settings:
    """It names its algorithm and does not hold it, so that another process can import a user's for itself."""

    name: str  # in BUILT_IN, or `module:name`
    fanouts: tuple[int, ...]  # the edges to draw at each hop of a subgraph, where -1 is all
    replace: bool
    weighted: bool
    seed: int
    length: int = 0  # the steps of a walk
    pool: int = 0  # the nodes of a walk that has a vertex bias
    keys: Keys = field(default_factory=Keys)
    folder: Path = Path()  # where a user's module is imported from
    files: Mapping[str, Path] = field(default_factory=dict)  # the sources of that module, and of those it imports
    metapath: tuple[str, ...] = ()
    by_type: Mapping[str, tuple[int, ...]] | None = None  # the fan-outs of each edge type, in place of `fanouts`
    stack: Stack | None = None  # the matrix to draw from, where types count. `for_graph` finds it

    def for_graph(self, graph: GraphFacts, name: str, relations: Sequence[str] | None = None) -> "Settings":
        """Refuse a graph that cannot be sampled, find its edge types, and drop `weighted` if it has no weights."""
        if graph.members:
            raise InputError(f"{name!r} has merged nodes, whose edges are not real ones. Sample the full graph.")
        if graph.node_types and self.name not in TYPED:
            raise InputError(
                f"{self.name} takes a graph with one kind of node, and {name!r} has `node_types`. Use `metapath` for "
                "walks, or `neighbor` or `snowball` for subgraphs."
            )
        links, fitted = Links(graph, relations), replace(self, weighted=self.weighted and graph.weighted)
        if self.metapath:
            return replace(fitted, stack=links.metapath(self.metapath, self.length))
        if self.by_type or graph.node_types:
            stack = links.neighbours(self.by_type or self.fanouts)
            return replace(fitted, stack=stack, fanouts=stack.fanouts)
        return fitted

    def counted(self, edges: int) -> "Settings":
        """Note how many edges the stack turned out to have."""
        return replace(self, stack=self.stack and replace(self.stack, edges=edges))

    def matrix(self, graph: GraphFacts) -> tuple[int, int]:
        """Return the rows and the entries of the matrix that edges are drawn from."""
        return (self.stack.rows, self.stack.edges) if self.stack else (graph.nodes, graph.edges)

    def sheets(self, nodes: int) -> Sequence[Sheet]:
        """Without types, one sheet has every node's edges."""
        return self.stack.sheets if self.stack else (Sheet(0, range(nodes), 0, 0, self.fanouts),)

    def algorithm(self, afresh: bool = False) -> Algorithm:
        if not self.files:
            return BUILT_IN[self.name][0]
        try:
            with beside(self.folder, self.files, afresh):
                found = import_named(self.name, self.files)
        except Exception as error:
            raise InputError(f"importing {self.name} failed ({type(error).__name__}: {error}). Mend it.") from error
        if not (isinstance(found, Algorithm) and found.kind in ("walk", "subgraph")):
            raise InputError(f'{self.name} is no algorithm. Name an `Algorithm("walk")` or an `Algorithm("subgraph")`.')
        return found

    def reads_weights(self) -> bool:
        algorithm = self.algorithm()
        return bool(self.weighted or algorithm.edge_bias or (algorithm.update and algorithm.kind == "subgraph"))

    def most_bias(self) -> float:
        """Return the bound on a walk's edge bias, or 0 if its edges are not drawn by rejection."""
        algorithm = self.algorithm()
        if algorithm.most is None or not algorithm.edge_bias:
            return 0.0
        most = algorithm.most(View(0, 0, 0, 0, 0, 0, 0, *self.keys)) if callable(algorithm.most) else algorithm.most
        if not (isinstance(most, int | float) and 0 < most < math.inf):
            raise InputError(f"the `most` of {self.name} is {most!r}. Give a positive number, or remove it.")
        return float(most)
