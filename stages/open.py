"""The `open` stage: a result of another store, read where it lies."""

from outcrop.pipeline.stage import Census, InputError, Location, Result, Stage, suggest
from outcrop.pipeline.store.store import Store
from outcrop.stages.base.graph_stage import census_of


class Open(Stage):
    store: Location
    """The other store's folder."""
    name: str
    """A stage name in it, as `outcrop info` lists them."""

    def census(self, result: Result | None) -> Census:
        return census_of(result) if result and "graph" in result.kinds else Census()

    def elsewhere(self) -> Result:
        store = Store.existing(self.store)
        if result := store.named(self.name):
            result.check_current()
            return result
        raise InputError(f"{self.store} has no result named {self.name!r}. {suggest(self.name, store.names())}")
