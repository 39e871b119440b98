"""The kinds of node in a folder, and the tables that link them."""

from dataclasses import dataclass, field
from pathlib import Path

from outcrop.stages.ingest.starter.id_tables import IdTable
from outcrop.stages.ingest.starter.samples import Sample


@dataclass(frozen=True)
class Link:
    """An edge type."""

    name: str
    path: Path
    sample: Sample
    columns: tuple[int, int]
    types: tuple[str, str]
    doubt: str = ""  # what was guessed from little
    is_key: bool = False  # its table lists the source nodes, and has the target in a column

    @property
    def triple(self) -> tuple[str, str, str]:
        return self.types[0], self.name, self.types[1]


@dataclass
class Schema:
    tables: dict[str, list[IdTable]]  # by node type, that which lists the nodes first; none if only edges name them
    links: list[Link]
    arrays: dict[str, dict[str, Path]] = field(default_factory=dict)  # by node type and role
    splits: dict[str, Path] = field(default_factory=dict)  # the lists of ids that name no type
    unused: list[Path] = field(default_factory=list)
