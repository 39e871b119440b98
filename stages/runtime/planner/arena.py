"""How the regather schedules divide the arena between their cache, a gradient and a wave. The planner asks here too."""

from dataclasses import dataclass

from outcrop.pipeline.base.sizes import KIB, PAGE, round_up

LEAST_HEAP = 256 * KIB  # for a user's layer to allocate from
LEAST_RECORDS = 8  # of a regathered source, in the arena
MOST_WAVES = 512  # whose needs are kept apart, at a bit for each block


@dataclass(frozen=True)
class ArenaSplit:
    """Bytes of the arena, in whole pages."""

    cache: int
    gradient: int  # the source's, for as many leading rows as fit
    wave: int  # a wave's running results, or its gathered rows and their gradients


def split_arena(arena: int, source: int, record: int, gradient: int = 0, least_wave: int = 0) -> ArenaSplit:
    """`source` is the bytes to read, none if it is in memory, and `record` the most that one block of it takes.

    The gradient comes first, since what does not fit is written once for each halo. Then, if the source does not fit,
    large waves save more than a large cache, as each wave reads again nearly all that the cache lacks.
    """
    least_wave = max(least_wave, arena // 6)
    gradient = round_up(gradient)
    if gradient > arena - least_wave - min(source, record):
        gradient = arena // 4 // PAGE * PAGE
    rest = arena - gradient
    cache = (
        round_up(source)
        if source <= rest - least_wave
        else min(round_up(source), max(record, rest // 3 // PAGE * PAGE))
    )
    return ArenaSplit(cache, gradient, rest - cache)
