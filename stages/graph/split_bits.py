"""The `split` array: one byte a node, with a bit for each split that the node is in."""

from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np

from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle

SPLITTING = 101  # sets this stream apart from the others of a seed
FIRST_DATE, LAST_DATE = 1e8, 1e11  # other times are shown as the numbers that they are


def draw_split(labels: np.ndarray, fractions: Mapping[str, float], seed: int) -> np.ndarray:
    """Deal the labelled nodes out at random, the given fraction to each split."""
    labelled = np.arange(len(labels), dtype=np.int32)[labels >= 0]
    shuffle(labelled, stream(seed, SPLITTING))
    split = np.zeros(len(labels), np.uint8)
    share, start = 0.0, 0
    for name, bit in SPLITS.items():
        share += fractions.get(name, 0.0)
        stop = round(share * len(labelled))
        split[labelled[start:stop]] = bit
        start = stop
    return split


def count_split(labels: np.ndarray, split: np.ndarray) -> dict[str, int]:
    """Count the labelled nodes of each split."""
    return {name: int(np.count_nonzero(split[labels >= 0] & bit)) for name, bit in SPLITS.items()}


def format_time(seconds: float) -> str:
    """Spell the time at which a split begins."""
    return (
        f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
        if FIRST_DATE < seconds < LAST_DATE
        else f"{seconds:.15g}"
    )
