"""Zarr arrays, of format 2 or 3, decoded one chunk at a time."""

import json
import math
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array, check_readable
from outcrop.stages.io.formats.file_keys import zarr_files

CHUNK_COPIES = 3  # as stored, as decoded, and the part that was asked for
READ_AHEAD_BYTES = 16  # for each value of a batch


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, RuntimeError, OSError, TypeError, EOFError) as error:
        raise InputError(f"{path} is not a whole Zarr array ({error}). Write or copy it again.") from error


def _describe_absent(path: Path, stored: Any) -> str:
    """Zarr writes no chunk that holds the fill value alone, so such a chunk cannot be told from one that was lost."""
    grid = list(map(ceil_div, stored.shape, stored.shards or stored.chunks))

    def is_chunk(file: Path) -> bool:
        at = tuple(map(int, re.findall(r"\d+", str(file.relative_to(path)))))
        inside = len(at) == len(grid) and all(map(operator.lt, at, grid))
        return inside and file == path / stored.metadata.encode_chunk_key(at)

    # The files are counted, as the grid may be far larger.
    absent = math.prod(grid) - sum(map(is_chunk, zarr_files(path)))
    return bool(absent) * (
        f"{path.name}: {absent:,} of {math.prod(grid):,} {'shards' if stored.shards else 'chunks'} are absent, and "
        f"read as the fill value, {stored.fill_value}"
    )


@dataclass(frozen=True)
class ZarrArray(Array):
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    working_bytes: int = 0
    absent: str = ""  # what to say of the chunks that have no file
    flipped: bool = False

    @classmethod
    def open(cls, path: Path) -> "ZarrArray":
        with _explained(path):
            stored = zarr.open(path, mode="r")
            if isinstance(stored, zarr.Group):
                raise InputError(f"{path} is a Zarr group of {sorted(stored)}. Name one of them in `array`.")
        codecs = {key: value for key, value in stored.metadata.to_dict().items() if key != "attributes"}
        if "pickle" in json.dumps(codecs, default=repr).lower():
            raise InputError(f"{path} is stored with the pickle codec, which can run code. Save it with another.")
        check_readable(path, stored.shape, stored.dtype)
        working = CHUNK_COPIES * math.prod(stored.chunks) * stored.dtype.itemsize
        return cls(path, stored.shape, stored.dtype, stored.chunks, working, _describe_absent(path, stored))

    def transposed(self) -> "ZarrArray":
        return replace(self, shape=self.shape[::-1], chunks=self.chunks[::-1], flipped=not self.flipped)

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        if self.absent:
            note(self.absent)
        stored, step = zarr.open_array(self.path, mode="r"), self.chunks[0]
        # A caller has room for several copies of a batch, so more can be read ahead. Even so, chunks that are tall and
        # narrow are decoded several times.
        ahead = rows * max(1, READ_AHEAD_BYTES // self.dtype.itemsize)
        span = ahead // step * step or step
        whole_rows = math.prod(self.chunks[1:]) >= self.width
        for start, stop in ranges(low // step * step, high, span):
            for first, last in ranges(max(low, start), stop, span if whole_rows else ahead):
                block = self._read(stored, first, last)
                yield from (block[at : at + rows] for at in range(0, len(block), rows))

    def _read(self, stored: Any, low: int, high: int) -> np.ndarray:
        dtype = self.dtype if self.dtype.kind == "T" else self.dtype.newbyteorder("=")
        block = np.empty((high - low, self.width), dtype)
        # Zarr decodes all the chunks of one request at once, so a request takes as many as `block` would fill.
        step = math.prod(self.chunks[1:]) if high - low < self.chunks[0] else self.width
        with _explained(self.path):
            for left, right in ranges(0, self.width, step):
                where = (slice(low, high), slice(left, right))[: len(self.shape)]
                values = stored[where[::-1]].T if self.flipped else stored[where]
                block[:, left:right] = values.reshape(high - low, -1)
        return block
