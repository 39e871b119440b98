"""Declare the tasks that store the labels and the split."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from outcrop.pipeline.stage import Context, Facts
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.ingest import BYTES_PER_NODE
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes import time_split
from outcrop.stages.ingest.nodes.joins import add_reordering, order_of, padded
from outcrop.stages.ingest.nodes.labels import Labels, write_labels
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.ingest.nodes.node_table import SetLabels, TimeSplit
from outcrop.stages.ingest.nodes.splits import scatter_labels, write_split
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns
from outcrop.stages.io.ids.node_set import NodeSet


def targets_bytes_per_node(inputs: NodeInputs) -> int:
    return BYTES_PER_NODE + time_split.BYTES_PER_NODE * isinstance(inputs.split, TimeSplit)


def write_targets(inputs: NodeInputs, nodes: NodeSet, context: Context) -> Facts:
    tasks, source = context.tasks, inputs.labels
    finds_ids = isinstance(inputs.split, SplitFiles) or isinstance(source, SetLabels)
    fixed = nodes.index_bytes * finds_ids + nodes.count * targets_bytes_per_node(inputs)
    with tasks.scope("labels"), ExitStack() as spills:
        if isinstance(source, SetLabels):
            place = partial(scatter_labels, source, nodes, tasks.scratch)
            source = tasks.run_one("placing labels", place, fixed=fixed)
            spills.callback(source.path.unlink, missing_ok=True)
        labels = spills.enter_context(as_array(tasks, source)) if isinstance(source, Array | SparseFile) else source
        width = labels.width if isinstance(labels, Array) else len(labels.columns) if labels else 1
        fixed += labels.row_bytes if isinstance(labels, Array) else 0
        if isinstance(labels, Array) and labels.shape[0] < nodes.count:
            labels = Columns(padded(ArrayTable(labels), nodes), list(range(width)))
        order = order_of(labels.table) if isinstance(labels, Columns) else None
        paths = {name: context.draft.path_of(name) for name in ("labels", "classes", "split", "targets")}
        targets = paths["targets"] if order is None else tasks.scratch / f"targets{inputs.name}"
        write = partial(_labels_and_split, labels, inputs, nodes, paths | {"targets": targets})
        facts = tasks.run_one("reading labels", write, fixed=fixed, useful=nodes.count * width * BYTES_PER_CELL)
        if order is not None and targets.exists():
            rows = RawArray.open(targets, None)
            add_reordering(tasks, "labels", rows, order, context.draft.raw("targets", rows.shape, rows.dtype))
        return facts


def _labels_and_split(
    source: Labels | None, inputs: NodeInputs, nodes: NodeSet, paths: dict[str, Path], room: int
) -> Facts:
    keys = inputs.keys.unlabelled, inputs.keys.label_type
    labels, facts = write_labels(source, nodes.count, *keys, paths, room) if source else (None, {})
    if inputs.split:
        facts |= write_split(inputs.split, labels, nodes, inputs.keys.allows_overlap, paths["split"], room)
    return facts
