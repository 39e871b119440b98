"""What tasks return, as JSON and back. Unlike a pickle, it can name no code but Outcrop's own dataclasses."""

import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np


def to_json_value(value: Any, roots: Sequence[Path]) -> Any:
    """A path must lie under one of `roots`, and is given from there."""
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", [to_json_value(each, roots) for each in value]]
        case dict():
            return ["dict", {key: to_json_value(each, roots) for key, each in value.items()}]
        case Path():
            # `relative_to` is slow enough to hold up many threads.
            root = next(at for at, each in enumerate(roots) if value.parts[: len(each.parts)] == each.parts)
            return ["path", root, value.parts[len(roots[root].parts) :]]
        case np.dtype():
            return ["dtype", value.str]
        case np.ndarray():
            return ["array", value.dtype.str, value.tolist()]
    parts = {each.name: to_json_value(getattr(value, each.name), roots) for each in fields(value)}
    return ["record", type(value).__module__, type(value).__name__, parts]


def from_json_value(value: Any, roots: Sequence[Path]) -> Any:
    match value:
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(from_json_value(each, roots) for each in items)
        case ["dict", items]:
            return {key: from_json_value(each, roots) for key, each in items.items()}
        case ["path", root, parts] if not any(part == ".." or "/" in part for part in parts):
            return roots[root].joinpath(*parts)
        case ["dtype", name]:
            return np.dtype(name)
        case ["array", dtype, items]:
            return np.array(items, dtype)
        case ["record", module, name, parts] if module.startswith("outcrop."):
            if is_dataclass(kind := getattr(sys.modules[module], name)) and isinstance(kind, type):
                return kind(**from_json_value(["dict", parts], roots))
        case None | int() | float() | str():
            return value
    raise ValueError(f"no task returns {value!r}")
