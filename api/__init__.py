"""Outcrop: exact full-graph training of graph neural networks on graphs larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outcrop.pipeline import Context, InputError, Outcome, OutcropError, Source, Stage, open_store, run
    from outcrop.pyg_data import from_pyg
    from outcrop.stages.loop.user_session import Session

__all__ = [
    "Context",
    "InputError",
    "Outcome",
    "OutcropError",
    "Session",
    "Source",
    "Stage",
    "from_pyg",
    "open_store",
    "run",
]

# Importing any module of Outcrop runs this one first, so each name is imported only when it is asked for.
_HOMES = dict.fromkeys(__all__, "outcrop.pipeline") | {
    "Session": "outcrop.stages.loop.user_session",
    "from_pyg": "outcrop.pyg_data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outcrop' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
