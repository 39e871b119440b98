"""Read and write a state dict's tensors in batches of rows, so that one may be larger than memory."""

import math
import mmap
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import MIB, ranges

MAP_NORESERVE = 0x4000  # without it, Linux refuses a mapping that is larger than memory


class Rows(Protocol):
    """The rows of a matrix, wherever they are. A `DiskArray` is such."""

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        """Yield them in order, about so many at a time. Each batch is valid until the next."""


def batch_rows(shape: Sequence[int], room: int = MIB) -> int:
    return max(1, room // (4 * math.prod(shape[1:])))


def untouched(shape: Sequence[int]) -> np.ndarray:
    """Return float32 zeros that take no memory until they are written to."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(memory, np.float32).reshape(shape)


@dataclass(frozen=True)
class HeldRows:
    tensor: Tensor

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        return (part.float().numpy().reshape(len(part), -1) for part in self.tensor.detach().split(rows))


@dataclass(frozen=True)
class StackedRows:
    parts: Sequence[Rows]

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        return (batch for part in self.parts for batch in part.batches(rows))


@dataclass(frozen=True)
class SavedRows:
    """A tensor in a file of `torch.save`."""

    path: Path
    name: str
    layout: Tensor  # as `torch.load` gives it on the meta device

    def _span(self, first: int, count: int) -> Tensor:
        size, start = self.layout.element_size(), _offset(self.layout)
        data = np.fromfile(self.path, np.uint8, count * size, offset=start + first * size)
        return torch.from_numpy(data).view(self.layout.dtype)

    def read(self, part: Tensor) -> Tensor:
        """Read a view of `layout`: in one piece, or if it lies by columns, one for each."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
        if not part.numel():
            return torch.empty(part.shape, dtype=part.dtype)
        if part.dim() == 2 and part.stride(1) > part.stride(0) and span > 2 * part.numel():
            return torch.stack([self.read(column) for column in part.unbind(1)], 1)
        return self._span(int(part.storage_offset()), span).as_strided(part.shape, part.stride())

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        for low, high in ranges(0, len(self.layout), rows):
            if not (values := self.read(self.layout[low:high]).float()).isfinite().all():
                raise not_finite(self.path, self.name)
            yield values.numpy().reshape(high - low, -1)


def not_finite(path: Path, name: str) -> InputError:
    return InputError(f"{path}: {name!r} holds a NaN or an infinity. Start from other weights.")


def _offset(layout: Tensor) -> int:
    offset = layout.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def _lies_open(path: Path) -> bool:
    """torch's older format, and an archive that was compressed afterwards, can only be read whole."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    return False


def load_state(path: Path, left: Sequence[str]) -> Any:
    """Load what a file holds. In a state dict, the tensors that are `left` in the file come on the meta device."""
    in_pieces = bool(left) and _lies_open(path)
    with torch.serialization.safe_globals([UninitializedParameter, UninitializedBuffer]):
        state = torch.load(path, map_location="meta" if in_pieces else "cpu", weights_only=True)
    if not isinstance(state, dict):
        return state
    for name, each in state.items() if in_pieces else ():
        if isinstance(each, Tensor) and not is_lazy(each) and name not in left:
            state[name] = SavedRows(path, name, each).read(each.detach())
    return without_lazy(state)


def without_lazy(state: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the weights of lazy layers that never ran, and zero their biases, which PyG has left as raw memory."""
    lazy = [name for name, each in state.items() if is_lazy(each)]
    for name in lazy:
        if isinstance(bias := state.get(name.removesuffix("weight") + "bias"), Tensor) and not is_lazy(bias):
            bias.detach().zero_()
    return {name: each for name, each in state.items() if name not in lazy}


def saved_rows(path: Path, name: str, tensor: Tensor) -> Rows:
    """Return the rows of a tensor that `load_state` gave."""
    if tensor.is_meta:
        return SavedRows(path, name, tensor.detach())
    if not tensor.isfinite().all():
        raise not_finite(path, name)
    return HeldRows(tensor)


def save_tensors(value: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch's own complaint hides the system's, such as a full disk
        raise error.__context__ or error from None


def save_state(state: Mapping[str, Tensor], streamed: Mapping[str, Rows], path: Path) -> None:
    """Of a tensor that is `streamed`, `state` gives only the shape. torch lays the file out, and the values follow."""
    if not streamed:
        return save_tensors(dict(state), path)
    with torch.serialization.skip_data():
        save_tensors(dict(state), path)
    layouts, elsewhere = torch.load(path, map_location="meta", weights_only=True), {id(state[n]) for n in streamed}
    with path.open("r+b") as file:
        for name, tensor in state.items():
            file.seek(_offset(layouts[name]) + int(tensor.storage_offset()) * tensor.element_size())
            if name in streamed:
                file.writelines(
                    np.ascontiguousarray(each).data for each in streamed[name].batches(batch_rows(tensor.shape))
                )
            elif id(tensor) not in elsewhere:
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
