"""A user's loop under torchrun. Most tests fork its processes, and give them the variables that it would."""

import os
import sys
import traceback
from functools import partial
from threading import Thread

import psutil
import pytest
import torch
import torch.nn.functional as F
from graphs import pyg_logits
from looping import CLASSES, FEATURES, check_loop
from torch import distributed
from torch.distributed.run import main as torchrun
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.nn.models import GCN
from typed_graphs import TARGET, on_dicts, typed_graph
from typed_models import Hetero

import outcrop
from outcrop import InputError, OutcropError
from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.memory.resources import Resources
from outcrop.stages.loop.torchrun import Place, own_resources

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def forked(*calls):
    """Make each call in a process of its own, and check that all succeed."""

    def fork(call):
        if pid := os.fork():
            return psutil.Process(pid)
        try:
            call()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)

    processes = []  # a new thread forks, since one that has used OpenMP would wait in the child for its pool
    (thread := Thread(target=processes.extend, args=[map(fork, calls)])).start()
    thread.join()
    _, alive = psutil.wait_procs(processes, 180)
    for process in [each for parent in alive for each in (*parent.children(True), parent)]:
        process.kill()
    assert len(processes) == len(calls) and not alive and not any(each.returncode for each in processes)


def as_torchrun(folder, script, size=2, nodes=1):
    """Return `script(rank)` of each process. Each has a seed of its own, as in a script that sets none."""

    def run(rank, local=size // nodes):
        names = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
        names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
        os.environ.update({name: str(value) for name, value in names.items()})
        distributed.rendezvous = lambda url: iter([[distributed.FileStore(str(folder / "meeting"), -1)]])
        torch.manual_seed(rank)
        torch.save(script(rank), folder / f"{rank}.pt")

    forked(*(partial(run, rank) for rank in range(size)))
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = SAGEConv(-1, 8), torch.nn.BatchNorm1d(8), GCNConv(8, 6)

    def forward(self, x, edge_index):
        return self.second(F.dropout(self.norm(self.first(x, edge_index)).relu(), 0.3, self.training), edge_index)


def each_row(out, labels):
    return F.cross_entropy(out, labels, reduction="none")


def every_kind_of_call(graph, rank=0):
    """The model is built before the session, and the head and `weight` inside it."""
    model, losses = Net(), []
    with outcrop.Session(graph, device="cpu", threads=1) as session:
        net, head, weight = session.bind(model), torch.nn.Linear(6, CLASSES), torch.randn(3, 6, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters(), weight], 0.1)

        def nodes():
            some = torch.randperm(150)[:40]
            return F.cross_entropy(head(F.dropout(net(some), 0.5)), session.labels(some))

        def pairs():
            columns = zip(session.pairs(), session.negatives(), strict=True)
            return F.softplus(net.scores(*columns, weight=weight).diff(dim=0)).mean()

        for find in (nodes, lambda: net.mean_loss(each_row, "train"), lambda: pairs() + pairs()):
            optimizer.zero_grad()
            (loss := find()).backward()
            optimizer.step()
            losses.append(loss.item())
        sockets = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        shared = session._planned.session.ranks.size, bool(session._planned.session.meters()["bytes_exchanged"])
    return (losses, model.state_dict(), head.state_dict(), weight.detach()), shared, sockets


def test_an_unseeded_script_computes_what_rank_0s_would_alone(tmp_path, hubs, starved):
    torch.manual_seed(0)
    expected, *_ = every_kind_of_call(hubs[0])
    for found, shared, sockets in as_torchrun(tmp_path, partial(every_kind_of_call, hubs[0]), 3):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert (shared, sockets) == ((3, True), {"127.0.0.1"})


def test_ranks_that_differ_get_one_error_and_can_go_on(tmp_path, hubs):
    def script(rank):
        model, head = GCN(FEATURES, 4, 1, CLASSES), torch.nn.Linear(CLASSES, CLASSES)
        with pytest.raises(InputError, match="asks for 3 processes, and torchrun started 2"):
            outcrop.Session(hubs[0], trainers=3)
        with pytest.raises(InputError, match=r"rank 0 came to `net\(nodes\)`, and rank 1 to the end of the session"):  # noqa: SIM117
            with outcrop.Session(hubs[0], device="cpu", buffers="16MiB", threads=2) as session:
                assert (session._planned._resources.buffers, session._planned._resources.threads) == (8 * MIB, 1)
                with pytest.raises(InputError, match="differ in the model of `bind`"):
                    session.bind(GCN(FEATURES, 4, 1, 2 + rank))
                net = session.bind(model)
                for call, message in [
                    (lambda: net([rank]), "differ in the nodes of `net"),
                    (lambda: net.scores(0, [rank]), "differ in the pairs of `scores`"),
                    (lambda: net.mean_loss(lambda *given: each_row(*given) * (1 + rank), "train"), "functions that"),
                    (lambda: head(net("train")).square().mean().backward(), "losses that differ"),
                    (lambda: [net("train"), net("train")][rank].sum().backward(), "differ in the origin of `backward`"),
                ]:
                    with pytest.raises(InputError, match=message):
                        call()
                with pytest.raises(OutcropError, match=["division by zero", "lost touch"][rank]):  # past the probe
                    net.mean_loss(lambda *given: each_row(*given) + 0 / (rank or len(given[0]) <= 23), None)
                model.reset_parameters()
                with torch.no_grad():
                    model.convs[0].bias += rank
                torch.testing.assert_close(net("train"), pyg_logits(model, hubs[1])[hubs[1].train_mask])
                if not rank:
                    net("test")
        if rank:
            with outcrop.Session(hubs[0], trainers=1, device="cpu") as session:
                assert len(session.bind(model)()) == 150
        return model.state_dict()

    torch.testing.assert_close(*as_torchrun(tmp_path, script))


def test_node_types_on_two_nodes(tmp_path):
    data = typed_graph()
    graph = outcrop.from_pyg(data, tmp_path / "store", parts=2)

    def script(rank):
        model = Hetero(data.metadata(), {}, TARGET, int(data[TARGET].y.max()) + 1, aggrs=["sum"])
        check_loop(model, graph, data, 1, forward=on_dicts)

    as_torchrun(tmp_path, script, nodes=2)


def test_each_rank_takes_the_gpu_of_its_local_rank(tmp_path, hubs, simulated):
    def script(rank):
        model = GCN(FEATURES, 4, 2, CLASSES)
        with outcrop.Session(hubs[0], device="cuda") as session:
            found = session.bind(model)()
            torch.testing.assert_close(found, pyg_logits(model, hubs[1]), rtol=1e-4, atol=1e-5)
            return session._planned.session.device.name, bool(simulated.seen["collectives"])

    simulated.cards = simulated.mixing = 2
    assert as_torchrun(tmp_path, script) == [("cuda:0", True), ("cuda:1", True)]
    own = own_resources(Resources(memory=8 * GIB), Place(3, 4, 1, 2))
    assert (own.device, own.memory) == ("cuda:1", 8 * GIB)


def test_trainers_without_torchrun_says_how_to_start(hubs):
    with pytest.raises(InputError, match="with `torchrun --nproc-per-node 2 "):
        outcrop.Session(hubs[0], trainers=2)


SCRIPT = """
import os
import outcrop
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

torch.manual_seed(os.getpid())
edges, x = torch.arange(400).view(2, -1) ** 2 % 191, torch.arange(600.0).view(200, 3).sin()
graph = outcrop.from_pyg(Data(x, edges), "store", parts=2)
for initialised in (False, True):
    if initialised:
        torch.distributed.init_process_group("gloo")
    with outcrop.Session(graph, device="cpu") as session:
        ours = session.bind(model := GCNConv(3, 2))()
        found = torch.autograd.grad(ours.square().sum(), model.lin.weight)
        assert session._planned.session.ranks.size == 2
    wanted = torch.autograd.grad(model(x, edges).square().sum(), model.lin.weight)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
torch.distributed.barrier()
torch.save(model.state_dict(), os.environ["RANK"])
"""


def test_torchrun_itself(tmp_path, monkeypatch):
    """It forks its processes here, since starting interpreters would take most of the time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "script.py").write_text(SCRIPT)
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--log-dir={tmp_path}"]
    forked(partial(torchrun, [*meeting, "--nproc-per-node=2", "--start-method=fork", "--run-path", "script.py"]))
    torch.testing.assert_close(torch.load("0"), torch.load("1"))
