"""Decide what a recipe would reuse and run, and what that would take. Planning writes nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from outcrop.pipeline.base.errors import StoreError, placed
from outcrop.pipeline.base.files import digest
from outcrop.pipeline.base.sources import Source, find_sources
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.recipe.recipe_file import Recipe
from outcrop.pipeline.remote.files import Remote
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.stage.provenance import Provenance
from outcrop.pipeline.stage.registry import Use
from outcrop.pipeline.store.keys import Fingerprints
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store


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
    doubted: tuple[str, ...] = ()  # stages that run again; if their results are unchanged, this one's is reused
    previewed: bool = False  # its stage has been given only the headers of its remote inputs


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    store: Store
    fingerprints: Fingerprints
    identified: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)  # keys, and what they hash
    forced: set[str] = field(default_factory=set)  # keys
    steps: dict[str, Step] = field(default_factory=dict)


def make_plan(recipe: Recipe, names: Sequence[str] = (), force: Collection[str] = ()) -> Plan:
    recipe.select(list(force))
    store = Store(recipe.store)
    plan = Plan(recipe, store, Fingerprints(store))
    selected = recipe.select([*names, *force] if names else [])
    for name in selected:
        for place, source in find_sources(recipe.stages[name]):
            with recipe.document.blaming("stages", name, *place):
                plan.fingerprints.remote(source) if source.url else source.files()
        if isinstance(target := recipe.target(name), Url):
            with recipe.document.blaming("stages", name, "to"):
                Remote(target).stat()  # which loads its library before memory is projected
    for name in selected:
        plan.identified[name] = _identify(name, plan, {other: key for other, (key, _) in plan.identified.items()})
    plan.forced.update(plan.identified[name][0] for name in force)
    return decide(plan)


def decide(plan: Plan) -> Plan:
    """Return the plan with its steps, for the store as it is now."""
    plan = replace(plan, steps={})
    for name, (key, identity) in plan.identified.items():
        with placed(f"stage {name}"):
            plan.steps[name] = _step(name, key, identity, plan, key in plan.forced)
    return plan


def _identify(name: str, plan: Plan, keys: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """Return a stage's key, and what that is a hash of."""
    stage, use = plan.recipe.stages[name], plan.recipe.uses[name]
    if result := plan.recipe.opened.get(name):
        return result.key, result.identity
    parameters = plan.fingerprints.identify(stage, exclude={*stage.unkeyed, *stage.references()})
    for module, file in use.modules.items():
        parameters[f"module {module}"] = plan.fingerprints.contents(Source.model_construct(path=file))
    use.check_unchanged()
    identity = {
        "use": use.name,
        "version": stage.version,
        "parameters": parameters,
        "inputs": {key: keys[other] for key, other in stage.references().items()},
    }
    return f"{use.prefix}-{digest(identity)}", identity


def _step(name: str, key: str, identity: dict[str, Any], plan: Plan, forced: bool) -> Step:
    stage = plan.recipe.stages[name]
    step = partial(Step, name, plan.recipe.uses[name], key, stage, identity)
    if result := plan.recipe.opened.get(name):
        remote = plan.recipe.remote.get(name)
        return step(result, False, f"{remote.store.place if remote else result.store.name} holds it")
    if forced:  # of two stages with one key, the first makes the result for both
        return step(None, not any(each.forced and each.key == key for each in plan.steps.values()), "forced")
    if not (stored := plan.store.find(key)):
        last = None
        with suppress(StoreError):  # it only serves to explain
            last = plan.store.find(plan.store.read_index("names").get(name, key))
        return step(None, False, _what_changed(identity, last), (name,))
    inputs = {place: plan.steps[other] for place, other in stage.references().items()}
    if replaced := [each.name for each in inputs.values() if not each.result and not each.doubted]:
        return step(None, False, f"it was built on {replaced[0]}, which is made again")
    found = {place: each.result or plan.store.find(each.key) for place, each in inputs.items()}
    provenance = Provenance(plan.recipe.uses[name], stage, {place: result for place, result in found.items() if result})
    if objection := provenance.objection(stored):
        return step(None, False, objection, () if provenance.replaced_input(stored) else (name,))
    if doubted := tuple(dict.fromkeys(other for each in inputs.values() for other in each.doubted)):
        return step(None, False, f"only if {' or '.join(doubted)} comes out differently when made again", doubted)
    return step(stored, False, "nothing changed")


def _what_changed(identity: dict[str, Any], last: Result | None) -> str:
    if last is None or last.use != identity["use"]:
        return "no stored result"
    if last.identity["version"] != identity["version"]:
        return "another version of the stage made the stored result"
    old, new = ({**each["parameters"], **each["inputs"]} for each in (last.identity, identity))
    return f"{', '.join(sorted(key for key in old | new if old.get(key) != new.get(key)))} changed"
