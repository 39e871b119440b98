"""What a sweep's table and a report show of training runs."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from outcrop.pipeline.base.sizes import format_figure
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Lines, Section, Table


def headline(metrics: Mapping[str, Any]) -> dict[str, float]:
    figures = {split: metrics[split] for split in ("val", "test") if metrics[split] is not None}
    figures |= {
        f"baseline {split}": metrics[key] for split in ("val", "test") if (key := f"baseline_{split}") in metrics
    }
    if metrics["loss"]:
        figures |= {"last loss": metrics["loss"][-1], "epoch seconds": fmean(metrics["epoch_seconds"])}
    return figures


def _row(entry: Entry) -> dict[str, str]:
    metrics = entry.result.metrics
    figures = headline(metrics) | {name.replace("_", " "): metrics[name] for name in ("bytes_read", "bytes_written")}
    row = {
        "run": entry.label,
        **entry.differences,
        "epochs run": str(len(metrics["loss"])),
        "scored by": metrics["metric"],
    }
    return row | {name: format_figure(name, value) for name, value in figures.items()}


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    remark = "With the keys in which they differ. Scores are those of the kept weights, and bytes are for an epoch."
    if any(key.startswith("baseline") for each in entries for key in each.result.metrics):
        remark += " A baseline is the score of recommending the nodes that have the most training edges."
    yield Section("Training runs", remark, [Table(list(map(_row, entries)))])
    runs = {each.label: each.result.metrics for each in entries[-MOST_CHARTED:] if each.result.metrics["loss"]}
    if not runs:
        return
    losses = {label: (range(1, len(run["loss"]) + 1), run["loss"]) for label, run in runs.items()}
    scores: dict[str, dict[str, tuple[Sequence[float], Sequence[float]]]] = {}
    for label, run in runs.items():
        if history := run["history"]:
            epochs, values = ([each[key] for each in history] for key in ("epoch", "score"))
            scores.setdefault(run["metric"], {})[label] = epochs, values
            if "baseline_val" in run:  # runs on one split share a line
                flat = [epochs[0], epochs[-1]], [run["baseline_val"]] * 2
                scores[run["metric"]].setdefault(f"most popular, {run['baseline_val']:.3f}", flat)
    charts = [Lines("epoch", f"validation {metric}", series) for metric, series in scores.items()]
    remark = f"Of the newest {MOST_CHARTED} runs." if len(entries) > MOST_CHARTED else ""
    yield Section("Loss and validation", remark, [Lines("epoch", "training loss", losses), *charts])
    times = {
        label: (max(0, fmean(run["epoch_seconds"]) - run["io_wait_seconds"]), run["io_wait_seconds"])
        for label, run in runs.items()
    }
    remark = "The mean, without evaluation. Waiting is for the disk, or for copies to and from a GPU."
    yield Section("An epoch's time", remark, [Bars("seconds", ("compute", "waiting"), times)])
