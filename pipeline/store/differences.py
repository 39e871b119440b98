"""The keys that tell results of one type apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from outcrop.pipeline.base.sizes import format_value
from outcrop.pipeline.store.result import Result


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        yield from (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, format_value(value))]
        )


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
    settings = {key: _settings(each, results) for key, each in results.items()}
    kinds = defaultdict[str, list[dict[str, str]]](list)
    for key, each in results.items():
        kinds[each.use].append(settings[key])
    differing = {
        use: [name for name in sorted(set().union(*kin)) if len({each.get(name) for each in kin}) > 1]
        for use, kin in kinds.items()
    }
    return {
        key: {name: settings[key].get(name, "default") for name in differing[each.use]} for key, each in results.items()
    }
