"""What a result rests on beside its key: the editions of its inputs, and the revision of its stage."""

from collections.abc import Mapping
from dataclasses import dataclass

from outcrop.pipeline.stage import Stage
from outcrop.pipeline.store.result import Result


@dataclass(frozen=True)
class Basis:
    stage: Stage
    inputs: Mapping[str, Result]  # by the key that refers to each

    @property
    def editions(self) -> dict[str, str | float]:
        """Return, by key, the editions of the inputs and of all that they were built on."""
        inherited = {key: edition for each in self.inputs.values() for key, edition in each.built_on.items()}
        return inherited | {each.key: each.edition for each in self.inputs.values()}

    def replaced_input(self, result: Result) -> str | None:
        """Name the stage whose result is not the one that a stored result was built on."""
        names = self.stage.references()
        return next((names[key] for key, each in self.inputs.items() if result.predates(each)), None)

    def objection(self, result: Result) -> str | None:
        """Say why a stored result of these keys cannot be reused."""
        if name := self.replaced_input(result):
            return f"it was built on an earlier result of {name}"
        return self.stage.doubt(result) if result.revision < self.stage.revision else None
