"""The features, labels and masks of some nodes of a stored graph, under PyG's names."""

import numpy as np

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.features import dense_features

GAP_BYTES, READ_BYTES = 64 * KIB, 512 * KIB  # rows closer than the first are read together, up to the second

Index = np.ndarray | slice


def _read_rows(array: DiskArray, rows: np.ndarray) -> np.ndarray:
    order, out = np.argsort(rows), np.empty((len(rows), *array.shape[1:]), array.dtype)
    wanted = rows[order]
    apart = (np.diff(wanted) * array.row_bytes > GAP_BYTES) | (np.diff(wanted * array.row_bytes // READ_BYTES) > 0)
    for places in filter(len, np.split(order, np.flatnonzero(apart) + 1)):
        low = int(rows[places[0]])
        out[places] = array.read(low, int(rows[places[-1]]) + 1)[rows[places] - low]
    return out


class NodeValues:
    """Holds the labels and the split. It holds targets and features too if they fit `room`, or reads them by row."""

    def __init__(self, graph: Result, room: float, features: bool = True) -> None:
        self._facts = facts = GraphFacts(**graph.facts)
        self._codes = ProductCodes.stored(graph) if facts.span else None
        self._vectors = {name: graph.cold(name).load() for name in ("labels", "split") if graph.has(name)}
        self._arrays: dict[str, DiskArray | np.ndarray] = {}
        for name in ["targets"] * graph.has("targets") + ["features"] * bool(features and facts.features):
            array = dense_features(graph) if name == "features" else graph.raw(name)
            self._arrays[name], room = (array.read(), room - array.nbytes) if array.nbytes <= room else (array, room)

    @property
    def held_bytes(self) -> int:
        """Return what the targets and features took of `room`."""
        return sum(array.nbytes for array in self._arrays.values() if isinstance(array, np.ndarray))

    def _rows(self, name: str, rows: Index) -> np.ndarray:
        array = self._arrays[name]
        return array[rows] if isinstance(array, np.ndarray) else _read_rows(array, np.asarray(rows))

    def labelled(self) -> np.ndarray:
        return self._vectors["labels"] >= 0

    def of(self, rows: Index) -> dict[str, np.ndarray]:
        """Return the values of some rows. A slice of rows is allowed only if every array is held."""
        found, kind = {}, self._facts.labels
        if "features" in self._arrays:
            stored = self._rows("features", rows)
            found["x"] = self._codes.decode(stored) if self._codes else stored.astype(np.float32, copy=False)
        if kind == "numbers":
            targets = self._rows("targets", rows)
            found["y"] = targets[:, 0] if targets.shape[1] == 1 else targets
        elif kind in ("lists", "one-hot"):
            flags = np.unpackbits(self._rows("targets", rows), 1, self._facts.classes, "little")
            found["y"] = np.where(self._vectors["labels"][rows, None] < 0, np.float32("nan"), flags)
        elif "labels" in self._vectors:
            found["y"] = self._vectors["labels"][rows].astype(np.int64)
        if "split" in self._vectors:
            found |= {f"{name}_mask": self._vectors["split"][rows] & bit > 0 for name, bit in SPLITS.items()}
        return found
