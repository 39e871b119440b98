"""Run the demo as a first run after installing does, with no kernel compiled, and then again with those it kept."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from harness import report, watch

DEMO = Path(__file__).parents[1] / "recipes" / "demo.yaml"
MOST_SECONDS, MEMORY = 20, 1 << 30  # the second is the demo's own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `outcrop run`")
    settings = [word for each in parser.parse_args().set for word in ("--set", each)]
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder, runs, kept = Path(name).absolute(), [], []
        os.environ["NUMBA_CACHE_DIR"] = str(folder / "kernels")
        for each in ("first", "second"):
            (folder / each).mkdir()
            runs.append(watch("-m", "outcrop.pipeline", "run", shutil.copy(DEMO, folder / each), "--json", *settings))
            kept.append(len(list(folder.glob("kernels/*/*.nbc"))))
        same = len({file.read_bytes() for file in folder.glob("*/predictions.parquet")}) == 1
    first, second = runs
    print(f"Floor: the demo takes {second.seconds:.1f} s once its {kept[0]} kernels are compiled")
    report(
        [
            (
                "The demo, with no kernel compiled",
                f"{first.seconds:.1f} s; the second run {second.seconds:.1f} s",
                f"{MOST_SECONDS} s",
                first.seconds <= MOST_SECONDS,
            ),
            (
                "Peak memory of all its processes",
                f"{first.peak_memory >> 20} MiB; the second run {second.peak_memory >> 20} MiB",
                f"{MEMORY >> 20} MiB",
                max(first.peak_memory, second.peak_memory) <= MEMORY,
            ),
            ("Kernels that the second run compiles", str(kept[1] - kept[0]), "0", kept[0] == kept[1]),
            ("Predictions of the two runs", "the same" if same else "different", "the same", same),
        ]
    )


if __name__ == "__main__":
    main()
