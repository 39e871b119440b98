"""The `predict` stage: a trained model's answers, under the user's ids and labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.base.sizes import KIB, MIB, ceil_div
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, Export, Facts, InputError, Resources, Result
from outcrop.stages.base.trained_stage import Nodes, TrainedStage, split_or_file
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.nn import revisions
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.objective import pairs_program
from outcrop.stages.nn.models import trained_model
from outcrop.stages.nn.name_matches import match_features
from outcrop.stages.nn.programs import prediction_program
from outcrop.stages.runtime.planner.estimate import Known, estimate_session
from outcrop.stages.runtime.program.pairs import PairShape
from outcrop.stages.runtime.program.program import LISTED, Program

BYTES_PER_NODE = 24  # sorting the rows back into ingest order
LEAST_SPOOLING = 512 * KIB  # for the results on their way to the disk
SPOOLING_SHARE = 48  # of the results, and at most of the buffers, so that they spill in few runs
MERGED_BYTES = 256 * KIB  # for the copies that merged nodes get of their groups' rows
MERGING_BYTES = 28 * MIB  # for each thread that merges so many runs
INDEX_BYTES = 48  # for each row of a run
GUESSED_PAIR_BYTES = 8  # in a file
PAIRS = "pairs"  # the name of a program, of its pairs, and of their array


def _shared_tables(model: Model, resources: Resources) -> int:
    """Rank 0 orders the tables in the store, where the other ranks can read them."""
    return model.table_bytes * (resources.trainers > 1)


class Predict(TrainedStage):
    version = 2
    revision = 1
    ranked = True
    header = (
        "(id|src,dst(,relation)?),prediction(,logits)?(,probabilities)?(,embedding)?"
        "|id,embedding|src,dst(,relation)?,score(,probability)?"
    )

    input: str
    """A `bcsr` result: any graph with [the features](#matching-by-name) of the one trained on."""
    trained: str
    """A `train` result."""
    nodes: Nodes = "all"
    """Which nodes to predict: all, a split, or a file of ids. In a typed graph they are of the model's `target`."""
    pairs: SerializeAsAny[Literal["train", "val", "test"] | PairFile | None] = None
    """For a model of [links or edges](links.md#predicting-pairs): the pairs to score, as a table of `src` and `dst`, or
    as a split of `split_edges`."""
    logits: bool = True
    """Whether to write the model's raw outputs, as the column `logits`."""
    probabilities: bool = False
    """Whether to write the column `probabilities`: the softmax of the logits in `multiclass`, and their sigmoid in
    `binary` and `multilabel`. Not for `regression`. For `link` it is `probability`, the sigmoid of the score."""
    embeddings: bool = False
    """Whether to write the last layer's input; of a model that scores pairs, the rows that its decoder reads."""
    node_type: str | None = Field(None, alias="target")
    """For the `embeddings` of such a model on a typed graph: which end's node type to write. By default, `src`'s."""

    @field_validator("pairs", mode="plain")
    @classmethod
    def _split_or_table(cls, value: Any, info: ValidationInfo) -> Any:
        return None if value is None else split_or_file(value, info, list(SPLITS), PairFile, "a table of pairs")

    @model_validator(mode="after")
    def _pairs_or_nodes(self) -> Self:
        for key, given in (("nodes", self.nodes != "all"), ("embeddings", self.embeddings), ("target", self.node_type)):
            if self.pairs and given:
                raise ValueError(f"`{key}` is for a table of nodes, not of `pairs`. Give it a `predict` of its own")
        return self

    def check_model(self, trained: Facts) -> None:
        name, task, scores_pairs = repr(self.trained), trained["task"], "decoder" in trained
        if self.probabilities and task == "regression":
            raise InputError(f"{name} is a regression, whose outputs are no probabilities. Remove `probabilities`.")
        if not scores_pairs and (self.pairs or self.node_type):
            key = "pairs" if self.pairs else "target"
            raise InputError(f"{name} predicts nodes. Remove `{key}`, or train with `task: link` or `level: edge`.")
        if scores_pairs and not self.pairs and (self.probabilities or not self.embeddings):
            raise InputError(
                f"{name} scores pairs of nodes. Give `pairs` a table of `src` and `dst`, or a split such as test; or "
                "for each node's row, give `embeddings: true` alone."
            )

    def model(self, facts: Facts, graph: GraphFacts) -> Model:
        return trained_model(facts, self.folder, graph, self.embeddings, self.node_type)

    def program(self, model: Model) -> Program:
        return prediction_program(model, LISTED if isinstance(self.nodes, File) else self.split, self.embeddings)

    def spooling_bytes(self, model: Model, program: Program, buffers: int) -> int:
        """Return what a pass takes to sort its results into runs, and to spill those."""
        row = 4 * sum(map(program.width, program.results)) + INDEX_BYTES
        size = row * self.most_nodes(model.graph.types[model.target])
        return max(LEAST_SPOOLING, 32 * row, min(size, buffers) // SPOOLING_SHARE)

    def _estimate(
        self, graph: GraphFacts, trained: Facts, buffers: int, resources: Resources, known: Known
    ) -> Estimate:
        self.check_model(trained)
        model = self.model(trained, graph)
        if self.pairs:
            return self._estimate_pairs(graph, model, buffers, resources, known)
        program = self.program(model)
        known = replace(known, reserved=self.spooling_bytes(model, program, buffers))
        estimate = estimate_session(model.workload([program]), graph, buffers, resources, resources.trainers, known)
        finding, graph = self.finding_bytes(graph, graph.types[model.target]), graph.types[model.target]
        rows, sure = self.most_nodes(graph), 0 if graph.guessed else graph.original_nodes
        size = rows * self._row_bytes(trained["task"], model, program)
        least = max(estimate.least_buffers + 8 * sure * bool(graph.members), sure * BYTES_PER_NODE, finding)
        spooling = self.spooling_bytes(model, program, least + least // (SPOOLING_SHARE // 2))
        merging = resources.thread_count() * MERGING_BYTES * max(1, ceil_div(size, max(1, buffers)))
        ordering = rows * BYTES_PER_NODE + min(2 * (size + 3 * rows * INDEX_BYTES), merging) + LEAST_ROOM
        return replace(
            estimate,
            least_buffers=least + max(LEAST_ROOM, spooling + MERGED_BYTES),
            buffers=min(buffers, max(estimate.buffers + known.reserved + MERGED_BYTES, ordering)),
            store_bytes=size + 4 * rows + _shared_tables(model, resources),
            scratch_bytes=size + 8 * rows + estimate.scratch_bytes + 2 * model.table_bytes,
            leader_scratch=size + 8 * rows + 2 * model.table_bytes,
        )

    def _row_bytes(self, task: str, model: Model, program: Program) -> int:
        """Return what is stored of a node, besides its row."""
        embedding = 4 * program.width("embeddings") if self.embeddings else 0
        if model.decoder:
            return embedding
        prediction = {"regression": 4 * model.classes, "multilabel": ceil_div(model.classes, 8)}.get(task, 4)
        return prediction + 4 * model.classes * (self.logits + self.probabilities) + embedding

    def _estimate_pairs(
        self, graph: GraphFacts, model: Model, buffers: int, resources: Resources, known: Known
    ) -> Estimate:
        if isinstance(self.pairs, PairFile):
            count = sum(each.stat().st_size for each in self.pairs.files()) // GUESSED_PAIR_BYTES
            finding = max(graph.index_bytes, sum(graph.types[each].index_bytes for each in model.domains))
        else:
            count, finding = getattr(graph.pairs, self.pairs or "", 0), 0
        program = pairs_program(PAIRS, model, PairShape(PAIRS, max(1, count), lasting=False))
        known = replace(known, reserved=LEAST_SPOOLING * bool(known.count))
        estimate = estimate_session(model.workload([program]), graph, buffers, resources, resources.trainers, known)
        size = count * (16 + 4 * model.classes * (1 + self.probabilities))
        reordering = (each.reordering_bytes for each in model.tables.values() if not graph.guessed)
        return replace(
            estimate,
            least_buffers=max(estimate.least_buffers, finding, *reordering) + LEAST_ROOM,
            buffers=min(buffers, max(estimate.buffers + LEAST_ROOM, finding + 32 * MIB)),
            store_bytes=size + _shared_tables(model, resources),
            scratch_bytes=size + estimate.scratch_bytes + 2 * model.table_bytes,
            leader_scratch=size + 2 * model.table_bytes,
            rough=isinstance(self.pairs, PairFile),
        )

    def load(self) -> Callable[..., Any]:
        import outcrop.stages.predict.prediction_table
        from outcrop.stages.predict.run_predict import predict

        if isinstance(self.nodes, File):
            import outcrop.stages.io.ids.id_lists
        if isinstance(self.pairs, PairFile):
            import outcrop.stages.io.ids.pair_tables  # noqa: F401
        return predict

    def doubt(self, result: Result) -> str | None:
        return revisions.doubt(result, self._examine)

    def _examine(self, inputs: Mapping[str, Result]) -> str | None:
        graph, trained = inputs["input"], inputs["trained"]
        if match_features(trained, graph):
            return "it took the features by position"
        if "class" not in trained.facts["model"]:
            return None
        if self.embeddings:
            return "its embeddings may not be the last layer's input"
        return revisions.doubt_habits(self.model(trained.facts, GraphFacts(**graph.facts)))

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.predict.prediction_table import write_predictions

        write_predictions(result, to)

    @classmethod
    def headline(cls, metrics: Mapping[str, Any]) -> dict[str, float]:
        return {}
