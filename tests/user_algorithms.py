"""Sampling algorithms as a user writes them."""

from outcrop.stages.sample import Action, Algorithm


def toward_hubs(x):
    return 0.0 if x.back else x.degree + x.weight


def tiring(x):
    return Action.STOP if x.luck < x.probability else Action.MOVE


def choosy(x):
    return Action.STOP if x.weight > 3 else Action.STAY if x.luck < 0.5 else Action.MOVE


scanned = Algorithm("walk", edge_bias=toward_hubs, update=tiring)
rejected = Algorithm("walk", edge_bias=lambda x: 1 + x.degree + x.weight, most=20)
biased = Algorithm("subgraph", edge_bias=lambda x: x.degree, vertex_bias=lambda x: x.own_degree != 2, update=choosy)
by_layer = Algorithm("subgraph", vertex_bias=lambda x: 1 / x.own_degree if x.own_degree else 0.0, pooled=True)

negative = Algorithm("walk", edge_bias=lambda x: -1.0)
too_high = Algorithm("walk", edge_bias=lambda x: 2.0, most=1)
no_most = Algorithm("walk", edge_bias=lambda x: 1.0, most=0)
never = Algorithm("walk", edge_bias=lambda x: 0.0, most=1)
jumping = Algorithm("subgraph", update=lambda x: Action.JUMP)
misspelt = Algorithm("walk", edge_bias=lambda x: x.wieght)
pooled_scan = Algorithm("walk", vertex_bias=lambda x: 1 + x.own_degree % 3, edge_bias=toward_hubs)
