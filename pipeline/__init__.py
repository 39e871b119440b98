"""The engine: recipes, stages, results and the memory budget. What is exported here is the Python interface."""

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError, OutcropError
from outcrop.pipeline.opening import open_store
from outcrop.pipeline.running import run
from outcrop.pipeline.sources import Source
from outcrop.pipeline.stage import Outcome, Stage

__all__ = ["Context", "InputError", "Outcome", "OutcropError", "Source", "Stage", "open_store", "run"]
