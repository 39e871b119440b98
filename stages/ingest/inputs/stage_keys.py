"""The keys of `ingest`. They lie apart from the stage, so that `outcrop init` can try them too."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, TypeAdapter, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.stage import Parameters, Whole
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.datasets import Dataset
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.encoding.encode_keys import Encode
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


class IngestKeys(Parameters):
    edges: EdgeFile | None = None
    """A path, folder or glob, or `{path, src, dst, weight, features, split, same_nodes}`."""
    edge_features: File | None = None
    """An array with one row for each row of the edges, in place of the columns that `edges.features` names."""
    edge_type: File | None = None
    """An array with a whole number from 0 for each row of the edges. With R types, `undirected` gives the reverse of
    an edge of type r the type R + r."""
    nodes: SerializeAsAny[NodeFile | tuple[NodeFile, ...] | None] = None
    """A path, folder or glob, or `{path, id, label, split, features}`. It defines the node set and the row order.
    `split` is a column, or `{train, val, test}` for columns of true and false. In a list of such tables, the others
    are [joined](tables.md#several-tables) to the first by id."""
    unknown_ids: Literal["error", "drop", "add"] = "error"
    """What to do with an edge that [names no node](tables.md#edges-to-unknown-nodes)."""
    encode: Encode | None = None
    """`auto` turns [columns of any type](tables.md#encode) into features, and `{columns, max_categories}` also steers
    that. `{like: STAGE}` applies the encoding of that graph or model."""
    dataset: Dataset | None = None
    """An OGB or GraphBolt folder, in place of `edges` and `nodes`."""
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
    undirected: bool = False
    """Adds each edge's reverse, loops excepted. A pair listed both ways keeps its larger weight; with `duplicates:
    keep`, every row is mirrored."""
    self_loops: Literal["keep", "drop"] = "keep"
    duplicates: Literal["merge", "keep"] = "merge"
    """`merge` stores a repeated edge once, with the sum of its weights. An unweighted graph stays unweighted. Edges
    with features or types are always kept."""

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
        if not (self.edges or self.dataset):
            raise ValueError("there are no edges. Give `edges`, or `dataset`")
        if self.dataset and (self.edges or self.nodes):
            raise ValueError(f"`dataset` has its own nodes and edges. Remove `{'edges' if self.edges else 'nodes'}`")
        given = {"labels": self.labels, "split": self.own_split, "features": self.features}
        for column, key in (("label", "labels"), ("split", "split"), ("features", "features")):
            naming = [file for file in self.node_files if getattr(file, column) is not None]
            if len(naming) > 1 and column != "features":
                raise ValueError(f"{len(naming)} tables of `nodes` have `{column}`. Keep it in one")
            if naming and given[key]:
                raise ValueError(f"`nodes.{column}` and `{key}` both say where to find the {key}. Keep one")
        if isinstance(self.split, SplitByTime) and not self.nodes:
            raise ValueError("`split.time` is a column of `nodes`. Give that table")
        if self.edges and self.edges.split is not None and not self.encode:
            raise ValueError("`edges.split` says which edges `encode` is fitted on. Add `encode: auto`, or remove it")
        return self

    @model_validator(mode="after")
    def _edge_data_is_unambiguous(self) -> Self:
        keys = self._edge_data_keys()
        if len(features := [key for key in keys if key != "edge_type"]) > 1:
            raise ValueError(f"`{features[0]}` and `{features[1]}` both say where to find the edge features. Keep one")
        if keys and self.duplicates == "merge" and "duplicates" in self.model_fields_set:
            raise ValueError(
                f"`duplicates: merge` would lose the rows that `{keys[0]}` gives to repeated edges. Remove "
                "`duplicates`, or merge those rows in the files"
            )
        return self

    def _edge_data_keys(self) -> list[str]:
        given = {
            "edges.features": self.edges and self.edges.features,
            "dataset.edge_features": self.dataset and self.dataset.edge_features,
            "edge_features": self.edge_features,
            "edge_type": self.edge_type,
        }
        return [key for key, value in given.items() if value]

    @property
    def node_files(self) -> tuple[NodeFile, ...]:
        return (self.nodes,) if isinstance(self.nodes, NodeFile) else self.nodes or ()

    @property
    def has_edge_data(self) -> bool:
        return bool(self._edge_data_keys())

    @property
    def merges(self) -> bool:
        """Tell whether repeated edges become one."""
        return self.duplicates == "merge" and not self.has_edge_data

    @property
    def own_split(self) -> SplitFiles | SplitFractions | SplitByTime | None:
        """Return `split`, unless it holds only `overlap`, which then concerns the split of `nodes` or `dataset`."""
        return None if isinstance(self.split, SplitFiles) and not self.split.files() else self.split

    @property
    def allows_overlap(self) -> bool:
        return self.split is not None and self.split.overlap == "allow"
