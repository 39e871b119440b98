"""A checked recipe: its store, its resources and its graph of stages."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError

from outcrop.pipeline.base.errors import InputError, suggest
from outcrop.pipeline.base.parameters import Location, Parameters, local_path
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.base.urls import Url, redacted
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.recipe.python_objects import NO_DATA_HERE, PythonObjects
from outcrop.pipeline.recipe.yaml_document import Document, Place
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.stage.registry import Use, find_use, own_types, stage_types
from outcrop.pipeline.stage.user_imports import keeping_aside
from outcrop.pipeline.store.claims import labels_of
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store, cache_folder

if TYPE_CHECKING:
    from outcrop.pipeline.store.copying import RemoteResult

P = TypeVar("P", bound=Parameters)


class _Top(Parameters):
    version: Literal[1] = 1
    """The version of the recipe format."""
    store: Location | None = None
    """The folder for results. By default, the recipe's name ending in `.store`; for a dict, `outcrop.store`."""
    resources: Resources | None = None
    """See [Resources](#resources)."""
    stages: dict[str, dict[str, Any]] = Field(min_length=1)
    """Names, each with a `use` and that stage's keys."""


@dataclass(frozen=True)
class Recipe:
    document: Document
    store: Path
    resources: Resources
    stages: dict[str, Stage]  # each after those that it refers to
    uses: dict[str, Use]
    opened: dict[str, Result]  # those that other stores hold
    remote: dict[str, "RemoteResult"]  # those of them that have to be cached before their files are read
    labels: tuple[str, ...]  # under which the store records what this run leads to
    points: dict[str, str] = field(default_factory=dict)  # in a sweep, what sets each stage apart from its other runs

    def title(self, name: str) -> str:
        return f"{name} {self.points[name]}" if name in self.points else name

    def target(self, name: str) -> Path | Url | None:
        path = self.stages[name].target()
        return path.with_stem(f"{path.stem}.{self.points[name]}") if path and name in self.points else path

    def select(self, names: Sequence[str]) -> list[str]:
        """Return the named stages and what they need, in running order; all if none is named."""
        whole = self.document.path if self.document.has_file else "the recipe"
        for name in names:
            if name not in self.stages:
                raise InputError(f"{whole} has no stage {name!r}. {suggest(name, self.stages)}")
        wanted = set(names or self.stages)
        for name, stage in reversed(self.stages.items()):
            if name in wanted:
                wanted.update(stage.references().values())
        return [name for name in self.stages if name in wanted]


@keeping_aside()
def load_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any],
    swept: Mapping[str, Any] | None = None,
    objects: PythonObjects | None = None,
) -> Recipe:
    """`objects` takes in the tables, arrays, classes and functions among the values."""
    if not isinstance(recipe, str | os.PathLike | Mapping):
        raise InputError(f"a recipe is a path or a dict, got a {type(recipe).__name__}.")
    document = Document(recipe if isinstance(recipe, Mapping) else local_path(recipe, "the recipe"))
    objects = objects or PythonObjects()
    for option, values in (("--set", overrides), ("--sweep", swept or {})):
        for dotted, value in values.items():
            document.override(dotted, value, option)
    top = _validate(_Top, document.values, (), document, objects)
    path, resources = document.path if document.has_file else None, top.resources or Resources()
    store = top.store or (path or Path("outcrop")).absolute().with_suffix(".store")
    uses, stages, opened, remote = {}, {}, {}, {}
    for name, values in objects.stand_ins(top.stages, resources.scratch or store / "scratch").items():
        uses[name] = _use(name, values, document)
        keys = {key: value for key, value in values.items() if key != "use"}
        stages[name] = _validate(uses[name].type, keys, ("stages", name), document, objects)
        with document.blaming("stages", name):
            match stages[name].elsewhere():
                case Url() as url, wanted:
                    from outcrop.pipeline.store.copying import RemoteResult
                    from outcrop.pipeline.store.origins import RemoteStore

                    remote[name] = RemoteResult(RemoteStore.existing(url, cache_folder(store, url)), wanted)
                    opened[name] = remote[name].result
                case Path() as folder, wanted:
                    opened[name] = _open(folder, wanted)
    if place := objects.misplaced(stages.values()):
        raise document.error(place, NO_DATA_HERE)
    ordered = _in_running_order(stages, document)
    _check_kinds(stages, uses, opened, document)
    _check_outputs(stages, document)
    labels = labels_of(path, {**overrides, **(swept or {})}, bool(swept))
    return Recipe(document, store, resources, ordered, uses, opened, remote, labels)


def _open(folder: Path, name: str) -> Result:
    store = Store.existing(folder)
    if result := store.named(name):
        result.check_current()
        return result
    raise InputError(f"{folder} has no result named {name!r}. {suggest(name, store.names())}")


def _use(name: str, values: dict[str, Any], document: Document) -> Use:
    if "use" not in values:
        raise document.error(("stages", name), f"`use` is missing. Add one of: {', '.join(sorted(stage_types()))}.")
    with document.blaming("stages", name, "use"):
        return find_use(str(values["use"]), document.path.absolute().parent)


def _validate(model: type[P], values: Any, place: Place, document: Document, objects: PythonObjects) -> P:
    try:
        return model.model_validate(values, context={"folder": document.path.absolute().parent})
    except ValidationError as failure:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        inner = [str(key) for key in error["loc"]]
        match error["type"]:
            case "extra_forbidden":
                problem = f"unknown key {inner[-1]!r}. {suggest(inner[-1], _keys_at(model, inner[:-1]))}"
            case "missing":
                problem = "this key is required. Add it."
            case _ if objects.holds(error["input"]):
                problem = NO_DATA_HERE
            case "value_error":
                problem = f"{error['ctx']['error']}."
            case "model_type" | "dict_type":
                problem = f"expected a mapping of keys to values, got {error['input']!r}."
            case "path_type":
                problem = f"expected a path, got {error['input']!r}."
            case _:
                problem = f"{error['msg']}, got {error['input']!r}."
        raise document.error((*place, *inner), redacted(problem)) from None


def _keys_at(model: type[BaseModel], place: Sequence[str]) -> list[str]:
    models, keys = [model], iter(place)
    for key in (key for key in keys if not key.isdigit()):
        options: list[Any] = [each.model_fields[key].annotation for each in models if key in each.model_fields]
        for option in options:
            options += get_args(option)
        models = [option for option in options if isinstance(option, type) and issubclass(option, BaseModel)]
        if any(get_origin(option) is dict for option in options):
            next(keys, None)  # a name that the user chose
    return list({field.alias or name for each in models for name, field in each.model_fields.items()})


def _in_running_order(stages: dict[str, Stage], document: Document) -> dict[str, Stage]:
    for name, stage in stages.items():
        for key, other in stage.references().items():
            if other not in stages:
                raise document.error(("stages", name, key), f"there is no stage {other!r}. {suggest(other, stages)}")
    needs = {name: stage.references().values() for name, stage in stages.items()}
    try:
        return {name: stages[name] for name in TopologicalSorter(needs).static_order()}
    except CycleError as error:
        cycle = error.args[1]
        problem = f"the stages form a cycle: {' -> '.join(cycle)}. Point one of them at a stage outside it."
        raise document.error(("stages", cycle[0]), problem) from None


def _check_kinds(stages: dict[str, Stage], uses: dict[str, Use], opened: dict[str, Result], document: Document) -> None:
    for name, stage in stages.items():
        for key, other in stage.references().items():
            kind, result = stage.takes[key], opened.get(other)
            if (kinds := set(kind.split("|"))).isdisjoint(result.kinds if result else stages[other].gives):
                fitting = " or ".join(sorted(use for use, each in own_types().items() if kinds & each.gives))
                found = f"opens a result of {result.use}" if result else f"uses {uses[other].name}"
                wanted = f"uses {fitting}" if fitting else f"gives {kind!r}"
                raise document.error(("stages", name, key), f"{other!r} {found}. Name a stage that {wanted}.")


def _check_outputs(stages: dict[str, Stage], document: Document) -> None:
    sources = [(name, source) for name, stage in stages.items() for _, source in find_sources(stage)]
    taken: dict[str, str] = {}
    for name, stage in stages.items():
        if not (target := stage.target()):
            continue
        if isinstance(target, Url):
            place, readers = str(target), (reader for reader, source in sources if source.takes_in_url(target))
        else:
            place, readers = str(target.resolve()), (reader for reader, source in sources if source.takes_in(target))
        inputs = (f"an input of {reader!r}" for reader in readers)
        if clash := "a folder" if isinstance(target, Path) and target.is_dir() else next(inputs, taken.get(place)):
            raise document.error(("stages", name, "to"), f"{target} is {clash}. Choose another file.")
        taken[place] = f"written by {name!r} too"
