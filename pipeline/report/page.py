"""Write a report as one HTML file, with no script and nothing to fetch."""

from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.exporting import writing_file
from outcrop.pipeline.report.drawing import svg
from outcrop.pipeline.report.gathering import sections
from outcrop.pipeline.store.store import Store


def write_report(store: Store, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to {path}: a report is a web page. End the name in .html.")
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["svg"] = lambda chart: Markup(svg(chart))
    environment.filters["headings"] = lambda rows: list(dict.fromkeys(key for row in rows for key in row))
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(store=store.path.name, sections=sections(store))
    with writing_file(path, "--to") as temporary:
        temporary.write_text(page, "utf-8", "replace")
