"""Where a graph or a model keeps the encoding of its columns. `ingest/encoding` says what the entries mean."""

from outcrop.pipeline.stage import Facts, Result

ENCODING = "encoding"  # a piece with no arrays, whose facts list the treatments under `nodes` and `edges`


def stored_encoding(result: Result) -> Facts | None:
    return result.pieces[ENCODING]["facts"] if ENCODING in result.pieces else None
