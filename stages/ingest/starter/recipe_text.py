"""Spell a starter recipe, with its comments."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TRAINING = """\
  model:
    use: train
    input: tiles
    task: {task}  # multiclass, binary, multilabel or regression; this one is a guess from the labels
{target}\
    model: {{name: {model}, layers: 2, hidden: 64, dropout: {dropout}{embedding}}}  # {choice}
{metric}\
    epochs: 100
    lr: 0.01
{decay}\
    # patience: 20  # stop after this many evaluations with no better validation score
  scores: {{use: predict, input: tiles, trained: model, {probabilities}to: {output}}}
"""
DECAY = "    weight_decay: 0.005  # so that the model does not learn from the many features that say nothing\n"
RARE_METRIC = "    metric: f1_macro  # roc_auc needs both classes in each split, and one has very few nodes\n"
ONE_KIND = "gcn, sage, gat or gin; only gcn uses weights"
CHOICES = {"rgcn": "one matrix for each relation; `bases: 30` shares them"}
BY_TYPE = "sage, gat or gin, with weights for each edge type"
EMBEDDING = "; `embedding` learns a row for each node that has no features"


@dataclass
class Starter:
    """What a recipe is to say."""

    keys: dict[str, Any]  # of `ingest`
    remarks: dict[Any, str]  # by key, or by a pair of a key and a type
    unused: list[str]
    task: str | None  # None if there are no labels
    model: str
    encodes: bool = False
    has_rare_class: bool = False  # in a split that is drawn
    embeds: bool = False
    target: str = ""
    rivals: list[str] = field(default_factory=list)  # the other node types that have labels


def flow(value: Any) -> str:
    """Spell a value as YAML on one line. Text is quoted unless it could be nothing else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
    if is_word and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off", "y", "n"):
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _entry(key: str, value: Any, remarks: dict[Any, str]) -> str:
    def comment(about: Any) -> str:
        return f"  # {' '.join(remarks[about].split())}" if remarks.get(about) else ""

    if key == "nodes" and isinstance(value, list):
        return f"    {key}:{comment(key)}\n" + "".join(f"      - {flow(each)}\n" for each in value)
    if key in ("node_types", "edge_types"):
        lines = (f"      {flow(name)}: {flow(each)}{comment((key, name))}\n" for name, each in value.items())
        return f"    {key}:\n" + "".join(lines)
    return f"    {key}: {flow(value)}{comment(key)}\n"


def _training(folder: Path, starter: Starter) -> str:
    task, outputs = starter.task, (f"predictions{'_new' * n}.parquet" for n in range(99))
    rivals = f"; {' and '.join(starter.rivals)} could be it too" * bool(starter.rivals)
    choice = BY_TYPE if starter.target else CHOICES.get(starter.model, ONE_KIND)
    training = TRAINING.format(
        task=task or "multiclass",
        target=f"    target: {flow(starter.target)}  # the node type to learn{rivals}\n" * bool(starter.target),
        model=starter.model,
        dropout=0.5 if task == "multiclass" else 0,
        embedding=", embedding: 64" * starter.embeds,
        choice=choice + EMBEDDING * starter.embeds,
        output=next(name for name in outputs if not (folder / name).exists()),
        probabilities="probabilities: true, " * (task == "binary"),
        decay=DECAY * starter.encodes,
        metric=RARE_METRIC * starter.has_rare_class,
    )
    if task:
        return training
    wanted = "one node type `nodes.label` or `labels`," if starter.target else "`nodes.label` or `labels`, features"
    return f"  # No labels were found. Give {wanted} and a `split`, and then train:\n" + re.sub(
        r"(?m)^  ", "  # ", training
    )


def recipe_text(folder: Path, starter: Starter) -> str:
    unused = "".join(f"  # {line}\n" for line in starter.unused)
    ingest = "".join(_entry(key, value, starter.remarks) for key, value in starter.keys.items())
    return f"""\
# Run it with `outcrop run recipe.yaml`; `outcrop plan recipe.yaml` says what that would take.
version: 1
store: graph.store  # results are kept here and reused; every path is relative to this file
# resources: {{memory: 4GiB}}  # by default 70% of what the machine allows
stages:
{unused}\
  graph:
    use: ingest
{ingest}\
  parts: {{use: partition, input: graph}}
  tiles: {{use: bcsr, input: parts}}
{_training(folder, starter)}"""
