"""Build a model from its keys: one of the named models, or a user's class."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from outcrop.pipeline.stage import Estimate, Facts, InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import type_number
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.lightgcn import LightGcn
from outcrop.stages.nn.named import NamedModel
from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.runtime.program.features import feature_source


def _with_embedding(graph: GraphFacts, width: int) -> GraphFacts:
    """Return the graph as its model sees it, with learned features where it has none."""
    if graph.members:
        raise InputError("`model.embedding` cannot be learned on merged nodes. Use a graph that is not compressed.")
    if all(each.features for each in graph.types):
        raise InputError(
            "`model.embedding` is for nodes that have no features, and all of this graph's have some. Remove it, or "
            "leave `features` out of ingest."
        )
    types = [each if each.features else replace(each, features=width, learned=True) for each in graph.types]
    return replace(graph, node_types=types) if graph.node_types else types[0]


def make_model(
    keys: ModelKeys,
    graph: GraphFacts,
    classes: int,
    seed: int,
    training: bool,
    *,
    task: Task = "multiclass",
    embeddings: bool = False,
    own_loss: bool = False,
    target: int | None = None,
    decoder: Decoder | None = None,
) -> Model:
    """`training` says that it runs many times, and in both modes.

    With `embeddings`, the last layer's input is wanted too.
    With `own_loss`, training takes the model's output as it is.
    With a `decoder`, the embeddings are the encoder's rows for the `target`, which is by default src's node type.
    """
    target = (decoder.source if decoder else 0) if target is None else target
    if keys.out and not decoder:
        raise InputError(
            "`model.out` is for `task: link` and `level: edge`. Here the labels set that width, so remove it."
        )
    if decoder and graph.members:
        raise InputError("pairs cannot be scored on merged nodes. Use a graph that is not compressed.")
    if keys.name == "lightgcn":
        return LightGcn(keys, graph, classes, seed, training, embeddings, target, decoder)
    graph = _with_embedding(graph, keys.embedding) if keys.embedding else graph
    source = feature_source(graph)
    if source.coded and (keys.path or keys.aggr == "max" or keys.name == "rgcn"):
        named = keys.path or ("sage with `aggr: max`" if keys.aggr else keys.name)
        raise InputError(
            f"{named} cannot run on a compressed graph, since it would need all the features decoded. Use gcn, gat, "
            "gin, mlp or another `aggr`, or a graph that is not compressed."
        )
    if keys.path:
        if not find_spec("torch_geometric"):
            raise InputError("a model's `class` needs PyG, which is not installed. Run `pip install torch_geometric`.")
        # A layer's large temporaries are mapped afresh each time. torch reads this once, when it loads.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        from outcrop.stages.nn.traced.traced_model import TracedModel

        return TracedModel(keys, graph, classes, seed, task, training, embeddings, own_loss, target, decoder)
    return NamedModel(keys, source, classes, seed, training, embeddings, target, decoder)


def estimate_if_it_fits(estimate: Callable[[], Estimate], keys: ModelKeys | None, graph: GraphFacts) -> Estimate:
    """A user's model may state the width of its features, which a plan only guesses until they are encoded.

    The same goes for the sizes of its tables, if the nodes of several types are yet to be counted.
    Such a model is then checked and planned when its stage runs. `keys` is None for one that was put off so.
    """
    unencoded = any(each.guessed_width for each in (graph, *graph.types))
    try:
        if keys:
            return estimate()
    except InputError:
        if not (keys and keys.path and (unencoded or any(each.guessed for each in graph.node_types))):
            raise
    awaited = "the width of the encoded features" if unencoded else "the number of nodes of each type"
    return Estimate({}, f"the model is planned once {awaited} is known", 0, 0, 0, rough=True)


def trained_keys(facts: Facts, folder: Path) -> ModelKeys:
    return ModelKeys.model_validate(facts["model"], context={"folder": folder})


def trained_decoder(facts: Facts, graph: GraphFacts) -> Decoder | None:
    if not (known := facts.get("decoder")):
        return None
    ends = {end: type_number(graph, known[end], end) if known[end] else 0 for end in ("source", "target")}
    decoder = Decoder(**known | ends)
    if graph.relations < decoder.relations and not graph.guessed:
        raise InputError(
            f"the model scores {decoder.relations} relations, and the graph has {graph.relations}. Ingest it alike."
        )
    return decoder


def trained_model(
    facts: Facts, folder: Path, graph: GraphFacts, embeddings: bool = False, node_type: str | None = None
) -> Model:
    """Rebuild the model of a `train` result, to run on `graph`. A user's module is looked for in `folder`.

    `node_type` names the end whose embeddings are wanted.
    """
    if bool(graph.node_types) != ("target" in facts):
        kinds = ("one kind of node", "`node_types`")[:: 1 if graph.node_types else -1]
        raise InputError(
            f"the model was trained on a graph with {kinds[0]}, and this one has {kinds[1]}. Ingest it alike."
        )
    name, decoder = node_type or facts.get("target"), trained_decoder(facts, graph)
    target = type_number(graph, name, "target") if name else 0
    if decoder and target not in decoder.node_types:
        ends = " or ".join(dict.fromkeys(facts["decoder"][end] for end in ("source", "target")))
        raise InputError(f"the model gives no rows for {name!r}, which is no end of its pairs. Set `target` to {ends}.")
    keys = trained_keys(facts, folder)
    graph = graph if graph.node_types else replace(graph, features=facts["features"])
    named = {"task": facts["task"], "embeddings": embeddings, "target": target, "decoder": decoder}
    return make_model(keys, graph, facts["classes"], facts["seed"], False, **named)
