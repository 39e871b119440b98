"""What a stage is to the engine: its protocol, what it is handed when it runs, and how its type is found.

The names that nearly every stage needs are gathered here. All are quick to import.
"""

# ruff: noqa: F401
from outcrop.pipeline.base.errors import InputError, suggest
from outcrop.pipeline.base.parameters import Address, Count, Location, Number, Parameters, Seed, Whole, recipe_folder
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.protocol import Census, Estimate, Export, Facts, Finding, Outcome, Stage, attempt
from outcrop.pipeline.store.result import Result
