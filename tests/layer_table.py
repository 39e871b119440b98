"""Try each of PyG's layers against PyG. `make docs` writes the manual's table from the outcomes."""

import re
import sys
import tempfile
from pathlib import Path

import torch
from layer_zoo import LAYERS, LEFT_OUT, Around
from looping import check_loop, hub_graph

import outcrop

PAGE = Path(__file__).parents[1] / "docs/layers.md"
HEAD = """# PyG's layers

A test puts each layer of `torch_geometric.nn.conv` between two dense ones, and trains it out of core on a directed
graph with hubs. A layer with a schedule below gave PyG's losses, change in the weights and outputs. `make docs` writes
this page from that test. The [schedule](own-models.md#schedules) is for the options in `tests/layer_zoo.py`, and
`outcrop plan` shows that for yours.
Without `edge_dim`, `GATv2Conv` and `TransformerConv` are [fused](own-models.md#attention).

| Layer | Schedule, or why it is refused |
|---|---|
"""


def row_of(name, graph, data):
    torch.manual_seed(0)
    try:
        outcome = " and ".join(sorted(set(re.findall(r": ([a-z, ]+) schedule", check_loop(Around(name), graph, data)))))
    except outcrop.InputError as error:
        outcome = (
            "Refused: it " + re.search(r"layer_zoo.py, line \d+(?:, in layer .*?\),)? (.*?)\. [A-Z]", str(error))[1]
        )
    return f"| `{name}` | {outcome} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        graph = outcrop.from_pyg(data := hub_graph(), Path(folder) / "store", parts=3)
        rows = [row_of(name, graph, data) for name in LAYERS]
    others = [f"- These {why}: {', '.join(f'`{name}`' for name in names)}." for why, names in LEFT_OUT.items()]
    sys.stdout.write(HEAD + "\n".join([*rows, "", "The others are not tried.", "", *others, ""]))
