"""The `outcrop` command."""

import atexit
import json
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from gc import freeze
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from outcrop.pipeline.base.errors import InputError, OutcropError, writing_to
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.cli.doctor import examine
from outcrop.pipeline.cli.first_recipe import write_starter
from outcrop.pipeline.cli.text_output import print_plan, print_results, print_summary
from outcrop.pipeline.execution import scheduler
from outcrop.pipeline.execution.sweep import sweep
from outcrop.pipeline.plan.projection import project
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.pipeline.store import garbage, verification
from outcrop.pipeline.store.differences import find_differences
from outcrop.pipeline.store.store import Store

app = typer.Typer(
    help="Train graph neural networks on the whole graph, exactly, within a memory budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
StorePath = Annotated[Path, typer.Argument(metavar="STORE")]
Stages = Annotated[list[str] | None, typer.Argument(metavar="[STAGE]...", help="Stages to take; all by default.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in stages.model.lr=0.003.")
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option("--sweep", metavar="KEY=A,B", help="Run with each value, and with each of any other --sweep."),
]
Forced = Annotated[list[str] | None, typer.Option("--force", metavar="STAGE", help="Run it even if it is stored.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"outcrop {version('outcrop')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Take the options that come before any command."""


@app.command()
def run(
    recipe: RecipePath,
    stages: Stages = None,
    settings: Settings = None,
    sweeps: Sweeps = None,
    force: Forced = None,
    as_json: AsJson = False,
) -> None:
    """Run a recipe. It takes the named stages and what they need, reusing stored results."""

    def work() -> dict[str, Any]:
        if sweeps:
            return sweep(recipe, _sweeps(sweeps), stages or (), _overrides(settings), force or ())
        return {"stages": scheduler.run(recipe, stages or (), overrides=_overrides(settings), force=force or ())}

    _answer(work, as_json, print_summary if sweeps else lambda _: None)


@app.command()
def plan(
    recipe: RecipePath, stages: Stages = None, settings: Settings = None, force: Forced = None, as_json: AsJson = False
) -> None:
    """Say what a run would do and take. It gives the schedule, memory and disk, and changes nothing."""

    def work() -> dict[str, Any]:
        planned = make_plan(load_recipe(recipe, _overrides(settings)), stages or (), force or ())
        answer: dict[str, dict[str, Any]] = {
            name: {"use": step.use.name, "status": "reuse" if step.result else "run", "reason": step.reason}
            for name, step in planned.steps.items()
        }
        projection = project(planned)
        for name, estimate in projection.estimates.items():
            answer[name] |= {
                "beside": [other for each in projection.generations if name in each for other in each if other != name],
                "schedule": estimate.schedule,
                "memory_bytes": projection.memory(name),
                "buffer_bytes": estimate.buffers,
                "store_bytes": estimate.store_bytes,
                "scratch_bytes": estimate.scratch_bytes,
                "device_bytes": estimate.device_bytes,
            }
        return {"stages": answer, "memory_bytes": projection.peak_memory, "disk_bytes": projection.peak_disk}

    _answer(work, as_json, print_plan)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write a first recipe for the graph files in a folder. It is DIR/recipe.yaml, and overwrites nothing."""

    def show(answer: dict[str, Any]) -> None:
        print(f"wrote {answer['recipe']}. Next: outcrop run {shlex.quote(answer['recipe'])}")

    _answer(lambda: {"recipe": str(write_starter(folder))}, as_json, show)


@app.command()
def info(store: StorePath, as_json: AsJson = False) -> None:
    """List the results in a store."""

    def work() -> dict[str, Any]:
        opened = Store.existing(store)
        names, results = opened.read_index("names"), sorted(opened.results(), key=lambda result: result.created)
        differences = find_differences({result.key: result for result in results})
        return {
            "results": [
                {
                    "names": [name for name, key in names.items() if key == result.key],
                    "type": result.use,
                    "bytes": result.size,
                    "age_seconds": time.time() - result.created,
                    "origin": result.origin,
                    "path": str(result.path),
                    "differences": differences[result.key],
                }
                for result in results
            ]
        }

    _answer(work, as_json, print_results)


@app.command()
def verify(store: StorePath, as_json: AsJson = False) -> None:
    """Check every file of every result against its checksum. Exits with 1 on damage, naming it."""

    def work() -> dict[str, Any]:
        results, size, damage = verification.verify(Store.existing(store))
        if damage:
            raise OutcropError("\n".join([f"{len(damage):,} thing(s) in {store} are damaged:", *damage]))
        return {"results": results, "bytes": size}

    _answer(
        work,
        as_json,
        lambda answer: print(f"{answer['results']:,} result(s), {format_bytes(answer['bytes'])}: all whole"),
    )


@app.command()
def gc(
    store: StorePath,
    unused: Annotated[bool, typer.Option("--unused", help="Also remove results that no recipe leads to.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also remove the work that a stopped run could go on from.")
    ] = False,
    forget: Annotated[
        list[Path] | None,
        typer.Option(metavar="RECIPE", help="As --unused, but without this recipe's sweeps and earlier runs."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be removed, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove what crashed runs left. It keeps results, and whatever a stopped run can go on from."""
    removed, freed = ("would remove", "would free") if dry_run else ("removed", "freed")

    def work() -> dict[str, Any]:
        with writing_to(store):
            found = garbage.collect(Store.existing(store), unused, checkpoints, forget or (), dry_run)
        for line in (*(f"{removed} {path}" for path in found.folders), *found.remarks):
            print(line, file=sys.stderr)
        return {"removed": list(map(str, found.folders)), "bytes": found.size}

    _answer(work, as_json, lambda answer: print(f"{freed} {format_bytes(answer['bytes'])}"))


@app.command()
def report(
    store: StorePath, to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page.")], as_json: AsJson = False
) -> None:
    """Write one web page about a store. It has the stages, curves, memory, times and partitions."""

    def work() -> dict[str, Any]:
        from outcrop.pipeline.report.page import write_report

        write_report(Store.existing(store), to)
        return {"report": str(to)}

    _answer(work, as_json, lambda answer: print(f"wrote {answer['report']}"))


@app.command()
def doctor(
    device: Annotated[str, typer.Option(help="As `resources.device`: auto, cpu, cuda or cuda:N.")] = "auto",
    scratch: Annotated[Path, typer.Option(metavar="FOLDER", help="A folder on the disk to measure.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Check this machine. It shows the device, the I/O path and the disk's speed, and tests each kernel."""

    def work() -> dict[str, Any]:
        findings = []
        for finding in examine(device, scratch):
            findings.append(finding)
            print(f"{finding.name}: {finding.text}", flush=True)
        answer["findings"] = {finding.name: finding.value for finding in findings}
        if failures := {finding.name: finding.text for finding in findings if not finding.ok}:
            error = f"these checks failed: {'; '.join(failures)}. Do not run what they check on this device."
            answer.update(failures=failures, error=error)
        return answer

    answer: dict[str, Any] = {}
    _answer(work, as_json, lambda _: None)
    if "error" in answer:
        print(f"error: {answer['error']}", file=sys.stderr)
        raise typer.Exit(1)


def _pair(option: str, text: str, example: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{option} {text}: expected KEY=VALUE, as in stages.model.lr={example}.")
    return key.strip(), value


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    pairs = (_pair("--set", text, "0.003") for text in settings or ())
    return {key: parse_yaml(value, f"--set {key}") for key, value in pairs}


def _sweeps(texts: list[str]) -> dict[str, list[Any]]:
    sweeps: dict[str, list[Any]] = {}
    for key, values in (_pair("--sweep", text, "0.01,0.003") for text in texts):
        if not isinstance(listed := parse_yaml(f"[{values}]", f"--sweep {key}"), list):
            raise InputError(f"--sweep {key}: the brackets in {values!r} do not pair up. Mend them.")
        sweeps.setdefault(key, []).extend(listed)
    return sweeps


def _answer(work: Callable[[], dict[str, Any]], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # users' code may print
            answer = work()
    except (Exception, KeyboardInterrupt) as error:
        expected = isinstance(error, OutcropError | OSError | KeyboardInterrupt)
        message = "interrupted; finished stages are kept." if isinstance(error, KeyboardInterrupt) else str(error)
        if as_json:
            print(json.dumps({"error": message}))
        if not expected:
            raise
        print(f"error: {message}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from None
    if as_json:
        print(json.dumps(answer))
    else:
        show(answer)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job saves what it can go on from
    atexit.register(freeze)  # a last collection of all that the libraries hold would take a third of a second
    app()
