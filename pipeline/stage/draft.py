"""A result being built. It appears in the store whole, by one rename, or not at all."""

import copy
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from numpy.typing import DTypeLike

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import checksum, digest, read_json, sync, to_json, write_json
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.stage.protocol import Facts, Outcome
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.store.arrays import ColdArray, Decoded, RawArray
from outcrop.pipeline.store.locks import PROVENANCE, claimed, clear, contents
from outcrop.pipeline.store.result import FORMAT, Result, manifest_checksum
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.tasks.journal import Journal


class Draft(ExitStack):
    """It is built in `folder`, which the caller owns. With `afresh`, it reuses no earlier result or unfinished work."""

    def __init__(
        self,
        store: Store,
        folder: Path,
        identity: dict[str, Any],
        provenance: Provenance,
        afresh: bool,
        journal: Journal,
        waiting: Callable[[], None],
    ) -> None:
        super().__init__()
        self._store, self.key, self._journal, self._waiting = store, folder.name, journal, waiting
        self.identity, self.provenance, self.afresh = identity, provenance, afresh
        self.after_commit: list[Callable[[], None]] = []
        self._pieces: dict[str, dict[str, Any]] = {}
        self._references: dict[str, str] = {}
        self._files: dict[str, list[Any]] = {}
        self._holders: dict[str, Result] = {}  # of the arrays that were adopted
        self._named: list[str] = []  # the arrays that were asked for
        self.path = folder / "result"
        self.path.mkdir(exist_ok=True)
        self.earlier = self._list_earlier()
        self._suffix = ""

    def member(self, name: str) -> "Draft":
        """Return this draft for making the arrays and pieces that `Result.member` gives under this name."""
        view = copy.copy(self)
        view._suffix = f"/{name}"
        return view

    def path_of(self, array: str) -> Path:
        return self.path / (array + self._suffix)

    def _new_array(self, name: str) -> Path:
        self._named.append(name + self._suffix)
        return self.path_of(name)

    def _list_earlier(self) -> list[Result]:
        """List the results of this type, the latest first, but for the one that is being replaced."""
        results = [] if self.afresh else self._store.results(self.key.rpartition("-")[0])
        return sorted((each for each in results if each.key != self.key), key=lambda each: -each.created)

    def lasting_folder(self, name: str, lowest_revision: int) -> Path:
        """Own a folder whose files outlast a failure, for a later run to go on from.

        It is emptied if they were made from other inputs or modules, or by a stage below `lowest_revision`.
        """
        folder = self.enter_context(claimed(self._store.path / "checkpoints" / name, self._waiting, lasting=True))
        if not self._can_go_on(folder, lowest_revision):
            clear(folder)
        write_json(folder / PROVENANCE, self.provenance.record())
        return folder

    def _can_go_on(self, folder: Path, lowest_revision: int) -> bool:
        with suppress(StoreError):
            recorded, now = read_json(folder / PROVENANCE), self.provenance.record()
            return bool(recorded["revision"] >= lowest_revision and recorded | {"revision": now["revision"]} == now)
        # Outcrop 0.1 recorded nothing, and its editions are times.
        saved = min((path.stat().st_mtime for path in contents(folder)), default=0)
        earlier = all(isinstance(each, float) and each <= saved for each in self.provenance.editions.values())
        return earlier and not lowest_revision and not self.provenance.modules

    def raw(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, decoded: Decoded | None = None, most_rows: int = 0
    ) -> RawArray:
        return RawArray.create(self._new_array(name), shape, dtype, decoded, False, most_rows)  # it may have chunks

    def made(self, name: str) -> RawArray:
        """Open an array of a finished piece. What was taken from an earlier result is checked as it is read."""
        holder = self._holders.get(name := name + self._suffix)
        return holder.raw(name) if holder else RawArray.open(self.path / name, None)

    def cold(self, name: str) -> ColdArray:
        return ColdArray(self._new_array(name))

    def refer(self, result: Result, *arrays: str) -> None:
        """Take over the named arrays of an input, or all of them and its pieces, without copying."""
        held = result.references | dict.fromkeys(result.arrays, result.key)
        self._references |= {name: held[name] for name in [each + result.suffix for each in arrays] or held}
        if not arrays:
            self._pieces |= result.pieces

    def refer_without(self, result: Result, *pieces: str) -> None:
        """Take over all of an input but the named pieces, as far as it has them."""
        self.refer(result)
        for name in filter(self._pieces.__contains__, pieces):
            for array in self._pieces.pop(name)["arrays"]:
                self._references.pop(array, None)

    def piece(self, name: str, depends_on: Any, build: Callable[[], Facts], slow: bool = True) -> Facts:
        """Build some arrays, unless an earlier result has them from the same `depends_on`; return their facts.

        This is how new labels or a new split avoid repeating the work on edges and features. If another stage is
        building a `slow` piece, wait for its result. Stages of one type lock in one order, so none deadlocks.
        For what is read from an input, `depends_on` has that input's `contents`, which change if it is replaced.
        Tasks that `build` only declares run at the stage's next `tasks.wait`, and at the latest before the commit.
        """
        name += self._suffix
        revised = [revision] if (revision := self.provenance.stage.revision) else []
        key = digest([self.identity["use"], self.identity["version"], name, depends_on, *revised])
        with self._journal.scope(name) as begun:
            piece = None if begun else self._find_piece(name, key)
            if not piece and slow and not self.afresh:
                self.enter_context(self._store.work_on(f"piece-{key}", self._waiting))
                self.earlier = self._list_earlier()
                piece = None if begun else self._find_piece(name, key)
            if not piece:
                first = len(self._named)
                facts = build()
                piece = {"key": key, "arrays": sorted(self._named[first:]), "facts": facts}
        self._pieces[name] = piece
        return piece["facts"]

    def _find_piece(self, name: str, key: str) -> dict[str, Any] | None:
        for earlier in self.earlier:
            piece = earlier.pieces.get(name, {})
            held = piece.get("key") == key and set(piece["arrays"]) <= set(earlier.arrays)
            if held and self._adopt(earlier, piece["arrays"]):
                return piece
        return None

    def _adopt(self, earlier: Result, arrays: list[str]) -> bool:
        """Hard-link an earlier result's arrays, so that either result can be deleted without the other.

        They are not read: their checksums come along, and are checked at their first use.
        """
        folders = tuple(f"{array}/" for array in arrays)
        files = {name: entry for name, entry in earlier.guard.files.items() if name.startswith(folders)}
        try:
            for name, (size, _) in files.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(earlier.path / name, self.path / name)
                if (self.path / name).stat().st_size != size:
                    raise StoreError(name)
        except (OSError, StoreError):  # no links on this file system, or the piece is damaged: build it anew
            for array in arrays:
                shutil.rmtree(self.path / array, ignore_errors=True)
            return False
        self._files |= files
        self._holders |= dict.fromkeys(arrays, earlier)
        return True

    def commit(self, kinds: list[str], origin: dict[str, Any], outcome: Outcome) -> Result:
        for path, entry in self._journal.written().items():
            if path.is_relative_to(self.path) and path.exists():
                self._files[path.relative_to(self.path).as_posix()] = entry
        for folder in {each.parents[1] for each in self.path.glob("*/*/zarr.json")}:  # of members' arrays
            write_json(folder / "zarr.json", {"zarr_format": 3, "node_type": "group"})
        with Threads(4, "io") as pool:
            list(pool.map(self._seal, self.path.rglob("*")))
        for each in self.provenance.inputs.values():
            each.check_in_place()
        references = {name: key for name, key in self._references.items() if not (self.path / name).exists()}
        manifest: dict[str, Any] = {
            "format": FORMAT,
            "identity": self.identity,
            "kinds": kinds,
            "created": time.time(),
            **self.provenance.record(),
            "origin": origin,
            "facts": outcome.facts,
            "metrics": outcome.metrics,
            "user_files": outcome.files,
            "pieces": self._pieces,
            "references": references,
            "files": dict(sorted(self._files.items())),
        }
        manifest["edition"] = self._edition(json.loads(to_json(manifest)))
        manifest["checksum"] = manifest_checksum(json.loads(to_json(manifest)))
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"outcrop": manifest}}
        write_json(self.path / "zarr.json", group)
        sync(self.path)
        target = self._store.folder(self.key)
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            target.rename(self.path.with_suffix(".replaced"))
        self.path.rename(target)
        sync(target.parent)
        for call in self.after_commit:
            call()
        return Result(target)

    def _edition(self, manifest: dict[str, Any]) -> str | float:
        """Unless it was forced, a result that comes out the same keeps its edition, so what was built on it stays.

        Arrays and facts that it gains are no difference, since nothing was built on them.
        """
        if self.afresh:
            return uuid4().hex
        with suppress(StoreError):
            old = self._store.find(self.key)
            if old and not self.provenance.replaced_input(old):
                held = {"facts": old.facts, "references": old.references, "files": old.guard.files}
                if all(entries.items() <= manifest[part].items() for part, entries in held.items()):
                    return old.edition
        return digest([manifest[part] for part in ("built_on", "facts", "metrics", "references", "files")])

    def _seal(self, path: Path) -> None:
        name = path.relative_to(self.path).as_posix()
        if path.is_file() and name not in self._files:
            self._files[name] = [path.stat().st_size, checksum(path)]
        sync(path)


class FollowerDraft(Draft):
    """That of a rank other than the leader. It lies in scratch, takes no lock in the store, and is never committed."""

    def lasting_folder(self, name: str, lowest_revision: int) -> Path:
        """Return the leader's folder, to be read once the leader has said what is in it."""
        return self._store.path / "checkpoints" / name

    def piece(self, name: str, depends_on: Any, build: Callable[[], Facts], slow: bool = True) -> Facts:
        return super().piece(name, depends_on, build, slow=False)
