"""Keep a block's list of rows, and their spans in a strip, from one epoch to the next."""

from collections.abc import Callable, Hashable

from torch import Tensor

from outcrop.pipeline.base.sizes import round_up

ALLOCATION = 512  # torch's allocator rounds up to this many bytes


class RowLists:
    """It keeps the first that are made, until `room` bytes are used. Each epoch asks for the same ones."""

    def __init__(self) -> None:
        self.room = 0
        self._kept: dict[Hashable, Tensor] = {}
        self._addresses: set[int] = set()

    def keeps(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is a kept one, whose address can then be part of a key."""
        return tensor.data_ptr() in self._addresses

    def get(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key in self._kept:
            return self._kept[key]
        made = make()
        if 0 < (size := round_up(made.nbytes, ALLOCATION)) <= self.room:
            self.room -= size
            self._kept[key] = made
            self._addresses.add(made.data_ptr())
        return made
