"""Call a user's loss function on a block of rows, and get its gradient from autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.stages.nn.core.refusal import failing_line

LossFunction = Callable[[Tensor, Tensor], Tensor]  # (outputs, labels) -> one value for each row


@dataclass(frozen=True)
class UserLoss:
    """Any callable, as the op `Loss` takes it. `loss_probe.checked_loss` makes one that is tried and measured."""

    function: LossFunction
    name: str  # in messages
    temporaries: int = 0  # float32 values that `evaluate` allocates for each row

    def refusal(self, cause: str, advice: str) -> InputError:
        return InputError(f"the loss {self.name} {cause}. {advice}")

    def evaluate(self, outputs: Tensor, labels: Tensor, differentiated: bool = True) -> tuple[Tensor, ...]:
        """Return v = function(outputs, labels), of shape (rows,), and if asked ∂ Σv / ∂ outputs."""
        if not differentiated:
            with self._blaming(outputs, labels), torch.no_grad():
                return (self._by_row(self.function(outputs.clone(), labels.clone()), len(outputs)),)
        # On a GPU, autograd would otherwise work on a thread of its own, and so off the run's stream.
        with self._blaming(outputs, labels), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            leaf = outputs.detach().requires_grad_()
            # It may write to its arguments, and these are views of what later ops and epochs read.
            values = self._by_row(self.function(leaf.clone(), labels.clone()), len(outputs))
            self._check_leaves(values, leaf)
            return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]

    def _by_row(self, values: object, rows: int) -> Tensor:
        if not isinstance(values, Tensor):
            raise self.refusal(
                f"returns {'None' if values is None else f'a {type(values).__name__}'}",
                "Return a tensor with one value for each row, made by torch's operations, without `.item()`.",
            )
        if values.shape in ((rows,), (rows, 1)) or values.numel() == rows == 1:  # `squeeze` makes one row a scalar
            return values.reshape(rows)
        if values.numel() == 1:
            raise self.refusal(
                f"returns one number for {rows:,} rows",
                'Return one for each row, as with `reduction="none"`. Outcrop takes the mean over the nodes.',
            )
        raise self.refusal(
            f"returns shape {tuple(values.shape)} for {rows:,} rows",
            f"Return shape ({rows},). Combine a row's columns, as with `.mean(dim=1)`, and check that no operation "
            "broadcasts shape (rows,) against (rows, 1).",
        )

    def _check_leaves(self, values: Tensor, outputs: Tensor) -> None:
        """The gradient must lead to the outputs, and to no weight, which would never be trained."""
        nodes = [values.grad_fn] if values.grad_fn else []
        seen = set(nodes)
        for node in nodes:
            earlier = {each for each, _ in node.next_functions if each} - seen
            seen |= earlier
            nodes += earlier
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if not any(leaf is outputs for leaf in leaves):
            raise self.refusal(
                "has no gradient with respect to the outputs",
                "Compute it from them by torch's differentiable operations, without `detach`, `argmax` or NumPy.",
            )
        if len(leaves) > 1:
            raise self.refusal(
                "uses a weight, which would get no gradient from it",
                "Move that step into the model, or `detach()` the weight. For an L2 penalty, use `weight_decay`.",
            )

    @contextmanager
    def _blaming(self, outputs: Tensor, labels: Tensor) -> Iterator[None]:
        try:
            yield
        except (OutcropError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".")
            at = f" at {line}" if (line := failing_line(error)) else ""
            advice = (
                f"It is called as `fn(outputs, labels)`, here with {_described(outputs)} and {_described(labels)}. "
                "Make it work on any number of rows."
            )
            if "device" in cause:
                advice = "It runs on the CPU as well as the GPU. Move its constants by `.to(outputs.device)`."
            raise self.refusal(f"failed{at} ({cause})", advice) from error


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
