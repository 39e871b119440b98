"""A recipe's text as plain values, with the place that each key was written."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import KIB, format_bytes

MAX_BYTES = 256 * KIB
MAX_DEPTH = 16
MAX_VALUES = 100_000

Place = tuple[str, ...]


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where}: not valid YAML: {problem}. Check the quotes, brackets and indentation.") from error


class Document:
    """The values of a recipe file, and of the overrides laid over them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path}: there is no such recipe file. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {format_bytes(MAX_BYTES)}, the limit for a recipe. Is it the right file?")
        text = path.read_bytes()
        self._left = MAX_VALUES
        self.values = self._unshared(parse_yaml(text, str(path)), 0)
        if not isinstance(self.values, dict):
            raise InputError(f"{path}: a recipe is a mapping with the keys `version`, `store` and `stages`.")
        root = YAML(typ="safe", pure=True).compose(text)
        self._origins = {place: f"{path}, line {line}" for place, line in _lines(root, ())}

    def _unshared(self, value: Any, depth: int) -> Any:
        """Copy out aliases, so that an override changes one place only, and refuse those that expand without end."""
        self._left -= 1
        if depth > MAX_DEPTH or self._left < 0:
            raise InputError(f"{self.path} has over {MAX_DEPTH} levels or {MAX_VALUES:,} values. Simplify it.")
        if isinstance(value, dict):
            return {str(key): self._unshared(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._unshared(item, depth + 1) for item in value]
        return value

    def override(self, dotted: str, value: Any) -> None:
        *parents, last = dotted.split(".")
        origin = f"--set {dotted}"
        mapping = self.values
        for depth, key in enumerate(parents, 1):
            if mapping.get(key) is None:
                mapping[key] = {}
                self._origins[tuple(parents[:depth])] = origin
            if not isinstance(mapping[key], dict):
                whole = ".".join(parents[:depth])
                raise InputError(f"{origin}: {whole} is not a mapping. Set it whole: --set '{whole}={{{last}: ...}}'.")
            mapping = mapping[key]
        mapping[last] = self._unshared(value, len(parents))
        place = (*parents, last)
        self._origins = {key: old for key, old in self._origins.items() if key[: len(place)] != place}
        self._origins[place] = origin

    def error(self, place: Sequence[str], problem: str) -> InputError:
        """Return an error that points at `place`, or at the nearest key above it that was written."""
        prefixes = (tuple(place[:length]) for length in range(len(place), 0, -1))
        origin = next((self._origins[prefix] for prefix in prefixes if prefix in self._origins), str(self.path))
        return InputError(": ".join(filter(None, [origin, ".".join(place), problem])))


def _lines(node: Node, place: Place) -> Iterator[tuple[Place, int]]:
    if isinstance(node, MappingNode) and len(place) < MAX_DEPTH:
        for key, value in node.value:
            inner = (*place, str(key.value))
            yield inner, key.start_mark.line + 1
            if key.value != "<<":
                yield from _lines(value, inner)
