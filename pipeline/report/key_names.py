"""Word the keys in which results differ, for a column's heading or a legend."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from outcrop.pipeline.base.parameters import Parameters
from outcrop.pipeline.base.sizes import format_value
from outcrop.pipeline.store.differences import ABSENT
from outcrop.pipeline.store.result import Result

MOST_IN_LEGEND = 5  # keys


def short_names(values: Mapping[str, str], taken: Collection[str]) -> dict[str, str]:
    """Call `ingest: edges.path` `edges`, unless two keys would share that name, or a figure has it, as `val`."""
    short = {key: key.rpartition(": ")[2].removesuffix(".path") for key in values}
    counts = Counter([*short.values(), *taken])
    return {name if counts[name] == 1 else key: values[key] for key, name in short.items()}


def legends(kin: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Add its differences to each label. Of many keys, take only those that tell more results apart."""
    every = list(dict.fromkeys(key for own in kin.values() for key in own))
    keys, kinds = list[str](), 1
    for key in every:
        more = len({tuple(map(own.get, [*keys, key])) for own in kin.values()})
        if more > kinds or len(every) <= MOST_IN_LEGEND:
            keys, kinds = [*keys, key], more
    worded = {}
    for label, own in kin.items():
        values = [f"{key}={own[key]}" for key in keys if own.get(key, ABSENT) != ABSENT] + ["…"] * (keys != every)
        worded[label] = f"{label}: {', '.join(values)}" if values else label
    return worded


def _mappings(annotation: Any) -> Iterator[type[Parameters]]:
    if arguments := get_args(annotation):
        yield from (found for each in arguments for found in _mappings(each))
    elif isinstance(annotation, type) and issubclass(annotation, Parameters):
        yield annotation


def default_of(types: Mapping[str, type[Parameters]], result: Result, key: str) -> str:
    """Spell the value of a key that a result does not record, as far as its stage declares one."""
    forms, given = list(_mappings(types.get(result.use))), result.identity["parameters"]
    for part in key.split("."):
        if not isinstance(given, dict) or any(part in form.unused_keys(given) for form in forms):
            return ABSENT
        fields = [field for form in forms for name, field in form.model_fields.items() if part == (field.alias or name)]
        if fields:  # or else the part may be a name of the user's, as under `node_types`
            forms = [form for field in fields for form in _mappings(field.annotation)]
        given = given.get(part, {} if fields and isinstance(fields[0].default, Parameters) else None)
    default = fields[0].default if len(fields) == 1 else None
    if isinstance(default, str | int | float):
        return format_value(default)
    return ABSENT if fields and fields[0].is_required() else "default"
