"""Training on a GPU: held on the device beside PyG, and then within a cap beside the speed of the link."""

import argparse
import tempfile
from pathlib import Path

from harness import epoch_seconds, made_graph, report, run_recipe, watch

from outcrop.pipeline.sizes import GIB, format_bytes

CAPS = {
    "S": {"device_memory": GIB // 8},
    "M": {"device_memory": GIB},
    "L": {"device_memory": 4 * GIB, "memory": 8 * GIB},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder with make_graph.py and pyg_baseline.py")
    parser.add_argument("--size", default="M", choices=CAPS, help="L runs within its caps only")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graph and the store go meanwhile")
    arguments = parser.parse_args()
    device, caps, rows = {"device": arguments.device}, CAPS[arguments.size], []

    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder = Path(name)
        stages = made_graph(arguments.tools, folder, arguments.size, "gcn", arguments.epochs)
        run = run_recipe(folder, stages, device | caps, "model")
        capped = run.answer["stages"]["model"]["metrics"]
        for key, peak in (("device_memory", capped["peak_device_bytes"]), ("memory", run.peak_memory)):
            if key in caps:
                rows.append((f"Peak, of `{key}`", format_bytes(peak), format_bytes(caps[key]), peak <= caps[key]))
        print(f"Capped: {epoch_seconds(capped):.3f} s an epoch, {capped['io_wait_seconds']:.3f} s of it waiting")
        if arguments.size == "L":
            report(rows)
        held = run_recipe(folder, stages, device, "model", "--force=model").answer["stages"]["model"]["metrics"]
        options = f"--device={arguments.device}", f"--epochs={arguments.epochs}"
        theirs = watch(arguments.tools / "pyg_baseline.py", folder, *options, quiet=True).answer["epoch_seconds"]
        speeds = watch("-m", "outcrop.pipeline", "doctor", "--json", options[0], "--scratch", folder).answer["findings"]

    compute, epoch = epoch_seconds(held), epoch_seconds(capped)
    moving = capped["bytes_read"] / speeds["disk read"] + capped["bytes_written"] / speeds["disk write"]
    moving += capped["bytes_copied"] and capped["bytes_copied"] / min(speeds["host to GPU"], speeds["GPU to host"])
    floor, drift = max(compute, moving), max(abs(a - b) for a, b in zip(held["loss"], capped["loss"], strict=True))
    print(f"Held: {compute:.3f} s an epoch in {format_bytes(held['peak_device_bytes'])}; PyG takes {theirs:.3f} s")
    print(f"Capped: its bytes need {moving:.3f} s, and its losses differ from the held run's by {drift:.1e} at most")
    rows.append(("Epoch, held", f"{theirs / compute:.2f} times PyG's speed", "1.5 times", theirs >= 1.5 * compute))
    rows.append(("Epoch, capped", f"{epoch / floor:.2f} times its floor", "1.25 times", epoch <= 1.25 * floor))
    report(rows)


if __name__ == "__main__":
    main()
