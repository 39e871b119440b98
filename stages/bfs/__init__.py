"""The `bfs` stage: each node's level and parent, from each of some roots."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import SerializeAsAny, ValidationInfo, field_validator

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Estimate, Export, Facts, Finding, Resources, Result, Seed
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.bfs.search_memory import Needs
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import CUDA_LIBRARIES, kernel_libraries
from outcrop.stages.graph.node_types import refuse_types
from outcrop.stages.io.formats.file_keys import File, ids_or_file


class Bfs(TableStage):
    version = 1
    takes: ClassVar = {"input": "tiles"}
    header = "root,id,level,parent"
    spreads = True

    input: str
    """A `bcsr` result, with no merged nodes."""
    roots: SerializeAsAny[int | tuple[int | str, ...] | File] = 1
    """A list or a file of ids; or how many to draw, first from the nodes that have an edge to another."""
    seed: Seed = 0
    """The seed for drawing roots."""

    @field_validator("roots", mode="plain")
    @classmethod
    def _count_or_nodes(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float):
            if isinstance(value, bool) or value < 1 or value % 1:
                raise ValueError(f"expected how many roots to draw, 1 or more. For one node's id, write [{value}]")
            return int(value)
        return ids_or_file(value, info)

    def libraries(self, resources: Resources) -> set[str]:
        return {*kernel_libraries("bfs"), "pyarrow", *(CUDA_LIBRARIES if resources.names_gpu else ())}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        refuse_types(graph := GraphFacts(**inputs["input"]), "bfs")
        roots = self.roots if isinstance(self.roots, int) else len(self.roots) if isinstance(self.roots, tuple) else 1
        needs, gpu = Needs(graph), resources.names_gpu and not resources.cluster and choose_device(resources).gpu
        shares = needs.share(buffers - LEAST_ROOM, min(roots, resources.thread_count()), resources.names_gpu)
        on_cpu = f"{'in memory' if shares.kept else 'streamed'}, {shares.threads} at a time"
        how = "on a GPU" if resources.names_gpu else on_cpu
        gpu_memory = min(gpu.memory, resources.device_memory or gpu.memory) if gpu else 0
        finding = 0 if isinstance(self.roots, int) else graph.index_bytes
        # Searches from many roots may each reach few nodes, and must not be refused.
        return Estimate(
            {},
            schedule=f"search the tiles {how}; a root takes 12 bytes for each node that it reaches",
            least_buffers=0 if graph.guessed else max(needs.least, finding) + LEAST_ROOM,
            buffers=shares.size + LEAST_ROOM,
            store_bytes=(size := 12 * (graph.nodes * min(roots, 64) + roots)),
            scratch_bytes=size,
            device_bytes=min(gpu_memory, needs.most_on_gpu(shares.batch)),
            rough=True,
        )

    def load(self) -> Callable[..., Any]:
        import outcrop.stages.io.export.table_writer  # noqa: F401
        from outcrop.stages.bfs.run_bfs import bfs

        return bfs

    def export(self, result: Result, to: Export) -> None:
        import pyarrow as pa

        from outcrop.stages.io.export.table_writer import batch_bytes, in_runs, node_ids, write_table

        batches = (
            pa.record_batch([roots[:, 0], rows[:, 0], rows[:, 1].astype("int64"), rows[:, 2]], self.header.split(","))
            for roots, rows in in_runs(result.raw("roots"), result.raw("reached"), batch_bytes(to.path) // 16)
        )
        write_table(batches, dict.fromkeys(("root", "id", "parent"), node_ids(result, to)), to.path)

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        from outcrop.stages.bfs.search_check import compare_with_scipy

        yield compare_with_scipy(resources, folder)
