"""A graph's labels in a user's loop. They have the form that `to_pyg` gives `y`."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.base.node_values import NodeValues
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.loop.node_sets import NodeSet
from outcrop.stages.nn.objectives.loss_probe import ROWS
from outcrop.stages.nn.objectives.objective import DEFAULT_METRICS, Objective, Task

TASKS: dict[str, Task] = {"classes": "multiclass", "numbers": "regression", "lists": "multilabel"}


class Labels:
    def __init__(self, graph: Result) -> None:
        facts = GraphFacts(**graph.facts)
        self._graph, self._facts = graph, replace(facts, labels="lists") if facts.labels == "one-hot" else facts

    @cached_property
    def _values(self) -> NodeValues:
        if self._facts.labels == "none":
            raise InputError("the graph has no labels. Give `y` to from_pyg, or `labels` to ingest.")
        return NodeValues(self._graph, 0, features=False)

    def of(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self._values.of(rows)["y"])

    @cached_property
    def examples(self) -> Tensor | None:
        """Return some rows of a regression's targets, as a loss gets them."""
        if self._facts.labels != "numbers":
            return None
        return self.of(np.flatnonzero(self._values.labelled())[:ROWS]).view(-1, self._facts.classes)

    def objective(self, nodes: NodeSet) -> Objective:
        """Say how the labels stream to a loss."""
        labelled = self._values.labelled()
        if self._facts.labels == "lists" and not labelled[slice(None) if nodes.rows is None else nodes.rows].all():
            raise InputError("some of these nodes have no labels. Give a split's name, or the ids of labelled nodes.")
        return Objective(task := TASKS[self._facts.labels], DEFAULT_METRICS[task], False, self._facts, True)

    def shaped(self, truth: Tensor) -> Tensor:
        """A single target is a vector."""
        return truth[:, 0] if self._facts.labels == "numbers" and self._facts.classes == 1 else truth
