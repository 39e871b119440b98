"""Lay small in-memory matrices out as a device's kernels take them, for checks."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.stages.graph.tiles import Index, Strip
from outcrop.stages.kernels.device import Device, Rows


def bits_and_rank(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    padded = np.pad(chosen, (0, -len(chosen) % 64))
    return np.packbits(padded, bitorder="little").view(np.uint64), np.cumsum([0, *padded])[:-1:64].astype(np.uint32)


def rows_of(device: Device, chosen: np.ndarray, low: int = 0) -> Rows:
    bits, rank = map(device.put, bits_and_rank(chosen[: 0 if chosen.all() else None]))
    return Rows(bits, rank, int(chosen[:low].sum()), low, len(chosen), int(chosen[low:].sum()))


def strips_of(
    device: Device,
    matrix: sparse.csr_array,
    bounds: list[int],
    bands: int,
    column_bytes: int,
    values: type = np.float32,
) -> list[Strip]:
    """Tile a matrix indexed [row, source], and return a strip for each band."""
    width = ceil_div(matrix.shape[1], bands)
    tiles = [
        matrix[low:high, band * width : (band + 1) * width].sorted_indices()
        for band in range(bands)
        for low, high in pairwise(bounds)
    ]
    bits, rank = zip(*(bits_and_rank(np.diff(tile.indptr) > 0) for tile in tiles), strict=True)
    starts = [np.unique(tile.indptr).astype(np.uint32) for tile in tiles]
    sizes = [(len(words), len(slots), tile.nnz) for words, slots, tile in zip(bits, starts, tiles, strict=True)]
    directories = np.split(np.cumsum([(0, 0, 0), *sizes[:-1]], axis=0), bands)
    widths = width, column_bytes, np.dtype(values).itemsize
    index = Index(np.array(bounds), directories, np.concatenate(bits), np.concatenate(rank), *widths)
    index, parts, strips = index.moved(device.put), len(bounds) - 1, []
    for band, directory in enumerate(directories):
        own = slice(band * parts, (band + 1) * parts)
        arrays: tuple[np.ndarray, ...] = (
            np.concatenate(starts[own]),
            np.concatenate([tile.indices for tile in tiles[own]]).astype(f"u{column_bytes}"),
            np.concatenate([tile.data for tile in tiles[own]]).astype(values),
        )
        strips.append(Strip(index, band, *directory[0, 1:].tolist(), *(device.put(a.view(np.uint8)) for a in arrays)))
    return strips
