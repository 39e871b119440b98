"""The epochs of a training run: steps, evaluations, early stopping and checkpoints."""

import math
import time
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.nn.across_ranks import EXCHANGED, device_metrics, joined_meters
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.objective import PairObjective
from outcrop.stages.nn.objectives.objective import METRICS, Objective
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.tables import SQUARES
from outcrop.stages.runtime.program.workload import Weights
from outcrop.stages.runtime.session import Session
from outcrop.stages.train import Train
from outcrop.stages.train.checkpoints import Checkpoints, State
from outcrop.stages.train.optimizer import Optimizer
from outcrop.stages.train.supervision import Supervision
from outcrop.stages.train.tables import Tables

if TYPE_CHECKING:
    from outcrop.stages.train.tensorboard_log import Board


def _finite(value: float, what: str, epoch: int, advice: str = "") -> float:
    if not math.isfinite(value):
        raise InputError(f"{what} became {value} in epoch {epoch}. Lower `lr`, or scale the features.{advice}")
    return value


@dataclass(frozen=True)
class Trainer:
    """Signals are heeded only while a program runs and has changed no table, when `state` is whole and can be saved.

    Every rank has the same `state`, and so takes the same turns.
    """

    stage: Train
    model: Model
    supervision: Supervision
    session: Session
    tables: Tables
    context: Context

    @property
    def objective(self) -> Objective | PairObjective:
        return self.supervision.objective

    def train(self, state: State, checkpoints: Checkpoints, board: "Board | None") -> None:
        stage, ranks, saved_at = self.stage, self.context.ranks, time.monotonic()
        trained = {name: state.weights[name] for name in self.model.shapes}
        limits, fused = (stage.weight_decay, stage.clip_grad_norm), self.session.on_gpu
        optimizer = Optimizer(stage.optimizer, trained, *limits, state.optimizer, fused, self.session.device.place)
        self._evaluate_if_due(state)
        with self.context.progress.track("epoch", stage.epochs, state.epoch) as advance:
            while state.epoch < stage.epochs and not self._is_stalled(state):
                self._step(state, optimizer)
                self._evaluate_if_due(state)
                if board:
                    board.catch_up(state.losses, lambda epoch: state.costs[epoch]["seconds"], state.history)
                if ranks.of_leader(time.monotonic() - saved_at >= self.context.resources.checkpoint_seconds):
                    checkpoints.save(state)
                    saved_at = time.monotonic()
                scores = [f", val {self.objective.metric} {each['score']:.4f}" for each in state.history[-1:]]
                advance(f"loss {state.losses[-1]:.4f}{''.join(scores)}")
        if self._is_stalled(state):
            self.context.say(f"stopped after epoch {state.epoch}: no better score in {stage.patience} evaluation(s)")

    def _is_stalled(self, state: State) -> bool:
        return len(state.history) - 1 - state.best >= (self.stage.patience or math.inf)

    def _meters(self) -> dict[str, float]:
        return {"seconds": time.perf_counter(), **self.session.meters()}

    def _step(self, state: State, optimizer: Optimizer) -> None:
        if state.history and not state.is_past_best:
            self.tables.keep_best()
        stage, epoch, before = self.stage, state.epoch + 1, self._meters()
        optimizer.begin(epoch, stage.lr * stage.lr_schedule.scale(epoch, stage.epochs))
        run = Run(state.weights, optimizer.gradients, stage.seed, epoch)
        self.supervision.supply(run)
        run.update_rows = optimizer.update_rows
        for _ in self.session.start("train", run):  # it pauses if its tables wait for the norm of all gradients
            optimizer.clip(run.sums[SQUARES])
        optimizer.step()
        self.session.update("train", state.weights, run)
        advice = " Check too that `loss` and its gradient are finite for any output." if stage.own_loss else ""
        state.losses.append(_finite(float(run.total), "the loss", epoch, advice))  # on a GPU, the epoch's one wait
        ranks, cost = self.context.ranks, {name: after - before[name] for name, after in self._meters().items()}
        state.costs.append(joined_meters(ranks, cost) | {"trainers": ranks.size})

    def _mean_costs(self, state: State) -> dict[str, float]:
        """What is exchanged depends on the number of ranks, so epochs that another number ran do not count for it."""
        alike = [cost for cost in state.costs if cost.get("trainers") == self.context.ranks.size]
        means = {
            name: fmean([cost.get(name, 0) for cost in (alike if name == EXCHANGED else state.costs)] or [0])
            for name in self.session.meters()
        }
        return {name: mean if name.endswith("seconds") else round(mean) for name, mean in means.items()}

    def _score(self, split: str, weights: Weights, epoch: int) -> float | None:
        if (value := self.supervision.score(split, weights)) is not None:
            return _finite(value, "a logit", epoch)
        undefined = (
            f"{self.objective.metric} is undefined, because the {split} {self.supervision.noun} all have the same label"
        )
        if split == "val":
            raise InputError(f"{undefined}. Change the split, or `metric`.")
        self.context.say(f"warning: {undefined}")
        return None

    def _evaluate_if_due(self, state: State) -> None:
        if state.epoch and self.stage.eval_every and state.epoch % self.stage.eval_every == 0:
            self._evaluate(state)

    def _evaluate(self, state: State) -> None:
        if not self.objective.graph.val or (state.history and state.history[-1]["epoch"] == state.epoch):
            return
        sign = -1 if self.objective.metric in METRICS and METRICS[self.objective.metric].lower_is_better else 1
        state.history.append({"epoch": state.epoch, "score": self._score("val", state.weights, state.epoch)})
        if state.best < 0 or sign * state.history[-1]["score"] > sign * state.history[state.best]["score"]:
            state.best = len(state.history) - 1
            state.kept = {name: weight.clone() for name, weight in state.weights.items()}

    def conclude(self, state: State) -> tuple[Weights, bool, dict[str, Any]]:
        """Return the weights to keep, whether they are of an earlier epoch, and the metrics.

        `state` is left as a longer run would have it. The session's tables are not, so save them first.
        """
        self._evaluate(state := replace(state, history=list(state.history)))
        if state.is_past_best and self.objective.graph.test:
            self.tables.restore_best()
        kept = state.kept or state.weights
        _finite(sum(float(weight.float().abs().sum()) for weight in kept.values()), "a weight", state.epoch)
        scores = {
            "val": state.history[state.best]["score"] if state.history else None,
            "test": self._score("test", kept, state.epoch) if self.objective.graph.test else None,
        }
        for split, baseline in self.supervision.baselines().items():
            own, scores[f"baseline_{split}"] = scores[split], baseline
            self.context.say(f"{split} {self.objective.metric} {own:.4f}; the most popular nodes score {baseline:.4f}")
        return (
            kept,
            state.is_past_best,
            {
                "loss": state.losses,
                "epoch_seconds": [cost["seconds"] for cost in state.costs],
                "metric": self.objective.metric,
                **scores,
                "history": state.history,
                **self._mean_costs(state),
                **device_metrics(self.session),
            },
        )
