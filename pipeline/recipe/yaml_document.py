"""A recipe's text as plain values, with the place that each key was written."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, NodeEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node
from ruamel.yaml.parser import Parser
from ruamel.yaml.reader import ReaderError

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import KIB, format_bytes
from outcrop.pipeline.base.urls import redacted

MAX_BYTES = 256 * KIB
MAX_DEPTH = 16
MAX_VALUES = 20_000  # a long text counts as several

DICT = "<dict>"  # the name of a recipe that has no file

Place = tuple[str, ...]


def _size_check(origin: str) -> Generator[None, Any, None]:
    """Is sent a parser's events. It measures the values as they would be with every alias copied out."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values and levels
    levels: list[tuple[str | None, int]] = []  # those open: the anchor, and the values before it
    deepest, count = [0], 0  # for each open level, the levels below it
    while True:
        event = yield
        values, depth = int(isinstance(event, NodeEvent)), 0
        if isinstance(event, AliasEvent):
            values, depth = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, ScalarEvent):
            values += len(event.value) // 64
            anchors[event.anchor] = values, 0
        elif isinstance(event, CollectionStartEvent):
            anchors[event.anchor] = 1, MAX_DEPTH  # until it ends, it could only hold itself
            levels.append((event.anchor, count))
            deepest.append(0)
        elif isinstance(event, CollectionEndEvent):
            (anchor, before), depth = levels.pop(), deepest.pop() + 1
            anchors[anchor] = count - before, depth
        count, deepest[-1] = count + values, max(deepest[-1], depth)
        if len(levels) + depth > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: over {MAX_DEPTH} levels or {MAX_VALUES:,} values, the "
                "limits for a recipe, with its aliases written out. Simplify it."
            )


def parse_yaml(text: str | bytes, origin: str) -> Any:
    return _parse(text, origin)[0]


def _parse(text: str | bytes, origin: str) -> tuple[Any, dict[Place, int]]:
    """Return the values, and the line of each key. Their size is checked before any is built."""
    yaml, check = YAML(typ="safe", pure=True), _size_check(origin)
    next(check)

    class Measuring(Parser):
        def get_event(self) -> Any:
            check.send(event := super().get_event())
            return event

    yaml.Parser = Measuring
    try:
        if (root := yaml.compose(text)) is None:
            return None, {}
        lines = dict(_lines(root, ()))  # first, since building merges mappings in place
        return yaml.constructor.construct_document(root), lines
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or error
        advice = "Check the quotes and brackets, and indent with plain spaces"
        if isinstance(error, ReaderError):
            advice = "Save it as UTF-8"
        raise InputError(f"{where}: not valid YAML: {redacted(str(problem))}. {advice}.") from error


def read_yaml(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {format_bytes(MAX_BYTES)}, the limit for a recipe. Is it the right file?")
    return path.read_bytes()


def _unshared(value: Any) -> Any:
    """Copy out aliases, so that an override changes one place only, and never a program's own dict."""
    if isinstance(value, Mapping):
        return {str(key): _unshared(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unshared(item) for item in value]
    return value.item() if getattr(value, "ndim", None) == 0 else value  # a number of NumPy's or torch's


class Document:
    """The values of a recipe, and of the overrides laid over them. A dict counts as a file in the working directory."""

    def __init__(self, recipe: Path | Mapping[str, Any]) -> None:
        self._origins: dict[Place, str] = {}
        self.has_file = isinstance(recipe, Path)
        if not isinstance(recipe, Path):
            self.path, self.values = Path.cwd() / DICT, _unshared(recipe)
            return
        self.path = path = recipe
        if not path.is_file():
            raise InputError(f"{path}: there is no such recipe file. Check the path.")
        values, lines = _parse(read_yaml(path), str(path))
        self.values = _unshared(values)
        if not isinstance(self.values, dict):
            raise InputError(f"{path}: a recipe is a mapping with the keys `version`, `store` and `stages`.")
        self._origins = {place: f"{path}, line {line}" for place, line in lines.items()}

    def override(self, dotted: str, value: Any, option: str) -> None:
        *parents, last = dotted.split(".")
        origin = f"{option} {dotted}"
        mapping = self.values
        for depth, key in enumerate(parents, 1):
            if mapping.get(key) is None:
                mapping[key] = {}
                self._origins[tuple(parents[:depth])] = origin
            if not isinstance(mapping[key], dict):
                whole = ".".join(parents[:depth])
                raise InputError(f"{origin}: {whole} is not a mapping. Set it whole: --set '{whole}={{{last}: ...}}'.")
            mapping = mapping[key]
        mapping[last] = _unshared(value)
        place = (*parents, last)
        self._origins = {key: old for key, old in self._origins.items() if key[: len(place)] != place}
        self._origins[place] = origin

    def error(self, place: Sequence[str], problem: str) -> InputError:
        """Return an error that points at `place`, or at the nearest key above it that was written."""
        prefixes = (tuple(place[:length]) for length in range(len(place), 0, -1))
        whole = str(self.path) if self.has_file else ""
        origin = next((self._origins[prefix] for prefix in prefixes if prefix in self._origins), whole)
        return InputError(": ".join(filter(None, [origin, ".".join(place), problem])))

    @contextmanager
    def blaming(self, *place: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(place, str(error)) from error


def _lines(node: Node, place: Place) -> Iterator[tuple[Place, int]]:
    if isinstance(node, MappingNode):
        for key, value in node.value:
            inner = (*place, str(key.value))
            yield inner, key.start_mark.line + 1
            if key.value != "<<":
                yield from _lines(value, inner)
