"""Run `multiply` on graphs: prepare the factors, see that the products will fit the disk, and make them in turn."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches
from outcrop.pipeline.plan.disk_space import check_disk
from outcrop.pipeline.stage import Context, Estimate, Facts, Outcome
from outcrop.stages.graph.adjacency import EDGES, Adjacency
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.jit.libraries import CUDA_LIBRARIES
from outcrop.stages.graph.parallel_spool import USEFUL_ROOM
from outcrop.stages.multiply import Multiply, product_memory
from outcrop.stages.multiply.alignment import align
from outcrop.stages.multiply.chain import Chain, Tree, leaves
from outcrop.stages.multiply.factors import identity, prepared
from outcrop.stages.multiply.product_size import bound_rows, estimate_entries
from outcrop.stages.multiply.product_task import CHUNK_ENTRIES, Product, Pruning
from outcrop.stages.multiply.row_kernels import Rows


def multiply(stage: Multiply, context: Context) -> Outcome:
    chain, tasks = Chain(stage, {key: each.facts for key, each in context.inputs.items()}), context.tasks
    context.draft.refer_without(context.inputs[chain.base], "edges", "pairs", "order", "tiles", "ordered_features")
    keys = [context.inputs[key].key for key in stage.graph_keys]
    if any(graph.edge_words for graph in chain.graphs):
        context.say("a product's edges have weights only: the factors' edge features and types are left out")

    def build() -> Facts:
        distinct = dict(zip(keys, stage.graph_keys, strict=True))
        rows, made = {}, dict[tuple[str, ...], Adjacency]()
        for result, key in distinct.items():
            with tasks.scope(key):
                rows[result] = align(chain, key, context)
        for result, key in distinct.items():
            with tasks.scope(key):
                made[result,] = prepared(tasks, context.inputs[key], rows[result], stage.normalize)
        products = _Products(chain, keys, made, context)
        return products.store(chain.order()[0])

    metrics = context.draft.piece("edges", context.draft.identity, build, slow=False)
    return Outcome(chain.product_facts(metrics["edges"], len(set(keys)) == 1).with_(), metrics)


def _products_in(tree: Tree) -> Iterator[tuple[Tree, Tree]]:
    if not isinstance(tree, int):
        yield from (*_products_in(tree[0]), *_products_in(tree[1]), tree)


class _Products:
    """`made` has the matrices at hand, by the keys of their factors. A product that occurs twice is made once."""

    def __init__(self, chain: Chain, keys: list[str], made: dict[tuple[str, ...], Adjacency], context: Context) -> None:
        self._chain, self._keys, self._made, self._context = chain, keys, made, context
        self._blocks = self._peak_device_bytes = 0

    def _name(self, tree: Tree) -> tuple[str, ...]:
        return tuple(self._keys[index] for index in leaves(tree))

    def store(self, tree: Tree) -> Facts:
        context, made, nodes = self._context, self._made, self._chain.nodes
        steps = list({self._name(step): step for step in _products_in(tree)}.values())
        self._check_disk(steps)
        if context.resources.names_gpu:
            context.budget.expect(*CUDA_LIBRARIES)
        for number, step in enumerate(steps):
            left, right = (made[self._name(side)] for side in step)
            with context.tasks.scope(f"product {number}"):
                made[self._name(step)] = self._multiply(left, right, step is steps[-1])
            wanted = {self._name(tree), *(self._name(side) for later in steps[number + 1 :] for side in later)}
            for name in [name for name in made if len(name) > 1 and name not in wanted]:
                made.pop(name).delete()
        product = made[self._name(tree)]
        if not steps:  # a lone factor is still merged and pruned
            ones = context.tasks.run_one(
                "listing nodes", partial(identity, nodes, context.tasks.scratch), fixed=12 * nodes, useful=0
            )
            product = self._multiply(product, ones, True)
        contents = ([product.offsets], product.columns, product.weights)
        pairs = [
            (parts, context.draft.raw(name, (sum(map(len, parts)),), parts[0].dtype, most_rows=CHUNK_ENTRIES))
            for name, parts in zip(EDGES, contents, strict=True)
        ]
        copy_joined(context.tasks, "writing edges", pairs)
        return {"edges": product.edges, "blocks": self._blocks, "peak_device_bytes": self._peak_device_bytes}

    def _check_disk(self, steps: Sequence[tuple[Tree, Tree]]) -> None:
        """How much a threshold leaves is unknown, so its product is not refused."""
        stage, nodes, tasks, folder = self._chain.stage, self._chain.nodes, self._context.tasks, self._context.folder
        ample = min(shutil.disk_usage(each).free for each in (folder, tasks.scratch)) // 16
        for step in steps[: len(steps) - bool(stage.threshold)]:
            last, factors = step is steps[-1], [self._made[key,] for key in self._name(step)]
            count = partial(estimate_entries, factors, min(nodes, stage.top_k or nodes) if last else nodes, ample)
            with tasks.scope(f"product {steps.index(step)}"):
                size = 8 * tasks.run_one("sizing the product", count, fixed=40 * nodes, useful=8 * MIB)
            check_disk([[Estimate({}, "", 0, 0, size * last, size)]], folder, tasks.scratch)

    def _multiply(self, left: Adjacency, right: Adjacency, last: bool) -> Adjacency:
        stage, nodes, tasks, resources = self._chain.stage, left.nodes, self._context.tasks, self._context.resources
        bound = partial(bound_rows, left, right, tasks.processes, tasks.scratch)
        bounds, cuts = tasks.run_one("bounding rows", bound, fixed=16 * nodes, useful=8 * MIB)
        tasks.budget.require(product_memory.least_bytes(nodes) + LEAST_ROOM)
        size = tasks.budget.free - max(LEAST_ROOM, tasks.budget.free // 8)
        useful = 3 * USEFUL_ROOM if resources.names_gpu else 16 * MIB
        shares = product_memory.share(
            size, tasks.threads_each, nodes, right.edges, right.entry_bytes, resources.names_gpu
        )
        pruning = Pruning(min(stage.top_k or nodes, nodes), stage.threshold) if last else Pruning(nodes)
        work = Product(left, right, bounds, pruning, shares, resources, tasks.scratch)
        calls = [partial(work.run, *span) for span in pairwise(cuts)]
        parts = tasks.run("multiplying", calls, fixed=shares.size, useful=useful, alone=True)
        lengths, columns, weights = ([each for part in parts for each in getattr(part, name)] for name in Rows._fields)
        add_up = partial(_offsets, lengths, tasks.scratch)
        offsets = tasks.run_one("counting rows", add_up, useful=8 * MIB)
        for spilled in (bounds, *lengths):
            spilled.delete()
        self._blocks += sum(part.blocks for part in parts)
        self._peak_device_bytes = max(self._peak_device_bytes, *(part.peak_device_bytes for part in parts))
        return Adjacency(offsets, columns, weights)


def _offsets(lengths: Sequence[DiskArray], folder: Path, room: int) -> DiskArray:
    spool, ends = Spool(folder, np.int64, room // 4), np.zeros(1, np.int64)
    spool.append(ends)
    for batch in joined_batches(lengths, room // 64):
        spool.append(ends := ends[-1] + batch.cumsum(dtype=np.int64))
    return spool.close()
