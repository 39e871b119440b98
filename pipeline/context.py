"""What the engine hands to a running stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outcrop.pipeline.memory.budget import Budget
    from outcrop.pipeline.parameters import Parameters
    from outcrop.pipeline.progress import Progress
    from outcrop.pipeline.resources import Resources
    from outcrop.pipeline.store.draft import Draft
    from outcrop.pipeline.store.keys import Fingerprints
    from outcrop.pipeline.store.result import Result
    from outcrop.pipeline.tasks import Tasks


@dataclass(frozen=True)
class Context:
    inputs: dict[str, Result]  # by the key that refers to each
    draft: Draft
    resources: Resources
    budget: Budget
    tasks: Tasks
    progress: Progress
    fingerprints: Fingerprints

    def identify(self, parameters: Parameters | None) -> Any:
        """Return some of the stage's keys as JSON, with files by their contents, to key a piece of the result."""
        return None if parameters is None else self.fingerprints.identify(parameters)
