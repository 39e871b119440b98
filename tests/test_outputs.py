"""What a run writes: `to` and reports replace only their own kind, some paths are local, and files follow the umask."""

import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr
from graphs import ROOT, awkward_graph, run_stages, whole_pipeline, write_recipe
from typer.testing import CliRunner

from outcrop.pipeline import InputError
from outcrop.pipeline.base.compile_cache import provide_cache
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.io.export import write_behind
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.table_writer import write_table

TABLES = {
    "scores": {"use": "predict", "input": "tiles", "trained": "model", "embeddings": True},
    "walks": {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 3},
    "near": {"use": "sample", "input": "tiles", "algorithm": "neighbor", "fanout": [2]},
    "trees": {"use": "bfs", "input": "tiles", "roots": 2},
    "square": {"use": "multiply", "factors": ["tiles", "tiles"]},
    "smooth": {"use": "multiply", "factors": ["tiles", "tiles.features"]},
}
EDGES = {"src": [1, 2, 3], "dst": [5, 4, 5], "weight": np.float32([0.5, 1, 2])}
USERS_FILES = {
    "nodes.csv": lambda path: path.write_text("id,label,split\n1,a,train\n"),
    "scored.csv": lambda path: path.write_text("id,prediction,checked_by\n1,a,me\n"),
    "notes.csv": lambda path: path.write_bytes(b"\xff\xfe\x00notes"),
    "notes.parquet": lambda path: path.write_text("notes"),
    "nodes.parquet": lambda path: pq.write_table(pa.table({"id": [1], "features": [np.float32([1, 2])]}), path),
    "pandas.csv": lambda path: pd.DataFrame(EDGES).to_csv(path, index=False),
    "pandas.parquet": lambda path: pd.DataFrame(EDGES).to_parquet(path),
    "arrow.csv": lambda path: pyarrow.csv.write_csv(pa.table(EDGES), path),
    "arrow.parquet": lambda path: pq.write_table(pa.table(EDGES), path),
    "pipe.csv": os.mkfifo,
}


def outcrop(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def with_tables(ingest, suffix):
    return whole_pipeline(ingest, epochs=1) | {name: keys | {"to": name + suffix} for name, keys in TABLES.items()}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder with each kind of table in both formats, written under a umask that lets the group write."""
    folder, usual = tmp_path_factory.mktemp("written"), os.umask(0o002)
    ingest = awkward_graph(folder, nodes=60, edges=200).ingest
    try:
        for suffix in (".csv", ".parquet"):
            run_stages(folder, with_tables(ingest, suffix))
    finally:
        os.umask(usual)
    return folder, ingest


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_file_of_the_users_is_refused_before_any_work(tmp_path, written, name):
    USERS_FILES[name](path := tmp_path / name)
    before = path.stat()
    for keys in TABLES.values():
        with pytest.raises(InputError, match=f"stages.scores.to.*{name} is not .* Change `to`"):
            run_stages(tmp_path, whole_pipeline(written[1]) | {"scores": keys | {"to": name}})
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert not (tmp_path / "test.store").exists()


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_is_replaced_only_by_its_own_type_of_stage(tmp_path, written, suffix):
    folder, ingest = written
    for source, keys in TABLES.items():
        shutil.copy(folder / f"{source}{suffix}", tmp_path / f"out{suffix}")
        for other in TABLES.values():
            recipe = write_recipe(tmp_path, whole_pipeline(ingest) | {"scores": other | {"to": f"out{suffix}"}})
            assert outcrop("plan", recipe).exit_code == (0 if other["use"] == keys["use"] else 2), (source, other)


def test_tables_of_the_last_release_are_recognised(tmp_path):
    released = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "released")
    shutil.copytree(released / "expected", released, dirs_exist_ok=True)
    assert outcrop("plan", released / "recipe.yaml").exit_code == 0


def test_a_file_put_in_the_place_of_an_output_is_kept_and_an_empty_one_is_not(tmp_path, written):
    stages = whole_pipeline(written[1], epochs=1) | {"scores": TABLES["scores"] | {"to": "out.csv"}}
    (path := tmp_path / "out.csv").touch()
    run_stages(tmp_path, stages)
    assert path.read_bytes() == (written[0] / "scores.csv").read_bytes()
    path.write_text("id,label\n")
    with pytest.raises(InputError, match=r"out\.csv is not what predict writes"):
        run_stages(tmp_path, stages)
    assert path.read_text() == "id,label\n"


def test_a_sweep_checks_the_file_of_every_point_first(tmp_path, written):
    (tmp_path / "predictions.seed=1.parquet").write_text("notes")
    answer = outcrop("run", write_recipe(tmp_path, whole_pipeline(written[1])), "--sweep", "stages.model.seed=0,1")
    assert (answer.exit_code, (tmp_path / "test.store").exists()) == (2, False)
    assert "predictions.seed=1.parquet is not what predict writes" in answer.stderr


def test_a_report_replaces_only_a_report(tmp_path, written):
    store, page = written[0] / "test.store", tmp_path / "index.html"
    page.write_text(mine := "<!doctype html><html><title>My notes on Outcrop</title>")
    answer = outcrop("report", store, "--to", page)
    assert (answer.exit_code, page.read_text()) == (2, mine)
    assert "Change `--to`" in answer.stderr
    page.unlink()
    assert [outcrop("report", store, "--to", page).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("url", ["s3://bucket/out", "simplecache::gs://bucket/out", "file:///out"])
def test_a_url_is_refused_where_only_a_path_will_do(tmp_path, written, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    recipe, store = write_recipe(tmp_path, whole_pipeline(written[1])), written[0] / "test.store"
    keys = ["store", "resources.scratch", "stages.model.tensorboard"]
    commands = [["run", recipe, "--set", f"{key}={url}.csv"] for key in keys]
    commands += [[command, url] for command in ("run", "init", "verify", "gc")]
    for command in (*commands, ["report", store, "--to", f"{url}.html"], ["doctor", "--scratch", url]):
        answer = outcrop(*command)
        assert (answer.exit_code, "`outcrop copy`" in answer.stderr) == (2, True), command
    assert os.listdir(tmp_path) == ["recipe.yaml"]


def test_every_file_follows_the_umask(tmp_path, written):
    usual = os.umask(0o002)
    try:  # a spill that is a whole chunk is linked, and not copied
        chunk = spill(tmp_path, np.arange(1024), 1 << 20)
        assert RawArray.create(tmp_path / "array", (1024,), np.int64).link(0, chunk)
    finally:
        os.umask(usual)
    paths = [*written[0].glob("test.store/**/*"), *written[0].glob("square.*"), *tmp_path.rglob("*")]
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {(True, 0o775), (False, 0o664)}


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    """A file stands where each of numba's folders would be made, which stops root too."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "doubling.py").write_text(
        "from numba import int64\nfrom outcrop.stages.graph.jit.decorators import kernel\n"
        "@kernel(int64)\ndef double(x):\n    return 2 * x\nprint(double(21))"
    )
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "__pycache__" / "home"))
    done = subprocess.run([sys.executable, tmp_path / "doubling.py"], env=os.environ | blocked, capture_output=True)
    assert (done.stdout, b"NUMBA_CACHE_DIR" in done.stderr) == (b"42\n", True)


def test_a_library_gets_a_temporary_cache_only_where_it_needs_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name, moved in (("new", False), ("file", True)):
        monkeypatch.setenv("SOME_CACHE", usual := str(tmp_path / name / "cache"))
        provide_cache("SOME_CACHE", "~/.some")
        assert (os.environ["SOME_CACHE"] != usual) == moved == os.path.isdir(os.environ["SOME_CACHE"])


@pytest.mark.parametrize("room", [0, 30_000, 1 << 30], ids=["files", "offsets held", "all held"])
@pytest.mark.parametrize("kind", ["text", "numbers"])
def test_ids_are_written_alike_from_memory_and_from_files(tmp_path, room, kind):
    rng = np.random.default_rng(0)
    texts = [f"{row}" + "é" * (40_000 if row % 500 == 7 else row % 300) for row in range(3000)]
    ids = np.array(texts, np.dtypes.StringDType()) if kind == "text" else rng.integers(2**64, size=3000, dtype="u8")
    (stored := ColdArray(tmp_path / "ids")).save(ids)
    rows, ids = rng.integers(3000, size=(2000, 3)), ids.tolist()
    batch = pa.record_batch({"root": rows[:, 0], "level": rows[:, 1], "walk": list(rows)})
    for path in (tmp_path / "out.parquet", tmp_path / "out.csv"):
        write_table(iter([batch[:0], batch]), dict.fromkeys(("root", "walk"), Names(stored, tmp_path, room)), path)
    expected = [{"root": ids[row[0]], "level": row[1], "walk": [ids[each] for each in row]} for row in rows]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
    text = pd.read_csv(tmp_path / "out.csv")
    assert text.assign(walk=text.walk.map(json.loads)).to_dict("records") == expected


def test_zarr_alone_opens_every_array_but_the_codes():
    """The released store has every kind of array. The entry points through which Zarr finds our codec are hidden."""
    script = """
import importlib.metadata as metadata, pathlib, sys
metadata.entry_points = lambda **_: metadata.EntryPoints()
sys.modules["outcrop"] = None
import zarr
for path in pathlib.Path(sys.argv[1]).glob("results/*/*/zarr.json"):
    try:
        zarr.open_array(path.parent, mode="r")[...]
    except Exception:
        print(path.parent.parent.name.partition("-")[0], path.parent.name)
"""
    store = ROOT / "tests/released/format-1/store"
    assert subprocess.check_output([sys.executable, "-c", script, store], text=True) == "compress features\n"
    assert zarr.open_array(next(store.glob("results/compress-*/features")), mode="r")[...].dtype == np.float32


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_sync_that_fails_behind_the_writer_fails_the_table(tmp_path, monkeypatch, suffix):
    """The system reports such a failure once, so the sync at the end would succeed."""
    failures = [OSError(errno.EIO, "lost")]

    def failing_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(write_behind, "SYNC_BYTES", 1)
    monkeypatch.setattr(os, "fsync", failing_once)
    for batches in (1, 20):
        with pytest.raises(OSError, match="lost"):
            write_table(iter([pa.record_batch({"x": np.arange(20_000) / 7})] * batches), {}, tmp_path / f"t{suffix}")
        failures.append(OSError(errno.EIO, "lost"))
