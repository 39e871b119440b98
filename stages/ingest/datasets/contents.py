"""What a data set holds."""

from collections.abc import Sequence
from typing import TypeVar

from outcrop.pipeline.stage import InputError, Parameters, suggest
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.io.formats.file_keys import File

T = TypeVar("T")


class NodeContents(Parameters):
    count: int | File  # or the file that holds it
    features: File | None = None
    labels: File | None = None
    split: SplitFiles | None = None
    split_labels: SplitFiles | None = None  # one for each id of `split`, in place of `labels`


class EdgeContents(Parameters):
    triple: tuple[str, str, str] = ("", "", "")
    edges: EdgeFile
    count: File | None = None
    features: File | None = None  # only if they were asked for
    values: dict[str, File] = {}  # the `weight`, `year` and `relation` of each edge  # noqa: RUF012


class Contents(Parameters):
    layout: str
    node_types: dict[str, NodeContents]  # without types, the one name is ""
    edge_types: list[EdgeContents]
    indexes: Sequence[File] = ()  # that name the others
    held_out: Sequence[File] = ()  # of a split of the edges
    split_name: str = ""
    remarks: Sequence[str] = ()


def choose(options: dict[str, T], wanted: str | None, key: str, place: object, usual: str = "") -> T | None:
    """Return the option that `dataset.key` names, or else the usual or the only one."""
    if wanted is not None and wanted not in options:
        raise InputError(f"{place} has no {key} named {wanted!r}. {suggest(wanted, options)}")
    if wanted is None and len(options) > 1 and usual not in options:
        raise InputError(f"{place} offers {sorted(options)}. Choose one, as in `dataset: {{path: ..., {key}: NAME}}`.")
    return options.get(wanted or usual, next(iter(options.values()), None))
