"""Find the endpoints of a table with several columns: they are the two that draw on one set of values.

Each column is summed up by the least hashes of its distinct values, which is a fair sample of them however the file is
sorted (Broder's bottom-k sketch). The first two columns stay the endpoints unless the values speak against them. Any
two columns of small whole numbers have values in common, so those can raise a doubt, but never settle one.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.edges.edge_table import EdgeTable, other_names
from outcrop.stages.io.formats import column_names
from outcrop.stages.io.formats.cells import ID_TYPES, is_number, is_text
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.numeric_ids import NUMBER, as_integers

SKETCH = 2048  # hashes of each column
HEAD_ROWS = 512
WEAK, HALF, STRONG = 0.1, 0.5, 0.7  # shares of values that two columns have in common
FEW_SHARED = 6  # fewer small numbers than this are common to two columns by chance
LONGER = 4  # cells so many times as long as those of the first two columns are free text
MOST_RATINGS = 10  # a column with no more distinct values than this may be a rating
MEASURE = r"^[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?$|^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?$"  # a fraction or a date
UNIX_TIME = r"^(1\d|[6-9])\d{8}(\d{3})?$"
YEAR = r"^(1[89]|20)\d\d(\d\d){0,2}(\.0)?$"  # perhaps with its month and day
SPARSE = 1000  # whole numbers so far apart, on average, do not meet by chance

Pair = tuple[int, int]


@dataclass
class _Column:
    """What the first rows show of a column, and the sketch of all its values that were read so far."""

    numeric: bool
    counter: bool  # it starts 0, 1, 2, as a row number does
    measure: bool  # it holds fractions, dates, lists or the like
    unix_time: bool
    years: bool
    gaps: bool
    length: float  # in bytes, on average
    hashes: np.ndarray
    highest: int = 0  # of its whole numbers

    @classmethod
    def of(cls, cells: pa.Array) -> "_Column":
        texts, none = spelt_ids(cells.drop_null()), np.empty(0, np.uint64)
        if texts is None or not len(texts):
            return cls(False, False, texts is None, False, False, True, 0, none)

        def share(pattern: str) -> float:
            return pc.match_substring_regex(texts, pattern).true_count / len(texts)

        whole = share(r"^-?\d{1,18}$") == 1
        counter = whole and len(texts) > 3 and bool((np.diff(texts.cast(pa.int64()).to_numpy()) == 1).all())
        traits = share(NUMBER) > HALF, counter, share(MEASURE) > WEAK, share(UNIX_TIME) == 1, share(YEAR) == 1
        return cls(*traits, bool(cells.null_count), texts.nbytes / len(texts), none)

    def add(self, cells: pa.Array) -> None:
        if (texts := spelt_ids(cells.drop_null())) is not None and len(texts):
            hashes = hash_table.hash_all(texts)
            self.hashes = np.union1d(self.hashes, hashes[hashes <= self.limit])[:SKETCH]
            if self.numeric and (integers := as_integers(texts)) is not None:
                self.highest = max(self.highest, pc.max(integers).as_py())

    @property
    def limit(self) -> np.uint64:
        return self.hashes[-1] if len(self.hashes) == SKETCH else np.uint64(np.iinfo(np.uint64).max)

    @property
    def distinct(self) -> float:
        return len(self.hashes) * 2.0**64 / float(self.limit)


def spelt_ids(cells: pa.Array) -> pa.Array | None:
    """Spell what could be ids, so that `5` and `5.0` are alike."""
    if not (is_number(cells.type) or is_text(cells) or not len(cells)):
        return None
    cells = cells if is_number(cells.type) else cells.cast(ID_TYPES["text"])
    return (cells if (integers := as_integers(cells)) is None else integers).cast(ID_TYPES["text"])


class _Overlap(NamedTuple):
    share: float  # of the values of the column that has more
    within: float  # of the values of the column that has fewer
    shared: int
    numeric: bool
    pair: Pair


class _Evidence:
    """`first` is the pair that is read by default, `fit` the columns that could hold ids, and a rival another pair."""

    def __init__(self, edges: EdgeTable) -> None:
        table, columns, given = edges.table, edges.candidates, edges.given
        self.table, self.given, self.rows = table, given, 0
        self.columns = dict(zip(columns, map(_Column.of, table.head(columns, HEAD_ROWS)), strict=True))
        self.named = column_names.find_endpoints(other_names(table, edges.no_ends)) if given is None else None
        first = [at for at in columns if at != given]
        self.first: Pair = (first[0], first[1]) if given is None else (min(given, first[0]), max(given, first[0]))
        longest = LONGER * max(self.columns[at].length for at in self.first) + 64
        filled = [at for at, column in self.columns.items() if not column.gaps and column.length <= longest]
        self.fit = [at for at in filled if not self._describes_edges(at)]
        self.later = [at for at in self.fit if at not in self.first]
        self.has_measure = given is None and any(self.columns[at].measure for at in self.first)
        self.can_differ = bool(self.named or self.has_measure or (self.later and not self._named_as_ends()))

    def _names(self, pair: Pair) -> list[str]:
        return [self.table.names[at] for at in pair]

    def _named_as_ends(self) -> bool:
        return column_names.name_one_kind(*self._names(self.first)) and not any(map(self._named_otherwise, self.first))

    def overlap(self, pair: Pair) -> _Overlap:
        one, other = (self.columns[at] for at in pair)
        sets = [each.hashes[each.hashes <= min(one.limit, other.limit)] for each in (one, other)]
        count, (fewer, more) = len(np.intersect1d(sets[0], sets[1])), sorted(max(1, len(each)) for each in sets)
        return _Overlap(count / more, count / fewer, count, one.numeric and other.numeric, pair)

    def _describes_edges(self, at: int) -> bool:
        return self._named_otherwise(at) or (at != self.given and self.columns[at].measure)

    def _named_otherwise(self, at: int) -> bool:
        return at != self.given and (column_names.is_attribute(self.table.names[at]) or at in self.table.row_numbers())

    def _unique(self, at: int) -> bool:
        return self.columns[at].distinct > 0.9 * self.rows

    def _rival(self) -> _Overlap | None:
        """Return the best other pair."""
        pairs = [pair for pair in combinations(self.fit, 2) if pair != self.first and self.given in (None, *pair)]
        return max((each for each in map(self.overlap, pairs) if each.shared), default=None)

    def confirmed(self) -> bool:
        """Tell whether more rows could not speak against the first two columns."""
        usual = not any(self.columns[at].counter or self._named_otherwise(at) for at in self.first)
        return usual and not self.named and self.overlap(self.first).share >= STRONG

    def verdict(self) -> Pair | None:
        """Return the endpoints, or None if the table can be read in two ways."""
        own, rival = self.overlap(self.first), self._rival()
        if self.named:
            return self.named if self._bears_out(self.named, own) else None
        odd = [at for at in self.first if self._named_otherwise(at)]
        odd += [at for at in self.first if self._describes_edges(at) and own.share < HALF]
        if odd:
            if len(self.fit) < 2 and not self.has_measure:
                return self.first
            return rival.pair if rival and rival.share >= WEAK else None
        if self.later and column_names.are_twins(*self._names(twins := (self.first[1], self.later[0]))):
            return twins if self.given is None and self.overlap(twins).share >= WEAK else None
        if all(map(column_names.names_a_node, self._names(self.first))) and not self._unique(self.first[0]):
            return None if rival and self.first[1] in rival.pair and self._outdoes(rival, own) else self.first
        if rival and rival.shared >= (FEW_SHARED if rival.numeric else 2):
            if self._outdoes(rival, own):
                return rival.pair
            if self._contests(rival, own):
                return None
        return None if self._suspect(own) else self.first

    def _bears_out(self, named: Pair, own: _Overlap) -> bool:
        """Tell whether later columns are what their names say. `from` may be a year, and `source` a database."""
        spans = column_names.words(self.table.names[named[0]]) == ["from"]
        columns = [self.columns[at] for at in named if at in self.columns]
        if any(each.measure or (spans and (each.years or each.unix_time)) for each in columns):
            return False
        left_out = [at for at in self.first if at not in named]
        describing = [at for at in left_out if at not in self.fit or self._unique(at) or self.columns[at].unix_time]
        if describing == left_out:
            return True
        if own.share >= HALF:
            return False
        return len(left_out) < 2 or (bool(describing) and self.overlap(named).share >= WEAK)

    def _by_chance(self, overlap: _Overlap) -> bool:
        columns = (self.columns[at] for at in overlap.pair)
        return overlap.numeric and all(each.highest < SPARSE * each.distinct for each in columns)

    def _few(self, at: int, nodes: float, rival: _Overlap) -> bool:
        """Tell whether a column holds the codes of a few kinds. Hubs are few too, but spread over the range of ids."""
        column, highest = self.columns[at], max(self.columns[each].highest for each in rival.pair)
        spread = column.numeric and rival.numeric and highest < 3 * column.highest <= 6 * highest
        return 2 * column.distinct <= nodes and not spread

    def _outdoes(self, rival: _Overlap, own: _Overlap) -> bool:
        """Tell whether the rival shares far more, and what it leaves out is a row's id, a time or one of few kinds."""
        if rival.share < HALF or 2 * own.share > rival.share or (rival.numeric and rival.shared <= MOST_RATINGS):
            return False
        nodes = min(self.columns[at].distinct for at in rival.pair)
        left_out = [at for at in self.first if at not in rival.pair]
        if self._by_chance(rival):
            return all(self.columns[at].unix_time for at in left_out)
        return all(
            self.columns[at].unix_time or (self._unique(at) and own.within < HALF) or self._few(at, nodes, rival)
            for at in left_out
        )

    def _contests(self, rival: _Overlap, own: _Overlap) -> bool:
        left_out = [at for at in self.first if at not in rival.pair]
        if self.first[0] in left_out and self._unique(self.first[0]):  # the ids of edges, or a list of neighbours
            return rival.share >= max(WEAK, own.share - WEAK)
        few = any(self._few(at, rival.shared, rival) for at in left_out)
        if rival.share >= STRONG:
            apart = len(left_out) == 1 and (own.within < HALF or not self._by_chance(rival))
            return (few or apart or any(map(self._unique, left_out))) and rival.share >= own.share + 0.25
        tops = sorted(self.columns[at].highest for at in rival.pair)
        alike = not self._by_chance(rival) or tops[0] >= STRONG * tops[1]
        return alike and (few or not rival.numeric) and rival.share >= max(WEAK, 4 * own.share)

    def _suspect(self, own: _Overlap) -> bool:
        """Tell whether the first two columns hold a row's id, a time or a relation, though no pair shares values."""
        if self.given is not None or own.within >= HALF or not self.later:
            return False
        one, other, third = (self.columns[at] for at in (*self.first, self.later[0]))
        fewest = min(one.distinct, third.distinct)
        relation = not other.numeric and one.numeric == third.numeric and other.distinct < fewest
        if relation and (other.distinct == 1 or 2 * other.distinct <= fewest):
            return True
        row_id = one.counter and self._unique(self.first[0]) and (not third.numeric or third.distinct > MOST_RATINGS)
        return row_id or (one.unix_time != other.unix_time and not third.unix_time and third.distinct > MOST_RATINGS)


def has_rivals(edges: EdgeTable) -> bool:
    """Tell, from the first rows alone, whether other columns than the first two could be the endpoints."""
    return bool(edges.candidates) and _Evidence(edges).can_differ


def choose_between_types(edges: EdgeTable, room: int) -> Pair:
    """Do as `choose_endpoints` does. The ids of two node types meet only by chance, so values settle nothing."""
    first, names = (edges.src, edges.dst), other_names(edges.table, edges.no_ends)
    if (chosen := choose_endpoints(edges, room)) == column_names.find_endpoints(names) or not edges.candidates:
        return chosen
    if chosen != first or any(names[at] for at in _Evidence(edges).later):
        raise _unclear(edges.table, first)
    return chosen


def choose_endpoints(edges: EdgeTable, room: int) -> Pair:
    """Return the columns of the source and the target."""
    if not edges.candidates:
        return edges.src, edges.dst
    one, other = _choose(_Evidence(edges), room)
    swapped = (edges.given == edges.src == other) or (edges.given == edges.dst == one)
    return (other, one) if swapped else (one, other)


def _choose(evidence: _Evidence, room: int) -> Pair:
    table, sketches, due = evidence.table, evidence.columns, 1 << 14
    if not evidence.can_differ:
        return evidence.first
    columns = [at for at in sketches if at in evidence.later or (at in evidence.first and sketches[at].length)]
    for first, batch in table.read(columns, room // 2) if columns else ():
        for at, cells in zip(columns, batch, strict=True):
            sketches[at].add(cells)
        evidence.rows = first + len(batch[0])
        if evidence.rows >= due:
            if evidence.confirmed():
                return evidence.first
            due *= 2
    if pair := evidence.verdict():
        return pair
    raise _unclear(table, evidence.first)


def _unclear(table: Table, first: Pair) -> InputError:
    return InputError(
        f"{table.path} has the columns {table.names if any(table.names) else list(range(len(table.names)))}, and "
        f"their values do not show that {table.describe(first[0])} and {table.describe(first[1])} "
        "are the endpoints. Name them in `edges.src` and `edges.dst`, or give their positions from 0."
    )
