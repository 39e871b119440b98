"""Several ranks, joined by torch.distributed's gloo. The group is their own, so a caller's default one is untouched."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from outcrop.pipeline.ranks.group import How, LostRankError, Ranks

# Rank 0 may rank all nodes or save tables for hours while the others wait. Whoever started them watches for a loss.
PATIENCE = timedelta(days=30)
OPERATIONS = {"sum": distributed.ReduceOp.SUM, "min": distributed.ReduceOp.MIN, "max": distributed.ReduceOp.MAX}


def reducing(how: How) -> Any:
    options: Any = distributed.AllreduceOptions()
    options.reduceOp = OPERATIONS[how]
    return options


class Group(Ranks):
    def __init__(self, store: Any, rank: int, size: int, host: str | None, patience: timedelta = PATIENCE) -> None:
        """The ranks meet in `store`. This one listens at `host`, or else where torch would by default."""
        self.store, self.rank, self.size, self.patience = store, rank, size, patience
        self.asked_to_stop = threading.Event()
        self.waiting = False  # it is in a collective
        self.collectives = 0  # that have ended
        gloo: Any = distributed.ProcessGroupGloo
        options: Any = patience
        if host:
            options = gloo._Options()
            options._devices, options._timeout, options._threads = [gloo.create_device(hostname=host)], patience, 1
        with self.collective():
            self._gloo = gloo(distributed.PrefixStore("gloo", store), rank, size, options)

    @contextmanager
    def collective(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        except RuntimeError as error:
            raise LostRankError(f"rank {self.rank} lost touch with another ({error}).") from error
        finally:
            self.waiting, self.collectives = False, self.collectives + 1

    def count_reduced(self, size: int) -> None:
        """Each rank of a ring sends all but its own share of the bytes, twice."""
        self.sent += 2 * size * (self.size - 1) // self.size

    def gather(self, value: Any) -> list[Any]:
        text, lengths = np.frombuffer(json.dumps(value).encode(), np.uint8), np.zeros(self.size, np.int64)
        lengths[self.rank] = len(text)
        self.reduce(lengths)
        texts = np.empty(lengths.sum(), np.uint8)
        self.swap(np.tile(text, self.size), [len(text)] * self.size, texts, lengths.tolist())
        return [json.loads(each.tobytes()) for each in np.split(texts, np.cumsum(lengths[:-1]))]

    def reduce(self, array: np.ndarray, how: How = "sum") -> None:
        self.count_reduced(array.nbytes)
        with self.collective():
            self._gloo.allreduce([torch.from_numpy(array)], reducing(how)).wait()

    def broadcast(self, array: np.ndarray, root: int = 0) -> None:
        options = distributed.BroadcastOptions()
        options.rootRank = root
        self.sent += array.nbytes * (self.size - 1) * (root == self.rank)
        with self.collective():
            self._gloo.broadcast([torch.from_numpy(array.reshape(-1).view(np.uint8))], options).wait()

    def swap(self, out: np.ndarray, sizes: Sequence[int], into: np.ndarray, expected: Sequence[int]) -> None:
        self.sent += (sum(sizes) - sizes[self.rank]) * out.itemsize
        ends = torch.from_numpy(into[: sum(expected)]), torch.from_numpy(out[: sum(sizes)])
        with self.collective():
            self._gloo.alltoall_base(*ends, list(expected), list(sizes), distributed.AllToAllOptions()).wait()

    def stop_if_asked(self) -> None:
        self.reduce(asked := np.array([self.asked_to_stop.is_set()], np.int32), "max")
        if asked[0]:
            self.asked_to_stop.clear()
            raise KeyboardInterrupt

    def close(self) -> None:
        """Close its sockets, so that a rank which still waits for this one fails."""
        vars(self).pop("_gloo", None)
