"""Run `multiply` with features last. No product of graphs is formed."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.features import dense_features
from outcrop.stages.graph.permutation import inverse, permute_rows
from outcrop.stages.multiply import Multiply
from outcrop.stages.multiply.alignment import align
from outcrop.stages.multiply.chain import Chain
from outcrop.stages.multiply.hops import BYTES_PER_NODE, SPOOL_BYTES, hop_programs, propagated_facts
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session


@dataclass(frozen=True)
class _Order:
    """The result's row at each position of a factor."""

    positions: ColdArray
    rows: DiskArray | None

    def load(self) -> np.ndarray:
        return self.positions.load() if self.rows is None else self.rows.read()[self.positions.load()]


def _origins(source: _Order | None, target: _Order | None) -> np.ndarray:
    """None stands for the result's own order."""
    if source is None:
        assert target
        return target.load()
    places = inverse(source.load())
    return places if target is None else places[target.load()]


def propagate(stage: Multiply, context: Context) -> Outcome:
    chain = Chain(stage, {key: each.facts for key, each in context.inputs.items()})
    tasks = context.tasks
    draft = context.draft
    base, facts, work = context.inputs[chain.base], propagated_facts(chain), hop_programs(chain)
    draft.refer_without(base, "order", "tiles", "ordered_features", *["features"] * bool(work))

    def reorder(rows: DiskArray, source: _Order | None, target: _Order | None, out: RawArray) -> RawArray:
        permute_rows(tasks, "features", rows, partial(_origins, source, target), out, facts.nodes * BYTES_PER_NODE)
        if source:
            rows.delete()
        return out

    def build() -> Facts:
        orders = []
        for number, (key, _) in enumerate(work):
            with tasks.scope(f"graph {number}"):
                orders.append(_Order(context.inputs[key].cold("order"), align(chain, key, context)))
        rows, held = dense_features(base), None
        for number, ((key, program), order) in enumerate(zip(work, orders, strict=True)):
            placed = None
            with tasks.scope(f"graph {number}"):
                if held or context.inputs[key].key != base.key:
                    placed = RawArray.create(tasks.scratch / "placed", rows.shape, rows.dtype)
                    reorder(rows, held, order, placed)
                rows = _run(program, placed, facts.features, context, key)
            held = order
            if placed is not None:
                placed.delete()
        reorder(rows, held, None, draft.raw("features", rows.shape, np.float32))
        return {}

    if work:
        draft.piece("features", draft.identity, build, slow=False)
    return Outcome(facts.with_(), {"edges": facts.edges, "features": facts.features})


def _run(program: Program, features: DiskArray | None, width: int, context: Context, key: str) -> DiskArray:
    with Session.of(context, key) as session:
        session.reserve(SPOOL_BYTES)
        spool = Spool(context.tasks.scratch, np.float32, SPOOL_BYTES, (width,))

        def receive(rows: np.ndarray) -> None:
            if not np.isfinite([rows.min(), rows.max()]).all():
                raise InputError("a propagated feature is too large for float32. Set `normalize`, or scale it down.")
            spool.append(rows)

        session.prepare(Workload([[program]]), NodeInputs(labelled=False, features=features))
        session.run(program.name, Run({}), dict.fromkeys(program.results, receive))
        return spool.close()
