"""Read the `meta.yaml` of a folder in DGL's CSV layout, which names each table's node type or edge type."""

from collections import Counter
from pathlib import Path
from typing import Any

from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.starter.file_roles import visible
from outcrop.stages.ingest.starter.id_tables import IdTable
from outcrop.stages.ingest.starter.samples import Sample
from outcrop.stages.ingest.starter.schema import Link, Schema
from outcrop.stages.ingest.starter.type_names import as_key
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.readers import open_table


def dgl_schema(folder: Path) -> Schema | None:
    """Return None for any other folder, and for a graph with one node type and one edge type."""
    if not (path := folder / "meta.yaml").is_file() or "edge_data" not in (text := path.read_text("utf-8", "replace")):
        return None
    meta = parse_yaml(text, str(path))
    try:
        several = len(meta["node_data"]) > 1 or len(meta["edge_data"]) > 1
        return _schema(folder, meta["node_data"], meta["edge_data"]) if several else None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{path} is not as DGL describes it. Give `file_name` and `ntype` for each of `node_data`, and `file_name` "
            "and an `etype` of three names for each of `edge_data`."
        ) from None


def _open(folder: Path, entry: dict[str, Any], *fields: str) -> tuple[Path, Sample, list[int]]:
    if not (path := folder / entry["file_name"]).resolve().is_relative_to(folder.resolve()) and not path.is_symlink():
        raise InputError(f"{folder / 'meta.yaml'} names {path}, which is outside its folder. Move it there.")
    table = open_table(File(path=path, header=True), Expected(1))
    return path, Sample.of(table), [table.column(entry.get(f"{each}_field", each), f"{each}_field") for each in fields]


def _schema(folder: Path, nodes: list[dict[str, Any]], edges: list[dict[str, Any]]) -> Schema:
    schema = Schema({}, [])
    for entry in nodes:
        path, sample, (ids,) = _open(folder, entry, "node_id")
        schema.tables[as_key(entry.get("ntype", "_V"))] = [IdTable("nodes", path, sample, ids)]
    triples = [list(map(as_key, entry.get("etype", ["_V", "_E", "_V"]))) for entry in edges]
    uses = Counter(name for _, name, _ in triples)
    for entry, (source, name, target) in zip(edges, triples, strict=True):
        path, sample, (src, dst) = _open(folder, entry, "src_id", "dst_id")
        name = name if uses[name] == 1 else f"{source}_{name}_{target}"
        schema.links.append(Link(name, path, sample, (src, dst), (source, target)))
        schema.tables |= {each: [] for each in (source, target) if each not in schema.tables}
    used = {folder / entry["file_name"] for entry in (*nodes, *edges)} | {folder / "meta.yaml"}
    schema.unused = [path for path in visible(folder) if not any(each.is_relative_to(path) for each in used)]
    return schema
