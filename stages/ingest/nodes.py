"""The node table: which of its columns mean what."""

from dataclasses import dataclass

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.formats.opening import open_table
from outcrop.stages.ingest.formats.table import Expected, Table
from outcrop.stages.ingest.keys import NodeFile

USUAL_NAMES = ("id", "label", "split", "node", "node_id", "nodeid")


def open_node_table(file: NodeFile) -> Table:
    given = (file.id, file.split, *(file.label or ()), *(file.features or ()))
    known = {*USUAL_NAMES, *(name.lower() for name in given if isinstance(name, str))}
    table = open_table(file, Expected(1, lambda cells: not known.isdisjoint(map(str.lower, cells))))
    if table.header_is_doubtful:
        raise InputError(
            f"{table.path}: the first row could be a header or a node. Set `nodes.header` to true or false."
        )
    return table


@dataclass(frozen=True)
class NodeTable:
    table: Table
    id: int
    label: list[int]
    split: int | None
    features: list[int]

    @classmethod
    def open(cls, file: NodeFile, *, labels: bool, split: bool) -> "NodeTable":
        """`labels` and `split` say whether to look for those columns by their usual names."""
        table = open_node_table(file)

        def find(key: str, given: str | int | None, usual: bool) -> int | None:
            return table.column(given, f"nodes.{key}") if given is not None else table.find(key) if usual else None

        ids, splits = find("id", file.id, True), find("split", file.split, split)
        usual_label = table.find("label")
        by_position = not any(table.names) and (file.label or file.features or file.split is not None)
        if ids is None and not (by_position or (len(table.names) == 1 and usual_label is None and splits is None)):
            raise InputError(
                f"{table.path} has no column named 'id'; it has {table.describe(*range(len(table.names)))}. Name the "
                "column in `nodes.id`, or give its position from 0."
            )
        taken = {column for column in (ids or 0, splits, table.find("split")) if column is not None}
        label = table.columns(file.label or (), "nodes.label", taken)
        if file.label is None and usual_label is not None and labels:
            label = [usual_label]
        taken |= {*label, *([] if usual_label is None else [usual_label])}
        features = table.columns(file.features or (), "nodes.features", taken)
        if clash := sorted(set(features) & set(label)) or (ids is None and [0] * (0 in (splits, *label, *features))):
            raise InputError(
                f"{table.path}: {table.describe(clash[0])} is two of `id`, `label`, `split` and `features`. "
                "Check those keys of `nodes`; positions count from 0."
            )
        return cls(table, ids or 0, label, splits, features)

    def describe(self) -> list[str]:
        table, split = self.table, [] if self.split is None else [self.split]
        used = {"id in": [self.id], "label in": self.label, "split in": split, "features in": self.features}
        unused = sorted(set(range(len(table.names))).difference(*used.values()))
        words = [
            f"{key} {table.describe(*columns)}" for key, columns in (used | {"not read:": unused}).items() if columns
        ]
        if table.header_is_guess:
            words.append("the first row was taken for a header; if it is a node, set `nodes.header: false`")
        return [f"{table.path.name}: {'; '.join(words)}"]
