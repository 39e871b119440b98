"""The keys of `model`: one of the named models, or a user's class."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.stage import Count, Number, Parameters, Source, recipe_folder
from outcrop.pipeline.stage.user_modules import module_files

Dropout = Annotated[Number, Field(ge=0, lt=1)]
OWNERS = {"aggr": "sage", "heads": "gat", "shared_projection": "gat", "bases": "rgcn", "args": "a `class`"}


class ModelKeys(Parameters):
    name: Literal["gcn", "sage", "gat", "gin", "rgcn", "mlp", "lightgcn"] | None = None
    """Give this or `class`. `rgcn` is for [typed graphs](typed-graphs.md), `mlp` uses no edges, and
    `lightgcn` is for [links](links.md#lightgcn)."""
    layers: Annotated[Count, Field(le=128)] = 2
    hidden: Annotated[Count, Field(le=16384)] = 64
    out: Annotated[Count, Field(le=16384)] | None = None
    """For [link and edge tasks](links.md) only: the width of the rows that the decoder reads. By default, `hidden`."""
    dropout: Dropout = 0.0
    """The dropout rate after each hidden layer."""
    input_dropout: Dropout = 0.0
    """The dropout rate on the features."""
    heads: Annotated[Count, Field(le=256)] = 1
    """For `gat` only: the number of attention heads, which must divide `hidden`. The last layer averages its heads."""
    shared_projection: bool | None = None
    """For `gat` on node types only: project both ends of an edge with one matrix. By default, only if `init` does."""
    aggr: Literal["mean", "sum", "max"] | None = None
    """For `sage` only: how a node's neighbours are combined. By default, the mean."""
    bases: Annotated[Count, Field(le=16384)] | None = None
    """For `rgcn` only: make each relation's matrix a mixture of this many, which all relations share."""
    norm: Literal["batch", "layer"] | None = None
    """`batch` normalises over all nodes of the graph, and `layer` over each node's columns, as PyG's node mode does."""
    residual: bool = False
    """Adds a middle layer's input to its output, before the norm. It has no weights."""

    embedding: Annotated[Count, Field(le=16384)] | None = None
    """The width of a [learned row](embeddings.md) for each node that has no features. A `class` may have it too."""

    path: str | None = Field(None, alias="class")
    """[Your own PyG model](own-models.md), as `module:Name` or [a class](python.md#classes-and-functions), in
    place of all the keys above but `embedding`."""
    args: dict[str, JsonValue] = Field(default={})
    """The keyword arguments that `class` is called with."""

    _folder: Path = PrivateAttr()
    _files: dict[str, Path] = PrivateAttr(default={})

    @field_validator("path", mode="before")
    @classmethod
    def _not_built(cls, value: Any) -> Any:
        if hasattr(value, "state_dict"):
            raise ValueError(f"got a model that is already built. Give its class, {type(value).__name__}, and `args`")
        return value

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._folder = recipe_folder(info)
        if self.path is not None:
            return self._find_class(self.path)
        if not self.name:
            raise ValueError(
                "give a `name` (gcn, sage, gat, gin, rgcn, mlp or lightgcn), or the `class` of your own PyG model"
            )
        for key, owner in OWNERS.items():
            if self.name != owner and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` is for {owner} only. Remove it from this {self.name}")
        if self.name == "rgcn" and self.norm:
            raise ValueError("rgcn has no `norm`. Remove it, or write the model as a `class`")
        if self.name == "lightgcn":
            self._check_lightgcn()
        if self.layers > 1 and self.hidden % self.heads:
            raise ValueError(f"the {self.heads} heads share `hidden`, which is {self.hidden}. Make it a multiple")
        return self

    @classmethod
    def unused_keys(cls, given: Mapping[str, Any]) -> Iterable[str]:
        if "class" in given:
            return cls.model_fields.keys() - {"args", "embedding"}
        return ["class", *(key for key, owner in OWNERS.items() if owner != given.get("name"))]

    def _check_lightgcn(self) -> None:
        for key in ("dropout", "input_dropout", "norm", "residual"):
            if getattr(self, key):
                raise ValueError(f"lightgcn has no `{key}`. Remove it, or write the model as a `class`")
        if self.out and self.embedding and self.out != self.embedding:
            raise ValueError("lightgcn has one width, and `out` and `embedding` differ. Remove one of them")

    def _find_class(self, path: str) -> Self:
        if others := sorted(self.model_fields_set - {"path", "args", "embedding"}):
            raise ValueError(f"a `class` is built from `args` alone. Move `{others[0]}` there, or remove it")
        self._files = module_files(path, self._folder)
        return self

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def modules(self) -> dict[str, Path]:
        return self._files

    def implied_sources(self) -> Iterator[tuple[str, Source]]:
        for module, file in self._files.items():
            yield f"module {module}", Source.model_construct(path=file)

    def facts(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True, by_alias=True)
