"""The starter recipe for a folder that has several kinds of node."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.inputs.stage_keys import NodeKeys
from outcrop.stages.ingest.starter.file_roles import Files
from outcrop.stages.ingest.starter.guess import Guess, guess_nodes, name_in, sample_tables
from outcrop.stages.ingest.starter.id_tables import find_tables
from outcrop.stages.ingest.starter.node_starter import REMARKS, NodeStarter, unused_columns, unused_files
from outcrop.stages.ingest.starter.recipe_text import Starter
from outcrop.stages.ingest.starter.schema import Link, Schema

UNDIRECTED = "adds each edge type's reverse as rev_NAME, so that every node type receives messages"


def _labelled(nodes: dict[str, NodeStarter]) -> list[str]:
    """List the types that have labels, those with a split first. A `category` is the least likely to be the aim."""

    def rank(name: str) -> tuple[bool, bool]:
        inputs = nodes[name].inputs
        labels = [each.table.names[at].lower() for each in inputs.listed for at in each.label]
        return not inputs.split, "category" in labels

    return sorted((name for name in nodes if nodes[name].task), key=rank)


def _starter(nodes: dict[str, NodeStarter]) -> Starter:
    """Choose the target and the model, and write `node_types`."""
    target, *rivals = _labelled(nodes) or list(nodes)[:1]
    if task := nodes[target].task:
        nodes[target].add_split()
    remarks: dict[Any, str] = {"undirected": UNDIRECTED}
    for name, each in nodes.items():
        each.finish()
        said = [f"{key}: {remark}" for key, remark in each.remarks.items() if key != "encode"]
        remarks["node_types", name] = "; ".join(said) if each.keys else "the ids that its edges name"
    return Starter(
        {"node_types": {name: each.keys for name, each in nodes.items()}},
        remarks,
        [],
        task.name if task else None,
        "sage",
        encodes=any("encode" in each.keys for each in nodes.values()),
        has_rare_class=nodes[target].has_rare_class,
        embeds=not all(each.inputs.features for each in nodes.values()),
        target=target,
        rivals=rivals,
    )


def starter_for_dataset(folder: Path, guess: Guess, graph: GraphInputs) -> Starter:
    """A data set may list the reverse of its edge types itself."""
    starter = _starter({each.name: NodeStarter(folder, replace(guess, keys={}), each) for each in graph.types})
    added = {name: keys for name, keys in starter.keys["node_types"].items() if keys}
    has_reverses = any(link.name.startswith("rev_") for link in graph.links)
    keys = guess.keys | ({"node_types": added} if added else {}) | ({} if has_reverses else {"undirected": True})
    return replace(starter, keys=keys, unused=unused_files(folder, guess.unused))


def _edge_keys(link: Link) -> dict[str, Any]:
    keys: dict[str, Any] = dict(zip(("src", "dst"), map(link.sample.spelt, link.columns), strict=True))
    weight = link.sample.table.find("weight")
    return keys | ({} if weight is None or link.is_key else {"weight": link.sample.spelt(weight)})


def _end(link: Link, side: int) -> EdgeTable:
    """Return the edges with one of their columns at both ends."""
    return EdgeTable.open(EdgeFile(path=link.path, **_edge_keys(link))).between(link.columns[side], link.columns[side])


def _nodes(folder: Path, schema: Schema, name: str, splits: dict[str, Path]) -> NodeStarter:
    link, paths = next(link for link in schema.links if name in link.types), splits | schema.arrays.get(name, {})
    by_row = {role: path for role, path in paths.items() if role in ("features", "labels")}
    files, tables = Files(paths, schema.unused), find_tables(schema.tables[name], {}, set())
    guess = guess_nodes(folder, files, tables, list(by_row), sample_tables(by_row), _end(link, link.types.index(name)))
    joined = zip(tables[1:], guess.keys["nodes"][1:], strict=True) if tables[1:] else ()
    if idle := [table.path for table, keys in joined if keys.keys() <= {"path", "id"}]:
        schema.tables[name] = [each for each in tables if each.path not in idle]
        schema.unused.extend(idle)
        return _nodes(folder, schema, name, splits)
    keys = NodeKeys.model_validate(guess.keys, context={"folder": folder})
    return NodeStarter(folder, guess, NodeInputs.open(name, keys, None, None))


def _unused(folder: Path, schema: Schema, nodes: dict[str, NodeStarter]) -> list[str]:
    lines = unused_files(folder, sorted(schema.unused))
    for link in (link for link in schema.links if not link.is_key):
        keys, sample = _edge_keys(link).values(), link.sample
        lines += unused_columns(sample.table, (at for at in range(len(sample.cells)) if sample.spelt(at) not in keys))
    linked = {(link.path, link.columns[1]) for link in schema.links}
    for table, columns in (pair for each in nodes.values() for pair in each.unused()):
        lines += unused_columns(table, (at for at in columns if (table.path, at) not in linked))
    return lines


def starter_for_tables(folder: Path, schema: Schema) -> Starter:
    linked = {name for link in schema.links for name in link.types}
    schema.unused += [table.path for name, tables in schema.tables.items() if name not in linked for table in tables]
    nodes = {name: _nodes(folder, schema, name, {}) for name in schema.tables if name in linked}
    if schema.splits and (labelled := _labelled(nodes)) and not nodes[labelled[0]].inputs.split:
        nodes[labelled[0]] = _nodes(folder, schema, labelled[0], schema.splits)
    else:
        schema.unused += schema.splits.values()
    starter, links = _starter(nodes), {}
    for link in schema.links:
        edges = {"path": name_in(folder, link.path), **_edge_keys(link)}
        links[link.name] = {"src_type": link.types[0], "dst_type": link.types[1], "edges": edges}
        unknown = [each for side in (0, 1) if (each := nodes[link.types[side]].unknown_ids(_end(link, side)))]
        links[link.name] |= {"unknown_ids": min(unknown)} if unknown else {}
        said = link.doubt, REMARKS["unknown_ids"] * bool(unknown)
        starter.remarks["edge_types", link.name] = "; ".join(filter(None, said))
    names = {link.name for link in schema.links}
    has_reverses = any(f"rev_{name}" in names for name in names)
    keys = starter.keys | {"edge_types": links} | ({} if has_reverses else {"undirected": True})
    return replace(starter, keys=keys, unused=_unused(folder, schema, nodes))
