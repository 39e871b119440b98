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


def find_columns(treatments: Sequence[Treatment], sources: Sequence[Columns]) -> list[Encoded]:
    """Find each treatment's column by name, in any case: among the `sources`, or else anywhere in their tables."""
    listed = [(number, at) for number, source in enumerate(sources) for at in source.columns]
    others = [(number, at) for number, source in enumerate(sources) for at in range(len(source.table.names))]
    names = {place: sources[place[0]].table.name_of(place[1]) for place in (*listed, *others)}
    places = {spell(name): place for spell in (str.lower, str) for place, name in reversed(names.items())}
    found = [Encoded(Columns(source.table, []), [], []) for source in sources]
    for each, start in zip(treatments, accumulate((len(each.names) for each in treatments), initial=0), strict=False):
        if isinstance(each, LeftOut):
            continue
        if not (place := places.get(each.column) or places.get(each.column.lower())):
            tables = " or ".join(str(source.table.path) for source in sources)
            raise InputError(
                f"the encoding has a column {each.column!r}, which is not in {tables}. Add it, if need be empty. "
                + suggest(each.column, list(names.values())[:200])
            )
        found[place[0]].source.columns.append(place[1])
        found[place[0]].treatments.append(each)
        found[place[0]].starts.append(start)
    return [each for each in found if each.treatments]
