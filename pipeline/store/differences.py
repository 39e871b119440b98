"""The keys of results as a recipe spells them, and those that tell results of one type apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from outcrop.pipeline.base.sizes import format_value
from outcrop.pipeline.store.result import Result

CONTENTS = re.compile(r"([0-9a-f]{32}|[0-9a-f]{24})(?:\..*)?")  # of a file, with its suffix, or of a folder
GIVEN_CODE = re.compile(r"([\w.]+:[\w.<>]+)@[0-9a-f]{16,}")
ABSENT = "none"


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, format_value(value)


class Spelling:
    """Puts names in the place of the hashes in results' keys. Other contents under a name are its next version.

    `results` come oldest first. Those that recorded no names get them from `sources`, the store's index of files.
    """

    def __init__(self, results: Iterable[Result], sources: Mapping[str, list[Any]]) -> None:
        results = list(results)
        self._indexed = {entry[-1]: PurePosixPath(path).name for path, entry in sources.items()}
        self._recorded = {key: name for each in results for key, name in each.origin.get("files", {}).items()}
        self._versions, self._unnamed = defaultdict[str, list[str]](list), dict[str, str]()
        for result in results:
            self.keys(result)

    def keys(self, result: Result) -> dict[str, str]:
        return dict(_flatten(self._named("", result.identity["parameters"], result.origin.get("files", {}))))

    def _named(self, key: str, value: Any, files: Mapping[str, str]) -> Any:
        if isinstance(value, dict):
            return {inner: self._named(inner, each, files) for inner, each in value.items()}
        if isinstance(value, list):
            return [self._named("", each, files) for each in value]
        if not isinstance(value, str):
            return value
        if (key == "path" or key.startswith("module ")) and (found := CONTENTS.fullmatch(value)):
            if name := files.get(value) or self._recorded.get(value) or self._indexed.get(found[1]):
                return self._version(name, value)
            return self._unnamed.setdefault(value, f"unnamed input {len(self._unnamed) + 1}")
        return self._version(found[1], value) if (found := GIVEN_CODE.fullmatch(value)) else value

    def _version(self, name: str, contents: str) -> str:
        if contents not in (versions := self._versions[name]):
            versions.append(contents)
        return name if contents == versions[0] else f"{name} (version {versions.index(contents) + 1})"


def _lineage(result: Result, results: Mapping[str, Result]) -> dict[str, Result]:
    """Return it and the results that it was made from, nearest first, by how the names of their keys begin."""
    waiting, lineage, counts = [result], {"": result}, Counter[str]()
    for each in waiting:
        for key in each.identity["inputs"].values():
            if (earlier := results.get(key)) and earlier not in waiting:
                waiting.append(earlier)
                counts[use := earlier.use] += 1
                lineage[f"{use} {counts[use]}: " if counts[use] > 1 else f"{use}: "] = earlier
    return lineage


def find_differences(
    results: Mapping[str, Result],
    spelling: Spelling,
    default: Callable[[Result, str], str] = lambda result, key: "default",
) -> dict[str, dict[str, str]]:
    """Return, for each result by its key, its values of the keys in which those of its type or their inputs differ."""
    keys = {key: spelling.keys(each) for key, each in results.items()}
    hashed = {key: dict(_flatten(each.identity["parameters"])) for key, each in results.items()}

    def value(owner: Result | None, name: str) -> str:
        return ABSENT if owner is None else keys[owner.key][name] if name in keys[owner.key] else default(owner, name)

    differences: dict[str, dict[str, str]] = {key: {} for key in results}
    for use in {each.use for each in results.values()}:
        kin = {key: _lineage(each, results) for key, each in results.items() if each.use == use}
        names = {(start, name) for own in kin.values() for start, each in own.items() for name in keys[each.key]}
        for start, name in sorted(names):
            # A file that was only renamed makes no difference.
            if len({hashed[own[start].key].get(name) if start in own else None for own in kin.values()}) > 1:
                for key, own in kin.items():
                    differences[key][start + name] = value(own.get(start), name)
    return differences
