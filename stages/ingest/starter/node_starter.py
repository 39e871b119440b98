"""What a starter recipe says of one kind of node, once its files have been guessed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.starter.guess import Guess
from outcrop.stages.ingest.starter.recipe_text import flow
from outcrop.stages.ingest.starter.task import guess_task
from outcrop.stages.ingest.starter.unknown_ends import unknown_ends
from outcrop.stages.io.formats.table import Table

REMARKS = {
    "nodes": "joined by id; the first table lists the nodes",
    "encode": "scales numbers, fills gaps, and expands categories and times; the log says what each column became",
    "unknown_ids": "some edges name an id that `nodes` lacks: drop those edges, add those nodes, or error",
}


def unused_files(folder: Path, paths: Iterable[Path]) -> list[str]:
    return [f"Not used: {flow(str(path.relative_to(folder)))}" for path in paths]


def unused_columns(table: Table, columns: Iterable[int]) -> list[str]:
    names = [table.names[at] or at for at in columns]
    return [f"Not used, of the columns of {flow(table.path.name)}: {flow(names)}"] if names else []


class NodeStarter:
    def __init__(self, folder: Path, guess: Guess, inputs: NodeInputs) -> None:
        self.folder, self.guess, self.keys, self.remarks = folder, guess, dict(guess.keys), dict[Any, str]()
        self.inputs, self.task, self.has_rare_class = inputs, guess_task(inputs), False

    def refuse_lost_features(self) -> None:
        if not self.inputs.features and (could := self.guess.could_hold_features):
            raise InputError(
                f"{self.folder}: no features were found, but {', '.join(could[:8])} could hold them. Save them as "
                "features.npy, or as columns beside the nodes' ids; or write the recipe by hand, with `features`, "
                "which may be `{random: 64}`."
            )

    def add_split(self) -> None:
        """Draw one only where the folder surely has none."""
        guess = self.guess
        if self.inputs.split:
            return
        if guess.could_hold_split:
            raise InputError(
                f"{self.folder}: no split was found, but {', '.join(guess.could_hold_split[:8])} could hold it. Save "
                "the ids as train.csv, val.csv and test.csv, or as a column `split`; or write the recipe by hand, with "
                "`split`, which may be `{train: 0.6, val: 0.2, test: 0.2}`."
            )
        remark = f"no split was found, so these are {'the latest labels' if guess.time_split else 'random shares'}"
        self.add("split", guess.time_split or {"train": 0.6, "val": 0.2, "test": 0.2, "seed": 0}, remark)
        self.has_rare_class = bool(self.task and self.task.has_rare_class)

    def unknown_ids(self, edges: EdgeTable | None) -> str | None:
        """Where most ends of edges are no nodes, a column is likelier wrong, and `ingest` is left to say so."""
        found = unknown_ends(edges, self.inputs.listed[0]) if edges and self.inputs.listed else "none"
        return "add" if found != "none" and self.guess.only_labels else "drop" if found == "some" else None

    def finish(self) -> None:
        if self.task and self.task.zeros_are_unlabelled:
            self.add("unlabelled", [0], "the labels are one-hot, and a row of zeros has no label")
        if "nodes" in self.keys:
            by_row = [key for key in ("features", "labels") if key in self.guess.keys]
            self.remarks |= dict.fromkeys(by_row, "row i belongs to row i of `nodes`, whatever its id")
        self.remarks |= {"encode": REMARKS["encode"]} if "encode" in self.keys else {}
        self.remarks |= {"nodes": REMARKS["nodes"]} if len(self.inputs.listed) > 1 else {}

    def add(self, key: str, value: Any, remark: str) -> None:
        self.keys[key], self.remarks[key] = value, remark

    def unused(self) -> Iterator[tuple[Table, list[int]]]:
        """Yield each table of the nodes, with the columns that are not read."""
        time = self.guess.time_split and not self.inputs.split and self.guess.time_split["time"]
        for each in self.inputs.listed:
            yield each.table, [at for at in each.unused if each.table.names[at] != time]
