"""The `outcrop` command."""

import atexit
import json
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from gc import freeze
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from outcrop.pipeline.base.errors import InputError, OutcropError, writing_to
from outcrop.pipeline.base.parameters import local_path, path_or_url
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.urls import Url, redacted
from outcrop.pipeline.cli.text_output import print_copied, print_plan, print_results, print_summary
from outcrop.pipeline.execution import scheduler
from outcrop.pipeline.execution.sweep import sweep
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.plan.downloads import download_bytes, project_from_headers
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.pipeline.stage.protocol import Finding, attempt
from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.store import garbage, verification
from outcrop.pipeline.store.differences import Spelling, find_differences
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
    with _answering(as_json, print_summary if sweeps else lambda _: None) as answer:
        if sweeps:
            answer |= sweep(recipe, _sweeps(sweeps), stages or (), _overrides(settings), force or ())
            for each in (*answer["points"], *answer["summary"]):
                each["values"] = json.loads(redacted(json.dumps(each["values"])))
        else:
            answer["stages"] = scheduler.run(recipe, stages or (), overrides=_overrides(settings), force=force or ())


@app.command()
def plan(
    recipe: RecipePath, stages: Stages = None, settings: Settings = None, force: Forced = None, as_json: AsJson = False
) -> None:
    """Say what a run would do and take. It gives the schedule, memory and disk, and changes nothing."""
    with _answering(as_json, print_plan) as answer:
        planned = make_plan(load_recipe(recipe, _overrides(settings)), stages or (), force or ())
        answer["stages"] = {
            name: {"use": step.use.name, "status": "reuse" if step.result else "run", "reason": step.reason}
            for name, step in planned.steps.items()
        }
        projection, downloads = project_from_headers(planned), download_bytes(planned)
        for name, estimate in projection.estimates.items():
            answer["stages"][name] |= {
                "beside": [other for each in projection.generations if name in each for other in each if other != name],
                "schedule": estimate.schedule,
                "memory_bytes": projection.memory(name),
                "buffer_bytes": estimate.buffers,
                "store_bytes": estimate.store_bytes,
                "scratch_bytes": estimate.scratch_bytes,
                "device_bytes": estimate.device_bytes,
            } | projection.of_ranks(name)
        for name, size in downloads.items():
            answer["stages"][name]["download_bytes"] = size
        answer |= {"memory_bytes": projection.peak_memory, "disk_bytes": projection.peak_disk + sum(downloads.values())}


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write a first recipe for the graph files in a folder. It is DIR/recipe.yaml, and overwrites nothing."""
    with _answering(as_json, lambda _: print(f"wrote {path}. Next: outcrop run {shlex.quote(path)}")) as answer:
        answer["recipe"] = path = str(write_starter(folder))


def write_starter(folder: Path) -> Path:
    path = local_path(folder, "the folder") / "recipe.yaml"
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that holds the graph's files.")
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} already exists, and is left as it is. Edit it, or move it away first.")
    text = next(filter(None, (each.starter(folder.absolute()) for each in own_types().values())))
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


@app.command()
def info(store: Annotated[str, typer.Argument(metavar="STORE")], as_json: AsJson = False) -> None:
    """List the results in a store, which may be at a URL."""
    with _answering(as_json, print_results) as answer:
        from outcrop.pipeline.store.origins import RemoteStore

        place = path_or_url(store)
        opened = RemoteStore.existing(place) if isinstance(place, Url) else Store.existing(place)
        names, results = opened.read_index("names"), sorted(opened.results(), key=lambda result: result.created)
        spelling = Spelling(results, opened.read_index("sources"))
        differences = find_differences({result.key: result for result in results}, spelling)
        answer["results"] = [
            {
                "names": [name for name, key in names.items() if key == result.key],
                "type": result.use,
                "bytes": result.size,
                "age_seconds": time.time() - result.created,
                "origin": result.origin,
                "path": str(place / "results" / result.key if isinstance(place, Url) else result.path),
                "differences": differences[result.key],
            }
            for result in results
        ]


@app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A store's folder or URL.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The folder or URL of a store, or of a new one.")],
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Results; all by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Copy results to another store, with all that they need. The same command goes on with a stopped copy."""
    with _answering(as_json, print_copied) as answer:
        from outcrop.pipeline.store import copying

        answer |= copying.copy(path_or_url(source), path_or_url(target), names or ())


@app.command()
def verify(store: StorePath, as_json: AsJson = False) -> None:
    """Check every file of every result against its checksum. Exits with 1 on damage, naming it."""
    with _answering(as_json, lambda _: print(f"{results:,} result(s), {format_bytes(size)}: all whole")) as answer:
        results, size, damage = verification.verify(Store.existing(store))
        if damage:
            raise OutcropError("\n".join([f"{len(damage):,} thing(s) in {store} are damaged:", *damage]))
        answer |= {"results": results, "bytes": size}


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
    with _answering(as_json, lambda answer: print(f"{freed} {format_bytes(answer['bytes'])}")) as answer:
        with writing_to(store):
            found = garbage.collect(Store.existing(store), unused, checkpoints, forget or (), dry_run)
        for line in (*(f"{removed} {path}" for path in found.folders), *found.remarks):
            print(line, file=sys.stderr)
        answer |= {"removed": list(map(str, found.folders)), "bytes": found.size}


@app.command()
def report(
    store: StorePath, to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page.")], as_json: AsJson = False
) -> None:
    """Write one web page about a store. It has the stages, curves, memory, times and partitions."""
    with _answering(as_json, lambda _: print(f"wrote {to}")) as answer:
        from outcrop.pipeline.report.page import write_report

        write_report(Store.existing(store), to)
        answer["report"] = str(to)


@app.command()
def doctor(
    device: Annotated[str, typer.Option(help="As `resources.device`: auto, cpu, cuda or cuda:N.")] = "auto",
    scratch: Annotated[Path, typer.Option(metavar="FOLDER", help="A folder on the disk to measure.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Check this machine. It shows the device, the I/O path and the disk's speed, and tests each kernel."""
    with _answering(as_json, lambda _: None) as answer:
        findings = []
        for finding in _examine(device, scratch):
            findings.append(finding)
            print(f"{finding.name}: {finding.text}", flush=True)
        answer["findings"] = {finding.name: finding.value for finding in findings}
        if failures := {finding.name: finding.text for finding in findings if not finding.ok}:
            error = f"these checks failed: {'; '.join(failures)}. Do not run what they check on this device."
            answer.update(failures=failures, error=error)
    if "error" in answer:
        print(f"error: {answer['error']}", file=sys.stderr)
        raise typer.Exit(1)


def _examine(device: str, scratch: Path) -> Iterator[Finding]:
    """Ask each stage type what it finds on this machine. A failure is a finding like any other."""
    try:
        resources = Resources(device=device)
    except ValidationError as error:
        raise InputError(f"--device: {error.errors()[0]['ctx']['error']}.") from error
    if not local_path(scratch, "--scratch").is_dir():
        raise InputError(f"--scratch: {scratch} is not a folder. Name one on the disk to be measured.")
    choose_device(resources)  # a device that is not there is a wrong argument, and nothing can be checked on it
    with tempfile.TemporaryDirectory(prefix="outcrop-doctor-", dir=scratch) as folder:
        checks = []  # held back, so that they stand together after what is said of the machine
        for name, stage in own_types().items():
            for finding in attempt(f"stage {name}", stage.diagnose, resources, Path(folder)):
                if isinstance(finding.value, bool):
                    checks.append(finding)
                else:
                    yield finding
    yield from checks


def _pair(option: str, text: str, example: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or ":/" in key:
        raise InputError(f"{option} {redacted(text)}: expected KEY=VALUE, as in stages.model.lr={example}.")
    return key.strip(), value


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    pairs = (_pair("--set", text, "0.003") for text in settings or ())
    return {key: parse_yaml(value, f"--set {key}") for key, value in pairs}


def _sweeps(texts: list[str]) -> dict[str, list[Any]]:
    sweeps: dict[str, list[Any]] = {}
    for key, values in (_pair("--sweep", text, "0.01,0.003") for text in texts):
        if not isinstance(listed := parse_yaml(f"[{values}]", f"--sweep {key}"), list):
            raise InputError(f"--sweep {key}: the brackets in {redacted(values)!r} do not pair up. Mend them.")
        sweeps.setdefault(key, []).extend(listed)
    return sweeps


@contextmanager
def _answering(as_json: bool, show: Callable[[dict[str, Any]], None]) -> Iterator[dict[str, Any]]:
    """Yield the answer for a command to fill in. Then print it, as JSON or by `show`, or else the command's error."""
    answer: dict[str, Any] = {}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # users' code may print
            yield answer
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
