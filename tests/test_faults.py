"""Each fault ends in the right result or one clear error, and leaves earlier results whole."""

import errno
import json
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import TINY, whole_pipeline, write_recipe
from typer.testing import CliRunner

from outcrop.pipeline import InputError, OutcropError, open_store, run
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.stage.draft import Draft
from outcrop.pipeline.store.garbage import collect
from outcrop.pipeline.store.locks import OWNER, claimed
from outcrop.pipeline.store.store import Store

KEY = "0123456789abcdef01234567"


@pytest.fixture
def recipe(tmp_path, small):
    return write_recipe(tmp_path, whole_pipeline(small.ingest, parts=3), TINY)


@pytest.fixture
def first(recipe):
    return run(recipe)


@pytest.fixture
def outcrop(tmp_path):
    def call(command, *options):
        result = CliRunner().invoke(
            app, [command, str(tmp_path / "test.store"), "--json", *options], catch_exceptions=False
        )
        return result.exit_code, json.loads(result.stdout)

    return call


def statuses(reports):
    return {report["status"] for report in reports.values()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, 9), flip], ids=["lost", "short", "flipped"]
)
def test_verify_names_damage_in_any_file(first, outcrop, damage):
    assert outcrop("verify")[1]["results"] == 5
    names = {"graph": "features/c/0/0", "parts": "zarr.json", "tiles": "in_bits/zarr.json", "model": "weights.pt"}
    paths = [Path(first[stage]["path"], name) for stage, name in names.items()]
    for path in paths:
        damage(path)
    status, answer = outcrop("verify")
    assert (status, [str(path) in answer["error"] for path in paths]) == (1, [True] * 4)


def test_an_altered_manifest_is_not_believed_and_force_mends_it(recipe, first, outcrop):
    path = Path(first["graph"]["path"], "zarr.json")
    path.write_text(path.read_text().replace('"nodes": 600', '"nodes": 601'))
    with pytest.raises(OutcropError, match=r"zarr\.json is missing or damaged"):
        run(recipe)
    run(recipe, force=["graph"])
    assert outcrop("verify")[0] == 0


def test_gc_removes_only_its_own(tmp_path, recipe, first, outcrop):
    store = tmp_path / "test.store"
    second = run(recipe, overrides={"stages.graph.split": {"train": 0.5}})
    third = run(recipe, overrides={"stages.graph.split": {"train": 0.5}, "stages.model.seed": 1})
    dead = [
        store / "unfinished" / f"bcsr-{KEY}",
        store / "scratch" / f"outcrop-{KEY}",
        store / "checkpoints" / f"train-{KEY}",
    ]
    mine = [
        store / name for name in ("notes.txt", "scratch/notes.txt", f"unfinished/mine-{KEY}/a", "results/old-copy/a")
    ]
    mine += [Path(second["scores"]["path"], "notes.txt"), tmp_path / "elsewhere" / OWNER]
    for path in (*mine, *(folder / name for folder in dead for name in (OWNER, "spill"))):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("kept?")
    (store / "scratch" / f"link-{KEY}").symlink_to(tmp_path / "elsewhere")
    assert outcrop("gc", "--checkpoints")[1]["removed"] == list(map(str, dead))
    assert outcrop("gc", "--unused")[1]["removed"] == []
    recipe.unlink()
    assert set(outcrop("gc", "--forget", str(recipe))[1]["removed"]) == {report["path"] for report in first.values()}
    assert all(path.exists() for path in mine)
    assert outcrop("verify")[0] == 0
    assert str(open_store(store)["model"].path) == third["model"]["path"]


def test_gc_keeps_what_a_named_result_uses(tmp_path, recipe, first, outcrop):
    run(recipe, ["graph"], overrides={"stages.graph.undirected": True})
    assert outcrop("gc", "--unused")[1]["removed"] == []
    assert open_store(tmp_path / "test.store")["tiles"].to_scipy().shape == (600, 600)


def test_the_next_run_frees_what_a_dead_one_left_and_not_a_live_ones(tmp_path, recipe):
    (dead := tmp_path / "spill" / f"outcrop-{KEY}").mkdir(parents=True)
    (dead / OWNER).touch()
    with claimed(tmp_path / "spill" / f"outcrop-{KEY[::-1]}") as live:
        run(recipe, ["graph"], overrides={"resources.scratch": "spill"})
        assert list((tmp_path / "spill").iterdir()) == [live]


def test_a_second_run_waits_and_reuses_and_gc_refuses(tmp_path, recipe, monkeypatch):
    building, waiting, commit = threading.Event(), threading.Event(), Draft.commit

    def held(draft, *arguments):
        building.set()
        assert waiting.wait(60)
        return commit(draft, *arguments)

    monkeypatch.setattr(Draft, "commit", held)
    monkeypatch.setattr(
        "outcrop.pipeline.base.progress.Progress.say", lambda _, text: "waiting" in text and waiting.set()
    )
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run, recipe, ["graph"])
        assert building.wait(60)
        with pytest.raises(OutcropError, match="in use by a run"):
            collect(Store(tmp_path / "test.store"), unused=True)
        assert (statuses(run(recipe, ["graph"])), statuses(other.result())) == ({"reused"}, {"ran"})


@contextmanager
def files_limited_to(size):
    """The kernel cuts a write short at the limit, and refuses the next, as on a full disk."""
    usual, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, usual)


@pytest.mark.parametrize("size", [512, 4096])
def test_a_full_disk(tmp_path, recipe, first, outcrop, capsys, size):
    for stage in first:
        with (
            pytest.raises(OutcropError, match=f"stage {stage}: .*(cannot write|cannot spill|cut short)"),
            files_limited_to(size),
        ):
            run(recipe, force=[stage])
    (tmp_path / "predictions.parquet").unlink()
    with pytest.raises(OutcropError, match=r"cannot write .*predictions\.parquet"), files_limited_to(size):
        run(recipe)
    assert (outcrop("verify")[0], outcrop("gc")[1]["removed"], statuses(run(recipe))) == (0, [], {"reused"})


@pytest.mark.parametrize("call", ["preadv", "pwritev"])
@pytest.mark.parametrize("most", [4096, 100])
def test_short_reads_and_writes(tmp_path, recipe, first, outcrop, monkeypatch, call, most):
    usual, table = getattr(os, call), pq.read_table(tmp_path / "predictions.parquet")
    monkeypatch.setattr(os, call, lambda file, buffers, offset: min(most, usual(file, [buffers[0][:4096]], offset)))
    if most == 4096:  # the rest follows in the next call
        run(recipe, force=list(first))
    else:
        with pytest.raises(OutcropError, match=r"bytes early|cut short"):
            run(recipe, force=list(first))
    assert (outcrop("verify")[0], pq.read_table(tmp_path / "predictions.parquet")) == (0, table)


def refusing_open(monkeypatch, refused, code):
    usual = os.open

    def guarded(path, flags, *arguments, **keywords):
        if refused(Path(path), flags):
            raise OSError(code, os.strerror(code), str(path))
        return usual(path, flags, *arguments, **keywords)

    monkeypatch.setattr(os, "open", guarded)


def test_no_direct_io(tmp_path, recipe, first, monkeypatch):
    table = pq.read_table(tmp_path / "predictions.parquet")
    refusing_open(monkeypatch, lambda _, flags: flags & os.O_DIRECT, errno.EINVAL)
    run(recipe, force=list(first))
    assert pq.read_table(tmp_path / "predictions.parquet") == table


def test_a_read_only_store_is_reused_and_not_written(tmp_path, recipe, first, outcrop, monkeypatch):
    os.utime(tmp_path / "edges.csv", (0, 0))
    refusing_open(monkeypatch, lambda path, flags: "test.store" in path.parts and flags & os.O_ACCMODE, errno.EROFS)
    assert (statuses(run(recipe)), outcrop("verify")[0]) == ({"reused"}, 0)
    with pytest.raises(OutcropError, match=r"stage model: cannot write .*Read-only.* another `store`"):
        run(recipe, overrides={"stages.model.seed": 1})


def test_an_input_edited_during_the_run(tmp_path, recipe, first, outcrop, monkeypatch):
    piece = Draft.piece

    def editing(*arguments, **keywords):
        np.save(tmp_path / "features.npy", -np.load(tmp_path / "features.npy"))
        return piece(*arguments, **keywords)

    monkeypatch.setattr(Draft, "piece", editing)
    with pytest.raises(InputError, match=r"features\.npy changed during the run"):
        run(recipe, force=["graph"])
    assert outcrop("verify")[1]["results"] == 5


@pytest.mark.parametrize("command", ["verify", "gc", "info"])
def test_a_newer_store_is_left_alone(tmp_path, first, outcrop, command):
    (tmp_path / "test.store/outcrop.json").write_text('{"format": 99}')
    status, answer = outcrop(command)
    assert (status, "Upgrade Outcrop" in answer["error"]) == (2, True)


def test_a_disk_that_cannot_suffice_is_refused_before_any_work(tmp_path, recipe, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"needs about [\d.]+KiB of disk .* has 1KiB free"),
    ):
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1024))
        run(recipe)
    assert not (tmp_path / "test.store").exists()
    run(recipe, ["tiles"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1024))
    assert statuses(run(recipe, ["tiles"], overrides={"stages.graph.split": {"train": 1}})) == {"ran"}
