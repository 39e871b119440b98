"""How a user's model is refused: with the line and layer, the cause, and what would work."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from outcrop.pipeline.base.errors import InputError, OutcropError

ADVICE = (
    "Rows may meet only along the graph's edges, as in `propagate` and `scatter`, or in a sum, mean or maximum over "
    "all of them. Write that place with those."
)
# Functions of PyG's that need all edges at once, each with what takes its place.
HELPERS = {
    "to_undirected": "Ingest the graph with `undirected: true`, or apply it before `from_pyg`, and remove it here.",
    "coalesce": "Ingest merges repeated edges by default. Remove it here, or apply it before `from_pyg`.",
    "dropout_path": "Use `dropout_edge` or `dropout_node`.",
    "global_max_pool": "There is one graph, so give it `None` for `batch`.",
    "to_dense_batch": "If `batch` only stands for the one graph, use `x[None]` in its place, with no mask or sorting.",
    "to_dense_adj": "Multiply by `torch.sparse_coo_tensor(edge_index, ...)`, or use `propagate`.",
    "to_homogeneous": "Keep a tensor for each type, or ingest one kind of node with `edges.relation`.",
    "group_edge_placeholder": (
        "`to_hetero_with_bases` puts the nodes of all types into one matrix. Use `to_hetero`, or `RGCNConv` on a graph "
        "with `edges.relation`."
    ),
}
_NOT_THE_MODEL = (
    Path(torch.__file__).parent,
    Path(__file__).parents[2],
    Path(traceback.__file__).with_name("contextlib.py"),
)


@dataclass(frozen=True)
class Origin:
    """Where in the model something is computed."""

    line: str = "its forward"
    modules: tuple[str, ...] = ()  # the message-passing layers and aggregations that are running, outermost first
    helper: str = ""  # one of HELPERS that is running

    def __str__(self) -> str:
        inside = [f"in layer {name}" for name in self.modules[:1]] + [f"in `{self.helper}`"] * bool(self.helper)
        return ", ".join([self.line, *inside]) + "," * bool(inside)

    @property
    def layer(self) -> str:
        return self.modules[0] if self.modules else f"at {self.line}"


NOWHERE = Origin()
current_origin = ContextVar("origin", default=NOWHERE)


class Refusal(InputError):
    """The model would not give the same numbers out of core."""

    origin = NOWHERE


def refusal(cause: str, advice: str = ADVICE, place: Origin | str | None = None) -> Refusal:
    origin = place if isinstance(place, Origin) else NOWHERE if place else current_origin.get()
    error = Refusal(
        f"the model cannot be trained exactly: {place or origin} {cause}. {HELPERS.get(origin.helper, advice)}"
    )
    error.origin = origin
    return error


@cache
def _nearness(file: str) -> int:
    """Return 2 for the user's own code, 1 for a library's model, and 0 for the rest."""
    if any(map(Path(file).is_relative_to, _NOT_THE_MODEL)) or file.endswith(("_propagate.py", "_edge_updater.py")):
        return 0
    generated = file.startswith(("<torch", "<eval_with_key"))  # the second by `to_hetero`
    return 1 if "site-packages" in file or "torch_geometric" in file or generated else 2


def model_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Word the first of these frames that is the user's, or failing that a library model's."""
    found = max(frames, key=lambda each: _nearness(each[0].f_code.co_filename), default=None)
    if not found or not _nearness(file := found[0].f_code.co_filename):
        return ""
    return f"{Path(file).name}, line {found[1]}"


def failing_line(error: Exception) -> str:
    return model_line(reversed(list(traceback.walk_tb(error.__traceback__))))


@contextmanager
def blaming(doing: str, advice: str, place: str = "") -> Iterator[None]:
    """Turn an exception in the user's code into one message."""
    try:
        yield
    except (OutcropError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        line = place or failing_line(error) or NOWHERE.line
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".")
        raise InputError(f"{doing} failed at {line} ({cause}). {advice}") from error
