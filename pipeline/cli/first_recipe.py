"""Write a first recipe for the files in a folder."""

from pathlib import Path

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import local_path
from outcrop.pipeline.stage.registry import own_types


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
