"""Lay the labels out as TARGETS, in partition order, and weigh the classes."""

from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.permutation import permute_rows
from outcrop.stages.nn.objectives.objective import TARGET_BYTES_PER_NODE, Objective
from outcrop.stages.runtime.program.merged_nodes import MergedNodes, mark_groups


def spill_targets(tasks: Tasks, graph: Result, objective: Objective) -> DiskArray:
    fixed = objective.graph.nodes * TARGET_BYTES_PER_NODE
    if objective.graph.labels == "classes":
        return tasks.run_one(
            "ordering labels", partial(_classes, graph, objective, tasks.scratch), fixed=fixed, useful=0
        )
    stored = graph.raw("targets")
    ordered = RawArray.create(tasks.scratch / "targets", stored.shape, stored.dtype)
    permute_rows(tasks, "labels", stored, graph.cold("order").load, ordered, fixed)
    if objective.graph.labels == "numbers":
        return ordered
    words = tasks.run_one("ordering labels", partial(_words, ordered, tasks.scratch), useful=8 * ordered.nbytes)
    ordered.delete()
    return words


def load_merged_nodes(
    graph: Result, objective: Objective, folder: Path, room: int
) -> tuple[DiskArray, dict[str, MergedNodes]]:
    """Return the splits that each group has labelled nodes in, and each split's original nodes with their TARGETS."""
    split, found = graph.cold("split").load(), {}
    split[graph.cold("labels").load() < 0] = 0
    for name, bit in SPLITS.items():
        merged = MergedNodes.of(graph, split & bit)
        found[name] = merged.having(_targets_of(merged.values, graph, objective, room))
    return spill(folder, mark_groups(graph, split), room // 2), found


def _targets_of(rows: np.ndarray, graph: Result, objective: Objective, room: int) -> np.ndarray:
    if objective.graph.labels == "classes":
        return class_values(graph, objective)[graph.cold("labels").load()[rows], None]
    stored, targets = graph.raw("targets"), np.empty((len(rows), objective.target_width), np.float32)
    places = np.full(len(stored), -1, np.int32)
    places[rows] = np.arange(len(rows), dtype=np.int32)
    for low, high in ranges(0, len(stored), max(1, room // (8 * stored.row_bytes + 32))):
        batch = stored.read(low, high)[wanted := places[low:high] >= 0]
        targets[places[low:high][wanted]] = batch if objective.graph.labels == "numbers" else _as_words(batch)
    return targets


def class_values(graph: Result, objective: Objective) -> np.ndarray:
    values = graph.cold("classes").load()
    if objective.task != "regression":
        values = np.arange(len(values))
    elif values.dtype.kind == "T":
        example = next((text for text in values.tolist() if not text[-1].isdigit()), values[0])
        raise InputError(f"`task: regression` needs numbers, and the labels are text, such as {example!r}. Mend them.")
    return values.astype(np.float32)


def _classes(graph: Result, objective: Objective, folder: Path, room: int) -> DiskArray:
    by_position = graph.cold("labels").load()[graph.cold("order").load()]
    values = np.append(class_values(graph, objective), np.float32(-1))  # which a node with no label gets
    return spill(folder, values[by_position, None], room // 2)


def _as_words(bits: np.ndarray) -> np.ndarray:
    return np.pad(bits, ((0, 0), (0, bits.shape[1] % 2))).view("<u2")


def _words(bits: DiskArray, folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, np.float32, room // 4, ((bits.shape[1] + 1) // 2,))
    for batch in bits.batches(max(1, room // (8 * bits.row_bytes + 16))):
        spool.append(_as_words(batch))
    return spool.close()


def balanced_weights(graph: Result, objective: Objective, room: int) -> np.ndarray:
    """Return scikit-learn's weights, nodes / (classes × nodes of the class), over the training nodes.

    Their mean over those nodes is 1. The shape is (classes,) for multiclass, or else (absent or present, outputs).
    """
    labels, facts = graph.cold("labels").load(), objective.graph
    training = (graph.cold("split").load() & SPLITS["train"] > 0) & (labels >= 0)
    if facts.labels == "classes":
        counts = np.bincount(labels[training], minlength=facts.classes)
    else:
        counts, first = np.zeros(facts.classes, np.int64), 0
        for batch in graph.raw("targets").batches(max(1, room // (2 * facts.classes + 16))):
            rows = batch[training[first : first + len(batch)]]
            counts += np.unpackbits(rows, 1, facts.classes, "little").sum(0, dtype=np.int64)
            first += len(batch)
    return weights_from_counts(counts, objective)


def weights_from_counts(counts: np.ndarray, objective: Objective) -> np.ndarray:
    facts = objective.graph
    if objective.task != "multiclass":
        counts = counts[:, None] if objective.task == "binary" else np.stack([facts.train - counts, counts])
    return (facts.train / (np.count_nonzero(counts, axis=0) * counts.clip(1))).astype(np.float32)
