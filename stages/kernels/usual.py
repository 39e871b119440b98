"""The CPU kernels that most sessions call, which a first run compiles ahead. Any other waits for its first call."""

from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Resources
from outcrop.stages.graph.jit.libraries import missing_kernels

# In the order of compiling. The run compiles for itself those that are not ready, so the first that it calls come last.
USUAL = (
    *("linear_back", "aggregate_packed", "aggregate_dense", "aggregate_whole", "pack", "unpack"),
    *("weight_gradient", "multiply", "multiply_dense", "density", "activate", "mask_gradient", "sum_rows"),
    *("locate", "copy_rows", "find_rows", "list_nodes", "reach_sources", "add_degrees", "_find_spans"),
)
ATTENTION = ("attend", "dot_by_head")
PAIRS = ("back", "score", "draw", "place")


def session_kernels(resources: Resources, *others: str) -> list[str]:
    missing = {name.rpartition(":")[2]: name for name in missing_kernels("kernels/cpu")}
    found = [missing[name] for name in (*others, *USUAL) if name in missing]
    return [] if found and choose_device(resources).gpu else found
