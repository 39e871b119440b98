"""Users' models that need something of the other ranks besides a halo."""

import numpy as np
import torch
from looping import EDGE_FEATURES
from model_zoo import STEPS, Stepped
from torch import nn


class Whole(Stepped):
    """It has a batch norm over the edges' features, sums and maxima over all nodes, and a buffer that follows them."""

    def __init__(self):
        super().__init__(_whole, edges=nn.Sequential(nn.Linear(EDGE_FEATURES, 8), nn.BatchNorm1d(8)))


def _whole(model, h, data):
    sources, targets = data.edge_index
    h = h + torch.zeros_like(h).index_add_(0, targets, model.edges(data.edge_attr).sigmoid() * h[sources]).tanh()
    return STEPS["moving average"](model, 9 * h * h.softmax(0) + h.max(0).values * h, data)


class Unseeded(nn.Linear):
    """Each process that builds it draws other weights."""

    def __init__(self, features, classes):
        super().__init__(features, classes)
        self.weight.data = torch.from_numpy(np.random.default_rng().standard_normal((classes, features), np.float32))

    def forward(self, x):
        return super().forward(x)
