"""What a report shows of partitions."""

from collections.abc import Iterator, Sequence

from outcrop.pipeline.base.sizes import format_figure
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Section, Table


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    rows = [
        {"stage": each.label, **each.differences} | {k: format_figure(k, v) for k, v in each.result.metrics.items()}
        for each in entries
    ]
    cuts = {each.label: [100 * each.result.metrics["cut"]] for each in entries[-MOST_CHARTED:]}
    remark = (
        "Lower is better. Cut is the share of edges between parts. Expansion is the parts' nodes with their halos, "
        "over all nodes. Balance is the largest part over the mean."
    )
    yield Section("Partition quality", remark, [Table(rows), Bars("% of edges", ["cut"], cuts)])
