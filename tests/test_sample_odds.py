"""Each algorithm's draws against their exact probabilities, on a graph small enough to list every outcome."""

import shutil
from collections import Counter
from itertools import combinations, permutations, product

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import ROOT, preprocessing, run_stages
from scipy import stats

DRAWS = 30_000
# Directed, with a loop, a dead end (5), a node that nothing sends to (6), and a weight of zero.
EDGES = {(0, 1): 1, (0, 2): 4, (0, 3): 0.5, (1, 0): 2, (1, 2): 1, (2, 0): 3, (2, 1): 0, (2, 3): 1, (2, 2): 2, (3, 0): 1}
EDGES |= {(3, 4): 5, (3, 5): 1, (4, 0): 0.25, (4, 1): 2, (6, 0): 1.5, (6, 3): 2}
NODES = range(7)
OUT = {node: {dst: weight for (src, dst), weight in EDGES.items() if src == node} for node in NODES}
IN = {node: {src: weight for (src, dst), weight in EDGES.items() if dst == node} for node in NODES}


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odds")
    (folder / "edges.csv").write_text("".join(f"{src},{dst},{weight}\n" for (src, dst), weight in EDGES.items()))
    shutil.copy(ROOT / "tests" / "user_algorithms.py", folder)
    stages = preprocessing({"edges": {"path": "edges.csv", "weight": 2}}, parts=2, bands=2)

    def sampled(keys):
        stage = {"use": "sample", "input": "tiles", "starts": [0], "repeats": DRAWS, "to": "drawn.parquet", **keys}
        run_stages(folder, stages | {"drawn": stage})
        return pq.read_table(folder / "drawn.parquet").to_pydict()

    return sampled


def fits(outcomes, exact):
    """Pearson's test, with the rare outcomes as one. An impossible outcome fails at once."""
    counts, exact = Counter(outcomes), {outcome: chance for outcome, chance in exact.items() if chance}
    assert sum(exact.values()) == pytest.approx(1)
    if counts.keys() - exact.keys():
        return False
    found, due = np.array([(counts[outcome], DRAWS * chance) for outcome, chance in exact.items()]).T
    found, due = (np.append(each[due >= 8], each[due < 8].sum()) for each in (found, due))
    return stats.chi2.sf(np.sum((found - due) ** 2 / due.clip(1e-9)), max(1, len(due) - 1)) > 1e-4


def check(outcomes, exact):
    """A sampler that gave its least likely common outcome once more in 50 times would be caught."""
    assert len(outcomes) == DRAWS
    assert fits(outcomes, exact)
    favoured = min((chance, outcome) for outcome, chance in exact.items() if chance >= 1 / len(exact) / 2)[1]
    assert len(exact) == 1 or not fits([favoured] * (DRAWS // 50) + outcomes[DRAWS // 50 :], exact)


def normalised(biases):
    total = sum(biases.values())
    return {choice: bias / total for choice, bias in biases.items() if bias}


def next_nodes(keys, walk):
    """Return the chance of each next node, where None ends the walk."""
    name, node, previous = keys["algorithm"].rpartition(":")[2], walk[-1], walk[-2] if len(walk) > 1 else None
    bias = {
        "node2vec": lambda to: 1 / keys["p"] if to == previous else 1 if previous in OUT[to] else 1 / keys["q"],
        "scanned": lambda to: 0 if to == previous else len(OUT[to]) + OUT[node][to],
        "rejected": lambda to: 1 + len(OUT[to]) + OUT[node][to],
    }.get(name, lambda to: 1)
    drawn = normalised({to: bias(to) * (weight if keys.get("weighted") else 1) for to, weight in OUT[node].items()})
    chances, other = Counter(), keys.get("probability", 0)
    for to, chance in drawn.items():
        if name == "metropolis_hastings":
            other = 1 - min(1, len(OUT[node]) / max(1e-9, len(OUT[to])))
        chances[to] += chance * (1 - other)
        instead = {"jump": NODES, "restart": walk[:1], "scanned": [None]}.get(name, [node])
        for each in instead:
            chances[each] += chance * other / len(instead)
    return chances or {None: 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "walk"},
        {"algorithm": "walk", "weighted": True},
        {"algorithm": "node2vec", "p": 0.5, "q": 2},
        {"algorithm": "node2vec", "p": 4, "q": 0.3, "weighted": True},
        {"algorithm": "metropolis_hastings"},
        {"algorithm": "jump", "probability": 0.3},
        {"algorithm": "restart", "probability": 0.3, "weighted": True},
        {"algorithm": "user_algorithms:scanned", "probability": 0.2},
        {"algorithm": "user_algorithms:scanned", "probability": 0.2, "weighted": True},
        {"algorithm": "user_algorithms:rejected"},
    ],
    ids=str,
)
def test_walks(draw, keys):
    exact, open_walks = Counter(), {(0,): 1.0}
    for _ in range(3):
        walks, open_walks = open_walks, Counter()
        for walk, chance in walks.items():
            for to, share in next_nodes(keys, walk).items():
                (exact if to is None else open_walks)[walk if to is None else (*walk, to)] += chance * share
    check(list(map(tuple, draw(keys | {"length": 3})["walk"])), exact + open_walks)


def test_the_multidimensional_walk(draw):
    exact, states = Counter(), {((0, other), ()): 1 / len(NODES) for other in NODES}
    for _ in range(2):
        before, states = states, Counter()
        for (pool, steps), chance in before.items():
            if not any(OUT[node] for node in pool):
                exact[steps] += chance
            for at, share in normalised({at: len(OUT[node]) for at, node in enumerate(pool)}).items():
                for to in OUT[pool[at]]:
                    states[(to, pool[1 - at]), (*steps, (pool[at], to))] += chance * share / len(OUT[pool[at]])
    for (_, steps), chance in states.items():
        exact[steps] += chance
    found = draw({"algorithm": "multidimensional", "pool": 2, "length": 2})
    check([tuple(zip(left, walk[1:], strict=True)) for walk, left in zip(*found.values(), strict=True)], exact)


def chosen(biases, count, replace):
    """Return the chance of each sorted tuple of `count` draws, made one after another."""
    biases, chances = {edge: bias for edge, bias in biases.items() if bias}, Counter()
    if count < 0 or not biases or (count >= len(biases) and not replace):
        return {tuple(sorted(biases)): 1}
    for order in product(biases, repeat=count) if replace else permutations(biases, count):
        chance, total = 1, sum(biases.values())
        for edge in order:
            chance, total = chance * biases[edge] / total, total - biases[edge] * (not replace)
        chances[tuple(sorted(order))] += chance
    return chances


def hop_of(keys, frontier, fanout):
    """Return the chance of each sorted tuple of (src, dst)."""
    name, replace = keys["algorithm"].rpartition(":")[2], keys.get("replace")

    def biases(dst):
        scale = {"by_layer": 1 / max(1, len(IN[dst])), "biased": len(IN[dst]) != 2}.get(name, 1)
        own = {src: weight if keys.get("weighted") else 1 for src, weight in IN[dst].items()}
        return {(src, dst): scale * bias * (len(IN[src]) if name == "biased" else 1) for src, bias in own.items()}

    def of_node(dst):
        if name != "forest_fire":
            return chosen(biases(dst), fanout, replace)
        chances, burn = Counter(), keys["probability"]
        for count in range(len(IN[dst]) + 1):
            for edges, chance in chosen(biases(dst), count, False).items():
                chances[edges] += chance * burn**count * (1 - burn if count < len(IN[dst]) else 1)
        return chances

    if name in ("layer", "by_layer"):
        return chosen({edge: bias for dst in frontier for edge, bias in biases(dst).items()}, fanout, replace)
    chances = Counter()
    for parts in product(*(of_node(dst).items() for dst in frontier)):
        chances[tuple(sorted(edge for edges, _ in parts for edge in edges))] += np.prod([each for _, each in parts])
    return chances


def subgraphs(keys, fanouts, frontier, seen, hop=1):
    if not fanouts or not frontier:
        return {(): 1}
    chances, updating = Counter(), keys["algorithm"].endswith(":biased")
    for edges, chance in hop_of(keys, frontier, fanouts[0]).items():
        edges = [edge for edge in edges if not updating or EDGES[edge] <= 3]
        joining = (
            [each for count in range(len(edges) + 1) for each in combinations(edges, count)] if updating else [edges]
        )
        for moved in joining:
            new = {src for src, _ in moved} - seen
            for rest, share in subgraphs(keys, fanouts[1:], sorted(new), seen | new, hop + 1).items():
                chances[(*((hop, *edge) for edge in edges), *rest)] += chance * share / len(joining)
    return chances


@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"algorithm": name, "fanout": [2, 2 if name == "layer" else 1], "weighted": weighted, "replace": replace}
            for name in ("neighbor", "layer")
            for weighted in (False, True)
            for replace in (False, True)
        ),
        {"algorithm": "neighbor", "fanout": [3], "weighted": True},
        {"algorithm": "forest_fire", "probability": 0.4},
        {"algorithm": "forest_fire", "probability": 0.6, "hops": 1, "weighted": True},
        {"algorithm": "snowball", "hops": 3},
        {"algorithm": "snowball", "weighted": True},
        {"algorithm": "user_algorithms:biased", "fanout": [2, 1]},
        {"algorithm": "user_algorithms:by_layer", "fanout": [2, 2], "weighted": True},
    ],
    ids=str,
)
def test_subgraphs(draw, keys):
    outcomes = [[] for _ in range(DRAWS)]
    for instance, *edge in zip(*draw(keys).values(), strict=True):
        outcomes[instance].append(tuple(edge))
    exact = subgraphs(keys, keys.get("fanout", [-1] * keys.get("hops", 2)), [0], {0})
    check([tuple(sorted(edges)) for edges in outcomes], exact)
