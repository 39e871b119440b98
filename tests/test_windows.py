"""Windows on stored arrays against the arrays themselves."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from outcrop.pipeline.base.sizes import PAGE, SPAN_SLACK, round_up
from outcrop.pipeline.memory import windows
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.memory.transfers import ScratchFile, Transfers

ROWS = 20_000


def test_a_window_has_its_rows_and_little_else(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "PIECE_BYTES", PAGE)
    wholes = [np.random.default_rng(0).integers(0, 1 << 15, (ROWS, width), np.int16) for width in (1, 2, 7)]
    arrays = [spill(tmp_path, each, 1 << 20) for each in wholes]

    @settings(max_examples=60)
    @given(st.integers(0, 2), st.lists(st.tuples(st.integers(0, ROWS), st.integers(0, 9000)), max_size=5))
    def check(which, starts):
        array, spans = arrays[which], [(low, min(ROWS, low + count)) for low, count in starts]
        window = windows.Window(array, spans).load(aligned_bytes, transfers.read_rows)
        most = sum((high - low) * array.row_bytes + SPAN_SLACK for low, high in spans)
        assert window.nbytes <= min(most, round_up(array.nbytes))
        for low, high in [*spans, *(((low + high) // 2, high) for low, high in spans)]:
            assert window.rows(low, high).tobytes() == wholes[which][low:high].tobytes()
            assert window.pages(low, high)[array.place(low, high)].tobytes() == wholes[which][low:high].tobytes()

    with ScratchFile(tmp_path) as scratch:
        transfers = Transfers(scratch)
        check()
        transfers.close()
