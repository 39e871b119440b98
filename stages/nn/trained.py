"""Run the model of a `train` result, which is a stage's input `trained`, on that stage's `input`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.across_ranks import take_leaders
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.models import trained_model
from outcrop.stages.nn.name_matches import match_features, reads_features
from outcrop.stages.nn.revisions import check_trained_rightly
from outcrop.stages.nn.table_rows import by_position, release
from outcrop.stages.nn.type_matches import check_types
from outcrop.stages.nn.weights import trained_weights
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.workload import Weights
from outcrop.stages.runtime.session import Session


def checked_model(
    context: Context, names: Mapping[str, str], folder: Path, embeddings: bool = False, node_type: str | None = None
) -> Model:
    """Rebuild the model, and refuse a graph or a module that it does not fit. `names` are the stage's references."""
    source, trained = context.inputs["input"], context.inputs["trained"]
    graph = GraphFacts(**source.facts)
    check_types(trained, source)
    model = trained_model(trained.facts, folder, graph, embeddings, node_type)
    check_trained_rightly(trained, model)
    if reads_features(trained) and not graph.node_types and graph.features != (known := trained.facts["features"]):
        match_features(trained, source)  # which names the difference, if it can
        raise InputError(
            f"{names['input']!r} has {graph.features} features, and {names['trained']!r} was trained on {known}. "
            "Give a graph with the same features."
        )
    for key, module in model.keys.implied_sources():  # which can differ only for a result of another store
        keyed = trained.identity["parameters"]["model"].get(key)
        if keyed and keyed["path"] != context.fingerprints.contents(module):
            raise InputError(
                f"{module.path} is not what {names['trained']!r} was trained with. Restore it, or train again."
            )
    return model


@dataclass(frozen=True)
class LoadedModel:
    context: Context
    program: Program
    weights: Weights
    tables: dict[str, DiskArray]  # those that the program reads, by activation

    def place(self, session: Session) -> Weights:
        """Fill a prepared session's tables, and return the weights for its run."""
        weights = session.place_weights(self.weights)
        for name, table in self.tables.items():
            session.fill_table(name, table)
            release(self.context, table)
        return weights


def load_trained(context: Context, model: Model, build: Callable[[Model], Program]) -> LoadedModel:
    """Loading may change the model, so its program is built afterwards. This needs the budget before any session."""
    context.budget.set_aside(model.held_bytes)
    weights, first = trained_weights(model, context.inputs["trained"], context, goes_on=False)
    program = build(model)
    take_leaders(context.ranks, model.fixed)
    read = (table for table in model.tables.values() if table.activation in program.activations)
    tables = {each.activation: by_position(context, each, first[each.weight]) for each in read}
    return LoadedModel(context, program, weights, tables)
