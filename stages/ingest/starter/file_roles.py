"""What each file in a folder holds, by the words in its name. Edges with an unusual name are found by their columns."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.edges.edge_table import MOST_CANDIDATES
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.column_names import find_endpoints, name_one_kind, words
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.readers import READERS, TEXT, open_table, reader_of
from outcrop.stages.io.text.lines import COMPRESSIONS, NUMBER

# A file has the first role that a word of its name fits.
ROLES = {
    "other": r"readme|licen[cs]e|predictions?|submission|solution|store|requirements|names"
    r"|edge_(feat\w*|attr|weights?|labels?|types?)|^top(_new)*_parquet",
    "edges": r"edges?|edge_?list|links?|cites|adj(acency)?|mtx|konect|out|relationships",
    "train": r"train(ing)?(set|ids?|idx)?",
    "val": r"(val|valid|validation|dev)(set|ids?|idx)?",
    "test": r"test(set|ids?|idx)?",
    "splits": r"splits?|masks?|folds?",
    "features": r"feat|feats|features?|x|emb|embeddings?|attributes",
    "labels": r"labels?|y|targets?|outcomes?|ground_truth",
    "nodes": r"nodes?|vertices|content",
    "classes": r"class(es)?|groups?",  # labels, if it has ids and nothing else has labels
}
READ = ("edges", *SPLITS, "features", "labels", "nodes")
JOINED = ("features", "nodes")
EDGE_TABLES = (
    r"trans(action|fer)s?|payments|follow(s|ers)|friend(s|ships)|calls|messages|citations|(interac|connec|rela)tions"
)
SUFFIXES = [".csv", ".tsv", ".txt", ".mtx", ".konect", ".cites", ".content", ".edges", ".el", ".edgelist", ".emb"]
SUFFIXES += [suffix for reader in READERS.values() for suffix in reader.suffixes]
# Whatever such a file is called, it may hold features.
OPAQUE = (
    *(".npy", ".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".hdf5", ".bin", ".zarr", ".safetensors"),
    *(".feather", ".arrow", ".orc", ".avro", ".json", ".jsonl", ".xlsx", ".rds"),
)


def _has_word(path: Path, pattern: str) -> bool:
    name = re.sub(r"[^a-z]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.name).lower())
    return re.search(f"(^|_)({pattern})(_|$)", name) is not None


def _roles(path: Path) -> list[str]:
    return [role for role, pattern in ROLES.items() if _has_word(path, pattern)]


def role_of(path: Path) -> str | None:
    return next(iter(_roles(path)), None)


def is_readable(path: Path) -> bool:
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


def _signs_of_edges(path: Path) -> int:
    """Count what speaks for a table of edges: its name, its header, and two columns that draw on the same values."""
    with suppress(InputError):
        sample = Sample.of(open_table(File(path=path), Expected(1)))
        names = sample.table.names[:MOST_CANDIDATES]
        values = [set(id_texts(sample.cells[at])) for at in range(len(names)) if not sample.has_fractions(at)]
        many = [each for each in values if len(each) ** 2 >= max(16, len(sample.cells[0]))]
        shared = any(4 * len(one & other) > max(len(one), len(other)) for one, other in combinations(many, 2))
        named = find_endpoints(names) or any(map(named_as_ends, pairwise(names)))
        return 2 * _has_word(path, EDGE_TABLES) + 2 * bool(named) + shared + (not sample.could_be_ids(0))
    return 0


def named_as_edges(path: Path) -> bool:
    return role_of(path) == "edges" or _has_word(path, EDGE_TABLES)


def named_as_ends(names: tuple[str, str]) -> bool:
    """Such as `sender` and `receiver`, or `from_account` and `to_account`."""
    one, other = map(words, names)
    return name_one_kind(*names) or bool(one and other and one[1:] == other[1:] and find_endpoints([one[0], other[0]]))


def _likeliest_edges(paths: list[Path]) -> list[Path]:
    """Choose among the files and folders whose names have no role. Where nothing tells, return all the files."""
    files = list(filter(Path.is_file, paths))
    if files == paths and len(paths) < 2:
        return files
    signs = {path: _signs_of_edges(path) for path in paths}
    best = [path for path in paths if signs[path] == max(signs.values()) > 0]
    return best if len(best) == 1 else files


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
            inside = visible(path) if path.is_dir() and role_of(path) == "splits" else []
            paths += inside if any(role_of(each) in SPLITS for each in inside) else [path]
        readable = list(filter(is_readable, paths))
        found = {role: [path for path in readable if role_of(path) == role] for role in READ}
        found["edges"] = found["edges"] or _likeliest_edges([path for path in readable if role_of(path) is None])
        if not (found["labels"] or found["nodes"]):
            found["labels"] = [path for path in readable if role_of(path) == "classes" and len(_first_row(path)) > 1]
        _check(folder, found)
        by_role = {role: min(fitting, key=lambda path: len(path.stem)) for role, fitting in found.items() if fitting}
        return cls(by_role, [path for path in paths if path not in by_role.values()])

    def other_tables(self) -> dict[Path, str]:
        """Return the unused files that may be further tables with ids, each with its role if it has one."""
        roles = {path: role_of(path) or "" for path in self.unused if is_readable(path)}
        return {path: role for path, role in roles.items() if role in ("", "splits", *JOINED)}

    def refuse_rivals(self, folder: Path) -> None:
        """Of several files with one role, each must have been taken as a table to join."""
        for role in JOINED:
            if rivals := [path for path in self.unused if role_of(path) == role and is_readable(path)]:
                raise _several(folder, role, [self.by_role[role], *rivals])

    def could_hold_features(self) -> list[str]:
        def could(path: Path) -> bool:
            if (role := role_of(path)) is None and path.suffix.lower() not in OPAQUE:
                numbers = list(filter(NUMBER.fullmatch, _first_row(path)[1:])) if is_readable(path) else []
                return len(numbers) > 1 or not all(map(str.isdigit, numbers))
            return role in (None, "features", "nodes") and path.stem.lower() not in ("meta", "metadata", "config")

        return [path.name for path in self.unused if could(path)]

    def could_hold_split(self) -> list[str]:
        other = r"roles?|holdout|eval|partitions?"
        return [path.name for path in self.unused if role_of(path) in ("splits", *SPLITS) or _has_word(path, other)]


def _several(folder: Path, role: str, paths: list[Path]) -> InputError:
    return InputError(
        f"{folder} has several files that could hold the {role}: {', '.join(path.name for path in paths)}. Move the "
        "parts of each table into a folder of their own, and other files away; or write the recipe by hand and name "
        f"one in `{'split.' * (role in SPLITS)}{role}`."
    )


def _check(folder: Path, found: dict[str, list[Path]]) -> None:
    for role, fitting in found.items():
        if parts := [path.name for path in fitting if role in SPLITS and {"features", "labels"} & set(_roles(path))]:
            raise InputError(
                f"{folder}: {parts[0]} seems to hold the features or labels of one split. Join those of all splits, "
                "for `features` and `labels`, and list each split's ids in a file, for `split`."
            )
        if len(fitting) > 1 and role not in JOINED:
            raise _several(folder, role, fitting)
    if not found["edges"]:
        raise InputError(
            f"{folder} has no file of edges and no data set. Name it as in edges.csv, edges.parquet or edges.npy."
        )
