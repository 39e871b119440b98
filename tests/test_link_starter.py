"""`outcrop init` offers a link recipe for a graph with no labels."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from ingesting import write_files
from test_link_datasets import EDGES, HELD, POOLED, raw, saved, triples

from outcrop.pipeline import run
from outcrop.pipeline.cli.commands import write_starter
from outcrop.pipeline.recipe.yaml_document import parse_yaml

ENDS = np.random.default_rng(0).integers(60, size=(200, 2))


def rows(header, form):
    """`form` spells a row from its number n, its ends u and v, a day d, a rating k from -2, a flag b and a split s."""
    splits = ["train"] * 8 + ["valid", "test"]
    cells = ({"n": n, "u": u, "v": v, "d": 1 + n % 28, "k": n % 5 - 2, "b": n % 2} for n, (u, v) in enumerate(ENDS))
    return header + "\n" + "".join(form.format(**each, s=splits[each["n"] % 10]) + "\n" for each in cells)


def written(folder, files):
    write_files(folder, files)
    text = write_starter(folder).read_text()
    return parse_yaml(text, "recipe")["stages"], text


RATINGS = {"ratings.csv": rows("userId,movieId,rating,timestamp", "{u},{v},{k},16000000{n:03}")}
MOVIES = {"movies.csv": "movieId,hours\n" + "".join(f"{n},{n / 40}\n" for n in range(60))}
FOLDERS = {  # the files, how they are split, the model and the metric, and whether it warns of ratings
    "plain": ({"edges.npy": ENDS}, "random gcn roc_auc", False),
    "features": ({"edges.npy": ENDS, "x.npy": np.eye(60)}, "random gcn roc_auc", False),
    "ratings": (RATINGS, "time lightgcn recall@20", True),
    "two tables": (RATINGS | MOVIES | {"tags.csv": rows("userId,tagId", "{u},{k}")}, "time sage recall@20", True),
    "signed": ({"trust.csv": rows("src,dst,weight,day", "{u},{v},{k},{d}/12/2024")}, "time gcn roc_auc", True),
    "triples": ({"kg.tsv": rows("head\trelation\ttail\tset", "e{u}\t{b}\te{v}\t{s}")}, "column rgcn mrr", False),
    "labels": ({"payments.csv": rows("sender,receiver,is_fraud", "a{u},a{v},{b}")}, "random sage roc_auc", False),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_recipe_suits_the_folder_and_runs_as_it_is(tmp_path, name):
    files, expected, warns = FOLDERS[name]
    stages, text = written(tmp_path, files)
    metrics = run(tmp_path / "recipe.yaml", overrides={"stages.model.epochs": 3})["model"]["metrics"]
    assert [stages["held"]["by"], stages["model"]["model"]["name"], metrics["metric"]] == expected.split()
    assert ("counts as a link" in text) == warns and np.isfinite(metrics["test"])
    assert ("embedding" in stages["model"]["model"]) == (name not in ("features", "ratings"))
    table = pq.read_table(tmp_path / ("predictions.parquet" if name == "labels" else "top.parquet"))
    assert len(table) == 20 if name == "labels" else max(table["rank"].to_pylist()) == 10
    (tmp_path / "recipe.yaml").unlink()
    assert written(tmp_path, {})[0]["graph"] == stages["graph"], "its own output was taken for an input"


def scores_of(folder, pairs):
    np.save(folder.parent / "pairs.npy", pairs)
    keys = {"use": "predict", "input": "tiles", "trained": "model", "pairs": "../pairs.npy", "to": "../scores.parquet"}
    reports = run(folder / "recipe.yaml", overrides={"stages.model.epochs": 2, "stages.top": keys})
    return reports["model"]["metrics"], pq.read_table(folder.parent / "scores.parquet")["score"].to_numpy()


def test_an_ogb_pool_gives_ogbs_hits(tmp_path):
    written(tmp_path / "ogbl", raw() | {"split/target/split_dict.pt": saved(POOLED)})
    metrics, scores = scores_of(tmp_path / "ogbl", np.r_[POOLED["test"]["edge_neg"], EDGES["test"]])
    assert (metrics["metric"], metrics["test"]) == (
        "hits@50",
        pytest.approx((scores[90:] > np.sort(scores[:90])[-50]).mean()),
    )


def test_ogbs_candidates_give_ogbs_mrr(tmp_path):
    files = {f"split/time/{name}.pt": saved(triples(name)) for name in HELD.values()}
    written(tmp_path / "ogbl", raw(edge_reltype=triples("train")["relation"]) | files)
    head, relation, tail, heads, tails = (np.reshape(each, (120, -1)) for each in triples("test").values())
    ends = (head, np.c_[tail, tails], relation), (np.c_[head, heads], tail, relation)
    listed = np.concatenate([np.stack(np.broadcast_arrays(*each), -1).reshape(-1, 3) for each in ends])
    metrics, scores = scores_of(tmp_path / "ogbl", listed)
    own, others = np.split(scores.reshape(-1, 6), [1], axis=1)
    ranks = 1 + ((others > own).sum(1) + (others >= own).sum(1)) / 2
    assert (metrics["metric"], metrics["test"]) == ("mrr", pytest.approx((1 / ranks).mean()))
