"""The text of a first recipe, from the names and the first rows of the files in a folder."""

from pathlib import Path

from outcrop.stages.ingest.datasets import is_dataset
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.starter.find_schema import find_schema
from outcrop.stages.ingest.starter.guess import Guess, guess_keys
from outcrop.stages.ingest.starter.link_task import LinkTask, guess_link_task
from outcrop.stages.ingest.starter.node_starter import REMARKS, NodeStarter, unused_columns, unused_files
from outcrop.stages.ingest.starter.recipe_text import Starter, recipe_text
from outcrop.stages.ingest.starter.typed_starter import starter_for_dataset, starter_for_tables


def _one_kind(folder: Path, guess: Guess, graph: GraphInputs) -> Starter:
    nodes = NodeStarter(folder, guess, graph.types[0])
    inputs, keys = nodes.inputs, nodes.keys
    task: str | LinkTask
    has_relations = isinstance(edges := keys.get("edges"), dict) and "relation" in edges
    if nodes.task:
        task = nodes.task.name
        nodes.refuse_lost_features()
        if not (has_relations or inputs.features):
            nodes.add("features", {"random": 64}, "no features were found, so each node gets random ones")
        nodes.add_split()
    else:
        task = guess_link_task(guess.edges or graph.links[0].edges)
        has_relations, given = bool(task.relation), edges if isinstance(edges, dict) else {"path": edges}
        keys |= {"edges": given | task.keys} if task.keys else {}
    nodes.finish()
    if unknown := nodes.unknown_ids(guess.edges):
        keys["unknown_ids"], nodes.remarks["unknown_ids"] = unknown, REMARKS["unknown_ids"]
    keys["undirected"], nodes.remarks["undirected"] = True, "false sends messages from source to target only"
    taken = task.columns if isinstance(task, LinkTask) else []
    columns = [(each.table, [at for at in each.unused if at not in taken]) for each in filter(None, [guess.edges])]
    columns += nodes.unused()
    unused = unused_files(folder, guess.unused) + [line for each in columns for line in unused_columns(*each)]
    usual = task == "multiclass" or (isinstance(task, LinkTask) and task.task == "link")
    suits_gcn = "encode" not in keys and (usual or graph.links[0].edges.weight is not None)
    model = "rgcn" if has_relations else "gcn" if suits_gcn else "sage"
    embeds = (has_relations or not nodes.task) and not inputs.features
    return Starter(keys, nodes.remarks, unused, task, model, "encode" in keys, nodes.has_rare_class, embeds)


def starter_recipe(folder: Path) -> str:
    if not is_dataset(folder) and (schema := find_schema(folder)):
        return recipe_text(folder, starter_for_tables(folder, schema))
    guess = guess_keys(folder)
    graph = GraphInputs.open(IngestKeys.model_validate(guess.keys, context={"folder": folder}))
    return recipe_text(folder, (starter_for_dataset if graph.typed else _one_kind)(folder, guess, graph))
