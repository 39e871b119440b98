"""Write a report as one HTML file, with no script and nothing to fetch."""

import re
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import local_path
from outcrop.pipeline.recipe.exports import check_replaceable, writing_file
from outcrop.pipeline.report.charts import svg
from outcrop.pipeline.report.sections import sections
from outcrop.pipeline.store.store import Store

OPENING = re.compile(r"<!doctype html>\s*<html[^>]*>\s*(<meta[^>]*>\s*)*<title>[^<]* · Outcrop</title>")  # of page.html


def _objection(path: Path) -> str | None:
    with path.open(encoding="utf-8", errors="replace") as file:
        return None if OPENING.match(file.read(4096)) else "is not a report of Outcrop's"


def write_report(store: Store, path: Path) -> None:
    if local_path(path, "--to").suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to {path}: a report is a web page. End the name in .html.")
    check_replaceable(path, "--to", lambda: _objection(path))
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["svg"] = lambda chart: Markup(svg(chart))
    environment.filters["headings"] = lambda rows: list(dict.fromkeys(key for row in rows for key in row))
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(store=store.path.name, sections=sections(store))
    with writing_file(path, "--to") as temporary:
        temporary.write_text(page, "utf-8", "replace")
