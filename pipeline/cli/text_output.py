"""The commands' answers as text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.sizes import format_bytes, format_figure, format_value


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _rank_lines(step: dict[str, Any]) -> Iterator[str]:
    if not (ranks := step.get("ranks")):
        return
    if step["on_cluster"]:
        yield (
            f"that is this machine, which supervises {len(ranks)} workers. Each needs at least "
            f"{format_bytes(step['least_rank_memory_bytes'])} of memory, and is planned as a machine of its own:"
        )
    else:
        yield f"that is {len(ranks)} ranks and the process that supervises them:"
    for number, rank in enumerate(ranks):
        sizes = {key: format_bytes(size) for key, size in rank.items()}
        gpu = "; GPU {device_bytes}" * bool(rank["device_bytes"])
        line = "memory {memory_bytes} (buffers {buffer_bytes})" + gpu + "; scratch {scratch_bytes}"
        yield f"  rank {number}: {rank['nodes']:,} nodes; {line}; sends {{bytes_exchanged}}".format(**sizes)


def print_plan(answer: dict[str, Any]) -> None:
    for name, step in answer["stages"].items():
        print(f"{name} ({step['use']}): {step['status']}, {step['reason']}")
        if "download_bytes" in step:
            print(f"    download {format_bytes(step['download_bytes'])}")
        if step["status"] == "run":
            sizes = {key.removesuffix("_bytes"): format_bytes(step[key]) for key in step if key.endswith("_bytes")}
            gpu = f"; GPU {sizes['device']}" if step["device_bytes"] else ""
            print(
                "    memory {memory} (buffers {buffer}); disk: store {store}, scratch {scratch}".format(**sizes) + gpu
            )
            beside = [f"side by side with {', '.join(step['beside'])}"] if step["beside"] else []
            lines = *_rank_lines(step), *step["schedule"].splitlines(), *beside
            print("".join(f"    {line}\n" for line in lines), end="")
    if answer["memory_bytes"]:
        print(f"in all: memory {format_bytes(answer['memory_bytes'])}, disk {format_bytes(answer['disk_bytes'])}")


def print_copied(answer: dict[str, Any]) -> None:
    sent = f"copied {answer['files']:,} file(s), {format_bytes(answer['bytes'])}" if answer["files"] else "up to date"
    print(f"{', '.join(answer['names']) or 'no names'} ({answer['results']:,} result(s)): {sent}")


def print_results(answer: dict[str, Any]) -> None:
    rows = [
        [
            ", ".join(result["names"]) or "-",
            result["type"],
            format_bytes(result["bytes"]),
            _age(result["age_seconds"]),
            "{recipe}:{stage}".format(**result["origin"]),
            Path(result["path"]).name,
            ", ".join(f"{key}={value}" for key, value in result["differences"].items()),
        ]
        for result in answer["results"]
    ]
    last = "differs in" if any(row[-1] for row in rows) else ""
    _print_table([["name", "type", "size", "age", "origin", "folder", last], *rows])


def _age(seconds: float) -> str:
    unit, length = next((pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= pair[1]), ("s", 1))
    return f"{seconds // length:.0f}{unit}"


def print_summary(answer: dict[str, Any]) -> None:
    """Print a table for each stage that a sweep changed."""
    for number, stage in enumerate(dict.fromkeys(row["stage"] for row in answer["summary"])):
        rows = [row for row in answer["summary"] if row["stage"] == stage]
        keys, names = (list({key: 0 for row in rows for key in row[part]}) for part in ("values", "metrics"))
        table = [["stage", *(key.removeprefix("stages.") for key in keys), "runs", *names]]
        for row in rows:
            values = (format_value(row["values"].get(key, "-")) for key in keys)
            figures = (_spread(name, row["metrics"].get(name, {})) for name in names)
            table.append([stage, *values, str(row["runs"]), *figures])
        print(end="\n" * bool(number))
        _print_table(table)


def _spread(name: str, figures: dict[str, float]) -> str:
    if figures.get("deviation") is None:
        return format_figure(name, figures["mean"]) if figures else "-"
    return f"{format_figure(name, figures['mean'])} ± {format_figure(name, figures['deviation'], 2)}"
