"""Metapath walks and typed neighbours, against the lists of edges, and the stages that refuse node types."""

import shutil
from collections import Counter, defaultdict
from itertools import cycle, pairwise

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from graphs import ROOT, TINY, preprocessing, run_stages
from ingesting import write_files
from scipy import stats

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.sampler.sampler_memory import Needs

ENDS = {"rates": ("user", "movie"), "follows": ("user", "user"), "tagged": ("movie", "tag"), "bans": ("user", "tag")}
ENDS |= {"rev_rates": ("movie", "user"), "rev_tagged": ("tag", "movie"), "rev_bans": ("tag", "user")}
PATH = ["follows", "rates", "rev_rates", "rates", "rev_rates"]
CASES = [
    {"algorithm": "metapath", "metapath": PATH, "length": 12},
    {"algorithm": "metapath", "metapath": ["rev_rates", "rates", "tagged"], "length": 3, "weighted": True},
    {"algorithm": "neighbor", "fanout": [3, 2]},
    {"algorithm": "neighbor", "fanout": {"rates": [4, 0], "follows": [1, -1], "rev_rates": [0, 2]}, "weighted": True},
]


class Films:
    """Ids overlap. Movie 0 is a hub, movie 39 has no edge, there is one tag, whose id is text, and `bans` is empty."""

    def __init__(self, folder):
        rng, self.folder = np.random.default_rng(0), folder
        rates = np.unique(np.r_[rng.integers([600, 39], size=(9000, 2)), np.c_[:500, [0] * 500]], axis=0).tolist()
        follows = [(user, (user * 7 + step) % 550) for user in range(550) for step in (1, 2)]
        self.edges = {
            "rates": {(user, movie): (user + movie) % 4 for user, movie in rates},
            "follows": dict.fromkeys([*follows, *(pair[::-1] for pair in follows)], 1),
            "tagged": dict.fromkeys(((movie, "old") for movie in range(20)), 1),
            "bans": {},
        }
        files = {
            f"{name}.csv": "src,dst,w\n" + "".join(f"{src},{dst},{weight}\n" for (src, dst), weight in pairs.items())
            for name, pairs in self.edges.items()
        }
        files["movies.csv"] = "id,label,a\n" + "".join(f"{n},{n % 3},{n / 8}\n" for n in reversed(range(40)))
        write_files(folder, files)
        links = {
            name: {"src_type": src, "dst_type": dst, "edges": {"path": f"{name}.csv", "src": "src", "dst": "dst"}}
            for name, (src, dst) in ENDS.items()
            if name in self.edges
        }
        links["rates"]["edges"]["weight"] = "w"
        types = {"user": {}, "movie": {"nodes": {"path": "movies.csv", "features": ["a"]}}, "tag": {}}
        self.keys = {"node_types": types, "edge_types": links, "undirected": True}
        for name in ("rates", "tagged", "bans"):
            self.edges[f"rev_{name}"] = {pair[::-1]: weight for pair, weight in self.edges[name].items()}
        self.edges = {name: {tuple(map(str, pair)): w for pair, w in each.items()} for name, each in self.edges.items()}

    def stages(self, keys, parts=3):
        return preprocessing(self.keys, parts=parts) | {"drawn": {"use": "sample", "input": "tiles", **keys}}

    def sample(self, keys, resources=None, parts=3):
        report = run_stages(self.folder, self.stages({"to": "drawn.parquet", **keys}, parts), resources)["drawn"]
        shutil.rmtree(report["path"])
        return pq.read_table(self.folder / "drawn.parquet").to_pylist()

    def neighbours(self, name, side, weighted):
        """Return the nodes at the other end of each node's edges."""
        found = defaultdict(set)
        for pair, weight in self.edges[name].items():
            found[pair[side]] |= {pair[1 - side]} if weight or not weighted else set()
        return found


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return Films(tmp_path_factory.mktemp("films"))


@pytest.mark.parametrize("keys", CASES[:2])
def test_walks_follow_the_metapath_to_its_length_or_a_dead_end(films, keys):
    rows, path = films.sample(keys), keys["metapath"]
    after = {name: films.neighbours(name, 0, "weighted" in keys) for name in path}
    starts = range(600) if path == PATH else reversed(range(40))
    assert [row["walk"][0] for row in rows] == list(map(str, starts))
    for row in rows:
        walk, names = row["walk"], [name for name, _ in zip(cycle(path), row["walk"])]
        assert row["types"] == [ENDS[path[0]][0], *(ENDS[name][1] for name in names[:-1])]
        assert all(dst in after[name][src] for name, (src, dst) in zip(names, pairwise(walk), strict=False))
        assert len(walk) == keys["length"] + 1 or not after[names[-1]][walk[-1]]
    assert {keys["length"] + 1, 1} <= {len(row["walk"]) for row in rows}


@pytest.mark.parametrize("keys", [*CASES[2:], {"algorithm": "snowball"}])
def test_each_new_node_draws_its_fanout_of_each_edge_type(films, keys):
    starts, fanouts = [0, 39, 7, 0], keys.get("fanout", [-1, -1])
    fanouts = fanouts if isinstance(fanouts, dict) else dict.fromkeys(ENDS, fanouts)
    before, drawn = {name: films.neighbours(name, 1, "weighted" in keys) for name in ENDS}, defaultdict(list)
    for row in films.sample(keys | {"starts": starts, "start_type": "movie"}):
        assert (row["src_type"], row["dst_type"]) == ENDS[row["edge_type"]]
        drawn[row["instance"], row["hop"], row["edge_type"], row["dst"]].append(row["src"])
    for instance, start in enumerate(starts):
        seen, frontier = set(), {("movie", str(start))}
        for hop in (1, 2):
            seen, reached = seen | frontier, set()
            for name, node in ((name, node) for kind, node in frontier for name in fanouts if ENDS[name][1] == kind):
                found, real, most = (
                    drawn.pop((instance, hop, name, node), []),
                    before[name][node],
                    fanouts[name][hop - 1],
                )
                assert len(real & set(found)) == len(found) == (len(real) if most < 0 else min(most, len(real)))
                reached |= {(ENDS[name][0], each) for each in found}
            frontier = reached - seen
    assert not drawn


@pytest.mark.parametrize("weighted", [False, True])
def test_the_odds(films, weighted):
    def fits(counts, name, side, node):
        odds = {pair[1 - side]: w if weighted else 1 for pair, w in films.edges[name].items() if pair[side] == node}
        odds = {each: weight for each, weight in odds.items() if weight}
        expected = np.array(list(odds.values())) / sum(odds.values()) * counts.total()
        return counts.keys() <= odds.keys() and stats.chisquare([counts[each] for each in odds], expected)[1] > 1e-3

    keys = {"starts": [5], "repeats": 3000, "weighted": weighted}
    rows = films.sample(keys | {"algorithm": "metapath", "metapath": ["rates", "rev_rates"], "length": 2})
    assert fits(Counter(row["walk"][1] for row in rows), "rates", 0, "5")
    rows = films.sample(keys | {"algorithm": "neighbor", "fanout": [1], "start_type": "user"})
    drawn = {name: [row["src"] for row in rows if row["edge_type"] == name] for name in ("follows", "rev_rates")}
    assert all(fits(Counter(found), name, 1, "5") for name, found in drawn.items())
    assert stats.chi2_contingency(stats.contingency.crosstab(*drawn.values()).count)[1] > 1e-3, "types draw apart"


@pytest.mark.parametrize("keys", CASES)
def test_the_same_samples_from_pages_any_partition_and_a_gpu(films, gpu, monkeypatch, keys):
    keys = keys if "metapath" in keys else keys | {"start_type": "movie"}
    expected = films.sample(keys)
    assert films.sample(keys, {"device": "cuda"}) == expected
    monkeypatch.setattr(Needs, "_whole", 1 << 40)
    monkeypatch.setattr("outcrop.stages.runtime.sampler.sampler_memory.least_cache", lambda edges, size: 8192 * size)
    monkeypatch.setattr(Hardware, "memory", 0)
    assert films.sample(keys, TINY, parts=1) == films.sample(keys, {"device": "cuda"}) == expected


def test_the_loader_gives_hetero_data(films):
    run_stages(films.folder, preprocessing(films.keys, parts=3))
    graph = open_store(films.folder / "test.store")["tiles"]
    whole, ids = graph.to_pyg(), graph.ids
    fanouts = {("user", "rates", "movie"): [-1, 0], "follows": [0, 1]}
    (batch, _) = graph.neighbor_loader(fanouts, ("movie", torch.tensor([30, 0, 9])), batch_size=2)
    assert set(batch.edge_types) == set(whole.edge_types)
    movies = batch["movie"]
    assert (movies.batch_size, movies.n_id.tolist(), movies.input_id.tolist()) == (2, [30, 0], [0, 1])
    assert torch.equal(movies.x, whole["movie"].x[[30, 0]]) and torch.equal(movies.y, whole["movie"].y[[30, 0]])

    def pairs(batch, name):
        ends = zip(ENDS[name], batch[name].edge_index, strict=True)
        return set(zip(*(map(str, ids[kind][batch[kind].n_id[rows].numpy()]) for kind, rows in ends), strict=True))

    assert pairs(batch, "rates") == {pair for pair in films.edges["rates"] if pair[1] == "9"}
    assert {dst for _, dst in pairs(batch, "follows")} == {src for src, _ in pairs(batch, "rates")} & {
        dst for _, dst in films.edges["follows"]
    }
    batch = next(iter(graph.neighbor_loader([2, 2], "tag", buffers="4MiB")))
    assert all(pairs(batch, name) <= films.edges[name].keys() for name in ENDS) and len(pairs(batch, "tagged")) == 2
    with pytest.raises(InputError, match='`input_nodes` as "user"'):
        graph.neighbor_loader([2])


def test_the_manuals_stages(films):
    text = (ROOT / "docs" / "sampling.md").read_text().partition("```yml")[2].partition("```")[0]
    reports = run_stages(films.folder, preprocessing(films.keys, parts=3) | parse_yaml(text, "sampling.md"))
    assert all(reports[name]["metrics"]["steps"] for name in ("walks", "near", "liked"))


def test_relations(tmp_path):
    """`next` goes round a ring, and `half` across it."""
    lines = "".join(f"{n},{(n + 1) % 10},next\n{n},{(n + 5) % 10},half\n" for n in range(10))
    write_files(tmp_path, {"edges.csv": "src,dst,kind\n" + lines})
    stages = preprocessing({"edges": {"path": "edges.csv", "relation": "kind"}, "undirected": True})

    def sample(**keys):
        drawn = {"use": "sample", "input": "tiles", "starts": [2], "to": "drawn.csv", **keys}
        run_stages(tmp_path, stages | {"drawn": drawn})
        return [list(row.values()) for row in pyarrow.csv.read_csv(tmp_path / "drawn.csv").to_pylist()]

    assert sample(algorithm="metapath", metapath=["half", "rev_next"], length=5) == [["[2,7,6,1,0,5]"]]
    assert sample(algorithm="neighbor", fanout={"next": [2, 2]}) == [[0, 1, 1, 2, "next"], [0, 2, 0, 1, "next"]]
    (batch,) = open_store(tmp_path / "test.store")["tiles"].neighbor_loader({"rev_next": [3]}, [2])
    assert (batch.n_id.tolist(), batch.edge_type.tolist()) == ([2, 3], [3])
    with pytest.raises(InputError, match=r"'nxt', which is no relation.*'next'"):
        sample(algorithm="metapath", metapath=["nxt"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": "node2vec"}, "one kind of node.*`metapath`"),
        ({"algorithm": "metapath"}, "needs the edge types"),
        ({"algorithm": "metapath", "metapath": ["rate"]}, "no edge type.*'rates'"),
        (
            {"algorithm": "metapath", "metapath": ["rates", "follows"]},
            "rates leads to movie, and follows begins at user",
        ),
        ({"algorithm": "metapath", "metapath": [["user", "rates", "movie"]]}, "`length: 1`"),
        ({"algorithm": "neighbor", "fanout": [2], "starts": [1]}, "`start_type`"),
        ({"algorithm": "neighbor", "fanout": {"rates": [2], "follows": [2, 2]}}, "the same length"),
        ({"algorithm": "layer", "fanout": {"rates": [2]}}, "one list"),
        ({"use": "bfs", "roots": 1}, "`bfs` takes a graph with one kind of node"),
        ({"use": "compress", "input": "graph"}, "`compress` takes a graph with one kind of node"),
        ({"use": "multiply", "factors": ["tiles", "tiles"]}, "`multiply` takes a graph with one kind of node"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(films, tmp_path, keys, message):
    shutil.copytree(films.folder, tmp_path, ignore=shutil.ignore_patterns("*.store"), dirs_exist_ok=True)
    stages = films.stages(keys)
    if "factors" in keys:
        del stages["drawn"]["input"]
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, stages)
    assert not list(tmp_path.glob("test.store/results/*"))
