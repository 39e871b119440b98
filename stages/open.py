"""The `open` stage: a result of another store, read where it lies, or from a cache if that is at a URL."""

from pathlib import Path

from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.stage import Address, Census, Result, Stage
from outcrop.stages.base.graph_stage import census_of


class Open(Stage):
    store: Address
    """The other store's folder or [URL](object-storage.md#open)."""
    name: str
    """A stage name in it, as `outcrop info` lists them."""

    def census(self, result: Result | None) -> Census:
        """`plan` does not download a remote result."""
        return census_of(result) if result and "graph" in result.kinds and result.path.is_dir() else Census()

    def elsewhere(self) -> tuple[Path | Url, str]:
        return self.store, self.name
