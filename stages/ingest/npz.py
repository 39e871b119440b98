"""SciPy's `.npz` files, streamed: the members are inflated side by side and never held whole."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import ranges
from outcrop.stages.ingest.npy import read_header

ADVICE = "Save a CSR, CSC or COO matrix with scipy.sparse.save_npz, or a dense array with numpy.save."


class _Member:
    """One array of the archive, read from start to end."""

    def __init__(self, archive: zipfile.ZipFile, name: str, stack: ExitStack) -> None:
        self._file = stack.enter_context(archive.open(f"{name}.npy"))
        self.shape, self.by_column, self.dtype = read_header(self._file, f"{archive.filename}: {name}")

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, ExitStack]]:
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            yield archive, stack
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole SciPy sparse matrix ({error}). {ADVICE}") from error


@dataclass(frozen=True)
class SparseFile:
    path: Path
    layout: str
    shape: tuple[int, int]
    count: int
    dtype: np.dtype

    @classmethod
    def open(cls, path: Path) -> "SparseFile":
        with _opened(path) as (archive, stack):
            layout = str(_Member(archive, "format", stack).read(1).astype(str)[0])
            rows, columns = _Member(archive, "shape", stack).read(2).tolist()
            data = _Member(archive, "data", stack)
        if layout not in ("csr", "csc", "coo"):
            raise InputError(f"{path} holds a {layout} matrix. {ADVICE}")
        return cls(path, layout, (rows, columns), data.shape[0], data.dtype)

    def entries(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield rows, columns and values as the file orders them, at most `size` at a time."""
        with _opened(self.path) as (archive, stack):
            data = _Member(archive, "data", stack)
            places = self._coordinates if self.layout == "coo" else self._expanded
            for rows, columns in places(archive, stack, size):
                if min(rows.min(), columns.min()) < 0 or rows.max() >= self.shape[0] or columns.max() >= self.shape[1]:
                    raise ValueError(f"an index lies outside its shape {self.shape}")
                yield rows.astype(np.int64), columns.astype(np.int64), data.read(len(rows))

    def _coordinates(
        self, archive: zipfile.ZipFile, stack: ExitStack, size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows, columns = _Member(archive, "row", stack), _Member(archive, "col", stack)
        for low, high in ranges(0, self.count, size):
            yield rows.read(high - low), columns.read(high - low)

    def _expanded(
        self, archive: zipfile.ZipFile, stack: ExitStack, size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        pointers, indices = _Member(archive, "indptr", stack), _Member(archive, "indices", stack)
        offsets = pointers.read(1)
        for first, last in ranges(0, pointers.shape[0] - 1, size):
            offsets = np.concatenate([offsets[-1:], pointers.read(last - first)])
            for low, high in ranges(int(offsets[0]), int(offsets[-1]), size):
                major, minor = (
                    np.repeat(np.arange(first, last), np.diff(offsets.clip(low, high))),
                    indices.read(high - low),
                )
                yield (major, minor) if self.layout == "csr" else (minor, major)
