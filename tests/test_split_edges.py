"""`split_edges`, against plain sets of edges, and against ingesting the training rows alone."""

from collections import Counter
from contextlib import suppress
from itertools import count, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from graphs import DATA, TINY, arrays_of, run_stages
from hypothesis import given, settings
from hypothesis import strategies as st
from test_budget import NOT_GRAPH_DATA, traced  # noqa: F401

from outcrop.pipeline import open_store
from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.tasks.journal import Journal
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import SPLITS, EdgeType, GraphFacts, PairFacts
from outcrop.stages.graph.pairs import DistinctPairs, labelled_edges, stored_pairs
from outcrop.stages.graph.sort import external_sort
from outcrop.stages.split_edges.bounds import BYTES_PER_KEY, HISTOGRAM_BYTES, NONE, Keys

NODES = 14


def random_rows(seed=0, count=120, nodes=NODES):
    """There are few nodes, so that repeats, reverses and loops are common. `row` tells the rows apart."""
    rng = np.random.default_rng(seed)
    return {
        **{name: rng.integers(nodes, size=count) for name in ("src", "dst")},
        "r": rng.integers(3, size=count),
        "w": 1.0 + rng.permutation(count),
        "f": rng.random(count),
        "t": rng.integers(-15, 15, size=count),
        "part": rng.choice(["train", "train", "valid", "test"], size=count),
        "row": np.arange(count) + 0.5,
    }


def table(path="edges.parquet", **keys):
    return {"path": path, "src": "src", "dst": "dst", **keys}


def typed(**edge_types):
    return {"node_types": {name: {"nodes": "nodes.csv"} for name in "um"}, "edge_types": edge_types}


def link(source, target, undirected=False, **keys):
    return {"src_type": source, "dst_type": target, "undirected": undirected, "edges": table(**keys)}


def turned(**keys):
    return link("m", "u", src="dst", dst="src", **keys)


def stages(folder, rows, ingest, **keys):
    pq.write_table(pa.table(rows), folder / "edges.parquet", row_group_size=max(50, len(rows["src"]) // 5))
    (folder / "nodes.csv").write_text("id\n" + "".join(f"{at}\n" for at in range(NODES)))
    return {"graph": {"use": "ingest", **ingest}, "held": {"use": "split_edges", "input": "graph", **keys}}


def split(folder, rows, ingest, **keys):
    """Return the whole graph, the split one, and the rows of `to`."""
    run_stages(folder, stages(folder, rows, ingest, to="pairs.parquet", **keys))
    store = open_store(folder / "test.store")
    return store["graph"], store["held"], pq.read_table(folder / "pairs.parquet").to_pylist()


def edges(graph):
    """Return (src, dst, type, weight, features) for each stored edge, by ids, in the stored order within a type."""
    found = []
    for store in graph.to_pyg().edge_stores:
        source, name, target = store._key or (None, None, None)
        ids = [graph.ids[end] if name else graph.ids for end in (source, target)]
        ends = [own[rows].tolist() for own, rows in zip(ids, store.edge_index.numpy(), strict=True)]
        keys = "edge_type", "edge_weight", "edge_attr"
        found += zip(
            *ends, *(store[key].tolist() if key in store else [name] * len(ends[0]) for key in keys), strict=True
        )
    return found


def facts_of(graph):
    return GraphFacts(**graph.result.facts)


def ingested(folder, rows, wanted, ingest):
    """Return the edges that `ingest` makes of some of the rows."""
    (folder := folder / "reference").mkdir(exist_ok=True)
    run_stages(folder, {"graph": stages(folder, pa.table(rows).filter(wanted).to_pydict(), ingest)["graph"]})
    return edges(open_store(folder / "test.store")["graph"])


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("keys", [{}, {"weight": "w", "features": "f"}, {"relation": "r"}])
def test_no_held_out_pair_is_a_message(tmp_path, make_tasks, keys, undirected):
    rows = random_rows(len(keys) + undirected)
    ingest = {"edges": table(**keys), "undirected": undirected, "duplicates": "keep"}
    whole, held, listed = split(tmp_path, rows, ingest, val=0.2, test=0.3)
    splits = {(frozenset((each["src"], each["dst"])), each.get("relation", 0)): each["split"] for each in listed}
    assert edges(held) == [each for each in edges(whole) if splits[frozenset(each[:2]), (each[2] or 0) % 3] == "train"]
    assert all(splits[frozenset((e["src"], e["dst"])), e.get("relation", 0)] == e["split"] for e in listed)

    ends = frozenset if undirected and "relation" not in keys else tuple
    relations = rows["r"] * ("relation" in keys)
    wanted = Counter({(ends(pair), r) for *pair, r in zip(rows["src"], rows["dst"], relations, strict=True)})
    assert Counter((ends((each["src"], each["dst"])), each.get("relation", 0)) for each in listed) == wanted
    assert 0.25 < np.mean([each["src"] < each["dst"] for each in listed]) < 0.65
    for name, share in (("val", 0.2), ("test", 0.3)):
        assert abs(held.result.metrics[name] - share * len(wanted)) <= 0.5 + (ends is tuple)
    columns = (held.pairs(name) for name in SPLITS)
    in_python = [row for each in columns for row in zip(*each.values(), strict=True)]
    assert in_python == [tuple(value for key, value in each.items() if key != "split") for each in listed]

    # A graph that was never split has the same pairs, in batches of any size.
    unsplit = stored_pairs(make_tasks("4MiB"), whole.result)["train"].read()
    assert Counter((ends(pair), r) for *pair, r in unsplit.tolist()) == wanted
    facts = pair_facts(facts_of(whole))
    assert len(unsplit) <= facts.train
    cuts = [0, 1, 50, facts_of(whole).edges]
    pieces = (DistinctPairs.of(whole.result, facts).batches(*span, 600) for span in pairwise(cuts))
    assert np.concatenate([batch for each in pieces for batch in each]).tolist() == unsplit.tolist()


@pytest.mark.parametrize(
    ("types", "keys", "losing"),
    [
        ({"rates": link("u", "m", True, features="f")}, {}, {"rev_rates"}),
        ({"rev_rates": turned(), "rates": link("u", "m", features="f")}, {}, {"rev_rates"}),
        (
            {"rates": link("u", "m", True), "by": turned(undirected=True), "other": link("m", "u", weight="w")},
            {"edge_type": ["u", "rates", "m"]},
            {"rev_rates", "by", "rev_by"},
        ),
        ({"rates": link("m", "m", True), "other": link("u", "m", True)}, {"edge_type": "rates"}, set()),
    ],
)
def test_the_reverse_types_lose_the_same_pairs(tmp_path, types, keys, losing):
    whole, held, listed = split(tmp_path, random_rows(), typed(**types), val=0.2, **keys)
    out = {(each["src"], each["dst"]) for each in listed if each["split"] != "train"}
    back = {pair[::-1] for pair in out}
    lost = {name: out if name == "rev_by" else back for name in losing} | {"rates": out if losing else out | back}
    assert out and edges(held) == [each for each in edges(whole) if each[:2] not in lost.get(each[2], ())]
    assert [each.reverse for each in facts_of(held).links] == [each.reverse for each in facts_of(whole).links]


def test_a_graph_that_was_never_split_must_have_one_edge_type():
    nodes, rates = [GraphFacts(5, 0, name=name) for name in "um"], EdgeType(0, "rates", 1, 7)
    types = [EdgeType(1, "rev_rates", 0, 7), rates]
    assert pair_facts(GraphFacts(10, 14, relations=2, node_types=nodes, edge_types=types)) == PairFacts(1, 7)
    with pytest.raises(InputError, match=r"rates, tags\. Put `split_edges`"):
        pair_facts(GraphFacts(10, 21, node_types=nodes, edge_types=[*types, EdgeType(0, "tags", 1, 7)]))


def test_inverses_that_the_user_listed_follow_their_triples(tmp_path):
    src, dst, relations = (random_rows()[name] for name in ("src", "dst", "r"))
    rows = {"src": np.append(src, dst), "dst": np.append(dst, src), "r": np.append(relations, relations + 3)}
    _, held, listed = split(tmp_path, rows, {"edges": table(relation="r")})
    left = {each[:3] for each in edges(held)}
    assert left == {(each["src"], each["dst"], each["relation"]) for each in listed if each["split"] == "train"}
    assert left == {(dst, src, (relation + 3) % 6) for src, dst, relation in left}


ROWS = {"time": "t", "split": "part", "label": "row"}


@pytest.mark.parametrize(
    ("by", "ingest"),
    [
        ("time", {"edges": table(weight="w", **ROWS), "nodes": "nodes.csv", "undirected": True}),
        ("random", {"edges": table(features="f", **ROWS), "nodes": "nodes.csv", "self_loops": "drop"}),
        (None, {"edges": table(relation="r", **ROWS), "nodes": "nodes.csv", "undirected": True}),
        ("time", typed(rates=link("u", "m", True, weight="w", **ROWS), other=link("m", "m", features="f"))),
        ("column", typed(rev_rates=turned(features="f"), rates=link("u", "m", features="f", **ROWS))),
    ],
)
def test_the_training_rows_are_stored_as_ingest_would(tmp_path, by, ingest):
    rows = random_rows(1)
    _, held, listed = split(tmp_path, rows, ingest, by=by)
    numbers = {name: held.result.raw(f"edge_targets_{name}").read()[:, 0].astype(int) for name in SPLITS}
    kept = np.flatnonzero((rows["src"] != rows["dst"]) | ("self_loops" not in ingest))
    assert sorted(np.concatenate(list(numbers.values()))) == kept.tolist()
    wanted = [(rows["src"][at], rows["dst"][at], name) for name, own in numbers.items() for at in sorted(own)]
    assert [(each["src"], each["dst"], each["split"]) for each in listed] == wanted
    for name in SPLITS:
        assert (held.result.raw(f"labelled_pairs_{name}").read() == held.result.raw(f"pairs_{name}").read()).all()
    train, val, test = numbers.values()
    if by == "time":
        assert rows["t"][train].max() < rows["t"][val].min() <= rows["t"][val].max() < rows["t"][test].min()
        assert abs(len(test) - 12) <= 4
    elif by == "random":
        assert (len(val), len(test)) == (round(0.05 * len(kept)), round(0.1 * len(kept)))
    else:
        assert [set(rows["part"][each]) for each in (train, val, test)] == [{"train"}, {"valid"}, {"test"}]

    reference = ingested(tmp_path, rows, np.isin(np.arange(120), train), ingest)
    whole = open_store(tmp_path / "test.store")["graph"]
    for other, wanted in ((False, reference), (True, edges(whole))):
        assert [e for e in edges(held) if (e[2] == "other") == other] == [
            e for e in wanted if (e[2] == "other") == other
        ]
    assert not any(name.startswith("row_") for name in (*held.result.references, *held.result.arrays))


@pytest.mark.parametrize(
    ("keys", "more", "copy"),
    [
        ({"weight": "r", "label": "r"}, {}, "weight"),
        ({"features": ["f", "scaled"], "label": "r"}, {}, "feature"),
        ({"features": ["f", "word"], "label": "same_word"}, {"encode": "auto"}, "feature"),
        ({"relation": "word", "label": "same_word"}, {}, "relation"),
        ({"features": ["f", "one_hot"], "label": "r"}, {}, "feature"),
        ({"features": "*", "label": "r"}, {}, None),
    ],
)
def test_a_label_that_messages_carry_is_not_scored_on_a_message(tmp_path, keys, more, copy, capfd):
    rows = {name: values for name, values in random_rows(2).items() if name in ("src", "dst", "r", "f")}
    words = np.array(["bad", "fair", "good"])[rows["r"]]
    rows |= {"scaled": rows["r"] / 5 - 1, "word": words, "same_word": words} if copy else {}
    rows |= {"one_hot": 1.0 * (rows["r"] == 1)} if copy else {}
    _, held, listed = split(tmp_path, rows, {"edges": table(**keys), "undirected": True, **more})
    scored, facts = held.result.raw("labelled_pairs_train").read(), facts_of(held).pairs
    training = [frozenset((each["src"], each["dst"])) for each in listed if each["split"] == "train"]
    pairs, messages = set(map(frozenset, scored[:, :2].tolist())), {frozenset(each[:2]) for each in edges(held)}
    assert pairs | messages == set(training) and len(training) == facts.train == 102
    if copy:
        assert f"the label is also the {copy}" in capfd.readouterr().err
        assert not pairs & messages and abs(len(scored) - 0.3 * 102) < 4 and not scored[:, 2].any()
    else:
        assert pairs == messages and len(scored) == 102
    assert (facts.labelled.train, facts.labelled.nodes, facts.labelled.classes) == (len(scored), len(scored) + 18, 3)
    classes = labelled_edges(held.result).cold("classes").load().tolist()
    assert classes == ([0, 1, 2] if keys["label"] == "r" else ["bad", "fair", "good"])


@pytest.mark.parametrize(
    ("cells", "keys", "kind", "classes", "targets"),
    [
        (["10", "unknown", "2", "-1"], {}, "classes", [2, 10], [1, 0]),
        (["10", "", "2", "-1"], {"unlabelled": []}, "classes", [-1, 2, 10], [2, 1, 0]),
        (["0.5", "", "5", "2"], {}, "numbers", [0], [0.5, 5, 2]),
        (["7", "3", "7", "1"], {"label_type": "number"}, "numbers", [0], [7, 3, 7, 1]),
        (["a;c", "", "b", "c"], {}, "lists", ["a", "b", "c"], [5, 2, 4]),
    ],
)
def test_labels_are_read_as_those_of_nodes(tmp_path, cells, keys, kind, classes, targets):
    dates = ["03/01/2020", "02/01/2020", "01/02/2020", "04/01/2020"]
    lines = (f"{date},{cell},{at},{at + 1}\n" for at, (cell, date) in enumerate(zip(cells, dates, strict=True)))
    (tmp_path / "edges.csv").write_text("day,y,a,b\n" + "".join(lines))
    ingest = {"edges": {"path": "edges.csv", "label": "y", "time": "day", "time_form": "%d/%m/%Y"}, **keys}
    _, held, _ = split(tmp_path, random_rows(), ingest, val=0, test=0)
    labelled = labelled_edges(held.result)
    assert (labelled.facts["labels"], labelled.cold("classes").load().tolist()) == (kind, classes)
    assert held.result.raw("edge_targets_train").read()[:, 0].tolist() == targets
    _, _, listed = split(tmp_path, random_rows(), ingest, by="time", val=0, test=0.25)
    assert listed[-1] == {"src": 2, "dst": 3, "split": "test"}


@pytest.mark.parametrize("keys", [{"relation": "r"}, {"weight": "row", "label": "scaled", "time": "t"}])
def test_the_budget_the_threads_and_stopping_change_nothing(tmp_path, monkeypatch, keys):
    rows, add, turns = random_rows(3, 30_000, 150), Journal.add, count(1)
    recipe = stages(tmp_path, rows | {"scaled": rows["row"] / 4}, {"edges": table(**keys), "undirected": True})
    roomy = run_stages(tmp_path, recipe, {"threads": 1}, "roomy.store")["held"]

    def adding(journal, name, done):
        if "#" in name and next(turns) % 11 == 0:
            raise KeyboardInterrupt
        add(journal, name, done)

    monkeypatch.setattr(Journal, "add", adding)
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 1000)
    tight = None
    while not tight:
        with suppress(KeyboardInterrupt):
            tight = run_stages(tmp_path, recipe, TINY | {"threads": 3}, "tight.store")["held"]
    np.testing.assert_equal(arrays_of(tight), arrays_of(roomy))


def test_it_allocates_no_more_than_it_counts(tmp_path, traced):  # noqa: F811
    def recipe(rows):
        labelled = stages(tmp_path, rows, {"edges": table(features=["f", "r"], label="r", time="t")}, by="time")
        plain = {"use": "ingest", "edges": table(), "undirected": True}
        return labelled | {"plain": plain, "pairs": {"use": "split_edges", "input": "plain"}}

    run_stages(tmp_path, recipe(random_rows()))  # so that lazy imports are behind us
    for name, report in run_stages(tmp_path, recipe(random_rows(0, 250_000, 5000)), TINY).items():
        assert traced[name] <= report["peak_buffer_bytes"] + NOT_GRAPH_DATA, name


@settings(max_examples=40)
@given(st.lists(st.integers(NONE, -NONE - 2) | st.integers(-3, 3), min_size=1, max_size=40), st.integers(1, 40))
def test_a_cut_parts_no_equal_keys_and_misses_by_no_more_than_they_force(tmp_path_factory, values, wanted):
    array, real = spill(tmp_path_factory.getbasetemp(), np.array(values), 1 << 16), sorted(set(values) - {NONE})
    keys = Keys([array], HISTOGRAM_BYTES + 3 * BYTES_PER_KEY)
    bound, below = keys.cut(wanted, -NONE - 1, keys.count)
    assert below == sum(NONE < value < bound for value in values)
    possible = [sum(value >= start for value in values) for start in real[1:] or real] or [0]
    assert abs(keys.count - below - wanted) == min(abs(each - wanted) for each in possible)


def test_later_stages_see_no_held_out_edge(tmp_path):
    """The whole graph is tiled and sampled first, so that its pieces are there to be mistaken for the split one's."""
    recipe = stages(tmp_path, random_rows(), {"edges": table(), "features": {"random": 4}}, test=0.5)
    for name in ("graph", "held"):
        recipe[f"{name}_parts"] = {"use": "partition", "input": name, "parts": 2}
        recipe[f"{name}_tiles"] = {"use": "bcsr", "input": f"{name}_parts"}
        recipe[f"{name}_copy"] = {"use": "multiply", "factors": [f"{name}_tiles"]}
    run_stages(tmp_path, {name: each for name, each in recipe.items() if name.startswith("graph")})
    run_stages(tmp_path, recipe)
    store = open_store(tmp_path / "test.store")
    held, tiles, product = store["held"], store["held_tiles"], store["held_copy"]
    assert edges(tiles) == edges(held) and len(tiles.result.raw("in_columns")) == len(edges(held))
    assert facts_of(tiles).pairs == facts_of(held).pairs and "features" in held.result.references
    np.testing.assert_equal(tiles.pairs("test"), held.pairs("test"))
    assert [each[:2] for each in edges(product)] == [each[:2] for each in edges(held)]
    assert not (facts_of(product).pairs or product.result.has("pairs_test"))
    for stage, message in [
        ({"use": "multiply", "factors": ["graph_tiles", "held_tiles.features"]}, "has held-out edges"),
        ({"use": "compress", "input": "held"}, "uses split_edges"),
        ({"use": "split_edges", "input": "held"}, "uses split_edges"),
        ({"use": "split_edges", "input": "graph_parts"}, "uses partition"),
    ]:
        with pytest.raises(InputError, match=message):
            run_stages(tmp_path, recipe | {"more": stage})


@pytest.mark.parametrize(
    ("ingest", "keys", "message"),
    [
        ({"edges": table()}, {"by": "time"}, "`edges.time`"),
        ({"edges": table(time="t")}, {"by": "column"}, "`edges.split`"),
        ({"edges": table()}, {"supervision": 0.5}, "`edges.label`"),
        ({"edges": table()}, {"val": 0.5, "test": 0.5}, "add up to 1"),
        ({"edges": table(split="part")}, {"by": "column", "val": 0.1}, "Remove `val`"),
        ({"edges": table()}, {"edge_type": "rates"}, "no `edge_types`"),
        (typed(a=link("u", "m", True), b=link("u", "u")), {}, "edge types a, b. Name one"),
        (typed(rates=link("u", "m")), {"edge_type": "rate"}, "no edge type.*rates"),
        (typed(a=link("u", "m"), rev_a=link("m", "u")), {}, "have different edges"),
        (typed(a=link("u", "m", label="r", weight="w"), rev_a=turned(weight="f")), {}, "differ in their"),
        ({"edges": table(time="gap")}, {"by": "time"}, "1 edge.* no time, the first in row 7"),
        ({"edges": table(time="same")}, {"by": "time"}, "equal times stay"),
        ({"edges": table(time="part")}, {}, "row 0 .*the time is"),
        ({"edges": table(split="r")}, {}, "unknown split"),
        ({"edges": table(split="tests")}, {}, "Mark some as train"),
        ({"edges": table(label="src")}, {}, "the label and an endpoint"),
        ({"edges": table(label="same", unlabelled=[1])}, {}, "no edge has a label"),
        ({"edges": table(time_form="%Y")}, {}, "about the column `edges.time`"),
    ],
)
def test_bad_input(tmp_path, ingest, keys, message):
    rows = random_rows() | {"gap": np.where(np.arange(120) == 7, np.nan, 1), "same": [1] * 120, "tests": ["test"] * 120}
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, stages(tmp_path, rows, ingest, **keys))


def test_to_replaces_its_own_table_and_no_list_of_the_users(tmp_path):
    rows = random_rows()
    for seed in (0, 1):
        run_stages(
            tmp_path, stages(tmp_path, rows, {"edges": table()}, seed=seed, to="pairs.csv"), None, f"{seed}.store"
        )
    own = pa.table({"src": rows["src"], "dst": rows["dst"], "split": rows["part"]})
    for name, write in (("own.csv", pyarrow.csv.write_csv), ("own.parquet", pq.write_table)):
        write(own, tmp_path / name)
        with pytest.raises(InputError, match=name):
            run_stages(tmp_path, stages(tmp_path, rows, {"edges": table()}, to=name))


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public graphs")
def test_umls_keeps_its_published_split(tmp_path):
    ingest = {"edges": table(DATA / "umls/edges.csv.gz", relation="relation", split="split"), "undirected": True}
    whole, held, listed = split(tmp_path, random_rows(), ingest)
    assert Counter(each["split"] for each in listed) == {"train": 5216, "val": 652, "test": 661}
    assert (facts_of(held).edges, facts_of(held).pairs.relations) == (2 * 5216, 46)
    with pytest.raises(InputError, match="still has its held-out edges"):
        pair_facts(facts_of(whole))
