"""A run that is stopped, killed or made longer gives what an undisturbed one gives."""

import re
import signal

import numpy as np
import pytest
from graphs import flat, run_stages, weights_of, whole_pipeline, write_recipe
from killing import kill_and_rerun, signal_during

from outcrop.pipeline import run
from outcrop.stages.runtime.executor import Executor
from outcrop.stages.train.optimizer import Optimizer

MODEL = {"name": "gcn", "dropout": 0.5, "norm": "batch"}


def train(folder, files, epochs, resources=None, force=(), model=MODEL, **keys):
    stages = whole_pipeline(files.ingest, model, epochs=epochs, lr=0.05, **keys)
    return run_stages(folder, stages, resources, stages=["model"], force=force)["model"]


def outcome(report):
    metrics = report["metrics"]
    scores = [number for each in metrics["history"] for number in each.values()]
    return [*metrics["loss"], *scores, metrics["val"], metrics["test"], *flat(weights_of(report)).tolist()]


def check_as_undisturbed(resumed_from, *arguments, **keys):
    report = train(*arguments, **keys)
    found, undisturbed = outcome(report), train(*arguments, force=["model"], **keys)
    assert (report["metrics"]["resumed_from"], undisturbed["metrics"]["resumed_from"]) == (resumed_from, 0)
    np.testing.assert_allclose(found, outcome(undisturbed), rtol=0, atol=1e-6)


def signal_at(patch, owner, method, call):
    calls, usual = iter(range(1, 1000)), getattr(owner, method)

    def wrapped(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return usual(*arguments)

    patch.setattr(owner, method, wrapped)


@pytest.mark.parametrize(
    ("keys", "resumed_from"),
    [
        ({"eval_every": 2}, 5),
        ({"eval_every": 0, "optimizer": "adamw", "lr_schedule": {"name": "step", "every": 3}}, 5),
        ({"lr_schedule": "cosine"}, 0),
        ({"model": {"class": "user_models:Plain", "args": {"widths": [12, 8, 5]}}}, 5),
    ],
)
def test_more_epochs_go_on_from_the_finished_run(tmp_path, small, keys, resumed_from):
    train(tmp_path, small, 5, **keys)
    check_as_undisturbed(resumed_from, tmp_path, small, 9, **keys)
    assert train(tmp_path, small, 3, **keys)["metrics"]["resumed_from"] == 0


def test_a_run_that_stopped_early_stays_stopped(tmp_path, small):
    stopped = len(train(tmp_path, small, 100, patience=2)["metrics"]["loss"])
    check_as_undisturbed(stopped, tmp_path, small, 200, patience=2)


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [(Executor, "run", 6, 2), (Executor, "run", 7, 3), (Optimizer, "step", 4, 4)],
    ids=["in an epoch", "in an evaluation", "in a step"],
)
def test_ctrl_c_saves_the_last_whole_epoch(tmp_path, small, monkeypatch, owner, method, call, saved):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_at(patch, owner, method, call)
        train(tmp_path, small, 6)
    check_as_undisturbed(saved, tmp_path, small, 6)
    assert not list(tmp_path.glob("test.store/checkpoints/*"))


def test_a_gpu_goes_on_from_the_cpu(tmp_path, small, gpu):
    keys = {"model": {"name": "gcn", "hidden": 8}}
    train(tmp_path, small, 2, **keys)
    resumed = train(tmp_path, small, 3, {"device": "cuda"}, **keys)
    found = outcome(resumed)
    assert resumed["metrics"]["resumed_from"] == 2
    np.testing.assert_allclose(found, outcome(train(tmp_path, small, 3, force=["model"], **keys)), atol=1e-4)


def test_a_damaged_checkpoint_is_not_used(tmp_path, small, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_at(patch, Optimizer, "step", 2)
        train(tmp_path, small, 4)
    (path,) = tmp_path.glob("test.store/checkpoints/*/*.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    check_as_undisturbed(0, tmp_path, small, 4)
    assert "after epoch 2 is damaged" in capsys.readouterr().err


def test_sigterm_saves_a_checkpoint(tmp_path, small):
    recipe = write_recipe(tmp_path, whole_pipeline(small.ingest, epochs=10**6))
    said, status = signal_during(recipe, "model: epoch 1/", 0, signal.SIGTERM)
    assert status == 1 and "Traceback" not in said and "saved a checkpoint" in said
    saved = int(re.search(r"saved a checkpoint after epoch (\d+)", said)[1])
    assert run(recipe, overrides={"stages.model.epochs": saved + 1})["model"]["metrics"]["resumed_from"] == saved


def test_reruns_after_kill_9(tmp_path):
    assert len(list(kill_and_rerun(tmp_path, kills=3, seed=0, nodes=3000, epochs=12))) == 3
