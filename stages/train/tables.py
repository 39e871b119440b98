"""A model's tables during training. The session holds them, and a checkpoint streams them to files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.files import sync
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.state_files import Rows
from outcrop.stages.nn.lowering.tables import TableFacts
from outcrop.stages.nn.table_rows import by_position, release
from outcrop.stages.runtime.program.tables import BEST, MOMENTS, ROWS, part_of, spool_bytes
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.session import Session

Files = dict[str, Path]  # by part and weight, as in "moment 1 of embedding.weight". Each has float32 rows by position


def _key(table: TableFacts, part: str) -> str:
    return f"{part} of {table.weight}"


class Tables:
    """Those that the workload reads. Any other keeps its first rows, as a weight with no gradient does in torch."""

    def __init__(self, model: Model, workload: Workload, session: Session) -> None:
        self._session, self._held, self._room = session, workload.tables, spool_bytes(model.table_bytes)
        self._tables = [each for each in model.tables.values() if each.activation in self._held]
        session.reserve(self._room)

    def __bool__(self) -> bool:
        return bool(self._tables)

    def _having(self, *parts: str) -> Iterator[tuple[TableFacts, str, str]]:
        """Yield each table with each of these parts that it has, and that part's activation."""
        named = ((table, part, part_of(table.activation, part)) for table in self._tables for part in parts)
        return (each for each in named if each[2] in self._held)

    def first_rows(self, context: Context, first: Mapping[str, Rows]) -> dict[str, DiskArray]:
        """Order them for `load`. This needs the budget, so it comes before the session is prepared."""
        return {_key(table, ROWS): by_position(context, table, first[table.weight]) for table in self._tables}

    def arrays(self, files: Files) -> dict[str, DiskArray]:
        shapes = {
            _key(table, part): (table.shape[0], table.width) for table, part, _ in self._having(ROWS, BEST, *MOMENTS)
        }
        return {key: DiskArray(path, np.dtype(np.float32), shapes[key]) for key, path in files.items()}

    def load(self, context: Context, arrays: Mapping[str, DiskArray]) -> None:
        """Moments that are not given start at zero."""
        for table, part, name in self._having(ROWS, BEST, *MOMENTS):
            if (rows := arrays.get(_key(table, part))) is not None:
                self._session.fill_table(name, rows)
                release(context, rows)
            elif part in MOMENTS:
                self._session.fill_table(name, None)

    def keep_best(self) -> None:
        for table, _, name in self._having(BEST):
            self._session.fill_table(name, table.activation)

    def restore_best(self) -> None:
        for table, _, name in self._having(BEST):
            self._session.fill_table(table.activation, name)

    def _saved(self, with_best: bool) -> Iterator[tuple[TableFacts, str, str]]:
        return self._having(ROWS, *MOMENTS, *[BEST] * with_best)

    def send(self, with_best: bool) -> None:
        """Give this rank's rows to rank 0, which calls `save` meanwhile."""
        for _, _, name in self._saved(with_best):
            self._session.read_table(name, lambda _: None)

    def save(self, folder: Path, with_best: bool) -> dict[str, str]:
        """Write files that are named by their checksums, and return those names."""
        names = {}
        for table, part, name in self._saved(with_best):
            spool = Spool(folder, np.float32, self._room, (table.width,))
            self._session.read_table(name, spool.append)
            saved = spool.close()
            sync(saved.path.replace(folder / saved.checksum))
            names[_key(table, part)] = saved.checksum
        return names

    def kept(self, files: Files, best: bool) -> dict[str, DiskArray]:
        """Pick from what was saved each table's last rows, or its `best`."""
        arrays = self.arrays(files)
        last = {table.weight: arrays[_key(table, ROWS)] for table in self._tables}
        return last | {table.weight: arrays[_key(table, BEST)] for table, _, _ in self._having(*[BEST] * best)}
