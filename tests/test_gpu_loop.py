"""A loop whose model is itself on the GPU. The simulated one cannot hold a model, so this needs a real one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from looping import first
from model_zoo import MODELS

import outcrop

pytestmark = pytest.mark.gpu


NAMES = ["APPNP", "embedding", "GraphNorm", "LSTM", "spectral norm", "moving average"]  # the last two have lazy layers


def losses_and_state(model, graph, device):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    with outcrop.Session(graph, device=device) as session:
        net = session.bind(model)
        for find in (
            lambda: F.cross_entropy(first(net("train")), session.labels("train")),
            lambda: F.cross_entropy(first(net([5, 3, 5])), session.labels([5, 3, 5])),
            lambda: net.mean_loss(lambda out, labels: F.cross_entropy(first(out), labels, reduction="none"), "train"),
        ):
            optimizer.zero_grad()
            (loss := find()).backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses), model.state_dict()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_it_trains_as_on_the_cpu(hubs, name, device):
    torch.manual_seed(0)
    there = copy.deepcopy(model := MODELS[name]()).cuda()
    found, expected = losses_and_state(there, hubs[0], device), losses_and_state(model, hubs[0], "cpu")
    assert found[0].device == next(there.parameters()).device != expected[0].device
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)
