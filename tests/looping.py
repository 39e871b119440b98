"""What it means for a loop on a `Session` to match the same loop in PyG."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from graphs import flat, pyg_logits
from matching import is_statistic
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Data

import outcrop

NODES, FEATURES, CLASSES, EDGE_FEATURES, RELATIONS = 150, 10, 4, 3, 3


def hub_graph(nodes=NODES, edges=400, seed=0):
    """It is directed, with two hubs, loops, repeats and isolated nodes, and with every kind of data on its edges."""
    rng = np.random.default_rng(seed)
    linked = np.flatnonzero(np.arange(nodes) % 20 != 7)
    drawn, hubs = rng.choice(linked, (2, edges)), np.full(len(linked) // 2, nodes - 1)
    parts = drawn, [linked[: len(hubs)], hubs], [hubs - 5, linked[-len(hubs) :]], drawn[[0, 0], :9], drawn[:, :20]
    index = np.hstack([*parts, [[1], [0]]])
    index, split = index[:, np.lexsort(index)], rng.integers(4, size=nodes)
    arrays = {
        "x": rng.standard_normal((nodes, FEATURES), np.float32),
        "y": rng.integers(CLASSES, size=nodes),
        "edge_index": index.copy(order="C"),
        "edge_weight": rng.uniform(0.1, 1.5, index.shape[1]).astype(np.float32),
        "edge_attr": rng.standard_normal((index.shape[1], EDGE_FEATURES), np.float32),
        "edge_type": rng.integers(RELATIONS, size=index.shape[1]),
        **{f"{name}_mask": split == at for at, name in enumerate(("train", "val", "test"))},
    }
    return Data(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def first(result):
    return next(each for each in tree_leaves(result) if each is not None)


def in_float64(model, data):
    return copy.deepcopy(model).double(), data.clone().apply(lambda x: x.double() if x.is_floating_point() else x)


def check_loop(model, graph, data, epochs=3, lr=0.05, forward=pyg_logits, **resources):
    """From the same weights, the loop gives PyG's losses, change in the weights and outputs. Return how it ran."""
    with outcrop.Session(graph, **{"device": "cpu", **resources}) as session:
        net = session.bind(model)
        twin, data = in_float64(model, data)
        nodes = next(each for each in data.node_stores if "y" in each)
        start = flat(twin.state_dict(), lambda name: not is_statistic(name))
        optimizers = [torch.optim.SGD(each.parameters(), lr, weight_decay=0.01) for each in (model, twin)]
        for epoch in range(epochs):
            ours = F.cross_entropy(first(net("train")), session.labels("train"))
            theirs = F.cross_entropy(forward(twin, data)[nodes.train_mask], nodes.y[nodes.train_mask])
            assert abs(ours.item() - theirs.item()) < 1e-4, f"another loss in epoch {epoch}: {ours} {theirs}"
            for loss, optimizer in zip((ours, theirs), optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        plan = session.describe()
        model.eval()
        with torch.no_grad():
            found = first(net())
    ours, theirs = (flat(each.state_dict(), lambda name: not is_statistic(name)) for each in (model, twin))
    assert (ours - theirs).norm() <= 5e-4 * (theirs - start).norm(), "another change in the weights"
    for name in filter(is_statistic, twin.state_dict()):
        torch.testing.assert_close(
            model.state_dict()[name], twin.state_dict()[name], rtol=1e-3, atol=1e-4, check_dtype=False
        )
    twin.eval().load_state_dict(model.state_dict())
    np.testing.assert_allclose(found, forward(twin, data).detach(), rtol=1e-4, atol=1e-4)
    return plan
