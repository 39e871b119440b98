"""A graph's fitted encoding. It is a piece of the result, so each later graph and model has it in its manifest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from outcrop.pipeline.stage import Facts, InputError, suggest
from outcrop.stages.ingest.encoding.treatments import LeftOut, Treatment, from_json
from outcrop.stages.io.formats.table import Columns

MOST_NAMED = 12  # columns in a line of the log, but for those that are left out


def feature_names(treatments: Sequence[Treatment]) -> list[str]:
    return [name for each in treatments for name in each.names]


@dataclass(frozen=True)
class Encoding:
    nodes: list[Treatment]
    edges: list[Treatment]

    @classmethod
    def from_json(cls, facts: Facts) -> "Encoding":
        return cls(*([from_json(each) for each in facts[part]] for part in ("nodes", "edges")))

    def to_json(self) -> Facts:
        return {part: [each.to_json() for each in treatments] for part, treatments in vars(self).items()}

    def describe(self) -> Iterator[str]:
        """Yield a line for the columns that share a treatment."""
        for what, treatments in (("", self.nodes), ("of the edges, ", self.edges)):
            alike = defaultdict[tuple[str, bool], list[str]](list)
            for each in treatments:
                alike[each.describe(), isinstance(each, LeftOut)].append(repr(each.column))
            for (text, left_out), names in alike.items():
                many = len(names) > MOST_NAMED and not left_out
                listed = f"{len(names):,} columns, {names[0]} to {names[-1]}" if many else ", ".join(names)
                yield f"{what}{listed}: {text}"


@dataclass(frozen=True)
class Encoded:
    """Columns of one table, each with its treatment and its first feature."""

    source: Columns
    treatments: list[Treatment]
    starts: list[int]


def _find(name: str, sources: Sequence[Columns], names: Sequence[dict[str, int]]) -> tuple[int, int]:
    """Return the source and the column. A listed column comes first, and then one of a source that lists none."""
    places = [(number, each.get(name, each.get(name.lower(), -1))) for number, each in enumerate(names)]
    places = [(number, at) for number, at in places if at >= 0]
    listed = [(number, at) for number, at in places if at in sources[number].columns]
    places = listed or [(number, at) for number, at in places if not sources[number].columns] or places
    if len(places) > 1:
        tables = " and ".join(str(sources[number].table.path) for number, _ in places)
        raise InputError(f"{tables} each have the encoding's column {name!r}. Name it in the `features` of one.")
    if not places:
        tables = " or ".join(str(source.table.path) for source in sources)
        raise InputError(
            f"the encoding has a column {name!r}, which is not in {tables}. Add it, if need be empty. "
            + suggest(name, {each for source in sources for each in source.table.names[:200]})
        )
    return places[0]


def find_columns(treatments: Sequence[Treatment], sources: Sequence[Columns]) -> list[Encoded]:
    """Find each treatment's column by name, in any case, anywhere in the tables of the `sources`."""
    names = [
        {spell(table.name_of(at)): at for spell in (str.lower, str) for at in (*range(len(table.names)), *columns)}
        for table, columns in sources
    ]
    found = [Encoded(Columns(source.table, []), [], []) for source in sources]
    for each, start in zip(treatments, accumulate((len(each.names) for each in treatments), initial=0), strict=False):
        if isinstance(each, LeftOut):
            continue
        number, column = _find(each.column, sources, names)
        found[number].source.columns.append(column)
        found[number].treatments.append(each)
        found[number].starts.append(start)
    return [each for each in found if each.treatments]
