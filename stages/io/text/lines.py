"""A text file as numbered lines, one at a time or in blocks."""

import io
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import MIB, format_bytes
from outcrop.pipeline.stage import InputError

BLANKS = " "  # as a delimiter: any run of spaces and tabs
PADDING = " \t\xa0\ufeff"  # around a value, and no part of it
MARKS = ("#", "%")  # a line that starts with one of these is "marked": it may be a comment
COMMENT = r"[#%]([ \t\r\n#%]|$)"  # a comment in any file, where `#7` could be an id
ATTRIBUTES = r"^(\S+ \S+) \{.*\}\s*$"  # as networkx ends an edge; they count as one cell
MOST_TITLES = 20
MAX_LINE = 4 * MIB
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
NUMBER = re.compile(r"[-+]?(\d+|[.,]\d+)([.,]\d+)*\.?([eE][-+]?\d+)?")
LF, CR = b"\n\r"

Line = tuple[int, str]
Block = tuple[int, bytes]  # the number of its first line, and whole lines in UTF-8


def all_numbers(cells: Iterable[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells))


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def line_ends(text: bytes) -> np.ndarray:
    """Mark the last byte of each line end: LF, CR LF, or CR alone."""
    data = np.frombuffer(text, np.uint8)
    ends = data == LF
    return ends | ((data == CR) & np.append(~ends[1:], True)) if CR in text else ends


def not_utf8(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8, plain or as {', '.join(COMPRESSIONS)}; or if "
        "it is no text, give its `format`."
    )


def _encoded(text: str) -> tuple[bytes, bool]:
    """Return the lines above the first that is not UTF-8, and whether those are all.

    A comment may be in any encoding, so in a marked line the bytes that are not UTF-8 become NUL.
    """
    if "\0" not in text:
        with suppress(UnicodeEncodeError):
            return text.encode(), True
    length = 0
    for line in io.StringIO(text, newline=""):
        if "\0" in line or (re.search("[\udc80-\udcff]", line) and not line.lstrip().startswith(MARKS)):
            break
        length += len(line)
    return re.sub("[\udc80-\udcff]", "\0", text[:length]).encode(), length == len(text)


def read_blocks(path: Path, skip: int, size: int, span: tuple[int, int] | None = None) -> Generator[Block, None, None]:
    """Yield the lines after the first `skip`. A block has `size` characters and the rest of the line they end in.

    In a plain file, `span` may give the byte at which those lines start, and one at which to stop.
    """
    try:
        with ExitStack() as opened:
            stream, number = opened.enter_context(open_bytes(path)), skip + 1 if span else 1
            stream = stream.get_stream(span[0], span[1] - span[0]) if span else stream
            encoding = "utf-8" if span and span[0] else "utf-8-sig"
            file = opened.enter_context(io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""))
            while number <= skip and file.readline(MAX_LINE):
                number += 1
            while text := file.read(size) + (rest := file.readline(MAX_LINE)):
                block, whole = _encoded(text)
                if too_long := whole and len(rest) == MAX_LINE:
                    block = b"".join(block.splitlines(keepends=True)[:-1])
                if block:  # a faulty line is refused only once those above it have been taken
                    yield number, block
                    number += int(np.count_nonzero(line_ends(block))) if size else 1
                if too_long:
                    raise InputError(f"{path}, line {number} is over {format_bytes(MAX_LINE)}, the limit. Split it.")
                if not whole:
                    raise not_utf8(path, number)
    except OSError as error:
        raise InputError(f"{path} cannot be read to its end ({error}). Export or copy it again.") from error


def read_lines(path: Path, skip: int = 0) -> Iterator[Line]:
    return ((number, line.decode()) for number, line in read_blocks(path, skip, 0))
