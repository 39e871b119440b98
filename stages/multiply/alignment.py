"""Match a factor's nodes to those of the result, which it may list in another order."""

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context
from outcrop.stages.io.ids.matching import match_ids
from outcrop.stages.multiply.chain import Chain


def align(chain: Chain, key: str, context: Context) -> DiskArray | None:
    """Return the result's row for each of the factor's, or None if they are the same."""
    own, base = (context.inputs[each].cold("ids") for each in (key, chain.base))
    if (found := match_ids(context.tasks, own, base)) is None:
        return None
    if found.missing:
        raise chain.other_nodes(key, f"the other lacks {found.example!r}")
    return found.rows
