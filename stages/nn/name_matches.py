"""Match a trained model's features and labels with a graph's, by name."""

from collections import Counter
from contextlib import suppress
from typing import Any

from outcrop.pipeline.base.errors import InputError, StoreError
from outcrop.pipeline.store.result import Result, locate
from outcrop.stages.graph.encodings import stored_encoding

SHOWN = 3  # names in a message


def feature_names(result: Result) -> list[str] | None:
    """Return those of a graph or a model. A result of Outcrop 0.1 stores none, but its ingest stage may tell."""
    names = None
    if result.has("feature_names"):
        names = result.cold("feature_names").load().tolist()
    elif result.use == "ingest":
        nodes = result.identity["parameters"].get("nodes")
        names = nodes.get("features") if isinstance(nodes, dict) else None
    elif source := result.references.get("ids") or result.identity["inputs"].get("input"):
        with suppress(StoreError):
            names = feature_names(Result(locate(result.store, source)))
    fits = names and len(names) == result.facts["features"] and all(isinstance(name, str) for name in names)
    return names if fits else None


def reads_features(trained: Result) -> bool:
    return bool(trained.facts.get("model", {}).get("name") != "lightgcn")


def _listed(names: Counter[str]) -> str:
    more = f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else ""
    return ", ".join(map(repr, list(names)[:SHOWN])) + more


def _match(known: list[str], found: list[str], what: str, advice: str) -> list[int] | None:
    if known == found:
        return None
    missing, others = Counter(known) - Counter(found), Counter(found) - Counter(known)
    causes = [f"it lacks {_listed(missing)}"] * bool(missing) + [f"it adds {_listed(others)}"] * bool(others)
    if not causes and (repeated := Counter(found) - Counter(set(found))):
        causes = [f"they come in another order, and {_listed(repeated)} names several"]
    if causes:
        raise InputError(f"the graph does not have the {what} was trained on: {'; '.join(causes)}. {advice}")
    places = {name: place for place, name in enumerate(known)}
    return [places[name] for name in found]


def _treatments(result: Result, part: str) -> dict[str, Any]:
    listed = (stored_encoding(result) or {}).get(part, ())
    return {each["column"]: each for each in listed if each["kind"] != "left out"}


def _check_encoding(trained: Result, graph: Result) -> None:
    """Features of equal names are other numbers if their means or their categories were fitted apart."""
    model = trained.origin["stage"]
    for part in ("nodes", "edges") if graph.facts.get("edge_features") else ("nodes",):
        known, found = _treatments(trained, part), _treatments(graph, part)
        if known == found and (part == "nodes" or list(known) == list(found)):  # features of edges go by position
            continue
        if not known:
            raise InputError(
                f"the columns of the graph's {part} are encoded, and {model!r} was trained on features that were not. "
                "Remove `encode`, or train again."
            )
        differing = Counter(name for name in known | found if known.get(name) != found.get(name))
        cause = f"they differ in {_listed(differing)}" if differing else "they come in another order"
        raise InputError(
            f"the columns of the graph's {part} are not encoded as they were when {model!r} was trained: "
            f"{cause if found else 'it has no encoding'}. Give its `ingest` the key `encode: {{like: STAGE}}`, where "
            "STAGE is that model or its graph."
        )


def match_features(trained: Result, graph: Result) -> list[int] | None:
    """Return the model's column for each of the graph's; or None if their orders agree, or either has no names."""
    if not reads_features(trained):
        return None
    _check_encoding(trained, graph)
    known, found = feature_names(trained), feature_names(graph)
    advice = "List the same columns in `nodes.features`, in any order, and rename any that were renamed."
    return _match(known, found, f"features that {trained.origin['stage']!r}", advice) if known and found else None


def match_labels(trained: Result, graph: Result, task: str) -> list[int] | None:
    """Return the model's output for each of the graph's classes or columns of labels, likewise."""
    known, found = (each.cold("classes").load().tolist() for each in (trained, graph))
    regressions = [each == "regression" for each in (task, trained.facts["task"])]
    if any(regressions) and not (all(regressions) and all(isinstance(each[0], str) for each in (known, found))):
        return None  # they are values, or the positions of columns
    one_has_names = isinstance(known[0], str) != isinstance(found[0], str)
    if graph.facts["labels"] != "classes" and one_has_names and list(range(len(found))) in (known, found):
        return None  # the other is the columns of an array
    advice = f"Give the same labels; or to take the outputs by position, write `init: {trained.path / 'weights.pt'}`."
    return _match(list(map(str, known)), list(map(str, found)), f"labels that {trained.origin['stage']!r}", advice)
