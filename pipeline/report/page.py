"""Write a report as one HTML file, with no script and nothing to fetch."""

import re
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import local_path
from outcrop.pipeline.base.sizes import format_figure
from outcrop.pipeline.recipe.exports import check_replaceable, writing_file
from outcrop.pipeline.report.charts import looks, svg
from outcrop.pipeline.report.sections import sections
from outcrop.pipeline.stage.report_content import Bars, Table
from outcrop.pipeline.store.store import Store

OPENING = re.compile(r"<!doctype html>\s*<html[^>]*>\s*(<meta[^>]*>\s*)*<title>[^<]* · Outcrop</title>")  # of page.html


def _objection(path: Path) -> str | None:
    with path.open(encoding="utf-8", errors="replace") as file:
        return None if OPENING.match(file.read(4096)) else "is not a report of Outcrop's"


def _headings(table: Table) -> list[str]:
    """Leave out the columns in which no row has anything."""
    headings = dict.fromkeys(key for row in table.rows for key in row)
    return [key for key in headings if any(row.get(key) for row in table.rows)]


def _full_length(chart: Bars) -> float:
    return max([*map(sum, chart.bars.values()), *chart.limits]) or 1


def write_report(store: Store, path: Path) -> None:
    if local_path(path, "--to").suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to {path}: a report is a web page. End the name in .html.")
    check_replaceable(path, "--to", lambda: _objection(path))
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["svg"] = lambda chart: Markup(svg(chart))
    environment.filters["figure"] = lambda value: format_figure("", value, 3)
    environment.filters |= {"headings": _headings, "looks": looks, "full_length": _full_length}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(store=store.path.name, sections=sections(store))
    with writing_file(path, "--to") as temporary:
        temporary.write_text(page, "utf-8", "replace")
