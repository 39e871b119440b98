"""A decoder's part of a model: its weights, and the steps that take an encoder's rows to its ends."""

from outcrop.pipeline.base.files import digest
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.lowering.flow import DST, LOGITS
from outcrop.stages.nn.lowering.row_steps import product
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.runtime.program.workload import Weights

SRC_WEIGHT, SRC_BIAS, DST_WEIGHT = "decoder.lin_src.weight", "decoder.lin_src.bias", "decoder.lin_dst.weight"

Draws = dict[str, tuple[tuple[int, ...], float]]  # each weight's shape, and the bound that it is drawn within


def decoder_draws(decoder: Decoder, src: int, dst: int) -> Draws:
    """`src` and `dst` are the widths of the encoder's rows. The bounds are Xavier's, and those of torch's `Linear`."""
    if not decoder.weight:
        return {}
    if not decoder.bias:
        return {decoder.weight: ((decoder.rows, src), (6 / (decoder.rows + src)) ** 0.5)}
    shapes = {SRC_WEIGHT: (src, src), SRC_BIAS: (src,), DST_WEIGHT: (src, dst)}
    shapes |= {decoder.weight: (decoder.rows, src), decoder.bias: (decoder.rows,)}
    return {name: (shape, (dst if name == DST_WEIGHT else src) ** -0.5) for name, shape in shapes.items()}


def decoder_ends(decoder: Decoder, src: Step, dst: Step) -> dict[str, Step]:
    if decoder.rectified:
        src, dst = product(src, SRC_WEIGHT, src.width, SRC_BIAS), product(dst, DST_WEIGHT, src.width)
    return {LOGITS: src, DST: dst}


def drawn(draws: Draws, seed: int) -> Weights:
    """They have a generator of their own, so a seed gives an encoder the same weights under any decoder."""
    import torch

    generator = torch.Generator().manual_seed(int(digest(["decoder", seed])[:15], 16))
    return {
        name: torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
        for name, (shape, bound) in draws.items()
    }
