"""Get a graph's encoding: fit it to the training nodes and edges, take another result's, or guess it for a plan."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, Facts, InputError, suggest
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.encodings import ENCODING, stored_encoding
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.edges.shares import Ends
from outcrop.stages.ingest.edges.unknown_ids import mark_training_edges
from outcrop.stages.ingest.encoding.encode_keys import Encode
from outcrop.stages.ingest.encoding.encoding import Encoding, feature_names
from outcrop.stages.ingest.encoding.fitting import ColumnReader, fit, fit_first_rows
from outcrop.stages.ingest.encoding.treatments import Treatment
from outcrop.stages.ingest.inputs.graph_inputs import Link
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes.joins import order_of
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns


@dataclass(frozen=True)
class Encodable:
    """What one `encode` works on: a node type, an edge type, or both in a graph without types."""

    nodes: NodeInputs | None
    link: Link | None

    @property
    def keys(self) -> Encode | None:
        return self.nodes.keys.encode if self.nodes else self.link.keys.encode if self.link else None

    @property
    def name(self) -> str:
        return self.nodes.name if self.nodes else self.link.key if self.link else ""

    @property
    def sources(self) -> tuple[list[Columns], list[Columns]]:
        """Return the columns to encode, of the nodes and of the edges."""
        features, edges = self.nodes and self.nodes.features, self.link and self.link.edges
        listed = [each for each in features if each.columns] if isinstance(features, list) else []
        return listed, [Columns(edges.table, list(edges.features))] if edges and edges.features else []


def _choices(keys: Encode, sources: Sequence[Columns]) -> list[dict[int, str]]:
    """Return for each source what `encode.columns` says of its columns. A name outranks patterns, the longest first."""
    choices = [dict[int, str]() for _ in sources]
    # The order in which they are written is no part of the key, so it must not count.
    for name, kind in sorted(
        keys.columns.items(), key=lambda pair: (not re.search(r"\*|\.\.", pair[0]), len(pair[0]), pair)
    ):
        count = 0
        for (table, columns), chosen in zip(sources, choices, strict=True):
            named = [at for at in columns if table.name_of(at) == name]
            with suppress(InputError):  # the column is another table's
                named = named or [at for at in table.columns([name], "encode.columns") if at in columns]
            chosen |= dict.fromkeys(named, kind)
            count += len(named)
        if not count:
            names = [table.name_of(at) for table, columns in sources for at in columns]
            raise InputError(
                f"`encode.columns` has {name!r}, which is none of the features. {suggest(name, names[:200])}"
            )
    return choices


def guess_widths(keys: Encode, inputs: Encodable) -> tuple[int, int]:
    """Return the features of the nodes and of the edges, going by the first rows."""
    listed, of_edges = inputs.sources
    widths = []
    for source, wanted in zip([*listed, *of_edges], _choices(keys, [*listed, *of_edges]), strict=True):
        widths.append(len(source.columns))
        with suppress(InputError):  # the training rows may be read otherwise
            widths[-1] = max(1, len(feature_names(fit_first_rows(*source, wanted, keys.max_categories))))
    return sum(widths[: len(listed)]), sum(widths[len(listed) :])


def find_encoding(inputs: Encodable, ends: Ends, identity: Callable[[], Any], context: Context) -> Encoding:
    """The split must have been written. `ends` are the nodes, and `identity` gives all that a fit may depend on."""
    if not (keys := inputs.keys):
        return Encoding([], [])
    if keys.like is None:
        fit_all = partial(_fit_all, keys, inputs, ends, context)
        fitted = context.draft.piece(ENCODING, identity(), fit_all, slow=inputs.nodes is not None)
    else:
        taken = _taken(keys.like, inputs, context)
        fitted = context.draft.piece(ENCODING, taken, lambda: taken, slow=False)
    encoding = Encoding.from_json(fitted)
    for line in encoding.describe():
        context.say(line)
    for key, treatments in (("nodes", encoding.nodes), ("edges", encoding.edges)):
        if treatments and not feature_names(treatments):
            raise InputError(
                f"no column of the {key} is left to be a feature; {treatments[0].column!r} is "
                f"{treatments[0].describe()}. Name others in `{key}.features`, or say in `encode.columns` what each is."
            )
    return encoding


def _taken(like: str, inputs: Encodable, context: Context) -> Facts:
    if not (facts := stored_encoding(context.inputs["encode"])):
        raise InputError(f"{like!r} has no encoding to take. Give its graph `encode: auto`, or remove `encode` here.")
    if ("types" in facts) != bool(inputs.name):
        raise InputError(
            f"only one of this graph and {like!r} has `node_types`. Take the encoding of a graph like this."
        )
    facts = facts["types"].get(inputs.name, Encoding([], []).to_json()) if inputs.name else facts
    files, stage = inputs.nodes.keys.node_files if inputs.nodes else (), inputs.link and inputs.link.keys
    named = {"nodes": any(file.features for file in files), "edges": inputs.sources[1]}
    for key in (key for key in named if named[key] and not facts[key]):
        raise InputError(f"{like!r} encoded no columns of the {key}. Remove `{key}.features`.")
    if (
        stage
        and facts["edges"]
        and (stage.edge_features or ("duplicates" in stage.model_fields_set and stage.duplicates == "merge"))
    ):
        raise InputError(f"{like!r} encoded columns of the edges. Remove `edge_features` and `duplicates: merge`.")
    return facts


def _fit_all(keys: Encode, inputs: Encodable, ends: Ends, context: Context) -> Facts:
    (listed, of_edges), tasks, most = inputs.sources, context.tasks, keys.max_categories
    choices, for_nodes, for_edges = _choices(keys, [*listed, *of_edges]), list[Treatment](), list[Treatment]()
    for number, (source, wanted) in enumerate(zip(listed, choices, strict=False)):
        with tasks.scope(f"table {number}"):
            marks, rows = None, "all nodes"
            if inputs.nodes and inputs.nodes.split:
                split = ColdArray(context.draft.path_of("split"))
                mark = partial(_mark_nodes, split, order_of(source.table), tasks.scratch)
                marks, rows = tasks.run_one("marking training rows", mark, fixed=3 * ends.source.count, useful=0)
            for_nodes += fit(tasks, ColumnReader(*source, marks), wanted, most)
    if listed:
        context.say(f"the nodes' columns are fitted on {rows}")
    for source in of_edges:
        assert inputs.link
        edges = inputs.link.edges
        with tasks.scope("edges"):
            marks, drops = None, inputs.link.keys.unknown_ids == "drop"
            if drops or edges.split is not None:
                select = partial(mark_training_edges, edges, ends if drops else None, tasks.scratch)
                fixed = ends.index_bytes * drops + edges.table.working_bytes
                marks = tasks.run_one("marking training rows", select, fixed=fixed, useful=BYTES_PER_CELL << 18)
            for_edges = fit(tasks, ColumnReader(*source, marks), choices[-1], most)
        context.say(f"the edges' columns are fitted on {'all' if edges.split is None else 'the training'} edges")
    return Encoding(for_nodes, for_edges).to_json()


def _mark_nodes(split: ColdArray, order: DiskArray | None, folder: Path, room: int) -> tuple[DiskArray | None, str]:
    """Mark the rows of a table to fit on, and say which those are."""
    bits = split.load()
    choices = (((bits & SPLITS["train"]).view(bool), "training node(s)"), (bits == 0, "node(s) that are in no split"))
    for taken, what in choices:
        if count := np.count_nonzero(taken):
            marks = Spool(folder, bool, room // 4)
            for low, high in ranges(0, len(taken), room // 32):
                marks.append(taken[low:high] if order is None else taken[order.read(low, high)])
            return marks.close(), f"the {count:,} {what}"
    raise InputError(
        "all nodes are validation or test nodes, so there is none to fit the encoding on. Give some to `train`, or "
        "apply an earlier encoding with `encode: {like: STAGE}`."
    )
