"""All that a training run needs to go on, saved between epochs.

Runs that differ in `epochs` alone take the same steps, unless their learning rate depends on it. They share a
lineage, and one can go on from a checkpoint of another, or from its finished result.

Nothing that is saved depends on the number of ranks. Rank 0 chooses and writes the files, and all ranks read them.
"""

import pickle
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import changed_file, checksum, digest, sync
from outcrop.pipeline.stage import Context, Result
from outcrop.stages.nn.core.state_files import save_tensors
from outcrop.stages.runtime.program.workload import Weights
from outcrop.stages.train import Train
from outcrop.stages.train.tables import Files, Tables
from outcrop.stages.train.train_keys import Trained

STATE_FILE = "state.pt"
TABLES = ".tables"  # in place of a state's suffix: the folder that has its tables' files
STATE_TABLES = Path(STATE_FILE).with_suffix(TABLES)


@dataclass
class State:
    """After some whole epochs. The evaluation that is due after the last may be missing."""

    weights: Weights
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # empty before the first step
    kept: Weights = field(default_factory=dict)  # those of the best evaluation
    losses: list[float] = field(default_factory=list)
    costs: list[dict[str, float]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    best: int = -1  # its place in `history`
    tables: dict[str, str] = field(default_factory=dict)  # as last saved: their files, each named by its checksum

    @property
    def epoch(self) -> int:
        return len(self.losses)

    @property
    def is_past_best(self) -> bool:
        """Tell whether the best evaluation was of an earlier epoch. Only then do tables have a copy of their best."""
        return bool(self.history) and self.history[self.best]["epoch"] < self.epoch

    def move(self, place: Callable[[Weights], Weights]) -> None:
        for tensors in (self.weights, self.kept):
            tensors.update(place(tensors))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**torch.load(path, map_location="cpu", weights_only=True))

    def save(self, path: Path) -> None:
        tensors = {
            key: {name: each.cpu() for name, each in getattr(self, key).items()}
            for key in ("weights", "optimizer", "kept")
        }
        save_tensors(vars(self) | tensors, path)


def lineage(stage: Train, identity: dict[str, Any]) -> str:
    parameters = {key: value for key, value in identity["parameters"].items() if key != "epochs"}
    return f"train-{digest([identity | {'parameters': parameters}, stage.lr_schedule.needs_epochs and stage.epochs])}"


class _Found(NamedTuple):
    """Where a state is, as rank 0 tells the others."""

    path: str
    files: dict[str, str]  # of its tables
    finished: bool  # it is in a result


class Checkpoints:
    """Files named by their epoch and checksum, in a folder that outlasts the run.

    All ranks call `latest` and `save` together. The rest is for rank 0.
    """

    def __init__(self, stage: Train, tables: Tables, context: Context) -> None:
        self._stage, self._tables, self._context = stage, tables, context
        if context.ranks.leads:
            # The faults that a revision mended were in users' own models, and in starting from another stage's weights.
            lowest_revision = stage.revision if stage.model.path or isinstance(stage.init, Trained) else 0
            self._folder = context.draft.lasting_folder(lineage(stage, context.draft.identity), lowest_revision)
        self.files: Files = {}  # of the tables, in the state that was last found or saved
        self._newest: tuple[int, int] | None = None  # its epochs and evaluations, if it is in this folder

    def _saved(self, suffix: str = ".pt") -> list[tuple[int, Path]]:
        return [(int(path.name.split("-")[1]), path) for path in self._folder.glob(f"epoch-*-*{suffix}")]

    def _candidates(self) -> Iterator[tuple[int, Path | Result]]:
        yield from self._saved()
        for result in self._context.draft.earlier:
            if result.facts.get("lineage") == self._folder.name and not self._context.draft.provenance.objection(
                result
            ):
                yield len(result.metrics["loss"]), result

    def _read(self, source: Path | Result) -> tuple[State, _Found]:
        if isinstance(source, Result):
            state = State.load(path := source.file(STATE_FILE))
            files = {key: source.file(f"{STATE_TABLES}/{name}") for key, name in state.tables.items()}
        else:
            if not source.stem.endswith(checksum(source)):
                raise StoreError(source.name)
            state = State.load(path := source)
            files = {key: source.with_suffix(TABLES) / name for key, name in state.tables.items()}
            if changed_file({each: each.name for each in files.values()}):
                raise StoreError(source.name)
        places = {key: str(each.absolute()) for key, each in files.items()}
        return state, _Found(str(path.absolute()), places, isinstance(source, Result))

    def latest(self, streamed: Collection[str]) -> State | None:
        """Return the furthest whole state that is not past this run's end, nor has a `streamed` table as a weight."""
        ranks = self._context.ranks
        state, own = self._choose(streamed) if ranks.leads else (None, None)
        if not (told := ranks.of_leader(own)):
            return None
        found = _Found(*told)
        state = state or State.load(Path(found.path))
        self.files = {key: Path(path) for key, path in found.files.items()}
        self._newest = None if found.finished else (state.epoch, len(state.history))
        source = "a finished run" if found.finished else "a checkpoint"
        self._context.say(f"going on after epoch {state.epoch}, from {source}")
        return state

    def _choose(self, streamed: Collection[str]) -> tuple[State | None, _Found | None]:
        usable = [
            each for each in self._candidates() if 0 < each[0] <= self._stage.epochs and not self._context.draft.afresh
        ]
        for epoch, source in sorted(usable, key=lambda each: -each[0]):
            try:
                state, found = self._read(source)
            except (StoreError, pickle.UnpicklingError):
                self._context.say(f"warning: what was saved after epoch {epoch} is damaged, and is not used")
                continue
            if state.weights.keys().isdisjoint(streamed):
                return state, found
        return None, None

    def save(self, state: State) -> None:
        if self._newest == (state.epoch, len(state.history)):
            return
        if self._context.ranks.leads:
            self._write(state)
        else:
            self._tables.send(state.is_past_best)
        self._newest = state.epoch, len(state.history)

    def _write(self, state: State) -> None:
        """A state's own file comes last, so one that exists has all of its tables."""
        partial, tables = self._folder / "partial", self._folder / f"partial{TABLES}"
        try:
            if self._tables:
                _remove(tables)
                tables.mkdir()
                state.tables = self._tables.save(tables, state.is_past_best)
                sync(tables)
            state.save(partial)
            sync(partial)
            path = self._folder / f"epoch-{state.epoch}-{checksum(partial)}.pt"
            if self._tables:
                _remove(path.with_suffix(TABLES))
                tables.rename(path.with_suffix(TABLES))
            partial.rename(path)
        finally:
            _remove(partial, tables)
        sync(self._folder)
        self.files = {key: path.with_suffix(TABLES) / name for key, name in state.tables.items()}
        self.drop(state.epoch, path)

    def hand_over(self, state: State, folder: Path) -> None:
        """Put a state in a result. Its tables are those that were last saved, and are linked where that is possible."""
        state.save(folder / STATE_FILE)
        for path in set(self.files.values()):
            (folder / STATE_TABLES).mkdir(exist_ok=True)
            try:
                (folder / STATE_TABLES / path.name).hardlink_to(path)
            except OSError:
                shutil.copyfile(path, folder / STATE_TABLES / path.name)

    def drop(self, epoch: int, keep: Path | None = None) -> None:
        """Remove those up to an epoch. Later ones belong to a longer run."""
        old = [path for saved, path in self._saved() + self._saved(TABLES) if saved <= epoch]
        _remove(*self._folder.glob("partial*"), *(path for path in old if not keep or path.stem != keep.stem))


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
