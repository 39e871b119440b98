"""Sessions that share one program, as threads joined by gloo: who owns what, and what they send."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from graphs import awkward_graph, preprocessing, run_stages
from hypothesis import given, settings
from hypothesis import strategies as st
from test_session import there_and_back
from torch.distributed import HashStore

from outcrop.pipeline import open_store
from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.ranks.gloo import Group
from outcrop.pipeline.ranks.group import Ranks
from outcrop.pipeline.store.store import Store
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels import hardware
from outcrop.stages.runtime.planner import block_sizes
from outcrop.stages.runtime.planner.estimate import estimate_session
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.ranks.halo_rows import HaloSender
from outcrop.stages.runtime.ranks.results import Relay
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.scan.ownership import share_out
from outcrop.stages.runtime.session import Session


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    run_stages(folder, preprocessing(awkward_graph(folder, nodes=2000, edges=4000, features=40).ingest, 4, 2))
    return Store.existing(folder / "test.store").named("tiles")


def together(tiles, folder, buffers, work):
    """Return work(session) of a rank for each of `buffers`."""
    store = HashStore()

    def rank(number):
        budget = Budget(resources := Resources(buffers=buffers[number], threads=1 + number % 2, device="cpu"), 0)
        (scratch := folder / str(number)).mkdir(exist_ok=True)
        group = Group(store, number, len(buffers), "127.0.0.1", timedelta(seconds=60))
        with closing(group), Session(tiles, resources, budget, scratch, len, group) as session:
            found = work(session)
        assert not budget.held and budget.peak <= min(buffers) and not list(scratch.iterdir())
        return found

    with ThreadPoolExecutor(len(buffers)) as pool:
        return list(pool.map(rank, range(len(buffers))))


def check_products(tiles, folder, buffers, split, everywhere):
    def work(session):
        session.prepare(there_and_back(GraphFacts(**tiles.facts), split), NodeInputs(labelled=False))
        blocks = []
        list(session.start("test", Run({}), {"out": lambda rows: blocks.append(rows.copy())}, everywhere))
        return blocks, np.concatenate(list(session.result_rows("test")))

    graph = open_store(tiles.store)["tiles"]
    matrix = graph.to_scipy().T
    expected = matrix.T @ np.tanh(matrix @ graph.features.compute().astype(np.float64))
    for number, (blocks, rows) in enumerate(together(tiles, folder, buffers, work)):
        assert bool(blocks) == (everywhere or not number)
        if blocks:
            np.testing.assert_allclose(np.concatenate(blocks), expected[rows], rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize(("ranks", "split", "everywhere"), [(2, None, True), (3, "val", False), (5, None, False)])
def test_ranks_with_unlike_budgets_give_scipys_numbers(tmp_path, tiles, ranks, split, everywhere):
    check_products(tiles, tmp_path, [(2 + 30 * (number % 2)) * MIB for number in range(ranks)], split, everywhere)


def test_halos_go_through_slabs_and_bands(tmp_path, tiles, starved):
    check_products(tiles, tmp_path, [8 * MIB] * 3, "val", True)
    assert (False, True, True) in starved[0]


@pytest.mark.parametrize("spills", [False, True])
def test_a_round_takes_several_turns_of_small_halos(tmp_path, tiles, request, monkeypatch, spills):
    def roomy(*given):
        return 4 * exchange_bytes(*given)

    def noted(sender):
        turns.append(sender._turns)
        finish(sender)

    if spills:
        request.getfixturevalue("starved")[1]["arena"] = 2 * MIB
    turns, finish, exchange_bytes = [], HaloSender.finish, block_sizes._exchange_bytes
    monkeypatch.setattr(hardware, "CPU", replace(hardware.CPU, most_rows=32, parallel_rows=8))
    monkeypatch.setattr(block_sizes, "_exchange_bytes", roomy)
    monkeypatch.setattr(HaloSender, "finish", noted)
    check_products(tiles, tmp_path, [32 * MIB] * 3, "val", False)
    assert len(turns) == 6 and min(turns) > 1


def test_rows_that_wait_are_written_in_pieces_as_large_as_their_batches(tmp_path, monkeypatch):
    """The first batch is a single row."""
    ranks, got, flush, writes = Ranks(), [], Spool._flush, []
    ranks.size = 2
    monkeypatch.setattr(Spool, "_flush", lambda spool: writes.append(flush(spool)))
    relay, rows = Relay(ranks, tmp_path, got.append, True), np.random.default_rng(0).random((9001, 40), np.float32)
    for batch in np.split(rows, [1, 3001, 6001]):
        relay.add(batch)
    relay.deliver()
    np.testing.assert_array_equal(np.concatenate(got), rows)
    assert len(writes) <= len(got) == 4 and not list(tmp_path.iterdir())


def test_the_least_buffers_that_a_plan_names_are_enough(tmp_path, tiles):
    facts, resources = GraphFacts(**tiles.facts), Resources(buffers=64 * MIB, threads=1, device="cpu")
    least = estimate_session(there_and_back(facts), facts, 64 * MIB, resources, ranks=3).least_buffers
    check_products(tiles, tmp_path, [least] * 3, None, False)


def test_each_row_of_a_halo_is_sent_once(tmp_path, tiles):
    def work(session):
        session.prepare(there_and_back(GraphFacts(**tiles.facts)), NodeInputs(labelled=False))
        graph, before = session._executor.graph, session.meters()["bytes_exchanged"]
        session.run("test", Run({}), {"out": len})
        own = graph.nodes[0].ingest_rows[slice(*graph.nodes[0].starts[[graph.own[0].start, graph.own[0].stop]])]
        return own, session.meters()["bytes_exchanged"] - before

    owned, sent = zip(*together(tiles, tmp_path, [64 * MIB] * 3, work), strict=True)
    assert sorted(np.concatenate(owned)) == list(range(2000))
    matrix = open_store(tiles.store)["tiles"].to_scipy()
    halos = sum(len(np.setdiff1d(each.tocsr()[own].indices, own)) for each in (matrix, matrix.T) for own in owned)
    needed = 4 * 40 * (halos + 2000 - len(owned[0]))  # and the results go to the leader
    assert needed <= sum(sent) <= 1.01 * needed


def test_ranks_that_were_given_other_programs_are_refused(tmp_path, tiles):
    def work(session):
        workload = there_and_back(GraphFacts(**tiles.facts), [None, "val"][session.ranks.rank])
        with pytest.raises(InputError, match="ranks 0 and 1 differ in their graph, their model or the nodes"):
            session.prepare(workload, NodeInputs(labelled=False))

    together(tiles, tmp_path, [8 * MIB] * 2, work)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=3).filter(any), st.integers(1, 9), st.integers(0, 99))
def test_ranks_get_even_work_and_each_block_has_a_turn(blocks, ranks, seed):
    rng = np.random.default_rng(seed)
    work = [rng.pareto(1.5, count) * 1000 * rng.integers(2, size=count) for count in blocks]
    owners = share_out(work, [np.sort(rng.random(count)) for count in blocks], ranks)
    shares = [
        sum(each[own.blocks(rank)].sum() for each, own in zip(work, owners, strict=True)) for rank in range(ranks)
    ]
    assert max(shares) <= sum(shares) / ranks + np.concatenate(work).max() + sum(blocks)
    for own, count in zip(owners, blocks, strict=True):
        listed = [[block for block in own.block_at[:, rank] if block >= 0] for rank in range(ranks)]
        assert listed == [list(own.blocks(rank)) for rank in range(ranks)]
        assert [block for each in listed for block in each] == list(range(count))
