"""Spell a starter recipe, with its comments."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outcrop.stages.ingest.starter.link_task import LEAST_ROWS, MANY_ROWS, LinkTask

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
LINKS = """\
  model:
    use: train
    input: tiles
{task}\
    model: {{name: {model}, {sizes}}}  # {choice}
{scoring}\
    epochs: 100
    lr: 0.01
    eval_every: 10
"""
BY = {
    "random": "a random 5% of the pairs validate and 10% test, and carry no messages",
    "time": "the latest 10% of the edges test and the 5% before them validate; or `by: random`",
    "column": "the edges that are marked val or test carry no messages",
}
RATING = """\
  # Every row counts as a link, whatever {0} says. To learn from the good ones alone, remove the others from the file.
  # To predict {0} itself, give `edges` `label: {0}` and `label_type: number`, and train with `level: edge` and
  # `task: regression`.
"""
DECAY = "    weight_decay: 0.005  # so that the model does not learn from the many features that say nothing\n"
RARE_METRIC = "    metric: f1_macro  # roc_auc needs both classes in each split, and one has very few nodes\n"
ONE_KIND = "gcn, sage, gat or gin; only gcn uses weights"
CHOICES = {"rgcn": "one matrix for each relation; `bases: 30` shares them"}
BY_TYPE = "sage, gat or gin, with weights for each edge type"
LIGHTGCN = "it learns a row for each node, and suits who-chose-what; sage with an `embedding` uses features too"
EMBEDDING = "; `embedding` learns a row for each node that has no features"


@dataclass
class Starter:
    """What a recipe is to say."""

    keys: dict[str, Any]  # of `ingest`
    remarks: dict[Any, str]  # by key, or by a pair of a key and a type
    unused: list[str]
    task: str | LinkTask  # the latter if no node has a label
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


def _unused_name(folder: Path, stem: str) -> str:
    return next(name for name in (f"{stem}{'_new' * n}.parquet" for n in range(99)) if not (folder / name).exists())


def _tiles(graph: str) -> str:
    return f"  parts: {{use: partition, input: {graph}}}\n  tiles: {{use: bcsr, input: parts}}\n"


def _commented(text: str) -> str:
    return re.sub(r"(?m)^  ", "  # ", text)


def _link_scoring(links: LinkTask) -> str:
    if links.task != "link":
        return ""
    keys = {"decoder": "distmult"} if links.relation else {"loss": "bpr"} if links.two_kinds else {}
    if links.fixed_metric:
        keys["metric"] = f"{links.fixed_metric}  # against the data set's own negatives; use the one that it publishes"
    elif links.relation:
        keys |= {"metric": "mrr"} | ({"candidates": "1000  # in place of all nodes"} if links.rows > MANY_ROWS else {})
    else:
        keys["metric"] = "recall@20" if links.two_kinds else "roc_auc  # or mrr, hits@K or recall@K, among all nodes"
    return "".join(f"    {key}: {value}\n" for key, value in keys.items())


def _link_output(folder: Path, links: LinkTask) -> str:
    if links.task != "link":
        keys = "probabilities: true, " * (links.task == "binary") + f"to: {_unused_name(folder, 'predictions')}"
        return f"  scores: {{use: predict, input: tiles, trained: model, pairs: test, {keys}}}  # or a table of pairs\n"
    keys = f"relation: {flow(links.relation)}, " * bool(links.relation) + f"to: {_unused_name(folder, 'top')}"
    top = f"  top: {{use: recommend, input: tiles, trained: model, k: 10, {keys}}}"
    if links.rows > MANY_ROWS:
        return f"  # This scores all pairs of nodes, unless `nodes` names a file of some sources:\n{_commented(top)}\n"
    return f"{top}  # the best new links of each node\n"


def _link_training(folder: Path, starter: Starter, links: LinkTask) -> str:
    task, aim = "    task: link\n", "predicts links"
    if links.task != "link":
        task = f"    level: edge\n    task: {links.task}  # a guess from the labels of the edges\n"
        aim = f"predicts the edges' {flow(links.keys['label'])}"
    held: dict[str, Any] = {"use": "split_edges", "input": "graph", "by": links.by}
    held |= {"edge_type": links.edge_type} if links.edge_type else {}
    rivals = f"; {' or '.join(map(flow, links.rivals[:8]))} could be split instead" * bool(links.rivals)
    light, sizes = starter.model == "lightgcn", "layers: 2, hidden: 64" + ", embedding: 64" * starter.embeds
    choice = BY_TYPE if starter.target else CHOICES.get(starter.model, ONE_KIND)
    training = LINKS.format(
        task=task,
        model=starter.model,
        sizes="layers: 2, out: 64" if light else sizes,
        choice=LIGHTGCN if light else choice + EMBEDDING * starter.embeds,
        scoring=_link_scoring(links),
    )
    stages = f"  held: {flow(held)}  # {BY[links.by]}{rivals}\n{_tiles('held')}{training}{_link_output(folder, links)}"
    nodes = f"give {'one node type ' * bool(starter.target)}`nodes.label` or `labels`, and a `split`"
    if links.rows < LEAST_ROWS:
        return f"{_tiles('graph')}  # No labels were found, and too few edges to hold some out. To train, {nodes}.\n"
    rating = RATING.format(flow(links.rating)) * (links.rating is not None and links.task == "link")
    return f"  # No labels were found on nodes, so this {aim}. For a task on nodes, {nodes}.\n{rating}{stages}"


def _training(folder: Path, starter: Starter) -> str:
    if isinstance(task := starter.task, LinkTask):
        return _link_training(folder, starter, task)
    rivals = f"; {' and '.join(starter.rivals)} could be it too" * bool(starter.rivals)
    choice = BY_TYPE if starter.target else CHOICES.get(starter.model, ONE_KIND)
    return _tiles("graph") + TRAINING.format(
        task=task,
        target=f"    target: {flow(starter.target)}  # the node type to learn{rivals}\n" * bool(starter.target),
        model=starter.model,
        dropout=0.5 if task == "multiclass" else 0,
        embedding=", embedding: 64" * starter.embeds,
        choice=choice + EMBEDDING * starter.embeds,
        output=_unused_name(folder, "predictions"),
        probabilities="probabilities: true, " * (task == "binary"),
        decay=DECAY * starter.encodes,
        metric=RARE_METRIC * starter.has_rare_class,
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
{_training(folder, starter)}"""
