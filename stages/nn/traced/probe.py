"""A small directed graph, on which a model runs whole and in partitions."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from outcrop.stages.kernels.cpu.device import CpuKernels
from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.traced.refusal import blaming
from outcrop.stages.nn.traced.segments import Value, run_node
from outcrop.stages.nn.traced.tracer import Trace, aggregate, reads_weights
from outcrop.stages.nn.traced.whole_graph import WholeGraph
from outcrop.stages.runtime.program.block import Block, NodeVectors, Run, Subgraph
from outcrop.stages.runtime.program.op import ADDED_LOOPS, Aggregate, Norm, Regather
from outcrop.stages.runtime.program.program import FEATURES, Program

NODES, EDGES, HUB = 83, 190, 40
PARTITIONS = np.split(np.arange(NODES), [1, 24, 50, 79])  # the hub alone, and the isolated nodes together


def host_block(names: np.ndarray, nodes: np.ndarray, run: Run) -> Block:
    """Return a block that adds to the run's own gradients and sums."""
    return Block(run, NodeVectors(cast(Device, CpuKernels()), names, None, None), nodes, 1)


class Probe:
    """It has a hub, loops, repeated edges, zero weights and isolated nodes. Its parts see the edges reordered."""

    def __init__(self, features: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        drawn, hub = rng.integers(NODES - 4, size=(2, EDGES)), np.stack([np.arange(HUB), np.zeros(HUB, np.int64)])
        self.edges = rng.permutation(np.hstack([drawn, hub, drawn[:, :5], drawn[[0, 0], 5:10]]), axis=1).copy(order="C")
        self.x = torch.from_numpy(rng.standard_normal((NODES, features), np.float32))
        self.names = rng.permutation(NODES).astype(np.int32)
        self.weights = np.asarray(rng.uniform(0.2, 3, self.edges.shape[1]), np.float32)
        self.weights[::20] = 0

    def arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return fresh copies of `x`, `edge_index` and `edge_weight`."""
        return self.x.clone(), torch.tensor(self.edges), torch.tensor(self.weights)

    def whole(self) -> WholeGraph:
        return WholeGraph(host_block(self.names, np.arange(NODES), Run({})), self.names)

    def adjacency(self, norm: Norm, weighted: bool) -> Tensor:
        (sources, targets), matrix = self.edges, np.zeros((NODES, NODES), np.float32)
        weights, loops = self.weights if weighted else np.ones_like(self.weights), sources == targets
        np.add.at(matrix, (targets, sources), weights)
        if norm in ADDED_LOOPS:
            np.fill_diagonal(matrix, ADDED_LOOPS[norm])
            matrix[targets[loops], sources[loops]] = weights[loops]
        degrees = (np.bincount(targets, minlength=NODES).astype("f4") if norm == "mean" else matrix.sum(1))[:, None]
        scale = np.divide(1, degrees, out=np.zeros_like(degrees), where=degrees > 0)
        scales = {"sum": 1, "mean": scale}
        return torch.from_numpy(matrix * scales.get(norm, np.sqrt(scale * scale.T)))

    def run_node(self, trace: Trace, node: fx.Node, live: dict[fx.Node, Any], rows: WholeGraph) -> Any:
        if node.target is aggregate:
            return self.adjacency(node.meta["norm"], reads_weights(node)) @ live[node.all_input_nodes[0]]
        with blaming("running the traced model", "Change that place.", node.meta["place"]):
            return run_node(trace, node, live, rows, dropping=True)

    def run_trace(
        self, trace: Trace, given: dict[fx.Node, Tensor] | None = None
    ) -> tuple[dict[fx.Node, Any], dict[fx.Node, Value], WholeGraph]:
        """Run every node that is not `given` on the whole graph. Return what each gave, at the time and in summary."""
        rows, live = self.whole(), dict(zip(trace.nodes, self.arguments(), strict=False)) | (given or {})
        seen, values = dict[fx.Node, Any](), dict[fx.Node, Value]()
        for node in trace.nodes[:-1]:
            dropouts, norms = rows.dropouts, rows.norms
            if node not in live:
                live[node] = self.run_node(trace, node, live, rows)
            result, tensor = live[node], isinstance(live[node], Tensor)
            seen[node] = result.detach().clone() if tensor else result
            moving = node is trace.features or any(values[each].from_features for each in node.all_input_nodes)
            stored = moving and tensor and result.dtype == torch.float32 and result.shape[:1] == (NODES,)
            stored = stored and not node.meta.get("transient")
            values[node] = Value(
                from_features=moving,
                row_shape=tuple(result.shape[1:]) if stored else None,
                density=float((result != 0).float().mean()) if stored else 1.0,
                trained=tensor and result.requires_grad,
                dropouts=range(dropouts, rows.dropouts),
                norms=range(norms, rows.norms),
            )
        return seen, values, rows

    def _subgraph(self, own: np.ndarray) -> tuple[Subgraph, np.ndarray]:
        edges = self.edges[:, inward := np.isin(self.edges[1], own)]
        nodes, places = np.concatenate([own, np.setdiff1d(edges[0], own)]), np.empty(NODES, np.int64)
        places[nodes] = np.arange(len(nodes))
        edges = places[edges[:, order := np.lexsort(edges)]].copy(order="C")
        return Subgraph(len(own), self.names[nodes], edges, self.weights[inward][order]), nodes

    def run_program(
        self, program: Program, run: Run, given: dict[str, Tensor], watch: Callable[[np.ndarray, fx.Node, Any], None]
    ) -> dict[str, Tensor]:
        """Run each op a partition at a time, and return every activation."""
        whole = {FEATURES: self.x, **given}
        for op, _ in program.ops:
            run.sums |= {name: torch.zeros(shape, dtype=torch.float64) for name, shape in op.sums().items()}
            out = torch.zeros(NODES, program.width(op.output) if op.output else 0)
            if isinstance(op, Aggregate):
                matrix = self.adjacency(op.norm, op.weighted)
                out = (matrix.T if op.transposed else matrix) @ whole[op.inputs[0]]
            for own in () if isinstance(op, Aggregate) else PARTITIONS:
                block = host_block(self.names, own, run)
                block.watch = lambda node, value, own=own: watch(own, node, value)
                block.update({name: whole[name][own] for name in op.inputs} | {op.output: out[own]})
                if isinstance(op, Regather):
                    subgraph, nodes = self._subgraph(own)
                    gradient = block[op.inputs[1]] if op.inputs[1:] else None
                    if (result := op.apply(block, subgraph, whole[op.inputs[0]][nodes], gradient)) is not None:
                        out[nodes if op.scatters else own] += result
                else:
                    op.run(block)
                    out[own] = block[op.output]
            whole[op.output or ""] = out
        return whole
