"""What a process must know to build one stage's result, be it the command's own or a rank."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import checksum
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.ranks.group import ALONE, Ranks
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.draft import Draft, FollowerDraft
from outcrop.pipeline.stage.protocol import Outcome, Stage
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.store.keys import Fingerprints, Keyed, stamp
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks

Work = Callable[[Any, Context], Outcome]


@dataclass(frozen=True)
class Assignment:
    store: Store
    key: str
    identity: dict[str, Any]
    forced: bool
    origin: dict[str, Any]
    fingerprints: Fingerprints
    provenance: Provenance
    stage: Stage  # with local copies in the place of remote inputs

    def files(self) -> Keyed:
        """Return the files that it reads from outside the store, and its inputs' manifests, as they were keyed."""
        manifests = (each.path / "zarr.json" for each in self.provenance.inputs.values())
        return self.fingerprints.files(self.stage) | {each: (stamp(each), checksum(each)) for each in manifests}

    def draft(self, folder: Path, journal: Journal, waiting: Callable[[], None], leads: bool = True) -> Draft:
        kind = Draft if leads else FollowerDraft
        return kind(self.store, folder, self.identity, self.provenance, self.forced, journal, waiting)

    def carry_out(
        self, work: Work, draft: Draft, resources: Resources, tasks: Tasks, progress: Progress, ranks: Ranks = ALONE
    ) -> Outcome:
        inputs, stage = self.provenance.inputs, self.stage
        outcome = work(
            stage, Context(inputs, draft, resources, tasks.budget, tasks, progress, self.fingerprints, ranks)
        )
        tasks.wait()
        if ranks.leads and not isinstance(outcome, Outcome):
            name = self.provenance.use.name
            raise InputError(f"{name} returned a {type(outcome).__name__}. Return an Outcome from `run`.")
        return outcome

    def check_unchanged(self) -> None:
        self.fingerprints.check_unchanged(self.stage)

    def commit(self, draft: Draft, outcome: Outcome) -> Result:
        return draft.commit(sorted(self.stage.gives), self.origin, outcome)
