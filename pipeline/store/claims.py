"""The results that each recipe of a store uses, so that neither `gc` nor another recipe's run removes them.

The index `recipes` maps a recipe's path to labels, and each label maps stage names to keys. A run replaces the keys
under its own labels only.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import READ_ONLY
from outcrop.pipeline.base.files import checksum, digest
from outcrop.pipeline.store.store import RECIPES, Store

LATEST = "latest"  # the last run of any kind
WRITTEN = "written"  # the last run that overrode no key of a stage
TEXT = "text "  # and a checksum: such a run of the file with that text, which counts while the file has it
POINT = "point "  # and a hash of its values: a point of a sweep
BEGUN = "begun"  # what the last run set out to build, and a later one can go on with


def labels_of(recipe: Path | None, settings: Mapping[str, Any], swept: bool) -> tuple[str, ...]:
    """`recipe` is None for a dict, which has no text."""
    changed = sorted((key, repr(value)) for key, value in settings.items() if key.split(".")[0] == "stages")
    if recipe and not changed:
        return LATEST, WRITTEN, TEXT + checksum(recipe)
    return (LATEST, POINT + digest(changed)) if swept else (LATEST,)


def claim(store: Store, recipe: Path, labels: Sequence[str], keys: Mapping[str, str | None]) -> None:
    name = store.relative(recipe)

    def with_keys(index: dict[str, Any]) -> dict[str, Any]:
        old = index.get(name, {})
        return index | {name: old | {label: {**old.get(label, {}), **keys} for label in labels}}

    try:
        store.revise_index(RECIPES, with_keys)
    except OSError as error:
        if error.errno not in READ_ONLY:  # a read-only store can still be reused
            raise


def begun(store: Store) -> set[str]:
    return {key for labels in store.read_index(RECIPES).values() for key in labels.get(BEGUN, {}).values() if key}


def current(store: Store, forgotten: Collection[Path]) -> dict[str, Any]:
    """Return the index without earlier texts of the recipes. Those in `forgotten` keep only their present text."""
    names, index = set(map(store.relative, forgotten)), {}
    for name, labels in store.read_index(RECIPES).items():
        text = None
        with suppress(OSError):
            text = TEXT + checksum(store.path / name) if (store.path / name).is_file() else None
        kept = (label for label in labels if label == text or not (name in names or label.startswith(TEXT)))
        index[name] = {label: labels[label] for label in kept}
    return index


def claimed_keys(index: dict[str, Any]) -> Iterator[str]:
    return (key for labels in index.values() for keys in labels.values() for key in keys.values() if key)
