"""The user's id for each ingest row, or label for each class, on the way out to a table."""

import os
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa

from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.io.formats.array import to_arrow


def _read_spans(path: Path, starts: np.ndarray, stops: np.ndarray) -> bytes:
    """Return ascending ranges of a file's bytes, end to end. Those that touch take one read."""
    apart = np.flatnonzero(starts[1:] != stops[:-1])
    runs = zip(
        [*starts[:1].tolist(), *starts[apart + 1].tolist()], [*stops[apart].tolist(), *stops[-1:].tolist()], strict=True
    )
    with path.open("rb", buffering=0) as file:
        return b"".join([os.pread(file.fileno(), stop - start, start) for start, stop in runs])


class Names:
    """A cold array that is looked up by number: in memory if it fits in `room`, and otherwise in files.

    `_values` has the numbers themselves, or for text the offset of each in `_text` and one more.
    """

    def __init__(self, array: ColdArray, scratch: Path, room: int) -> None:
        self._values, self._text = scratch / uuid4().hex, scratch / uuid4().hex
        self._dtype, self._is_text, self.count = np.dtype(np.int64), False, 0
        with self._values.open("wb") as values, self._text.open("wb") as text:
            for _, batch in array.batches():
                self.count += len(batch)
                if batch.dtype.kind == "T":
                    self._is_text, encoded = True, [each.encode() for each in batch.tolist()]
                    sizes = np.fromiter(map(len, encoded), np.int64)
                    values.write((text.tell() + sizes.cumsum() - sizes).data)
                    text.writelines(encoded)
                else:
                    self._dtype = batch.dtype
                    values.write(batch.tobytes())
            if self._is_text:
                values.write(np.int64(text.tell()).tobytes())
            size = values.tell(), text.tell()
        self._held_values = np.fromfile(self._values, self._dtype) if size[0] <= room else None
        self._held_text = None
        if self._is_text and self._held_values is not None and sum(size) <= room:
            self._held_text = _strings(self._held_values, self._text.read_bytes())

    def _look_up(self, numbers: np.ndarray) -> np.ndarray:
        if self._held_values is not None:
            return self._held_values[numbers]
        distinct, places = np.unique(numbers.astype(np.int64), return_inverse=True)
        each = self._dtype.itemsize
        return np.frombuffer(_read_spans(self._values, distinct * each, (distinct + 1) * each), self._dtype)[places]

    def text_bytes(self, numbers: np.ndarray) -> np.ndarray | None:
        """Return the length of each name, if they are text."""
        return self._look_up(numbers + 1) - self._look_up(numbers) if self._is_text else None

    def of(self, numbers: np.ndarray) -> pa.Array:
        if not self._is_text:
            return to_arrow(self._look_up(numbers))
        if self._held_text is not None:
            return self._held_text.take(numbers).cast(pa.string())
        distinct, places = np.unique(numbers, return_inverse=True)
        starts, stops = self._look_up(distinct), self._look_up(distinct + 1)
        found = _strings(np.append(0, (stops - starts).cumsum()), _read_spans(self._text, starts, stops))
        return found.take(places).cast(pa.string())


def _strings(offsets: np.ndarray, text: bytes) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
