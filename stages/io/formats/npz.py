"""`.npz` files, NumPy's and SciPy's, streamed: the members are inflated side by side and never held whole."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.stage import InputError, suggest
from outcrop.stages.io.formats.array import Array, to_arrow
from outcrop.stages.io.formats.npy import read_header
from outcrop.stages.io.formats.table import Batch, Part, Table

ADVICE = "Save a CSR, CSC or COO matrix with scipy.sparse.save_npz, or a dense array with numpy.save."
MOST_STREAMS = 8  # an array in column order is inflated once for each column

Places = Iterator[tuple[np.ndarray, np.ndarray]]  # batches of the rows and the columns of entries


class _Member:
    """One array of the archive, read from start to end."""

    def __init__(self, archive: zipfile.ZipFile, name: str, stack: ExitStack) -> None:
        self._file = stack.enter_context(archive.open(f"{name}.npy"))
        self.shape, self.by_column, self.dtype = read_header(self._file, f"{archive.filename}: {name}")

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)

    def skip(self, count: int) -> None:
        for low, high in ranges(0, count, 32 * KIB):
            self.read(high - low)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, ExitStack]]:
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            yield archive, stack
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npz file ({error}). {ADVICE}") from error


def open_npz(path: Path, name: str | None) -> "Array | SparseFile":
    with _opened(path) as (archive, stack):
        names = [member.removesuffix(".npy") for member in archive.namelist()]
        if name is None and {"format", "shape", "data"} <= set(names):
            return SparseFile.open(path)
        if name is None and len(names) != 1:
            raise InputError(f"{path} holds the arrays {names}. Name one of them in `array`.")
        if name is not None and name not in names:
            raise InputError(f"{path} has no array {name!r}. {suggest(name, names)}")
        member = _Member(archive, name or names[0], stack)
    return NpzArray(path, name or names[0], member.shape, member.by_column, member.dtype)


@dataclass(frozen=True)
class NpzArray(Array):
    path: Path
    name: str
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype

    seekable = False

    def transposed(self) -> "NpzArray":
        return replace(self, shape=self.shape[::-1], by_column=not self.by_column)

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        streams, each = (self.width, 1) if self.by_column else (1, self.width)
        if streams > MOST_STREAMS:
            raise InputError(
                f"{self.path}: {self.name!r} is in column order, which cannot be streamed by rows from an archive. "
                "Unzip it, and name the .npy file."
            )
        with _opened(self.path) as (archive, stack):
            members = [_Member(archive, self.name, stack) for _ in range(streams)]
            for column, member in enumerate(members):
                member.skip(column * self.shape[0] + low * each)
            for start, stop in ranges(low, high, rows):
                values = [member.read((stop - start) * each) for member in members]
                yield np.stack(values).T if self.by_column else values[0].reshape(-1, each)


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
            lengths, data = _Member(archive, "shape", stack), _Member(archive, "data", stack)
            if lengths.shape != (2,):
                raise InputError(f"{path} holds a sparse array of {lengths.shape[0]} dimension(s). Reshape it to two.")
            rows, columns = lengths.read(2).tolist()
        if layout not in ("csr", "csc", "coo"):
            raise InputError(f"{path} holds a {layout} matrix. {ADVICE}")
        return cls(path, layout, (rows, columns), data.shape[0], data.dtype)

    @property
    def stays_sparse(self) -> bool:
        """Tell whether it takes under half the bytes of dense rows. Above that, dense products are quicker."""
        return self.dtype.kind in "biuf" and 4 * (self.count + self.shape[0]) < self.shape[0] * self.shape[1]

    def entries(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield rows, columns and values as the file orders them, at most `size` at a time."""
        with _opened(self.path) as (archive, stack):
            data = _Member(archive, "data", stack)
            places = self._coordinates if self.layout == "coo" else self._expanded
            for rows, columns in places(archive, stack, size):
                if min(rows.min(), columns.min()) < 0 or rows.max() >= self.shape[0] or columns.max() >= self.shape[1]:
                    raise ValueError(f"an index lies outside its shape {self.shape}")
                yield rows.astype(np.int64), columns.astype(np.int64), data.read(len(rows))

    def _coordinates(self, archive: zipfile.ZipFile, stack: ExitStack, size: int) -> Places:
        if "coords.npy" in archive.namelist():  # SciPy's newer form, with both in one array
            both = _Member(archive, "coords", stack)
            if both.shape != (2, self.count):
                raise ValueError(f"its coords have shape {both.shape}")
            pairs = NpzArray(self.path, "coords", both.shape, both.by_column, both.dtype).transposed()
            yield from ((batch[:, 0], batch[:, 1]) for batch in pairs.batches(0, self.count, size))
            return
        rows, columns = _Member(archive, "row", stack), _Member(archive, "col", stack)
        for low, high in ranges(0, self.count, size):
            yield rows.read(high - low), columns.read(high - low)

    def _expanded(self, archive: zipfile.ZipFile, stack: ExitStack, size: int) -> Places:
        pointers, indices = _Member(archive, "indptr", stack), _Member(archive, "indices", stack)
        offsets = pointers.read(1)
        for first, last in ranges(0, pointers.shape[0] - 1, size):
            offsets = np.concatenate([offsets[-1:], pointers.read(last - first)])
            for low, high in ranges(int(offsets[0]), int(offsets[-1]), size):
                major = np.repeat(np.arange(first, last), np.diff(offsets.clip(low, high)))
                minor = indices.read(high - low)
                yield (major, minor) if self.layout == "csr" else (minor, major)


class SparseTable(Table):
    """A sparse matrix as the table of its entries."""

    def __init__(self, matrix: SparseFile) -> None:
        self.path, self.names, self.rows, self.matrix = matrix.path, ["row", "column", "value"], matrix.count, matrix

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        first = 0
        for entries in self.matrix.entries(rows):
            yield first, [to_arrow(entries[column]) for column in columns]
            first += len(entries[0])

    def place(self, row: int) -> str:
        return f"{self.path}, stored entry {row} (from 0)"
