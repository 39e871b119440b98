"""`to` and `open` with URLs."""

# ruff: noqa: F811
import json
import shutil

import pytest
from graphs import awkward_graph, preprocessing, run_stages, write_recipe
from object_server import outcrop, s3, s3_server  # noqa: F401

from outcrop.pipeline import InputError, OutcropError, open_store

WALKS = {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 3}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    stages = preprocessing(awkward_graph(folder, nodes=60, edges=200).ingest)
    for name in ("walks.csv", "walks.parquet"):
        run_stages(folder, stages | {"walks": WALKS | {"to": name}})
    return folder, stages


def walks(folder, built, store, **keys):
    tiles = {"use": "open", "store": store or built[0] / "test.store", "name": "tiles"}
    return run_stages(folder, {"tiles": tiles, "walks": WALKS | keys})["walks"]


def arrays(keys):
    return [key for key in keys if key.count("/") > 3]


@pytest.mark.parametrize("name", ["walks.csv", "walks.parquet"])
def test_to_uploads_once_and_replaces_only_its_own_kind(tmp_path, built, s3, name):
    url, expected = f"{s3.url}/out/{name}", (built[0] / name).read_bytes()
    s3.put(key := f"out/{name}", b"id,label\n1,a\n")
    with pytest.raises(InputError, match=f"{url} is not what sample writes"):
        walks(tmp_path, built, None, to=url)
    assert not s3.taken("PUT") and not (tmp_path / "test.store").exists()
    s3.put(key, expected)  # as another store's run left it
    walks(tmp_path, built, None, to=url, seed=1)
    assert s3.taken("PUT") == [key] and s3.get(key) != expected
    walks(tmp_path, built, None, to=url, seed=1)
    assert not s3.taken("PUT", "GET")
    s3.delete(key)
    for seed in (1, 0):
        walks(tmp_path, built, None, to=url, seed=seed)
    assert (s3.taken("PUT"), s3.listing(), s3.get(key)) == ([key] * 2, [key], expected)


def test_a_failed_upload_keeps_the_old_file_and_the_result(tmp_path, built, s3):
    s3.put("walks.csv", old := (built[0] / "walks.csv").read_bytes())
    s3.before = lambda method, key: "drop" if method == "PUT" else None
    with pytest.raises(OutcropError, match=f"cannot write {s3.url}/walks.csv"):
        walks(tmp_path, built, None, to=f"{s3.url}/walks.csv", seed=1)
    assert s3.get("walks.csv") == old
    s3.before = lambda method, key: None
    assert walks(tmp_path, built, None, to=f"{s3.url}/walks.csv", seed=1)["status"] == "reused"
    assert s3.get("walks.csv") != old


def test_to_is_checked_before_any_work_and_takes_a_sweeps_suffixes(tmp_path, built, s3):
    s3.put("edges/a.csv", b"src,dst\n1,2\n")
    stages = preprocessing({"edges": f"{s3.url}/edges"})
    for to, words in ((f"{s3.url}/edges/w.csv", "is an input of 'graph'"), (f"{s3.url}-not/w.csv", "no bucket")):
        answer = outcrop("run", write_recipe(tmp_path, stages | {"walks": WALKS | {"to": to}}))
        assert (answer.exit_code, words in answer.stderr, (tmp_path / "test.store").exists()) == (2, True, False)
    walks(tmp_path, built, None, to=f"{s3.url}/w.csv")
    assert outcrop("run", tmp_path / "recipe.yaml", "--sweep", "stages.walks.seed=0,1").exit_code == 0
    assert s3.listing() == ["edges/a.csv", "w.csv", "w.seed=0.csv", "w.seed=1.csv"]


def test_an_opened_result_is_cached_checked_and_mended(tmp_path, built, s3):
    url, store = s3.put_folder("s", built[0] / "test.store"), tmp_path / "test.store"
    recipe = write_recipe(tmp_path, {"tiles": {"use": "open", "store": url, "name": "tiles"}, "walks": WALKS})
    planned = json.loads(outcrop("plan", recipe, "--json").stdout)["stages"]
    assert planned["tiles"]["download_bytes"] > 0 and not arrays(s3.taken("GET")) and not store.exists()
    walks(tmp_path, built, url, to="walks.csv")
    assert (tmp_path / "walks.csv").read_bytes() == (built[0] / "walks.csv").read_bytes() and arrays(s3.taken("GET"))
    assert walks(tmp_path, built, url)["status"] == "reused" and not arrays(s3.taken("GET"))
    lost, wrong = (next(store.glob(f"cache/*/results/*/{array}/c/0")) for array in ("ids", "in_columns"))
    lost.unlink()
    wrong.write_bytes(bytes(wrong.stat().st_size))
    assert outcrop("verify", store).stderr.count("the next run downloads it again") == 2
    walks(tmp_path, built, url, seed=1)
    assert len(arrays(s3.taken("GET"))) == 2 and outcrop("verify", store).exit_code == 0
    assert open_store(store.rename(tmp_path / "moved"))["tiles"].to_scipy().nnz > 200


def test_a_result_that_is_remade_remotely_is_noticed_and_gc_frees_the_old_one(tmp_path, built):
    url, far = f"memory://{tmp_path.name}/store", shutil.copytree(built[0] / "test.store", tmp_path / "far")
    statuses = []
    for options in ({}, {}, {"force": ["tiles"]}, {"overrides": {"stages.tiles.bands": 2}}):
        run_stages(tmp_path, built[1], {}, far, **options)
        assert outcrop("copy", far, url, "tiles").exit_code == 0
        statuses.append(walks(tmp_path, built, url)["status"])
    assert statuses == ["ran", "reused", "ran", "ran"]
    removed = json.loads(outcrop("gc", tmp_path / "test.store", "--unused", "--json").stdout)["removed"]
    assert sorted(path.rpartition("/")[2].partition("-")[0] for path in removed) == ["bcsr", "sample"]
    assert walks(tmp_path, built, url, seed=1)["status"] == "ran"


def test_open_store_takes_a_url(tmp_path, built, s3, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    remote, local = open_store(s3.put_folder("s", built[0] / "test.store")), open_store(built[0] / "test.store")
    assert list(remote) == list(local) and "other" not in remote and not arrays(s3.taken("GET"))
    assert (remote["graph"].to_scipy() != local["graph"].to_scipy()).nnz == 0
    assert [path.name[:6] for path in tmp_path.glob("outcrop/cache/*/results/*")] == ["ingest"]
