"""The engine: recipes, stages, results and the memory budget. What is exported here is the Python interface."""

from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.execution.scheduler import run
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.protocol import Outcome, Stage
from outcrop.pipeline.stage.store_reader import open_store

__all__ = ["Context", "InputError", "Outcome", "OutcropError", "Source", "Stage", "open_store", "run"]
