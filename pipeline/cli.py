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
from pathlib import Path
from typing import Annotated, Any

import typer

from outcrop.pipeline import running
from outcrop.pipeline.doctor import examine
from outcrop.pipeline.document import parse_yaml
from outcrop.pipeline.errors import InputError, OutcropError, writing_to
from outcrop.pipeline.planning import make_plan
from outcrop.pipeline.projecting import project
from outcrop.pipeline.recipe import load_recipe
from outcrop.pipeline.sizes import format_bytes
from outcrop.pipeline.starting import write_starter
from outcrop.pipeline.store import upkeep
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
Forced = Annotated[list[str] | None, typer.Option("--force", metavar="STAGE", help="Run it even if it is stored.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


@app.command()
def run(
    recipe: RecipePath, stages: Stages = None, settings: Settings = None, force: Forced = None, as_json: AsJson = False
) -> None:
    """Run the named stages and what they need, reusing stored results."""

    def work() -> dict[str, Any]:
        return {"stages": running.run(recipe, stages or (), overrides=_overrides(settings), force=force or ())}

    _answer(work, as_json, lambda _: None)


@app.command()
def plan(
    recipe: RecipePath, stages: Stages = None, settings: Settings = None, force: Forced = None, as_json: AsJson = False
) -> None:
    """Say what a run would reuse and run, with its schedule, memory and disk. Changes nothing."""

    def work() -> dict[str, Any]:
        planned = make_plan(load_recipe(recipe, _overrides(settings)), stages or (), force or ())
        answer: dict[str, dict[str, Any]] = {
            name: {"use": step.use.name, "status": "reuse" if step.result else "run", "reason": step.reason}
            for name, step in planned.steps.items()
        }
        projection = project(planned)
        for name, estimate in projection.estimates.items():
            answer[name] |= {
                "beside": [other for wave in projection.waves if name in wave for other in wave if other != name],
                "schedule": estimate.schedule,
                "memory_bytes": projection.memory(name),
                "buffer_bytes": estimate.buffers,
                "store_bytes": estimate.store_bytes,
                "scratch_bytes": estimate.scratch_bytes,
                "device_bytes": estimate.device_bytes,
            }
        return {"stages": answer, "memory_bytes": projection.peak_memory, "disk_bytes": projection.peak_disk}

    _answer(work, as_json, _print_plan)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write DIR/recipe.yaml, a commented starter for the graph files there. Overwrites nothing."""

    def show(answer: dict[str, Any]) -> None:
        print(f"wrote {answer['recipe']}. Next: outcrop run {shlex.quote(answer['recipe'])}")

    _answer(lambda: {"recipe": str(write_starter(folder))}, as_json, show)


@app.command()
def info(store: StorePath, as_json: AsJson = False) -> None:
    """List the results in a store."""

    def work() -> dict[str, Any]:
        opened = Store.existing(store)
        names = opened.read_index("names")
        return {
            "results": [
                {
                    "names": [name for name, key in names.items() if key == result.key],
                    "type": result.use,
                    "bytes": result.size,
                    "age_seconds": time.time() - result.created,
                    "origin": result.origin,
                    "path": str(result.path),
                }
                for result in sorted(opened.results(), key=lambda result: result.created)
            ]
        }

    _answer(work, as_json, _print_results)


@app.command()
def verify(store: StorePath, as_json: AsJson = False) -> None:
    """Check every file of every result against its checksum. Exits with 1 on damage, naming it."""

    def work() -> dict[str, Any]:
        results, size, damage = upkeep.verify(Store.existing(store))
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
    unused: Annotated[bool, typer.Option("--unused", help="Also remove results that no stage name leads to.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove unfinished work: what crashed runs left, and checkpoints."""

    def work() -> dict[str, Any]:
        with writing_to(store):
            freed, remarks = upkeep.collect(Store.existing(store), unused)
        for line in (*(f"removed {path}" for path in freed), *remarks):
            print(line, file=sys.stderr)
        return {"removed": list(map(str, freed)), "bytes": sum(freed.values())}

    _answer(work, as_json, lambda answer: print(f"freed {format_bytes(answer['bytes'])}"))


@app.command()
def doctor(
    device: Annotated[str, typer.Option(help="As `resources.device`: auto, cpu, cuda or cuda:N.")] = "auto",
    scratch: Annotated[Path, typer.Option(metavar="FOLDER", help="A folder on the disk to measure.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Show the device, the I/O path and the disk's speed, and check each kernel against its reference."""

    def work() -> dict[str, Any]:
        findings = []
        for finding in examine(device, scratch):
            findings.append(finding)
            print(f"{finding.name}: {finding.text}", flush=True)
        if failed := [finding.name for finding in findings if not finding.ok]:
            raise OutcropError(f"these checks failed: {'; '.join(failed)}. Do not train on this device.")
        return {"findings": {finding.name: finding.value for finding in findings}}

    _answer(work, as_json, lambda _: None)


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    overrides = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set {setting}: expected KEY=VALUE, as in stages.model.lr=0.003.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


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


def _print_plan(answer: dict[str, Any]) -> None:
    for name, step in answer["stages"].items():
        print(f"{name} ({step['use']}): {step['status']}, {step['reason']}")
        if step["status"] == "run":
            sizes = {key.removesuffix("_bytes"): format_bytes(step[key]) for key in step if key.endswith("_bytes")}
            gpu = f"; GPU {sizes['device']}" if step["device_bytes"] else ""
            print(
                "    memory {memory} (buffers {buffer}); disk: store {store}, scratch {scratch}".format(**sizes) + gpu
            )
            beside = [f"side by side with {', '.join(step['beside'])}"] if step["beside"] else []
            print("".join(f"    {line}\n" for line in (*step["schedule"].splitlines(), *beside)), end="")
    if answer["memory_bytes"]:
        print(f"in all: memory {format_bytes(answer['memory_bytes'])}, disk {format_bytes(answer['disk_bytes'])}")


def _print_results(answer: dict[str, Any]) -> None:
    rows = [["name", "type", "size", "age", "origin", "folder"]]
    for result in answer["results"]:
        rows.append(
            [
                ", ".join(result["names"]) or "-",
                result["type"],
                format_bytes(result["bytes"]),
                _age(result["age_seconds"]),
                "{recipe}:{stage}".format(**result["origin"]),
                Path(result["path"]).name,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _age(seconds: float) -> str:
    unit, length = next((pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= pair[1]), ("s", 1))
    return f"{seconds // length:.0f}{unit}"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job saves what it can go on from
    atexit.register(freeze)  # a last collection of all that the libraries hold would take a third of a second
    app()
