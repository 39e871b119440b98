"""Measure what torch allocates."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MARGIN = 1.25  # for what an operation allocates inside itself


class Watching(TorchDispatchMode):
    """Sees each of torch's operations on this thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds, and memory that the budget has given away by now."""
        return False


class Peak(Watching):
    """`bytes` is the most that the results of operations hold at once, with a margin."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self._live = 0, dict[int, int]()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **(keywords or {}))
        for tensor in () if operation.is_view else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.bytes = max(self.bytes, int(MARGIN * sum(self._live.values())))
        return result
