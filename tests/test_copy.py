"""`outcrop copy` between stores on disks and on S3: whole or not at all, resumed, checked, and losing nothing."""

# ruff: noqa: F811
import json
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from graphs import awkward_graph, preprocessing, run_stages
from object_server import SECRET, outcrop, s3, s3_server  # noqa: F401

from outcrop.pipeline import open_store
from outcrop.pipeline.store.result import Result, manifest_checksum


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    run_stages(folder, stages := preprocessing(awkward_graph(folder, nodes=60, edges=200).ingest))
    return folder / "test.store", stages


@pytest.fixture
def store(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "test.store")


def copied(*arguments):
    answer = outcrop("copy", *arguments, "--json")
    assert answer.exit_code == 0, answer.stderr
    return json.loads(answer.stdout)


def refusal(*arguments):
    answer = outcrop("copy", *arguments, "--json")
    return answer.exit_code, json.loads(answer.stdout)["error"]


def results(store):
    return {str(path.relative_to(store)): path.read_bytes() for path in store.glob("results/**/*") if path.is_file()}


def chunk_of(store):
    return str(next(store.glob("results/ingest-*/features/c/0/0")).relative_to(store))


def test_results_pass_through_every_kind_of_copy_and_are_reused(tmp_path, built, store, s3):
    s3.page, other = 20, f"memory://{tmp_path.name}/store"
    hops = [store, f"{s3.url}/a", other, tmp_path / "b", (tmp_path / "c").as_uri()]
    answers = [copied(source, target) for source, target in pairwise(hops)]
    assert answers == [answers[0]] * 4 and [*answers[0]["names"]] == ["graph", "parts", "tiles"]
    assert results(tmp_path / "c") == results(store) and outcrop("verify", tmp_path / "c").exit_code == 0
    assert {each["status"] for each in run_stages(tmp_path, built[1], {}, "c").values()} == {"reused"}
    s3.taken()
    assert [copied(*pair)["files"] for pair in (hops[:2], hops[2:4])] == [0, 0] and not s3.taken("PUT", "DELETE")
    assert not any(SECRET.encode() in s3.get(key) for key in s3.listing())
    listed = json.loads(outcrop("info", hops[1], "--json").stdout)["results"]
    assert [each["names"] for each in listed] == [["graph"], ["parts"], ["tiles"]]


def test_a_name_brings_what_it_needs_also_from_other_stores(tmp_path, store):
    stages = {"far": {"use": "open", "store": store, "name": "graph"}, "two": {"use": "partition", "input": "far"}}
    stages["two"]["parts"] = 2
    run_stages(tmp_path, stages, {}, "linked")
    expected = open_store(store)["graph"].to_scipy()
    assert copied(tmp_path / "linked", tmp_path / "alone", "two")["results"] == 2
    shutil.rmtree(store)
    assert list(open_store(tmp_path / "alone")) == ["two"] and outcrop("verify", tmp_path / "alone").exit_code == 0
    assert (open_store(tmp_path / "alone")["two"].to_scipy() != expected).nnz == 0
    status, message = refusal(tmp_path / "alone", tmp_path / "more", "too")
    assert (status, "Did you mean 'two'" in message, (tmp_path / "more").exists()) == (2, True, False)


@pytest.mark.parametrize("upwards", [True, False], ids=["upload", "download"])
def test_a_killed_copy_shows_no_name_and_goes_on(tmp_path, store, s3, upwards):
    url, method, seen, served = f"{s3.url}/s", "PUT" if upwards else "GET", [], set()
    hop = (store, url) if upwards else (url, tmp_path / "target")
    if not upwards:
        s3.put_folder("s", store)
    process = subprocess.Popen([sys.executable, "-m", "outcrop.pipeline", "copy", *hop])

    def kill(asked, key):
        seen.extend([key] * (asked == method and "/bcsr-" in key and key.count("/") > 3))
        if len(seen) == 9 and not served:  # a request that comes after this may have been cut off
            served.update(key for key in s3.taken(method) if key.count("/") > 3)
            process.kill()

    s3.before = kill
    assert process.wait() == -9
    s3.before = lambda method, key: None
    assert not open_store(hop[1]) and len(json.loads(outcrop("info", hop[1], "--json").stdout)["results"]) == 2
    copied(*hop)
    unwritten = 0 if upwards else 4  # so many downloads are under way at a time
    assert len(served) > 20 and len(served & set(s3.taken(method))) <= unwritten
    if upwards:
        copied(url, tmp_path / "target")
    assert results(tmp_path / "target") == results(store) and not list(tmp_path.glob("target/unfinished/*"))


def test_an_upload_that_is_cut_off_is_tried_again(tmp_path, store, s3):
    drops = ["drop"]
    s3.before = lambda method, key: drops.pop() if drops and key.endswith(chunk_of(store)) else None
    copied(store, s3.url, "graph")
    assert not drops and s3.get(chunk_of(store)) == (store / chunk_of(store)).read_bytes()


def test_damage_is_never_copied_and_a_copy_mends_it(tmp_path, store, s3):
    copied(store, s3.url, "graph")
    s3.put(chunk := chunk_of(store), wrong := bytes(len(s3.get(chunk))))
    status, message = refusal(s3.url, target := tmp_path / "target")
    assert (status, f"{s3.url}/{chunk} is missing or damaged" in message, results(target)) == (1, True, {})
    assert copied(store, s3.url, "graph")["files"] == 1
    copied(s3.url, target)
    (target / chunk).write_bytes(wrong)
    for elsewhere in (tmp_path / "other", f"memory://{tmp_path.name}"):
        assert refusal(target, elsewhere)[1].startswith(f"{target / chunk} is missing or damaged")
    assert copied(store, target, "graph")["files"] == 1 and outcrop("verify", target).exit_code == 0


@pytest.mark.parametrize("remote", [False, True])
def test_a_target_keeps_what_it_had(tmp_path, built, store, remote):
    target = f"memory://{tmp_path.name}/target" if remote else tmp_path / "target"
    run_stages(tmp_path, {"small": {"use": "generate", "nodes": 50, "edges": 200}}, {}, "other")
    copied(tmp_path / "other", target)
    copied(store, target)
    run_stages(tmp_path, built[1], stages=["graph"], force=["graph"])
    status, message = refusal(store, target, "graph")
    assert (status, "another edition of 'graph', on which its 'parts' was built" in message) == (2, True)
    assert "out of date" in refusal(store, target, "tiles")[1]
    assert copied(store, tmp_path / "new")["outdated"] == ["parts", "tiles"]
    run_stages(tmp_path, built[1])
    copied(store, target)
    assert [*copied(target, tmp_path / "back")["names"]] == ["small", "graph", "parts", "tiles"]
    assert results(tmp_path / "back") == results(store) | results(tmp_path / "other")


def test_what_is_no_store_is_refused_and_left_alone(tmp_path, store, s3):
    s3.put("mine/notes.txt", b"notes")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("notes")
    for place in (f"{s3.url}/mine", f"{s3.url}/mine/notes.txt", tmp_path / "mine"):
        for pair in ((store, place), (place, tmp_path / "new")):
            status, message = refusal(*pair)
            assert (status, "is not an Outcrop store" in message) == (2, True), message
    assert "there is no bucket" in refusal(store, f"{s3.url}-not/store")[1]
    assert s3.listing() == ["mine/notes.txt"] and not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["../../../../escaped", "/escaped"])
def test_a_manifest_cannot_name_a_file_outside_its_result(tmp_path, store, s3, name):
    folder = Path(next(store.glob("results/ingest-*")))
    group = json.loads((folder / "zarr.json").read_text())
    manifest = group["attributes"]["outcrop"]
    manifest["files"][name.replace("/", f"{tmp_path}/", name[0] == "/")] = Result(folder).guard.files["ids/zarr.json"]
    manifest["checksum"] = manifest_checksum(manifest)
    (folder / "zarr.json").write_text(json.dumps(group))
    status, message = refusal(s3.put_folder("s", store), tmp_path / "target")
    assert (status, "no plain path below it" in message, (tmp_path / "target").exists()) == (2, True, False)
    s3.put("s/names.json", b'{"graph": "../../escaped"}')
    assert "which is no key" in refusal(f"{s3.url}/s", tmp_path / "target")[1]
