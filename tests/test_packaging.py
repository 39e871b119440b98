"""The wheel, built as an installer builds it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

from graphs import ROOT


def sources(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".html")]


def test_the_wheel_holds_every_module_and_runs_the_demo_recipe(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.store", "__pycache__", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    modules = {path.relative_to(ROOT) for folder in ("pipeline", "stages") for path in sources(ROOT / folder)}
    assert {path.name for path in ROOT.glob("api/*.*")} == {path.name for path in site.glob("outcrop/*.*")}
    assert modules <= {path.relative_to(site / "outcrop") for path in sources(site / "outcrop")}
    for compiled in ROOT.glob("stages/**/*.nb[ic]"):  # spare it the compiling
        (target := site / "outcrop" / compiled.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(compiled, target)
    for module in modules:
        shutil.copystat(ROOT / module, site / "outcrop" / module)

    script = "import sys, outcrop, outcrop.pipeline.cli.commands as cli\n"
    script += "assert outcrop.run and all(each.__file__.startswith(sys.path[1]) for each in (outcrop, cli)); cli.main()"
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    copy = [sys.executable, "-m", "outcrop.recipes", "recipes"]
    subprocess.run(copy, check=True, **installed)
    assert {path.name for path in ROOT.glob("recipes/*.yaml")} < set(os.listdir(tmp_path / "recipes"))
    again = subprocess.run(copy, capture_output=True, text=True, **installed)
    assert again.returncode and again.stderr == "error: cannot make recipes: File exists. Name a new folder.\n"
    command = [sys.executable, "-c", script, "run", "recipes/demo.yaml", "--json"]
    command += ["--set", "stages.graph.nodes=20000", "--set", "stages.graph.edges=200000"]
    answer = json.loads(subprocess.check_output(command, **installed))
    assert answer["stages"]["model"]["metrics"]["test"] > 0.8
    assert (tmp_path / "recipes/predictions.parquet").exists()
