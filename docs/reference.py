"""Fill the tables of keys in recipes.md from the parameter models."""

import ast
import inspect
import json
import re
import types
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.recipe.recipe_file import _Top
from outcrop.pipeline.stage.registry import own_types

PAGE = Path(__file__).with_name("recipes.md")
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def meanings(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for each in (each for each in reversed(model.__mro__) if each.__module__.startswith("outcrop.")):
        for key, after in pairwise(ast.parse(inspect.getsource(each)).body[0].body):
            if isinstance(key, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[key.target.id] = " ".join(after.value.value.split())
    return found


def allowed(kind: Any) -> Iterator[str]:
    """Yield the choices and the bounds that a type, or a piece of its metadata, declares."""
    if get_origin(kind) is Literal:
        yield from (f"`{each}`" for each in get_args(kind))
    elif get_origin(kind) in (Union, types.UnionType, Annotated) or isinstance(kind, FieldInfo):
        for each in [kind.annotation, *kind.metadata] if isinstance(kind, FieldInfo) else get_args(kind):
            yield from allowed(each)
    else:
        bounds = ((sign, getattr(kind, name)) for name, sign in BOUNDS.items() if hasattr(kind, name))
        yield from (f"{sign} {'2⁶³' if value == 1 << 63 else f'{value:,}'}" for sign, value in bounds)


def rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    texts = meanings(model)
    for name, field in sorted(model.model_fields.items(), key=lambda pair: pair[0] == "to"):
        key, value = prefix + (field.alias or name), field.default
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from rows(field.annotation, f"{key}.")
            continue
        default = "required" if field.is_required() else "" if value in (None, {}) else json.dumps(value).strip('"')
        yield f"| `{key}` | {default} | {', '.join(allowed(field))} | {texts.get(name, '')} |\n"


def filled(page: str) -> str:
    models = {"recipe": _Top, "resources": Resources, **own_types()}

    def table(match: re.Match[str]) -> str:
        head = "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
        return f"<!-- keys of {match[1]} -->\n{head}{''.join(rows(models.pop(match[1])))}<!-- end -->"

    page = re.sub(r"<!-- keys of (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)
    assert not models, f"{PAGE.name} has no section for {', '.join(models)}"
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
