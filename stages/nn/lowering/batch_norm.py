"""Batch norm over the whole graph. Sums over all rows are taken in one scan, and used in the next.

Moments are (3, width): the count, Σx and Σx². Slopes are (2, width): Σdy and Σdy·x̂. Both are float64.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def moments_of(x: Tensor) -> Tensor:
    """Squares are taken about the block's own mean, so that a large mean costs no precision."""
    mean, moments = x.mean(0), x.new_empty(3, x.shape[1]).double()
    moments[0].fill_(1)
    moments[1].copy_(mean)
    moments[2].copy_((x - mean).square_().mean(0)).addcmul_(moments[1], moments[1])
    return moments.mul_(len(x))


def statistics(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance."""
    mean = moments[1] / moments[0]
    return mean.float(), (moments[2] / moments[0] - mean * mean).clamp_(min=0).float()


def slopes_of(gradient: Tensor, standardized: Tensor) -> Tensor:
    slopes = gradient.new_empty(2, gradient.shape[1]).double()
    slopes[0].copy_(gradient.sum(0))
    slopes[1].copy_((gradient * standardized).sum(0))
    return slopes


def through_statistics(moments: Tensor, slopes: Tensor, standardized: Tensor) -> Tensor:
    """Return what each row's dy gains because the row also moves the mean and the variance."""
    means = (slopes / -moments[0]).float()
    return means[0].addcmul(standardized, means[1])


def update_running(weights: dict[str, Tensor], prefix: str, moments: Tensor, momentum: float | None) -> None:
    """As torch does for one batch."""
    mean, variance = statistics(moments)
    count, batches = moments[0, 0], weights[f"{prefix}num_batches_tracked"].add_(1)
    share = batches.float().reciprocal_() if momentum is None else momentum
    weights[f"{prefix}running_mean"].lerp_(mean, share)
    weights[f"{prefix}running_var"].lerp_(variance * (count / (count - 1).clamp_(min=1)).float(), share)
