"""A training loop of the user's own, on a `Session`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from graphs import awkward_graph, in_pyg, run_stages, whole_pipeline
from looping import CLASSES, FEATURES, NODES
from model_zoo import Several, Stepped
from torch import nn
from torch.testing import assert_close
from user_models import Squashed

import outcrop

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Net(nn.Module):
    def __init__(self, features=FEATURES, outputs=CLASSES, dropout=0.0):
        super().__init__()
        self.first, self.norm, self.second = gnn.SAGEConv(features, 8), nn.BatchNorm1d(8), Squashed(8, outputs)
        self.unused, self.dropout, self.scale = nn.Linear(2, 2), dropout, 1.0

    def forward(self, x, edge_index):
        h = F.dropout(self.norm(self.first(x, edge_index)).relu(), self.dropout, self.training)
        return (self.second(h, edge_index) * self.scale).squeeze(1)


def by_row(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none")


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters()}
    model.zero_grad()
    return found


@pytest.fixture
def session(hubs):
    torch.manual_seed(0)
    with outcrop.Session(hubs[0], device="cpu") as session:
        yield session


@pytest.mark.parametrize("streamed", [False, True], ids=["rows", "mean_loss"])
def test_any_optimiser_scheduler_clipping_and_penalty(hubs, starved, session, streamed):
    data, model = hubs[1], Net()
    net, twin = session.bind(model), copy.deepcopy(model)

    def train(model, loss_of, test_logits):
        trained = [each for name, each in model.named_parameters() if name != "first.lin_l.bias"]  # pure rounding
        optimizer, losses = torch.optim.AdamW(trained, 0.02, eps=1e-4), []
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for _ in range(4):
            model.train()
            optimizer.zero_grad()
            (loss := 2 * loss_of() + model.second.att.abs().sum()).backward()
            nn.utils.clip_grad_norm_(trained, 0.5)
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                losses += [loss.item(), test_logits(model.eval())]
        return losses

    def ours():
        return net.mean_loss(by_row, "train") if streamed else F.cross_entropy(net("train"), session.labels("train"))

    def theirs():
        return F.cross_entropy(in_pyg(twin, data)[data.train_mask], data.y[data.train_mask])

    found = train(model, ours, lambda _: net("test"))
    assert_close(found, train(twin, theirs, lambda twin: in_pyg(twin, data)[data.test_mask]), rtol=1e-4, atol=1e-4)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    assert model.unused.weight.grad is None


def test_two_forward_passes_before_one_backward(hubs, starved, session):
    net, data = session.bind(model := Net()), hubs[1]
    twin = copy.deepcopy(model)
    first, second = net("train"), net("val")
    with torch.no_grad():
        net("test")
    (loss := first.square().mean() + second.sin().sum() + net.mean_loss(by_row, "test")).backward(retain_graph=True)
    loss.backward()
    outputs = [in_pyg(twin, data) for _ in range(4)]
    expected = outputs[0][data.train_mask].square().mean() + outputs[1][data.val_mask].sin().sum()
    (2 * (expected + F.cross_entropy(outputs[3][data.test_mask], data.y[data.test_mask]))).backward()
    assert_close(gradients(model), gradients(twin), rtol=1e-3, atol=1e-4)
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


def test_a_pass_that_is_run_again_has_its_own_dropout(session):
    net, found = session.bind(model := Net(dropout=0.5)), []
    for interrupted in (False, True):
        torch.manual_seed(1)
        outputs = net("train")
        assert not interrupted or not torch.equal(net("train"), outputs)
        outputs.square().sum().backward()
        found.append(gradients(model))
    assert_close(*found, **CLOSE)


def test_a_step_between_forward_and_backward_is_refused_as_in_torch(session):
    outputs = session.bind(model := Net())("train")
    with torch.no_grad():
        model.first.lin_r.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()


def test_it_follows_attributes_modes_and_frozen_or_replaced_weights(hubs, session):
    net, data = session.bind(model := Net()), hubs[1]
    changes = [
        lambda: None,
        lambda: setattr(model, "scale", 3.0),
        model.norm.eval,
        lambda: model.first.requires_grad_(False),
        lambda: setattr(model, "second", gnn.GCNConv(8, 2)),
    ]
    for change in changes:
        change()
        twin = copy.deepcopy(model)
        (ours := net()).sin().sum().backward()
        (theirs := in_pyg(twin, data)).sin().sum().backward()
        assert_close((ours, gradients(model)), (theirs, gradients(twin)), rtol=1e-3, atol=1e-4)


def test_two_models_whose_weights_have_the_same_names(hubs, session):
    models = Net(), Net(outputs=2), Net()
    sum(net().square().sum() for net in map(session.bind, models)).backward()
    for model in models:
        ours = gradients(model)
        in_pyg(model, hubs[1]).square().sum().backward()
        assert_close(ours, gradients(model), rtol=1e-3, atol=1e-3)


def test_several_results(hubs, session):
    model, data = Several(), hubs[1]
    out, hidden, attention, penalty = session.bind(model)("val")
    (out.sum() + hidden.square().sum() + 9 * penalty).backward()
    ours, (all_out, all_hidden, _, expected) = gradients(model), in_pyg(model, data)
    (all_out[data.val_mask].sum() + all_hidden[data.val_mask].square().sum() + 9 * expected).backward()
    assert attention is None
    assert_close((hidden, penalty, ours), (all_hidden[data.val_mask], expected, gradients(model)), **CLOSE)


def test_ids_in_any_order_with_repeats_and_masks(tmp_path):
    files = awkward_graph(tmp_path, nodes=100, edges=200)
    run_stages(tmp_path, whole_pipeline(files.ingest), stages=["tiles"])
    store, model, data = outcrop.open_store(tmp_path / "test.store"), Net(12, 5).eval(), files.data
    with outcrop.Session(store["tiles"], device="cpu") as session:
        net, rows = session.bind(model), [7, 3, 99, 3]
        for nodes, wanted in ((files.ids[rows].tolist(), rows), (data.val_mask, data.val_mask), (None, slice(None))):
            (found := net(nodes)).sum().backward()
            ours = gradients(model)
            (expected := in_pyg(model, data)[wanted]).sum().backward()
            assert_close(
                (found, ours, session.labels(nodes)), (expected, gradients(model), data.y[wanted]), rtol=1e-4, atol=1e-4
            )
            assert session.ids(nodes).tolist() == files.ids[wanted].tolist()
        for nodes, says in (
            (["n1", "x"], "no node 'x'"),
            ("valid", "no split 'valid'"),
            ([], "empty"),
            ([[1]], "shape"),
        ):
            with pytest.raises(outcrop.InputError, match=says):
                net(nodes)
        with pytest.raises(outcrop.InputError, match="repeats an id"):
            net.mean_loss(by_row, ["n1", "n1"])
    with pytest.raises(outcrop.InputError, match="closed"):
        net()
    with pytest.raises(outcrop.InputError, match="takes a tiled graph, and got the result of ingest"):
        outcrop.Session(store["graph"])
    assert not list(tmp_path.glob("test.store/scratch/*"))


@pytest.mark.parametrize(
    ("outputs", "labels", "loss"),
    [
        (1, lambda: torch.randn(NODES), lambda out, y: (out - y).abs()),
        (3, lambda: torch.randn(NODES, 3), lambda out, y: (out - y).square().sum(1)),
        (17, lambda: torch.rand(NODES, 17).round(), lambda out, y: (out.sigmoid() - y).square().mean(1)),
        (1, lambda: torch.randint(-1, 2, (NODES,)), lambda out, y: (out - y).square()),
    ],
)
def test_a_loss_gets_labels_as_pyg_has_them(tmp_path, hubs, outputs, labels, loss):
    data, model = hubs[1].clone().update({"y": labels()}), Net(outputs=outputs).eval()
    with outcrop.Session(outcrop.from_pyg(data, tmp_path / "store"), device="cpu") as session:
        net = session.bind(model)
        assert_close(session.labels(), data.y)
        assert_close(net.mean_loss(loss), loss(in_pyg(model, data), data.y).mean(), **CLOSE)
        assert_close(net.mean_loss(loss, "val"), loss(net("val"), session.labels("val")).mean(), **CLOSE)


def test_without_gradients_a_loss_need_not_have_one(hubs, session):
    net, data = session.bind(model := Net().eval()), hubs[1]
    with torch.inference_mode():
        found = net.mean_loss(lambda outputs, labels: outputs.argmax(1) == labels, "test")
        assert not net("test").requires_grad
    assert found == pytest.approx((in_pyg(model, data).argmax(1) == data.y)[data.test_mask].float().mean())


def test_results_count_against_the_budget_and_a_mean_loss_does_not(hubs):
    model, threads = Net(outputs=2048), torch.get_num_threads()
    model.second = gnn.GCNConv(8, 2048)
    with outcrop.Session(hubs[0], device="cpu", buffers="4MiB") as session:
        net = session.bind(model)
        with pytest.raises(outcrop.OutcropError, match=r"resources.buffers.*mean_loss"):
            net()
        net.mean_loss(by_row).backward()
        assert 0 < session.peak_buffer_bytes <= 4 << 20 and torch.get_num_threads() == threads


def test_what_a_loop_would_lose_is_refused(hubs, session):
    def stashing(model, h, data):
        model.penalty = h.square().mean()
        return h

    outside = torch.ones(8, requires_grad=True)
    for model, says in (
        (Stepped(stashing), "leaves a number in `penalty`.*Return it"),
        (Stepped(lambda model, h, data: h * outside), "no parameter of the model"),
        (Net().double(), "float32"),
    ):
        with pytest.raises(outcrop.InputError, match=says):
            session.bind(model)()
    with pytest.raises(outcrop.InputError, match=r"memry.*The keys are memory"):
        outcrop.Session(hubs[0], memry="1GiB")


def test_tracing_leaves_the_model_and_the_random_numbers_alone(hubs, session):
    model = gnn.Sequential("x, edge_index", [(gnn.GCNConv(FEATURES, 2, cached=True), "x, edge_index -> x")])
    expected, state = model(hubs[1].x, hubs[1].edge_index), torch.get_rng_state()
    before = [dict(vars(each)) for each in model.modules()]
    assert_close(session.bind(model)(), expected, **CLOSE)
    assert all(
        vars(each).keys() == old.keys() and all(vars(each)[name] is old[name] for name in old)
        for each, old in zip(model.modules(), before, strict=True)
    )
    assert np.array_equal(torch.get_rng_state(), state)
