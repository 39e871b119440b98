"""The shape of the source tree. `make lint` checks the layers, which pyproject.toml lists."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

from graphs import ROOT

MODULES = [path.relative_to(ROOT) for folder in ("pipeline", "stages") for path in (ROOT / folder).rglob("*.py")]
FOLDER_OF = {
    ".".join(["outcrop", *path.with_suffix("").parts]).removesuffix(".__init__"): path.parent for path in MODULES
}


def imported_folders(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            names = [f"{node.module}.{alias.name}", node.module] if isinstance(node, ast.ImportFrom) else [alias.name]
            yield from [FOLDER_OF[name] for name in names if name in FOLDER_OF][:1]


def test_no_folders_import_each_other_in_a_circle():
    """A folder and its subfolder count as two, and so do imports inside functions and for types alone."""
    imports = defaultdict(set)
    for path in MODULES:
        imports[path.parent] |= set(imported_folders(path)) - {path.parent}
    order = [
        folder.as_posix() for folder in TopologicalSorter(imports).static_order()
    ]  # a cycle raises, with its folders
    assert order.index("pipeline/store") < order.index("stages/runtime") < order.index("stages/train")


def test_no_folder_holds_more_than_20_modules():
    assert {folder: count for folder, count in Counter(path.parent for path in MODULES).items() if count > 20} == {}
