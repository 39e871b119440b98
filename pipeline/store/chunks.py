"""How a raw array is cut into chunks, which follows from its shape alone."""

import math

from outcrop.pipeline.base.sizes import MIB, PAGE, ceil_div, round_up

CHUNK_BYTES = 16 * MIB


def chunk_rows(rows: int, row_bytes: int, shown_bytes: int) -> int:
    """`shown_bytes` is what a row decodes to. Where there are several chunks, each is a whole number of pages."""
    chunks = max(1, ceil_div(rows * shown_bytes, CHUNK_BYTES))
    return max(1, min(rows, round_up(ceil_div(rows, chunks), PAGE // math.gcd(PAGE, row_bytes))))


def stored_bytes(rows: int, row_bytes: int, shown_bytes: int) -> int:
    """Return an array's bytes on disk, where Zarr pads the last chunk."""
    return round_up(rows, chunk_rows(rows, row_bytes, shown_bytes)) * row_bytes
