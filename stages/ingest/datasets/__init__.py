"""Data sets with a known layout, as the files that other keys of `ingest` would name."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from outcrop.pipeline.base.sources import Source, find_sources
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets import graphbolt, ogb
from outcrop.stages.ingest.datasets.contents import Contents


def is_dataset(folder: Path) -> bool:
    return (folder / graphbolt.METADATA).is_file() or ogb.raw_folder(folder) is not None


class Dataset(Source):
    """Where a data set has several splits, tasks or node features, a key names one."""

    split: str | Literal[False] | None = None  # false: read none
    task: str | None = None
    features: str | None = None
    edge_features: bool = False  # whether to read those of an OGB folder

    def contents(self) -> Contents:
        metadata = self.path if self.path.is_file() and self.path.suffix == ".yaml" else self.path / graphbolt.METADATA
        if metadata.is_file():
            self._refuse("GraphBolt", "split")
            if self.edge_features:
                raise InputError(
                    f"{self.path} is laid out for GraphBolt, whose edge features are not found by themselves. Name "
                    "their file in the stage's own `edge_features`."
                )
            return graphbolt.read(metadata, self.task, self.features)
        if raw := ogb.raw_folder(self.path):
            found = ogb.read(raw, self.split, self.edge_features)
            self._refuse("OGB", "features", *["task"] * (not found.held_out or "" in found.node_types))
            return found
        raise self._unknown_layout()

    def opened(self) -> Contents:
        """Unlike `contents`, this looks into a split of edges, and makes one table of all that each edge has."""
        from outcrop.stages.ingest.datasets.link_table import with_links

        return with_links(self.contents(), self.task, bool(self.split))

    def _unknown_layout(self) -> InputError:
        return InputError(
            f"{self.url or self.path} is neither an OGB folder, with raw/edge.csv.gz, raw/data.npz or their "
            f"typed forms, nor a GraphBolt one, with {graphbolt.METADATA}. Check the path; paths are relative to the "
            "recipe."
        )

    def _refuse(self, layout: str, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) is not None:
                raise InputError(
                    f"{self.path} is laid out for {layout}, which has no `{key}` to choose. Remove the key."
                )

    def files(self) -> list[Path]:
        return sorted({file for _, source in find_sources(self.contents()) for file in source.files()})

    def reaches_above(self) -> bool:
        return self.path.name == "raw" or self.path.suffix == ".yaml"

    def choose(self, names: Collection[str], pattern: Sequence[str]) -> list[str]:
        """Which files count is written in the files, so take all but what the libraries derive from them."""
        visible = super().choose(names, pattern)
        if graphbolt.METADATA in names or self.path.suffix == ".yaml":
            return [name for name in visible if not name.startswith("preprocessed/")]
        if not (files := [name for name in visible if name.startswith(("raw/", "split/"))]):
            raise self._unknown_layout()
        return files

    def takes_in(self, file: Path) -> bool:
        with suppress(InputError):
            return file.resolve() in map(Path.resolve, self.files())
        return False
