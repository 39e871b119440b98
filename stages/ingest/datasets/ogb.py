"""The node-property folders of the Open Graph Benchmark, as `ogb.io.read_graph_raw` reads them."""

import zipfile
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents, EdgeContents, NodeContents, choose, heterogeneous
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.io.formats.file_keys import File

TYPED = ("triplet-type-list.csv.gz", "edge_index_dict.npz")
SPLIT_FILES = {"train": "train", "val": "valid", "test": "test"}


def raw_folder(folder: Path) -> Path | None:
    marks = ("edge.csv.gz", "data.npz", *TYPED)
    for raw in (folder / "raw", folder) if folder.name == "raw" else (folder / "raw",):
        if any((raw / name).is_file() for name in marks):
            return raw
    return None


def _text(path: Path) -> File:
    return File(path=path, header=False, delimiter=",")


def read(raw: Path, split_name: str | None, with_edge_features: bool) -> Contents:
    for name in TYPED:
        if (raw / name).exists():
            raise heterogeneous(raw.parent, f"it has raw/{name}")
    splits = {path.parent.name: path.parent for path in sorted(raw.parent.glob("split/*/train.csv.gz"))}
    split = choose(splits, split_name, "split", raw.parent)
    remarks = []
    if not split and any(raw.parent.glob("split/*/*.pt")):
        remarks.append("its split is a pickle, which is never loaded; give `split`")
    files = {key: _text(split / f"{name}.csv.gz") for key, name in SPLIT_FILES.items()} if split else None
    if (data := raw / "data.npz").is_file():
        if not zipfile.is_zipfile(data):
            raise InputError(f"{data} is not a whole .npz file. Download it again.")
        with zipfile.ZipFile(data) as archive:
            has_features, has_edge_features = (f"{item}_feat.npy" in archive.namelist() for item in ("node", "edge"))
        edges = EdgeFile(path=data, array="edge_index")
        edge_features = File(path=data, array="edge_feat")
        counts = [File(path=data, array=f"num_{items}_list") for items in ("nodes", "edges")]
        features, labels = File(path=data, array="node_feat"), File(path=raw / "node-label.npz", array="node_label")
    else:
        edges = EdgeFile(path=raw / "edge.csv.gz", header=False, delimiter=",")
        counts = [_text(raw / f"num-{item}-list.csv.gz") for item in ("node", "edge")]
        features, labels = _text(raw / "node-feat.csv.gz"), _text(raw / "node-label.csv.gz")
        edge_features = _text(raw / "edge-feat.csv.gz")
        has_features, has_edge_features = features.path.exists(), edge_features.path.exists()
    if with_edge_features and not has_edge_features:
        raise InputError(f"{raw.parent} has no edge features. Remove `dataset.edge_features`.")
    if has_edge_features and not with_edge_features:
        remarks.append("its edge features are not read; for those, set `dataset.edge_features: true`")
    nodes = NodeContents(
        count=counts[0],
        features=features if has_features else None,
        labels=labels if labels.path.exists() else None,
        split=SplitFiles.model_validate(files) if files else None,
    )
    link = EdgeContents(edges=edges, count=counts[1], features=edge_features if with_edge_features else None)
    return Contents(layout="OGB", node_types={"": nodes}, edge_types=[link], remarks=remarks)
