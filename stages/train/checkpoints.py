"""All that a training run needs to go on, saved between epochs.

Runs that differ in `epochs` alone take the same steps, unless their learning rate depends on it. They share a
lineage, and one can go on from a checkpoint of another, or from its finished result.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import checksum, digest, sync
from outcrop.pipeline.stage import Context, Result
from outcrop.stages.nn.weights import save_tensors
from outcrop.stages.runtime.program.workload import Weights
from outcrop.stages.train import Train

STATE_FILE = "state.pt"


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

    @property
    def epoch(self) -> int:
        return len(self.losses)

    def move(self, place: Callable[[Weights], Weights]) -> None:
        for tensors in (self.weights, self.kept):
            tensors.update(place(tensors))

    def save(self, path: Path) -> None:
        tensors = {
            key: {name: each.cpu() for name, each in getattr(self, key).items()}
            for key in ("weights", "optimizer", "kept")
        }
        save_tensors(vars(self) | tensors, path)


def lineage(stage: Train, identity: dict[str, Any]) -> str:
    parameters = {key: value for key, value in identity["parameters"].items() if key != "epochs"}
    return f"train-{digest([identity | {'parameters': parameters}, stage.lr_schedule.needs_epochs and stage.epochs])}"


class Checkpoints:
    """Files named by their epoch and checksum, in a folder that outlasts the run."""

    def __init__(self, folder: Path, stage: Train, context: Context) -> None:
        self._folder, self._stage, self._context = folder, stage, context

    def _saved(self) -> list[tuple[int, Path]]:
        return [(int(path.name.split("-")[1]), path) for path in self._folder.glob("epoch-*-*.pt")]

    def _candidates(self) -> Iterator[tuple[int, Path | Result]]:
        yield from self._saved()
        for result in self._context.draft.earlier:
            if result.facts.get("lineage") == self._folder.name and not self._context.draft.provenance.objection(
                result
            ):
                yield len(result.metrics["loss"]), result

    def latest(self) -> State | None:
        """Return the furthest whole state that is not past this run's end."""
        usable = [
            each for each in self._candidates() if 0 < each[0] <= self._stage.epochs and not self._context.draft.afresh
        ]
        for epoch, source in sorted(usable, key=lambda each: -each[0]):
            try:
                path = source.file(STATE_FILE) if isinstance(source, Result) else source
                if isinstance(source, Result) or path.stem.endswith(checksum(path)):
                    state = State(**torch.load(path, map_location="cpu", weights_only=True))
                    self._context.say(
                        f"going on after epoch {epoch}, from {'a finished run' if path != source else 'a checkpoint'}"
                    )
                    return state
            except (StoreError, pickle.UnpicklingError):
                pass
            self._context.say(f"warning: what was saved after epoch {epoch} is damaged, and is not used")
        return None

    def save(self, state: State) -> None:
        partial = self._folder / "partial"
        try:
            state.save(partial)
            sync(partial)
            path = partial.rename(self._folder / f"epoch-{state.epoch}-{checksum(partial)}.pt")
        finally:
            partial.unlink(missing_ok=True)
        sync(self._folder)
        self.drop(state.epoch, path)

    def drop(self, epoch: int, keep: Path | None = None) -> None:
        """Remove those up to an epoch. Later ones belong to a longer run."""
        for path in (self._folder / "partial", *(path for saved, path in self._saved() if saved <= epoch)):
            if path != keep:
                path.unlink(missing_ok=True)
