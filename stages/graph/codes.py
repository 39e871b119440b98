"""Features as product codes, and the codecs through which numcodecs and Zarr read them decoded.

Each run of `span` columns takes one of 16 entries. Its code is half a byte, the low half first, and a row of codes is
padded to whole 4-byte words. The codebook is stored as each column's centre and scale in float32, and then 16 rows of
float16 that they are applied to; so any range of values fits, and a constant column is exact.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray, ndarray_copy
from zarr.abc.codec import ArrayBytesCodec

from outcrop.pipeline.base.files import read_json
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.facts import ENTRIES, code_bytes


class ProductCodes(Codec):
    """The plain reference for every kernel that encodes or decodes."""

    codec_id = "outcrop_codes"

    def __init__(self, span: int, codebook: str) -> None:
        self.span, self.codebook = span, codebook

    @classmethod
    def of(cls, span: int, entries: np.ndarray) -> Self:
        """Round (16, columns) entries to what can be stored."""
        low, high = entries.min(0) / 2, entries.max(0) / 2
        centre = np.where((low <= 0) & (high >= 0), 0, low + high)  # zeros stay zeros
        scale = np.abs(entries - centre).max(0)
        halves = np.divide(entries - centre, scale, out=np.zeros_like(entries), where=scale > 0).astype("<f2")
        return cls(span, b64encode(np.stack([centre, scale]).astype("<f4").tobytes() + halves.tobytes()).decode())

    @classmethod
    def stored(cls, graph: Result) -> Self:
        return cls(**read_json(graph.raw("features").path / "zarr.json")["codecs"][0]["configuration"])

    def get_config(self) -> dict[str, Any]:
        return {"id": self.codec_id, "span": self.span, "codebook": self.codebook}

    @cached_property
    def entries(self) -> np.ndarray:
        """(16, columns) float32: a column's value under each code."""
        data = b64decode(self.codebook)
        width = len(data) // (8 + 2 * ENTRIES)
        centre, scale = np.frombuffer(data, "<f4", 2 * width).reshape(2, width)
        return np.frombuffer(data, "<f2", offset=8 * width).reshape(ENTRIES, width) * scale + centre

    def entries_by_code(self) -> np.ndarray:
        width = self.entries.shape[1]
        padded = np.pad(self.entries, ((0, 0), (0, -width % self.span))).reshape(ENTRIES, -1, self.span)
        return padded.transpose(1, 0, 2).reshape(-1, ENTRIES * self.span).copy()

    def encode(self, buf: Any) -> np.ndarray:
        width = self.entries.shape[1]
        rows = ensure_contiguous_ndarray(buf).view("<f4").reshape(-1, width).astype(np.float64)
        codes = np.zeros((len(rows), 2 * code_bytes(width, self.span)), np.uint8)
        for code, low in enumerate(range(0, width, self.span)):
            columns = slice(low, low + self.span)
            codes[:, code] = np.square(rows[:, None, columns] - self.entries[:, columns]).sum(2).argmin(1)
        return codes[:, ::2] | codes[:, 1::2] << 4

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        columns = np.arange(self.entries.shape[1])
        pairs = ensure_contiguous_ndarray(buf).view(np.uint8).reshape(-1, code_bytes(len(columns), self.span))
        code = columns // self.span
        return ndarray_copy(self.entries[pairs[:, code // 2] >> (code % 2 * 4).astype(np.uint8) & 15, columns], out)


@dataclass(frozen=True)
class ZarrProductCodes(ArrayBytesCodec):
    """Zarr 3 knows a numcodecs codec only through a class of its own. Chunks are whole rows."""

    span: int
    codebook: str

    is_fixed_size = True

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": f"numcodecs.{ProductCodes.codec_id}", "configuration": vars(self)}

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        rows = ProductCodes(self.span, self.codebook).decode(chunk_data.as_numpy_array())
        return chunk_spec.prototype.nd_buffer.from_numpy_array(rows)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        codes = ProductCodes(self.span, self.codebook).encode(np.ascontiguousarray(chunk_data.as_numpy_array()))
        return chunk_spec.prototype.buffer.from_bytes(codes.tobytes())

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return int(chunk_spec.shape[0]) * code_bytes(chunk_spec.shape[1], self.span)
