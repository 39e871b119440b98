"""The node table: which of its columns mean what."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError, suggest
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.encoding.encode_keys import Encode
from outcrop.stages.ingest.nodes.node_keys import MaskColumns, NodeFile, SplitByTime, SplitFiles, SplitFractions
from outcrop.stages.io.formats.cells import is_text
from outcrop.stages.io.formats.table import Expected, Table
from outcrop.stages.io.ids.numeric_ids import NUMBER
from outcrop.stages.io.readers import open_table

USUAL_NAMES = ("id", "label", "split", "node", "node_id", "nodeid")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], SPLITS["train"]),
    **dict.fromkeys(["val", "valid", "validation", "dev"], SPLITS["val"]),
    **dict.fromkeys(["test", "testing"], SPLITS["test"]),
    **dict.fromkeys(["", "none", "na", "nan", "null"], 0),
}
NO_FEATURE_NAMES = r".*_mask|.*label.*|class|(.*_)?target(_.*)?|y_(true|pred|train|val|test)|ground_?truth"
OUTCOME_NAMES = (
    r"(is|has|was)?_?(fraud(ulent|ster)?|churn(ed)?|default(ed)?|spam(mer)?|bot|illicit|launder(ing|er)|chargeback|anomaly"
    r"|converted|verdict|outcome)(_flag)?"
)
LEAKING_NAMES = rf"{NO_FEATURE_NAMES}|{OUTCOME_NAMES}|(.*_)?(split|k?fold|holdout)s?(_?\d+)?|train|val|test"
SAMPLE_ROWS = 4096
LEAST_NAMES = 10  # fewer nodes than this may well have a class each

FindColumn = Callable[[list[str]], int | None]


class SetLabels(NamedTuple):
    """Labels that come with a split: one for each id of each of its files."""

    ids: SplitFiles
    labels: SplitFiles


def mask_of(name: str) -> str | None:
    """Return the split that a column such as `train_mask` or `is_test` marks."""
    found = re.fullmatch(r"(?:is|in|mask)[\W_]?([a-z]+)|([a-z]+?)[\W_]?masks?(?:[\W_]?\d+)?", name.lower())
    bit = SPLIT_WORDS.get(found[1] or found[2]) if found else None
    return next((split for split in SPLITS if SPLITS[split] == bit), None)


def holds_names(table: Table, column: int, ids: int) -> bool:
    """Tell whether a column gives each node a name of its own, as Gephi's `Label` does."""
    cells, nodes = table.head([column, ids], SAMPLE_ROWS)
    if not is_text(cells) or len(texts := cells.drop_null()) < 2:
        return False
    gephi = table.names[column] == "Label"
    if pc.match_substring(texts, ";").true_count or 2 * pc.match_substring_regex(texts, NUMBER).true_count > len(texts):
        return gephi and len(texts) >= LEAST_NAMES and cells.equals(nodes)
    least = LEAST_NAMES // 2 if gephi else LEAST_NAMES
    share = 0.8 if gephi or len(texts) >= LEAST_NAMES**2 else 0.95  # some people have namesakes
    return len(texts) >= least and len(texts.unique()) >= share * len(texts)


def _split_keys(file: NodeFile) -> dict[str, str | int]:
    if isinstance(file.split, MaskColumns):
        return {name: column for name, column in file.split if column is not None}
    return {} if file.split is None else {"": file.split}


def foreign_key(table: Table, other: Table) -> int | None:
    """Return the column that is named for another table's ids, as `user_id` is for `users.csv`."""
    stem = re.split(r"[\W_]+", other.path.name.lower().partition(".")[0])[-1]
    names = {f"{name}{mark}id" for name in (stem, stem.removesuffix("s")) for mark in ("_", "", " ")}
    return next((at for at, name in enumerate(table.names) if stem and name.lower() in names), None)


def open_node_table(file: NodeFile, id_name: str = "", find_id: FindColumn = lambda names: None) -> Table:
    given = (file.id, id_name or None, *_split_keys(file).values(), *(file.label or ()), *(file.features or ()))
    known = {*USUAL_NAMES, *(name.lower() for name in given if isinstance(name, str))}

    def is_header(cells: list[str]) -> bool:
        return not known.isdisjoint(map(str.lower, cells)) or find_id(cells) is not None

    table = open_table(file, Expected(1, is_header))
    if table.layout.header_is_doubtful:
        raise InputError(
            f"{table.path}: the first row could be a header or a node. Set `nodes.header` to true or false."
        )
    return table


@dataclass(frozen=True)
class NodeTable:
    table: Table
    id: int
    label: list[int]
    split: dict[str, int]  # by the split that each column marks; under "", the one that names the splits
    features: list[int]
    display_names: int | None  # the column `label`, where it is no target

    @classmethod
    def open(
        cls,
        file: NodeFile,
        *,
        labels: bool,
        split: bool,
        first: "NodeTable | None" = None,
        find_id: FindColumn = lambda names: None,
    ) -> "NodeTable":
        """`labels` and `split` say whether to look for those columns by their usual names.

        `first` is the table that this one is joined to. `find_id` looks among the names if none is `id`.
        """
        table = open_node_table(file, id_name := first.table.names[first.id] if first else "", find_id)

        ids = table.find(id_name.lower()) if id_name and file.id is None else None
        if ids is None:
            ids = table.find("id") if file.id is None else table.column(file.id, "nodes.id")
        if ids is None:
            ids = find_id(table.names)
        key = foreign_key(table, first.table) if first and file.id is None else None
        if key is not None and ids not in (key, None) and table.names[ids or 0].lower() == "id":
            raise InputError(
                f"{table.path}: 'id' and {table.describe(key)} could each name the node. Set this table's `id` to one."
            )
        splits = {name: table.column(at, f"nodes.split.{name}".rstrip(".")) for name, at in _split_keys(file).items()}
        usual_label, usual_split = table.find("label"), table.find("split")
        if split and not splits and usual_split is not None:
            splits = {"": usual_split}
        by_position = not any(table.names) and (file.label or file.features or file.split is not None)
        if ids is None and not (by_position or (len(table.names) == 1 and usual_label is None and not splits)):
            raise InputError(
                f"{table.path} has no column named 'id'; it has {table.describe(*range(len(table.names)))}. Name the "
                "column in `nodes.id`, or give its position from 0."
            )
        masks = (at for at, name in enumerate(table.names) if mask_of(name))
        taken = {column for column in (ids or 0, *splits.values(), usual_split, *masks) if column is not None}
        label, display_names = table.columns(file.label or (), "nodes.label", taken), None
        if file.label is None and usual_label is not None and labels:
            are_names = holds_names(table, usual_label, ids or 0)
            label, display_names = ([], usual_label) if are_names else ([usual_label], None)
        taken |= {*label, *([] if usual_label is None else [usual_label])}
        features = table.columns(file.features or (), "nodes.features", taken)
        first_is_reused = ids is None and 0 in (*splits.values(), *label, *features)
        if clash := sorted(set(features) & set(label)) or [0] * first_is_reused:
            raise InputError(
                f"{table.path}: {table.describe(clash[0])} is two of `id`, `label`, `split` and `features`. "
                "Check those keys of `nodes`; positions count from 0."
            )
        return cls(table, ids or 0, label, splits, features, display_names)

    @property
    def unused(self) -> list[int]:
        return sorted(set(range(len(self.table.names))) - {self.id, *self.label, *self.split.values(), *self.features})

    def other_columns(self, reserved: set[str]) -> list[int]:
        """Return the columns that are features unless the recipe names those: all that could not leak the labels."""
        table, leaking = self.table, re.compile(LEAKING_NAMES, re.IGNORECASE)
        named = ((at, table.names[at]) for at in self.unused if at not in table.row_numbers())
        return [at for at, name in named if not (name.lower() in reserved or mask_of(name) or leaking.fullmatch(name))]

    def describe(self, encode: Encode | None) -> list[str]:
        """An encoding that is taken from elsewhere says itself which columns it reads."""
        table, split = self.table, list(self.split.values())
        used = {"id in": [self.id], "label in": self.label, "split in": split, "features in": self.features}
        used["not read:"] = [] if encode else self.unused
        words = [f"{key} {table.describe(*columns)}" for key, columns in used.items() if columns]
        if encode and encode.like is None and self.unused:
            words.append(f"not read: {', '.join(map(table.describe, self.unused))}")
        if self.display_names is not None:
            column = table.describe(self.display_names)
            words.append(f"{column} gives each node its own name, so it is no target unless `nodes.label` names it")
        if table.layout.header_is_guess:
            words.append("the first row is the header")
        return [f"{table.path.name}: {'; '.join(words)}"]


class TimeSplit(NamedTuple):
    table: Table
    column: int
    keys: SplitByTime

    @classmethod
    def find(cls, keys: SplitByTime, listed: Sequence[NodeTable]) -> "TimeSplit":
        """Where several tables have the column, that of the labels counts, or else the first."""
        for table in (each.table for each in sorted(listed, key=lambda each: not each.label)):
            if isinstance(keys.time, int) or keys.time.lower() in map(str.lower, table.names):
                return cls(table, table.column(keys.time, "split.time"), keys)
        names = {name for each in listed for name in each.table.names[:200] if name}
        raise InputError(
            f"no table of `nodes` has a column {keys.time!r} for `split.time`. {suggest(str(keys.time), names)}"
        )


Split = NodeTable | TimeSplit | SplitFiles | SplitFractions
