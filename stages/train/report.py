"""What a sweep's table and a report show of training runs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from outcrop.pipeline.base.sizes import format_figure
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Lines, Plot, Section, Table
from outcrop.stages.nn.objectives.objective import METRICS

Series = dict[str, tuple[Sequence[float], Sequence[float]]]


def headline(metrics: Mapping[str, Any]) -> dict[str, float]:
    figures = {split: metrics[split] for split in ("val", "test") if metrics[split] is not None}
    figures |= {
        f"baseline {split}": metrics[key] for split in ("val", "test") if (key := f"baseline_{split}") in metrics
    }
    if metrics["loss"]:
        figures |= {"last loss": metrics["loss"][-1], "epoch seconds": fmean(metrics["epoch_seconds"])}
    return figures


def _sign(metric: str) -> int:
    """Return the factor that makes lower better."""
    return 1 if metric in METRICS and METRICS[metric].lower_is_better else -1


def _rank(entry: Entry) -> tuple[str, float]:
    metric, score = entry.result.metrics["metric"], entry.result.metrics["val"]
    return metric, math.inf if score is None or math.isnan(score) else _sign(metric) * score


def _row(entry: Entry) -> dict[str, str]:
    """The scores come first, so that no number of keys pushes them out of view."""
    metrics = entry.result.metrics
    figures = headline(metrics) | {name.replace("_", " "): metrics[name] for name in ("bytes_read", "bytes_written")}
    texts = {name: format_figure(name, value) for name, value in figures.items()}
    row = {"run": entry.label, "val": "", "test": "", "scored by": metrics["metric"]}
    row |= {"baseline val": "", "baseline test": "", **entry.differences, "epochs run": str(len(metrics["loss"]))}
    return row | texts


def _diverges(losses: Sequence[float]) -> bool:
    """Tell whether the loss ever tripled. The first is that of the first weights, which no step has spoilt."""
    return not all(loss <= losses[0] + 2 * abs(losses[0]) for loss in losses)


def _plot(y: str, series: Series, diverged: Collection[str], sign: int) -> Plot:
    """Leave room for the runs that did not diverge, and as much again on their worse side."""
    worst = max((sign * v for name, (_, own) in series.items() if name not in diverged for v in own), default=math.inf)
    best = min((sign * v for _, own in series.values() for v in own if math.isfinite(v)), default=0)
    bound = 2 * worst - best
    return Plot(y, series, (-math.inf, bound) if sign > 0 else (-bound, math.inf))


def _curves(entries: Sequence[Entry]) -> Lines:
    """Each kind of loss and each metric has a plot, since their scales are unrelated."""
    losses, scores, notes = defaultdict[str, Series](dict), defaultdict[str, Series](dict), {}
    for entry in entries:
        name, run, keys = entry.legend, entry.result.metrics, entry.result.identity["parameters"]
        losses[keys.get("loss") or keys.get("task", "multiclass")][name] = range(1, len(run["loss"]) + 1), run["loss"]
        if _diverges(run["loss"]):
            notes[name] = f"its loss rose to {format_figure('loss', max(run['loss']), 3)}"
        if history := run["history"]:
            epochs, values = ([each[key] for each in history] for key in ("epoch", "score"))
            scores[run["metric"]][name] = epochs, values
            if "baseline_val" in run:  # runs on one split share a line
                flat = [epochs[0], epochs[-1]], [run["baseline_val"]] * 2
                scores[run["metric"]].setdefault(f"most popular, {run['baseline_val']:.3f}", flat)
    plots = [_plot(f"validation {metric}", own, notes, _sign(metric)) for metric, own in scores.items()]
    plots += [_plot("training loss" + f" ({kind})" * (len(losses) > 1), own, notes, 1) for kind, own in losses.items()]
    return Lines("epoch", plots, notes)


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    remark = "Scores are those of the kept weights, and bytes are for an epoch."
    if len(entries) > 1:
        remark = f"The best on validation comes first. {remark}"
    if any(key.startswith("baseline") for each in entries for key in each.result.metrics):
        remark += " A baseline recommends the nodes that have the most training edges."
    yield Section("Training runs", remark, [Table(list(map(_row, sorted(entries, key=_rank))))])
    if not (charted := [each for each in entries[-MOST_CHARTED:] if each.result.metrics["loss"]]):
        return
    remark = f"Of the newest {MOST_CHARTED} runs." if len(entries) > MOST_CHARTED else ""
    yield Section("Loss and validation", remark, [_curves(charted)])
    times = {
        name: (max(0, fmean(run["epoch_seconds"]) - run["io_wait_seconds"]), run["io_wait_seconds"])
        for name, run in ((each.legend, each.result.metrics) for each in charted)
    }
    remark = "The mean, without evaluation. Waiting is for the disk, or for copies to and from a GPU."
    yield Section("An epoch's time", remark, [Bars("seconds", ("compute", "waiting"), times)])
