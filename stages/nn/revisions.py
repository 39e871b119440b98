"""Tell whether a stored result of `train` or `predict` may be wrong, because revision 0 of its stage made it."""

from collections.abc import Callable

from outcrop.pipeline.base.errors import InputError, StoreError
from outcrop.pipeline.store.result import Result, locate
from outcrop.stages.nn.core.model import Habit, Model


def doubt(result: Result, examine: Callable[[dict[str, Result]], str | None]) -> str | None:
    """`examine` is given the result's inputs by key. It returns the doubt or None, or refuses them as a run would."""
    try:
        return examine({name: Result(locate(result.store, key)) for name, key in result.identity["inputs"].items()})
    except InputError:
        return "it was made before a check that it fails"
    except StoreError:
        return "it cannot be checked for faults that have been mended"


def doubt_habits(model: Model) -> str | None:
    return f"its model {min(each.value for each in model.habits)}, which was not followed" if model.habits else None


def check_trained_rightly(trained: Result, model: Model) -> None:
    """A model that another store holds is never trained again here, so one that was trained wrongly is refused."""
    if trained.revision or not model.habits:
        return
    weighted = any(each.facts.get("weighted") for each in trained.inputs())
    for habit in model.habits & ({Habit.PROBABILITIES, Habit.WEIGHTS} if weighted else {Habit.PROBABILITIES}):
        raise InputError(
            f"{trained.origin['stage']!r} in {trained.store} {habit.value}, and was trained by a version of Outcrop "
            f"that did not follow that. Run {trained.origin['recipe']} again."
        )
