"""The stage protocol: typed keys, references to other stages, an estimate and a run method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.pipeline.base.files import to_json
from outcrop.pipeline.base.parameters import Parameters
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.memory.resources import Resources

if TYPE_CHECKING:
    from outcrop.pipeline.stage.context import Context
    from outcrop.pipeline.stage.report_content import Entry, Section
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
    rough: bool = False  # it rests on the length of a text file, and so do those after it
    moved_bytes: int = 0  # of `store_bytes`, what is written only once scratch has shrunk by as much
    # For a stage on several ranks, the above are one rank's, and:
    owned: Sequence[int] = ()  # the nodes of each rank
    sent: Sequence[int] = ()  # the bytes that each rank sends, as the metric `bytes_exchanged` counts them
    sent_bounds: tuple[int, int] = (0, 0)  # of their sum, where it depends on values that are not known yet
    counted: bool = False  # those come from stored inputs, and are no guess
    leader_scratch: int = 0  # of `scratch_bytes`, what only rank 0 takes


@dataclass(frozen=True)
class Census:
    """Counts that need a pass over the data, such as the number of ids. They override an `Estimate`."""

    facts: Facts = field(default_factory=dict)
    least_buffers: int = 0


@dataclass(frozen=True)
class Outcome:
    facts: Facts = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # in the result's folder, and meant for the user

    def __post_init__(self) -> None:
        try:
            to_json([self.facts, self.metrics])
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"its metrics or facts are not JSON ({error}). Give finite numbers, text, lists or None."
            ) from error


@dataclass(frozen=True)
class Export:
    """Where a stage writes its `target`, and what it may use meanwhile."""

    path: Path
    scratch: Path  # a folder that is removed afterwards
    room: int  # bytes of memory, beyond a batch


@dataclass(frozen=True)
class Finding:
    """One line of `outcrop doctor`."""

    name: str
    text: str
    value: Any  # the same as JSON
    ok: bool = True

    @classmethod
    def of_check(cls, name: str, agrees: bool, detail: str = "") -> Finding:
        verdict = "agrees with its reference" if agrees else "DIFFERS from its reference"
        return cls(name, f"{verdict}: {detail}" if detail else verdict, agrees, agrees)

    @classmethod
    def of_error(cls, name: str, error: Exception) -> Finding:
        cause = str(error) if isinstance(error, OutcropError) else f"{type(error).__name__}: {error}"
        return cls(name, f"FAILED: {cause}", False, False)


def attempt(name: str, find: Callable[..., Finding | Iterable[Finding]], *arguments: Any) -> Iterator[Finding]:
    """Yield what `find(*arguments)` finds. If it raises, end with a failed finding of this name, so others can run."""
    try:
        found = find(*arguments)
        yield from [found] if isinstance(found, Finding) else found
    except Exception as error:
        yield Finding.of_error(name, error)


class Stage(Parameters):
    """One step of a recipe. The fields of a subclass are its keys.

    The module that defines a stage is imported even when its result is reused, so it must be quick to import.
    A stage defines `run`, or else `load`, which imports its work before the budget is measured.
    """

    version: ClassVar[int] = 1  # raise it when the same keys and inputs would give another result
    revision: ClassVar[int] = 0  # raise it when a fault is mended that only some results had; see `doubt`
    takes: ClassVar[Mapping[str, str]] = {}  # key -> the kind of result that it must name, or `one|other`
    gives: ClassVar[frozenset[str]] = frozenset()  # the kinds that this stage's result is
    spreads: ClassVar[bool] = False  # its tasks can run on a cluster
    ranked: ClassVar[bool] = False  # each of `resources.trainers` ranks runs it
    unkeyed: ClassVar[frozenset[str]] = frozenset()  # keys that do not change the result

    def references(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in self.takes}

    def libraries(self, resources: Resources) -> set[str]:
        """Name the large libraries that `load` imports, so that their memory can be projected."""
        return {"numba"}

    def kernels(self, resources: Resources) -> list[str]:
        """Name, as `module:name`, the kernels that it is likely to call and that are not compiled yet.

        A second process may compile them ahead, in this order. Their modules must import neither torch nor Arrow.
        """
        return []

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        return Estimate({}, "this stage gives no estimate", least_buffers=0, buffers=0, store_bytes=0)

    def estimate_from(
        self, stored: Mapping[str, Result], inputs: Mapping[str, Facts], buffers: int, resources: Resources
    ) -> Estimate:
        """Estimate for one of several ranks, in `outcrop plan`, which waits for a pass over the data.

        `stored` has each input's result, or else that of the nearest stage before it which has one.
        """
        return self.estimate(inputs, buffers, resources)

    def census(self, result: Result | None) -> Census:
        """Count what the estimate guesses, in the stage's files or else its result. Only a refusal waits for this."""
        return Census()

    def run(self, context: Context) -> Outcome:
        raise InputError(f"{type(self).__name__} has no `run(self, context)`. Define it.")

    def load(self) -> Callable[[Any, Context], Outcome]:
        """Import and return the function that runs this stage. The budget is set after this, from what is left."""
        return type(self).run

    def doubt(self, result: Result) -> str | None:
        """Say why a stored result of a lower `revision` may be wrong, or return None if it is known to be right.

        A doubted result is made again under its key. If it comes out the same, what was built on it stays.
        """
        return "a fault of this stage has been mended since"

    def elsewhere(self) -> tuple[Path | Url, str] | None:
        """Return another store and a name in it, if that is this stage's result. The stage then never runs."""
        return None

    def target(self) -> Path | Url | None:
        """Return the file that `export` writes, outside the store."""
        return None

    def has_form(self, path: Path) -> bool:
        """Tell whether a file is what `export` could have written, with any keys. No other file is replaced."""
        return False

    def export(self, result: Result, to: Export) -> None:
        """Write the `target` from a finished result."""
        raise NotImplementedError

    def when_reused(self, result: Result, title: str) -> None:
        """Leave outside the store what a run would have, beside the `target`."""

    @classmethod
    def headline(cls, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Return the figures by which results are compared."""
        return {name: value for name, value in metrics.items() if isinstance(value, int | float)}

    @classmethod
    def sections(cls, entries: Sequence[Entry]) -> Iterable[Section]:
        """Say what a report shows of a store's results of this type."""
        return ()

    @classmethod
    def open(cls, result: Result) -> Any:
        """Return the object that `open_store` gives for a result of this stage."""
        return result

    @classmethod
    def starter(cls, folder: Path) -> str | None:
        """Return the text of a first recipe for the files in a folder, if such a recipe begins with this stage."""
        return None

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        """Check that this machine can run the stage, using `folder` for scratch."""
        return ()
