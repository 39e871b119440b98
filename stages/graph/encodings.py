"""Where a graph or a model keeps the encoding of its columns. `ingest/encoding` says what the entries mean."""

from outcrop.pipeline.stage import Facts, Result

# A piece with no arrays, whose facts list the treatments under `nodes` and `edges`. In a typed graph those are empty,
# and `types` has such facts for each node type and each `source__name__target` that was encoded.
ENCODING = "encoding"


def stored_encoding(result: Result) -> Facts | None:
    return result.pieces[ENCODING]["facts"] if ENCODING in result.pieces else None
