"""What a starter recipe learns of the edges, where no node has a label."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from outcrop.stages.ingest.datasets.link_table import LinkTable
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.nodes.node_table import OUTCOME_NAMES, SPLIT_WORDS
from outcrop.stages.ingest.starter.column_roles import LABEL_NAMES, MOST_CLASSES
from outcrop.stages.ingest.starter.feature_columns import form_of_times, is_time
from outcrop.stages.ingest.starter.samples import Sample
from outcrop.stages.ingest.starter.task import task_of_column
from outcrop.stages.io.formats.table import Columns

TIME_NAMES = r"(.*[_ ])?(time(stamp)?|date(time)?|ts|year|at)"
RATING_NAMES = r"(.*[_ ])?(ratings?|stars?|score|votes?|sign|liked?|trust|overall|click(ed)?)"
LEAST_ROWS = 20  # of which a twentieth is held out
LEAST_TIMES = 5  # fewer may leave a split empty, as equal times stay together
MANY_ROWS = 2_000_000  # from which scoring all pairs of nodes may take hours


@dataclass(frozen=True)
class LinkTask:
    keys: dict[str, Any]  # to add to `edges`
    columns: list[int]  # that those name
    by: str
    rows: int
    task: str = "link"  # or that of the edges' labels
    rating: str | int | None = None  # a column that tells good edges from bad ones
    relation: str | None = None  # the commonest
    fixed_metric: str = ""  # that suits a data set's own negatives
    two_kinds: bool = False
    edge_type: str | list[str] | None = None
    rivals: tuple[str, ...] = ()  # the other edge types


def _split_column(sample: Sample, free: list[int]) -> int | None:
    def fits(at: int) -> bool:
        """The first rows of a long table may all train."""
        words = {word.strip() for word in sample.values(at)}
        return bool(words) and words <= SPLIT_WORDS.keys() and (len(words) > 1 or not sample.is_whole)

    named = (
        at for at in free if at in sample.named("split") or not {"train", "training"}.isdisjoint(sample.values(at))
    )
    return next(filter(fits, named), None)


def _time_column(sample: Sample, free: list[int]) -> int | None:
    def fits(at: int) -> bool:
        cells, is_named = sample.cells[at], at in sample.named(TIME_NAMES)
        if cells.type.num_fields or cells.null_count or len(cells.unique()) < LEAST_TIMES:
            return False
        return (is_named and sample.is_numeric(at)) or is_time(sample, at) or bool(form_of_times(sample, at))

    found = list(filter(fits, free))
    return next((at for at in found if at in sample.named(TIME_NAMES)), next(iter(found), None))


def _label_column(sample: Sample, free: list[int]) -> int | None:
    named = (at for at in sample.named(f"{LABEL_NAMES}|{OUTCOME_NAMES}") if at in free)
    varied = (at for at in named if len(sample.values(at)) > 1 or (sample.values(at) and not sample.is_whole))
    return next(
        (at for at in varied if sample.is_numeric(at, gaps=True) or len(sample.values(at)) <= MOST_CLASSES), None
    )


def _is_signed(sample: Sample, column: int) -> bool:
    return any(re.match(r"-[0.]*[1-9]", value) for value in sample.values(column))


def guess_link_task(edges: EdgeTable) -> LinkTask:
    table, keys = edges.table, dict[str, Any]()
    sample, free = Sample.of(table), [at for at in edges.unused if at not in table.row_numbers()]
    rows = len(sample.cells[0]) if sample.is_whole else table.rows
    relations = Counter(() if edges.relation is None else map(str, sample.cells[edges.relation].to_pylist()))
    relation = relations.most_common(1)[0][0] if relations else None
    if isinstance(table, LinkTable):
        fixed = table.negatives
        metric = "mrr" if fixed["candidates"] else "hits@50" * any(fixed.values())
        return LinkTask({}, [], "column" if table.splits else "random", rows, relation=relation, fixed_metric=metric)

    found = {"split": _split_column(sample, free), "label": _label_column(sample, free)}
    found["time"] = (
        _time_column(sample, [at for at in free if at != found["label"]]) if found["split"] is None else None
    )
    task = None if found["label"] is None else task_of_column(Columns(table, [found["label"]]))
    roles = {key: at for key, at in found.items() if at is not None and (task or key != "label")}
    keys |= {key: sample.spelt(at) for key, at in roles.items()}
    if "time" in roles and (form := form_of_times(sample, roles["time"])):
        keys["time_form"] = form
    ratings = [at for at in sample.named(RATING_NAMES) if at in free and at not in roles.values()]
    if not any(table.names):  # as in `user item 4 881250949`
        ratings = [at for at in free if sample.is_numeric(at) and at not in roles.values()]
    if edges.weight is not None and _is_signed(sample, edges.weight):
        keys["weight"], ratings = False, [edges.weight]
    rating = next((sample.spelt(at) for at in ratings if len(sample.values(at)) > 1), None)
    by = "column" if "split" in roles else "time" if "time" in roles else "random"
    return LinkTask(keys, list(roles.values()), by, rows, task.name if task else "link", rating, relation)
