"""The text of a first recipe, from the names and the first rows of the files in a folder."""

from pathlib import Path

from outcrop.stages.ingest.datasets import is_dataset
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.starter.find_schema import find_schema
from outcrop.stages.ingest.starter.guess import Guess, guess_keys
from outcrop.stages.ingest.starter.node_starter import REMARKS, NodeStarter, unused_columns, unused_files
from outcrop.stages.ingest.starter.recipe_text import Starter, recipe_text
from outcrop.stages.ingest.starter.typed_starter import starter_for_dataset, starter_for_tables


def _one_kind(folder: Path, guess: Guess, graph: GraphInputs) -> Starter:
    nodes = NodeStarter(folder, guess, graph.types[0])
    inputs, keys, task = nodes.inputs, nodes.keys, nodes.task and nodes.task.name
    has_relations = isinstance(edges := keys.get("edges"), dict) and "relation" in edges
    if task:
        nodes.refuse_lost_features()
        if not (has_relations or inputs.features):
            nodes.add("features", {"random": 64}, "no features were found, so each node gets random ones")
        nodes.add_split()
    nodes.finish()
    if unknown := nodes.unknown_ids(guess.edges):
        keys["unknown_ids"], nodes.remarks["unknown_ids"] = unknown, REMARKS["unknown_ids"]
    keys["undirected"], nodes.remarks["undirected"] = True, "false sends messages from source to target only"
    columns = [*([(guess.edges.table, guess.edges.unused)] if guess.edges else []), *nodes.unused()]
    unused = unused_files(folder, guess.unused) + [line for each in columns for line in unused_columns(*each)]
    suits_gcn = "encode" not in keys and (task == "multiclass" or graph.links[0].edges.weight is not None)
    model = "rgcn" if has_relations else "gcn" if suits_gcn else "sage"
    embeds = has_relations and not inputs.features
    return Starter(keys, nodes.remarks, unused, task, model, "encode" in keys, nodes.has_rare_class, embeds)


def starter_recipe(folder: Path) -> str:
    if not is_dataset(folder) and (schema := find_schema(folder)):
        return recipe_text(folder, starter_for_tables(folder, schema))
    guess = guess_keys(folder)
    graph = GraphInputs.open(IngestKeys.model_validate(guess.keys, context={"folder": folder}))
    return recipe_text(folder, (starter_for_dataset if graph.typed else _one_kind)(folder, guess, graph))
