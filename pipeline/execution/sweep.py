"""Run a recipe at every combination of some values, and sum up over the seeds and the splits."""

import math
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError, placed
from outcrop.pipeline.base.sizes import format_value
from outcrop.pipeline.execution.scheduler import carry_out
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.exports import check_targets
from outcrop.pipeline.recipe.recipe_file import Recipe, load_recipe
from outcrop.pipeline.store.store import Store

MOST_POINTS = 1000
FITS_A_FILE_NAME = re.compile(r"[\w.+-]{1,24}", re.ASCII)


@dataclass(frozen=True)
class Choice:
    """One value of a swept key."""

    key: str
    value: Any
    word: str  # for a file's name

    @property
    def repeats(self) -> bool:
        """Tell whether it only chooses a seed or a split. Other shares of a split make another experiment."""
        *_, parent, last = self.key.split(".")
        sized = isinstance(self.value, dict) and any(isinstance(each, float) for each in self.value.values())
        return last == "seed" or (parent, last) == ("split", "fold") or (last == "split" and not sized)

    def affects(self, recipe: Recipe, name: str) -> bool:
        return any(f"{self.key}.".startswith(f"stages.{each}.") for each in recipe.select([name]))


def _choices(key: str, sweeps: Mapping[str, Sequence[Any]]) -> list[Choice]:
    texts, parts = list(map(format_value, sweeps[key])), key.split(".")
    if len(parts) < 2:
        raise InputError(f"--sweep {key}: sweep a key of a stage or of `resources`, as in stages.model.lr=0.01,0.003.")
    if not texts or len(set(texts)) < len(texts):
        raise InputError(f"--sweep {key}: {'a value is repeated' if texts else 'there is no value'}. List each once.")
    clashes = sum(other.split(".")[-1] == parts[-1] for other in sweeps) > 1
    short = re.sub(r"[^\w.-]", "_", key.removeprefix("stages.") if clashes else parts[-1])
    words = texts if all(map(FITS_A_FILE_NAME.fullmatch, texts)) else range(1, len(texts) + 1)
    return [Choice(key, value, f"{short}={word}") for value, word in zip(sweeps[key], words, strict=True)]


def _worded(point: Sequence[Choice]) -> str:
    return ", ".join(f"{each.key}={format_value(each.value)}" for each in point)


def _load(path: Path, overrides: Mapping[str, Any], point: Sequence[Choice]) -> Recipe:
    with placed(f"at {_worded(point)}"):
        recipe = load_recipe(path, overrides, {each.key: each.value for each in point})
    words = {name: [each.word for each in point if each.affects(recipe, name)] for name in recipe.stages}
    return replace(recipe, points={name: ",".join(each) for name, each in words.items() if each})


def sweep(
    path: Path,
    sweeps: Mapping[str, Sequence[Any]],
    stages: Sequence[str],
    overrides: Mapping[str, Any],
    force: Collection[str],
) -> dict[str, Any]:
    """Every point's recipe is checked before the first runs. Return what `outcrop run --sweep --json` prints."""
    if (count := math.prod(map(len, sweeps.values()))) > MOST_POINTS:
        raise InputError(f"--sweep makes {count:,} points, and the limit is {MOST_POINTS:,}. List fewer values.")
    if both := sorted({*sweeps} & {*overrides}):
        raise InputError(f"{both[0]} is given to both --set and --sweep. Remove one.")
    points = list(product(*(_choices(key, sweeps) for key in sweeps)))
    recipes = [_load(path, overrides, point) for point in points]
    recipes[0].select([*stages, *force])
    for recipe in recipes:
        check_targets(recipe, recipe.select(stages and [*stages, *force]), Store(recipe.store))
    reports, forced, summary = [], set[tuple[str, ...]](), _Summary()
    for number, (point, recipe) in enumerate(zip(points, recipes, strict=True), 1):
        print(f"point {number} of {count}: {_worded(point)}", file=sys.stderr)
        # A forced stage runs once for each of its results, and again under other resources.
        resources = [each.word for each in point if each.key.startswith("resources.")]
        due = {(recipe.title(name), *resources): name for name in force}
        with placed(f"at {_worded(point)}"):
            done = carry_out(make_plan(recipe, stages and [*stages, *force], [due[key] for key in due.keys() - forced]))
        forced.update(due)
        reports.append({"values": {each.key: each.value for each in point}, "stages": done})
        for name, report in done.items():
            own = [each for each in point if each.affects(recipe, name) or (name in force and each.word in resources)]
            summary.add(name, own, recipe.uses[name].type.headline(report["metrics"]))
    return {"points": reports, "summary": summary.rows()}


class _Summary:
    """A stage's results that differ only in seeds and splits make one row."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], dict[str, Any]] = {}
        self._runs: dict[tuple[str, str], dict[str, Mapping[str, float]]] = defaultdict(dict)

    def add(self, stage: str, point: Sequence[Choice], figures: Mapping[str, float]) -> None:
        if point and figures:
            others = [each for each in point if not each.repeats]
            self._values[stage, _worded(others)] = {each.key: each.value for each in others}
            self._runs[stage, _worded(others)][_worded(point)] = figures

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for group, runs in self._runs.items():
            names = dict.fromkeys(name for run in runs.values() for name in run)
            metrics = {name: _spread([run[name] for run in runs.values() if name in run]) for name in names}
            rows.append({"stage": group[0], "values": self._values[group], "runs": len(runs), "metrics": metrics})
        return rows


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": statistics.fmean(values), "deviation": statistics.stdev(values) if len(values) > 1 else None}
