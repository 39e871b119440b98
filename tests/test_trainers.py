"""Starting, watching and ending the ranks of a stage."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import distributed
import psutil
import pytest
from graphs import awkward_graph, run_stages, whole_pipeline, write_recipe

from outcrop import InputError, OutcropError, open_store
from outcrop.pipeline.base.errors import BudgetError, ClusterError, WorkerError
from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.launch import hosting, process, rank, supervisor, watch
from outcrop.pipeline.launch.messages import Look, Status
from outcrop.pipeline.memory import devices, shares, system
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.shares import Seat, local_shares, share_out
from outcrop.pipeline.tasks import cluster, worker_checks
from outcrop.stages.train.checkpoints import Checkpoints

STAGE = """
import os, signal, sys, time
from pathlib import Path

import psutil
from outcrop import InputError, Outcome, Stage
from outcrop.pipeline.base.signals import uninterrupted

HERE = Path(__file__).parent


class Probe(Stage):
    ranked = {ranked}

    def run(self, context):
        ranks, metrics = context.ranks, dict()
        (HERE / f"pid-{{ranks.rank}}").write_text(str(os.getpid()))
        (context.tasks.scratch / "spill").touch()
        ranks.gather(0)
{does}
        context.say("worked")
        (context.folder / "by").write_text(str(ranks.rank))
        return Outcome(metrics=metrics | dict(pids=ranks.gather(os.getpid())))
"""
SAVING = """
try:
    with uninterrupted():
        time.sleep(0.1)
        (HERE / "begun").touch()
        while True:
            ranks.stop_if_asked()
            time.sleep(0.01)
except KeyboardInterrupt:
    with uninterrupted():
        time.sleep(0.6 * ranks.leads)
        (HERE / f"saved-{ranks.rank}").touch()
    raise
"""
LISTENING = """
found = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
metrics["listening"] = sum(ranks.gather(found), [])
"""
PROGRAM = """
import pathlib, outcrop, scaling
print("main", flush=True)
pathlib.Path("scaling.py").write_text("def scale(x): return 0")
pathlib.Path("calling.py").write_text('''
from outcrop import Outcome, Stage
from outcrop.pipeline.stage.given_code import find_given

class Call(Stage):
    ranked = True
    loss: str

    def run(self, context):
        return Outcome(metrics={"all": context.ranks.gather(find_given(self.loss)(3))})
''')

class Loss:
    def __call__(self, x):
        return scaling.scale(x)

stages = {"it": {"use": "calling:Call", "loss": Loss()}}
print(outcrop.run({"resources": {"trainers": 2}, "stages": stages})["it"]["metrics"]["all"])
"""
STAGES = {"it": {"use": "probing:Probe"}}


def write_stage(folder, does="", ranked=True):
    body = "\n".join(" " * 8 + line for line in does.splitlines())
    (folder / "probing.py").write_text(STAGE.format(does=body, ranked=ranked))


def probe(folder, does="", ranked=True, **resources):
    write_stage(folder, does, ranked)
    return run_stages(folder, STAGES, {"trainers": 3} | resources)["it"]


def pids(folder):
    return [int(path.read_text()) for path in sorted(folder.glob("pid-*"))]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def check_nothing_is_left(folder):
    assert pids(folder)
    assert not any(map(is_alive, pids(folder)))
    assert not [*folder.glob("test.store/unfinished/*"), *folder.glob("test.store/scratch/*"), *folder.glob("spill/*")]


def once_begun(folder, action):
    threading.Thread(target=lambda: (until((folder / "begun").exists), action()), daemon=True).start()


@pytest.fixture
def hasty(together, monkeypatch):
    for module, name, seconds in (
        (watch, "STOPPED_SECONDS", 0.5),
        (watch, "STUCK_SECONDS", 1.5),
        (process, "LOOK_SECONDS", 0.2),
        (rank, "REPORT_SECONDS", 0.05),
        (supervisor, "GRACE_SECONDS", 0.4),
    ):
        monkeypatch.setattr(module, name, seconds)


def test_ranks_share_the_machine_and_only_the_leader_stores_and_speaks(tmp_path, together, capsys):
    does = """
metrics["shares"] = ranks.gather([context.resources.thread_count(), context.buffers, context.resources.memory])
print("by all"), print("by all"), print("by", ranks.rank, file=sys.stderr, end="\\n" * ranks.leads)
with context.budget.hold(1 << 20), context.progress.track("counting", 1) as advance:
    advance("at last")
"""
    report = probe(tmp_path, does + LISTENING, threads=7, buffers="6MiB", memory="12GiB", scratch="spill")
    (out, err), metrics = capsys.readouterr(), report["metrics"]
    assert len({*metrics["pids"], os.getpid()}) == 4
    assert {(threads, buffers) for threads, buffers, _ in metrics["shares"]} == {(2, 2 * MIB)}
    assert 12 * GIB - sum(memory for *_, memory in metrics["shares"]) == pytest.approx(system.resident(), abs=64 * MIB)
    assert report["peak_buffer_bytes"] == 3 * MIB
    assert report["peak_memory_bytes"] > system.resident() + 3 * 100 * MIB
    assert set(metrics["listening"]) == {"127.0.0.1"}
    assert out == "by all\nby all\n"
    assert re.search(r"it: starting 3 ranks, each with \S+GiB and 2 thread", err)
    assert [err.count(each) for each in ("it: worked", "it: counting 1/1 at last", "by 0", "by 1", "by 2")] == [1] * 5
    assert open_store(tmp_path / "test.store")["it"].file("by").read_text() == "0"
    check_nothing_is_left(tmp_path)
    assert run_stages(tmp_path, STAGES)["it"]["status"] == "reused"


def test_other_stages_ignore_trainers(tmp_path):
    assert probe(tmp_path, ranked=False)["metrics"]["pids"] == [os.getpid()]


@pytest.mark.parametrize("key", ["memory", "buffers"])
def test_a_refusal_names_the_value_for_the_recipe(tmp_path, together, key):
    does, resources = "context.budget.require(3 << 30)", {"memory": "64GiB"} | {key: "8GiB"}
    with pytest.raises(BudgetError, match=f"`resources.{key}`, and has 8GiB") as refusal:
        probe(tmp_path, does, **resources)
    least = int(re.search(r"(\d+)MiB", str(refusal.value))[1])
    assert 9 << 10 <= least < (9 << 10) + 6 * system.resident() // MIB + 1024
    assert probe(tmp_path, does, **resources | {key: f"{least}MiB"})["status"] == "ran"


def test_ranks_take_gpus_in_turn(monkeypatch):
    gpus = [devices.Gpu(index, "Any", 8 * GIB, 13, f"uuid {index}") for index in range(2)]
    for module in (devices, shares):
        monkeypatch.setattr(module, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(devices, "_obstacle", lambda index: None)

    def taken(found):
        return [(str(devices.choose_device(each).gpu), each.gpu_sharers) for each in found]

    def here(**keys):
        return taken(local_shares(Resources(**{"trainers": 3, "memory": "16GiB"} | keys), GIB))

    assert here() == here(device="cuda") == [("cuda:0", 2), ("cuda:1", 1), ("cuda:0", 2)]
    assert here(device="cuda:1") == [("cuda:1", 3)] * 3
    assert here(memory="8GiB") == here(device="cpu") == [("None", 1)] * 3
    own = [[devices.Gpu(0, "Any", 8 * GIB, 13, name)] for name in "ab"]  # as CUDA_VISIBLE_DEVICES shows them
    seats = [Seat("x", gpus), Seat("x", gpus), Seat("y", gpus), Seat("z", own[0]), Seat("z", own[1])]
    assert taken(share_out(Resources(), seats)) == [(f"cuda:{index}", 1) for index in (0, 1, 0, 0, 0)]
    assert taken(share_out(Resources(), [Seat("x", gpus), Seat("y", [])])) == [("None", 1)] * 2


@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "has been suspended"),
        ("time.sleep(1000)", r"is stuck: it has done nothing .* at \S+probing.py, line 21, in run"),
        ("while True: pass", "is stuck: it has gone round a loop"),
    ],
)
def test_a_lost_or_stuck_rank_ends_the_run_with_one_message(tmp_path, hasty, capfd, does, message):
    with pytest.raises(ClusterError, match=rf"^stage it: rank 1 \(process \d+\) {message}.* the same command again"):
        probe(tmp_path, f"if ranks.rank == 1:\n    {does}")
    starting, *said = capfd.readouterr().err.splitlines()[1:]
    assert starting.startswith("it: starting 3 ranks") and said in ([], ["it: worked"])
    check_nothing_is_left(tmp_path)


def test_a_leader_that_works_for_long_is_not_stuck(tmp_path, hasty):
    does = """
end = time.monotonic() + 2.5 * ranks.leads
while (now := time.monotonic()) < end:
    pass
"""
    assert probe(tmp_path, does, trainers=2)["status"] == "ran"


@pytest.mark.parametrize(
    ("status", "look", "blamed"),
    [
        (Status(), Look(False, True, False, 0), None),
        (Status(), Look(False, False, True, 0), None),  # a slow disk
        (Status(locked_out=True), Look(False, False, False, 0), None),
        (Status(), Look(False, False, False, 0), [0]),
        (Status(), None, [0]),
        (Status(waiting=True, line="nets.py"), Look(False, False, False, 0), [0]),
        (Status(waiting=True), Look(False, True, False, 0), [0, 1]),
    ],
)
def test_an_hour_of_work_is_told_from_a_minute_of_none(status, look, blamed):
    watching = watch.Watch(2)
    watching.hear(0, status)
    watching.hear(1, Status(waiting=True))
    watching.tick(10_000)  # the supervisor itself was suspended
    assert not watching.verdict()
    for _ in range(45 if blamed else 3600):
        watching.tick(1)
        watching.hear(1, Look(False, True, False, 0))
        if look:
            watching.hear(0, look)
    assert (watching.verdict() and list(watching.verdict()[0])) == blamed


def test_ranks_that_spin_for_their_gpus_do_not_hide_one_that_sleeps():
    watching = watch.Watch(2, on_gpus=True)
    watching.hear(1, Status(line="nets.py"))
    for _ in range(45):
        watching.tick(1)
        for each in range(2):
            watching.hear(each, Look(False, not each, False, 0))
    assert watching.verdict()[0] == [1]


def test_the_first_true_cause_is_raised_once(tmp_path, hasty):
    with pytest.raises(InputError, match=r"^stage it: wrong\.$"):
        probe(tmp_path, "raise InputError('wrong.')")
    with pytest.raises(ZeroDivisionError) as raised:  # though the others lose it first
        probe(tmp_path, "if ranks.rank == 2:\n    ranks.close(), time.sleep(0.3), 1 / 0")
    assert re.search(r"in rank 2 .*probing.py\", line 21", str(raised.value.__cause__), re.DOTALL)
    check_nothing_is_left(tmp_path)


@pytest.mark.parametrize("who", ["command", "rank"])
def test_a_signal_stops_all_ranks_together_and_lets_them_save(tmp_path, hasty, who):
    once_begun(tmp_path, lambda: os.kill(*((pids(tmp_path)[2], 15) if who == "rank" else (os.getpid(), 2))))
    with pytest.raises(KeyboardInterrupt):
        probe(tmp_path, SAVING)
    assert len(list(tmp_path.glob("saved-*"))) == 3
    check_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("block", "signals"), [("if True", 1), ("with uninterrupted()", 2), ("with uninterrupted()", 1)]
)
def test_ranks_that_do_not_stop_are_ended(tmp_path, hasty, monkeypatch, block, signals):
    if block == "if True" or signals == 2:
        monkeypatch.setattr(watch, "STUCK_SECONDS", 1000)
    once_begun(tmp_path, lambda: [(time.sleep(0.4), os.kill(os.getpid(), 2)) for _ in range(signals)])
    with pytest.raises(KeyboardInterrupt):
        probe(tmp_path, f"{block}:\n    (HERE / 'begun').touch(), time.sleep(1000)", trainers=2)
    check_nothing_is_left(tmp_path)


def test_new_interpreters_listen_on_loopback_and_die_with_the_command(tmp_path, together):
    write_stage(tmp_path, "(HERE / 'begun').write_text(os.environ['NCCL_SOCKET_IFNAME']), time.sleep(1000)")
    recipe = write_recipe(tmp_path, STAGES, {"trainers": 2})
    with subprocess.Popen([sys.executable, "-m", "outcrop.pipeline", "run", recipe]) as command:
        try:
            until(lambda: (tmp_path / "begun").exists() and (tmp_path / "begun").read_text())
            processes = [psutil.Process(pid) for pid in (command.pid, *pids(tmp_path))]
            sockets = [each for one in processes for each in one.net_connections("all") if each.status == "LISTEN"]
            assert "libtorch" not in Path(f"/proc/{command.pid}/maps").read_text()
            processes[1].suspend()
        finally:
            command.kill()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert (tmp_path / "begun").read_text() == "=lo"
    until(lambda: not any(map(is_alive, pids(tmp_path))), 5)
    assert probe(tmp_path, trainers=2)["status"] == "ran"
    check_nothing_is_left(tmp_path)


def test_a_programs_class_and_loss_reach_new_interpreters_as_it_has_them(tmp_path):
    """Its `__main__` does not run again, and a module that was edited since it was imported is not read again."""
    (tmp_path / "scaling.py").write_text("def scale(x):\n    return 2 * x\n")
    (tmp_path / "program.py").write_text(PROGRAM)
    said = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert said.stdout == "main\n[6, 6]\n", said.stderr


def test_a_killed_training_goes_on_to_the_undisturbed_result(tmp_path, hasty, monkeypatch):
    files, model = awkward_graph(tmp_path), {"name": "gcn", "dropout": 0.5, "norm": "batch"}
    stages, save = whole_pipeline(files.ingest, model, parts=4, epochs=4), Checkpoints.save
    expected = run_stages(tmp_path, stages, {}, "alone.store", stages=["model"])["model"]["metrics"]["loss"]

    def dying(checkpoints, state):
        if state.epoch == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        save(checkpoints, state)

    monkeypatch.setattr(watch, "STUCK_SECONDS", 30)
    monkeypatch.setattr(Checkpoints, "save", dying)
    with pytest.raises(ClusterError, match="was killed by SIGKILL"):
        run_stages(tmp_path, stages, {"trainers": 3, "checkpoint_seconds": 0})
    metrics = run_stages(tmp_path, stages, {"trainers": 2}, stages=["model"])["model"]["metrics"]
    assert metrics["resumed_from"] in (2, 3)  # the leader may have saved while another died
    assert metrics["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def workers(hasty, monkeypatch):
    """Two workers in this process, whose ranks are forked."""
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 1.0)
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, processes=False, memory_limit="16GiB", **options
    ) as found:
        yield found


def test_a_cluster_has_one_rank_on_each_worker(tmp_path, workers, monkeypatch):
    does = "metrics['shares'] = ranks.gather([context.resources.threads, context.resources.memory])"
    with distributed.Client(workers):
        metrics = probe(tmp_path, does + LISTENING, trainers=2)["metrics"]
    assert set(metrics["listening"]) == {"127.0.0.1"}
    assert all(threads == 2 and 10 * GIB < memory < 15 * GIB for threads, memory in metrics["shares"])
    check_nothing_is_left(tmp_path)
    there = {"trainers": 2, "cluster": workers.scheduler_address}
    with pytest.raises(
        BudgetError, match=r"a rank needs 2\d.*GiB, and its worker leaves it 1\d.*Give the workers more"
    ):
        probe(tmp_path, "context.budget.require(20 << 30)", **there)
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 0)
    with pytest.raises(OutcropError, match=r"`resources.trainers` is 3, .* has 2 worker\(s\)"):
        probe(tmp_path, **there | {"trainers": 3})
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 10)
    monkeypatch.setattr(worker_checks, "code_version", lambda package: "0.0")
    with pytest.raises(WorkerError, match=r"has Outcrop 0\.0"):
        probe(tmp_path, **there)


def test_a_clusters_ranks_stop_together_and_leave_the_workers_sound(tmp_path, workers):
    there = {"trainers": 2, "cluster": workers.scheduler_address}
    with pytest.raises(ClusterError, match=r"rank 1 \(on the worker tcp://127.0.0.1:\d+\) was killed by SIGKILL"):
        probe(tmp_path, "ranks.leads or os.kill(os.getpid(), 9)", **there)
    check_nothing_is_left(tmp_path)
    once_begun(tmp_path, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        probe(tmp_path, SAVING, **there)
    assert len(list(tmp_path.glob("saved-*"))) == 2
    check_nothing_is_left(tmp_path)
    until(lambda: not hosting._guests, 5)
