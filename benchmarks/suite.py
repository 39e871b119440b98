"""Run the benchmarks in turn, and end with every figure beside its peer and its target."""

import argparse
import subprocess
import sys
from pathlib import Path

# Each is a script and its arguments. Those in capitals stand for the suite's own.
USUAL = {
    "gcn": "against_pyg.py --dgl DGL",
    "gcn-no-locality": "against_pyg.py --inside 0 --epochs 3",
    "gcn-all-rows": "against_pyg.py --train 0.9 --epochs 3",
    "sage": "against_pyg.py --model sage --size S --epochs 8",
    "gat": "against_pyg.py --model gat --size S",
    "gil": "gil.py",
    "own-models": "own_models.py",
    "small": "small_graphs.py DATA",
    "partition": "against_metis.py DATA",
    "sample": "sampling.py --dgl DGL --torch_cluster TORCH_CLUSTER --pyg_lib PYG_LIB",
    "multiply": "products.py DATA",
    "bfs": "searching.py",
    "first-run": "first_run.py",
}
FURTHER = {
    "sparse": "sparse_features.py DATA",
    "accuracy": "accuracy.py DATA",
    "typed": "typed.py --data DATA",
    "ingest": "ingesting.py",
    "serial": "serial_share.py",
    "tables": "tables.py",
    "regather": "traffic.py",
    "cluster": "on_cluster.py",
    "trainers": "trainers.py",
    "exchange": "exchange.py",
    "compress": "compressing.py --data DATA",
    "links": "links.py --data DATA",
    "recommend": "recommending.py",
    "scale": "scale.py",
    "xl": "scale_xl.py",
    "gpu-host": "gpu_host.py",
}


def main() -> None:
    parser, every = argparse.ArgumentParser(description=__doc__), USUAL | FURTHER
    parser.add_argument(
        "names", nargs="*", help=f"`all`, or some of: {', '.join(every)}. The default is the first {len(USUAL)}"
    )
    parser.add_argument("--data", default="../shared/data", help="the folder with the public graphs")
    for library in ("dgl", "torch_cluster", "pyg_lib"):
        parser.add_argument(f"--{library}", default=sys.executable, metavar="PYTHON", help="a Python that has it")
    arguments = parser.parse_args()
    names = list(every) if "all" in arguments.names else arguments.names or list(USUAL)
    if unknown := set(names) - set(every):
        parser.error(f"there is no benchmark {min(unknown)!r}. Choose from: {', '.join(every)}")
    rows, remarks, failed = [], [], []
    for name in names:
        script, *words = every[name].split()
        given = {word: getattr(arguments, word.lower()) for word in words if word.isupper() and len(word) > 1}
        if "DATA" in given and not Path(arguments.data).is_dir():
            remarks.append(f"{name}: Skipped: there is no folder {arguments.data}")
            continue
        print(f"== {name}", flush=True)
        command = [sys.executable, Path(__file__).with_name(script), *(given.get(word, word) for word in words)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, flush=True)
        lines = done.stdout.splitlines()
        rows += [f"| {name} {line}" for line in lines if line.endswith(("| yes |", "| NO |"))]
        remarks += [f"{name}: {line}" for line in lines if line.startswith(("Floor:", "Skipped:"))]
        failed += [name] * bool(done.returncode)
    print("| Benchmark | Figure | Measured | Target | Met |\n|---|---|---|---|---|", *rows, "", *remarks, sep="\n")
    sys.exit(f"fell short or failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
