"""Tables that list pairs of a stored graph's nodes by id, each perhaps with a relation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import InputError, Result, suggest
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import relation_names
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.column_names import find_endpoints, find_type, is_attribute
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.io.formats.table import Expected, Table
from outcrop.stages.io.ids.id_lists import stored_nodes
from outcrop.stages.io.ids.node_set import Index, NodeSet
from outcrop.stages.io.ids.numeric_ids import as_integers
from outcrop.stages.io.readers import open_array, open_table, reader_of

RELATION = "relation", "rel", "relationship", "predicate", "edge_type", "type", "r"  # the likeliest name first
ROW_IDS = "id", "index", "row", "row_id"
SAMPLE = 256  # rows that tell which column has the relations


@dataclass(frozen=True)
class _Wanted:
    key: str  # of the recipe
    file: PairFile
    types: tuple[str, str]  # the names of the ends' node types
    relations: Sequence[int] | Sequence[str]  # their names; none if they are not read
    ingested: dict[str, str | int]  # the columns that `edges.src`, `edges.dst` and `edges.relation` named

    def named(self, names: list[str]) -> dict[str, int | None]:
        """Return the columns that a header shows to be `src` and `dst`, and `relation`."""
        lower = [name.lower() for name in names]
        spelt = {key: name.lower() for key, name in self.ingested.items() if isinstance(name, str)}
        known = {key: lower.index(name) for key, name in spelt.items() if name in lower}
        by_type = [find_type(names, each) if self.types[0] != self.types[1] else None for each in self.types]
        ways = [known.get("src"), known.get("dst")], by_type, find_endpoints(names) or [None, None]
        src, dst = max(ways, key=lambda way: sum(at is not None for at in way))
        usual = next((lower.index(name) for name in RELATION if name in lower), None)
        return {"src": src, "dst": dst, "relation": known.get("relation", usual)}

    @property
    def ends_came_first(self) -> bool:
        """Tell whether nothing speaks against the graph's own table having begun with `src` and `dst`."""
        places = {at: key for key, at in self.ingested.items() if isinstance(at, int)}
        return all(key == {0: "src", 1: "dst"}.get(at, "relation") for at, key in places.items())

    def is_header(self, cells: list[str]) -> bool:
        given = {each.lower() for each in (self.file.src, self.file.dst, self.file.relation) if isinstance(each, str)}
        found = self.named(cells)
        return None not in (found["src"], found["dst"]) or bool(given & set(map(str.lower, cells)))

    def numbers(self, cells: pa.Array) -> np.ndarray:
        """Return the number of each cell's relation, or -1."""
        coded = pc.dictionary_encode(cells.cast(pa.large_string()).fill_null(""))
        values = coded.dictionary.to_pylist()
        if isinstance(self.relations[0], int):
            whole = (as_integers(coded.dictionary[at : at + 1]) for at in range(len(values)))
            values = [each and each[0].as_py() for each in whole]
        found = pc.index_in(pa.array(values, (names := pa.array(self.relations)).type), names).fill_null(-1)
        numbers: np.ndarray = found.to_numpy()[coded.indices.to_numpy()]
        return numbers


def _ingested_columns(graph: Result) -> dict[str, str | int]:
    while graph.use != "ingest":
        if not (earlier := next(graph.inputs(), None)):
            return {}
        graph = earlier
    keys = graph.identity["parameters"].get("edges")
    keys = keys if isinstance(keys, dict) else {}
    return {key: keys[key] for key in ("src", "dst", "relation") if keys.get(key) is not None}


def _dense(file: PairFile) -> Array:
    if not isinstance(array := open_array(file), Array):
        raise InputError(f"{file.path} is a sparse matrix, whose entries have no order. Give a row for each pair.")
    return array


def _open(wanted: _Wanted, indexes: Sequence[Index]) -> Table:
    file, expected = wanted.file, Expected(2, wanted.is_header)
    if reader_of(file).array:
        array, width = _dense(file), 2 + bool(wanted.relations)
        if len(array.shape) != 2 or width not in array.shape:
            raise InputError(
                f"{array.path} has shape {array.shape}, and `{wanted.key}` is ({width}, N) or (N, {width}). Reshape it."
            )
        return ArrayTable(array.transposed() if array.shape[0] == width and array.shape != (3, 3) else array)
    table = open_table(file, expected)
    if table.layout.header_is_guess and indexes[0].find(pa.array(table.names[:1], pa.large_string()))[0] >= 0:
        return open_table(file.model_copy(update={"header": False}), expected)
    return table


def _relation_column(table: Table, wanted: _Wanted, free: list[int]) -> int:
    """Triples come as `head, relation, tail` and as `src, dst, relation`, so where no name tells, the values must."""
    heads = table.head(free, SAMPLE) if 0 < len(free) < 16 else []
    fitting = [
        at
        for at, cells in zip(free, heads, strict=False)
        if not pa.types.is_nested(cells.type) and 2 * (wanted.numbers(cells) >= 0).sum() >= len(cells)
    ]
    if len(fitting) != 1:
        cause = "several columns could hold" if fitting else "no column seems to hold"
        raise InputError(
            f"{table.path}: the model scores each pair under a relation, and {cause} those. Give it a column "
            f"`relation`, or name one in `{wanted.key}.relation`."
        )
    return fitting[0]


def _columns(table: Table, wanted: _Wanted) -> list[int]:
    """Return those of `src`, `dst` and any `relation`."""
    keys = ["src", "dst", *["relation"] * bool(wanted.relations)]
    given = {key: getattr(wanted.file, key) for key in keys}
    found = {key: table.column(name, f"{wanted.key}.{key}") for key, name in given.items() if name is not None}
    for key, at in wanted.named(table.names).items():
        found |= {key: at} if key in keys and key not in found and at is not None and at not in found.values() else {}
    free = [at for at in range(len(table.names)) if at not in (*found.values(), *table.row_numbers())]
    if wanted.relations and "relation" not in found:
        found["relation"] = _relation_column(table, wanted, free)
        free.remove(found["relation"])
    lacking = [key for key in keys if key not in found]
    if len(free) > len(lacking) and any(table.names):
        free = [at for at in free if not (is_attribute(table.names[at]) or table.names[at].lower() in ROW_IDS)]
    unsure = table.reordered or (len(free) > len(lacking) and (any(table.names) or not wanted.ends_came_first))
    if (lacking and (len(free) < len(lacking) or unsure)) or len(set(found.values())) < len(found):
        raise InputError(
            f"{table.path}: cannot tell the two nodes of a pair among {table.describe(*range(len(table.names)))}. Call "
            f"their columns `src` and `dst`, or name them in `{wanted.key}.src` and `{wanted.key}.dst`."
        )
    found |= dict(zip(lacking, free, strict=False))
    return [found[key] for key in keys]


def _relations(cells: pa.Array, table: Table, column: int, first: int, wanted: _Wanted) -> np.ndarray:
    if (numbers := wanted.numbers(cells)).min(initial=0) < 0:
        name = cells[at := int(numbers.argmin())].as_py()
        advice = suggest(str(name), map(str, wanted.relations[:200]))
        raise InputError(f"{table.cell_place(column, first, at)}: unknown relation {name!r}. {advice}")
    return numbers


def _rows_of(wanted: _Wanted, ends: Sequence[NodeSet], folder: Path, room: int) -> DiskArray:
    indexes, spool = list(map(Index, ends)), Spool(folder, np.int32, room // 4, (3,))
    columns = _columns(table := _open(wanted, indexes), wanted)
    note(f"{table.path.name}: from {table.describe(columns[0])} to {table.describe(columns[1])}")
    for first, (src, dst, *relation) in table.read(columns, room // 2):
        pairs = np.zeros((len(src), 3), np.int32)
        pairs[:, 0], pairs[:, 1] = indexes[0].rows(src, table, first), indexes[-1].rows(dst, table, first)
        pairs[:, 2] = _relations(relation[0], table, columns[2], first, wanted) if relation else 0
        spool.append(pairs)
    for remark in table.remarks():
        note(remark)
    return spool.close()


def read_pairs(tasks: Tasks, graph: Result, file: PairFile, key: str, ends: Sequence[int], relations: int) -> DiskArray:
    """Return a table's pairs in its order, as `graph.pairs` describes them. There may be none.

    `key` names the table in the recipe. `ends` are the node types of src and dst. With no `relations`, none is read.
    """
    types, sets = node_types(graph), list[NodeSet]()
    for end in dict.fromkeys(ends):
        with tasks.scope(f"{key}, {'dst' if sets else 'src'}"):
            sets.append(nodes := stored_nodes(tasks, types[end].cold("ids")))
        if name := types[end].facts.get("name"):
            sets[-1] = replace(nodes, origin=f"those of the type {name!r}")
    if file.relation is not None and not relations:
        raise InputError(f"the model scores a pair alike under any relation. Remove `{key}.relation`.")
    names = relation_names(graph) or list(range(relations))
    src, dst = (types[end].facts.get("name", "") for end in ends)
    wanted = _Wanted(key, file, (src, dst), names[:relations], _ingested_columns(graph))
    fixed = sum(each.index_bytes for each in sets) + _working_bytes(file)
    return tasks.run_one(f"reading {key}", partial(_rows_of, wanted, sets, tasks.scratch), fixed=fixed, useful=32 * MIB)


def _working_bytes(file: PairFile) -> int:
    return (_dense(file) if reader_of(file).array else open_table(file, Expected(2))).working_bytes
