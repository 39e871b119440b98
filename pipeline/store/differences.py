"""The keys that tell results of one type apart."""

from collections.abc import Iterator, Mapping
from typing import Any

from outcrop.pipeline.base.sizes import format_value
from outcrop.pipeline.store.result import Result


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, format_value(value)


def _settings(result: Result, results: Mapping[str, Result]) -> dict[str, str]:
    """Return its keys, and those of the results that it was made from, by their type."""
    settings, waiting, seen = dict(flatten(result.identity["parameters"])), [result], set[str]()
    for each in waiting:
        for key in each.identity["inputs"].values():
            if key in results and key not in seen:
                seen.add(key)
                waiting.append(earlier := results[key])
                settings = dict(flatten(earlier.identity["parameters"], f"{earlier.use}: ")) | settings
    return settings


def find_differences(results: Mapping[str, Result]) -> dict[str, dict[str, str]]:
    """Return, for each result by its key, its values of the settings in which those of its type differ."""
    differences: dict[str, dict[str, str]] = {}
    for use in {each.use for each in results.values()}:
        kin = {key: _settings(each, results) for key, each in results.items() if each.use == use}
        names = sorted(set().union(*kin.values()))
        differing = [name for name in names if len({each.get(name) for each in kin.values()}) > 1]
        differences |= {key: {name: each.get(name, "default") for name in differing} for key, each in kin.items()}
    return differences
