"""Give a plan local copies of the remote files that it needs: the inputs of the stages that run, and opened results."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from outcrop.pipeline.base.errors import BudgetError, InputError, OutcropError, placed, writing_to
from outcrop.pipeline.base.progress import WAITING, Progress
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.sources import Source, find_sources, with_sources
from outcrop.pipeline.memory import system
from outcrop.pipeline.plan.projection import Projection, project
from outcrop.pipeline.plan.steps import Plan, decide
from outcrop.pipeline.remote.failures import ChangedError
from outcrop.pipeline.remote.inputs import RemoteInput
from outcrop.pipeline.remote.transfers import check_free
from outcrop.pipeline.store.locks import claimed, clear


def due_inputs(plan: Plan) -> dict[tuple[str, ...], RemoteInput]:
    """Return the remote inputs of the stages that would run, each by its stage and keys."""
    sources = (
        (name, *each) for name, step in plan.steps.items() if not step.result for each in find_sources(step.stage)
    )
    return {(name, *place): plan.fingerprints.remote(source) for name, place, source in sources if source.url}


def _distinct(inputs: dict[tuple[str, ...], RemoteInput]) -> dict[str, tuple[str, RemoteInput]]:
    """Return each local copy by its key, with the first stage that reads it."""
    found: dict[str, tuple[str, RemoteInput]] = {}
    for place, remote in inputs.items():
        found.setdefault(remote.key, (place[0], remote))
    return found


def download_bytes(plan: Plan) -> dict[str, int]:
    """Return the bytes that are still to be downloaded, each under the first stage that needs it."""
    sizes, counted = Counter[str](), set[Path]()
    for name in (name for name in plan.steps if name in plan.recipe.remote):
        absent = plan.recipe.remote[name].absent_bytes()
        sizes[name] = sum(absent[path] for path in absent.keys() - counted)
        counted.update(absent)
    for key, (name, remote) in _distinct(due_inputs(plan)).items():
        sizes[name] += remote.missing_bytes(plan.store.scratch_of(key, plan.recipe.resources.scratch))
    return dict(+sizes)


class Downloads(ExitStack):
    """Enter it around a run. A copy is deleted once the stages that read it have ended, and kept if the run fails."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self._due = plan, due_inputs(plan)
        self._folders: dict[str, Path] = {}
        self._claims: dict[str, ExitStack] = {}

    def fetch(self) -> Plan:
        """Download all that is due, and return the plan with the copies in it."""
        plan, opened = self.plan, dict(self.plan.recipe.opened)
        for name in (name for name in plan.steps if name in plan.recipe.remote):
            with placed(f"stage {name}"):
                opened[name] = plan.recipe.remote[name].cached(thorough=plan.steps[name].key in plan.forced)
        readers = _distinct(self._due)
        for key in sorted(readers):  # all runs lock in one order, and before they build anything
            folder, claim = plan.store.scratch_for(key, plan.recipe.resources.scratch), self.enter_context(ExitStack())
            waiting = partial(Progress(readers[key][0]).say, WAITING)
            self._folders[key], self._claims[key] = claim.enter_context(claimed(folder, waiting, lasting=True)), claim
        if readers or plan.recipe.remote:  # another run may have built a result meanwhile
            self.plan = decide(replace(plan, recipe=replace(plan.recipe, opened=opened)))
            self._due = {place: each for place, each in self._due.items() if not self.plan.steps[place[0]].result}
            self.release()
            self._download()
            self._use_copies()
            system.release_freed_memory()
            for name in {place[0] for place in self._due}:  # workers and the journal go by the copies' checksums
                for _, source in find_sources(self.plan.steps[name].stage):
                    self.plan.fingerprints.contents(source)
        return self.plan

    def _download(self) -> None:
        inputs = _distinct(self._due)
        sizes = {key: each.missing_bytes(self._folders[key]) for key, (_, each) in inputs.items()}
        if sizes:
            check_free(self._folders[min(sizes)].parent, sum(sizes.values()), "the remote inputs")
        for key, (name, remote) in inputs.items():
            progress = Progress(self.plan.recipe.title(name))
            if sizes[key]:
                progress.say(f"downloading {remote.url} ({format_bytes(sizes[key])})")
            with placed(f"stage {name}"), writing_to(self._folders[key]):
                try:
                    remote.download(self._folders[key], progress)
                except ChangedError:
                    clear(self._folders[key])  # a file may hold parts of two versions
                    raise

    def _use_copies(self, previewed: bool = False) -> None:
        def local(source: Source) -> Source:
            remote = self.plan.fingerprints.remote(source) if source.url else None
            return remote.local(source, self._folders[remote.key]) if remote else source

        self.enter_context(self._naming_urls(list(self._due.values())))
        steps = dict(self.plan.steps)
        for name in dict.fromkeys(place[0] for place in self._due):
            with placed(f"stage {name}"):
                steps[name] = replace(steps[name], stage=with_sources(steps[name].stage, local), previewed=previewed)
        self.plan = replace(self.plan, steps=steps)

    @contextmanager
    def _naming_urls(self, inputs: list[RemoteInput]) -> Iterator[None]:
        try:
            yield
        except OutcropError as error:
            for each in inputs:
                folder, _, archive = str(each.remote.url).partition("::")
                shown = f"{archive}::{folder}" if archive else folder
                error.args = (str(error).replace(str(each.root(self._folders[each.key])), shown.removesuffix("/")),)
            raise

    def release(self, *ended: str) -> None:
        """Delete the copies that only these stages, and those that ended before, read."""
        self._due = {place: each for place, each in self._due.items() if place[0] not in ended}
        for key in self._claims.keys() - {each.key for each in self._due.values()}:
            clear(self._folders[key])
            self._claims.pop(key).close()

    def preview(self, sample: bool) -> Plan:
        """Return the plan with temporary files in it, which hold only headers, or a `sample` too."""
        for key, (name, remote) in _distinct(self._due).items():
            self._folders[key] = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="outcrop-")))
            with placed(f"stage {name}"):
                remote.preview(self._folders[key], Progress(name), sample)
        self._use_copies(previewed=True)
        return self.plan


def project_from_headers(plan: Plan) -> Projection:
    """Project a plan, and leave its store as it is. Most stages need only the headers of their remote inputs."""
    try:
        with Downloads(plan) as downloads:
            return project(downloads.preview(sample=False), thorough=True)
    except InputError as error:
        readers = tuple(f"stage {place[0]}:" for place in due_inputs(plan))
        if isinstance(error, BudgetError) or not str(error).startswith(readers):
            raise
    with Downloads(plan) as downloads:
        return project(downloads.preview(sample=True), thorough=True)
