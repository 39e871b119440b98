"""What the ranks that run one model settle among themselves: its first weights, and the figures that they report."""

from collections.abc import Mapping

import torch

from outcrop.pipeline.ranks.group import Ranks
from outcrop.pipeline.stage import Facts
from outcrop.stages.runtime.program.workload import Weights
from outcrop.stages.runtime.session import Session

EXCHANGED = "bytes_exchanged"


def take_leaders(ranks: Ranks, weights: Weights) -> None:
    """Overwrite tensors on the host with rank 0's. A user's module may draw its own from no seed of ours."""
    for name in sorted(weights):
        weights[name] = each = weights[name].detach().contiguous()
        ranks.broadcast(each.as_strided([each.numel()], [1]).view(torch.uint8).numpy())


def joined_meters(ranks: Ranks, own: Mapping[str, float]) -> dict[str, float]:
    """Return the sums of all ranks' counts, and rank 0's times."""
    found = ranks.gather(dict(own))
    return {name: found[0][name] if name.endswith("seconds") else sum(each[name] for each in found) for name in own}


def device_metrics(session: Session) -> Facts:
    """Return rank 0's device, the most that any rank allocated on its own, and the number of ranks."""
    found = session.ranks.gather(session.device_metrics())
    return found[0] | {"peak_device_bytes": max(each["peak_device_bytes"] for each in found), "trainers": len(found)}


def pass_metrics(session: Session) -> Facts:
    """Return those of a session that has made its one pass."""
    return joined_meters(session.ranks, {EXCHANGED: session.meters()[EXCHANGED]}) | device_metrics(session)
