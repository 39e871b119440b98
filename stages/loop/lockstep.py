"""Keep the ranks' copies of a user's loop in step, so that together they compute what rank 0's would alone.

Each call first checks that all have come to it. It then takes rank 0's weights and random state, and on the way back
rank 0's gradient. For a process that is alone, all of this is nothing.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy

from outcrop.pipeline.base.files import digest
from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.ranks.gloo import Group
from outcrop.pipeline.ranks.group import ALONE, LostRankError, Ranks
from outcrop.pipeline.stage import InputError

PIECE = MIB // 4  # values
MOST_DRIFT = 0.05  # of a gradient's norm. A GPU's sums have no fixed order, so a head's copies drift a little apart.
SAME_CALLS = "Every rank must make the same calls in the same order, so put none under `if rank == 0`."
SAME_DRAWS = "Draw them with torch, or seed the other generators alike on every rank."
SAME_LOSS = (
    "Every rank gets all rows, and must compute the same loss of them. Seed torch alike on every rank before you "
    "build a head, or make it a part of the model that you bind."
)
ADVICE = {
    "graph": "Open it from one store on every rank, or give `trainers=1` to work alone.",
    "model": "Build the same on every rank, and put it in the same mode.",
    "nodes": f"Every rank asks for all that the call is about, and Outcrop shares the work. {SAME_DRAWS}",
    "pairs": f"Every rank asks for all that the call is about, and Outcrop shares the work. {SAME_DRAWS}",
}


class OutOfStepError(InputError):
    """Every rank raises this at the same point, so they can go on together."""


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _first_other(found: list[Any]) -> int:
    """Return the first rank whose value is not rank 0's, or else 0."""
    return next((rank for rank, each in enumerate(found) if each != found[0]), 0)


class Lockstep:
    """All of its methods are called on one thread. Without `join`, the process is alone."""

    def __init__(self, join: Callable[[], Group] | None) -> None:
        self._join, self.shared = join, join is not None
        self._group: Group | None = None
        self.steps = 0  # that have been checked, which names a call on all ranks

    @property
    def ranks(self) -> Ranks:
        if self._join and not self._group:
            self._group = self._join()
        return self._group or ALONE

    def check(self, call: str, **given: Any) -> None:
        """Refuse to go on unless all ranks make this call. `given` is JSON, under keys of ADVICE or others."""
        found = self.ranks.gather([call, {key: digest(value) for key, value in given.items()}, self.steps])
        self.steps = 1 + max(each[2] for each in found)
        if other := _first_other([each[0] for each in found]):
            raise OutOfStepError(f"rank 0 came to {found[0][0]}, and rank {other} to {found[other][0]}. {SAME_CALLS}")
        for key in given:
            if other := _first_other([each[1][key] for each in found]):
                advice = ADVICE.get(key, SAME_CALLS)
                raise OutOfStepError(f"ranks 0 and {other} differ in the {key} of {call}. {advice}")

    def follow(self, call: str, tensors: Mapping[str, Tensor], model: Any = None, **given: Any) -> None:
        """Check a call. Then take rank 0's values for these tensors, and the state of its generators."""
        if not self.shared:
            return
        ranks = self.ranks
        tensors = {name: each for name, each in tensors.items() if not is_lazy(each) and each.layout == torch.strided}
        forms = [(name, each.shape, str(each.dtype), each.is_cuda) for name, each in tensors.items()]
        self.check(call, **given, model=[model, forms])
        found = ranks.gather([xxhash.xxh3_64_hexdigest(_bytes(each).data) for each in tensors.values()])
        for tensor, *digests in zip(tensors.values(), *found, strict=True):
            if _first_other(digests):
                ranks.broadcast(values := _bytes(tensor))
                tensor.data.copy_(torch.from_numpy(values).view(tensor.dtype).view(tensor.shape))
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[each.device.index] for each in tensors.values() if each.is_cuda][
            :1
        ]
        for generator in generators:
            ranks.broadcast((state := generator.get_state()).numpy())
            generator.set_state(state)

    def check_loss(self, values: Tensor) -> None:
        """`values` are what a function that each rank applies to its own rows gives for the same few."""
        first, *_ = found = np.array(self.ranks.gather(values.tolist()))
        if not np.allclose(found, first, 1e-3, 1e-4 * np.abs(np.nan_to_num(first)).mean(), equal_nan=True):
            raise OutOfStepError("the ranks gave `mean_loss` functions that differ. Give it the same on every rank.")

    def leaders(self, gradient: Tensor) -> Tensor:
        """Return rank 0's gradient of a result, on the host. Refuse it if another rank's is far from it."""
        if not self.shared:
            return gradient.cpu()
        ranks, apart, norm = self.ranks, 0.0, 0.0
        own = gradient.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for low, high in ranges(0, own.numel(), PIECE):
            before = (piece := own.view(-1)[low:high]).double()
            ranks.broadcast(piece.numpy())
            apart, norm = apart + float((before - piece).square().sum()), norm + float(piece.double().square().sum())
        if other := _first_other(ranks.gather(apart > MOST_DRIFT**2 * norm)):
            raise OutOfStepError(f"ranks 0 and {other} called `backward` on losses that differ. {SAME_LOSS}")
        return own

    def leave(self) -> None:
        """Make the ranks that wait for this one fail. At their next call, all meet again."""
        if self._group:
            self._group.close()
        self._group = None

    def end(self) -> None:
        """Refuse to end while another rank makes one more call."""
        if self._group:
            with suppress(LostRankError):
                self.check("the end of the session")
