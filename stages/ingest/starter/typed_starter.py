"""The starter recipe for a folder that has several kinds of node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from outcrop.stages.ingest.datasets import Dataset
from outcrop.stages.ingest.datasets.link_table import task_name
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys, NodeKeys
from outcrop.stages.ingest.inputs.type_names import Triple
from outcrop.stages.ingest.starter.file_roles import Files
from outcrop.stages.ingest.starter.guess import Guess, guess_nodes, name_in, sample_tables
from outcrop.stages.ingest.starter.id_tables import find_tables
from outcrop.stages.ingest.starter.link_task import LinkTask, guess_link_task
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


def _link_task(links: Mapping[Triple, EdgeTable], others: Sequence[Triple] = ()) -> tuple[Triple, LinkTask]:
    """Choose the edge type to learn: one with a split, labels or ratings, or else the longest. `others` are not fit."""
    tasks = {triple: guess_link_task(edges) for triple, edges in links.items()}

    def rank(triple: Triple) -> tuple[bool | int, ...]:
        task = tasks[triple]
        return (
            not triple[1].startswith("rev_"),
            task.by == "column",
            task.task != "link",
            task.rating is not None,
            task.rows,
        )

    best, names = max(tasks, key=rank), [name for _, name, _ in (*links, *others)]
    spelt = None if len(names) == 1 else best[1] if names.count(best[1]) == 1 else list(best)
    rivals = tuple(each[1] for each in links if each != best and not each[1].startswith("rev_"))
    return best, replace(tasks[best], two_kinds=best[0] != best[2], edge_type=spelt, rivals=rivals)


def _starter(nodes: dict[str, NodeStarter], links: LinkTask | None) -> Starter:
    """Choose the target and the model, and write `node_types`. `links` is given if no type has labels."""
    target, *rivals = _labelled(nodes) or list(nodes)[:1]
    if task := nodes[target].task:
        nodes[target].add_split()
    bare = not any(each.inputs.features for each in nodes.values())
    remarks: dict[Any, str] = {"undirected": UNDIRECTED}
    for name, each in nodes.items():
        each.finish()
        said = [f"{key}: {remark}" for key, remark in each.remarks.items() if key != "encode"]
        remarks["node_types", name] = "; ".join(said) if each.keys else "the ids that its edges name"
    return Starter(
        {"node_types": {name: each.keys for name, each in nodes.items()}},
        remarks,
        [],
        links or (task.name if task else ""),
        "lightgcn" if links and links.two_kinds and links.task == "link" and bare else "sage",
        encodes=any("encode" in each.keys for each in nodes.values()),
        has_rare_class=nodes[target].has_rare_class,
        embeds=not all(each.inputs.features for each in nodes.values()),
        target=target,
        rivals=rivals,
    )


def starter_for_dataset(folder: Path, guess: Guess, graph: GraphInputs) -> Starter:
    """A data set may list the reverse of its edge types itself."""
    nodes = {each.name: NodeStarter(folder, replace(guess, keys={}), each) for each in graph.types}
    learned, links = graph.links[0].triple, None
    if not _labelled(nodes):
        learned, links = _link_task({link.triple: link.edges for link in graph.links})
    if links and links.edge_type and Dataset(path=folder).contents().held_out:  # it is read for one edge type
        triples = [link.triple for link in graph.links]
        chosen = {"dataset": {"path": ".", "task": task_name(learned, triples)}}
        opened = GraphInputs.open(IngestKeys.model_validate(chosen, context={"folder": folder}))
        own = guess_link_task(opened.links[triples.index(learned)].edges)
        guess, links = replace(guess, keys=chosen), replace(links, by=own.by, fixed_metric=own.fixed_metric, rivals=())
    starter = _starter(nodes, links)
    added = {name: keys for name, keys in starter.keys["node_types"].items() if keys}
    has_reverses = any(link.name.startswith("rev_") for link in graph.links)
    keys = guess.keys | ({"node_types": added} if added else {}) | ({} if has_reverses else {"undirected": True})
    return replace(starter, keys=keys, unused=unused_files(folder, guess.unused))


def _edge_keys(link: Link) -> dict[str, Any]:
    keys: dict[str, Any] = dict(zip(("src", "dst"), map(link.sample.spelt, link.columns), strict=True))
    weight = link.sample.table.find("weight")
    return keys | ({} if weight is None or link.is_key else {"weight": link.sample.spelt(weight)})


def _opened(link: Link) -> EdgeTable:
    return EdgeTable.open(EdgeFile(path=link.path, **_edge_keys(link)))


def _end(link: Link, side: int) -> EdgeTable:
    """Return the edges with one of their columns at both ends."""
    return _opened(link).between(link.columns[side], link.columns[side])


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


def _unused(folder: Path, schema: Schema, nodes: dict[str, NodeStarter], links: dict[str, Any]) -> list[str]:
    lines = unused_files(folder, sorted(schema.unused))
    for link in (link for link in schema.links if not link.is_key):
        keys, sample = [each for each in links[link.name]["edges"].values() if each is not False], link.sample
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
    learned, task = None, None
    if not _labelled(nodes):
        fit = [link for link in schema.links if not link.is_key] or schema.links
        others = [link.triple for link in schema.links if link not in fit]
        learned, task = _link_task({link.triple: _opened(link) for link in fit}, others)
    starter, links = _starter(nodes, task), {}
    for link in schema.links:
        edges = {"path": name_in(folder, link.path), **_edge_keys(link)}
        edges |= task.keys if task and link.triple == learned else {}
        links[link.name] = {"src_type": link.types[0], "dst_type": link.types[1], "edges": edges}
        unknown = [each for side in (0, 1) if (each := nodes[link.types[side]].unknown_ids(_end(link, side)))]
        links[link.name] |= {"unknown_ids": min(unknown)} if unknown else {}
        said = link.doubt, REMARKS["unknown_ids"] * bool(unknown)
        starter.remarks["edge_types", link.name] = "; ".join(filter(None, said))
    names = {link.name for link in schema.links}
    has_reverses = any(f"rev_{name}" in names for name in names)
    keys = starter.keys | {"edge_types": links} | ({} if has_reverses else {"undirected": True})
    return replace(starter, keys=keys, unused=_unused(folder, schema, nodes, links))
