"""All that an `ingest` stage reads, type by type. A graph without types has one of each, with an empty name."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from outcrop.pipeline.base.errors import placed
from outcrop.pipeline.stage import InputError, suggest
from outcrop.stages.graph.facts import EdgeType, GraphFacts, RowFacts
from outcrop.stages.ingest.datasets.contents import Contents
from outcrop.stages.ingest.datasets.link_table import LinkTable
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.edge_values import EdgeValues
from outcrop.stages.ingest.inputs.opened_files import NodeInputs, Numbered
from outcrop.stages.ingest.inputs.stage_keys import SHARED_BY_NODES, EdgeKeys, IngestKeys, NodeKeys
from outcrop.stages.ingest.inputs.type_names import Triple, check_edge_types, check_node_types, reverse_of
from outcrop.stages.ingest.nodes.node_keys import LabelType, Unlabelled
from outcrop.stages.io.formats.cells import as_ids, ids_as
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected, Promise, Table
from outcrop.stages.io.readers import open_table


def naming(kind: str, name: str) -> AbstractContextManager[None]:
    """Say in any error which type it is about."""
    return placed(f"{kind} type {name!r}") if name else nullcontext()


@dataclass(frozen=True)
class Link:
    """An edge type as it is listed, without the type that `undirected` adds."""

    triple: Triple
    source: int  # the numbers of its node types
    target: int
    keys: EdgeKeys
    edges: EdgeTable
    values: EdgeValues
    unlabelled: Unlabelled
    label_type: LabelType

    @property
    def name(self) -> str:
        return self.triple[1]

    @property
    def file(self) -> EdgeFile:
        assert self.keys.edges
        return self.keys.edges

    @property
    def key(self) -> str:
        """Return a name that no other type has, of nodes or edges."""
        return "__".join(self.triple) if self.name else ""

    @property
    def mirrored(self) -> bool:
        return self.keys.undirected or self.edges.preamble.mirror > 0

    @property
    def merges(self) -> bool:
        return self.keys.merges and not self.values.width

    @property
    def ends(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the node type and the column, of the source and of the target."""
        return (self.source, self.edges.src), (self.target, self.edges.dst)

    def row_facts(self, number: int, rows: int) -> RowFacts:
        """Return what the keys say of its rows. `number` is that of this edge type."""
        edges, features = self.edges, self.values.columns.columns if self.values.columns else self.edges.features
        uses = {"weight": [edges.weight], "feature": features, "relation": [edges.relation]}
        copies = [name for name, columns in uses.items() if any(at in columns for at in edges.label)]
        more: dict[str, Any] = {"copies": copies} | (
            edges.table.negatives if isinstance(edges.table, LinkTable) else {}
        )
        return RowFacts(number, rows, self.merges, edges.time is not None, edges.split is not None, **more)


@dataclass(frozen=True)
class GraphInputs:
    types: list[NodeInputs]
    links: list[Link]
    remarks: list[str]

    @property
    def typed(self) -> bool:
        return bool(self.types[0].name)

    @property
    def tables(self) -> list[Table]:
        """Return the tables of the edges, and those of the nodes."""
        return [*(each.edges.table for each in self.links), *(one.table for each in self.types for one in each.listed)]

    def edge_types(self, widths: Sequence[int]) -> list[EdgeType]:
        """Describe the edge types but for their sizes, given each link's features. Added reverses come last."""
        listed, added = list[EdgeType](), list[EdgeType]()
        for number, (link, width) in enumerate(zip(self.links, widths, strict=True)):
            weighted, reverse = link.edges.weight is not None, number if link.mirrored else -1
            if link.mirrored and link.source != link.target:
                reverse = len(self.links) + len(added)
                added.append(EdgeType(link.target, reverse_of(link.triple)[1], link.source, 0, weighted, width, number))
            listed.append(EdgeType(link.source, link.name, link.target, 0, weighted, width, reverse))
        return listed + added

    def facts(
        self,
        types: Sequence[GraphFacts],
        sizes: Sequence[int],
        widths: Sequence[int],
        relations: int,
        rows: Sequence[RowFacts],
    ) -> GraphFacts:
        """Describe the graph, given its node types, the edges of each edge type, and each link's features."""
        links = [replace(each, edges=size) for each, size in zip(self.edge_types(widths), sizes, strict=True)]
        edges: dict[str, Any] = {"edges": sum(sizes), "edge_features": max(widths), "rows": rows}
        edges["weighted"] = any(each.weighted for each in links)
        if not self.typed:
            edges["inverses" if relations else "symmetric"] = self.links[0].mirrored
            return replace(types[0], **edges, relations=relations)
        nodes, guessed = sum(each.nodes for each in types), any(each.guessed for each in types)
        return GraphFacts(nodes, **edges, relations=len(links), guessed=guessed, node_types=types, edge_types=links)

    @classmethod
    def open(cls, stage: IngestKeys) -> "GraphInputs":
        found = stage.dataset.opened() if stage.dataset else None
        keys = _node_keys(stage, found)
        numbers, links, types = {name: at for at, name in enumerate(keys)}, [], []
        for triple, own, count in _edge_keys(stage, found):
            assert own.edges, "the keys were checked"
            with naming("edge", triple[1]):
                promised = Promise(_one_count(count), count.path.name) if count else None
                edges = EdgeTable.open(own.edges, promised, triple[::2])
                values = EdgeValues.open(own, edges)
            unlabelled = stage.unlabelled if own.edges.unlabelled is None else own.edges.unlabelled
            ends, label_type = (numbers[triple[0]], numbers[triple[2]]), own.edges.label_type or stage.label_type
            links.append(Link(triple, *ends, own, edges, values, unlabelled, label_type))
        for number, (name, each) in enumerate(keys.items()):
            with naming("node", name):
                contents = found.node_types[name] if found else None
                stated = _counted(contents.count) if contents else max(_matrix_sizes(links, number), default=None)
                types.append(NodeInputs.open(name, each, contents, stated))
                used = any(number in (link.source, link.target) for link in links)
                if not (types[-1].nodes or types[-1].bare_table or used):
                    raise InputError("no edge type names it, so it has no nodes. Give it `nodes`, or remove it.")
        remarks = [f"a data set of {found.layout}", *found.remarks] if found else []
        if found and not stage.undirected:
            remarks.append("its edges are read one way, as listed; for an undirected graph, set `undirected: true`")
        return cls(types, links, remarks)


def _node_keys(stage: IngestKeys, found: Contents | None) -> dict[str, NodeKeys]:
    given = stage.node_types or {}
    if not found:
        return given or {"": stage}
    if not found.edge_types:
        raise InputError("this data set lists no edges. Download it again, or mend its list of edge types.")
    if unknown := sorted({end for each in found.edge_types for end in each.triple[::2]} - found.node_types.keys()):
        raise InputError(
            f"this data set has edges of the node type {unknown[0]!r}, and no count of those nodes. Add it."
        )
    if list(found.node_types) == [""]:
        if given:
            raise InputError("this data set has one kind of node. Remove `node_types`.")
        return {"": stage}
    try:
        check_node_types(found.node_types)
        check_edge_types([(each.triple, stage.undirected) for each in found.edge_types])
    except ValueError as error:
        raise InputError(f"in this data set, {error}.") from None
    for name, each in given.items():
        if name not in found.node_types:
            raise InputError(f"this data set has no node type {name!r}. {suggest(name, found.node_types)}")
        if each.nodes:
            raise InputError(f"`dataset` has its own nodes. Remove `node_types.{name}.nodes`.")
    for key in ("features", "labels", "split", "first_id", "encode", "edge_features", "edge_type"):
        if getattr(stage, key) is not None:
            advice = "Remove it" if key.startswith("edge") else f"Move it to `node_types.NAME.{key}`"
            raise InputError(
                f"this data set has the types {', '.join(found.node_types)}, so `{key}` is unclear. {advice}."
            )
    shared: dict[str, Any] = {key: getattr(stage, key) for key in SHARED_BY_NODES}
    return {name: given.get(name) or NodeKeys(**shared) for name in found.node_types}


def _edge_keys(stage: IngestKeys, found: Contents | None) -> Iterator[tuple[Triple, EdgeKeys, File | None]]:
    """Yield each edge type with its keys, and the file that counts its edges."""
    if stage.edges:
        yield ("", "", ""), stage, None
    yield from ((*each, None) for each in stage.triples)
    for each in found.edge_types if found else ():
        files = {"edges": each.edges, "edge_features": stage.edge_features or each.features, "dataset": None}
        yield each.triple, stage.model_copy(update=files), each.count


def _one_count(file: File) -> int:
    table = open_table(file, Expected(1))
    _, (cells,) = next(table.batches([0], 2), (0, [None]))
    counts = cells and ids_as(as_ids(cells, table, 0), "int64")
    if not counts or len(counts) != 1:
        raise InputError(
            f"{file.path} does not hold one count. Name a data set of one graph, with labels on its nodes."
        )
    return int(counts[0].as_py())


def _counted(count: int | File) -> Numbered:
    count = count if isinstance(count, int) else _one_count(count)
    return Numbered(count, f"0 to {count - 1}, as the data set says")


def _matrix_sizes(links: Sequence[Link], number: int) -> Iterator[Numbered]:
    """Yield the nodes of a type by each adjacency matrix that has them as its rows or its columns."""
    for link in links:
        first, name = link.edges.preamble.first_id, link.edges.table.path.name
        for end, size in zip((link.source, link.target), link.edges.preamble.shape, strict=False):
            if end == number:
                yield Numbered(size, f"{first} to {first + size - 1}, by the size of {name}", first)
