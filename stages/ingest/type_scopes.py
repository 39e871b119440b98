"""Work on one node or edge type as if it were all of a graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.stage import Context
from outcrop.stages.ingest.inputs.graph_inputs import Link, naming
from outcrop.stages.ingest.inputs.opened_files import NodeInputs


@contextmanager
def within(context: Context, one: NodeInputs | Link) -> Iterator[Context]:
    """Yield a context whose arrays, pieces, tasks, remarks and errors all carry the type's name."""
    if not one.name:
        yield context
        return
    kind, key = ("edge", one.key) if isinstance(one, Link) else ("node", one.name)
    progress = Progress(f"{context.progress.title}: {one.name}")
    with context.tasks.scope(key), naming(kind, one.name):
        yield replace(context, draft=context.draft.member(key), progress=progress)
        context.tasks.wait()
