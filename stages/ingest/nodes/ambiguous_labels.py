"""Refuse labels that can be read in two ways. A recipe with `unlabelled` has said which is meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.nodes.classes import MISSING_WORDS, NUMBER

# Each word could mark a missing label. It is taken for a class if another label matches its pattern.
PERHAPS_MISSING = {
    "NA": r"eu|asia|apac|emea|latam",
    "None": r"mild|moderate|severe|low|medium|high|minor|major|light|heavy|some|partial|full|weak|strong|all",
    "-": r"\+",
}
OTHER_CLASSES = r"others?|rest|more|[^#\s]*\d\S*"  # beside whole numbers
INTERVAL = r"\([^,]*\d[^,]*, [^,]+\]|\[[^,]*\d[^,]*, [^,]+\)"  # as `pandas.cut` writes it
SENTINELS = (99, 255, 999, 9999, 99999, 65535, 2**31 - 1, 2**32 - 1, -99, -100, -999, -9999, -99999, -(2**31))
FAR = 4  # a sentinel is at least so many times as large as any label
AS_TYPED = "`unlabelled: []` takes every label as it is typed."


def _stray_numbers(lowest: float, highest: float, sentinels: Iterable[float]) -> Iterator[str]:
    """Yield a message for each number such as 255 or -999 that lies far outside the other labels."""
    for value in sorted(sentinels):
        if lowest < highest and abs(value) >= FAR * max(abs(lowest), abs(highest)):
            yield (
                f"the label {value:.0f} lies far from the others, {lowest:g} to {highest:g}. If it means no label, set "
                f"`unlabelled: [{value:.0f}]`."
            )


def stray_values(batches: Iterable[np.ndarray]) -> Iterator[str]:
    """Read all targets of a regression. Only a negative sentinel is doubted, since large values are common."""
    lowest, highest, found = np.inf, -np.inf, set()
    for values in batches:
        marked = np.isin(values, SENTINELS) & (values < 0)
        found |= set(np.unique(values[marked]).tolist())
        usual = values[~marked & ~np.isnan(values)]
        lowest, highest = usual.min(initial=lowest), usual.max(initial=highest)
    return _stray_numbers(lowest, highest, found)


def _unlabelled(word: str, cause: str) -> str:
    return f"{word!r} {cause}. If it means no label, set `unlabelled: [{word!r}]`."


def _stray_words(labels: list[str]) -> Iterator[str]:
    words = [label for label in labels if not NUMBER.fullmatch(label) and not label.isdigit()]
    numbers = [label for label in labels if NUMBER.fullmatch(label)]
    fractions = any(float(label) % 1 for label in numbers)
    if len(words) == 1 < len(numbers) and (fractions or not re.fullmatch(OTHER_CLASSES, words[0].lower())):
        yield _unlabelled(words[0], "is the only label that is no number")
    codes = all(len(label) <= 4 and label.isupper() for label in labels)
    for word, company in PERHAPS_MISSING.items():
        is_class = (codes and len(labels) > 1) or any(re.fullmatch(company, label.lower()) for label in labels)
        if word in labels and not is_class:
            yield _unlabelled(word, "could be a class, or mark a missing label")


def _joined(labels: list[str]) -> Iterator[str]:
    if any(re.fullmatch(INTERVAL, label) for label in labels):
        return
    known = set(labels)
    for mark in "|, ":
        parts = {label: [part.strip() for part in label.split(mark)] for label in labels if mark in label}
        counts = Counter(part for each in parts.values() for part in set(each) if mark != " ")
        for label, each in parts.items():
            alone = [part in known for part in each]
            recur = all(part in known or counts[part] > 1 for part in each)
            if recur or (mark == "|" and any(alone)) or re.fullmatch(r"\[.*\]|\{.*\}", label):
                yield f"{label!r} looks like several labels, and would be one class. Join several labels with ';'."


def _twins(labels: list[str]) -> Iterator[str]:
    first: dict[str, str] = {}
    for label in labels:
        folded = unicodedata.normalize("NFKC", label).rstrip(". ")
        if (other := first.setdefault(folded.casefold() if len(folded) > 2 else folded, label)) != label:
            yield f"the labels {other!a} and {label!a} look alike, and would be two classes. Spell them alike."


def doubts(classes: list[Any]) -> Iterator[str]:
    if classes and isinstance(classes[0], str):
        for check in (_stray_words, _joined, _twins):
            yield from check(classes)
    elif usual := [label for label in classes if label not in SENTINELS]:
        yield from _stray_numbers(min(usual), max(usual), set(classes) - set(usual))


def lone_class(classes: list[Any], left_out: list[Any]) -> Iterator[str]:
    """Yield a message if a word such as `missing` was left out, and only one class remains."""
    words = [text for text in map(str, left_out) if text.isalpha() and text.lower() in MISSING_WORDS]
    if len(classes) == 1 and isinstance(classes[0], str) and words:
        yield _unlabelled(words[0], f"could be the other class beside {classes[0]!r}")


def refuse(place: object, found: Iterator[str]) -> None:
    for doubt in found:
        raise InputError(f"{place}: {doubt} {AS_TYPED}")
