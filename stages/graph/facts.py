"""What is known of a stored graph without reading its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.stage import Facts

if TYPE_CHECKING:
    pass

MAX_NODES = 2_000_000_000  # node numbers are 32-bit, and a pair of them is sorted as one 64-bit key
SPLITS = {"train": 1, "val": 2, "test": 4}  # bits of the `split` array
# So that other graphs' stored facts lack them.
OMITTED_IF_ZERO = ("index_bytes", "edge_features", "relations", "guessed_width")
ENTRIES = 16  # of a codebook; see `codes`


def code_bytes(columns: int, span: int) -> int:
    """Return the bytes of one row's codes."""
    return 4 * ceil_div(columns, 8 * span)


def codebook_bytes(columns: int) -> int:
    """It is stored in base 64."""
    return 4 * ceil_div(columns * (8 + 2 * ENTRIES), 3)


@dataclass(frozen=True)
class GraphFacts:
    nodes: int
    edges: int
    weighted: bool = False
    symmetric: bool = False
    features: int = 0
    feature_bytes: int = 4
    classes: int = 0
    labels: str = "none"  # none, classes, one-hot, lists (several to a node) or numbers; `classes` counts their columns
    train: int = 0  # labelled nodes in each split
    val: int = 0
    test: int = 0
    parts: int = 1
    bands: int = 1
    span: int = 0  # columns to a code, where the features are codes
    members: int = 0  # the original nodes, where `nodes` are groups of them; ids, labels and splits are the members'
    counted: bool = False  # the weights are 16-bit counts of an unweighted graph's edges
    fullest: Sequence[int] = ()  # of sparse features: at k, the most entries in any 2^k rows; the last is all of them
    guessed: bool = False  # in a plan only: `nodes` is a guess from a file's size
    guessed_width: bool = False  # in a plan only: `features` and `edge_features` are those of an unfitted encoding
    index_bytes: int = 0  # what finding nodes by id takes; only in a census, whose `nodes` may be a little high
    edge_features: int = 0  # columns
    relations: int = 0  # the edges' types are below this, inverses included; 0 if they have none

    def with_(self, **changes: Any) -> Facts:
        facts = asdict(replace(self, **changes))
        return {key: value for key, value in facts.items() if value or key not in OMITTED_IF_ZERO}

    def with_dense(self, features: int, feature_bytes: int = 4) -> GraphFacts:
        return replace(self, features=features, feature_bytes=feature_bytes, fullest=())

    @property
    def sure_nodes(self) -> int:
        """Return the node count that a refusal may rest on."""
        return 0 if self.guessed else self.nodes

    @property
    def original_nodes(self) -> int:
        return self.members or self.nodes

    @property
    def edge_bytes(self) -> int:
        return self.edges * (6 if self.counted else 8 if self.weighted else 4)

    @property
    def edge_words(self) -> int:
        """Return the 32-bit values that each edge has for its features and its type."""
        return self.edge_features + bool(self.relations)

    @property
    def edge_data_bytes(self) -> int:
        """Return the bytes of the edges' features and types, which `edge_bytes` leaves out."""
        return 4 * self.edges * self.edge_words

    @property
    def sparse(self) -> bool:
        return bool(self.fullest)

    def most_entries(self, rows: int) -> int:
        return self.fullest[min((rows - 1).bit_length(), len(self.fullest) - 1)]

    @property
    def all_feature_bytes(self) -> int:
        if self.sparse:
            return 8 * (self.fullest[-1] + self.nodes)
        return self.nodes * (code_bytes(self.features, self.span) if self.span else self.features * self.feature_bytes)
