"""How a block's rows are laid out when they leave a device: the two forms of a record.

A dense record is rows × columns of float32. A packed one holds only the non-zeros, which after ReLU and dropout are
about a quarter. In 4-byte words, it is `rows + 1` offsets from the record's start, then for each row its values followed
by their column numbers: one byte each up to 256 columns, else two. A row is padded with zeros to a multiple of four.
"""

MOST_PACKED_COLUMNS = 65532  # a row's count shares a word with its address, and gets 16 bits


def entry_bytes(columns: int) -> int:
    return 5 if columns <= 256 else 6


def most_record_bytes(rows: int, columns: int, packed: bool) -> int:
    return 8 + rows * (4 + (columns + 3) // 4 * 4 * entry_bytes(columns)) if packed else rows * columns * 4


def usual_row_bytes(columns: int, density: float) -> float:
    """Return the mean size of a packed row with this share of non-zeros."""
    return 4 + (density * columns + 1.5) * entry_bytes(columns)
