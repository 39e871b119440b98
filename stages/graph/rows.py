"""How a block's rows are laid out when they leave a device: the two forms of a record.

A dense record is rows × columns of float32. A packed one holds only the non-zeros, which after ReLU and dropout are
about a quarter. In 4-byte words, it is `rows + 1` offsets from the record's start, then for each row a bit mask of its
non-zero columns and their values, and last a few spare words, so that whole vectors can be moved at any row's end.
"""

SPARE_WORDS = 8


def mask_words(columns: int) -> int:
    return (columns + 31) // 32


def packed_row_bytes(columns: int, density: float) -> float:
    """Return the size of a packed row with this share of non-zeros."""
    return 4 * (1 + mask_words(columns) + density * columns)


def most_record_bytes(rows: int, columns: int, packed: bool) -> int:
    return rows * int(packed_row_bytes(columns, 1)) + 4 * (1 + SPARE_WORDS) if packed else rows * columns * 4
