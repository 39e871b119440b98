"""Grow subgraphs with a GPU. It chooses and reads each hop's edges, and the host keeps the frontier."""

import numpy as np
import torch

from outcrop.stages.kernels.cuda.launcher import WARP
from outcrop.stages.runtime.sampler.cuda.gpu_page_cache import GpuPageCache
from outcrop.stages.runtime.sampler.hop_kernels import Draws, Hop
from outcrop.stages.runtime.sampler.subgraph_sampler import SubgraphSampler

PASS_BYTES = 40  # `BiasPass` in select.cu


class GpuSubgraphSampler(SubgraphSampler):
    pages: GpuPageCache

    @property
    def is_uniform(self) -> bool:
        return False

    def _draw(self, hop: Hop, whole: np.ndarray, unit: int, low: int, high: int) -> Draws:
        pages, gpu, last, draws = self.pages, self.pages.gpu, int(np.searchsorted(hop.slots, high)), high - low
        begin, end, count = int(hop.units[unit]), int(hop.units[last]), last - unit
        owners, nodes = gpu.put(hop.owners[begin:end]), gpu.put(hop.nodes[begin:end])
        lists = hop.firsts[begin : end + 1], hop.units[unit : last + 1] - begin, hop.slots[unit : last + 1] - low
        keys, picks = (hop.key, hop.number, hop.first_instance, owners, nodes), gpu.empty(torch.int64, draws)
        units = (*map(gpu.put, lists), count, picks, draws)
        passes = gpu.empty(torch.uint8, count * self.biased, PASS_BYTES), gpu.empty(torch.float64, draws * self.biased)
        gpu.launch(
            "draw_evenly", count * WARP, *keys, *units, hop.replace, gpu.put(whole[unit:last]), hop.pooled, *passes
        )
        if self.biased:
            pages.finish("draw_by_bias", count * WARP, *keys, *units, hop.replace, hop.weighted, *passes)
        together, ends = gpu.empty(torch.uint8, 9 * draws), (4 * draws, 8 * draws)  # so that one copy brings all three
        found = together[: ends[0]], together[ends[0] : ends[1]], together[ends[1] :]
        gpu.launch("find_edges", draws, pages.offsets, nodes, *units, *found)
        pages.finish("read_edges", draws, *keys, picks, draws, hop.weighted, *found)
        entries, sources, joins = np.split(gpu.get(together), ends)
        entries.view(np.int32)[:] += begin
        return entries.view(np.int32), sources.view(np.int32), joins.view(bool)
