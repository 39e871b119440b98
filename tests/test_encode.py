"""`encode` gives scikit-learn's numbers, is fitted on training rows alone, and travels with graph and model."""

from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphs import run_stages, whole_pipeline
from ingesting import ingest, write_files
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from typer.testing import CliRunner
from warehouse import EDGES, assert_has, by_name, mixed_frame, prepared

from outcrop.pipeline import InputError, open_store, run
from outcrop.pipeline.cli.commands import app, write_starter
from outcrop.recipes import make_tables
from outcrop.stages.ingest.encoding import statistics


def encoded(folder, frame, name="nodes.parquet", resources=None, encode="auto", **options):
    frame.to_parquet(folder / name, row_group_size=70) if name.endswith("t") else frame.to_csv(
        folder / name, index=False, **options
    )
    return by_name(ingest(folder, EDGES, resources, nodes=name, encode=encode)[0])


def one_column(folder, values, name="v", **encode):
    pq.write_table(pa.table({"id": range(len(values)), name: values}), folder / "nodes.parquet")
    return by_name(ingest(folder, EDGES, nodes="nodes.parquet", encode=encode)[0])


def test_the_values_are_scikit_learns(tmp_path, capsys):
    frame = mixed_frame()
    found, expected = encoded(tmp_path, frame), prepared(frame, frame[frame.split == "train"])
    seconds = (frame.seen - frame.seen.dt.normalize()).dt.total_seconds()
    expected["sin(seen, day)"] = np.sin(2 * np.pi * seconds / 86400).fillna(0)
    expected["cos(seen, week)"] = np.cos(2 * np.pi * (frame.seen.dt.day_of_week + seconds / 86400) / 7).fillna(0)
    assert_has(found, expected)
    assert found.keys() - expected.keys() == {"cos(seen, day)", "sin(seen, week)", "sin(seen, year)", "cos(seen, year)"}
    assert "'email', 'note': left out" in capsys.readouterr().err
    CliRunner().invoke(app, ["report", str(tmp_path / "test.store"), "--to", str(tmp_path / "r.html")])
    assert all(text in (tmp_path / "r.html").read_text() for text in ("Encoding of graph", "zip=10115", "free text"))


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"na_rep": r"\N", "sep": "\t"}])
def test_text_gives_what_parquet_gives_at_any_budget(tmp_path, options):
    frame = mixed_frame(1500)
    expected = encoded(tmp_path, frame)
    found = encoded(tmp_path, frame, "nodes.csv", {"buffers": "3MiB", "threads": 1}, **options)
    assert list(found) == list(expected)
    np.testing.assert_array_equal(list(found.values()), list(expected.values()))


def test_nothing_is_fitted_on_held_out_rows_or_on_labels(tmp_path):
    frame, other = mixed_frame(), mixed_frame(seed=1).assign(country="FR", amount=1e30, zip=None, serial=None)
    train, before = frame.split == "train", encoded(tmp_path, frame)
    changed = pd.concat([frame[train], other[~train]]).sort_index().assign(split=frame.split, label=1 - frame.label)
    after = encoded(tmp_path, changed)
    assert list(after) == list(before) and np.isfinite(list(after.values())).all()
    np.testing.assert_array_equal(np.array(list(after.values()))[:, train], np.array(list(before.values()))[:, train])


def test_a_category_with_many_values_is_capped_as_scikit_learn_caps_it(tmp_path):
    values = np.random.default_rng(0).permutation(np.repeat([f"m{at:02}" for at in range(40)], np.arange(40) + 5))
    found = one_column(tmp_path, values, max_categories=8)
    assert list(found) == [*(f"v=m{at}" for at in range(33, 40)), "v (other)"]
    expected = OneHotEncoder(max_categories=8, sparse_output=False).fit_transform(values[:, None])
    np.testing.assert_array_equal(np.transpose(list(found.values())), expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_commonest_values_are_exact_however_the_batches_are_cut(monkeypatch, seed):
    monkeypatch.setattr(statistics, "COUNTED_VALUES", 50)
    rng, counter = np.random.default_rng(seed), statistics.CommonValues()
    values = (rng.zipf(1.3, 3000) % 900).astype(str)
    for _ in range(2):
        counter.again() if counter.overflowed else None
        for batch in np.array_split(np.sort(values) if seed % 2 else values, rng.integers(1, 60)):
            found, counts = np.unique(batch, return_counts=True)
            counter.add(pa.array(found, pa.large_string()), counts)
    common = [pair for pair in Counter(values.tolist()).items() if pair[1] > 3000 // 50]
    assert counter.commonest() == sorted(common, key=lambda pair: (-pair[1], pair[0])) != []


Z = [-1.2247449, 0, 1.2247449]
DAYS = [datetime(2024, 3, day, tzinfo=UTC) for day in (1, 2, 3)]


@pytest.mark.parametrize(
    ("name", "values", "wanted", "expected"),
    [
        ("v", [Decimal("1.5"), Decimal("2.5"), Decimal("3.5")], None, {"v": Z}),
        ("v", ["1.5", " 2.5", "3.5"], None, {"v": Z}),
        ("v", [1.0, np.inf, 3.0], None, {"v": [-1, 0, 1], "v (missing)": [0, 1, 0]}),
        ("v", ["1.5", "Unknown", "3.5"], None, {"v": [-1, 0, 1], "v (missing)": [0, 1, 0]}),
        ("v", [1, -9999, 3], None, {"v": [-1, 0, 1], "v (missing)": [0, 1, 0]}),
        ("v", [9997, 9998, 9999], None, {"v": Z}),
        ("v", ["2024-03-01", "9999-12-31", "2024-03-03"], None, {"v": [-1, 0, 1], "v (missing)": [0, 1, 0]}),
        ("signup_date", [20240228, 20240229, 20240301], None, {"signup_date": Z}),
        ("mcc", [5411, 742, 5411], None, {"mcc=5411": [1, 0, 1], "mcc=742": [0, 1, 0]}),
        ("v", ["[ 1 22]", "[22]", "[]"], None, {"v=1": [1, 0, 0], "v=22": [1, 1, 0]}),
        ("v", [7, 7, 7], None, {"v": [0, 0, 0]}),
        ("v", [timedelta(days) for days in (1, 2, 3)], None, {"v": Z}),
        ("v", [time(hour) for hour in (1, 2, 3)], None, {"v": Z}),
        ("v", DAYS, None, {"v": Z}),
        ("v", [date(2024, 3, day) for day in (1, 2, 3)], None, {"v": Z}),
        ("v", ["2024-03-01 00:00:00 UTC", "2024-03-02T02:00:00.000000000+02:00", "2024/03/03"], None, {"v": Z}),
        ("v", ["01.03.2024", "02.03.2024", "03.03.2024"], "%d.%m.%Y", {"v": Z}),
        ("created_at", [int(day.timestamp() * 1000) for day in DAYS], None, {"created_at": Z}),
        ("v", ["yes", "No", ""], None, {"v": [1, 0, 0], "v (missing)": [0, 0, 1]}),
        ("v", ["007", "7", "007"], None, {"v=007": [1, 0, 1], "v=7": [0, 1, 0]}),
        ("v", pa.array(["a", "b", "a"]).dictionary_encode(), None, {"v=a": [1, 0, 1], "v=b": [0, 1, 0]}),
        ("v", ["\u00e9", "e\u0301", "E"], None, {"v=E": [0, 0, 1], "v=\u00e9": [1, 1, 0]}),
        ("v", [1.0, 2.0, 1.0], "category", {"v=1": [1, 0, 1], "v=2": [0, 1, 0]}),
        ("v", [1, 20, 300], "raw", {"v": [1, 20, 300]}),
        ("v", [0, 9, 99], "log", {"v": StandardScaler().fit_transform([[0], [9], [99]])[:, 0], "log(v)": Z}),
        ("v", ["a|b", "b", None], None, {"v=a": [1, 0, 0], "v=b": [1, 1, 0], "v (missing)": [0, 0, 1]}),
        ("v", ['["a, x", "b"]', "{b}", "[]"], None, {"v=a, x": [1, 0, 0], "v=b": [1, 1, 0]}),
        ("v", ["a, b", "b", "b"], "tags", {"v=a": [1, 0, 0], "v=b": [1, 1, 1]}),
        ("v", [[1, 2], [2], []], None, {"v=1": [1, 0, 0], "v=2": [1, 1, 0]}),
        ("v", [[1.0, 5], None, [3.0, 5]], None, {"v[0]": [-1, 0, 1], "v[1]": [0, 0, 0], "v (missing)": [0, 1, 0]}),
    ],
)
def test_what_a_column_becomes(tmp_path, name, values, wanted, expected):
    found = one_column(tmp_path, values, name, columns={name: wanted} if wanted else {})
    assert list(found) == list(expected)
    assert_has(found, expected)


def test_a_name_outranks_a_pattern_in_either_order(tmp_path):
    for folder, columns in (("a", {"*": "raw", "v": "number"}), ("b", {"v": "number", "*": "raw"})):
        (tmp_path / folder).mkdir()
        assert_has(one_column(tmp_path / folder, [1, 2, 3], columns=columns), {"v": Z})


def test_the_logarithm_of_an_amount_does_not_depend_on_its_unit(tmp_path):
    amounts = np.random.default_rng(0).lognormal(0, 2, 500)
    for unit in (1e-9, 1, 1e9):
        assert np.corrcoef(one_column(tmp_path, amounts * unit)["log(v)"], np.log(amounts))[0, 1] > 0.98


NUMBERS = [f"{number}.5" for number in range(400)]


@pytest.mark.parametrize(
    ("values", "encode", "message"),
    [
        ([*NUMBERS, "tbd"], {}, r"row 400 \(from 0\), 'v': the value is 'tbd'.*`encode.columns`"),
        ([f"${number},000" for number in range(1, 40)], {}, r"'\$1,000'. Give a plain number"),
        (["01/02/2024", "03/04/2024"], {}, "row 0.*'01/02/2024'.*year first.*its form"),
        (["01/02/2024", "2024"], {"columns": {"v": "%d/%m/%Y"}}, "row 1.*no time in the form"),
        (["true"] * 300 + ["maybe"], {}, "row 300.*not true or false"),
        ([[1.0, 2.0]] * 300 + [[1.0]], {}, "row 300.*no list of 2 numbers"),
        ([{"a": 1}, {"a": 2}], {}, "no column of the nodes is left.*struct"),
        ([f"u{number}" for number in range(5000)], {}, "'v' is left out, as its values hardly repeat"),
        ([1, 2], {"columns": {"w": "raw"}}, "'w', which is none of the features. .*Valid: v"),
        ([1, 2], {"columns": {"v": "categorical"}}, "Did you mean 'category'"),
        ([1, 2], {"like": "graph", "max_categories": 5}, "`max_categories` has no effect"),
    ],
)
def test_what_is_refused(tmp_path, values, encode, message):
    with pytest.raises(InputError, match=message):
        one_column(tmp_path, values, **encode)


def test_whole_numbers_that_are_named_like_ids(tmp_path):
    rows = np.arange(40)
    frame = pd.DataFrame(
        {"id": rows, "account_number": rows * 7, "shopId": rows % 2, "floor_no": rows % 5, "paid": rows}
    )
    assert list(encoded(tmp_path, frame)) == ["shopId=0", "shopId=1", "floor_no", "paid"]


def test_edge_columns_are_fitted_on_the_training_edges_that_are_kept(tmp_path):
    edges = "src,dst,amount,how,part\n0,1,10,card,train\n0,1,30,,train\n1,2,50,wire,test\n2,9,1e9,cash,train\n"
    keys = {"path": "edges.csv", "features": "*", "split": "part"}
    files = {"edges.csv": edges, "nodes.csv": "id\n0\n1\n2\n", "later.csv": "how,dst,src,amount\ncard,1,2,\n"}
    graph, _ = ingest(tmp_path, files, edges=keys, encode="auto", unknown_ids="drop")
    assert graph.to_pyg().edge_attr.tolist() == [[-1, 1, 0], [1, 0, 1], [3, 0, 0]]
    today = {"use": "ingest", "edges": keys, "nodes": "nodes.csv", "encode": "auto", "unknown_ids": "drop"}
    run_stages(
        tmp_path, {"graph": today, "later": {"use": "ingest", "edges": "later.csv", "encode": {"like": "graph"}}}
    )
    assert open_store(tmp_path / "test.store")["later"].to_pyg().edge_attr.tolist() == [[0, 1, 0]]


def test_like_finds_a_column_in_the_table_that_is_meant(tmp_path, capsys):
    first = {"id": [0, 1], "score": [9, 9], "loaded": [1, 1]}
    write_files(tmp_path, EDGES | {"a.parquet": first, "b.parquet": first | {"score": [1, 3], "tags": [["x"], ["y"]]}})
    write_files(tmp_path, {"c.csv": 'id,loaded,tags,score\n0,2,x|y,3\n1,2,"z,x",1\n'})
    keys = {"use": "ingest", "edges": "edges.csv"}
    today = keys | {"nodes": ["a.parquet", {"path": "b.parquet", "features": ["score", "tags"]}], "encode": "auto"}

    def later(nodes):
        run_stages(tmp_path, {"graph": today, "later": keys | {"nodes": nodes, "encode": {"like": "graph"}}})
        return open_store(tmp_path / "test.store")["later"].to_pyg().x.tolist()

    assert later([{"path": "a.parquet", "features": "loaded"}, "c.csv"]) == [[1, 1, 1], [-1, 1, 0]]
    assert "'tags' has 1 new value(s)" in capsys.readouterr().err
    with pytest.raises(InputError, match="each have the encoding's column 'score'"):
        later(["a.parquet", "c.csv"])


def scoring(nodes, encode):
    return {
        "later": {"use": "ingest", "edges": "edges.csv", "nodes": nodes, "encode": encode},
        "later_parts": {"use": "partition", "input": "later"},
        "later_tiles": {"use": "bcsr", "input": "later_parts"},
        "later_scores": {"use": "predict", "input": "later_tiles", "trained": "model"},
    }


@pytest.fixture
def trained(tmp_path):
    write_files(tmp_path, EDGES)
    mixed_frame().to_parquet(tmp_path / "nodes.parquet")
    stages = whole_pipeline({"edges": "edges.csv", "nodes": "nodes.parquet", "encode": "auto"}, {"name": "sage"})
    run_stages(tmp_path, stages)
    return stages


def test_a_later_day_is_encoded_alike_from_the_graph_or_the_model(tmp_path, trained, capsys):
    first, later = mixed_frame(), mixed_frame(200, seed=2).drop(columns=["label", "split", "email"]).assign(extra=1)
    later.loc[:9, ["country", "amount"]] = "FR", None
    later.at[0, "tags"] = ["new", "a"]
    later.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "later.csv", index=False)
    run_stages(tmp_path, trained | scoring("later.csv", {"like": "tiles"}))
    assert "'country' has 10 new value(s)" in capsys.readouterr().err
    elsewhere = {"model": {"use": "open", "store": "test.store", "name": "model"}}
    run_stages(tmp_path, elsewhere | scoring("later.csv", {"like": "model"}), None, "other.store")
    here, there = (open_store(tmp_path / name) for name in ("test.store", "other.store"))
    assert here["later"].feature_names == here["graph"].feature_names
    assert_has(by_name(here["later"]), prepared(later, first[first.split == "train"]))
    np.testing.assert_array_equal(*(store["later_scores"].raw("logits").read() for store in (here, there)))


def test_a_model_refuses_a_graph_that_was_encoded_otherwise(tmp_path, trained):
    mixed_frame(seed=3).to_parquet(tmp_path / "later.parquet")
    mixed_frame().drop(columns="zip").to_parquet(tmp_path / "less.parquet")
    graph = open_store(tmp_path / "test.store")["graph"]
    pd.DataFrame(by_name(graph) | {"id": graph.ids}).to_parquet(tmp_path / "plain.parquet")
    again = {"again": {"use": "train", "input": "later_tiles", "model": {"name": "sage"}, "init": {"stage": "model"}}}
    for stages, message in [
        (scoring("later.parquet", "auto"), "not encoded as they were when 'model' was trained: they differ in 'age'"),
        (again | scoring("later.parquet", "auto") | {"later_scores": again["again"]}, "not encoded as they were"),
        (scoring({"path": "plain.parquet", "features": "*"}, None), "it has no encoding.*`encode: {like: STAGE}`"),
        (scoring("less.parquet", {"like": "model"}), "a column 'zip', which is not in .*less.parquet"),
    ]:
        with pytest.raises(InputError, match=message):
            run_stages(tmp_path, trained | stages)


def test_a_model_of_ones_own_may_state_a_width_that_the_plan_cannot_know(tmp_path):
    pytest.importorskip("torch_geometric")
    nodes = "id,label,split,kind\n0,0,train,a\n1,1,train,b\n2,1,test,c\n"
    write_files(tmp_path, EDGES | {"nodes.csv": nodes})
    model = {"class": "torch_geometric.nn:GCN", "args": {"in_channels": 2, "hidden_channels": 2, "num_layers": 1}}
    stages = whole_pipeline({"edges": "edges.csv", "nodes": "nodes.csv", "encode": "auto"}, model)
    assert run_stages(tmp_path, stages)["scores"]["metrics"]["rows"] == 3


def test_init_and_run_do_as_well_as_a_careful_preparation(tmp_path):
    make_tables.write(tmp_path / "bank")
    recipe = write_starter(tmp_path / "bank")
    ours, graph = run(recipe)["model"]["metrics"]["test"], open_store(tmp_path / "bank/graph.store")["graph"]
    data, tables = graph.to_pyg(), {name: each.to_pandas() for name, each in make_tables.make_tables(10_000).items()}
    frame = tables["accounts"].merge(tables["profiles"], "left", "account_id")
    train, hour = data.train_mask.numpy(), 2 * np.pi * (frame.opened_at.dt.hour + frame.opened_at.dt.minute / 60) / 24
    numbers = np.c_[np.log1p(frame.balance), frame.age, frame.age.isna(), frame.verified, np.sin(hour), np.cos(hour)]
    countries = OneHotEncoder(sparse_output=False).fit(frame[["country"]][train]).transform(frame[["country"]])
    np.save(
        tmp_path / "x.npy", np.c_[np.nan_to_num(StandardScaler().fit(numbers[train]).transform(numbers)), countries]
    )
    table = pd.read_parquet(tmp_path / "bank/predictions.parquet")[data.test_mask.numpy()]
    assert roc_auc_score(data.y[data.test_mask], np.stack(table.probabilities)[:, -1]) == pytest.approx(ours, abs=1e-4)
    keys = {
        "nodes": ["accounts.parquet", {"path": "labels.csv", "label": "is_fraud"}],
        "features": "../x.npy",
        "encode": None,
    }
    keys["nodes"][0] = {"path": "accounts.parquet", "id": "account_id"}
    careful = run(recipe, ["model"], overrides={f"stages.graph.{key}": value for key, value in keys.items()})
    assert ours > careful["model"]["metrics"]["test"] - 0.01 > 0.85
