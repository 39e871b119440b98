"""The text of a first recipe, from the names and the first rows of the files in a folder."""

import json
import re
from pathlib import Path
from typing import Any

from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.guessing import guess_keys, guess_task, unused_files
from outcrop.stages.ingest.inputs import Inputs

TRAINING = """\
  model:
    use: train
    input: tiles
    task: {task}  # multiclass, binary, multilabel or regression; this one is a guess from the labels
    model: {{name: {model}, layers: 2, hidden: 64, dropout: {dropout}}}  # gcn, sage, gat or gin; only gcn uses weights
    epochs: 100
    lr: 0.01
    # patience: 20  # stop after this many evaluations with no better validation score
  scores: {{use: predict, input: tiles, trained: model, to: {output}}}
"""


def _flow(value: Any) -> str:
    """Spell a value as YAML on one line. Text is quoted unless it could be nothing else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
    if plain and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off", "y", "n"):
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def starter_recipe(folder: Path) -> str:
    keys = guess_keys(folder)
    inputs = Inputs.open(Ingest.model_validate(keys, context={"folder": folder}))
    task, remarks = guess_task(inputs), {}
    if task and not inputs.features:
        keys["features"], remarks["features"] = {"random": 64}, "no features were found, so each node gets random ones"
    if task and not inputs.split:
        keys["split"] = {"train": 0.6, "val": 0.2, "test": 0.2, "seed": 0}
        remarks["split"] = "no `split` column or files of ids were found, so these are random shares"
    if "nodes" in keys and isinstance(keys.get("features"), str):
        remarks["features"] = "row i belongs to row i of `nodes`, whatever its id"
    unused = "".join(f"  # Not used: {_flow(name)}\n" for name in unused_files(folder))
    keys["undirected"], remarks["undirected"] = True, "false sends messages from source to target only"
    output = next(
        name for name in ("predictions" + "_new" * n + ".parquet" for n in range(99)) if not (folder / name).exists()
    )
    training = TRAINING.format(
        task=task or "multiclass",
        model="gcn" if task == "multiclass" or inputs.edges.weight is not None else "sage",
        dropout=0.5 if task == "multiclass" else 0,
        output=output,
    )
    if not task:
        training = "  # No labels were found. Give `labels`, `features` and `split` above, and then train:\n" + re.sub(
            r"(?m)^  ", "  # ", training
        )
    ingest = "".join(
        f"    {key}: {_flow(value)}{f'  # {remarks[key]}' if key in remarks else ''}\n" for key, value in keys.items()
    )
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
