"""What the engine hands to a running stage."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outcrop.pipeline.ranks.group import ALONE, Ranks
from outcrop.pipeline.stage.store_reader import opened

if TYPE_CHECKING:
    from outcrop.pipeline.base.parameters import Parameters
    from outcrop.pipeline.base.progress import Progress
    from outcrop.pipeline.memory.budget import Budget
    from outcrop.pipeline.memory.resources import Resources
    from outcrop.pipeline.stage.draft import Draft
    from outcrop.pipeline.store.keys import Fingerprints
    from outcrop.pipeline.store.result import Result
    from outcrop.pipeline.tasks.stage_tasks import Tasks


@dataclass(frozen=True)
class Context:
    inputs: dict[str, Result]  # by the key that refers to each
    draft: Draft
    resources: Resources
    budget: Budget
    tasks: Tasks
    progress: Progress
    fingerprints: Fingerprints
    ranks: Ranks = ALONE  # with several, `resources` and `budget` are this rank's share

    @property
    def folder(self) -> Path:
        """The folder whose files become the result."""
        return self.draft.path

    @property
    def buffers(self) -> int:
        """The bytes that the stage may still hold."""
        return self.budget.free

    def input(self, key: str) -> Any:
        """Return the result that a key of `takes` names, as `open_store` gives it."""
        return opened(self.inputs[key])

    def say(self, text: str) -> None:
        self.progress.say(text)

    def identify(self, parameters: Parameters | None) -> Any:
        """Return some of the stage's keys as JSON, with files by their contents, to key a piece of the result."""
        return None if parameters is None else self.fingerprints.identify(parameters)
