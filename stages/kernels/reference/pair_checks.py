"""The kernels for pairs beside torch's autograd, and beside a draw that lists every node."""

import numpy as np
import torch

from outcrop.stages.graph.jit.rng import draw64, uniform
from outcrop.stages.kernels.device import Device, Draw, Terms


def check_pairs(device: Device, width: int, rectified: bool, rows: int, relational: bool, count: int = 700) -> None:
    """The weight has `rows`, or is absent. Node 0 is an end of over half of the pairs, and some are gaps."""
    rng, nodes, outputs = np.random.default_rng(width), 40, 1 if relational else max(1, rows)
    pairs = rng.integers([nodes, nodes, max(1, rows)], size=(count, 3)) * (rng.random((count, 3)) < 0.4)
    pairs[(gaps := rng.random(count) < 0.05), :2] = -1
    wide = [
        torch.tensor(rng.standard_normal((size, width + 3)), dtype=torch.float32)
        for size in (nodes, nodes, max(1, rows))
    ]
    left, right, weight = leaves = [each[:, 1:-2].double().requires_grad_() for each in wide]
    a, b = left[pairs[:, 0]], right[pairs[:, 1]]
    expected = ((a + b).relu() if rectified else a * b) @ (weight if rows else torch.ones_like(weight)).T
    expected = expected.gather(1, torch.from_numpy(pairs[:, 2:])) if relational else expected
    gradient = torch.tensor(rng.standard_normal((count, outputs)), dtype=torch.float32)
    expected.backward(gradient * torch.from_numpy(~gaps)[:, None])

    places = [device.put(rng.permutation(nodes).astype(np.int32)) for _ in range(2)]
    undone = [np.append(device.get(each).argsort(), -1)[pairs[:, end]] for end, each in enumerate(places)]
    listed = device.place(torch.tensor(np.stack([*undone, pairs[:, 2]], 1), dtype=torch.int32))
    device.place_pairs(listed, places[0], places[1], placed := torch.empty_like(listed))
    given = [device.place(each)[:, 1:-2] for each in wide]
    terms = Terms(given[0], given[1], given[2] if rows else None, rectified, relational)
    scores = device.place(torch.full((count, outputs), np.nan))
    for add in (False, True):
        device.score_pairs(placed, terms, scores, add)
    twice = np.where(gaps[:, None], -np.inf, 2 * expected.detach().numpy())
    np.testing.assert_allclose(scores.cpu().numpy(), twice, rtol=1e-4, atol=1e-4)
    changes = [device.place(torch.ones_like(each)) for each in wide[: 2 + bool(rows)]]
    for share in range(shares := 3 if device.name == "cpu" else 1):
        device.pairs_back(
            placed, terms, device.place(gradient), [*(each[:, 1:-2] for each in changes), None][:3], share, shares
        )
    for change, leaf in zip(changes, leaves, strict=False):
        assert leaf.grad is not None
        np.testing.assert_allclose(change.cpu().numpy() - 1, np.pad(leaf.grad, ((0, 0), (1, 2))), rtol=1e-4, atol=2e-4)


def check_draws(device: Device, negatives: int, one_type: bool, tags: int, nodes: int = 12) -> None:
    """The anchors are joined to any share of the nodes, from none to all. The first and last groups are cut short."""
    rng, key, skipped = np.random.default_rng(negatives), 77, 5
    names, places = (rng.permutation(nodes).astype(np.int32) for _ in range(2))
    known = [np.flatnonzero(rng.random(nodes) < share) for share in np.linspace(-0.1, 1.2, nodes * tags)]
    firsts, lows = np.cumsum([0, 9, *rng.integers(1, 4, len(known) - 1)]), np.cumsum([3, *map(len, known)])
    groups = np.stack([np.arange(len(firsts)), firsts, lows, np.append(lows[1:], lows[-1])], 1)
    others, expected = rng.integers(nodes, size=firsts[-1]).astype(np.int32), []
    for number, own in enumerate(known):
        anchor, tag = divmod(number, tags)
        free = np.setdiff1d(np.arange(nodes), [*own, *[names[anchor]] * one_type])
        stream = np.uint64(draw64(np.uint64(draw64(key, names[anchor])), tag))
        for ordinal, other in enumerate(others[firsts[number] : firsts[number + 1]]):
            turn, *shares = (uniform(stream, ordinal * (negatives + 1) + slot) for slot in range(negatives + 1))
            turned, cuts = np.roll(free, -int(turn * len(free))), np.arange(negatives + 1) * len(free) // negatives
            ranges = zip(np.split(turned, cuts[1:-1]), shares, strict=True)
            picks = [other, *(each[int(share * len(each))] if len(each) else -1 for each, share in ranges)]
            ends = [[anchor, places[pick]] if pick >= 0 else [-1, -1] for pick in picks]
            expected.append([[*(each[::-1] if tag & 1 else each), tag >> 1] for each in ends])
    arrays = groups, others[skipped:], np.concatenate(known).astype(np.int32)
    rows, wanted, joined = (device.put(each.reshape(-1).view(np.uint8)) for each in arrays)
    draw = Draw(rows, wanted, joined, skipped, 3, tags, nodes, one_type, key, device.put(names), device.put(places))
    device.draw_pairs(
        draw, out := device.place(torch.zeros(len(others) - skipped - 1, negatives + 1, 3, dtype=torch.int32))
    )
    np.testing.assert_array_equal(out.cpu().numpy(), expected[skipped:-1])
