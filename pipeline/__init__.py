"""The engine: recipes, stages, results and the memory budget. What is exported here is the Python interface."""

from outcrop.pipeline.errors import InputError, OutcropError
from outcrop.pipeline.opening import open_store
from outcrop.pipeline.running import run

__all__ = ["InputError", "OutcropError", "open_store", "run"]
