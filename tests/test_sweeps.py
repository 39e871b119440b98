"""Sweeps, and logging for TensorBoard."""

import json
import statistics

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import run_stages, whole_pipeline, write_recipe
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from outcrop.pipeline.cli.commands import app

LR, SEED = "--sweep=stages.model.lr=0.01,3e-3", "--sweep=stages.model.seed=0,1,2"


@pytest.fixture
def outcrop(tmp_path, small):
    recipe = write_recipe(tmp_path, whole_pipeline(small.ingest))
    return lambda *arguments: CliRunner().invoke(app, ["run", str(recipe), *arguments], catch_exceptions=False)


def ran(answer, stage):
    return sum(point["stages"][stage]["status"] == "ran" for point in answer["points"])


def test_a_sweep_preprocesses_once_and_sums_up_over_seeds(outcrop, tmp_path):
    answer = json.loads(outcrop(LR, SEED, "--json").stdout)
    assert [ran(answer, stage) for stage in ("graph", "parts", "tiles", "model", "scores")] == [1, 1, 1, 6, 6]
    assert [(row["values"], row["runs"]) for row in answer["summary"]] == [
        ({"stages.model.lr": lr}, 3) for lr in (0.01, 0.003)
    ]
    scores = [point["stages"]["model"]["metrics"]["test"] for point in answer["points"][3:]]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    assert answer["summary"][1]["metrics"]["test"] == pytest.approx({"mean": mean, "deviation": deviation})
    table = outcrop(LR, SEED).stdout.splitlines()
    assert table[0].split()[:5] == ["stage", "model.lr", "runs", "val", "test"] and len(table) == 3
    assert f"{mean:.4g} ± {deviation:.2g}" in table[2]

    assert len({path.read_bytes() for path in tmp_path.glob("predictions*")}) == 6
    alone = json.loads(outcrop("--set=stages.model.lr=0.003", "--set=stages.model.seed=2", "--json").stdout)
    assert alone["stages"]["model"]["status"] == "reused"
    assert pq.read_table(tmp_path / "predictions.parquet") == pq.read_table(
        tmp_path / "predictions.lr=0.003,seed=2.parquet"
    )


def test_values_that_do_not_fit_a_file_name_are_numbered(outcrop, tmp_path):
    done = outcrop(
        "--sweep=stages.model.model={name: gcn, hidden: 8},{name: sage}",
        "--sweep=stages.parts.seed=0,1",
        "--sweep=stages.model.seed=5",
    )
    assert sorted(path.name for path in tmp_path.glob("predictions*")) == [
        f"predictions.model={model},parts.seed={seed},model.seed=5.parquet" for model in (1, 2) for seed in (0, 1)
    ]
    assert 'model {"name": "sage"} 2 ' in " ".join(done.stdout.split())


def test_a_forced_stage_runs_once_for_each_result_and_each_budget(outcrop):
    answer = json.loads(outcrop(LR, "--force=graph", "--force=model", "--json").stdout)
    assert (ran(answer, "graph"), ran(answer, "model")) == (1, 2)
    answer = json.loads(outcrop("--sweep=resources.buffers=4MiB,8MiB", "--force=model", "--json").stdout)
    assert ran(answer, "model") == 2 and [row["runs"] for row in answer["summary"]] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sweep=stages.model.lr=0.01,fast"], "at stages.model.lr=fast: --sweep stages.model.lr"),
        (["--sweep=stages.model.rl=1,2"], "Did you mean 'lr'"),
        (["--sweep=stages.model.lr"], "expected KEY=VALUE"),
        (["--sweep=stages.model.lr="], "there is no value"),
        (["--sweep=stages.model.lr=0.01,1e-2"], "repeated"),
        (["--sweep=stages.model.lr=[1,2"], "not valid YAML"),
        (["--sweep=store=a,b"], "a key of a stage"),
        ([LR, "--set=stages.model.lr=1"], "both --set and --sweep"),
        ([LR, "modle"], "has no stage"),
        ([f"--sweep=stages.model.{key}={str(list(range(40)))[1:-1]}" for key in ("seed", "epochs")], "limit is 1,000"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_work(outcrop, tmp_path, arguments, words):
    done = outcrop(*arguments)
    assert done.exit_code == 2 and words in done.stderr and not (tmp_path / "test.store").exists()


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_the_curves_of_runs_and_of_reused_results(outcrop, tmp_path):
    for folder in ("live", "later", "later"):
        answer = json.loads(outcrop(LR, f"--set=stages.model.tensorboard={folder}", "--json").stdout)
        assert ran(answer, "model") == 2 * (folder == "live")
        (run,), metrics = (
            (tmp_path / folder).glob("model lr=0.003-*"),
            answer["points"][1]["stages"]["model"]["metrics"],
        )
        logged = scalars(run)
        assert logged["train/loss"] == [(epoch, pytest.approx(loss)) for epoch, loss in enumerate(metrics["loss"], 1)]
        assert logged["val/accuracy"] == [(each["epoch"], pytest.approx(each["score"])) for each in metrics["history"]]
        assert logged["test/accuracy"] == [(2, pytest.approx(metrics["test"]))]
        assert len(list(tmp_path.glob(f"{folder}/*/events*"))) == 2


def test_tensorboard_shows_a_continued_run_whole_and_a_forced_one_once(tmp_path, small):
    run_stages(tmp_path, whole_pipeline(small.ingest))
    for force in ([], ["model"]):
        report = run_stages(tmp_path, whole_pipeline(small.ingest, epochs=4, tensorboard="logs"), force=force)["model"]
        (run,) = (tmp_path / "logs").iterdir()
        assert report["metrics"]["resumed_from"] == 2 * (not force)
        assert [step for step, _ in scalars(run)["train/loss"]] == [1, 2, 3, 4]


def test_a_log_folder_that_cannot_be_made(outcrop):
    done = outcrop("--set=stages.model.tensorboard=edges.csv")
    assert done.exit_code == 2 and "cannot log to" in done.stderr


@pytest.mark.parametrize(
    ("sweep", "runs"),
    [
        ("split.fold=0,1,2", [3]),
        ("split={train: train.npy, test: test.npy, fold: 0},{train: test.npy, test: train.npy, fold: 0}", [2]),
        ("split={train: 0.2, test: 0.2},{train: 0.6, test: 0.2}", [1, 1]),
    ],
)
def test_splits_share_a_row_unless_their_sizes_differ(outcrop, tmp_path, sweep, runs):
    masks = np.random.default_rng(0).random((3, 600)) < 0.5
    np.save(tmp_path / "train.npy", masks)
    np.save(tmp_path / "test.npy", ~masks)
    given = ["--set=stages.graph.split={train: train.npy, test: test.npy}"] * sweep.startswith("split.")
    answer = json.loads(outcrop("model", *given, f"--sweep=stages.graph.{sweep}", "--json").stdout)
    assert [row["runs"] for row in answer["summary"] if row["stage"] == "model"] == runs
