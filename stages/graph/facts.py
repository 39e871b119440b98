"""What is known of a stored graph without reading its arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.stage import Facts

MAX_NODES = 2_000_000_000  # node numbers are 32-bit, and a pair of them is sorted as one 64-bit key
SPLITS = {"train": 1, "val": 2, "test": 4}  # bits of the `split` array
# So that other graphs' stored facts lack them.
OMITTED_IF_ZERO = (
    *("index_bytes", "edge_features", "relations", "guessed_width"),
    *("name", "learned", "node_types", "edge_types", "pairs", "inverses", "rows"),
)
LABEL_BITS = 16  # of a list of labels, in each float32
ENTRIES = 16  # of a codebook; see `codes`


def code_bytes(columns: int, span: int) -> int:
    """Return the bytes of one row's codes."""
    return 4 * ceil_div(columns, 8 * span)


def codebook_bytes(columns: int) -> int:
    """It is stored in base 64."""
    return 4 * ceil_div(columns * (8 + 2 * ENTRIES), 3)


@dataclass(frozen=True)
class EdgeType:
    source: int  # the numbers of its node types
    name: str
    target: int
    edges: int
    weighted: bool = False
    features: int = 0  # the leading columns of the graph's `edge_features` that are its own
    reverse: int = -1  # the edge type that has exactly its edges turned round, which may be itself; or -1

    @property
    def ends(self) -> tuple[int, int]:
        return self.source, self.target


@dataclass(frozen=True)
class RowFacts:
    """The table of an edge type that has `edges.time`, `edges.split` or `edges.label`. See `kept_rows`."""

    link: int
    rows: int
    merge: bool  # its repeats are stored as one edge
    time: bool = False
    split: bool = False
    labels: str = "none"  # as for nodes
    classes: int = 0
    copies: Sequence[str] = ()  # which of `weight`, `feature` and `relation` is the label too
    val_negatives: int = 0  # these three are as in `PairFacts`
    test_negatives: int = 0
    candidates: int = 0

    @property
    def negatives(self) -> Facts:
        return {name: getattr(self, name) for name in ("val_negatives", "test_negatives", "candidates")}


@dataclass(frozen=True)
class PairFacts:
    """The edges that a link or edge task is about, as `split_edges` divided them. `pairs` describes their arrays."""

    link: int  # their edge type
    train: int
    val: int = 0
    test: int = 0
    relations: int = 0  # without the inverses that `undirected` adds
    undirected: bool = False  # (u, v) and (v, u) are one pair
    labelled: GraphFacts | None = None  # those with a label, as if they were the nodes of a graph with no edges
    val_negatives: int = 0  # the length of a data set's fixed list, if it has one
    test_negatives: int = 0
    candidates: int = 0  # its negatives for each held-out pair; with 0, all pairs share one pool

    def __post_init__(self) -> None:
        if isinstance(self.labelled, dict):
            object.__setattr__(self, "labelled", GraphFacts(**self.labelled))

    @property
    def total(self) -> int:
        return self.train + self.val + self.test

    @property
    def anchors_each(self) -> int:
        """Return how many of a pair's ends can be its anchor. `dst` can if the pair is undirected or has a relation."""
        return 2 if self.undirected or self.relations else 1

    @property
    def tags(self) -> int:
        """Return how many groups an anchor may have: one for each relation and direction. See `pair_groups`."""
        return max(1, 2 * self.relations)

    def as_facts(self) -> Facts:
        return vars(self) | {"labelled": self.labelled and self.labelled.with_()}


@dataclass(frozen=True)
class GraphFacts:
    """In a graph with node types, `nodes` and `edges` are totals, and each type has its own features and labels.

    Its nodes are numbered type after type, and its edges are one matrix whose `relations` are the `edge_types`.
    """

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
    inverses: bool = False  # `undirected` added the upper half of the relations

    name: str = ""  # of a node type
    learned: bool = False  # in a model only: its features are the rows of a learned table
    node_types: Sequence[GraphFacts] = ()  # each as a graph with no edges
    edge_types: Sequence[EdgeType] = ()
    pairs: PairFacts | None = None  # where `split_edges` made the graph
    rows: Sequence[RowFacts] = ()

    def __post_init__(self) -> None:
        if isinstance(self.pairs, dict):
            object.__setattr__(self, "pairs", PairFacts(**self.pairs))
        for name, kind in (("node_types", GraphFacts), ("edge_types", EdgeType), ("rows", RowFacts)):
            given = (kind(**each) if isinstance(each, dict) else each for each in getattr(self, name))
            object.__setattr__(self, name, tuple(given))

    def with_(self, **changes: Any) -> Facts:
        new = replace(self, **changes)
        facts = {each.name: getattr(new, each.name) for each in fields(new)}
        facts["node_types"] = [each.with_() for each in new.node_types]
        facts["edge_types"] = list(map(asdict, new.edge_types))
        facts["rows"] = [asdict(each) | {"copies": list(each.copies)} for each in new.rows]
        facts["pairs"] = new.pairs and new.pairs.as_facts()
        return {key: value for key, value in facts.items() if value or key not in OMITTED_IF_ZERO}

    @property
    def types(self) -> Sequence[GraphFacts]:
        """Return the node types. A graph that names none is its own one type."""
        return self.node_types or (self,)

    @cached_property
    def links(self) -> Sequence[EdgeType]:
        """Return the edge types, likewise."""
        if self.node_types:
            return self.edge_types
        return (EdgeType(0, "", 0, self.edges, self.weighted, self.edge_features, 0 if self.symmetric else -1),)

    @cached_property
    def firsts(self) -> list[int]:
        """Return the ingest row at which each node type begins, and then the number of nodes."""
        return list(accumulate((each.nodes for each in self.types), initial=0))

    def triple(self, link: int) -> tuple[str, str, str]:
        """Name an edge type as PyG does."""
        each = self.links[link]
        return self.types[each.source].name, each.name, self.types[each.target].name

    @cached_property
    def link_names(self) -> list[str]:
        """Return what users call each edge type: its name, or where several share that, `source__name__target`."""
        counts = Counter(each.name for each in self.links)
        return [
            each.name if counts[each.name] == 1 else "__".join(self.triple(at)) for at, each in enumerate(self.links)
        ]

    def with_dense(self, features: int, feature_bytes: int = 4) -> GraphFacts:
        return replace(self, features=features, feature_bytes=feature_bytes, fullest=())

    @property
    def target_width(self) -> int:
        """Return the float32 values that a label streams as."""
        return {"lists": -(-self.classes // LABEL_BITS), "numbers": self.classes}.get(self.labels, 1)

    @property
    def sure_nodes(self) -> int:
        """Return the node count that a refusal may rest on."""
        return sum(0 if each.guessed else each.nodes for each in self.types)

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
        if self.node_types:
            return sum(each.all_feature_bytes for each in self.node_types)
        if self.sparse:
            return 8 * (self.fullest[-1] + self.nodes)
        return self.nodes * (code_bytes(self.features, self.span) if self.span else self.features * self.feature_bytes)
