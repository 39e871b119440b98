"""Hold out rows of the edges' table. What is left is stored as `ingest` would store a table of those rows alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.edge_data import EdgeBatch
from outcrop.stages.graph.edge_types import all_pairs
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts, RowFacts
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.kept_rows import KeptRows, RowBatch, rows_of
from outcrop.stages.graph.pairs import OF_EDGES, USEFUL_ROOM
from outcrop.stages.graph.sort.external_sort import Kind, task_ranges
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.graph.split_bits import format_time
from outcrop.stages.split_edges import SplitEdges, Way, labelled_facts
from outcrop.stages.split_edges.bounds import END, NONE, Bounds, Keys, find_bounds, spill_keys
from outcrop.stages.split_edges.draws import HOLDING, SCORING, pair_draws, row_draws
from outcrop.stages.split_edges.lists import write_lists
from outcrop.stages.split_edges.messages import EdgeSource, as_they_are, sort_and_write, stored_edges
from outcrop.stages.split_edges.reverses import listed_reverses

BY_COLUMN = Bounds(SPLITS["val"], SPLITS["test"])
KEYED_BY = {"random": (), "time": ("times",), "column": ("splits",)}


def _time_keys(times: np.ndarray) -> np.ndarray:
    """Return an int64 for each time, in the same order."""
    bits = times.view(np.int64)
    return np.where(bits < 0, -(bits & END), bits)


def _time_of(key: int) -> str:
    return format_time(float(np.copysign(np.int64(abs(key)).view(np.float64), key)))


@dataclass(frozen=True)
class _Rule:
    """Decides what becomes of each row."""

    rows: KeptRows
    by: Way
    seed: int
    firsts: tuple[int, int]  # the rows at which the node types of `src` and `dst` begin
    bounds: Bounds = BY_COLUMN
    scored_from: int | None = None  # the training rows whose pairs draw this or more are scored, and no messages

    def keyed(self, names: Sequence[str], low: int, high: int, room: int) -> Iterator[tuple[RowBatch, np.ndarray]]:
        for first, batch in self.rows.only("pairs", *KEYED_BY[self.by], *names).batches(low, high, room):
            if self.by == "random":
                keys = row_draws(stream(self.seed, HOLDING), first, first + len(batch["pairs"]))
            else:
                keys = _time_keys(batch["times"]) if self.by == "time" else batch["splits"].astype(np.int64)
            yield batch, np.where(batch["pairs"][:, 0] < 0, NONE, keys)

    def divided(self, names: Sequence[str], low: int, high: int, room: int) -> Iterator[tuple[RowBatch, np.ndarray]]:
        """Yield batches of the pairs and the named arrays, with each row's split."""
        return ((batch, self.bounds.splits(keys)) for batch, keys in self.keyed(names, low, high, room))

    def scoring_draws(self, batch: RowBatch) -> np.ndarray:
        """All rows between two nodes draw alike, since a repeat or a reverse would give the label away too."""
        return pair_draws(stream(self.seed, SCORING), *(batch["pairs"][:, :2].clip(0) + self.firsts).T)


class _Copy(NamedTuple):
    """An edge type that is made from the rows."""

    link: int
    turned: bool
    features: bool


class RowSplit:
    def __init__(self, stage: SplitEdges, graph: GraphFacts, by: Way, rows: RowFacts, context: Context) -> None:
        self._graph, self._rows, self._context, tasks = graph, rows, context, context.tasks
        self._reverses, link = listed_reverses(graph, rows.link, True, context), graph.links[rows.link]
        self._spans = task_ranges(tasks, rows.rows, rows.rows)
        kept = KeptRows.stored(context.inputs["input"], rows.link)
        self._rule = _Rule(kept, by, stage.seed, (graph.firsts[link.source], graph.firsts[link.target]))
        if by != "random":
            self._check_gaps()
        if by != "column":
            keys = self._spilled("ordering rows", _keys)
            find = partial(_time_bounds if by == "time" else find_bounds, keys, *stage.shares)
            bounds = tasks.run_one("finding the bounds", find, useful=USEFUL_ROOM, frees=keys)
            self._rule = replace(self._rule, bounds=bounds)
        if rows.labels != "none" and (share := stage.scored_share(rows)):
            keys = self._spilled("drawing scored rows", _scoring_keys)
            find_scored = partial(_scoring_bound, keys, share)
            bound = tasks.run_one("finding the scored rows", find_scored, useful=USEFUL_ROOM, frees=keys)
            self._rule = replace(self._rule, scored_from=bound)
            cause = f"the label is also the {' and the '.join(rows.copies)}, so " * bool(rows.copies)
            context.say(
                f"{cause}a share of {share:g} of the labelled training rows is scored and carries no messages, and "
                "the others only carry messages; `supervision` sets that share"
            )

    def _spilled(self, label: str, source: Callable[..., Iterator[np.ndarray]]) -> list[DiskArray]:
        tasks = self._context.tasks
        writers = [partial(spill_keys, partial(source, self._rule, *span), tasks.scratch) for span in self._spans]
        return tasks.run(label, writers, useful=USEFUL_ROOM)

    def _check_gaps(self) -> None:
        count = partial(_gaps, self._rule, self._rows.rows)
        gaps, first = self._context.tasks.run_one("finding gaps", count, useful=USEFUL_ROOM)
        if gaps and self._rule.by == "time":
            raise InputError(
                f"{gaps:,} edge(s) have no time, the first in row {first:,} (from 0), so they could be of the future. "
                "Fill in `edges.time`, or remove those rows."
            )
        if gaps:
            self._context.say(f"{gaps:,} row(s) name no split in `edges.split`, and count as training rows")

    def write_pairs(self) -> PairFacts:
        rows, context = self._rows, self._context
        sources = [partial(_listed, self._rule, *span) for span in self._spans]
        counts: dict[str, Any] = write_lists("pairs", {"pairs": (np.int32, 3)}, sources, context)
        pairs = replace(
            all_pairs(self._graph, rows.link), **counts, **(rows.negatives if self._rule.by == "column" else {})
        )
        if rows.labels == "none":
            return pairs
        width = labelled_facts(rows, {}).target_width
        shapes = {"labelled_pairs": (np.int32, 3), "edge_targets": (np.float32, width)}
        labelled = [partial(_labelled, self._rule, rows, *span) for span in self._spans]
        counts = write_lists("labels", shapes, labelled, context)
        classes = rows_of(context.inputs["input"], rows.link).cold("row_classes")
        copy = partial(_copy_classes, classes, context.draft.cold(f"classes{OF_EDGES}"))
        context.tasks.run_one("writing the classes", copy, fixed=256 * rows.classes, useful=0)
        return replace(pairs, labelled=labelled_facts(rows, counts))

    def write_messages(self) -> Facts:
        graph, own = self._graph, self._rows.link
        kinds, remade, copies = as_they_are(graph), np.zeros(len(graph.links), bool), []
        both_ways = graph.links[own].reverse == own or graph.inverses
        for at in (own, *self._reverses):
            link = graph.links[at]
            mirror = at if both_ways else link.reverse
            for each in {mirror, at} - {-1}:
                kinds[each] = Kind(link.weighted, self._rows.merge, mirror if each == at else -1, drop_loops=False)
                remade[each] = True
            copies.append(_Copy(at, at != own, link.features > 0))
        sources: list[EdgeSource] = [partial(_messages, self._rule, copies, graph, *span) for span in self._spans]
        if not remade.all():
            sources += stored_edges(self._context, partial(_is_of_types, ~remade))
        return sort_and_write(graph, sources, kinds, self._context)


def _gaps(rule: _Rule, count: int, room: int) -> tuple[int, int]:
    """Count the rows that have no time or no split, and return the first."""
    gaps, earliest = 0, count
    for first, batch in rule.rows.only("pairs", *KEYED_BY[rule.by]).batches(0, count, room):
        empty = np.isnan(batch["times"]) if rule.by == "time" else batch["splits"] == 0
        found = first + np.flatnonzero(empty & (batch["pairs"][:, 0] >= 0))
        gaps, earliest = gaps + len(found), int(found.min(initial=earliest))
    return gaps, earliest


def _keys(rule: _Rule, low: int, high: int, room: int) -> Iterator[np.ndarray]:
    return (keys for _, keys in rule.keyed((), low, high, room))


def _time_bounds(arrays: Sequence[DiskArray], val: float, test: float, room: int) -> Bounds:
    keys = Keys(arrays, room)
    bounds, counts = keys.divide(val, test)
    for name, share, count in zip(SPLITS, (1, val, test), counts, strict=True):
        if round(share * keys.count) and not count:
            raise InputError(
                f"no edge falls in {name}: `edges.time` runs from {_time_of(keys.lowest)} to {_time_of(keys.highest)}, "
                "and equal times stay in one split. Change `val` or `test`, or name a column of finer times."
            )
    held = zip(("val", "test"), (bounds.val, bounds.test), counts[1:], strict=True)
    if starts := [f"{name} from {_time_of(keys.first_from(bound))}" for name, bound, count in held if count]:
        note(f"split by time: {', '.join(starts)}")
    return bounds


def _scoring_keys(rule: _Rule, low: int, high: int, room: int) -> Iterator[np.ndarray]:
    for batch, splits in rule.divided(["labels"], low, high, room):
        yield rule.scoring_draws(batch)[(splits == 0) & (batch["labels"] >= 0)]


def _scoring_bound(arrays: Sequence[DiskArray], share: float, room: int) -> int:
    keys = Keys(arrays, room)
    return keys.cut(max(1, round(share * keys.count)), END, keys.count)[0]


def _listed(rule: _Rule, low: int, high: int, room: int) -> Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]:
    return ((splits, [batch["pairs"]]) for batch, splits in rule.divided((), low, high, room))


def _labelled(
    rule: _Rule, rows: RowFacts, low: int, high: int, room: int
) -> Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]:
    for batch, splits in rule.divided(["labels", "targets"], low, high, room):
        splits[batch["labels"] < 0] = -1
        if rule.scored_from is not None:
            splits[(splits == 0) & (rule.scoring_draws(batch) < rule.scored_from)] = -1
        if "relation" in rows.copies:
            batch["pairs"][:, 2] = 0
        targets = batch["targets"] if rows.labels in ("numbers", "lists") else batch["labels"][:, None]
        if rows.labels == "lists":
            targets = np.pad(targets, ((0, 0), (0, targets.shape[1] % 2))).view("<u2")
        yield splits, [batch["pairs"], targets]


def _copy_classes(source: ColdArray, target: ColdArray, room: int) -> None:
    target.save(source.load())


def _messages(
    rule: _Rule, copies: Sequence[_Copy], graph: GraphFacts, low: int, high: int, room: int
) -> Iterator[EdgeBatch]:
    widening = 1 + graph.edge_features // (1 + graph.links[copies[0].link].features)  # to the widest type's features
    for batch, splits in rule.divided(["weights", "features"], low, high, room // widening):
        wanted, pairs = splits == 0, batch["pairs"]
        if rule.scored_from is not None:
            wanted &= rule.scoring_draws(batch) < rule.scored_from
        ends = pairs[:, 1] + rule.firsts[1], pairs[:, 0] + rule.firsts[0]
        kept = EdgeBatch(*ends, batch.get("weights", NO_VALUES), batch.get("features"), pairs[:, 2]).where(wanted)
        for link, turned, features in copies:
            own = kept._replace(targets=kept.sources, sources=kept.targets) if turned else kept
            types = np.full(len(own.targets), link, np.int32) if graph.node_types else own.types
            yield own._replace(features=own.features if features else None, types=types)


def _is_of_types(wanted: np.ndarray, batch: EdgeBatch) -> np.ndarray:
    return wanted[batch.types]
