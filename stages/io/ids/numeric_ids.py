"""Whole numbers as other programs write them: `5.0` from pandas, `1e+05` from R, `5.000e+00` from NumPy."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.io.formats.cells import ids_as, is_text

NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
FLOAT = r"^-?((0|[1-9]\d*)\.0*|\d(\.\d*)?[eE][-+]?\d{1,3})$"  # `007` and `12e34` are names
EXACT = 2**53  # from here on, a float stands for several integers
SPREADSHEET_EXPONENTS = 1e11  # from here on, a spreadsheet writes six digits and an exponent
SPREADSHEET_DIGITS = 15  # that it keeps in any format


def rounded(texts: pa.Array) -> np.ndarray:
    """Mark the ids, all spelt as `FLOAT`, that may have lost digits, so that several nodes have become one."""
    sizes = np.abs(texts.cast(pa.float64()).to_numpy())
    digits = pc.binary_length(pc.replace_substring_regex(texts, r"[-.]|[eE].*", "")).to_numpy()
    # Java writes no plus, and R and Python shorten only what is round. Six digits, as `%g` writes, can be anything.
    short = pc.match_substring(texts, "+").to_numpy(zero_copy_only=False) & (sizes >= 10.0 ** digits.clip(max=99))
    capital = pc.match_substring(texts, "E").to_numpy(zero_copy_only=False)
    spelt_out = np.log10(sizes.clip(1, EXACT)).astype(int) + 1
    longer = (pc.binary_length(texts).to_numpy() >= spelt_out) & (digits > 2)
    return (sizes >= EXACT) | (short & (longer | ((sizes >= SPREADSHEET_EXPONENTS) & (capital | (digits > 2)))))


def as_integers(ids: pa.Array) -> pa.Array | None:
    """Return int64, if every id is a whole number that has all its digits."""
    if (whole := ids_as(ids, "int64")) is not None or not is_text(ids):
        return whole
    if pc.match_substring(ids, ",").true_count:  # a decimal comma; `1,000` stays as it is
        ids = pc.replace_substring_regex(ids, r",(0{1,2}|\d+[eE].*)$", r".\1")
    floats = pc.match_substring_regex(ids, FLOAT)
    if not floats.true_count or (whole := ids_as(pc.if_else(floats, pa.scalar("0", ids.type), ids), "int64")) is None:
        return None
    values = (spelt := ids.filter(floats)).cast(pa.float64()).to_numpy()
    if rounded(spelt).any() or (values % 1).any():
        return None
    return pc.replace_with_mask(whole, floats, pa.array(values.astype(np.int64)))


def end_in_zeros(ids: np.ndarray) -> bool:
    """Tell whether many long ids all have zeros after their 15th digit, which is how a spreadsheet rounds them."""
    texts = [str(value) for value in np.unique(ids[ids >= 10 ** (SPREADSHEET_DIGITS + 1)][:64]).tolist()]
    kept = [len(text.rstrip("0")) for text in texts]
    return len(texts) > 2 and max(kept) == SPREADSHEET_DIGITS and len({text[:9] for text in texts}) > 1
