"""The `split` array: one byte a node, with a bit for each split that the node is in."""

from collections.abc import Mapping

import numpy as np

from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle

SPLITTING = 101  # sets this stream apart from the others of a seed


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
