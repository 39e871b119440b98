"""The keys of `ingest`. They lie apart from the stage, so that `outcrop init` can try them too."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    WrapSerializer,
    field_validator,
    model_validator,
)

from outcrop.pipeline.stage import Parameters, Whole, suggest
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.datasets import Dataset
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.encoding.encode_keys import Encode
from outcrop.stages.ingest.inputs.type_names import check_edge_types, check_node_types
from outcrop.stages.ingest.nodes.node_keys import (
    LabelType,
    NodeFile,
    RandomFeatures,
    SplitByTime,
    SplitFiles,
    SplitFractions,
    Unlabelled,
)
from outcrop.stages.io.formats.file_keys import File

# Beside `node_types`, each of these holds for every type that does not set it.
SHARED_BY_NODES = ("unlabelled", "label_type", "ids")
SHARED_BY_EDGES = ("unknown_ids", "undirected", "self_loops", "duplicates")


def _with_numbers(types: Any, serialize: SerializerFunctionWrapHandler) -> Any:
    """The order of the types numbers them, so unlike that of other mappings it is part of a result's key."""
    return {name: {**keys, "number": at} for at, (name, keys) in enumerate(serialize(types).items())}


class NodeKeys(Parameters):
    """The keys of one type of node."""

    nodes: SerializeAsAny[NodeFile | tuple[NodeFile, ...] | None] = None
    """A path, folder or glob, or `{path, id, label, split, features}`. It defines the node set and the row order.
    `split` is a column, or `{train, val, test}` for columns of true and false. In a list of such tables, the others
    are [joined](tables.md#several-tables) to the first by id."""
    encode: Encode | None = None
    """`auto` turns [columns of any type](tables.md#encode) into features, and `{columns, max_categories}` also steers
    that. `{like: STAGE}` applies the encoding of that graph or model."""
    features: SerializeAsAny[File | RandomFeatures | None] = None
    """An array with one row for each node, or `{random: 64}`."""
    labels: File | None = None
    """An array with one row for each node."""
    split: SerializeAsAny[SplitFiles | SplitFractions | SplitByTime | None] = None
    """`{train, val, test}`: files of ids or of masks, fractions of the labelled nodes with a `seed`, or shares or
    dates of a column `time`. By default, the column `split` of `nodes`.
    `overlap: allow` lets a training node be a validation or test node too."""
    unlabelled: Unlabelled = None
    """The label values that mean no label, in place of the usual ones such as `unknown` and −1. Every other value is
    then a label as it is typed. Empty, null and NaN always mean no label."""
    label_type: LabelType = "auto"
    """For one column of labels. With `index`, a label is its class's number, even if a lower one never occurs. With
    `number`, whole numbers too are targets of a regression."""
    ids: Literal["auto", "text"] = "auto"
    """`text` keeps every id as it is typed, so `5` and `5.0` are two nodes, and `NaN` is one."""
    first_id: Annotated[Whole, Field(gt=-(1 << 62), lt=1 << 62)] | None = None
    """The id that row 0 of the arrays belongs to. By default it is 0, or the first id of `nodes`."""

    # Where a key has two forms, one is chosen here, so that an error speaks of that form alone.
    @field_validator("nodes", mode="plain")
    @classmethod
    def _one_or_several(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, list | tuple):
            return None if value is None else NodeFile.model_validate(value, context=info.context)
        if not value:
            raise ValueError("the list is empty. Name a table, or remove the key")
        return TypeAdapter(tuple[NodeFile, ...]).validate_python(value, context=info.context)

    @field_validator("features", mode="plain")
    @classmethod
    def _file_or_random(cls, value: Any, info: ValidationInfo) -> Any:
        form = RandomFeatures if isinstance(value, dict) and "random" in value else File
        return None if value is None else form.model_validate(value, context=info.context)

    @field_validator("split", mode="plain")
    @classmethod
    def _files_or_fractions(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        if isinstance(value, dict) and "time" in value:
            return SplitByTime.model_validate(value)
        files = isinstance(value, dict) and any(isinstance(value.get(name), str | dict | Path) for name in SPLITS)
        if files or (isinstance(value, dict) and value.keys() == {"overlap"}):  # a seed has nothing to draw
            return SplitFiles.model_validate({k: v for k, v in value.items() if k != "seed"}, context=info.context)
        return SplitFractions.model_validate(value)

    @model_validator(mode="after")
    def _one_source_of_each(self) -> Self:
        given = {"labels": self.labels, "split": self.own_split, "features": self.features}
        for column, key in (("label", "labels"), ("split", "split"), ("features", "features")):
            naming = [file for file in self.node_files if getattr(file, column) is not None]
            if len(naming) > 1 and column != "features":
                raise ValueError(f"{len(naming)} tables of `nodes` have `{column}`. Keep it in one")
            if naming and given[key]:
                raise ValueError(f"`nodes.{column}` and `{key}` both say where to find the {key}. Keep one")
        if isinstance(self.split, SplitByTime) and not self.nodes:
            raise ValueError("`split.time` is a column of `nodes`. Give that table")
        return self

    @property
    def node_files(self) -> tuple[NodeFile, ...]:
        return (self.nodes,) if isinstance(self.nodes, NodeFile) else self.nodes or ()

    @property
    def own_split(self) -> SplitFiles | SplitFractions | SplitByTime | None:
        """Return `split`, unless it holds only `overlap`, which then concerns the split of `nodes` or `dataset`."""
        return None if isinstance(self.split, SplitFiles) and not self.split.files() else self.split

    @property
    def allows_overlap(self) -> bool:
        return self.split is not None and self.split.overlap == "allow"


class EdgeKeys(Parameters):
    """The keys of one type of edge."""

    edges: EdgeFile | None = None
    """A path, folder or glob, or `{path, src, dst, weight, features, relation, time, split, label, same_nodes}`.
    `relation` is a column that [types the edges](inputs.md#relations) between nodes of one kind. `time`, `split` and
    `label` are [for `split_edges`](inputs.md#times-splits-and-labels-of-edges)."""
    edge_features: File | None = None
    """An array with one row for each row of the edges, in place of the columns that `edges.features` names."""
    edge_type: File | None = None
    """An array with a whole number from 0 for each row of the edges. With R types, `undirected` gives the reverse of
    an edge of type r the type R + r."""
    unknown_ids: Literal["error", "drop", "add"] = "error"
    """What to do with an edge that [names no node](tables.md#edges-to-unknown-nodes)."""
    undirected: bool = False
    """Adds each edge's reverse, loops excepted. A pair listed both ways keeps its larger weight; with `duplicates:
    keep`, every row is mirrored."""
    self_loops: Literal["keep", "drop"] = "keep"
    duplicates: Literal["merge", "keep"] = "merge"
    """`merge` stores a repeated edge once, with the sum of its weights. An unweighted graph stays unweighted. Edges
    with features or types are always kept."""
    encode: Encode | None = None

    @model_validator(mode="after")
    def _edge_data_is_unambiguous(self) -> Self:
        keys = self._edge_data_keys()
        for what, found in (("features", self._feature_keys()), ("types", self._type_keys())):
            if len(found) > 1:
                raise ValueError(f"`{found[0]}` and `{found[1]}` both say where to find the edge {what}. Keep one")
        if keys and self.duplicates == "merge" and "duplicates" in self.model_fields_set:
            raise ValueError(
                f"`duplicates: merge` would lose the rows that `{keys[0]}` gives to repeated edges. Remove "
                "`duplicates`, or merge those rows in the files"
            )
        return self

    def _feature_keys(self) -> list[str]:
        return ["edges.features"] * bool(self.edges and self.edges.features) + ["edge_features"] * bool(
            self.edge_features
        )

    def _type_keys(self) -> list[str]:
        column = self.edges is not None and self.edges.relation is not None
        return ["edges.relation"] * column + ["edge_type"] * bool(self.edge_type)

    def _edge_data_keys(self) -> list[str]:
        return self._feature_keys() + self._type_keys()

    @property
    def has_edge_data(self) -> bool:
        return bool(self._edge_data_keys())

    @property
    def merges(self) -> bool:
        """Tell whether repeated edges become one."""
        return self.duplicates == "merge" and not self.has_edge_data


class EdgeTypeKeys(EdgeKeys):
    src_type: str
    dst_type: str
    name: str | None = None
    """By default, its key. Edge types between different node types may share a name."""

    @model_validator(mode="after")
    def _is_one_type(self) -> Self:
        if not self.edges:
            raise ValueError("there are no edges. Give `edges`")
        if keys := self._type_keys():
            raise ValueError(f"`{keys[0]}` is for a graph with one kind of node. Give each relation an edge type")
        return self


class IngestKeys(NodeKeys, EdgeKeys):
    """Without `node_types` and `edge_types`, these are the keys of the graph's one type of each."""

    dataset: Dataset | None = None
    """An OGB or GraphBolt folder, in place of `edges` and `nodes`."""
    node_types: Annotated[dict[str, NodeKeys], WrapSerializer(_with_numbers)] | None = None
    """The [types of node](inputs.md#typed-graphs), each with its own `nodes`, `features`, `labels`, `split`, `encode`
    and so on. With `{}`, a type has the ids that occur in its edges, sorted."""
    edge_types: Annotated[dict[str, EdgeTypeKeys], WrapSerializer(_with_numbers)] | None = None
    """The types of edge, each with `src_type`, `dst_type`, and its own `edges`, `edge_features` and so on."""

    @model_validator(mode="before")
    @classmethod
    def _share_with_types(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, shared in (("node_types", SHARED_BY_NODES), ("edge_types", SHARED_BY_EDGES)):
            if isinstance(types := values.get(key), dict):
                common = {name: values[name] for name in shared if name in values}
                values = values | {
                    key: {name: _with(each, common, values.get("encode")) for name, each in types.items()}
                }
        return values

    @model_validator(mode="after")
    def _has_one_graph(self) -> Self:
        if self.dataset:
            if key := next((key for key in ("edges", "nodes", "edge_types") if getattr(self, key)), None):
                raise ValueError(f"`dataset` has its own nodes and edges. Remove `{key}`")
        elif self.node_types is not None or self.edge_types is not None:
            self._check_types()
        elif not self.edges:
            raise ValueError("there are no edges. Give `edges`, or `dataset`")
        if len(likes := sorted(self._likes())) > 1:
            raise ValueError(f"`encode.like` names both {likes[0]!r} and {likes[1]!r}. Take all encodings from one")
        return self

    def _check_types(self) -> None:
        for types, keys in (("edge_types", EdgeKeys), ("node_types", NodeKeys)):
            for key in keys.model_fields:
                if key not in (*SHARED_BY_NODES, *SHARED_BY_EDGES, "encode") and getattr(self, key) is not None:
                    raise ValueError(f"in a graph with types, `{key}` belongs to one of `{types}`. Move it there")
        if not self.edge_types:
            raise ValueError("there are no edges. Give `edge_types`, each with `src_type`, `dst_type` and `edges`")
        if not self.node_types:
            raise ValueError("`edge_types` needs `node_types`. List those, as in `node_types: {user: {}, movie: {}}`")
        if self.encode and self.encode.columns:
            raise ValueError("`encode.columns` names the columns of one type. Move it to that type's `encode`")
        check_node_types(self.node_types)
        for name, each in self.edge_types.items():
            for key, end in (("src_type", each.src_type), ("dst_type", each.dst_type)):
                if end not in self.node_types:
                    raise ValueError(
                        f"`edge_types.{name}.{key}` is {end!r}, which is not in `node_types`. "
                        + suggest(end, self.node_types)[:-1]
                    )
        check_edge_types([(triple, each.undirected) for triple, each in self.triples])

    def _feature_keys(self) -> list[str]:
        return ["dataset.edge_features"] * bool(self.dataset and self.dataset.edge_features) + super()._feature_keys()

    def _likes(self) -> set[str]:
        everyone: list[NodeKeys | EdgeKeys] = [
            *(self.node_types or {}).values(),
            *(self.edge_types or {}).values(),
            self,
        ]
        return {each.encode.like for each in everyone if each.encode and each.encode.like is not None}

    @property
    def like(self) -> str | None:
        """Return the stage whose encodings are applied."""
        return next(iter(self._likes()), None)

    @property
    def triples(self) -> list[tuple[tuple[str, str, str], EdgeTypeKeys]]:
        """Return `edge_types` under the names that PyG has for them."""
        listed = (self.edge_types or {}).items()
        return [((each.src_type, key if each.name is None else each.name, each.dst_type), each) for key, each in listed]


def _with(keys: Any, common: dict[str, Any], encode: Any) -> Any:
    """Return a type's keys with those that all types share. A type takes `encode` only if it may have columns."""
    if not isinstance(keys := {} if keys is None else keys, dict):
        return keys
    edges, applies = keys.get("edges"), isinstance(encode, dict) and "like" in encode
    has_columns = (
        "nodes" in keys or (isinstance(edges, dict) and edges.get("features")) or (applies and "edges" in keys)
    )
    return common | ({"encode": encode} if encode is not None and has_columns else {}) | keys
