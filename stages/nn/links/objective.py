"""What a link or edge task asks of a model, its programs, and the memory that it takes besides them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, InputError
from outcrop.stages.graph.edge_types import POSITION_BYTES
from outcrop.stages.graph.facts import GraphFacts, PairFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.nn.core.decoder import Decoder, DecoderName
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.losses import LinkLoss, LinkLossName
from outcrop.stages.nn.objectives.link_metrics import AREA_METRICS, general_name
from outcrop.stages.nn.objectives.losses import Loss
from outcrop.stages.nn.objectives.objective import LEAST_SCORING_ROOM, METRICS, Objective
from outcrop.stages.nn.retrieval.memory import RankingMemory, metric_memory
from outcrop.stages.nn.retrieval.program import ends_program
from outcrop.stages.runtime.program.op import Op
from outcrop.stages.runtime.program.pairs import SCORE_GRADIENTS, SCORES, PairShape, ScorePairs
from outcrop.stages.runtime.program.program import TARGETS, Program
from outcrop.stages.runtime.program.workload import Room

if TYPE_CHECKING:
    from outcrop.stages.nn.objectives.user_loss import UserLoss

SCRATCH_BYTES_PER_PAIR = 64  # to sort it under both of its ends
SCRATCH_BYTES_PER_GROUP = 48  # its rows in the indexes. With many relations, there are about as many groups as pairs
BYTES_PER_DRAW = 128


def drawing_bytes(nodes: int, count: int) -> int:
    """Return what it takes to draw so many of these nodes for one held-out pair, which may be known to join all."""
    return 4 * nodes + BYTES_PER_DRAW * count


def pairs_program(name: str, model: Model, pairs: PairShape, runs: int = 1) -> Program:
    """Return a program that hands the scores of some pairs, with any TARGETS, to the receiver of their name."""
    assert model.decoder
    program = Program(name, None, runs)
    program.add_pairs(ScorePairs(model.forward(program).ends, None, model.decoder, pairs))
    return program


@dataclass(frozen=True)
class PairObjective:
    whole: GraphFacts
    pairs: PairFacts
    decoder_name: DecoderName
    metric: str
    labels: Objective | None = None  # of an edge task
    loss: LinkLossName = "bce"
    negatives: int = 1  # for each training pair; 0 if they are listed
    candidates: int = 0
    shapes: Mapping[str, PairShape] = field(default_factory=dict)  # by split, once the pairs are counted
    listed_negatives: int = 0

    @property
    def graph(self) -> GraphFacts:
        """Return the pairs as if they were labelled nodes, for their numbers in each split."""
        pairs = self.pairs
        return self.labels.graph if self.labels else GraphFacts(0, 0, train=pairs.train, val=pairs.val, test=pairs.test)

    @property
    def outputs(self) -> int:
        return max(1, self.labels.outputs) if self.labels else 1

    @property
    def decoder(self) -> Decoder:
        link, relations = self.whole.links[self.pairs.link], 0 if self.labels else self.pairs.relations
        relations *= self.decoder_name != "dot"
        return Decoder(self.decoder_name, link.source, link.target, relations, self.outputs)

    @property
    def nodes(self) -> tuple[int, int]:
        """Return how many there are of src's type, and of dst's."""
        return self.whole.types[self.decoder.source].nodes, self.whole.types[self.decoder.target].nodes

    def given_negatives(self, split: str) -> int:
        """Return the rows of the data set's own list that a split is scored against, if the metric can use one.

        That is a pool for all pairs, or with `pairs.candidates` each pair followed by its own.
        """
        usable = ("mrr", "hits@K") if self.pairs.candidates else (*AREA_METRICS, "hits@K")
        wanted = general_name(self.metric) in usable and not (self.labels or self.candidates)
        return int(getattr(self.pairs, f"{split}_negatives", 0)) * wanted

    def ranks_all(self, split: str) -> bool:
        """Tell whether the metric scores every node for each of a split's pairs."""
        listed = self.labels or self.candidates or self.metric in AREA_METRICS or self.given_negatives(split)
        return bool(getattr(self.graph, split)) and not listed

    @property
    def ranks_any(self) -> bool:
        return self.ranks_all("val") or self.ranks_all("test")

    def check(self) -> None:
        if self.labels:
            self.labels.check()
        if self.outputs > 1 and self.decoder_name == "dot":
            raise InputError(
                f"`decoder: dot` gives one number for an edge, and the task needs {self.outputs}. Use mlp or distmult."
            )

    def shape(self, split: str) -> PairShape:
        if split in self.shapes:
            return self.shapes[split]
        pairs, count = self.pairs, getattr(self.graph, split)
        if self.labels:
            return PairShape(split, count, targets=self.labels.target_width)
        ends = pairs.anchors_each
        if split == "train" and self.negatives:
            (sources, targets), group = self.nodes, 1 + self.negatives
            anchors, sure = min(count, sources * pairs.tags) + 1, not self.whole.guessed
            return PairShape(split, count * group, group, known=ends * count, nodes=targets * sure, anchors=anchors)
        if given := self.given_negatives(split):
            return PairShape(split, given + count * (not pairs.candidates), 1 + pairs.candidates)
        if split != "train" and self.candidates:
            return PairShape(split, ends * count * (1 + self.candidates), 1 + self.candidates, targets=1)
        return PairShape(split, 2 * count)

    def training_program(self, model: Model, runs: int, recompute: bool, user_loss: UserLoss | None) -> Program:
        program, pairs, decoder = Program("train", None, runs, training=True), self.shape("train"), self.decoder
        forward = model.forward(program, recompute)
        head: Op = LinkLoss((SCORES,), SCORE_GRADIENTS, self.loss, pairs.group, self.listed_negatives)
        if self.labels:
            head = Loss((SCORES, TARGETS), SCORE_GRADIENTS, self.labels, user_loss)
        op = ScorePairs(forward.ends, None, decoder, pairs, head, trained=decoder.row_weights)
        forward.backward(*program.add_pairs(op))
        return program

    def scoring_program(self, model: Model, split: str, runs: int) -> Program:
        if self.ranks_all(split):
            return replace(ends_program(model, runs), name=split)
        return pairs_program(split, model, self.shape(split), runs)

    def ranking_memory(self, width: int, hardware: Hardware) -> RankingMemory:
        return metric_memory(self.whole, self.metric, width, hardware.threads, bool(hardware.gpu))

    def scoring_rooms(self, width: int, hardware: Hardware) -> tuple[Room, Room]:
        """Return the least and the most for scoring, besides `ranking_bytes`."""
        if not (held_out := max(self.graph.val, self.graph.test)):
            return Room(), Room()
        if self.ranks_any:
            return (memory := self.ranking_memory(width, hardware)).least, memory.useful
        return Room(LEAST_SCORING_ROOM), Room(max(LEAST_SCORING_ROOM, min(128 * held_out * self.outputs, 16 * MIB)))

    @property
    def ranking_bytes(self) -> int:
        """Return the bytes for the keys of one column of scores, if the metric needs them all in order."""
        splits = [split for split in ("val", "test") if getattr(self.graph, split)]
        ordered = self.metric in METRICS and METRICS[self.metric].ranks
        return 8 * max((self.shape(split).count for split in splits), default=0) * ordered

    def added_to(self, estimate: Estimate, buffers: int) -> Estimate:
        """Add what sorting the pairs and scoring take."""
        graph, sure = self.graph, not self.whole.guessed
        held, sorting = self.ranking_bytes * sure, POSITION_BYTES * max(self.nodes) * sure
        drawing = drawing_bytes(self.nodes[1] * sure, self.candidates) * bool(graph.val or graph.test)
        listed = 16 * (graph.val + graph.test) * (2 + 2 * self.candidates)
        groups = min(self.pairs.anchors_each * self.pairs.total, max(self.nodes) * self.pairs.tags)
        indexes = SCRATCH_BYTES_PER_PAIR * self.pairs.total + SCRATCH_BYTES_PER_GROUP * groups
        scratch = indexes * (not self.labels) + listed
        return replace(
            estimate,
            least_buffers=max(estimate.least_buffers + held, max(sorting, drawing) + LEAST_ROOM),
            buffers=min(buffers, max(estimate.buffers + held, 2 * (max(sorting, drawing) + 4 * scratch))),
            scratch_bytes=estimate.scratch_bytes + scratch,
        )
