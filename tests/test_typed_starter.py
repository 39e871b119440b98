"""`outcrop init` on folders with several kinds of node, or with relations."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import ROOT, run_stages
from ingesting import write_files
from test_datasets import typed_graphbolt, typed_ogb

from outcrop.pipeline import InputError, run
from outcrop.pipeline.cli.commands import write_starter
from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.pipeline.report.page import write_report
from outcrop.pipeline.store.store import Store


def rows(header, form, count):
    """`form` spells row n, with a user u below 12, another user v, a movie m below 8, a class k and a fraction f."""
    cells = (
        {"n": n, "u": n % 12, "v": (5 * n + 1) % 12, "m": n // 3 % 8, "k": n % 3, "f": n / 8 + 0.01}
        for n in range(count)
    )
    return "".join(f"{line}\n" for line in (header, *(form.format(**each) for each in cells)) if line)


USERS, MOVIES = rows("id,age,label", "{n},{f},{k}", 12), rows("id,length", "{n},{f}", 8)
RATINGS = {"ratings.csv": rows("userId,movieId,rating", "{u},{m},{k}", 30)}
BOTH = {"users.csv": USERS, "movies.csv": MOVIES}
RATES = {"ratings": "user movie"}
META = """\
dataset_name: films
node_data:
- {file_name: a.csv, ntype: user}
- {file_name: b.csv, ntype: movie, node_id_field: key}
edge_data:
- {file_name: c.csv, etype: [user, likes, movie]}
- {file_name: d.csv, etype: [user, likes, user]}
"""
# The files; each edge type's ends; the nodes of each type; and whether some type has no features.
FOLDERS = {
    "tables": (BOTH | RATINGS, RATES, {"user": 12, "movie": 8}, False),
    "no table of movies": ({"users.csv": USERS} | RATINGS, RATES, {"user": 12, "movie": 8}, True),
    "other words for the types": (
        BOTH
        | {
            "ratings.csv": rows("id,customer_id,item_id", "{n},{u},{m}", 30),
            "follows.csv": rows("src,dst", "{u},{v}", 12),
        },
        RATES | {"follows": "user user"},
        {"user": 12, "movie": 8},
        False,
    ),
    "types in the names of files": (
        BOTH
        | {"user_likes_movie.txt": rows("", "{u} {m}", 30), "movie__seen_by__user.csv": rows("src,dst", "{m},{u}", 9)},
        {"likes": "user movie", "seen_by": "movie user"},
        {"user": 12, "movie": 8},
        False,
    ),
    "a type of several words, and labels for a type with no table": (
        {
            "field_of_study.csv": MOVIES,
            "labels.csv": rows("id,label", "u{n},{k}", 12),
            "user_likes_field_of_study.csv": rows("user,field_of_study", "u{u},{m}", 30),
            "field_of_study_near_field_of_study.csv": rows("src,dst", "{k},{m}", 30),
        },
        {"likes": "user field_of_study", "near": "field_of_study field_of_study"},
        {"user": 12, "field_of_study": 8},
        True,
    ),
    "ids that tell their type": (
        {
            "people.csv": rows("name,label", "p{n},{k}", 12),
            "films.csv": rows("name,length", "f{n},{f}", 8),
            "edges.csv": rows("source,target", "p{u},f{m}", 30),
        },
        {"person_to_film": "person film"},
        {"person": 12, "film": 8},
        True,
    ),
    "papers": (
        {
            "papers.csv": rows("paper_id,venue_id,year", "{n},{k},{f}", 12),
            "paper_labels.csv": rows("paper_id,field", "{n},x{k}", 12),
            "authors.csv": rows("author_id,name", "{n},Ann {n}", 14),
            "author_features.npy": np.eye(14),
            "venues.csv": rows("id,rank", "{n},{f}", 3),
            "cites.csv": rows("citing,cited", "{u},{v}", 12),
            "writes.csv": rows("author_id,paper_id", "{m},{u}", 30),
            "about.csv": rows("paper_id,tag_id", "{n},{k}", 12),
            "train.txt": "0\n1\n2\n3\n",
        },
        {"about": "paper tag", "cites": "paper paper", "writes": "author paper", "paper_venue": "paper venue"},
        {"paper": 12, "author": 14, "venue": 3, "tag": 3},
        True,
    ),
    "rows that have labels are nodes": (
        {
            "customers.csv": rows("id,age", "{n},{f}", 12),
            "payments.csv": rows("id,customer_id,merchant_id,amount,is_fraud", "{n},{u},{m},{f},{k}", 30),
        },
        {"payment_customer": "payment customer", "payment_merchant": "payment merchant"},
        {"payment": 30, "customer": 12, "merchant": 8},
        True,
    ),
    "dgl": (
        {
            "meta.yaml": META,
            "a.csv": rows("node_id,label,feat", '{n},{k},"{f}, {k}"', 12),
            "b.csv": rows("key", "{n}", 8),
            "c.csv": rows("src_id,dst_id", "{u},{m}", 30),
            "d.csv": rows("src_id,dst_id", "{u},{v}", 12),
        },
        {"user_likes_movie": "user movie", "user_likes_user": "user user"},
        {"user": 12, "movie": 8},
        True,
    ),
    "neo4j": (
        {
            "nodes/a.csv": rows("personId:ID(Person),class,:LABEL", "{n},{k},Person", 12),
            "nodes/b.csv": rows("movieId:ID(Movie),length:float,:LABEL", "{n},{f},Movie", 8),
            "relationships/roles.csv": rows(":START_ID(Person),role,:END_ID(Movie),:TYPE", "{u},r{n},{m},ACTED_IN", 30),
        },
        {"ACTED_IN": "Person Movie"},
        {"Person": 12, "Movie": 8},
        True,
    ),
}


def written(folder, files):
    write_files(folder, files)
    text = write_starter(folder).read_text()
    return parse_yaml(text, "recipe")["stages"], text


def ingested(folder, stages):
    return run_stages(folder, {"graph": stages["graph"]})["graph"]["metrics"]


@pytest.mark.parametrize("name", FOLDERS)
def test_the_types_that_it_finds(tmp_path, name):
    files, links, nodes, embeds = FOLDERS[name]
    stages, text = written(tmp_path, files)
    found = {name: f"{each['src_type']} {each['dst_type']}" for name, each in stages["graph"]["edge_types"].items()}
    model = stages["model"]["model"]
    assert (found, stages["model"]["target"], "embedding" in model) == (links, next(iter(nodes)), embeds)
    assert stages["graph"]["undirected"] and model["name"] == "sage" and "Not used:" not in text
    assert ("check that" in text) == (name in ("other words for the types", "papers"))
    assert ingested(tmp_path, stages)["node_types"] == nodes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pairs.csv": rows("src,dst", "{k},{m}", 30)}, "'src' could be those of (user or movie|movie or user).*_id`"),
        ({"ratings_2.csv": RATINGS["ratings.csv"]}, "parts of one table"),
        ({"labels.csv": rows("id,label", "{n},{k}", 5)}, "labels.csv: it is not clear which node type"),
        ({"meta.yaml": "edge_data: [1, 2]\nnode_data: []"}, "not as DGL describes it"),
    ],
)
def test_where_it_cannot_tell_it_stops(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path, BOTH | RATINGS | files)


def test_what_is_left_open_is_named(tmp_path):
    files = {"movies.csv": rows("id,class", "{n},{k}", 7), "shops.csv": rows("id,size", "{n},{f}", 5)}
    files["links.csv"] = rows("userId,imdbId,tmdbId", "{n},1{n},2{n}", 12)
    stages, text = written(tmp_path, BOTH | RATINGS | files)
    assert "movie could be it too" in text and "Not used: shops.csv" in text and "ratings.csv: [rating]" in text
    assert "Not used: links.csv" in text
    graph = ingested(tmp_path, stages)
    assert graph["node_types"] == {"user": 12, "movie": 7} and graph["edge_types"]["ratings"] == 21


@pytest.mark.parametrize(
    "edges",
    [
        {"transfers.csv": rows("id,sender_id,receiver_id,type,shop_id", "{n},{u},{v},t{k},{k}", 30)},
        {"calls.csv": rows("src,dst", "{u},{v}", 12), "log.csv": rows("user_id,event", "{u},x{k}", 30)},
        {
            "calls.csv": rows("src,dst", "a{u},a{v}", 12),
            "users.csv": rows("id,age,shop_id,device_id", "a{n},{f},{k},{m}", 12),
            "empty.csv": "",
            "bare.csv": "user_id,movie_id\n",
            "junk.txt": bytes(range(256)),
        },
        {"friends.csv": rows("user_id,friend_id", "{u},{v}", 30)},
        {"edges.csv": rows("user_id,mentor_id,relation", "{u},{v},knows", 30)},
    ],
)
def test_one_kind_of_node_stays_untyped(tmp_path, edges):
    stages, text = written(
        tmp_path,
        {"users.csv": rows("id,label,age,shop_id", "{n},{k},{f},{k}", 12), "shops.csv": rows("id,size", "{n},{f}", 3)}
        | edges,
    )
    assert "node_types" not in stages["graph"] and "rgcn" not in text


@pytest.mark.parametrize(
    ("edges", "relation"),
    [(rows("head,relation,tail", "e{u},r{k},e{v}", 30), "relation"), (rows("", "e{u}\tr{k}\te{v}", 30), 1)],
    ids=["header", "bare"],
)
def test_relations(tmp_path, edges, relation):
    stages, _ = written(tmp_path, {"edges.txt": edges, "nodes.csv": rows("id,label,type", "e{n},{k},t{k}", 12)})
    model = stages["model"]["model"]
    assert (stages["graph"]["edges"]["relation"], model["name"], model["embedding"]) == (relation, "rgcn", 64)
    assert ingested(tmp_path, stages)["nodes"] == 12


def test_a_report_counts_by_type_and_keeps_names_as_text(tmp_path):
    stages, _ = written(tmp_path, BOTH | RATINGS)
    stages["graph"]["edge_types"] = {"<b>rates": stages["graph"]["edge_types"]["ratings"]}
    ingested(tmp_path, stages)
    write_report(Store(tmp_path / "test.store"), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<td>user</td><td>12</td><td>1</td><td>3 (classes)</td>" in page and "<b>" not in page
    assert "<td>rev_&lt;b&gt;rates</td><td>movie</td><td>user</td><td>24</td>" in page


@pytest.mark.parametrize("files", [typed_ogb(), typed_graphbolt()], ids=["ogb", "graphbolt"])
def test_typed_data_sets(tmp_path, files):
    write_files(tmp_path, {name.removeprefix("dataset/"): content for name, content in files.items()})
    stages, _ = written(tmp_path, {})
    assert (stages["model"]["target"], stages["model"]["model"]["embedding"]) == ("paper", 64)
    assert stages["graph"] == {"use": "ingest", "dataset": ".", "undirected": True}


@pytest.mark.parametrize(
    "files",
    [
        BOTH | RATINGS,
        FOLDERS["papers"][0],
        {"edges.csv": rows("src,dst,relation", "{u},{v},r{k}", 30), "nodes.csv": rows("id,label", "{n},{k}", 12)},
    ],
    ids=["features", "embeddings", "relations"],
)
def test_the_recipe_runs_as_it_is(tmp_path, files):
    written(tmp_path, files)
    first, *_, last = run(tmp_path / "recipe.yaml", overrides={"stages.model.epochs": 8})["model"]["metrics"]["loss"]
    assert last < first and pq.read_table(tmp_path / "predictions.parquet")["id"].to_pylist() == list(range(12))


def test_ratings_alone_are_two_kinds_of_node(tmp_path):
    write_files(tmp_path, {"ratings.csv": (ROOT / "tests/cases/bipartite-overlap/ratings.csv").read_text()})
    reports = run(write_starter(tmp_path))
    assert list(reports) == ["graph", "parts", "tiles"] and list(reports["graph"]["metrics"]["node_types"]) == [
        "user",
        "movie",
    ]
