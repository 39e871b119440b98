"""Store a data set's fixed negatives, as `graph/pairs.py` describes them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.ingest.datasets.held_out import REPLACED, HeldOut, zip_batches
from outcrop.stages.ingest.datasets.link_table import LinkTable

BYTES_PER_PAIR = 128


def store_negatives(table: LinkTable, rows: DiskArray, nodes: tuple[int, int], context: Context) -> Facts:
    """`rows` has the pairs of the table's rows, which end with the held-out ones. `nodes` counts each end's type."""
    first = len(rows) - sum(split.rows for split in table.splits.values())
    for name, split in table.splits.items():
        count, width = split.negatives
        if count:
            target = context.draft.raw(f"{'candidates' if width else 'negatives'}_{name}", (count, 3), np.int32)
            write = partial(_write, split, rows, first, nodes, target)
            least = 2 * BYTES_PER_PAIR * (1 + width)
            context.tasks.add(f"writing negatives of {name}", [write], least=least, useful=32 * MIB)
        first += split.rows
    return {}


def _write(split: HeldOut, rows: DiskArray, first: int, nodes: tuple[int, int], target: RawArray, room: int) -> None:
    size = room // BYTES_PER_PAIR
    lists = _candidates(split, rows, first, nodes, size) if split.replacements else _pool(split, nodes, size)
    target.write(0, len(target), lists)


def _checked(values: np.ndarray, nodes: int, path: Path, key: str) -> np.ndarray:
    if not (valid := (values >= 0) & (values < nodes) & (values == np.floor(values))).all():
        raise InputError(
            f"{path}: `{key}` has {values[~valid][0]}, and the nodes are 0 to {nodes - 1}. Download the data set again."
        )
    return values


def _pool(split: HeldOut, nodes: tuple[int, int], size: int) -> Iterator[np.ndarray]:
    array = split.arrays["edge_neg"]
    for batch in array.batches(0, array.shape[0], size):
        pairs = np.zeros((len(batch), 3), np.int32)
        for end, count in enumerate(nodes):
            pairs[:, end] = _checked(batch[:, end], count, array.path, "edge_neg")
        yield pairs


def _candidates(split: HeldOut, rows: DiskArray, first: int, nodes: tuple[int, int], size: int) -> Iterator[np.ndarray]:
    keys, width = split.replacements, split.negatives[1]
    size = max(1, size // (len(keys) * (1 + width)))
    held = ([rows.read(*span)] for span in ranges(first, first + split.rows, size))
    for pairs, *others in zip_batches([held, split.batches(keys, size)], f"the arrays of {split.path}"):
        groups = np.empty((len(pairs), len(keys), 1 + width, 3), np.int32)
        groups[:] = pairs[:, None, None]
        if (pairs[:, 0] < 0).any():
            raise InputError(
                f"{split.path} has fixed negatives for a held-out edge that was dropped. Remove `self_loops` or "
                "`unknown_ids`; or to do without the split, set `dataset.split: false`."
            )
        for at, (key, values) in enumerate(zip(keys, others, strict=True)):
            groups[:, at, 1:, REPLACED[key]] = _checked(values, nodes[REPLACED[key]], split.arrays[key].path, key)
        yield groups.reshape(-1, 3)
