"""Messages of a user's own: the formulas that sum them on a CPU, and the threads that take their chunks."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from looping import CLASSES, EDGE_FEATURES, FEATURES, check_loop
from torch import nn

import outcrop
from outcrop.stages.kernels.cpu import formulas
from outcrop.stages.nn.traced.segment_steps import OnEdges
from outcrop.stages.nn.tracing import message_sums
from outcrop.stages.nn.tracing.formula import Formula, Operand, Term, gradients, read

W = 6
BINARY = "add", "sub", "rsub", "mul", "div"


def by_formula(name, arguments, gradient):
    """Return the result, and then each argument's gradient."""
    leaves = [read(at) for at in range(len(arguments))]
    result = message_sums.ARITHMETIC[name](*leaves)
    terms = [result, *map(gradients(result, read(len(leaves))).get, leaves)]
    found = [torch.empty_like(gradient) for _ in terms]
    ends = [Term(formulas.WRITE, (each,), at) for at, each in enumerate(terms, len(leaves) + 1)]
    Formula(ends).run([Operand(each) for each in (*arguments, gradient, *found)], *gradient.shape)
    return found


@pytest.mark.parametrize("width", [1, 37, formulas.TILE + 3])
@pytest.mark.parametrize("name", message_sums.ARITHMETIC)
def test_each_operation_and_its_gradient_is_torchs(name, width):
    torch.manual_seed(0)
    gradient, *arguments = torch.randn(2 + (name in BINARY), 1100 // width, width)
    arguments[0] *= 10 ** torch.empty_like(gradient).uniform_(-9, 1.2)
    arguments[0][0, 0] = 0
    exact = [each.double().requires_grad_() for each in arguments]
    expected = getattr(torch.ops.aten, name)(*exact)
    result, *found = by_formula(name, arguments, gradient)
    torch.testing.assert_close(result, expected.float(), rtol=1e-6, atol=0)
    for ours, theirs in zip(found, torch.autograd.grad(expected, exact, gradient.double()), strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in message_sums.ARITHMETIC if name not in BINARY])
def test_extreme_values_give_what_torch_gives(name):
    x = torch.tensor([[torch.nan, torch.inf, 3e38, 1e4, 104, 89, 88.5, 87, 20, 1e-30]])
    x = torch.cat([x, -x])
    result = by_formula(name, [x], torch.ones_like(x))[0]
    torch.testing.assert_close(result, getattr(torch.ops.aten, name)(x), rtol=1e-6, atol=1e-36, equal_nan=True)


def heads(rows):
    return rows.view(len(rows), 2, -1)


class Own(gnn.MessagePassing):
    """`function` takes the layer, the rows of both ends, and the edges' features."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.edge, self.wide = function, nn.Linear(EDGE_FEATURES, W), nn.Linear(2 * W, W)
        self.columns, self.by_head = nn.Parameter(torch.randn(W)), nn.Parameter(torch.randn(2, 1))
        self.in_head, self.heat = nn.Parameter(torch.randn(W // 2)), nn.Parameter(torch.tensor(0.7))

    def forward(self, x, edge_index, edge_attr, edge_weight):
        return self.propagate(edge_index, x=x, features=edge_attr, weights=edge_weight[:, None])

    def message(self, x_i, x_j, features, weights):
        return self.function(self, x_i, x_j, features) * weights


class Net(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.first, self.own, self.last = nn.Linear(FEATURES, W), Own(function, **options), nn.Linear(W, CLASSES)

    def forward(self, x, edge_index, edge_attr, edge_weight):
        return self.last(self.own(self.first(x).tanh(), edge_index, edge_attr, edge_weight).tanh())


def difference(layer, i, j, features):
    return (j - i).tanh()


def arithmetic(layer, i, j, features):
    gate = (1 - torch.add(i, j, alpha=-2).abs() * layer.columns).sigmoid()
    return gate * F.leaky_relu(-j, 0.3) / (2 + i**2) + F.silu(j * layer.heat) / 3


def with_features(layer, i, j, features):
    return (j + layer.edge(features)).relu()


def distance(layer, i, j, features):
    return (-(step := j - i).square().mean(1, keepdim=True)).exp() * step


def by_head(layer, i, j, features):
    scores = ((heads(i) * heads(j)).sum(-1, keepdim=True) * layer.by_head).tanh()
    return (scores * heads(j) + scores.sum((1, 2), keepdim=True)).flatten(1)


def across_heads(layer, i, j, features):
    """Neither this sum nor this weight's broadcast is over entries that lie together."""
    return (heads(i * j).sum(1, keepdim=True) * heads(j) + heads(i) * layer.in_head).flatten(1).tanh()


def after_a_product(layer, i, j, features):
    step = j - i
    return layer.wide(torch.cat([i, step], 1)).sigmoid() * step


def unknown(layer, i, j, features):
    return (j * i).sin()


# Each with whether it leaves no tensor of edges by columns to torch.
MESSAGES = {
    "difference": (difference, {"aggr": "mean"}, True),
    "backwards": (difference, {"flow": "target_to_source"}, True),
    **{each.__name__: (each, {}, True) for each in (arithmetic, with_features, distance, by_head)},
    **{each.__name__: (each, {}, False) for each in (across_heads, after_a_product, unknown)},
    "greatest": (difference, {"aggr": "max"}, False),
}


@pytest.fixture
def chunks(monkeypatch):
    """Each chunk's thread and segment."""
    seen, apply = [], OnEdges.apply

    def watched(op, *given):
        seen.append((threading.current_thread(), op.job.step.segment.on_cpu))
        return apply(op, *given)

    monkeypatch.setattr(OnEdges, "apply", watched)
    return seen


@pytest.mark.parametrize("name", MESSAGES)
def test_messages_match_pyg_on_threads(hubs, starved, chunks, name):
    function, options, whole = MESSAGES[name]
    torch.manual_seed(0)
    check_loop(Net(function, **options), *hubs, threads=2)
    assert {thread for thread, _ in chunks} - {threading.current_thread()}
    left = [each for _, segment in chunks for each in segment.members if each.form.domain and each.domain.on_edges]
    assert all(each.form.width < W for each in left) == whole


def drawn_message(seed):
    """Any arithmetic on both ends, in which values of several widths are broadcast, summed and read twice."""

    def message(layer, i, j, features):
        rng = random.Random(seed)
        weights = layer.by_head, layer.in_head, layer.heat, layer.columns.view(2, -1), 0.5
        values = [heads(i), heads(j), heads(layer.edge(features)), features[:, :2, None], features[:, None]]
        for _ in range(8):
            a, b = values[-1] if rng.random() < 0.7 else rng.choice(values), rng.choice([*values, *values, *weights])
            steps = (
                *(a + b, b - a, a * b, b / (1 + a.square())),
                *(a.tanh(), F.silu(a), (-a.abs()).exp(), F.leaky_relu(a)),
                *(a.sum(-1, keepdim=True), a.mean(1, keepdim=True), a.mean((1, 2), keepdim=True)),
                a.flatten(1).view(-1, *a.shape[:0:-1]).view(-1, *a.shape[1:]),
            )
            values.append(rng.choice(steps))
        return ((values[-1] + rng.choice(values)).tanh() * heads(j)).flatten(1)

    return message


@pytest.mark.parametrize("seed", range(4))
def test_drawn_messages_match_pyg(hubs, seed):
    torch.manual_seed(seed)
    check_loop(Net(drawn_message(seed), aggr="mean"), *hubs, epochs=1, threads=2)


def test_threads_give_the_same_bits_in_every_run(hubs, starved):
    def gradient():
        torch.manual_seed(0)
        with outcrop.Session(hubs[0], device="cpu", threads=2) as session:
            F.cross_entropy(session.bind(model := Net(after_a_product))("train"), session.labels("train")).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    assert torch.equal(gradient(), gradient())
