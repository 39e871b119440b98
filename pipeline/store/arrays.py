"""A result's arrays. Both kinds are Zarr to other tools, and both are chunked by their size alone.

Raw arrays are uncompressed, so their chunk files can be read directly into a buffer. Cold arrays are read rarely and go
through a compressor. Each call into Zarr costs milliseconds and a change of threads, so reading does without it.
"""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from numcodecs import Blosc, VLenUTF8
from numpy.typing import DTypeLike
from zarr.codecs import BloscCodec
from zarr.dtype import parse_dtype

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import read_json, wrote
from outcrop.pipeline.base.sizes import KIB, PAGE, ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray, Spill
from outcrop.pipeline.store import chunks as chunking
from outcrop.pipeline.store.result import Guard

COLD_CHUNK_BYTES = 256 * KIB
TEXT_CHUNK_ROWS, TEXT_CHUNK_BYTES = 2048, 1024 * KIB
COPIES, TEXT_OBJECT_BYTES = 6, 64  # of a value on its way through Zarr; and what Python adds to a text


class Decoded(NamedTuple):
    """What other tools see of a raw array whose rows are codes. Outcrop reads the codes themselves."""

    width: int
    dtype: DTypeLike
    codec: Any  # from an array to bytes, for Zarr


@cache
def _metadata(dtype: np.dtype) -> dict[str, Any]:
    """Return Zarr's description of an uncompressed array of this type."""
    files: dict[str, Any] = {}
    zarr.create_array(files, shape=(1,), dtype=dtype, compressors=None)
    return dict(json.loads(files["zarr.json"].to_bytes()))


@dataclass(frozen=True)
class RawArray(DiskArray):
    """An uncompressed array. Each of its chunk files holds whole rows."""

    chunk_rows: int
    guard: Guard | None

    @classmethod
    def create(
        cls,
        path: Path,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        decoded: Decoded | None = None,
        overwrite: bool = True,
        most_rows: int = 0,
    ) -> "RawArray":
        """`most_rows`, if given, is the length of a chunk, so that spills of that length can be linked as chunks."""
        rows, row_bytes = shape[0], math.prod(shape[1:]) * np.dtype(dtype).itemsize
        shown_bytes = decoded.width * np.dtype(decoded.dtype).itemsize if decoded else row_bytes
        chunk_rows = min(rows, most_rows) or chunking.chunk_rows(rows, row_bytes, shown_bytes)
        shown = (decoded.width,) if decoded else shape[1:]
        meta = _metadata(np.dtype(decoded.dtype if decoded else dtype)) | {
            "shape": [rows, *shown],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *shown]}},
        }
        if decoded:
            meta["codecs"] = [decoded.codec.to_dict()]
            meta["attributes"] = {"stored": {"data_type": np.dtype(dtype).name, "shape": list(shape)}}
        if overwrite:
            shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True, exist_ok=True)
        with (path / "zarr.json").open("x") as file:
            json.dump(meta, file, indent=2, default=int)
        wrote(path / "zarr.json")
        return cls(path, np.dtype(dtype), shape, chunk_rows, None)

    @classmethod
    def open(cls, path: Path, guard: Guard | None) -> "RawArray":
        meta = read_json(path / "zarr.json")
        chunk_rows = meta["chunk_grid"]["configuration"]["chunk_shape"][0]
        stored = meta["attributes"].get("stored", meta)
        return cls(path, np.dtype(stored["data_type"]), tuple(stored["shape"]), chunk_rows, guard)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def chunk_ranges(self, chunks: int = 1) -> list[tuple[int, int]]:
        """Return the rows of each group of `chunks` chunks: what one task may write."""
        return list(ranges(0, len(self), chunks * self.chunk_rows))

    @cached_property
    def _chunk_paths(self) -> list[Path]:
        rest = "0" * (len(self.shape) - 1)
        return [self.path.joinpath("c", str(chunk), *rest) for chunk in range(ceil_div(len(self), self.chunk_rows))]

    def _extents(self, start: int, stop: int) -> Iterator[tuple[Path, int, int]]:
        size = self.chunk_rows * self.row_bytes
        for chunk in range(start // size, ceil_div(stop, size)):
            path = self._chunk_paths[chunk]
            if self.guard:
                self.guard.check(path)
            low = max(start - chunk * size, 0)
            yield path, low, min(stop - chunk * size, size) - low

    def write(self, low: int, high: int, batches: Iterable[np.ndarray]) -> None:
        """Fill the chunks that hold rows [low, high) from batches of any size."""
        row = low
        with ExitStack() as opened:
            for batch in batches:
                rest = np.ascontiguousarray(batch, self.dtype)
                while len(rest):
                    offset = row % self.chunk_rows
                    if row == low or offset == 0:
                        opened.close()
                        file = opened.enter_context(self._new_chunk(row).open("wb"))
                        file.truncate(self.chunk_rows * self.row_bytes)  # Zarr pads the last chunk
                    part, rest = rest[: self.chunk_rows - offset], rest[self.chunk_rows - offset :]
                    file.write(part.data)
                    row += len(part)
        if row != high:
            raise StoreError(f"{self.path.name}: got rows up to {row:,} where {high:,} were due. Run again.")
        for path in self._chunk_paths[low // self.chunk_rows : ceil_div(high, self.chunk_rows)]:
            wrote(path)

    def link(self, low: int, spill: DiskArray) -> bool:
        """Make a spill the chunk that starts at row `low`, if it is just that and on the same file system."""
        fits = (spill.dtype, len(spill)) == (self.dtype, self.chunk_rows) and spill.nbytes % PAGE == 0
        if not (fits and isinstance(spill, Spill)):
            return False
        path = self._new_chunk(low)
        path.unlink(missing_ok=True)
        try:
            path.hardlink_to(spill.path)
        except OSError:
            return False
        wrote(path, spill.checksum)
        return True

    def _new_chunk(self, row: int) -> Path:
        path = self._chunk_paths[row // self.chunk_rows]
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _decompressed(path: Path, rows: int, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "T":
        return np.array(VLenUTF8().decode(Blosc().decode(path.read_bytes())), dtype)
    Blosc().decode(path.read_bytes(), values := np.empty(rows, dtype))
    return values


@dataclass(frozen=True)
class ColdArray:
    """A compressed vector of numbers or text."""

    path: Path
    guard: Guard | None = None

    def write(self, length: int, dtype: Any, read: Any, text_bytes: int = 0, room: int = 0) -> None:
        """Create the array from `read(low, high)`, as many chunks at a time as fit in `room`, and at least one.

        Chunks of text are sized by `text_bytes`.
        """
        text = dtype is str or np.dtype(dtype).kind == "T"
        text_rows = min(TEXT_CHUNK_ROWS, TEXT_CHUNK_BYTES * length // max(1, text_bytes))
        rows = max(1, min(length, text_rows if text else COLD_CHUNK_BYTES // np.dtype(dtype).itemsize))
        array = zarr.create_array(
            self.path,
            shape=(length,),
            dtype=str if text else dtype,
            chunks=(rows,),
            compressors=BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"),
            overwrite=True,  # a task may be run again
            config={"write_empty_chunks": True},
        )
        copies = (
            COPIES * rows * (text_bytes // max(1, length) + TEXT_OBJECT_BYTES if text else np.dtype(dtype).itemsize)
        )
        for low, high in ranges(0, length, rows * max(1, room // copies)):
            array[low:high] = read(low, high)
        for path in filter(Path.is_file, self.path.rglob("*")):
            wrote(path)

    def save(self, values: np.ndarray) -> None:
        self.write(len(values), values.dtype, lambda low, high: values[low:high])

    def _layout(self) -> tuple[int, int, np.dtype]:
        """Return the length, that of a chunk, and the type."""
        meta = read_json(self.path / "zarr.json")
        dtype = np.dtype(parse_dtype(meta["data_type"], zarr_format=3).to_native_dtype())
        return meta["shape"][0], meta["chunk_grid"]["configuration"]["chunk_shape"][0], dtype

    def batches(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each chunk with its first row."""
        length, rows, dtype = self._layout()
        for chunk, (low, high) in enumerate(ranges(0, length, rows)):
            path = self.path / "c" / str(chunk)
            if self.guard:
                self.guard.check(path)
            yield low, _decompressed(path, rows, dtype)[: high - low]

    def item(self, row: int) -> Any:
        low, batch = next((low, batch) for low, batch in self.batches() if row < low + len(batch))
        return batch[row - low : row - low + 1].tolist()[0]

    def load(self) -> np.ndarray:
        length, _, dtype = self._layout()
        values = np.empty(length, dtype)
        for low, batch in self.batches():
            values[low : low + len(batch)] = batch
        return values
