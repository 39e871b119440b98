"""Arrow stores one kind of value in several ways. Readers give the simplest: no dictionary, view or extension."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

VIEWS = (pa.ListViewArray, pa.LargeListViewArray)
LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, *VIEWS)
BYTES = (pa.BinaryArray, pa.LargeBinaryArray, pa.BinaryViewArray)


def normalised(cells: pa.Array) -> pa.Array:
    """Return the same values as numbers, text, or lists of those, where they are such. Others stay as they are."""
    if isinstance(cells, pa.DictionaryArray):
        return normalised(cells.dictionary).take(cells.indices)
    if isinstance(cells, pa.ExtensionArray) and cells.type.extension_name.startswith("arrow."):
        return normalised(cells.storage)
    if isinstance(cells, pa.StringViewArray):
        return cells.cast(pa.large_string())
    if type(cells) in BYTES:  # Hive and Impala do not mark their text as text
        texts = (value if value is None else value.decode(errors="backslashreplace") for value in cells.to_pylist())
        return pa.array(texts, pa.large_string())
    if type(cells) in LISTS:
        values = normalised(cells.flatten())
        if values.type != cells.type.value_type or isinstance(cells, VIEWS):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            return pa.LargeListArray.from_arrays(offsets, values, mask=cells.is_null())
    return cells
