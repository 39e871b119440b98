"""What a sampler is asked to draw. The `sample` stage and the mini-batch loader each fill this in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from outcrop.pipeline.stage import InputError, Whole
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN, Algorithm, Keys, View

Fanouts = Annotated[tuple[Annotated[Whole, Field(ge=-1, le=1 << 30)], ...], Field(min_length=1, max_length=255)]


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

    def for_graph(self, graph: GraphFacts, name: str) -> "Settings":
        """Refuse a graph that cannot be sampled, and drop `weighted` if it has no weights."""
        if graph.members:
            raise InputError(f"{name!r} has merged nodes, whose edges are not real ones. Sample the full graph.")
        return replace(self, weighted=self.weighted and graph.weighted)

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
