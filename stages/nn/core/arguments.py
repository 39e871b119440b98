"""Walk the nested arguments of a call."""

from collections.abc import Callable
from typing import Any


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """Change each leaf. Only plain lists, tuples and dicts are entered."""
    if type(tree) in (list, tuple):
        return type(tree)([mapped(change, each) for each in tree])
    return {name: mapped(change, each) for name, each in tree.items()} if type(tree) is dict else change(tree)


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return [each for each in found if isinstance(each, kind)]
