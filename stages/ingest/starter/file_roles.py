"""What each file in a folder holds, by the words in its name."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.readers import READERS, TEXT, open_table, reader_of
from outcrop.stages.io.text.lines import COMPRESSIONS, NUMBER

# A file has the first role that a word of its name fits.
ROLES = {
    "other": r"readme|licen[cs]e|predictions?|store|requirements|edge_(feat\w*|attr|weights?|labels?|types?)|names",
    "edges": r"edges?|edge_?list|links?|cites|adj(acency)?|mtx|konect|out|relationships",
    "train": r"train(ing)?(set|ids?|idx)?",
    "val": r"(val|valid|validation|dev)(set|ids?|idx)?",
    "test": r"test(set|ids?|idx)?",
    "splits": r"splits?|masks?|folds?",
    "features": r"feat|feats|features?|x|emb|embeddings?|attributes",
    "labels": r"labels?|y|targets?",
    "nodes": r"nodes?|vertices|content",
    "classes": r"class(es)?|groups?",  # labels, if it has ids and nothing else has labels
}
READ = ("edges", *SPLITS, "features", "labels", "nodes")
SUFFIXES = [".csv", ".tsv", ".txt", ".mtx", ".konect", ".cites", ".content", ".edges", ".el", ".edgelist", ".emb"]
SUFFIXES += [suffix for reader in READERS.values() for suffix in reader.suffixes]
# Whatever such a file is called, it may hold features.
OPAQUE = (
    *(".npy", ".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".hdf5", ".bin", ".zarr", ".safetensors"),
    *(".feather", ".arrow", ".orc", ".avro", ".json", ".jsonl", ".xlsx", ".rds"),
)


def _has_word(path: Path, words: str) -> bool:
    name = re.sub(r"[^a-z]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.name).lower())
    return re.search(f"(^|_)({words})(_|$)", name) is not None


def _roles(path: Path) -> list[str]:
    return [role for role, words in ROLES.items() if _has_word(path, words)]


def _role(path: Path) -> str | None:
    return next(iter(_roles(path)), None)


def _readable(path: Path) -> bool:
    suffix = Path(path.stem).suffix if path.suffix.lower() in COMPRESSIONS else path.suffix
    if path.is_dir() or path.name.startswith("out.") or suffix.lower() in SUFFIXES:
        return True
    with suppress(InputError):
        return reader_of(File(path=path)) is not TEXT
    return False


def _first_row(path: Path) -> list[str]:
    with suppress(InputError):
        table = open_table(File(path=path), Expected(1))
        return [str(cell) for cells in table.head(range(min(16, len(table.names))), 1) for cell in cells.to_pylist()]
    return []


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))


@dataclass(frozen=True)
class Files:
    by_role: dict[str, Path]
    unused: list[Path]

    @classmethod
    def find(cls, folder: Path) -> "Files":
        paths = []
        for path in visible(folder):
            inside = visible(path) if path.is_dir() and _role(path) == "splits" else []
            paths += inside if any(_role(each) in SPLITS for each in inside) else [path]
        readable = list(filter(_readable, paths))
        found = {role: [path for path in readable if _role(path) == role] for role in READ}
        found["edges"] = found["edges"] or [path for path in readable if _role(path) is None and path.is_file()]
        if not (found["labels"] or found["nodes"]):
            found["labels"] = [path for path in readable if _role(path) == "classes" and len(_first_row(path)) > 1]
        _check(folder, found)
        by_role = {role: fitting[0] for role, fitting in found.items() if fitting}
        return cls(by_role, [path for path in paths if path not in by_role.values()])

    def could_hold_features(self) -> list[str]:
        def could(path: Path) -> bool:
            if (role := _role(path)) is None and path.suffix.lower() not in OPAQUE:
                numbers = list(filter(NUMBER.fullmatch, _first_row(path)[1:])) if _readable(path) else []
                return len(numbers) > 1 or not all(map(str.isdigit, numbers))
            return role in (None, "features", "nodes") and path.stem.lower() not in ("meta", "metadata", "config")

        return [path.name for path in self.unused if could(path)]

    def could_hold_split(self) -> list[str]:
        other = r"roles?|holdout|eval|partitions?"
        return [path.name for path in self.unused if _role(path) in ("splits", *SPLITS) or _has_word(path, other)]


def _check(folder: Path, found: dict[str, list[Path]]) -> None:
    for role, fitting in found.items():
        key = f"split.{role}" if role in SPLITS else role
        if parts := [path.name for path in fitting if role in SPLITS and {"features", "labels"} & set(_roles(path))]:
            raise InputError(
                f"{folder}: {parts[0]} seems to hold the features or labels of one split. Join those of all splits, "
                "for `features` and `labels`, and list each split's ids in a file, for `split`."
            )
        if len(fitting) > 1:
            raise InputError(
                f"{folder} has several files that could hold the {role}: {', '.join(path.name for path in fitting)}. "
                f"Move the others away, or write the recipe by hand and name one in `{key}`."
            )
    if not found["edges"]:
        raise InputError(
            f"{folder} has no file of edges and no data set. Name it as in edges.csv, edges.parquet or edges.npy."
        )
