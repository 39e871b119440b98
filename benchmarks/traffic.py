"""The bytes that the regather schedule moves in an epoch, what each of its three mechanisms saves, and its waits."""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from harness import made_graph, report

from outcrop.pipeline import run
from outcrop.pipeline.base.sizes import MIB, format_bytes
from outcrop.stages.runtime.schedules import regather
from outcrop.stages.runtime.schedules.cache import Cache, Entry
from outcrop.stages.runtime.schedules.row_streams import RowWriter

LAYERS = 3


class Lru(Cache):
    """Takes a wave's records in order, and evicts the one used longest ago."""

    outputs = 0  # blocks written since the last wave that are to pass through the cache

    def visit(self, wave: int, blocks: np.ndarray, halves: bool) -> Iterator[Any]:
        for number in range(Lru.outputs if self._size else 0):
            self._place(-1 - number - wave * self._needs.blocks)
        Lru.outputs = 0
        for block in blocks.tolist():
            if block not in self._held:
                self._ready[entry := self._place(block)] = None
                self._load([entry])
                self._wait({entry})
            self._held[block] = self._held.pop(block)
            yield [self._held[block]], False

    def _place(self, block: int) -> Entry:
        offset = self._free.pop() if self._free else self._held.pop(next(iter(self._held))).offset
        return self._held.setdefault(block, Entry(block, offset))


def without_bypass(writer: RowWriter, rows: Any, append: Any = RowWriter.append) -> None:
    before = len(writer._blocks)
    append(writer, rows)
    Lru.outputs += before - len(writer._blocks)


def counting(counts: Counter[str]) -> Any:
    """Count what storing the gathered rows would write, and the reads in backward that it would replace."""
    gather, scan = regather.RegatherSchedule._gather, regather.RegatherSchedule.run
    now: dict[str, bool] = {}

    def swept(self: Any, work: Any, step: Any, *rest: Any) -> None:
        now.update(training=work.program.training, backward=step.backward)
        with patch.object(Cache, "_load", loaded):
            scan(self, work, step, *rest)

    def loaded(cache: Cache, entries: list[Entry], load: Any = Cache._load) -> None:
        moved = cache._graph.device.transfers.moved
        before = moved["read"]
        load(cache, entries)
        counts["regathered"] += (moved["read"] - before) * now["backward"]

    def gathered(self: Any, cache: Cache, nodes: Any, wave: int, halo: np.ndarray, out: Any) -> None:
        gather(self, cache, nodes, wave, halo, out)
        counts["copies"] += out.nbytes * (now["training"] and not now["backward"])

    return patch.multiple(regather.RegatherSchedule, run=swept, _gather=gathered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="S")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--buffers", type=int, nargs=2, default=[192, 64], help="MiB: one gradient fits; none does")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder, hidden, rows, waits = Path(name), arguments.hidden, [], []
        stages = made_graph(folder, arguments.size, "gat", 1)
        labels = np.load(folder / "labels.npy")
        classes, features = int(labels.max()) + 1, np.load(folder / "features.npy", "r").shape[1]
        shutil.copy(Path(__file__).with_name("nets.py"), folder)
        args = {"kind": "squashed", "features": features, "classes": classes, "hidden": hidden}
        models = {
            "gat": {"name": "gat", "layers": LAYERS, "hidden": hidden, "heads": 4},
            "a user's layer": {"class": "nets:Messages", "args": args},
        }

        def epoch(model: str, buffers: int, *patches: Any) -> tuple[int, int, float]:
            stages["model"] |= {"model": models[model], "eval_every": 0}
            recipe = {"resources": {"device": "cpu", "buffers": buffers * MIB}, "stages": stages}
            (folder / "recipe.yaml").write_text(json.dumps(recipe))
            with ExitStack() as stack:
                for each in patches:
                    stack.enter_context(each)
                reports = run(folder / "recipe.yaml", ["model"], force=["model"])
            metrics = reports["model"]["metrics"]
            waits.append(f"{metrics['io_wait_seconds']:.2f} s of {metrics['epoch_seconds'][0]:.2f} s")
            return metrics["bytes_read"], metrics["bytes_written"], reports["parts"]["metrics"]["expansion"]

        themselves = 2 * 4 * len(labels) * ((LAYERS - 1) * hidden + classes)
        for model in models:
            for buffers in arguments.buffers:
                read, written, expansion = epoch(model, buffers, counting(counts := Counter[str]()))
                bound = 1.1 if buffers == arguments.buffers[0] else expansion + 1
                measured = f"{written / themselves:.2f} times {format_bytes(themselves)}"
                rows.append(
                    (f"Writes, {model}, {buffers} MiB", measured, f"{bound:.2f} times", written <= bound * themselves)
                )
            epoch(model, buffers, patch.object(Cache, "read_ahead", lambda *_: None))
            rows.append((f"Waits, {model}, {buffers} MiB", waits[-2], f"none; {waits[-1]} with no reading ahead", True))
        lru = patch.object(regather, "Cache", Lru)
        variants = {
            "As it is": (read, written),
            "Gathered rows stored for backward": (
                read - counts["regathered"] + counts["copies"],
                written + counts["copies"],
            ),
            "LRU, in order": epoch(model, buffers, lru)[:2],
            "LRU, and outputs through the cache": epoch(
                model, buffers, lru, patch.object(RowWriter, "append", without_bypass)
            )[:2],
        }

    print(f"| {model}, {buffers} MiB | Read | Written |\n|---|---|---|")
    for variant, moved in variants.items():
        print(f"| {variant} | {' | '.join(map(format_bytes, moved))} |")
    print()
    report(rows)


if __name__ == "__main__":
    main()
