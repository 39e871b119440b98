"""Users' models with a learned row for each node."""

import torch
import torch_geometric.nn as gnn
from torch import nn
from user_models import Squashed


class OwnTable(nn.Module):
    """Two tables share one gradient, and a third is never read."""

    def __init__(self, nodes, width, classes):
        super().__init__()
        self.table, self.spare = nn.Embedding(nodes, width), nn.Embedding(nodes, width)
        self.node_shift = nn.Parameter(0.1 * torch.randn(nodes, width))
        self.first, self.second = gnn.SAGEConv(width, 8), gnn.GCNConv(8, classes)
        self.tied = self.table
        nn.init.xavier_uniform_(self.table.weight)

    def forward(self, edge_index):
        return self.second(self.first(self.table.weight + self.node_shift, edge_index).relu(), edge_index)


class TableAlone(nn.Module):
    def __init__(self, nodes, classes):
        super().__init__()
        self.table, self.spread = nn.Embedding(nodes, classes), gnn.LGConv()

    def forward(self, edge_index):
        return self.table.weight + self.spread(self.table.weight, edge_index)


class TakesRows(nn.Module):
    """Its first layer is regathered."""

    def __init__(self, classes):
        super().__init__()
        self.first, self.second = Squashed(-1, 8), gnn.SAGEConv(8, classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x.tanh(), edge_index).relu(), edge_index)
