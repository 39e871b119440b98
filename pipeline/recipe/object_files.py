"""Write a table or an array that a program holds to a file, a batch at a time. Equal contents give equal bytes."""

import json
import math
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy_format

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import MIB, ranges

BATCH_BYTES = 4 * MIB
GROUP_BYTES = 8 * MIB  # of a row group, roughly
FEWEST_ROWS, MOST_ROWS = 256, 1 << 16  # in a row group
CELL_BYTES = 8
TEXT = pa.large_string()


def write_object(value: Any, path: Path) -> None:
    """Write a table as Parquet, a dense array as `.npy`, and a sparse one as SciPy's `.npz`."""
    try:
        if _is_a(value, "pandas", "DataFrame"):
            _write_table(path, *_pandas_batches(value))
        elif is_sparse(value):
            _write_sparse(value, path)
        elif _is_a(value, "pandas", "Series", "Index") or not hasattr(value, "__arrow_c_stream__"):
            _write_array(value, path)
        else:
            _write_stream(value, path)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"cannot read this {type(value).__name__} ({error}). Give a pandas, Polars or Arrow table, a NumPy array "
            "or a tensor, of plain numbers or text."
        ) from error


def _is_a(value: Any, library: str, *names: str) -> bool:
    """A library that is not loaded cannot have made the value."""
    return library in sys.modules and isinstance(value, tuple(getattr(sys.modules[library], name) for name in names))


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr") or (_is_a(value, "torch", "Tensor") and "sparse" in str(value.layout))


def as_numpy(values: Any) -> np.ndarray:
    """Convert a batch. A tensor may have a gradient, lie on a GPU, or be of a type that NumPy lacks."""
    if _is_a(values, "torch", "Tensor"):
        values = values.detach().cpu()
        lacking = values.is_floating_point() and values.element_size() < 4 and str(values.dtype) != "torch.float16"
        return np.asarray((values.float() if lacking else values).numpy(force=True))
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return np.asarray(values)


def _write_array(array: Any, path: Path) -> None:
    if _is_a(array, "torch", "Tensor"):
        array = array.detach().as_subclass(sys.modules["torch"].Tensor)  # PyG's `EdgeIndex` keeps its shape in a slice
    elif _is_a(array, "pandas", "Series", "Index") and isinstance(array.dtype, np.dtype):
        array = array.to_numpy()
    elif isinstance(array, pa.Array) or _is_a(array, "pandas", "Series", "Index", "Categorical"):
        return _write_vector(array, path)
    elif isinstance(array, np.matrix) or not (hasattr(array, "shape") and hasattr(array, "__getitem__")):
        array = np.asarray(array)
    if _holds_objects(array):
        return _write_vector(array, path)
    with path.open("wb") as file:
        _write_npy(array, file)


def _write_npy(array: Any, file: IO[bytes]) -> None:
    shape = tuple(map(int, array.shape))
    dtype = as_numpy(array[:0]).dtype.newbyteorder("=")
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        dtype = np.result_type(dtype, np.float32)
    if len(shape) > 2 or dtype.kind not in "biufUS":
        raise InputError(f"it holds {dtype} in shape {shape}. Give numbers or text, in one or two dimensions.")
    header = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, header)
    values, width = BATCH_BYTES // max(1, dtype.itemsize), math.prod(shape[1:])
    if width > values:  # as the two rows of an `edge_index` are
        batches = (array[row, low:high] for row in range(shape[0]) for low, high in ranges(0, width, values))
    else:
        batches = (array[low:high] for low, high in ranges(0, shape[0], max(1, values // max(1, width))))
    for batch in batches:
        file.write(np.ascontiguousarray(as_numpy(batch), dtype).reshape(-1).view(np.uint8).data)


def _write_vector(vector: Any, path: Path) -> None:
    """Write a column, which may have gaps, text or lists. As a table, it is read as the array of its values."""
    if getattr(vector, "ndim", 1) != 1:
        raise InputError(f"it holds objects in shape {vector.shape}. Convert it with astype, or give a data frame.")
    rows = getattr(vector, "iloc", vector)
    kind = _arrow_type(rows, len(vector))
    schema = pa.schema({"": kind})
    spans = ranges(0, len(vector), _batch_rows(schema))
    _write_table(path, schema, (pa.record_batch([_cells(rows[low:high], kind)], schema) for low, high in spans))


def _write_sparse(matrix: Any, path: Path) -> None:
    if not hasattr(matrix, "tocsr"):
        matrix = matrix.detach().to_sparse_coo()
        if matrix.sparse_dim() != 2 or matrix.dense_dim():
            raise InputError(f"it is sparse in shape {tuple(matrix.shape)}. Give two sparse dimensions.")
        layout, members = "coo", {"row": matrix._indices()[0], "col": matrix._indices()[1], "data": matrix._values()}
    elif len(matrix.shape) != 2:
        raise InputError(f"it is sparse in shape {matrix.shape}. Reshape it to two dimensions.")
    else:
        matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
        layout, names = matrix.format, ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
        members = {name: getattr(matrix, name) for name in (*names, "data")}
    members |= {"format": np.array([layout]), "shape": np.array(matrix.shape)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in members.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:  # with a fixed date
                _write_npy(array, file)


def _plain(kind: pa.DataType) -> pa.DataType:
    """Return one type for the several in which Arrow can hold the same values."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return TEXT
    return kind


def _cells(values: Any, kind: pa.DataType | None = None) -> pa.Array:
    """Convert some rows of a column, to `kind` if it is known."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "T":
        values = values.astype(object)
    elif hasattr(values, "sparse"):  # pandas has this accessor only for a sparse column
        values = values.sparse.to_dense()
    elif _is_a(column := getattr(values, "array", values), "pandas", "Categorical"):
        values = column.remove_unused_categories()  # or each batch would convert them all
        values = np.asarray(values.astype(object)) if kind == TEXT else values
    if kind == TEXT and _holds_objects(values):
        return pa.array(map(_text, values), TEXT)
    cells = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if isinstance(cells, pa.DictionaryArray):
        cells = _cells(cells.dictionary).take(cells.indices)
    return cells.cast(kind or _plain(cells.type))


def _holds_objects(values: Any) -> bool:
    return isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "OT"


def _text(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    missing = sys.modules["pandas"].isna(value) if "pandas" in sys.modules else value != value
    return None if value is None or missing is True else str(value)


def _arrow_type(rows: Any, count: int) -> pa.DataType:
    """Find the type of a column. One that has several, or one that Arrow lacks, is text, as in a CSV file."""
    if (categories := getattr(getattr(rows[:0], "dtype", None), "categories", None)) is not None:
        return TEXT if isinstance(kind := _arrow_type(categories, len(categories)), pa.ExtensionType) else kind
    try:
        if not _holds_objects(rows[:0]):
            return _cells(rows[:0]).type
        kinds = {_cells(rows[low:high]).type for low, high in ranges(0, count, 4 * FEWEST_ROWS)} or {TEXT}
        return pa.unify_schemas([pa.schema({"": each}) for each in kinds], promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, TypeError):
        if _holds_objects(rows[:0]):
            return TEXT
        raise


def _pandas_batches(frame: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The columns keep their positions, and the index follows them, as in the file that pandas would write."""
    columns = [(_column_name(name), frame.iloc[:, at].iloc) for at, name in enumerate(frame.columns)]
    indexes = _index_columns(frame.index, {name for name, _ in columns})
    columns += indexes.items()
    kinds = [_arrow_type(rows, len(frame)) for _, rows in columns]
    metadata = {"pandas": json.dumps({"index_columns": list(indexes)})} if indexes else None
    schema = pa.schema([(name, kind) for (name, _), kind in zip(columns, kinds, strict=True)], metadata)
    batches = (
        pa.record_batch([_cells(rows[low:high], kind) for (_, rows), kind in zip(columns, kinds, strict=True)], schema)
        for low, high in ranges(0, len(frame), _batch_rows(schema))
    )
    return schema, batches


def _index_columns(index: Any, taken: set[str]) -> dict[str, Any]:
    """An unnamed index of text holds ids. One of numbers may be no more than what a filter left of the row numbers."""
    if index.names == [None] and index.inferred_type == "string" and "id" not in map(str.lower, taken):
        return {"id": index}
    if index.names == [None] and index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        return {}
    names = (f"__index_level_{at}__" if name is None else _column_name(name) for at, name in enumerate(index.names))
    return {name: index.get_level_values(at) for at, name in enumerate(names) if name not in taken}


def _column_name(name: Any) -> str:
    return "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


def _write_stream(table: Any, path: Path) -> None:
    try:
        reader = pa.RecordBatchReader.from_stream(table)
    except pa.ArrowInvalid:  # a stream of one column, such as a Polars series
        return _write_vector(pa.chunked_array(table), path)
    index = {key: text for key, text in (reader.schema.metadata or {}).items() if key == b"pandas"}
    schema = pa.schema([(field.name, _plain(field.type)) for field in reader.schema], index or None)
    rows = _batch_rows(schema)
    slices = (batch.slice(low, high - low) for batch in reader for low, high in ranges(0, len(batch), rows))
    _write_table(path, schema, (pa.record_batch(list(map(_cells, each.columns)), schema) for each in slices))


def _rows_within(size: int, row_bytes: int) -> int:
    return max(FEWEST_ROWS, min(MOST_ROWS, size // max(1, row_bytes)))


def _batch_rows(schema: pa.Schema) -> int:
    """Allow for long lists and texts, whose lengths are not known yet."""
    cells = sum(512 if each.num_fields else 32 if each == TEXT else 1 for each in schema.types)
    return _rows_within(GROUP_BYTES, CELL_BYTES * cells)


def _value_bytes(cells: pa.ChunkedArray) -> int:
    """Measure by the values alone. `nbytes` also depends on how they are held."""
    if pa.types.is_large_string(cells.type):
        return CELL_BYTES * len(cells) + (pc.sum(pc.binary_length(cells)).as_py() or 0)
    return _value_bytes(pc.list_flatten(cells)) if hasattr(cells.type, "value_field") else CELL_BYTES * len(cells)


def _write_table(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Row groups have a fixed length, so that the bytes do not depend on how the table was cut into chunks."""
    if not len(schema):
        raise InputError("the table has no columns. Give it some.")
    rows, held = 0, schema.empty_table()
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none", write_statistics=False) as writer:
        for batch in batches:
            held = pa.concat_tables([held, pa.Table.from_batches([batch])])
            if not rows and len(held) >= FEWEST_ROWS:
                rows = _rows_within(GROUP_BYTES, sum(map(_value_bytes, held[:FEWEST_ROWS].columns)) // FEWEST_ROWS)
            while 0 < rows <= len(held):
                writer.write_table(held[:rows].combine_chunks())
                held = held[rows:]
        if len(held):
            writer.write_table(held.combine_chunks())
