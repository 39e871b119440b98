"""The recommendations so far, in a folder that outlasts a failure, so that a stopped run goes on from them."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import read_json, write_json
from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.memory.disk import DiskArray

COLUMNS = {"src": np.int32, "rank": np.int32, "dst": np.int32, "score": np.float32}  # nodes are ingest rows
PIECE_BYTES = 64 * KIB


class FoundRows:
    """One file has the rows. Another says how many of them are safely on disk, and for how many sources."""

    def __init__(self, folder: Path, seconds: float, afresh: bool) -> None:
        self._path, self._state, self._seconds = folder / "rows", folder / "state.json", seconds
        self.sources, self._checksum, self._saved_at = 0, xxhash.xxh3_128(), time.monotonic()
        self._path.touch()
        if afresh:
            self._state.unlink(missing_ok=True)
        self._file = self._path.open("r+b")
        with suppress(StoreError, LookupError, TypeError):
            state, found = read_json(self._state), xxhash.xxh3_128()
            for low, high in ranges(0, state["bytes"], PIECE_BYTES):
                found.update(self._file.read(high - low))
            if found.hexdigest() == state["checksum"]:
                self.sources, self._checksum = state["sources"], found
        self._file.truncate(self._file.seek(self._file.tell() if self.sources else 0))

    def add(self, sources: np.ndarray, nodes: np.ndarray, scores: np.ndarray) -> None:
        """Take the next sources' top k, which -1 pads."""
        k, bits = nodes.shape[1], scores.reshape(-1).view(np.int32)
        nodes = nodes.reshape(-1)
        for low, high in ranges(0, len(nodes), PIECE_BYTES // 32):
            kept = low + np.flatnonzero(nodes[low:high] >= 0)
            rows = np.stack([sources[kept // k], kept % k + 1, nodes[kept], bits[kept]], 1, dtype=np.int32).tobytes()
            self._file.write(rows)
            self._checksum.update(rows)
        self.sources += len(sources)
        if time.monotonic() - self._saved_at >= self._seconds:
            self.save()

    def save(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        state = {"sources": self.sources, "bytes": self._file.tell(), "checksum": self._checksum.hexdigest()}
        write_json(self._state, state)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._size = self._file.tell()
        self._file.close()
        if not self.sources:  # so that a folder with nothing to go on from is removed
            self._path.unlink()

    def rows(self) -> DiskArray:
        """Return them once this is closed, with each score's bits as an int32."""
        return DiskArray(self._path, np.dtype(np.int32), (self._size // 16, len(COLUMNS)))
