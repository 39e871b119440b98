"""The stage protocol: typed keys, references to other stages, an estimate and a run method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from outcrop.pipeline.parameters import Parameters
from outcrop.pipeline.resources import Resources

if TYPE_CHECKING:
    from outcrop.pipeline.context import Context
    from outcrop.pipeline.store.result import Result

Facts = dict[str, Any]  # JSON values that describe a result to the stages after it


@dataclass(frozen=True)
class Estimate:
    """What a stage would do, worked out from file headers and its inputs' facts."""

    facts: Facts
    schedule: str
    least_buffers: int  # below this the stage refuses
    buffers: int
    store_bytes: int
    scratch_bytes: int = 0
    other_memory: int = 0  # neither graph data nor libraries, such as a model's weights
    device_bytes: int = 0  # on a GPU


@dataclass(frozen=True)
class Outcome:
    facts: Facts
    metrics: dict[str, Any]
    files: list[str] = field(default_factory=list)  # in the result's folder, and meant for the user


@dataclass(frozen=True)
class Finding:
    """One line of `outcrop doctor`."""

    name: str
    text: str
    value: Any  # the same as JSON
    ok: bool = True


class Stage(Parameters):
    """One step of a recipe. The fields of a subclass are its keys.

    The module that defines a stage is imported even when its result is reused, so it must be quick to import.
    The work itself is imported in `load`.
    """

    version: ClassVar[int]  # raise it when the same keys and inputs would give another result
    takes: ClassVar[Mapping[str, str]] = {}  # key -> the kind of result that it must name
    gives: ClassVar[frozenset[str]]  # the kinds that this stage's result is

    def references(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in self.takes}

    def libraries(self, resources: Resources) -> set[str]:
        """Name the large libraries that `load` imports, so that their memory can be projected."""
        return {"numba"}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        raise NotImplementedError

    def load(self) -> Callable[[Any, Context], Outcome]:
        """Import and return the function that runs this stage. The budget is set after this, from what is left."""
        raise NotImplementedError

    def target(self) -> Path | None:
        """Return the file named by `to`, which lies outside the store and is no part of the key."""
        return getattr(self, "to", None)

    def export(self, result: Result, path: Path) -> None:
        """Write the file named by `to` from a finished result."""
        raise NotImplementedError

    @classmethod
    def open(cls, result: Result) -> Any:
        """Return the object that `open_store` gives for a result of this stage."""
        return result

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        """Check that this machine can run the stage, using `folder` for scratch."""
        return ()


@cache
def stage_types() -> dict[str, EntryPoint]:
    """Return every installed stage type, by the name that `use` gives it."""
    return {entry.name: entry for entry in entry_points(group="outcrop.stages")}
