"""The `sample` stage: random walks and sampled subgraphs. `Algorithm` and `Action` are for writing one's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from outcrop.pipeline.base.errors import InputError, suggest
from outcrop.pipeline.base.parameters import Count, Number, Seed, Whole, recipe_folder
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate, Export, Facts, Finding
from outcrop.pipeline.stage.user_modules import module_files
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import CUDA_LIBRARIES, kernel_libraries
from outcrop.stages.graph.node_types import type_number
from outcrop.stages.io.formats.file_keys import File, ids_or_file
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN, SUBGRAPH, WALK, Action, Algorithm, Keys
from outcrop.stages.runtime.sampler.settings import Fanouts, Settings, check_fanouts, link_name
from outcrop.stages.runtime.sampler.stack import Links

if TYPE_CHECKING:
    from outcrop.pipeline.store.result import Result

__all__ = ["Action", "Algorithm"]

MOST_INSTANCES = (1 << 31) - 1
MOST_ODDS = 10_000  # the ratio of node2vec's greatest bias to its least. Rejection may take that many tries for a step
OPTIONS = {*WALK, *SUBGRAPH, "p", "q", "probability", "pool", "hops", "metapath", "start_type"}
GPU_LIBRARIES = (*CUDA_LIBRARIES, "nvrtc")

Odds = Annotated[Number, Field(gt=0)]


class Sample(TableStage):
    version = 1
    takes: ClassVar = {"input": "tiles"}
    header = "walk(,sources|,types)?|instance,hop,src,dst(,src_type,dst_type,edge_type|,relation)?"
    spreads = True

    input: str
    """A `bcsr` result, with no merged nodes."""
    algorithm: str
    """`walk`, `node2vec`, `metropolis_hastings`, `jump`, `restart`, `multidimensional`, `metapath`; `neighbor`,
    `layer`, `forest_fire`, `snowball`; or `module:name`."""
    starts: SerializeAsAny[tuple[int | str, ...] | File | None] = None
    """A list or a file of ids, which may repeat. By default, all nodes."""
    start_type: str | None = None
    """For `neighbor` and `snowball` on a graph with node types: the type of the `starts`."""
    repeats: Count = 1
    """How many walks or subgraphs to draw from each start."""
    length: Annotated[Whole, Field(ge=0, le=1 << 24)] = 80
    """How many steps a walk takes."""
    p: Odds = 1
    """For `node2vec`: a step back to the previous node has the weight 1/`p`."""
    q: Odds = 1
    """For `node2vec`: a step away from the previous node has the weight 1/`q`. `p`, `q` and 1 may differ by a factor
    of at most 10,000."""
    probability: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """The chance of a jump or a restart, by default 0.15; in `forest_fire`, of one more edge, by default 0.7."""
    pool: Annotated[Count, Field(le=1 << 16)] = 8
    """How many nodes a `multidimensional` walk keeps, of which each step moves one."""
    metapath: Annotated[tuple[Annotated[str, BeforeValidator(link_name)], ...], Field(max_length=255)] = ()
    """For `metapath`: the edge types or relations that the steps take in turn, over and over."""
    fanout: SerializeAsAny[Fanouts | dict[str, Fanouts] | None] = None
    """For `neighbor` and `layer`: a list of the edges to draw at each hop. With node types, `neighbor` draws that many
    of each edge type. It also takes a mapping from the edge types or relations to follow to a list for each."""
    hops: Annotated[Count, Field(le=255)] = 2
    """For `forest_fire` and `snowball`: how many hops to draw."""
    replace: bool = False
    """For `neighbor` and `layer`: draw with replacement."""
    weighted: bool = False
    """Draw edges in proportion to their weights."""
    seed: Seed = 0

    _folder: Path = PrivateAttr()
    _files: dict[str, Path] = PrivateAttr(default={})

    @field_validator("starts", mode="plain")
    @classmethod
    def _ids_or_file(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int):
            raise ValueError(f"expected a list or a file of ids. For one node, write [{value}]")
        return None if value in (None, "all") else ids_or_file(value, info)

    @field_validator("fanout", mode="plain")
    @classmethod
    def _one_list_or_several(cls, value: Any) -> Any:
        return None if value is None else check_fanouts(value)

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._folder = recipe_folder(info)
        if ":" in self.algorithm:
            self._files = module_files(self.algorithm, self._folder)
            kind = self.settings.algorithm(afresh=True).kind
            known = {"p", "q", "probability", *({*WALK, "pool"} if kind == "walk" else {*SUBGRAPH, "hops"})}
        elif self.algorithm in BUILT_IN:
            known = BUILT_IN[self.algorithm][1]
        else:
            raise ValueError(f"unknown algorithm {self.algorithm!r}. {suggest(self.algorithm, BUILT_IN)[:-1]}")
        for key in sorted(OPTIONS - known):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{self.algorithm} takes no `{key}`. Remove it; its keys are {', '.join(sorted(known))}"
                )
        if "fanout" in known and "hops" not in known and not self.fanout:
            raise ValueError(f"{self.algorithm} needs the edges to draw at each hop, as in `fanout: [15, 10]`")
        if isinstance(self.fanout, dict) and self.algorithm != "neighbor":
            raise ValueError(f"{self.algorithm} takes one list as its `fanout`. Only neighbor draws by edge type")
        if self.algorithm == "metapath" and not self.metapath:
            raise ValueError("metapath needs the edge types to follow, as in `metapath: [writes, rev_writes]`")
        if self.algorithm == "node2vec" and max(self.p, self.q, 1) > MOST_ODDS * min(self.p, self.q, 1):
            raise ValueError(f"p, q and 1 may differ by a factor of at most {MOST_ODDS:,}. Bring them closer")
        return self

    def implied_sources(self) -> Iterator[tuple[str, Source]]:
        for module, file in self._files.items():
            yield f"module {module}", Source.model_construct(path=file)

    @property
    def settings(self) -> Settings:
        usual = 0.7 if self.algorithm == "forest_fire" else 0.15
        keys = Keys(float(self.p), float(self.q), usual if self.probability is None else self.probability)
        by_type, fanouts = (self.fanout, ()) if isinstance(self.fanout, dict) else (None, self.fanout)
        draws = fanouts or (-1,) * self.hops, self.replace, self.weighted, self.seed
        types = self.metapath, by_type
        return Settings(self.algorithm, *draws, self.length, self.pool, keys, self._folder, self._files, *types)

    def start_number(self, graph: GraphFacts) -> int | None:
        """Return the node type of the starts, or None if they are the nodes of every type."""
        if self.start_type is not None:
            return type_number(graph, self.start_type, "start_type")
        if len(graph.types) == 1:
            return 0
        if self.metapath:
            return graph.links[Links(graph, None).find(self.metapath[0], "metapath")].source
        if self.starts is not None:
            listed = ", ".join(each.name for each in graph.types)
            raise InputError(
                f"each node type has its own ids. Give the type of the `starts` in `start_type`: {listed}."
            )
        return None

    def libraries(self, resources: Resources) -> set[str]:
        own = kernel_libraries("sample") | kernel_libraries("runtime/sampler")
        return {*own, "pyarrow", *(GPU_LIBRARIES if resources.names_gpu else ())}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.kernels.hardware import Hardware
        from outcrop.stages.runtime.sampler.sampler_memory import WalkShape, gpu_shares, split_needs

        graph = GraphFacts(**inputs["input"])
        settings, number = self.settings.for_graph(graph, self.input), self.start_number(graph)
        listed = graph if number is None else graph.types[number]
        starts = len(self.starts) if isinstance(self.starts, tuple) else listed.nodes
        if isinstance(self.starts, File):
            starts = min(starts, 1 + sum(path.stat().st_size for path in self.starts.files()) // 8)
        instances, edges = starts * self.repeats, settings.matrix(graph)[1]
        (needs, on_gpu), algorithm = split_needs(settings, graph, instances, resources), settings.algorithm()
        threads, where, device_bytes = resources.thread_count(), "each worker's GPU" if on_gpu else "the CPU", 0
        size = max(needs.least, min(buffers - LEAST_ROOM, needs.useful(threads)))
        shares = needs.share(size, threads)
        if on_gpu and not resources.cluster and (gpu := choose_device(resources).gpu) and not graph.guessed:
            hardware = Hardware(resources, 0, gpu, gpu.memory)
            shares, where = gpu_shares(on_gpu, hardware), str(gpu)
            device_bytes = on_gpu.fixed + shares.cache + shares.work
        held = "all edges in memory" if shares.resident else f"edges through {format_bytes(shares.cache)} of pages"
        if algorithm.kind == "walk":
            output = 4 * instances * WalkShape(settings).width
            # The edges are sorted, through runs that are gone when the edges are stored. The walks come after that.
            sorted_bytes = (4 + 4 * graph.weighted) * edges
            sorting, logs = 2 * sorted_bytes + 4 * edges + needs.fixed, 2 * output * (not shares.resident)
            stored, scratch = output + sorted_bytes + 8 * edges * settings.weighted + needs.fixed, max(sorting, logs)
            moved = min(stored - needs.fixed, scratch - logs)
        else:
            degree, drawn, frontier = edges / max(1, graph.nodes), 0.0, 1.0
            for fanout in settings.fanouts:
                each = degree if fanout < 0 else fanout if self.replace or algorithm.pooled else min(fanout, degree)
                grown = min(each, 2) * frontier if algorithm.count else each * (1 if algorithm.pooled else frontier)
                frontier = min(edges, grown)
                drawn += frontier
            moved, stored = 0, int(6 * instances * drawn)
            scratch = stored
            if settings.stack:
                stored, scratch = stored + edges * needs.edge_bytes + needs.fixed, max(scratch, 16 * edges)
        return Estimate(
            {},
            schedule=f"{self.algorithm} on {where}, {held}, {shares.threads} thread(s)",
            least_buffers=0 if graph.guessed else max(needs.least, listed.index_bytes * bool(self.starts)) + LEAST_ROOM,
            buffers=size + LEAST_ROOM,
            store_bytes=stored,
            scratch_bytes=scratch,
            device_bytes=device_bytes,
            moved_bytes=moved,
            rough=algorithm.kind != "walk" or not isinstance(self.starts, tuple | None),
        )

    def load(self) -> Callable[..., Any]:
        import outcrop.stages.sample.sample_table  # noqa: F401
        from outcrop.stages.runtime.sampler.functions import compiled
        from outcrop.stages.sample.run_sample import sample

        compiled(self.settings.algorithm(), self.algorithm)
        return sample

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        if gpu := choose_device(resources).gpu:
            from outcrop.stages.sample.sample_check import compare_with_cpu

            yield from compare_with_cpu(Resources(device=str(gpu)), folder)

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.sample.sample_table import write_samples

        write_samples(result, to)
