"""What a report shows of partitions."""

from collections.abc import Iterator, Sequence

from outcrop.pipeline.report.content import MOST_CHARTED, Bars, Entry, Section, Table
from outcrop.pipeline.sizes import format_figure


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    rows = [
        {"stage": each.label, **each.differences} | {k: format_figure(k, v) for k, v in each.result.metrics.items()}
        for each in entries
    ]
    cuts = {each.label: each.result.metrics["cut"] for each in entries[-MOST_CHARTED:]}
    bars = Bars("% of edges", ("inside a part", "cut"), {name: (100 - 100 * x, 100 * x) for name, x in cuts.items()})
    remark = (
        "Lower is better. Cut is the share of edges between parts. Expansion is the parts' nodes with their halos, "
        "over all nodes. Balance is the largest part over the mean."
    )
    yield Section("Partition quality", remark, [Table(rows), bars])
