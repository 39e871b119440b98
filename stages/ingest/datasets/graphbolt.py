"""GraphBolt's `metadata.yaml`, as DGL's `OnDiskDataset` reads it."""

from pathlib import Path
from typing import Any

from outcrop.pipeline.recipe.yaml_document import parse_yaml, read_yaml
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents, EdgeContents, NodeContents, choose
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.io.formats.file_keys import File

METADATA = "metadata.yaml"
SETS = {"train": "train_set", "val": "validation_set", "test": "test_set"}
SEEDS = ("seeds", "seed_nodes")  # DGL takes either name
LABELS = ("labels", "label")


def read(metadata: Path, task_name: str | None, feature_name: str | None) -> Contents:
    values = parse_yaml(read_yaml(metadata), str(metadata))
    try:
        return _contents(metadata, values, task_name, feature_name)
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value has the wrong form"
        raise InputError(f"{metadata} is not GraphBolt's metadata of a raw data set: {cause}. Mend it.") from error


def _array(metadata: Path, entry: dict[str, Any]) -> File:
    path = metadata.parent / entry["path"]
    if entry["format"] != "numpy":
        raise InputError(f"{path} has the format {entry['format']}: a pickle, which is never loaded. Save it as numpy.")
    return File(path=path, format="npy")


def _sets(task: dict[str, Any], node_type: str) -> dict[str, dict[str, Any]]:
    """Return the entries of each split by name. Without a type, they are those of the only one."""
    listed = ((split, each) for split, key in SETS.items() for each in task.get(key) or ())
    found = {split: each["data"] for split, each in listed if node_type in ("", each.get("type"))}
    return {split: {entry.get("name"): entry for entry in entries} for split, entries in found.items()}


def _is_about_nodes(task: dict[str, Any]) -> bool:
    sets = [each for key in SETS.values() for each in task.get(key) or ()]
    named = all(entries.keys() & SEEDS for entries in _sets(task, "").values())
    of_edges = any(word in str(task.get("name")).lower() for word in ("link", "edge"))
    return bool(sets) and named and not (of_edges or any(":" in str(each.get("type")) for each in sets))


def _nodes(
    metadata: Path, count: int, arrays: dict[str, Any], wanted: str | None, sets: dict[str, Any]
) -> NodeContents:
    labels = next((arrays.pop(name) for name in LABELS if name in arrays), None)
    features = choose(arrays, wanted, "features", metadata, usual="feat")

    def files(names: tuple[str, ...]) -> SplitFiles | None:
        found = {split: each[name] for split, each in sets.items() for name in names if name in each}
        arrays = {split: _array(metadata, entry) for split, entry in found.items()}
        return SplitFiles.model_validate(arrays) if arrays else None

    return NodeContents(
        count=count,
        features=_array(metadata, features) if features else None,
        labels=_array(metadata, labels) if labels and not files(LABELS) else None,
        split=files(SEEDS),
        split_labels=files(LABELS),
    )


def _edges(metadata: Path, entry: dict[str, Any], typed: bool) -> EdgeContents:
    form = {"format": "csv", "header": False, "delimiter": ","} if entry["format"] == "csv" else {"format": "npy"}
    edges = EdgeFile.model_validate({"path": metadata.parent / entry["path"], **form})
    return EdgeContents(triple=entry["type"].split(":") if typed else ("", "", ""), edges=edges)


def _contents(metadata: Path, values: dict[str, Any], task_name: str | None, feature_name: str | None) -> Contents:
    nodes, edges = values["graph"]["nodes"], values["graph"]["edges"]
    typed = len(nodes) > 1 or len(edges) > 1
    counts = {each["type"]: each["num"] for each in nodes} if typed else {"": nodes[0]["num"]}
    tasks = {str(task.get("name", at)): task for at, task in enumerate(values.get("tasks") or ())}
    about_nodes = {name: task for name, task in tasks.items() if _is_about_nodes(task)}
    task = choose(about_nodes, task_name, "task", metadata) or {}
    stored = [each for each in values.get("feature_data") or () if each["domain"] == "node"]
    if feature_name is not None:
        choose({each["name"]: each for each in stored}, feature_name, "features", metadata)
    types = {}
    for name, count in counts.items():
        arrays = {each["name"]: each for each in stored if name in ("", each.get("type"))}
        wanted = feature_name if feature_name in arrays else None
        types[name] = _nodes(metadata, int(count), arrays, wanted, _sets(task, name))
    return Contents(
        layout="GraphBolt",
        node_types=types,
        edge_types=[_edges(metadata, each, typed) for each in edges],
        indexes=[File(path=metadata)],
        remarks=[f"the task {name!r} is not about nodes, and is left out" for name in tasks if name not in about_nodes],
    )
