"""Read a store's manifests into the sections of its report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial

from outcrop.pipeline.base.sizes import MIB, format_bytes, format_figures
from outcrop.pipeline.report.key_names import default_of, legends, short_names
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Flow, Section, Table
from outcrop.pipeline.store.differences import Spelling, find_differences
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store


def _entries(
    store: Store, results: Mapping[str, Result], spelling: Spelling, types: Mapping[str, type[Stage]]
) -> list[Entry]:
    differences, costs = find_differences(results, spelling, partial(default_of, types)), store.read_index("costs")
    leading = defaultdict[str, list[str]](list)
    for name, key in store.read_index("names").items():
        leading[key].append(name)
    names = {key: ", ".join(leading[key]) or each.origin["stage"] for key, each in results.items()}
    total, seen, labels, entries = Counter(names.values()), Counter[str](), {}, []
    for key, name in names.items():
        seen[name] += 1
        labels[key] = f"{name} #{seen[name]}" if total[name] > 1 else name
    kin, worded = defaultdict[str, dict[str, dict[str, str]]](dict), dict[str, str]()
    for key, result in results.items():
        kin[result.use][labels[key]] = short_names(differences[key], result.metrics)
    for own in kin.values():
        worded |= legends(own)
    for key, result in results.items():
        inputs = {role: labels[other] for role, other in result.identity["inputs"].items() if other in labels}
        label, cost = labels[key], costs.get(key, {})
        entries.append(Entry(names[key], label, worded[label], result, kin[result.use][label], cost, inputs))
    return entries


def _flow(entries: Sequence[Entry]) -> Flow:
    """Results of one stage share a box. Each comes after its inputs, so an arrow that would go back is left out."""
    names = {each.result.key: each.name for each in entries}
    counts, boxes = Counter(names.values()), dict[str, tuple[str, list[str]]]()
    for result in (each.result for each in entries):
        name = names[result.key]
        before = [names[key] for key in result.identity["inputs"].values() if key in names]
        boxes.setdefault(name, (result.use + f" × {counts[name]}" * (counts[name] > 1), []))[1].extend(before)
    return Flow(boxes)


def _row(entry: Entry, spelling: Spelling, stage: type[Stage] | None) -> dict[str, str]:
    result = entry.result
    return {
        "stage": entry.label,
        "use": result.use,
        "from": ", ".join(dict.fromkeys(entry.inputs.values())),
        "made": f"{datetime.fromtimestamp(result.created):%Y-%m-%d %H:%M}",
        "seconds": f"{entry.cost['seconds']:.1f}" if entry.cost else "",
        "size": format_bytes(result.size),
        "keys": ", ".join(f"{key.removesuffix('.path')}: {text}" for key, text in spelling.keys(result).items()),
        "metrics": format_figures(stage.headline(result.metrics) if stage else result.metrics),
    }


def _memory(entries: Sequence[Entry]) -> Section:
    costs = {each.label: each.cost for each in [each for each in entries if each.cost][-2 * MOST_CHARTED :]}
    bars = {
        label: (cost["peak_buffer_bytes"] / MIB, max(0, cost["peak_memory_bytes"] - cost["peak_buffer_bytes"]) / MIB)
        for label, cost in costs.items()
    }
    chart = Bars(
        "MiB", ("graph data", "libraries and the rest"), bars, "budget", [c["memory"] / MIB for c in costs.values()]
    )
    return Section("Memory", "Each stage's peak resident memory, against the budget of its run.", [chart] * bool(bars))


def sections(store: Store) -> Iterator[Section]:
    opened = filter(None, map(store.named, store.names()))
    results = {each.key: each for each in sorted([*store.results(), *opened], key=lambda each: each.created)}
    if not results:
        yield Section("Stages", "This store has no finished result yet.", [])
        return
    spelling, types = Spelling(results.values(), store.read_index("sources")), own_types()
    entries = _entries(store, results, spelling, types)
    for use in sorted(types, key=lambda use: ("model" not in types[use].gives, use)):  # scores first
        if own := [each for each in entries if each.result.use == use]:
            yield from types[use].sections(own)
    yield Section("Stages", "An arrow leads from a result to a stage that read it.", [_flow(entries)])
    yield _memory(entries)
    rows = [_row(each, spelling, types.get(each.result.use)) for each in entries]
    yield Section("Results", "Keys that were left at their defaults are not listed.", [Table(rows)])
