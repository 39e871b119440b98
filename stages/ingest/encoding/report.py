"""What a report shows of the graphs that were encoded."""

from collections.abc import Iterator, Sequence

from outcrop.pipeline.stage.report_content import MOST_CHARTED, Entry, Section, Table
from outcrop.stages.graph.encodings import stored_encoding
from outcrop.stages.ingest.encoding.encoding import Encoding

MOST_SHOWN = 8  # names of a column's features


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    for entry in entries[-MOST_CHARTED:]:
        if not (facts := stored_encoding(entry.result)):
            continue
        rows = [
            {
                "of the": f"{part} ({name})" if name else part,
                "column": each.column,
                "treatment": each.describe(),
                "features": str(len(each.names)),
                "named": ", ".join(each.names[:MOST_SHOWN]) + ", ..." * (len(each.names) > MOST_SHOWN),
            }
            for name, own in facts.get("types", {"": facts}).items()
            for part, treatments in vars(Encoding.from_json(own)).items()
            for each in treatments
        ]
        remark = "What each column became."
        if "encode" in entry.result.identity["inputs"]:
            remark += f" This was not fitted here, but taken from {entry.inputs.get('encode', 'another result')}."
        yield Section(f"Encoding of {entry.label}", remark, [Table(rows)])
