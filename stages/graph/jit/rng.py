"""The counter-based generator. A draw is a hash of its coordinates, so it does not depend on the order of work."""

import numpy as np

from outcrop.stages.graph.jit.decorators import inline

_MASK = (1 << 64) - 1


def stream(*coordinates: int) -> int:
    """Return the key of an independent stream, such as that of (seed, epoch, layer), as a signed 64-bit number."""
    key = 0
    for coordinate in coordinates:
        with np.errstate(over="ignore"):
            key = int(draw64.py_func(key, coordinate & _MASK))
    return key - (key >> 63 << 64)


def draws(key: int, counters: np.ndarray) -> np.ndarray:
    """Return `draw64` for each of some counters, outside a kernel."""
    return draw64.py_func(key & _MASK, counters)


@inline
def draw64(key: int, counter: int) -> np.uint64:
    """Return output number `counter` of SplitMix64 (Steele, Lea and Flood 2014) started at `key`."""
    x = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def uniform(key: int, counter: int) -> float:
    """Return a number in [0, 1) that stays below any count of up to 2^52 that it is multiplied by."""
    return float(np.int64(draw64(key, counter) >> np.uint64(12))) * 2.0**-52


@inline
def draw32(key: np.uint64, counter: int) -> np.uint32:
    """Return 32 bits for one column of a row whose key came from `draw64`.

    All arithmetic is 32-bit, so a loop over columns vectorises. The multipliers are those of MurmurHash3's finaliser.
    """
    x = np.uint32(np.uint32(key) + np.uint32(np.uint32(counter) * np.uint32(0x9E3779B9)))
    x = np.uint32(np.uint32(x ^ np.uint32(x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    x = np.uint32(x ^ np.uint32(key >> np.uint64(32)))
    x = np.uint32(np.uint32(x ^ np.uint32(x >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ np.uint32(x >> np.uint32(16)))


@inline
def edge_name(source: int, target: int) -> np.int32:
    """Return what an edge draws its dropout mask by, from the ingest rows of its ends. A loop draws as its node."""
    mixed = np.int32(draw64(target, source) >> np.uint64(33))
    return np.int32(source) if source == target else mixed
