"""Inputs at URLs give the graph that the same files give on a disk, and are downloaded only when a stage has to run."""

# ruff: noqa: F811
import json
import shutil
import socket
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
import zarr
from graphs import ROOT, awkward_graph, pyg_model, run_stages, whole_pipeline, write_recipe
from object_server import KEY, SECRET, cut_off, outcrop, s3, s3_server, serving  # noqa: F401

from outcrop.pipeline import InputError, Source, open_store
from outcrop.pipeline.base.sources import matches
from outcrop.pipeline.base.urls import parse_url, redacted
from outcrop.pipeline.remote import files, previews, transfers
from outcrop.pipeline.store.result import Result

EDGES = b"src,dst\n1,2\n2,3\n3,1\n"
MORE_EDGES = b"src,dst\n1,2\n2,3\n3,4\n"  # of the same size
MANY_EDGES = b"src,dst\n" + b"".join(b"%d,%d\n" % (at, at * 7 % 5000) for at in range(5000))


def ingest(folder, **keys):
    return run_stages(folder, {"graph": {"use": "ingest", **keys}})["graph"]


def contents(report):
    return Result(Path(report["path"])).guard.files


def on_disk(folder, edges):
    (folder := folder / "local").mkdir(exist_ok=True)
    (folder / "edges.csv").write_bytes(edges)
    return contents(ingest(folder, edges="edges.csv"))


def downloads(folder):
    return [path for path in folder.glob("test.store/scratch/**/*") if path.is_file() and path.name[0] != "."]


def failure(folder, edges, *options):
    answer = outcrop("run", write_recipe(folder, {"graph": {"use": "ingest", "edges": edges}}), "--json", *options)
    assert answer.stderr.count("error:") == 1
    return answer.exit_code, json.loads(answer.stdout)["error"]


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (files, transfers):
        monkeypatch.setattr(module, "BLOCK", 4096)
    monkeypatch.setattr(transfers, "LARGE", 16384)


def test_a_whole_pipeline_reads_from_s3_and_then_downloads_nothing(tmp_path, s3):
    (data := tmp_path / "data").mkdir()
    graph = awkward_graph(data, nodes=60, edges=200)
    torch.save(pyg_model({"name": "gcn"}, graph.data).state_dict(), data / "first.pt")
    (data / "some.csv").write_text("id\nn3\nn5\n")
    stages = whole_pipeline(graph.ingest, epochs=1, init=data / "first.pt")
    stages["scores"]["nodes"] = data / "some.csv"
    remote = json.loads(json.dumps(stages, default=str).replace(str(data), s3.put_folder("in", data)))
    expected, found = run_stages(data, stages), run_stages(tmp_path, remote)
    assert all(contents(found[name]) == contents(expected[name]) for name in ("graph", "tiles", "scores"))
    assert s3.taken("GET") == s3.listing() and not downloads(tmp_path)
    s3.put("in/edges.csv", s3.get("in/edges.csv"))
    assert {each["status"] for each in run_stages(tmp_path, remote).values()} == {"reused"}
    assert not s3.taken("GET")


@pytest.mark.parametrize("path", ["edges", "edges/", "edges/*/part-*.parquet", "e*/**/*.parquet"])
def test_a_paged_listing_of_hive_folders_gives_the_local_graph(tmp_path, s3, path):
    data, s3.page = tmp_path / "data", 2
    for dst, part in np.ndindex(3, 2):
        (folder := data / f"edges/dst={dst}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"src": [dst + part + 1, 9]}), folder / f"part-{part * 8 + 2}.parquet")
    for name in ("_SUCCESS", "dst=0/.part-2.parquet.crc", "_temporary/0/part-3.parquet"):
        (data / "edges" / name).parent.mkdir(parents=True, exist_ok=True)
        (data / "edges" / name).write_text("no data")
    url = s3.put_folder("in", data)
    s3.put("in/edges/dst=1/", b"")
    found = ingest(tmp_path, edges=f"{url}/{path}", duplicates="keep")
    assert contents(found) == contents(ingest(data, edges=path, duplicates="keep")) and found["metrics"]["edges"] == 12
    assert len(s3.taken("GET")) == 6


def test_a_glob_takes_from_a_listing_what_it_takes_from_a_disk(tmp_path):
    names = ["a.csv", "b.txt", "_c.csv", "x/a.csv", "x/.a.csv", "x/y/b.csv", "x/_y/b.csv", "z.csv/d", "_t/a.csv"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for pattern in ("", "*", "*.csv", "**", "**/*.csv", "*/*", "?/**/b.*", "[ax]*", "**/y", "**/**/a.csv"):
        found = {str(path.relative_to(tmp_path)) for path in Source(path=tmp_path / pattern).files()}
        assert {name for name in names if matches(name.split("/"), Path(pattern).parts)} == found, pattern


def test_zarr_arrays_and_split_files_give_the_local_graph(tmp_path, s3):
    (data := tmp_path / "data").mkdir()
    (data / "edges.csv").write_bytes(EDGES.replace(b"3", b"0"))
    (data / "train.csv").write_text("id\n0\n1\n")
    zarr.create_array(data / "x.zarr", data=np.arange(6.0).reshape(3, 2), chunks=(2, 1), zarr_format=2)
    group = zarr.create_group(data / "all.zarr")
    for name in ("y", "unused"):
        group.create_array(name, data=np.array([1, 2, 1]))

    def keys(root):
        labels, split = {"path": f"{root}/all.zarr", "array": "y"}, {"train": f"{root}/train.csv"}
        return {"edges": f"{root}/edges.csv", "features": f"{root}/x.zarr", "labels": labels, "split": split}

    found = ingest(tmp_path, **keys(s3.put_folder("in", data)))
    assert contents(found) == contents(ingest(data, **keys(data)))
    assert not any("unused" in key for key in s3.taken("GET"))


@pytest.mark.parametrize("path", ["", "/metadata.yaml"])
def test_a_data_set_is_read_from_s3_but_no_file_outside_it(tmp_path, s3, path):
    (data := tmp_path / "data/set").mkdir(parents=True)
    np.save(data / "edges.npy", np.array([[0, 1, 2], [1, 2, 0]]))
    metadata = "graph: {nodes: [{num: 3}], edges: [{format: numpy, path: %s}]}"
    (data / "metadata.yaml").write_text(metadata % "edges.npy")
    url = s3.put_folder("set", data) + path
    s3.put("set/preprocessed/graph.pt", b"large")
    assert contents(ingest(tmp_path, dataset=url)) == contents(ingest(data.parent, dataset="set"))
    assert s3.taken("GET") == ["set/edges.npy", "set/metadata.yaml"]
    s3.put("set/metadata.yaml", (metadata % (data / "edges.npy")).encode())
    with pytest.raises(InputError, match=r"edges\.npy, which is no part of it"):
        ingest(tmp_path, dataset=url)


def test_plan_reads_only_headers_and_projects_as_for_local_files(tmp_path, s3, monkeypatch):
    (data := tmp_path / "data").mkdir()
    rng, nodes = np.random.default_rng(0), 20_000
    edges = pa.table(dict(zip(("src", "dst"), rng.integers(nodes, size=(2, 100_000)), strict=True)))
    pq.write_table(edges, data / "edges.parquet", row_group_size=2000)
    sp.save_npz(data / "x.npz", sp.random_array((nodes, 500), density=0.01, rng=rng).tocsr(), compressed=False)
    np.save(data / "y.npy", rng.integers(3, size=nodes))
    monkeypatch.setattr(previews, "END_BYTES", 8192)  # less than the Parquet footer

    def plan(root):
        keys = {"edges": f"{root}/edges.parquet", "features": f"{root}/x.npz", "labels": f"{root}/y.npy"}
        answer = outcrop("plan", write_recipe(tmp_path, {"graph": {"use": "ingest", **keys}}), "--json")
        return json.loads(answer.stdout)["stages"]["graph"]

    found, expected, size = plan(s3.put_folder("in", data)), plan(data), sum(map(len, map(s3.get, s3.listing())))
    assert [found[key] for key in ("schedule", "store_bytes")] == [expected[key] for key in ("schedule", "store_bytes")]
    assert found["download_bytes"] == size > 20 * s3.sent and not (tmp_path / "test.store").exists()


def test_plan_reads_first_rows_where_headers_are_not_enough(tmp_path, s3, monkeypatch):
    for name, value in {"END_BYTES": 4096, "SAMPLE_BYTES": 8192, "SAMPLE_ROWS": 10_000}.items():
        monkeypatch.setattr(previews, name, value)
    ids = np.arange(100_000)
    nodes = pa.table({"id": ids, "label": ids % 3, "x": np.random.default_rng(0).random(len(ids))})
    pq.write_table(nodes, tmp_path / "nodes.parquet", row_group_size=10_000)
    s3.put("nodes.parquet", (tmp_path / "nodes.parquet").read_bytes())
    (tmp_path / "edges.csv").write_bytes(EDGES)
    stages = {"graph": {"use": "ingest", "edges": "edges.csv", "nodes": {"path": f"{s3.url}/nodes.parquet"}}}
    answer = outcrop("plan", recipe := write_recipe(tmp_path, stages))
    assert "of 100,000 nodes" in answer.stdout and 5 * s3.sent < len(s3.get("nodes.parquet"))
    answer = outcrop("plan", recipe, "--set", "stages.graph.nodes.label=lable")
    assert (answer.exit_code, f"{s3.url}/nodes.parquet has no column" in answer.stderr) == (2, True)


def test_a_changed_object_is_a_new_key(tmp_path, s3):
    s3.put("edges/a.csv", EDGES)
    first = ingest(tmp_path, edges=f"{s3.url}/edges")
    s3.put("edges/a.csv", MORE_EDGES)
    second = ingest(tmp_path, edges=f"{s3.url}/edges")
    s3.put("edges/b.csv", b"src,dst\n4,5\n")
    third = ingest(tmp_path, edges=f"{s3.url}/edges")
    assert [each["metrics"]["nodes"] for each in (first, second, third)] == [3, 4, 5]


@pytest.mark.parametrize("at", ["before", "during", "deleted", "another"])
def test_an_object_that_changes_during_the_download_gives_no_result(tmp_path, s3, small_blocks, at):
    s3.put("edges/a.csv", MANY_EDGES)
    changed = MANY_EDGES.replace(b"7", b"8")

    def change(method, key):
        if key == "edges/a.csv" and (at != "during" or s3.sent > 8000):
            s3.delete(key) if at == "deleted" else s3.put("edges/b.csv" if at == "another" else key, changed)

    s3.before = change
    with pytest.raises(InputError, match=f"{s3.url}/edges.* changed during the run. Run again"):
        ingest(tmp_path, edges=f"{s3.url}/edges")
    assert not list(tmp_path.glob("test.store/results/*")) and not downloads(tmp_path)


def test_dropped_connections_are_tried_again(tmp_path, s3, small_blocks):
    s3.put("edges/a.csv", MANY_EDGES)
    s3.put("edges/_SUCCESS", b"")
    s3.page, drops = 1, {"LIST": ["", "", "drop"], "GET": ["", "drop", "drop", "drop"]}
    s3.before = lambda method, key: drops[method].pop(0) if drops.get(method) else None
    assert contents(ingest(tmp_path, edges=f"{s3.url}/edges")) == on_disk(tmp_path, MANY_EDGES)
    assert drops == {"LIST": [], "GET": []}


def test_a_download_that_keeps_failing_is_one_error_and_then_goes_on(tmp_path, s3, small_blocks, monkeypatch):
    monkeypatch.setattr(files, "TRIES", 1)
    s3.put("edges.csv", MANY_EDGES)
    s3.before = lambda method, key: "drop" if method == "GET" and s3.sent > 30_000 else None
    status, message = failure(tmp_path, f"{s3.url}/edges.csv")
    assert (status, message.startswith(f"stage graph: cannot read {s3.url}/edges.csv")) == (1, True)
    assert "kept" in outcrop("gc", tmp_path / "test.store").stderr
    kept, s3.sent, s3.before = downloads(tmp_path)[0].stat().st_size, 0, lambda method, key: None
    assert contents(ingest(tmp_path, edges=f"{s3.url}/edges.csv")) == on_disk(tmp_path, MANY_EDGES)
    assert s3.sent == len(MANY_EDGES) - kept < len(MANY_EDGES)


def test_a_bad_row_is_placed_by_its_url_and_a_mended_recipe_downloads_nothing(tmp_path, s3):
    s3.put("edges/part-0.csv", b"src,dst,w\n1,2,0.5\n2,3,heavy\n")
    with pytest.raises(InputError, match=f"{s3.url}/edges/part-0.csv, line 3"):
        ingest(tmp_path, edges={"path": f"{s3.url}/edges", "weight": "w"})
    assert s3.taken("GET") and downloads(tmp_path)
    assert ingest(tmp_path, edges=f"{s3.url}/edges")["metrics"]["edges"] == 2
    assert not s3.taken("GET") and not downloads(tmp_path)


def test_a_download_that_cannot_fit_is_refused_before_it_starts(tmp_path, s3, monkeypatch):
    s3.put("edges.csv", MANY_EDGES)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    status, message = failure(tmp_path, f"{s3.url}/edges.csv")
    assert (status, "of disk is needed for the remote inputs" in message, s3.sent) == (2, True, 0)


def test_a_name_in_a_listing_cannot_leave_the_folder(tmp_path, s3):
    s3.put("x.zarr/zarr.json", b"{}")
    s3.put("x.zarr/../../../../escaped", b"1")
    status, message = failure(tmp_path, f"{s3.url}/x.zarr")
    assert (status, "no plain path below it" in message, s3.sent) == (2, True, 0)


def closed_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("url", "settings", "status", "words"),
    [
        ("{}/edges.csv", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 2, "no usable credentials"),
        ("{}/edges.csv", {"AWS_ACCESS_KEY_ID": "AKIAWRONG"}, 2, "access was refused"),
        ("{}/edges.csv", {"AWS_ENDPOINT_URL": "http://127.0.0.1:{}"}, 1, "Check the connection"),
        ("{}/other.csv", {}, 2, "other.csv does not exist"),
        ("{}/*.parquet", {}, 2, "has no files"),
        ("{}-not/edges.csv", {}, 2, "there is no bucket"),
        (f"s3://{KEY}:{SECRET}@bucket/edges.csv", {}, 2, "takes no credentials"),
        ("nosuch://bucket/edges.csv", {}, 2, "Protocol not known"),
    ],
)
def test_what_cannot_be_reached_is_one_clear_error(tmp_path, s3, monkeypatch, url, settings, status, words):
    s3.put("edges.csv", EDGES)
    for name, value in settings.items():
        monkeypatch.setenv(name, value.format(closed_port())) if value else monkeypatch.delenv(name)
    found, message = failure(tmp_path, url.format(s3.url))
    assert (found, words in message, url.rpartition("/")[2] in message) == (status, True, True), message
    assert SECRET not in message and KEY not in message and not (tmp_path / "test.store").exists()


@pytest.mark.parametrize(("protocol", "library", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_library_is_named_by_its_extra(tmp_path, s3, monkeypatch, protocol, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")  # so that no file system is at hand
    status, message = failure(tmp_path, f"{protocol}://bucket/edges.csv")
    assert (status, message.endswith(f"Run `pip install 'outcrop[{extra}]'`.")) == (2, True)


def test_a_file_system_without_versions_never_gives_a_stale_result(tmp_path):
    url, statuses = f"memory://{tmp_path.name}/edges.csv", []
    for edges in (EDGES, EDGES, MORE_EDGES):
        fsspec.filesystem("memory").pipe(url, edges)
        statuses.append((report := ingest(tmp_path, edges=url))["status"])
    assert statuses == ["ran", "reused", "ran"] and contents(report) == on_disk(tmp_path, MORE_EDGES)


def test_the_files_of_types_may_be_remote(tmp_path):
    def typed(edges, nodes):
        links = {"to": {"src_type": "a", "dst_type": "b", "edges": edges}}
        return ingest(tmp_path, node_types={"a": {}, "b": {"nodes": [nodes]}}, edge_types=links)

    for name, content in (("edges.csv", EDGES), ("nodes.csv", b"id\n3\n2\n1\n")):
        (tmp_path / name).write_bytes(content)
        fsspec.filesystem("memory").pipe(f"{tmp_path.name}/{name}", content)
    remote = typed(f"memory://{tmp_path.name}/edges.csv", f"memory://{tmp_path.name}/nodes.csv")
    assert contents(remote) == contents(typed("edges.csv", "nodes.csv"))


def test_chained_and_file_urls(tmp_path, s3):
    for edges in (EDGES, MORE_EDGES):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("graph/edges.csv", edges)
        s3.put("a.zip", (tmp_path / "a.zip").read_bytes())
        s3.put("edges.csv", edges)
        expected, local = on_disk(tmp_path, edges), (tmp_path / "local/edges.csv").as_uri()
        for url in (
            f"zip://graph/edges.csv::{s3.url}/a.zip",
            "zip://*::a.zip",
            f"filecache::{s3.url}/edges.csv",
            local,
        ):
            assert contents(ingest(tmp_path, edges=url)) == expected, url


def web_server(folder, requests, etag, environ, start_response):
    """It wants a password or a signature, and without ETags it serves no ranges."""
    from werkzeug.wrappers import Request, Response

    request = Request(environ)
    path, allowed = folder / request.path.lstrip("/"), request.authorization and request.authorization.password
    requests.append(request.method)
    if "hunter2hunter2" not in (allowed, request.args.get("signature")):
        response = Response(status=403)
    elif path.is_dir():
        links = "".join(f'<a href="{name}">' for name in ("../", "?sort=1", *(each.name for each in path.iterdir())))
        response = Response(links, mimetype="text/html")
    elif (response := Response(path.read_bytes() if path.exists() else b"", 200 if path.exists() else 404)) and etag:
        response.add_etag()
        response.make_conditional(request, True, response.content_length)
    return response(environ, start_response)


@pytest.mark.parametrize("etag", [True, False])
def test_a_web_server_may_drop_connections_whether_or_not_it_serves_ranges(tmp_path, s3, etag):
    (tmp_path / "edges.csv").write_bytes(MANY_EDGES)
    requests = []

    def dropping(environ, start_response):
        body = b"".join(web_server(tmp_path, requests, etag, environ, start_response))
        return cut_off(body, environ) if body and requests.count("GET") == 1 else [body]

    with serving(dropping) as host:
        found = ingest(tmp_path, edges=f"http://{host}/edges.csv?signature=hunter2hunter2")
    assert contents(found) == on_disk(tmp_path, MANY_EDGES) and requests.count("GET") > 2


@pytest.mark.parametrize("etag", [True, False])
def test_credentials_in_a_url_reach_no_key_file_or_message(tmp_path, s3, etag):
    (served := tmp_path / "served/parts").mkdir(parents=True)
    (served / "edges.csv").write_bytes(EDGES)
    (work := tmp_path / "work").mkdir()
    with serving(partial(web_server, served.parent, requests := [], etag)) as host:
        login, signed = f"http://me:hunter2hunter2@{host}/parts/", f"http://{host}/parts/edges.csv?signature=hunter2"
        recipe = write_recipe(work, {"graph": {"use": "ingest", "edges": f"{login}edges.csv"}})
        run = partial(outcrop, "run", recipe, "--json", "--set")
        answers = [outcrop("run", recipe, "--json"), run(f"stages.graph.edges={login}")]
        requests.clear()
        answers.append(outcrop("run", recipe))
        assert "reused" in answers[-1].stderr and ("GET" in requests) != etag
        answers.append(outcrop("run", recipe, "--json", "--sweep", f"stages.graph.edges='{signed}hunter2'"))
        assert [each.exit_code for each in answers] == [0] * 4
        assert open_store(work / "test.store")["graph"].to_scipy().nnz == 3
        for value, words in ((signed, "access was refused"), (f"{login}no.csv", "not exist"), (f"['{login}']", "path")):
            answers.append(run(f"stages.graph.edges={value}"))
            assert (answers[-1].exit_code, words in answers[-1].stderr) == (2, True), answers[-1].stderr
    answers.append(outcrop("run", recipe))
    assert (answers[-1].exit_code, "Check the connection" in answers[-1].stderr) == (1, True)
    assert not any("hunter2" in each.stdout + each.stderr for each in answers)
    assert not any(b"hunter2" in path.read_bytes() for path in work.glob("test.store/**/*") if path.is_file())


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://AKIATESTINGTESTING00:12/a+b@bucket/x", "s3://bucket/x"),
        ("https://me:p@ss@host:8080/a@b.csv?X-Amz-Signature=1&b=2", "https://host:8080/a@b.csv"),
        ("zip://e.csv::sftp://me:pass@host/a.zip", "zip://e.csv::sftp://host/a.zip"),
        ("s3://bucket/me@work/part-?.csv", "s3://bucket/me@work/part-?.csv"),
    ],
)
def test_a_url_prints_without_its_credentials(url, shown):
    parsed = parse_url(url, ROOT)
    assert (str(parsed), parsed.text, redacted(f"got ['{url}'].")) == (shown, url, f"got ['{shown}'].")


def test_a_stage_of_your_own_gets_local_files_also_in_a_list(tmp_path, s3):
    (tmp_path / "reading.py").write_text(
        "from outcrop.pipeline import Outcome, Source, Stage\n"
        "class Read(Stage):\n"
        "    notes: list[Source]\n"
        "    def run(self, context):\n"
        "        return Outcome(metrics={'read': [path.read_text() for each in self.notes for path in each.files()]})"
    )
    (tmp_path / "here.txt").write_text("here")
    for name in ("10", "2"):
        s3.put(f"notes/part-{name}", name.encode())
    stages = {"read": {"use": "reading:Read", "notes": ["here.txt", f"{s3.url}/notes", f"{s3.url}/notes"]}}
    assert run_stages(tmp_path, stages)["read"]["metrics"]["read"] == ["here", "2", "10", "2", "10"]
    assert len(s3.taken("GET")) == 2


def test_a_run_with_local_paths_does_not_import_fsspec(tmp_path):
    on_disk(tmp_path, EDGES)
    script = "import sys, outcrop.pipeline.cli, outcrop; outcrop.run(sys.argv[1]); sys.exit('fsspec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "local/recipe.yaml"]).returncode == 0
