"""Labels that come with a split's ids, as an array with a row for each node."""

from pathlib import Path

import numpy as np

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import Spool
from outcrop.stages.ingest.inputs.opened_files import SetLabels
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npy import NpyFile
from outcrop.stages.io.ids.id_lists import listed_rows
from outcrop.stages.io.ids.node_set import Index, NodeSet


def scatter_labels(source: SetLabels, nodes: NodeSet, folder: Path, room: int) -> Array:
    """Nodes in no split get NaN. The files are read once for each block of nodes that fits."""
    sets = [(getattr(source.ids, name), NpyFile.open(file.path)) for name, file in source.labels.files().items()]
    first = sets[0][1]
    for ids, labels in sets:
        if (labels.shape[0], labels.width) != (
            NpyFile.open(ids.path).shape[0],
            first.width,
        ) or labels.dtype.kind in "US":
            raise InputError(
                f"{labels.path} holds {labels.dtype} in shape {labels.shape}. Give a row of {first.width} number(s) "
                f"for each id in {ids.path.name}."
            )
    index, spool = Index(nodes), Spool(folder, np.float64, room // 8, (first.width,))
    for low, high in ranges(0, nodes.count, max(1, (room // 2 + 16 * nodes.count) // (8 * first.width))):
        block = np.full((high - low, first.width), np.nan)
        for ids, labels in sets:
            done = 0
            for rows in listed_rows(ids, index, room // 4 // first.width):
                inside = (rows >= low) & (rows < high)
                block[rows[inside] - low] = next(labels.batches(done, done + len(rows), len(rows)))[inside]
                done += len(rows)
        spool.append(block)
    return NpyFile(spool.close().path, (nodes.count, first.width), False, np.dtype(np.float64), 0)
