"""What a rank is told when it starts. It is a new interpreter, so the user's classes and functions travel too."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import digest
from outcrop.pipeline.memory.shares import Share
from outcrop.pipeline.stage.assignment import Assignment
from outcrop.pipeline.stage.code_digest import is_library
from outcrop.pipeline.stage.given_code import all_given, giving
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.stage.registry import find_use
from outcrop.pipeline.store.store import Store

RANK_FOLDER = "rank"  # how the folders begin that last only as long as a rank


def _pickled(code: Any) -> bytes | str:
    """Return a class or a function as this process has it, whatever its file holds by now; or else why it cannot go."""
    own = [module for name, module in sys.modules.copy().items() if name != "__main__" and not is_library(name)]
    for copied in (own, []):
        with ExitStack() as stack:
            try:
                for module in {getattr(each, "__name__", ""): each for each in copied}.values():
                    if sys.modules.get(getattr(module, "__name__", "")) is module and "__spec__" in vars(module):
                        cloudpickle.register_pickle_by_value(module)
                        stack.callback(cloudpickle.unregister_pickle_by_value, module)
                return bytes(cloudpickle.dumps(code))
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
    return problem


class _GivenCode(Mapping[str, Any]):
    """Each is unpickled when it is first asked for, since this stage may have no use for it."""

    def __init__(self, codes: Mapping[str, Any]) -> None:
        self._pickles, self._loaded = {name: _pickled(code) for name, code in codes.items()}, dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if isinstance(data := self._pickles[name], str):
            raise InputError(
                f"{name.partition('@')[0]} cannot be sent to the ranks ({data}). Put it in a module and name it as "
                '"module:Name", or set `resources.trainers` to 1.'
            )
        if name not in self._loaded:
            self._loaded[name] = pickle.loads(data)
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pickles)

    def __len__(self) -> int:
        return len(self._pickles)


class Parcel:
    """An assignment, packed. A user's stage is imported from its module again before its keys are unpickled."""

    def __init__(self, assignment: Assignment) -> None:
        use, stage, inputs = assignment.provenance.use, assignment.stage, assignment.provenance.inputs
        self._use, self._checksums, self._codes = (use.name, use.folder), use.checksums, _GivenCode(all_given())
        self._rest = cloudpickle.dumps(
            (vars(assignment) | {"provenance": None, "stage": None}, stage.__getstate__(), inputs)
        )

    @contextmanager
    def opened(self) -> Iterator[Assignment]:
        use = replace(find_use(*self._use), checksums=self._checksums)
        with giving(self._codes), use.importable():
            fields, state, inputs = pickle.loads(self._rest)
            (stage := use.type.__new__(use.type)).__setstate__(state)
            yield Assignment(**fields | {"provenance": Provenance(use, stage, inputs), "stage": stage})


@dataclass(frozen=True)
class Orders:
    rank: int
    share: Share
    meeting: Path  # a new file that all ranks see, in which they find each other
    host: str  # the address at which it listens
    title: str
    store: Store
    key: str
    parcel: Parcel

    @property
    def scratch(self) -> Path:
        """The names of one run's folders differ only in their last four digits."""
        name = f"{RANK_FOLDER}-{digest(str(self.meeting))[:-4]}{self.rank:04x}"
        return self.store.scratch_of(self.key, self.share.scratch).with_name(name)

    @property
    def workplace(self) -> Path:
        """Return where the leader builds. It holds the lock itself, so no later run can write beside it."""
        return self.store.path / "unfinished" / f"{RANK_FOLDER}-{digest(self.key)}"

    @property
    def folders(self) -> list[Path]:
        return [self.scratch] if self.rank else [self.scratch, self.workplace]
