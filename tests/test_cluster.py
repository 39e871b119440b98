"""Preprocessing on a real scheduler and two worker processes gives the bytes that it gives embedded."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import distributed
import numpy as np
import pytest
from graphs import awkward_graph, preprocessing, run_stages
from ingesting import edges_of, ingest
from warehouse import joined_tables, typed_tables

from outcrop.pipeline import InputError
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks import cluster
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.pipeline.tasks.worker_checks import Size


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    common = [
        "--scheduler-file",
        folder / "scheduler.json",
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker = ["worker", "--nthreads", "1", "--memory-limit", "1GiB", "--local-directory", folder]
    commands = [["scheduler", "--port", "0"], worker, worker]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *each, *common], start_new_session=True) for each in commands
    ]
    try:
        with distributed.Client(scheduler_file=folder / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def contents(reports):
    for report in reports.values():
        report["metrics"] |= {"steps_per_second": 0, "seconds_per_root": 0, "bytes_read": 0, "blocks": 0}
    return {name: (Result(Path(each["path"])).guard.files, each["metrics"]) for name, each in reports.items()}


def dying_once(call, flag):
    """Do the task's work, and then die before anyone hears of it."""

    def task(taken):
        result = call(taken)
        if not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return task


def twice(call):
    return lambda taken: [call(taken) for _ in range(2)][1]


def test_the_same_bytes_though_a_worker_is_killed(tmp_path, client, monkeypatch, capsys):
    stages = preprocessing(awkward_graph(tmp_path, nodes=5000, edges=600_000).ingest, parts=4)
    stages["drawn"] = {"use": "generate", "nodes": 3000, "edges": 9000}
    stages["small"] = {"use": "compress", "input": "drawn", "ratio": 12}
    stages["walks"] = {"use": "sample", "input": "tiles", "algorithm": "node2vec", "q": 2, "length": 5}
    stages["near"] = {"use": "sample", "input": "tiles", "algorithm": "neighbor", "fanout": [3, 2]}
    stages["trees"] = {"use": "bfs", "input": "tiles", "roots": 5}
    stages["joined"] = joined_tables(tmp_path, 300)
    stages["typed"] = typed_tables(tmp_path, 300)
    stages["few"] = {"use": "partition", "input": "drawn"}
    stages["tiled"] = {"use": "bcsr", "input": "few"}
    stages["cube"] = {"use": "multiply", "factors": ["tiled"] * 3, "normalize": "gcn"}
    expected, compute = contents(run_stages(tmp_path, stages, None, "embedded.store")), cluster.Cluster.compute

    def doomed(workers, label, jobs, *arguments):
        for name in [name for name, job in jobs.items() if job.label == "sorting edges"][:1]:
            jobs = jobs | {name: jobs[name]._replace(call=dying_once(jobs[name].call, tmp_path / "killed"))}
        return compute(workers, label, jobs, *arguments)

    def doubled(workers, label, jobs, *arguments):
        jobs = {name: job._replace(call=twice(job.call)) for name, job in jobs.items()}
        return compute(workers, label, jobs, *arguments)

    monkeypatch.setattr(cluster.Cluster, "compute", doomed)
    distributed.protocol.pickle.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    assert contents(run_stages(tmp_path, stages, {"cluster": client.scheduler.address})) == expected
    assert (tmp_path / "killed").exists()
    assert "on 2 worker(s)" in capsys.readouterr().err

    # Any task may be run again, so run every one twice.
    monkeypatch.setattr(cluster.Cluster, "compute", doubled)
    assert contents(run_stages(tmp_path, stages, {"cluster": client.scheduler.address}, "twice.store")) == expected


def test_workers_share_a_text_and_name_its_lines(tmp_path, client, monkeypatch, capsys):
    monkeypatch.setattr("outcrop.stages.graph.sort.external_sort.LEAST_PER_TASK", 100)
    rows = ["src,dst,remark", *['1,2,"a"'] * 30_000]
    rows[5000] = rows[20_000] = '1,2,"b\n3,4,c"'
    files, resources = {"features.npy": np.eye(5)}, {"cluster": client.scheduler.address}
    names, add = [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda journal, name, done: names.append(name) or add(journal, name, done))
    graph, _ = ingest(tmp_path, files | {"edges.csv": "\n".join(rows)}, resources)
    assert sum("sorting edges" in name for name in names) == 2
    assert edges_of(graph) == [(1, 2)] and "line(s) 5001, 20002\n" in capsys.readouterr().err
    rows[14_000], rows[16_000] = "1,7,a", "1"
    with pytest.raises(InputError, match="line 14002: unknown node '7'"):
        ingest(tmp_path, files | {"edges.csv": "\n".join(rows)}, resources)


@pytest.fixture
def tasks(tmp_path, client):
    workers = cluster.Cluster(client, ["outcrop.stages.generate"], Resources()).seeing([tmp_path, tmp_path], [], {})
    distributed.protocol.pickle.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return Tasks(workers, tmp_path, Progress("test"), Journal(tmp_path, tmp_path))


def test_the_scheduler_sees_the_names_and_the_edges(tasks, client):
    def listed(dask_scheduler):
        states = dask_scheduler.tasks.values()
        return {each.key[1]: (each.prefix.name, sorted(other.key[1] for other in each.dependencies)) for each in states}

    def look(parts, room):
        return distributed.get_client().run_on_scheduler(listed)

    with tasks.scope("level 3"):
        parts = tasks.add("sorting edges", [lambda room: 1, lambda room: 2])
        seen = tasks.run_one("merging edges", Delayed(look, parts))
    sorts = [f"level 3/sorting edges #{number} of 2" for number in range(2)]
    assert seen["level 3/merging edges #0 of 1"] == ("merging_edges", sorts)
    assert [seen[name] for name in sorts] == [("sorting_edges", [])] * 2


def test_a_result_that_dies_with_its_worker_is_not_made_again(tmp_path, tasks, client):
    """The second task runs where the first one's result is, and kills that worker."""

    def first(room):
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return uuid4().hex

    def second(value, room):
        return dying_once(lambda _: value, tmp_path / "killed")(None)

    made = tasks.add("making", [first])
    made, used = tasks.wait(made + tasks.add("using", [Delayed(second, *made)]))
    assert made == used and (tmp_path / "killed").exists()
    assert (tmp_path / "calls").read_text() == "x"
    client.wait_for_workers(2, timeout=120)


def test_an_active_client_is_used_and_its_workers_are_heard(tmp_path, client, capsys):
    with distributed.Client(client.scheduler.address):
        ingest(tmp_path, {"edges.csv": "src,dst\n1,2\n# note\n2,3\n"})
        with pytest.raises(InputError, match="line 3: an id is empty"):
            ingest(tmp_path, {"edges.csv": "src,dst\n1,2\n2,\n"})
    said = capsys.readouterr().err
    assert ("worker(s)" in said, "skipped the comment on line(s) 3" in said) == (True, True)


def test_workers_are_checked_first(tmp_path, client, monkeypatch):
    resources, files = {"cluster": client.scheduler.address}, {"edges.csv": "1,2\n"}
    (tmp_path / "here.csv").write_text("1,2\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"cannot see /proc/self/cwd/here\.csv"):
        ingest(tmp_path, {}, resources, edges="/proc/self/cwd/here.csv")
    monkeypatch.setattr(cluster, "code_version", lambda _: "0.0 (other)")
    with pytest.raises(InputError, match=r"has Outcrop .* Give it this Outcrop, 0\.0"):
        ingest(tmp_path, files, resources)


@pytest.fixture
def two_copies(tmp_path, client, monkeypatch):
    """Return a path that leads the client to `here`, and the workers to `there`."""
    for name in ("here", "there"):
        (tmp_path / name / "edges").mkdir(parents=True)
        for part in (1, 2):
            (tmp_path / name / f"edges/{part}.csv").write_text(f"src,dst\n{part},3\n")
    client.run(os.chdir, tmp_path / "there")
    monkeypatch.chdir(tmp_path / "here")
    return "/proc/self/cwd/edges"


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("file", "message"), [("2.csv", r"other contents at .*2\.csv"), ("3.csv", r"sees .*3\.csv")])
def test_a_worker_with_another_copy_is_refused(tmp_path, client, two_copies, monkeypatch, late, file, message):
    (tmp_path / "there/edges" / file).write_text("src,dst\n2,4\n")
    if late:  # the client's own checks then reach no worker
        monkeypatch.setattr(cluster.Cluster, "_inspect", lambda _: [Size(1, 600 << 20, 400 << 20)])
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, {}, {"cluster": client.scheduler.address}, edges=two_copies)
    assert not list(tmp_path.glob("test.store/results/*"))


def test_a_true_copy_will_do(tmp_path, client, two_copies):
    graph = {"use": "ingest", "edges": two_copies}
    there = run_stages(tmp_path, {"graph": graph}, {"cluster": client.scheduler.address})
    assert contents(there) == contents(run_stages(tmp_path, {"graph": graph}, None, "embedded.store"))


def test_a_late_worker_needs_this_outcrop_and_the_memory_of_the_first(tmp_path, client, monkeypatch):
    resources, stages = {"cluster": client.scheduler.address}, {"graph": {"use": "generate", "nodes": 9, "edges": 9}}
    monkeypatch.setattr(cluster.Cluster, "_inspect", lambda _: [Size(1, 8 << 30, 768 << 20)])
    with pytest.raises(InputError, match=r"joined with 0 ?B for each thread"):
        run_stages(tmp_path, stages, resources)
    monkeypatch.setattr(cluster, "code_version", lambda _: "0.0 (other)")
    with pytest.raises(InputError, match=r"has Outcrop .* Give it this Outcrop, 0\.0"):
        run_stages(tmp_path, stages, resources)


def test_a_task_that_a_worker_cannot_load_leaves_it_alive(client):
    class Newer:
        def __reduce__(self):
            return __import__, ("a_module_of_a_later_outcrop",)

    with pytest.raises(ModuleNotFoundError):
        client.submit(cluster._pickled(Newer())).result(60)


def test_an_unreachable_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as silent, pytest.raises(InputError, match="cannot reach a Dask scheduler"):
        silent.bind(("127.0.0.1", 0))
        ingest(tmp_path, {"edges.csv": "1,2\n"}, {"cluster": f"tcp://127.0.0.1:{silent.getsockname()[1]}"})
