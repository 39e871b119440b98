"""What can make a result stale though its key is the same: a remade input, a stage's revision, or an edited module."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.files import changed_file
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.stage.registry import Use
from outcrop.pipeline.stage.user_imports import found_by_running
from outcrop.pipeline.stage.user_modules import is_own
from outcrop.pipeline.store.result import Result


@dataclass(frozen=True)
class Provenance:
    use: Use
    stage: Stage
    inputs: dict[str, Result]  # by the key that refers to each

    @property
    def editions(self) -> dict[str, str | float]:
        """Return, by key, the editions of the inputs and of all that they were built on."""
        inherited = {key: edition for each in self.inputs.values() for key, edition in each.built_on.items()}
        return inherited | {each.key: each.edition for each in self.inputs.values()}

    @property
    def modules(self) -> dict[str, Path]:
        """Return, by name, the user's modules that are part of the key."""
        implied = ((place[-1].partition(" "), source.path) for place, source in find_sources(self.stage) if place)
        return self.use.modules | {name: file for (kind, _, name), file in implied if kind == "module" and name}

    def record(self) -> dict[str, Any]:
        """Return the JSON that is stored with a result, or with unfinished work."""
        found = found_by_running(self.use.folder, self.modules)
        return {
            "revision": self.stage.revision,
            "built_on": self.editions,
            "other_modules": {os.path.relpath(file, self.use.folder): value for file, value in found.items()},
        }

    def replaced_input(self, result: Result) -> str | None:
        """Name the stage whose result is not the one that a stored result was built on."""
        names = self.stage.references()
        return next((names[key] for key, each in self.inputs.items() if result.predates(each)), None)

    def objection(self, result: Result) -> str | None:
        """Say why a stored result of these keys cannot be reused."""
        if name := self.replaced_input(result):
            return f"it was built on an earlier result of {name}"
        if result.other_modules is None and any(is_own(*each, self.use.folder) for each in self.modules.items()):
            return "Outcrop 0.1 may have run an earlier version of its code"
        others = (result.other_modules or {}).items()
        if file := changed_file({Path(os.path.normpath(self.use.folder / name)): value for name, value in others}):
            return f"{file} changed"
        if result.revision >= self.stage.revision:
            return None
        remote = any(source.url for _, source in find_sources(self.stage))  # there are no files to look into
        return Stage.doubt(self.stage, result) if remote else self.stage.doubt(result)
