"""Read a store's manifests into the sections of its report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from outcrop.pipeline.base.sizes import MIB, format_bytes, format_figures
from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Flow, Section, Table
from outcrop.pipeline.store.differences import find_differences, flatten
from outcrop.pipeline.store.store import Store


def _entries(store: Store) -> list[Entry]:
    opened = filter(None, map(store.named, store.names()))
    results = {each.key: each for each in sorted([*store.results(), *opened], key=lambda each: each.created)}
    differences, costs, entries = find_differences(results), store.read_index("costs"), []
    leading = defaultdict[str, list[str]](list)
    for name, key in store.read_index("names").items():
        leading[key].append(name)
    names = {key: ", ".join(leading[key]) or each.origin["stage"] for key, each in results.items()}
    total, seen = Counter(names.values()), Counter[str]()
    for key, result in results.items():
        seen[name := names[key]] += 1
        label = f"{name} #{seen[name]}" if total[name] > 1 else name
        entries.append(Entry(name, label, result, differences[key], costs.get(key, {})))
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


def _row(entry: Entry) -> dict[str, str]:
    result, stage = entry.result, own_types().get(entry.result.use)
    return {
        "stage": entry.label,
        "use": result.use,
        "made": f"{datetime.fromtimestamp(result.created):%Y-%m-%d %H:%M}",
        "seconds": f"{entry.cost['seconds']:.1f}" if entry.cost else "",
        "size": format_bytes(result.size),
        "keys": ", ".join(
            f"{key}: {text}" for key, text in flatten(result.identity["parameters"]) if key[-4:] != "path"
        ),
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
    if not (entries := _entries(store)):
        yield Section("Stages", "This store has no finished result yet.", [])
        return
    yield Section("Stages", "An arrow leads from a result to a stage that read it.", [_flow(entries)])
    for use, stage in sorted(own_types().items(), reverse=True):
        if own := [each for each in entries if each.result.use == use]:
            yield from stage.sections(own)
    yield _memory(entries)
    yield Section("Results", "Keys that were left at their defaults are not listed.", [Table(list(map(_row, entries)))])
