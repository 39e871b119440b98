"""How a recipe names a table of pairs of nodes."""

from outcrop.stages.io.formats.file_keys import Column, File


class PairFile(File):
    """By default, the columns are found by their names, or else by their order."""

    src: Column | None = None
    dst: Column | None = None
    relation: Column | None = None
