"""What each column of a table of nodes holds, by its name and its first values."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.nodes.node_table import NO_FEATURE_NAMES, OUTCOME_NAMES, SPLIT_WORDS, holds_names, mask_of
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.cells import is_list, is_text
from outcrop.stages.io.formats.column_names import is_key, words
from outcrop.stages.io.formats.number_lists import holds_number_lists
from outcrop.stages.io.formats.table import Expected, Table

ID_NAMES = r"(node|vertex)?[_ ]?(id|idx|index)|.*:id(\(.*\))?|node|vertex"
LABEL_NAMES = r"(node_|class_)?labels?|class|target|y"
SPLIT_NAMES = r"(.*_)?(split|set|subset|k?fold|mask|holdout|held_?out|partition|cv)s?(_.*|\d+)?"
MOST_FOLDS = 20
MOST_CLASSES = 100  # in a column of whole numbers that could be a label
MOST_SPLITS = 5
KEY_NAMES = r"[a-z]+[_ ]id"
NODE_LIKE = Expected(
    1, lambda cells: any(re.fullmatch(f"{ID_NAMES}|{LABEL_NAMES}|{KEY_NAMES}", cell.lower()) for cell in cells)
)


def refuse_mixed_rows(sample: Sample, role: str) -> None:
    """A file with no ids is read whole, as features or as labels, so none of its columns may be anything else."""
    table = sample.table
    others = [at for at in range(len(table.names)) if table.names[at] and _could_be_split(sample, at)]
    others += _named_as_no_features(sample) if role == "features" else []
    if others:
        raise InputError(
            f"{table.path} has no ids, so all its columns would be {role}, and {table.describe(others[0])} does "
            "not look like that. Add a column `id`, or move that column to a file of its own."
        )


def _distinct_column(sample: Sample, endpoints: set[str]) -> int | None:
    """Return the column whose values are all different, and are what the edges name. A usual name counts first."""
    table = sample.table
    ending = [at for at, name in enumerate(table.names) if words(name)[-1:] in (["id"], ["name"])]
    named = [*sample.named("id"), *sample.named(ID_NAMES), *ending, *table.row_numbers()]
    unique = list(filter(sample.could_be_ids, dict.fromkeys([*named, *range(min(len(table.names), 8))])))
    shares = {at: len(endpoints.intersection(id_texts(sample.cells[at]))) for at in unique}
    if sample.is_whole and (covering := [at for at in unique if shares[at] == len(endpoints)]):
        return covering[0] if covering[0] in (0, *named) or len(table.names) > 1 < len(endpoints) else None
    fitting = [at for at in unique if at in named or (at == 0 and (shares[at] or not sample.is_whole))]
    return next((at for at in fitting if shares[at]), next(iter(fitting), None))


def find_ids(sample: Sample, role: str, endpoints: set[str]) -> int | None:
    """Return the column of ids, or None if the rows are those of the nodes in order."""
    table = sample.table
    if role != "nodes" and len(table.names) == 1:
        return None
    found = _distinct_column(sample, endpoints)
    if role == "nodes":
        if found is None and not sample.named(ID_NAMES) and any(table.names) and not sample.could_be_ids(0):
            raise InputError(
                f"{table.path} has no column of ids. Add one called `id`; or write the recipe by hand, and name it in "
                "`nodes.id`."
            )
        return next(at for at in (found, *sample.named(ID_NAMES), 0) if at is not None)
    if found is not None and (found == 0 or table.names[found].strip("0123456789")):
        return found
    firsts = id_texts(sample.cells[0])
    pairs = role == "labels" and len(table.names) <= 3 and not sample.has_fractions(0) and not sample.is_flag(0)
    are_nodes = not sample.is_whole or 2 * len(endpoints.intersection(firsts)) > len(set(firsts))
    if sample.named(ID_NAMES) or (pairs and are_nodes):
        raise InputError(
            f"{table.path} lists a node several times, as rows of node and group do. Give each node one row, with its "
            "labels joined by ';', and name that table in `nodes` and the column in `nodes.label`."
        )
    return None


def _cannot_tell(table: Table, what: str, keys: str) -> InputError:
    return InputError(f"{table.path}: {what}. Write the recipe by hand, and say so in {keys}.")


def _find_split(sample: Sample, free: list[int]) -> dict[str, int]:
    """Return the columns as `NodeTable.split` has them."""
    table = sample.table
    worded = [
        at for at in free if {"train", "training"} & sample.values(at) and sample.values(at) <= SPLIT_WORDS.keys()
    ]
    if len(found := sample.named("split") or worded) > 1:
        raise _cannot_tell(table, f"each of {table.describe(*found)} could be the split", "`nodes.split`")
    if found:
        return {"": found[0]}
    masks: dict[str, int] = {}
    for at in free:
        name = mask_of(table.names[at]) or mask_of(f"{table.names[at]}_mask")
        if name and sample.is_flag(at) and masks.setdefault(name, at) != at:
            columns = table.describe(masks[name], at)
            raise _cannot_tell(table, f"each of {columns} could mark the split {name}", f"`nodes.split.{name}`")
    return masks if "train" in masks else {}


def _could_be_split(sample: Sample, column: int) -> bool:
    name = sample.table.names[column]
    if re.fullmatch(SPLIT_NAMES, name, re.IGNORECASE) and len(sample.values(column)) <= MOST_FOLDS:
        return True
    if sample.is_flag(column):  # a bare `valid` is an ordinary word
        return name.lower() != "valid" and bool(mask_of(name) or mask_of(f"{name}_mask"))
    values = sample.values(column) if is_text(sample.cells[column]) else set()
    return len(values) <= MOST_SPLITS and not {"train", "training"}.isdisjoint(values)


def _named_as_no_features(sample: Sample) -> list[int]:
    """Beside `x`, `y` is a coordinate. Alone it is a target."""
    return sample.named(NO_FEATURE_NAMES if sample.named("x") else f"{NO_FEATURE_NAMES}|y")


def _is_key(sample: Sample, column: int) -> bool:
    """Tell whether a column holds ids, as `group_id` and `groupid` do and `humid` does not."""
    if not is_key(sample.table.names[column]) or sample.has_fractions(column) or sample.is_flag(column):
        return False
    return len(sample.values(column)) > min(MOST_CLASSES, len(sample.cells[column]) // 10)  # fewer are categories


def _label_by_name(sample: Sample, free: list[int], ids: int, alone: bool) -> list[int]:
    table = sample.table
    found = [at for at in sample.named(LABEL_NAMES) if at in free and not holds_names(table, at, ids)]
    found = [at for at in found if at in sample.named("label")] or found
    numbers = (sample.cells[at] for at in sample.named("x") if sample.is_numeric(at))
    if any(not (is_list(cells) or holds_number_lists(cells[:100])) for cells in numbers):
        if found and found == sample.named("y"):
            raise _cannot_tell(
                table, "'y' could be the label, or a coordinate like 'x'", "`nodes.label` and `nodes.features`"
            )
        found = [at for at in found if at not in sample.named("y")]
    if not found and alone and (found := sample.named("category")):
        found += [at for at in sample.named(r"is_.*|.*(label|class|target).*") if at in free]
    found = found or [at for at in sample.named(OUTCOME_NAMES) if at in free and len(sample.values(at)) <= MOST_SPLITS]
    if len(found) > 1:
        raise _cannot_tell(table, f"each of {table.describe(*found)} could be the label", "`nodes.label`")
    return found


def _label_by_values(sample: Sample, free: list[int], role: str) -> list[int]:
    """In a table with no names, a label is the one column of text, or what a file of labels holds beside its ids."""
    table = sample.table
    texts = [at for at in free if not sample.is_numeric(at, gaps=True)]
    if not free or (role == "features" and not texts):
        return []
    if len(free) == 1 and (texts or role == "labels" or not sample.has_fractions(free[0])):
        return free
    if role == "labels" and all(map(sample.is_flag, free)):
        return free
    if role == "labels" and any(name and not name.isdigit() for name in table.names):
        raise _cannot_tell(table, f"each of {table.describe(*free)} could be the label", "`nodes.label`")
    if len(classes := [at for at in texts if len(sample.values(at)) < max(4, 0.95 * len(sample.cells[at]))]) == 1:
        return classes
    if ".content" in table.path.suffixes:  # the layout of Cora and its kin
        return free[-1:]
    few = [at for at in (free[0], free[-1]) if not sample.has_fractions(at) and len(sample.values(at)) <= MOST_CLASSES]
    if role == "labels" or classes or few:
        column = table.describe((classes or few or free)[-1])
        raise _cannot_tell(table, f"{column} could be the label, or not", "`nodes.label` and `nodes.features`")
    return []


@dataclass(frozen=True)
class NodeColumns:
    keys: dict[str, Any]
    label: list[int]
    split: dict[str, int]
    free: list[int]  # those that may be features
    split_like: list[int]  # those that could hold a split in some other form

    @classmethod
    def guess(
        cls, sample: Sample, ids: int, role: str, elsewhere: set[str], times: list[int], spell_all: bool
    ) -> "NodeColumns":
        """`elsewhere` has those of "features", "labels" and "split" that other files hold, and `times` are no labels.

        With `spell_all`, the keys name even the columns that `ingest` would find by itself.
        """
        table, spelt = sample.table, sample.spelt
        keys: dict[str, Any] = {} if sample.named("id") == [ids] and not spell_all else {"id": spelt(ids)}
        free = [at for at in range(len(table.names)) if at not in (ids, *table.row_numbers(), *times)]
        split = _find_split(sample, free)
        if split and "split" not in elsewhere and (spell_all or not sample.named("split")):
            keys["split"] = spelt(split[""]) if "" in split else {name: spelt(at) for name, at in split.items()}
        free = [at for at in free if at not in split.values()]
        if "labels" in elsewhere:
            label = [at for at in sample.named(LABEL_NAMES) if not (sample.named("x") and at in sample.named("y"))]
        else:
            label = _label_by_name(sample, free, ids, alone=not spell_all)
            if (
                role == "labels"
                and len(free) > 2
                and all(map(sample.is_flag, free))
                and label == sample.named(OUTCOME_NAMES)
            ):
                label = []  # such as `spam`, among several labels
            has_words = any(name and not name.isdigit() for name in table.names)
            if not label and (role == "labels" or not has_words):
                label = _label_by_values(
                    sample, [at for at in free if not (_could_be_split(sample, at) or _is_key(sample, at))], role
                )
            if label and (spell_all or label != sample.named("label")):
                keys["label"] = spelt(label[0]) if len(label) == 1 else in_runs(sample, label)
        split_like = [at for at in free if at not in label and _could_be_split(sample, at)]
        no_features = {*label, *split_like, *_named_as_no_features(sample), *sample.named(OUTCOME_NAMES)}
        free = [at for at in free if at not in no_features and not _is_key(sample, at)]
        return cls(keys, label, split, [] if "features" in elsewhere or role == "labels" else free, split_like)


def in_runs(sample: Sample, columns: list[int]) -> list[str | int]:
    runs = [[at for _, at in run] for _, run in groupby(enumerate(columns), lambda pair: pair[1] - pair[0])]
    spelt = [list(map(sample.spelt, run)) for run in runs]
    return [item for run in spelt for item in ([f"{run[0]}..{run[-1]}"] if len(run) > 6 else run)]
