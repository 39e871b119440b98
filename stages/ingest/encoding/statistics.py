"""Statistics of a stream of batches, in bounded memory. How the stream is cut into batches does not change them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

KEPT_BITS = 30  # of a deviation: more than float32 has, and too few to show the order of the sums
COUNTED_VALUES = 2048
LONGEST_VALUE = 128  # bytes; a longer text is no category
COUNTS_BYTES = 2 * COUNTED_VALUES * (LONGEST_VALUE + 16)


class Moments:
    """The first three moments of each column, NaN left out. Sums are taken around the first value, to keep digits."""

    def __init__(self, width: int = 1) -> None:
        self._origin, self._sums = np.full(width, np.nan), np.zeros((3, width))
        self.counts, self.has_gaps = np.zeros(width, np.int64), False

    def add(self, rows: np.ndarray) -> None:
        gaps = np.isnan(rows)
        if len(rows) and not self.counts.all():
            firsts = rows[gaps.argmin(0), np.arange(rows.shape[1])]
            self._origin = np.where(self.counts > 0, self._origin, firsts)
        offsets = rows - self._origin
        if gaps.any():
            offsets[gaps], self.has_gaps = 0, True
            self.counts -= gaps.sum(0)
        self.counts += len(rows)
        squares = offsets * offsets
        self._sums += [offsets.sum(0), squares.sum(0), (squares * offsets).sum(0)]

    def _central(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        one, two, three = self._sums / np.maximum(self.counts, 1)
        return one, np.sqrt(np.maximum(two - one * one, 0)), three - 3 * one * two + 2 * one**3

    def scaling(self) -> tuple[list[float], list[float]]:
        """Return the means and the deviations, as scikit-learn's `StandardScaler` has them."""
        offset, deviations, _ = self._central()
        means, step = np.nan_to_num(self._origin) + offset, np.ldexp(1.0, np.frexp(deviations)[1] - KEPT_BITS)
        rounded = np.where(deviations > 0, np.round(means / step) * step, means)
        return rounded.tolist(), (np.round(deviations / step) * step).tolist()

    @property
    def skewness(self) -> float:
        _, (deviation,), (third,) = self._central()
        return round(float(third / deviation**3), 6) if deviation**3 else 0.0


class CommonValues:
    """Counts texts. Of over `COUNTED_VALUES` distinct ones it keeps the commonest, by the method of Misra and Gries.

    Those include all with a share above 1 / `COUNTED_VALUES`, but their counts are too low until they are counted
    `again` in a second pass.
    """

    def __init__(self) -> None:
        self._values, self._counts = pa.array([], pa.large_string()), np.zeros(0, np.int64)
        self.total, self.overflowed, self.is_recount = 0, False, False

    def add(self, values: pa.Array, counts: np.ndarray) -> None:
        """A null is no value, and a long text counts only towards the total."""
        self.total += int(counts[values.is_valid().to_numpy(zero_copy_only=False)].sum())
        if self.is_recount:
            places = pc.index_in(values, self._values).fill_null(-1).to_numpy()
            np.add.at(self._counts, places[places >= 0], counts[places >= 0])
            return
        short = pc.less_equal(pc.binary_length(values), LONGEST_VALUE).fill_null(False).to_numpy(zero_copy_only=False)
        coded = pc.dictionary_encode(pa.concat_arrays([self._values, values.filter(short)]))
        self._values, weights = coded.dictionary, np.append(self._counts, counts[short])
        self._counts = np.bincount(coded.indices.to_numpy(), weights, len(self._values)).astype(np.int64)
        if len(self._counts) > COUNTED_VALUES:
            self._counts -= np.partition(self._counts, -COUNTED_VALUES - 1)[-COUNTED_VALUES - 1]
            self._values, self._counts = self._values.filter(self._counts > 0), self._counts[self._counts > 0]
            self.overflowed = True

    def again(self) -> None:
        self._counts, self.total, self.is_recount = np.zeros_like(self._counts), 0, True

    def commonest(self) -> list[tuple[str, int]]:
        """Return values with their counts, the highest first, and equal ones in the order of the values."""
        least = self.total // COUNTED_VALUES if self.overflowed else 0
        pairs = zip(self._values.to_pylist(), self._counts.tolist(), strict=True)
        return sorted((pair for pair in pairs if pair[1] > least), key=lambda pair: (-pair[1], pair[0]))
