"""Stream a prediction result to Parquet or CSV."""

from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import Export, Result
from outcrop.stages.graph.edge_types import RELATION_NAMES
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.table_writer import as_lists, batch_bytes, write_table
from outcrop.stages.predict import PAIRS

# By the name of the array.
COLUMNS = {"predictions": "prediction", "logits": "logits", "probabilities": "probabilities", "embeddings": "embedding"}
LINK_COLUMNS = {"predictions": "score", "probabilities": "probability", "embeddings": "embedding"}


def _row_names(result: Result, to: Export) -> dict[str, Names]:
    """Return the first columns, which say what each row is about."""

    def ids(kind: str | None, room: int) -> Names:
        return Names((result.member(kind, {}) if kind else result).cold("ids"), to.scratch, room)

    if not (ends := result.facts.get("ends")):
        return {"id": ids(result.facts.get("target"), 0)}  # the rows ascend, so they are quick to read from a file
    types = {kind: ids(kind, to.room // 2 // len(set(ends))) for kind in set(ends)}
    relations = (
        {"relation": Names(result.cold(RELATION_NAMES), to.scratch, to.room // 8)} if result.has(RELATION_NAMES) else {}
    )
    return {"src": types[ends[0]], "dst": types[ends[1]]} | relations


def write_predictions(result: Result, to: Export) -> None:
    task, names, on_pairs = result.facts["task"], _row_names(result, to), "ends" in result.facts
    rows = result.raw(PAIRS if on_pairs else "rows")
    leading = ["src", "dst", *["relation"] * result.facts["relations"]] if on_pairs else ["id"]
    columns = LINK_COLUMNS if task == "link" else COLUMNS
    arrays = {column: result.raw(array) for array, column in columns.items() if result.has(array)}
    if "prediction" in arrays and task != "regression":
        names["prediction"] = Names(result.cold("classes"), to.scratch, to.room // (8 if on_pairs else 2))

    def cells(column: str, values: np.ndarray) -> pa.Array:
        if column == "prediction":
            return _predicted(task, values, names)
        return as_lists(values) if column in COLUMNS.values() else pa.array(values[:, 0])

    def batch(low: int, high: int) -> pa.RecordBatch:
        first = dict(zip(leading, np.atleast_2d(rows.read(low, high).T), strict=False))
        return pa.record_batch(first | {name: cells(name, array.read(low, high)) for name, array in arrays.items()})

    copies = {"prediction": 64 if task == "multilabel" else 8}
    row = 32 * len(leading) + sum(array.row_bytes * copies.get(name, 1) for name, array in arrays.items())
    size = max(1, batch_bytes(to.path) // row)
    write_table(starmap(batch, chain([(0, 0)], ranges(0, len(rows), size))), names, to.path)


def _predicted(task: str, predictions: np.ndarray, names: dict[str, Names]) -> pa.Array:
    """Return a class number or a list of them for each row; for regression, the outputs."""
    if task == "regression":
        return pa.array(predictions[:, 0]) if predictions.shape[1] == 1 else as_lists(predictions)
    if task != "multilabel":
        return pa.array(predictions)
    rows, labels = np.unpackbits(predictions, 1, names["prediction"].count, "little").nonzero()
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(predictions) + 1)).astype(np.int32), labels)
