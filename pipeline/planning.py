"""Decide what a recipe would reuse and run, and what that would take. Planning writes nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from outcrop.pipeline.errors import StoreError
from outcrop.pipeline.recipe import Recipe
from outcrop.pipeline.sources import Source, find_sources
from outcrop.pipeline.stage import Stage
from outcrop.pipeline.store.files import digest
from outcrop.pipeline.store.keys import Fingerprints
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.uses import Use


@dataclass(frozen=True)
class Step:
    name: str
    use: Use
    key: str
    stage: Stage
    identity: dict[str, Any]  # all that the result depends on
    result: Result | None  # the stored result to reuse
    forced: bool
    reason: str


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    store: Store
    fingerprints: Fingerprints
    steps: dict[str, Step] = field(default_factory=dict)


def make_plan(recipe: Recipe, names: Sequence[str] = (), force: Collection[str] = ()) -> Plan:
    recipe.select(list(force))
    store = Store(recipe.store)
    plan = Plan(recipe, store, Fingerprints(store))
    selected = recipe.select([*names, *force] if names else [])
    for name in selected:
        for place, source in find_sources(recipe.stages[name]):
            with recipe.document.blaming("stages", name, *place):
                source.files()
    for name in selected:
        plan.steps[name] = _step(name, plan, name in force)
    return plan


def _step(name: str, plan: Plan, forced: bool) -> Step:
    stage, use = plan.recipe.stages[name], plan.recipe.uses[name]
    if result := plan.recipe.opened.get(name):
        return Step(name, use, result.key, stage, result.identity, result, False, f"{result.store.name} holds it")
    parameters = plan.fingerprints.identify(stage, exclude={*stage.unkeyed, *stage.references()})
    for module, file in use.modules.items():
        parameters[f"module {module}"] = plan.fingerprints.contents(Source.model_construct(path=file))
    identity = {
        "use": use.name,
        "version": stage.version,
        "parameters": parameters,
        "inputs": {key: plan.steps[other].key for key, other in stage.references().items()},
    }
    key = f"{use.prefix}-{digest(identity)}"
    if forced:
        return Step(name, use, key, stage, identity, None, True, "forced")
    if stored := plan.store.find(key):
        return Step(name, use, key, stage, identity, stored, False, "nothing changed")
    last = None
    with suppress(StoreError):  # it only serves to explain
        last = plan.store.find(plan.store.read_index("names").get(name, key))
    return Step(name, use, key, stage, identity, None, False, _what_changed(identity, last))


def _what_changed(identity: dict[str, Any], last: Result | None) -> str:
    if last is None or last.use != identity["use"]:
        return "no stored result"
    if last.identity["version"] != identity["version"]:
        return "another version of the stage made the stored result"
    old, new = ({**each["parameters"], **each["inputs"]} for each in (last.identity, identity))
    return f"{', '.join(sorted(key for key in old | new if old.get(key) != new.get(key)))} changed"
