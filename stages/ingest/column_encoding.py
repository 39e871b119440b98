"""Get a graph's encoding: fit it to the training nodes and edges, take another result's, or guess it for a plan."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, Facts, InputError, suggest
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.encodings import ENCODING, stored_encoding
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.unknown_ids import mark_training_edges
from outcrop.stages.ingest.encoding.encode_keys import Encode
from outcrop.stages.ingest.encoding.encoding import Encoding, feature_names
from outcrop.stages.ingest.encoding.fitting import ColumnReader, fit, fit_first_rows
from outcrop.stages.ingest.encoding.treatments import Treatment
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.nodes.joins import order_of
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns
from outcrop.stages.io.ids.node_set import NodeSet


def _sources(inputs: Inputs, edges: EdgeTable) -> tuple[list[Columns], list[Columns]]:
    """Return the columns to encode, of the nodes and of the edges."""
    listed = [each for each in inputs.features if each.columns] if isinstance(inputs.features, list) else []
    return listed, [Columns(edges.table, list(edges.features))] * bool(edges.features)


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


def guess_widths(keys: Encode, inputs: Inputs) -> tuple[int, int]:
    """Return the features of the nodes and of the edges, going by the first rows."""
    listed, of_edges = _sources(inputs, inputs.edges)
    if not (listed or of_edges):
        raise InputError("`encode` has no columns to work on. Name them in `nodes.features` or `edges.features`.")
    widths = []
    for source, wanted in zip([*listed, *of_edges], _choices(keys, [*listed, *of_edges]), strict=True):
        widths.append(len(source.columns))
        with suppress(InputError):  # the training rows may be read otherwise
            widths[-1] = max(1, len(feature_names(fit_first_rows(*source, wanted, keys.max_categories))))
    return sum(widths[: len(listed)]), sum(widths[len(listed) :])


def find_encoding(stage: IngestKeys, inputs: Inputs, edges: EdgeTable, nodes: NodeSet, context: Context) -> Encoding:
    """The split must have been written."""
    assert stage.encode
    if stage.encode.like is None:
        keys = context.fingerprints.identify(stage, exclude={"undirected", "self_loops", "duplicates"})
        fitted = context.draft.piece(ENCODING, keys, partial(_fit_all, stage, inputs, edges, nodes, context))
    else:
        taken = _taken(stage, context)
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


def _taken(stage: IngestKeys, context: Context) -> Facts:
    like = stage.encode and stage.encode.like
    if not (facts := stored_encoding(context.inputs["encode"])):
        raise InputError(f"{like!r} has no encoding to take. Give its graph `encode: auto`, or remove `encode` here.")
    named = {"nodes": any(file.features for file in stage.node_files), "edges": stage.edges and stage.edges.features}
    for key in (key for key in named if named[key] and not facts[key]):
        raise InputError(f"{like!r} encoded no columns of the {key}. Remove `{key}.features`.")
    if facts["edges"] and (
        stage.edge_features or ("duplicates" in stage.model_fields_set and stage.duplicates == "merge")
    ):
        raise InputError(f"{like!r} encoded columns of the edges. Remove `edge_features` and `duplicates: merge`.")
    return facts


def _fit_all(stage: IngestKeys, inputs: Inputs, edges: EdgeTable, nodes: NodeSet, context: Context) -> Facts:
    assert stage.encode
    (listed, of_edges), tasks, most = _sources(inputs, edges), context.tasks, stage.encode.max_categories
    choices, for_nodes, for_edges = _choices(stage.encode, [*listed, *of_edges]), list[Treatment](), list[Treatment]()
    for number, (source, wanted) in enumerate(zip(listed, choices, strict=False)):
        with tasks.scope(f"table {number}"):
            marks, rows = None, "all nodes"
            if inputs.split:
                mark = partial(_mark_nodes, ColdArray(context.folder / "split"), order_of(source.table), tasks.scratch)
                marks, rows = tasks.run_one("marking training rows", mark, fixed=3 * nodes.count, useful=0)
            for_nodes += fit(tasks, ColumnReader(*source, marks), wanted, most)
    if listed:
        context.say(f"the nodes' columns are fitted on {rows}")
    for source in of_edges:
        with tasks.scope("edges"):
            marks, drops = None, stage.unknown_ids == "drop"
            if drops or edges.split is not None:
                select = partial(mark_training_edges, edges, nodes if drops else None, tasks.scratch)
                fixed = nodes.index_bytes * drops + edges.table.working_bytes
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
