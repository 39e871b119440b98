"""Write some files, ingest them, and read the graph back."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp
from graphs import run_stages

from outcrop.pipeline import open_store


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        elif name.endswith(".npy"):
            np.save(path, content)
        elif name.endswith(".npz"):
            np.savez_compressed(path, **content) if isinstance(content, dict) else sp.save_npz(path, content)
        else:
            pq.write_table(pa.table(content), path, row_group_size=3)


def ingest(folder, files, resources=None, **keys):
    """A file or folder whose name starts with a key of the stage is given as that key."""
    write_files(folder, files)
    for name in (name.split("/")[0] for name in files):
        if (key := name.split(".")[0]) in ("edges", "nodes", "features", "labels", "dataset"):
            keys.setdefault(key, name)
    report = run_stages(folder, {"graph": {"use": "ingest", **keys}}, resources)["graph"]
    return open_store(folder / "test.store")["graph"], report


def edges_of(graph):
    data, ids = graph.to_pyg(), graph.ids.tolist()
    pairs = [(ids[src], ids[dst]) for src, dst in data.edge_index.T.tolist()]
    if data.edge_weight is not None:
        pairs = [(*pair, weight) for pair, weight in zip(pairs, data.edge_weight.tolist(), strict=True)]
    return sorted(pairs)
