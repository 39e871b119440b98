"""The text of a first recipe, from the names and the first rows of the files in a folder."""

import json
import re
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.starter.guess import Guess, guess_keys
from outcrop.stages.ingest.starter.task import guess_task
from outcrop.stages.ingest.starter.unknown_ends import unknown_ends

TRAINING = """\
  model:
    use: train
    input: tiles
    task: {task}  # multiclass, binary, multilabel or regression; this one is a guess from the labels
    model: {{name: {model}, layers: 2, hidden: 64, dropout: {dropout}}}  # gcn, sage, gat or gin; only gcn uses weights
{metric}\
    epochs: 100
    lr: 0.01
{decay}\
    # patience: 20  # stop after this many evaluations with no better validation score
  scores: {{use: predict, input: tiles, trained: model, {probabilities}to: {output}}}
"""
REMARKS = {
    "nodes": "joined by id; the first table lists the nodes",
    "encode": "scales numbers, fills gaps, and expands categories and times; the log says what each column became",
    "unknown_ids": "some edges name an id that `nodes` lacks: drop those edges, add those nodes, or error",
}
DECAY = "    weight_decay: 0.005  # so that the model does not learn from the many features that say nothing\n"
RARE_METRIC = "    metric: f1_macro  # roc_auc needs both classes in each split, and one has very few nodes\n"


def _flow(value: Any) -> str:
    """Spell a value as YAML on one line. Text is quoted unless it could be nothing else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
    if is_word and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off", "y", "n"):
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _fill_gaps(folder: Path, guess: Guess, inputs: Inputs) -> tuple[dict[str, Any], dict[str, str]]:
    """Return random features and a random split, with their remarks, where the folder surely has none."""
    keys: dict[str, Any] = {}
    remarks = {}
    if not inputs.features:
        if guess.could_hold_features:
            raise InputError(
                f"{folder}: no features were found, but {', '.join(guess.could_hold_features[:8])} could hold them. "
                "Save them as features.npy, or as columns beside the nodes' ids; or write the recipe by hand, with "
                "`features`, which may be `{random: 64}`."
            )
        keys["features"], remarks["features"] = {"random": 64}, "no features were found, so each node gets random ones"
    if not inputs.split:
        if guess.could_hold_split:
            raise InputError(
                f"{folder}: no split was found, but {', '.join(guess.could_hold_split[:8])} could hold it. Save the "
                "ids as train.csv, val.csv and test.csv, or as a column `split`; or write the recipe by hand, with "
                "`split`, which may be `{train: 0.6, val: 0.2, test: 0.2}`."
            )
        keys["split"] = guess.time_split or {"train": 0.6, "val": 0.2, "test": 0.2, "seed": 0}
        remarks["split"] = "no split was found, so these are " + (
            "the latest labels" if guess.time_split else "random shares"
        )
    return keys, remarks


def _unknown_ids(guess: Guess, inputs: Inputs) -> str | None:
    """Where most ends of edges are no nodes, a column is likelier wrong, and `ingest` is left to say so."""
    found = unknown_ends(guess.edges, inputs.listed[0]) if guess.edges and inputs.listed else "none"
    return "add" if found != "none" and guess.only_labels else "drop" if found == "some" else None


def _entry(key: str, value: Any, remark: str | None) -> str:
    comment = f"  # {remark}" if remark else ""
    if key == "nodes" and isinstance(value, list):
        return f"    {key}:{comment}\n" + "".join(f"      - {_flow(each)}\n" for each in value)
    return f"    {key}: {_flow(value)}{comment}\n"


def _unused(folder: Path, guess: Guess, inputs: Inputs) -> str:
    """Name every file and column that the recipe does not read."""
    lines = [f"Not used: {_flow(str(path.relative_to(folder)))}" for path in guess.unused]
    for each in filter(None, (guess.edges, *inputs.listed)):
        used = guess.time_split and not inputs.split and each is not guess.edges and guess.time_split["time"]
        if columns := [each.table.names[at] or at for at in each.unused if each.table.names[at] != used]:
            lines.append(f"Not used, of the columns of {_flow(each.table.path.name)}: {_flow(columns)}")
    return "".join(f"  # {line}\n" for line in lines)


def starter_recipe(folder: Path) -> str:
    guess = guess_keys(folder)
    inputs = Inputs.open(IngestKeys.model_validate(guess.keys, context={"folder": folder}))
    found = guess_task(inputs)
    added, remarks = _fill_gaps(folder, guess, inputs) if found else ({}, {})
    task, keys, unused = found and found.name, guess.keys | added, _unused(folder, guess, inputs)
    if found and found.zeros_are_unlabelled:
        keys["unlabelled"], remarks["unlabelled"] = [0], "the labels are one-hot, and a row of zeros has no label"
    if "nodes" in keys:
        by_row = guess.keys.keys() & {"features", "labels"}
        remarks |= dict.fromkeys(by_row, "row i belongs to row i of `nodes`, whatever its id")
    if unknown := _unknown_ids(guess, inputs):
        keys["unknown_ids"] = unknown
    remarks |= {key: REMARKS[key] for key in ("encode", "unknown_ids") if key in keys}
    remarks |= {"nodes": REMARKS["nodes"]} if len(inputs.listed) > 1 else {}
    keys["undirected"], remarks["undirected"] = True, "false sends messages from source to target only"
    outputs = (f"predictions{'_new' * n}.parquet" for n in range(99))
    training = TRAINING.format(
        task=task or "multiclass",
        model="gcn" if "encode" not in keys and (task == "multiclass" or inputs.edges.weight is not None) else "sage",
        dropout=0.5 if task == "multiclass" else 0,
        output=next(name for name in outputs if not (folder / name).exists()),
        probabilities="probabilities: true, " * (task == "binary"),
        decay=DECAY * ("encode" in keys),
        metric=RARE_METRIC if found and found.has_rare_class and "split" in added else "",
    )
    if not task:
        advice = "  # No labels were found. Give `nodes.label` or `labels`, features and a `split`, and then train:\n"
        training = advice + re.sub(r"(?m)^  ", "  # ", training)
    ingest = "".join(_entry(key, value, remarks.get(key)) for key, value in keys.items())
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
{training}"""
