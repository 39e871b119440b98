"""Tables and checkpoints do not depend on the number of ranks."""

import os
import signal
from itertools import count

import pytest
from alike import check_alike, check_outcome, outcome, state_of
from graphs import awkward_graph, run_stages, whole_pipeline
from links import link_graph, link_stages

from outcrop.pipeline.base.errors import ClusterError
from outcrop.stages.nn.retrieval.ranker import Ranker
from outcrop.stages.train.checkpoints import State
from outcrop.stages.train.trainer import Trainer

pytestmark = pytest.mark.usefixtures("together")
SAGE = {"name": "sage", "hidden": 16, "embedding": 40, "dropout": 0.3}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A folder whose store the tests share, and the keys that ingest a graph with no features."""
    files = awkward_graph(folder := tmp_path_factory.mktemp("bare"), nodes=200, edges=300, train=0.15)
    del files.ingest["features"]
    return folder, files.ingest


def stages_of(bare, **keys):
    return whole_pipeline(bare[1], SAGE, 3, **{"optimizer": "adam", "lr": 0.05, **keys})


def train(bare, trainers, force=(), resources=None, **keys):
    resources = {"trainers": trainers, **(resources or {})}
    return run_stages(bare[0], stages_of(bare, **keys), resources, stages=["model"], force=force)["model"]


def saved(bare):
    return sorted(bare[0].glob("test.store/checkpoints/*/*.pt"))


def interrupt_after(patch, owner, method, call, ranks_of):
    """Press Ctrl-C when rank 0 has made so many calls. It goes on once it has heard of that."""
    command, calls, usual = os.getpid(), count(1), getattr(owner, method)

    def wrapped(self, *arguments):
        found = usual(self, *arguments)
        if next(calls) == call and ranks_of(self).leads:
            os.kill(command, signal.SIGINT)
            assert ranks_of(self).asked_to_stop.wait(60)
        return found

    patch.setattr(owner, method, wrapped)


def test_an_embedding_with_clipping_and_its_best_rows(bare, starved):
    metrics = check_alike(bare[0], stages_of(bare, epochs=4, clip_grad_norm=0.05, weight_decay=0.01), 3)
    assert metrics["history"][-1]["score"] <= max(each["score"] for each in metrics["history"][:-1])


def test_a_run_goes_on_at_any_number_of_ranks(bare, starved, monkeypatch, capfd):
    """It is stopped on three ranks and finished on two. One rank then makes it longer, and five longer still."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, Trainer, "_step", 2, lambda trainer: trainer.context.ranks)
        train(bare, 3, epochs=4, seed=1)
    assert "saved a checkpoint after epoch 2" in capfd.readouterr().err
    for trainers, done, epochs in ((2, 2, 4), (1, 4, 5), (5, 5, 6)):
        metrics = (report := train(bare, trainers, epochs=epochs, seed=1))["metrics"]
        assert (metrics["resumed_from"], metrics["trainers"]) == (done, trainers)
        assert bool(metrics["bytes_exchanged"]) == (trainers > 1)
    found, start = outcome(report), state_of(train(bare, 1, epochs=0, seed=1))
    check_outcome(found, outcome(train(bare, 1, ["model"], epochs=6, seed=1)), start)
    assert not saved(bare)


def test_ranks_stop_together_while_they_rank(tmp_path, monkeypatch):
    stages = link_stages(link_graph(tmp_path), model={"name": "gcn", "hidden": 8}, metric="mrr", epochs=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, Ranker, "_queries", 1, lambda ranker: ranker._ranks)
        run_stages(tmp_path, stages, {"trainers": 2})
    metrics = run_stages(tmp_path, stages)["model"]["metrics"]
    assert metrics["resumed_from"] == 1 and len(metrics["history"]) == 1


def test_all_pass_over_a_damaged_checkpoint_for_an_older_form_of_state(bare, monkeypatch, capfd):
    """A finished run has none of the newer meters. A longer one dies as it saves for the second time."""
    save = State.save

    def old(state, path):
        state.costs = [{key: each[key] for key in ("seconds", "bytes_read")} for each in state.costs]
        save(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(State, "save", old)
        train(bare, 1, epochs=1, seed=2)
        patch.setattr(State, "save", lambda state, path: save(state, path) if state.epoch < 3 else os._exit(1))
        with pytest.raises(ClusterError):
            train(bare, 2, resources={"checkpoint_seconds": 1e-9}, epochs=3, seed=2)
    (path,) = saved(bare)
    next(path.with_suffix(".tables").iterdir()).write_bytes(b"damage")
    assert train(bare, 2, epochs=3, seed=2, tensorboard="logs")["metrics"]["resumed_from"] == 1
    assert capfd.readouterr().err.count("after epoch 2 is damaged") == 1
    assert len(list(bare[0].glob("logs/*/events*"))) == 1
