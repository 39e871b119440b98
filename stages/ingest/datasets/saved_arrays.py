"""Find the tensors and NumPy arrays in a file of `torch.save`, so that they can be streamed from where they lie.

Nothing that the file names is imported or called. The few names that describe an array get stand-ins, and any other
name ends the reading.
"""

import codecs
import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import MOST_STREAMS

LONGEST_HELD = 256  # bytes: a longer string is passed over
MOST_OBJECTS = 1 << 20
STORAGES = {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Double": "f8", "Float": "f4"}
STORAGES |= {"Half": "f2", "Bool": "?"}


class NotPlainError(InputError):
    """A pickle holds something else than arrays."""


@dataclass
class _Span:
    """Bytes of the file. The oldest protocols spell each byte of an array as a character, in UTF-8."""

    start: int
    size: int
    spelt: bool = False


class _SpeltReader:
    """Reads a spelt span, forward only."""

    def __init__(self, file: IO[bytes], span: _Span) -> None:
        self._file, self._next, self._end = file, span.start, span.start + span.size
        self._decoder, self._held, self._passed = codecs.getincrementaldecoder("utf-8")(), bytearray(), 0

    def __call__(self, start: int, count: int) -> bytes:
        while True:
            skipped = min(len(self._held), start - self._passed)
            del self._held[:skipped]
            self._passed += skipped
            if len(self._held) >= count or self._next >= self._end:
                return bytes(self._held[:count])
            self._file.seek(self._next)
            self._held += self._decoder.decode(self._file.read(min(64 * KIB, self._end - self._next))).encode("latin1")
            self._next += 64 * KIB


class SavedArray(Array):
    data: _Span | bytes
    offset: int  # it and the strides count values
    strides: tuple[int, ...]

    def __init__(self, path: Path, *_: Any) -> None:
        self.path = path

    def lay_out(self, dtype: np.dtype, data: Any, offset: int, shape: Any, strides: Any) -> "SavedArray":
        numbers = [offset, *shape, *strides]
        if not isinstance(data, _Span | bytes) or not all(type(each) is int and each >= 0 for each in numbers):
            raise ValueError("an array is described wrongly")
        self.dtype, self.data, self.offset, self.shape, self.strides = dtype, data, offset, tuple(shape), tuple(strides)
        return self

    def fill(self, data: Any, dtype: "_Type", shape: Any, by_column: bool) -> "SavedArray":
        strides = (1, *shape[:-1]) if by_column else (*shape[1:], 1)
        return self.lay_out(dtype.dtype, data, 0, shape, strides)

    def transposed(self) -> "SavedArray":
        return SavedArray(self.path).lay_out(self.dtype, self.data, self.offset, self.shape[::-1], self.strides[::-1])

    def _reader(self, file: IO[bytes]) -> Callable[[int, int], bytes]:
        if isinstance(data := self.data, _Span) and data.spelt:
            return _SpeltReader(file, data)
        source, span = (file, data) if isinstance(data, _Span) else (io.BytesIO(data), _Span(0, len(data)))

        def read(start: int, count: int) -> bytes:
            source.seek(span.start + start)
            return source.read(max(0, min(count, span.size - start)))

        return read

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        (down, across, *_), size = (*self.strides, 1), self.dtype.itemsize
        streams, run = (1, self.width) if across == 1 else (self.width, 1)
        if streams > MOST_STREAMS and isinstance(self.data, _Span) and self.data.spelt:
            raise InputError(f"{self.path} has a wide array in column order. Save it again, in row order.")
        with self.path.open("rb") as file:
            readers = [self._reader(file) for _ in range(streams)]
            for first, last in ranges(low, high, max(1, rows * run // max(run, down))):
                count, columns = ((last - first - 1) * down + run) * size, []
                for column, read in enumerate(readers):
                    try:
                        data = read((self.offset + first * down + column * across) * size, count)
                    except UnicodeError:
                        data = b""
                    if len(data) < count:
                        raise InputError(f"{self.path} is damaged or cut short. Download it again.")
                    columns.append(np.ndarray((last - first, run), self.dtype, data, strides=(down * size, size)))
                yield np.hstack(columns)


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufUS":
            raise NotPlainError(f"an array of {self.dtype}")


class _Memo(list[Any]):
    def __setitem__(self, at: Any, value: Any) -> None:
        if at >= MOST_OBJECTS:
            raise NotPlainError("too many objects")
        self.extend([None] * (at + 1 - len(self)))
        super().__setitem__(at, value)


class _Reader(pickle._Unpickler):
    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, path: Path, file: IO[bytes], storages: dict[str, _Span]) -> None:
        super().__init__(file)
        self._path, self._file, self._storages, self.memo = path, file, storages, _Memo()

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (code := STORAGES.get(name.removesuffix("Storage"))):
            return _Type(code)
        stand_ins: dict[str, Callable[..., Any]] = {
            "_codecs.encode": lambda text, _: text.encode("latin1") if isinstance(text, str) else text,
            "__builtin__.bytes": lambda: b"",
            "collections.OrderedDict": dict,
            "numpy.dtype": _Type,
            "numpy.ndarray": lambda: None,
            "numpy.core.multiarray.scalar": lambda *_: None,
            "numpy.core.multiarray._reconstruct": partial(SavedArray, self._path),
            "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: SavedArray(self._path).fill(
                data, dtype, shape, order == "F"
            ),
            "torch._utils._rebuild_tensor_v2": lambda storage, *each: SavedArray(self._path).lay_out(
                *storage, *each[:3]
            ),
        }
        if (known := f"{module}.{name}".replace("numpy._core", "numpy.core")) not in stand_ins:
            raise NotPlainError(f"{module}.{name}")
        return stand_ins[known]

    def persistent_load(self, description: Any) -> tuple[np.dtype, _Span]:
        _, kind, key, _, count, *_ = description
        return kind.dtype, self._storages.setdefault(key, _Span(0, count * kind.dtype.itemsize))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _Type):
            target.dtype = target.dtype.newbyteorder(state[1])
        elif isinstance(target, SavedArray):
            target.fill(state[4], state[2], state[1], state[3])

    def _string(self, length: str, spelt: bool) -> None:
        (size,) = struct.unpack(length, self._file.read(struct.calcsize(length)))
        if size > LONGEST_HELD:
            self.stack.append(_Span(self._file.tell(), size, spelt))
            self._file.seek(size, io.SEEK_CUR)
        else:
            data = self._file.read(size)
            self.stack.append(sys.intern(data.decode()) if spelt else data)

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.FRAME[0]] = lambda self: self._file.read(8)  # frames only say how much may be read ahead
    dispatch[pickle.SHORT_BINUNICODE[0]] = partial(_string, length="<B", spelt=True)
    dispatch[pickle.BINUNICODE[0]] = partial(_string, length="<I", spelt=True)
    dispatch[pickle.BINUNICODE8[0]] = partial(_string, length="<Q", spelt=True)
    dispatch[pickle.BINBYTES[0]] = partial(_string, length="<I", spelt=False)
    dispatch[pickle.BINBYTES8[0]] = dispatch[pickle.BYTEARRAY8[0]] = partial(_string, length="<Q", spelt=False)


def _members(file: IO[bytes]) -> dict[str, int]:
    """Return where each member of torch's archive begins."""
    starts = {}
    for member in zipfile.ZipFile(file).infolist():
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotPlainError("a compressed archive")
        file.seek(member.header_offset + 26)  # the lengths of its name and of its extra field
        starts[member.filename.partition("/")[2]] = sum(struct.unpack("<HH", file.read(4))) + file.tell()
    return starts


def _load(path: Path, file: IO[bytes]) -> Any:
    storages = dict[str, _Span]()
    members = _members(file) if file.read(2) == b"PK" else {"data.pkl": 0}
    file.seek(members["data.pkl"])
    if not isinstance(found := _Reader(path, file, storages).load(), int):
        for key, span in storages.items():
            span.start = members[f"data/{key}"]
        return found
    # Before version 1.6, torch wrote five pickles, and then each storage after its length.
    _, _, found, keys = (_Reader(path, file, storages).load() for _ in range(4))
    end = file.tell()
    for span in map(storages.__getitem__, keys):
        span.start, end = end + 8, end + 8 + span.size
    return found


def saved_arrays(path: Path) -> dict[Any, Any]:
    """Return the file's dict, with a `SavedArray` in the place of each tensor or array."""
    with path.open("rb") as file:
        try:
            if isinstance(found := _load(path, file), dict):
                return found
            raise NotPlainError("no dict")
        except NotPlainError as error:
            raise NotPlainError(f"{path} is a pickle with {error}, which is never loaded") from None
        except Exception as error:  # a damaged pickle can fail in any way
            raise NotPlainError(f"{path} is a pickle that is damaged, or of an unknown form") from error
