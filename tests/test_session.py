"""A session by itself, with no stage around it, on programs with ops of the test's own."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from graphs import awkward_graph, preprocessing, run_stages

from outcrop.pipeline import open_store
from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store.store import Store
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.planner.estimate import estimate_session
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.program.op import Aggregate, Memory, Op
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add, Output
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session


@dataclass(frozen=True)
class Tanh(Op):
    temporaries: int = 0

    def memory(self, width):
        return Memory(temporaries=self.temporaries)

    def run(self, block):
        torch.tanh(block[self.inputs[0]], out=block[self.output])


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    run_stages(folder, preprocessing(awkward_graph(folder, nodes=3000, edges=9000).ingest))
    return Store.existing(folder / "test.store").named("tiles")


def there_and_back(facts, split=None, temporaries=0):
    """Aᵀ · tanh(A · X), where the second product is the first one's backward."""
    program, width = Program("test", split), facts.features
    staged = program.add(Add((feature_source(facts).stored(program),), "staged"), ALL, width)
    forward = Aggregate((staged,), "sums", "sum", layer="1", weighted=True)
    bent = program.add(Tanh((program.add(forward, ALL, width),), "bent", temporaries), ALL, width)
    back = program.add(replace(forward, inputs=(bent,), output="back", transposed=True), ALL, width)
    program.results = (program.add(Output((back,), "out"), 0, width),)
    return Workload([[program]])


def session_on(tiles, folder, buffers):
    budget = Budget(resources := Resources(buffers=buffers, threads=2, device="cpu"), 0)
    return Session(tiles, resources, budget, folder, print), budget


@pytest.mark.parametrize("split", [None, "val"])
@pytest.mark.parametrize("buffers", [MIB, 64 * MIB])
def test_a_program_gives_scipys_numbers_within_what_was_estimated(tmp_path, tiles, split, buffers):
    facts, blocks = GraphFacts(**tiles.facts), []
    session, budget = session_on(tiles, tmp_path, buffers)
    with session:
        session.prepare(workload := there_and_back(facts, split), NodeInputs(labelled=False))
        session.run("test", Run({}), {"out": lambda rows: blocks.append(rows.copy())})
        rows = np.concatenate(list(session.result_rows("test")))
    graph = open_store(tiles.store)["tiles"]
    matrix, wanted = graph.to_scipy().T, graph.to_pyg().val_mask.numpy() | (split is None)
    assert sorted(rows) == np.flatnonzero(wanted).tolist()
    expected = matrix.T @ np.tanh(matrix @ graph.features.compute().astype(np.float64))
    np.testing.assert_allclose(np.concatenate(blocks), expected[rows], rtol=1e-4, atol=1e-4)
    estimate = estimate_session(workload, facts, buffers, Resources(buffers=buffers, threads=2, device="cpu"))
    assert budget.held == 0 and 0.9 * estimate.buffers <= budget.peak <= min(buffers, 1.02 * estimate.buffers)


def test_what_an_op_declares_is_planned_for_and_held(tmp_path, tiles):
    facts, resources = GraphFacts(**tiles.facts), Resources(buffers=64 * MIB, device="cpu")
    small, large = (there_and_back(facts, temporaries=values) for values in (0, MIB))
    least = [estimate_session(each, facts, 64 * MIB, resources).least_buffers for each in (small, large)]
    assert 32 * MIB <= least[1] - least[0] < 33 * MIB, "the smallest block has 8 rows"
    session, budget = session_on(tiles, tmp_path, least[1])
    with session:
        session.prepare(large, NodeInputs(labelled=False))
    assert budget.peak >= 8 * 4 * MIB
    with session_on(tiles, tmp_path, least[1] - 64 * KIB)[0] as session, pytest.raises(BudgetError, match="buffers"):
        session.prepare(large, NodeInputs(labelled=False))


@pytest.mark.parametrize(
    ("form", "stored_width", "rows_width"), [({}, 40, 40), ({"fullest": [3, 5]}, 0, 0), ({"span": 2}, 3, 40)]
)
def test_each_form_of_features_is_declared_as_it_is_stored(form, stored_width, rows_width):
    source, program = feature_source(replace(GraphFacts(2, 1, features=40), **form)), Program("test", None)
    assert (program.width(source.stored(program)), program.width(source.rows(program, ALL))) == (
        stored_width,
        rows_width,
    )
