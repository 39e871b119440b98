"""How a block's rows are laid out when they leave a device: the forms of a record.

A dense record is rows × columns of float32. A packed one holds only the non-zeros, which after ReLU and dropout are
about a quarter. In 4-byte words, it is `rows + 1` offsets from the record's start, then for each row a bit mask of its
non-zero columns and their values, and last a few spare words, so that whole vectors can be moved at any row's end.

Either may be `half`: its values are bfloat16, rounded to the nearest, and each row is padded to a whole word.
"""

WORD, SPARE_WORDS = 4, 8


def dense_row_bytes(columns: int, half: bool) -> int:
    return 4 * ((columns + half) >> half)


def packed_row_bytes(columns: int, density: float, half: bool) -> float:
    """Return the size of a packed row with this share of non-zeros."""
    return 4 * (1 + (columns + 31) // 32) + (2 * density * columns + 1 if half else 4 * density * columns)


def packed_record_bytes(last_offset: int) -> int:
    return 4 * (last_offset + SPARE_WORDS)


def most_record_bytes(rows: int, columns: int, packed: bool, half: bool = False) -> int:
    values = rows * dense_row_bytes(columns, half)
    return values + rows * int(packed_row_bytes(columns, 0, False)) + 4 * (1 + SPARE_WORDS) if packed else values
